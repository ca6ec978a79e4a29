//! Conversations, LoRA, evaluation, images and the report.

use std::fs;

use serde_json::json;

use crate::support::{Desk, Outcome, Tensors, assert_relatively_close, read_json, read_tensors};

pub const CHATS: &str = "--data chats.jsonl --chat-template turns.jinja --seq-len 40 --lr 1e-2";

/// With seven conversations of unlike lengths.
pub fn chat_desk(model: &str) -> Desk {
    let desk = Desk::with_model(model);
    let turns = |n: usize| {
        [("user", "<script>"[..8 - n].to_string()), ("assistant", "ab".repeat(1 + n % 4))]
    };
    let chat = |n| json!({"messages": turns(n).map(|(role, text)| json!({"role": role, "content": text}))});
    fs::write(
        desk.path("chats.jsonl"),
        (0..7).map(|n| format!("{}\n", chat(n))).collect::<String>(),
    )
    .unwrap();
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};;{% endfor %}{{ 'a:' if add_generation_prompt }}";
    fs::write(desk.path("turns.jinja"), template).unwrap();
    desk
}

fn adapter(desk: &Desk, folder: &str) -> Tensors {
    read_tensors(&desk.path(folder).join("adapter_model.safetensors"))
}

pub fn last(desk: &Desk, out: &str, key: &str) -> f64 {
    desk.metrics(out).last().unwrap()[key].as_f64().unwrap()
}

/// LoRA on padded conversations, with evaluation, gives one CPU rank's numbers.
#[track_caller]
pub fn assert_tunes_alike(models: &[&str], layouts: &[&str]) {
    for model in models {
        let desk = chat_desk(model);
        let flags = format!(
            "{CHATS} --lora-rank 3 --eval-fraction 0.3 --eval-every 1 --dropout 0.1 --samples 1"
        );
        desk.train(&format!("{flags} --out alone")).succeeds();
        for layout in layouts {
            desk.train(&format!("{flags} --overwrite {layout}")).succeeds();
            for key in ["loss", "grad_norm", "eval_loss", "tokens"] {
                let what = format!("{key} of {model} with {layout}");
                assert_relatively_close(
                    &what,
                    &desk.column("out", key),
                    &desk.column("alone", key),
                    1e-4,
                );
            }
        }
    }
}

#[test]
fn every_layout_tunes_every_family_alike() {
    let layouts = [
        "--dp 2 --micro-batch-size 1",
        "--fsdp 2 --tp 2 --recompute",
        "--tp 4 --sequence-parallel",
    ];
    assert_tunes_alike(&["biased", "qwen3", "mistral", "gpt2"], &layouts);
    assert_tunes_alike(&["phi3", "gemma4", "qwen3.5"], &layouts[1..]);
}

#[test]
fn padding_changes_no_number_and_each_target_weighs_the_same() {
    let desk = chat_desk("tied");
    let flags = format!("{CHATS} --batch-size 7 --eval-data chats.jsonl --eval-every 1");
    desk.train(&flags).succeeds();
    desk.train(&format!("{flags} --out unpadded --micro-batch-size 1 --dp 2")).succeeds();
    let losses = desk.column("out", "loss");
    assert_relatively_close("loss", &desk.column("unpadded", "loss"), &losses, 2e-6);
    // Each step takes all the data, so its loss is the evaluation after the one before.
    assert_relatively_close(
        "eval_loss",
        &desk.column("unpadded", "eval_loss")[..2],
        &losses[1..],
        2e-6,
    );
    assert_eq!(desk.column("out", "tokens"), [46.0; 3]);
}

#[test]
fn the_merged_model_is_the_base_plus_the_adapter_and_only_that_is_sent() {
    let desk = chat_desk("biased");
    desk.train(&format!(
        "{CHATS} --dp 2 --lora-rank 2 --lora-alpha 6 --lora-targets q_proj,down_proj"
    ))
    .succeeds();
    let (base, adapter) =
        (read_tensors(&desk.path("start/model.safetensors")), adapter(&desk, "out/adapter"));
    let merged = desk.weights("out");
    assert!(adapter.len() == 8 && merged.keys().eq(base.keys()));
    for (name, (shape, values)) in &merged {
        let part = |suffix: &str| {
            adapter.get(&format!("base_model.model.{}", name.replace("weight", suffix)))
        };
        let Some(((_, a), (_, b))) = part("lora_A.weight").zip(part("lora_B.weight")) else {
            assert_eq!(values, &base[name].1, "{name}");
            continue;
        };
        assert!(b.iter().any(|value| value.abs() > 1e-3));
        for (at, (found, start)) in values.iter().zip(&base[name].1).enumerate() {
            let product: f32 =
                (0..2).map(|r| b[at / shape[1] * 2 + r] * a[r * shape[1] + at % shape[1]]).sum();
            assert!((found - start - 3.0 * product).abs() < 1e-6, "{name}");
        }
    }
    let config = read_json(&desk.path("out/adapter/adapter_config.json"));
    assert_eq!(
        [&config["r"], &config["target_modules"]],
        [&json!(2), &json!(["down_proj", "q_proj"])]
    );
    let adapter_bytes = 4.0 * adapter.values().map(|tensor| tensor.1.len()).sum::<usize>() as f64;
    let sent = last(&desk, "out", "comm_bytes");
    assert!((adapter_bytes..adapter_bytes + 256.0).contains(&sent), "{sent} for {adapter_bytes}");
}

#[test]
fn checkpoints_of_gpt2_and_of_lora_resume_and_export() {
    for (lora, folder, file) in
        [("", "model", "model"), ("--lora-rank 2", "adapter", "adapter_model")]
    {
        let (desk, flags) = (
            chat_desk("gpt2"),
            format!("{CHATS} --fsdp 2 --eval-fraction 0.2 --checkpoint-every 3 {lora}"),
        );
        desk.train(&format!("{flags} --out whole")).succeeds();
        desk.train(&format!("{flags} --stop-after 1")).succeeds();
        desk.train(&format!("{flags} --resume --lora-rank 5")).fails(2, &["--lora-rank was"]);
        desk.train(&format!("{flags} --resume")).succeeds();
        assert_eq!(desk.weights("out"), desk.weights("whole"));
        desk.command("checkpoint export out --out exported").succeeds();
        let read =
            |folder: &str| read_tensors(&desk.path(folder).join(format!("{file}.safetensors")));
        assert_eq!(read("exported"), read(&format!("whole/{folder}")));
    }
}

#[test]
fn a_tuned_model_answers_through_its_template_and_stops() {
    let desk = chat_desk("biased");
    let chat = json!({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "<b>y"}]});
    fs::write(desk.path("one.jsonl"), format!("{chat}\n{chat}")).unwrap();
    desk.train("--data one.jsonl --seq-len 40")
        .fails(2, &["one.jsonl", "line 1", "no chat template"]);
    desk.train("--data one.jsonl --chat-template turns.jinja --seq-len 40 --batch-size 1 --epochs 40 --lr 3e-2").succeeds();
    assert_eq!(desk.metrics("out").len(), 80);
    assert_eq!(
        desk.command("generate --model out/model --chat --prompt x --device cpu").succeeds(),
        "<b>y\n"
    );
    desk.command("generate --model start --chat --prompt x --device cpu")
        .fails(2, &["no chat template"]);
    let page = fs::read_to_string(desk.path("out/report.html")).unwrap();
    assert!(page.contains("a:<ins>&lt;b&gt;y;;") && !page.contains("<b>"), "{page}");
}

#[test]
fn the_preview_and_the_report_show_samples_as_text() {
    let desk = chat_desk("tied");
    let shown = desk
        .command(&format!("data preview --model start {CHATS} --first 1 --seq-len 17"))
        .succeeds();
    assert!(
        shown.contains("u:<script>;;a:⟦ab;;⟧") && shown.contains("records cut to --seq-len 17"),
        "{shown}"
    );
    desk.train(&format!("{CHATS} --out <i>&")).succeeds();
    let page = fs::read_to_string(desk.path("<i>&/report.html")).unwrap();
    assert!(
        page.contains("u:&lt;script&gt;;;a:<mark>ab;;</mark>") && page.matches("<svg").count() == 5
    );
    assert!(!page.contains("<script") && !page.contains("<i>") && !page.contains("src="));
    assert!(desk.command("completions bash").succeeds().contains("--lora-rank"));
}

/// Class `n` is a bright band of rows. Of the 5 test images, only the first has its true label.
pub fn image_desk() -> Desk {
    let desk = Desk::new();
    fs::create_dir(desk.path("images")).unwrap();
    for (set, classes, labels) in
        [("train", [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]), ("t10k", [0, 1, 2, 3, 4], [0, 2, 3, 4, 1])]
    {
        let pixels = classes
            .iter()
            .flat_map(|class| (0..784).map(move |at| if at / 112 == *class { 255 } else { 0 }));
        let header = [0, 0, 8, 3, 0, 0, 0, 5, 0, 0, 0, 28, 0, 0, 0, 28u8];
        fs::write(
            desk.path(&format!("images/{set}-images-idx3-ubyte")),
            Vec::from_iter(header.into_iter().chain(pixels)),
        )
        .unwrap();
        fs::write(
            desk.path(&format!("images/{set}-labels-idx1-ubyte")),
            [&[0, 0, 8, 1, 0, 0, 0, 5][..], &labels].concat(),
        )
        .unwrap();
    }
    desk
}

#[track_caller]
pub fn assert_classifies_alike(layouts: &[&str]) {
    let (desk, train) = (
        image_desk(),
        "train --model cnn --data images --device cpu --batch-size 4 --steps 20 --lr 3e-3",
    );
    desk.command(&format!("{train} --out alone")).succeeds();
    for layout in layouts {
        desk.command(&format!("{train} --out out --overwrite {layout}")).succeeds();
        assert_relatively_close(
            layout,
            &desk.column("out", "loss")[..5],
            &desk.column("alone", "loss")[..5],
            1e-3,
        );
        assert_eq!(last(&desk, "out", "eval_accuracy"), 0.2, "{layout}");
    }
}

#[test]
fn one_right_answer_of_five_is_20_percent_on_every_layout() {
    assert_classifies_alike(&[
        "--dp 2",
        "--fsdp 3 --micro-batch-size 1",
        "--pp 2",
        "--tp 2 --fsdp 2 --sequence-parallel --recompute",
    ]);
}

#[test]
fn a_classifiers_plan_counts_the_scratch_of_its_convolutions() {
    let (desk, flags) = (image_desk(), "--model cnn --device cpu --nproc 1 --batch-size 512");
    let planned = desk.command(&format!("plan --json {flags}")).succeeds();
    let planned: serde_json::Value = serde_json::from_str(&planned).unwrap();
    desk.command(&format!("train {flags} --data images --steps 2 --out out")).succeeds();
    let share = planned["peak_bytes"].as_f64().unwrap() / last(&desk, "out", "peak_bytes");
    assert!((share - 1.0).abs() < 0.05, "{share}");
}

#[test]
fn a_trained_classifier_loads_again() {
    let (desk, data) = (image_desk(), "--data images --device cpu --precision bf16");
    desk.command(&format!("train --model cnn {data} --steps 9 --out out")).succeeds();
    desk.command(&format!("train --model out/model {data} --steps 1 --lr 0 --out again"))
        .succeeds();
    assert_eq!(last(&desk, "again", "eval_loss"), last(&desk, "out", "eval_loss"));
    let results =
        crate::evaluation::eval(&desk, "--model out/model --data images --precision bf16");
    for key in ["eval_loss", "eval_accuracy"] {
        assert_eq!(results[key], last(&desk, "out", key));
    }
    desk.command("generate --model out/model --prompt a --device cpu")
        .fails(2, &["classifies images"]);
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let desk = chat_desk("gpt2");
    for (flags, words) in [
        ("--lora-rank 2 --lora-targets q_proj", "it has c_attn, c_fc, c_proj"),
        ("--lora-alpha 2", "need --lora-rank"),
        ("--eval-every 2", "nothing to evaluate"),
        ("--eval-fraction 0.999", "leaves none"),
        ("--seq-len 41", "past the 40 positions"),
        ("--model cnn", "--seq-len is for language models"),
    ] {
        desk.train(flags).fails(2, &[words]);
    }
    for (key, value) in [
        ("scale_attn_by_inverse_layer_idx", json!(true)),
        ("activation_function", json!("mish")),
        ("n_head", json!(5)),
    ] {
        let desk = Desk::with_model("gpt2");
        desk.set_config(key, value);
        desk.train("").fails(2, &[key]);
    }
    assert!(!desk.path("out").exists());
}

#[test]
fn a_data_folder_gives_neither_the_evaluation_file_nor_the_run_and_epochs_never_miscount() {
    let desk = chat_desk("tied");
    fs::copy(desk.path("chats.jsonl"), desk.path("test.jsonl")).unwrap();
    let train = "train --model start --device cpu --data . --eval-data test.jsonl --chat-template turns.jinja --epochs 2 --out out";
    desk.command(&format!("{train} --batch-size 7 --stop-after 1")).succeeds();
    desk.command(&format!("{train} --batch-size 2 --resume"))
        .fails(2, &["--epochs would miscount"]);
    desk.command(&format!("{train} --batch-size 7 --resume")).succeeds();
    assert_eq!(desk.column("out", "tokens"), [46.0; 2]);
    desk.train("--model out/model --lora-rank 2 --overwrite").fails(2, &["its adapter needs"]);
    desk.train("--chat-template text.txt --overwrite").fails(2, &["--chat-template text.txt"]);
}

#[test]
fn a_run_never_replaces_the_gguf_that_its_adapter_needs() {
    let desk = Desk::new();
    let train = "train --device cpu --nproc 1 --steps 1 --batch-size 1 --seq-len 8 --out out";
    desk.command(train).succeeds();
    desk.command("export --model out/model --format gguf --out out/model/base.gguf").succeeds();
    desk.command(&format!("{train} --model out/model/base.gguf --lora-rank 2 --overwrite"))
        .fails(2, &["its adapter needs"]);
    assert!(desk.path("out/model/base.gguf").is_file());
}
