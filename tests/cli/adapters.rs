//! `--adapter`, `--quantize`, the forms of an export, and the default layout for LoRA.

use std::fs;

use half::bf16;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::child::Watched;
use crate::support::{
    Desk, Outcome, Tensors, assert_relatively_close, read_json, read_tensors, reference,
    write_tensors,
};

const CONFIG: &str = "first/adapter/adapter_config.json";
const WEIGHTS: &str = "first/adapter/adapter_model.safetensors";
const GO_ON: &str = "--adapter first/adapter";

/// With an adapter of rank 2 in `first/adapter`.
fn desk_with_adapter(model: &str) -> Desk {
    let desk = Desk::with_model(model);
    desk.train("--lora-rank 2 --lr 0.05 --out first").succeeds();
    desk
}

/// With a model whose widths are whole blocks, and which two ranks cut inside one.
fn desk_for_blocks(family: &str) -> Desk {
    let desk = Desk::new();
    let config = match family {
        "gpt2" => json!({
            "model_type": "gpt2", "vocab_size": 256, "n_embd": 96, "n_inner": 160, "n_layer": 1,
            "n_head": 2, "n_positions": 32,
        }),
        _ => json!({
            "model_type": family, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        }),
    };
    fs::write(desk.path("start/config.json"), config.to_string()).unwrap();
    fs::remove_file(desk.path("start/model.safetensors")).unwrap();
    desk.train("--steps 1 --export-dtype bf16 --out drawn").succeeds();
    fs::remove_dir_all(desk.path("start")).unwrap();
    fs::rename(desk.path("drawn/model"), desk.path("start")).unwrap();
    desk
}

fn with_keys(desk: &Desk, original: &Value, keys: &Value) {
    let mut config = original.clone();
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    fs::write(desk.path(CONFIG), config.to_string()).unwrap();
}

fn plan(desk: &Desk, flags: &str) -> Value {
    let words = "plan --model start --batch-size 4 --seq-len 8 --device cpu --threads 1";
    serde_json::from_str(&desk.command(&format!("{words} {flags} --json")).succeeds()).unwrap()
}

/// Quantised weights, with dropout on their adapters, give one CPU rank's numbers.
#[track_caller]
pub fn assert_quantizes_alike(families: &[&str], layouts: &[&str]) {
    for (family, format) in families.iter().zip(["q4_0", "q8_0"]) {
        let desk = desk_for_blocks(family);
        let flags = format!("--lora-rank 2 --lora-dropout 0.3 --lr 0.01 --quantize {format}");
        desk.train(&format!("{flags} --out alone")).succeeds();
        for layout in layouts {
            desk.train(&format!("{flags} --overwrite {layout}")).succeeds();
            let what = format!("{family} with {layout}");
            for key in ["loss", "grad_norm"] {
                let [found, expected] = ["out", "alone"].map(|out| desk.column(out, key));
                assert_relatively_close(&what, &found, &expected, 1e-4);
            }
            for (found, expected) in
                desk.weights("out").values().zip(desk.weights("alone").values())
            {
                assert!(
                    found.1.iter().zip(&expected.1).all(|(a, b)| (a - b).abs() < 1e-4),
                    "{what}"
                );
            }
        }
    }
}

#[test]
fn quantised_weights_tune_alike_on_every_layout() {
    let layouts = ["--dp 2", "--fsdp 2 --tp 2 --recompute", "--tp 3 --sequence-parallel"];
    assert_quantizes_alike(&["llama", "gpt2"], &layouts);
}

#[test]
fn an_adapter_gives_what_its_merged_model_does() {
    for (desk, quantize) in [
        (Desk::with_model("biased"), ""),
        (Desk::with_model("gpt2"), ""),
        (desk_for_blocks("llama"), "--quantize q4_0"),
    ] {
        desk.train(&format!("--lora-rank 2 --lora-alpha 3 --lr 0.05 --out first {quantize}"))
            .succeeds();
        desk.train(&format!("{GO_ON} {quantize} --lr 0 --dropout 0 --tp 2 --fsdp 2")).succeeds();
        desk.train("--model first/model --lr 0 --dropout 0 --out merged").succeeds();
        let [found, expected] = ["out", "merged"].map(|out| desk.column(out, "loss"));
        assert_relatively_close("loss", &found, &expected, 1e-5);
        let written = read_tensors(&desk.path("out/adapter/adapter_model.safetensors"));
        assert_eq!(written, read_tensors(&desk.path(WEIGHTS)));

        let generate = |model: &str| {
            let words = "generate --prompt ring --max-tokens 12 --temperature 1 --device cpu";
            desk.command(&format!("{words} --model {model}")).succeeds()
        };
        assert_eq!(generate(&format!("start {GO_ON} {quantize}")), generate("first/model"));
        assert_ne!(generate("start"), generate("first/model"));
        assert!(
            desk.command(&format!("graph --model start {GO_ON}")).succeeds().contains("lora_A")
        );
    }
}

#[test]
fn token_rows_resume_on_another_layout_and_export_from_a_checkpoint() {
    const ROWS: &str = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta";
    let desk = Desk::new();
    fs::create_dir_all(desk.path("first/adapter")).unwrap();
    for path in [CONFIG, WEIGHTS] {
        fs::copy(reference(&path.replace("first", "dpo")), desk.path(path)).unwrap();
    }
    desk.train(&format!("{GO_ON} --out alone")).succeeds();
    desk.train(&format!("{GO_ON} --fsdp 2 --tp 2 --stop-after 1")).succeeds();
    desk.train(&format!("{GO_ON} --dp 2 --resume --checkpoint-every 3")).succeeds();
    let [found, expected] = ["out", "alone"].map(|out| desk.column(out, "loss"));
    assert_relatively_close("loss", &found, &expected, 1e-5);

    desk.command("checkpoint export out --out copy/adapter").succeeds();
    desk.command("checkpoint export out --merge --out copy/model").succeeds();
    let adapter = |run: &str| read_tensors(&desk.path(&WEIGHTS.replace("first", run)));
    assert_ne!(adapter("out")[ROWS], adapter("first")[ROWS]);
    assert_eq!(adapter("copy"), adapter("out"));
    assert_eq!(desk.weights("copy"), desk.weights("out"));
}

#[test]
fn no_token_rows_gives_a_plain_adapter() {
    let desk = Desk::new();
    desk.change_weights(|tensors| {
        let (shape, values) = tensors.get_mut("model.embed_tokens.weight").unwrap();
        values.chunks_mut(shape[1]).nth(usize::from(b'e')).unwrap().fill(0.0);
    });
    let has_rows = |flags: &str| {
        desk.train(&format!("--lora-rank 2 --out first --overwrite {flags}")).succeeds();
        read_tensors(&desk.path(WEIGHTS)).keys().any(|name| name.contains("trainable_tokens"))
    };
    assert!(has_rows("") && !has_rows("--no-token-rows"));
    desk.train("--no-token-rows").fails(2, &["need --lora-rank"]);
}

#[test]
fn each_way_to_write_the_same_adapter_gives_the_same_run() {
    let desk = desk_with_adapter("biased");
    let mut tensors = read_tensors(&desk.path(WEIGHTS));
    tensors.retain(|name, _| name.contains("layers.1.self_attn") && !name.contains("o_proj"));
    write_tensors(&desk.path(WEIGHTS), &tensors);
    let (original, names) = (read_json(&desk.path(CONFIG)), ["q_proj", "k_proj", "v_proj"]);
    let regex = r".*\.1\.self_attn\.(?!o_)\w+";
    let mut losses = Vec::new();
    for keys in [
        json!({"target_modules": names.map(|name| format!("model.layers.1.self_attn.{name}"))}),
        json!({"target_modules": regex, "use_dora": false, "a_later_key": null}),
        json!({"target_modules": "all-linear", "exclude_modules": r".*(\.0\.|mlp|o_proj).*"}),
        json!({"target_modules": names, "layers_to_transform": 1}),
        json!({"layers_to_transform": [1], "layers_pattern": "layers",
               "exclude_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        json!({"target_modules": regex, "use_rslora": true, "lora_alpha": 8f64.sqrt()}),
        json!({"target_modules": regex, "r": 7, "lora_alpha": 1, "rank_pattern": {"[qkv]_proj": 2},
               "alpha_pattern": {"proj": 9, "self_attn.._proj": 4, "q_proj": 9}}),
    ] {
        with_keys(&desk, &original, &keys);
        desk.train(&format!("{GO_ON} --overwrite --no-merge")).succeeds();
        losses.push(desk.column("out", "loss"));
        assert_relatively_close(&keys.to_string(), &desk.column("out", "loss"), &losses[0], 1e-6);
        let written = read_json(&desk.path("out/adapter/adapter_config.json"));
        assert_eq!(written["target_modules"], read_json(&desk.path(CONFIG))["target_modules"]);
        desk.train("--adapter out/adapter --steps 1 --overwrite --no-merge").succeeds();
    }
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    let desk = desk_with_adapter("biased");
    let original = read_json(&desk.path(CONFIG));
    for (keys, words) in [
        (json!({"use_dora": true}), "`use_dora` is true"),
        (json!({"velora_config": {}}), "`velora_config`"),
        (json!({"a_later_key": 3}), "`a_later_key` is 3"),
        (json!({"modules_to_save": ["lm_head"]}), "`modules_to_save`"),
        (json!({"bias": "all"}), "`bias`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "`init_lora_weights`"),
        (json!({"peft_type": "IA3"}), "`peft_type`"),
        (json!({"task_type": "SEQ_CLS"}), "`task_type`"),
        (json!({"lora_alpha": null}), "`lora_alpha` is null"),
        (json!({"r": 0}), "`r` is 0"),
        (json!({"r": 1u64 << 60}), "has shape"),
        (json!({"lora_dropout": 1}), "`lora_dropout`"),
        (json!({"target_modules": "a)|(b"}), "no regular expression"),
        (json!({"target_modules": [3]}), "`target_modules` is [3]"),
        (json!({"target_modules": ["q_proj", "lm_head"]}), "select `lm_head`"),
        (json!({"target_modules": ["c_attn"]}), "select no layer"),
        (json!({"target_modules": ["q_proj"]}), "it holds `base_model.model.model.layers.0.mlp"),
    ] {
        with_keys(&desk, &original, &keys);
        desk.train(GO_ON).fails(2, &["first/adapter", words]);
    }
    with_keys(&desk, &original, &json!({}));
    for (flags, words) in [
        ("--adapter first/adapter --lora-rank 3", "--lora-rank 3 contradicts"),
        ("--adapter first/adapter --lora-alpha 3", "--lora-alpha 3 contradicts"),
        ("--adapter first/adapter --lora-targets q_proj", "contradicts the LoRA targets"),
        ("--adapter first", "did you mean"),
        ("--adapter nowhere", "no folder"),
        ("--quantize q4_0", "--quantize is for adapters"),
        ("--no-merge", "--no-merge is for adapters"),
        ("--lora-dropout 0.1", "--lora-dropout is for adapters"),
        ("--lora-rank 2 --no-merge --export-dtype bf16", "drop one"),
    ] {
        desk.train(flags).fails(2, &[words]);
    }
    desk.command("plan --adapter first/adapter").fails(2, &["needs --model", "start"]);
    plan(&desk, &format!("{GO_ON} --lora-rank 2 --lora-alpha 4 --lora-targets all-linear"));

    let original = read_tensors(&desk.path(WEIGHTS));
    type Change = fn(&mut Tensors);
    let changes: [(Change, &str); 3] = [
        (|all| drop(all.pop_last()), "it lacks"),
        (|all| drop(all.insert("lm_head.weight".into(), (vec![1], vec![0.0]))), "`lm_head.weight`"),
        (|all| all.first_entry().unwrap().get_mut().1[3] = f32::NAN, "not finite"),
    ];
    for (change, words) in changes {
        let mut tensors = original.clone();
        change(&mut tensors);
        write_tensors(&desk.path(WEIGHTS), &tensors);
        desk.train(GO_ON).fails(2, &[words]);
    }
    assert!(!desk.path("out").exists());
}

#[test]
fn a_resume_notices_another_adapter_quantisation_or_dropout() {
    let desk = desk_with_adapter("biased");
    desk.train("--lora-rank 2 --lr 0.01 --out second").succeeds();
    desk.train(&format!("{GO_ON} --out whole")).succeeds();
    desk.train(&format!("{GO_ON} --stop-after 1")).succeeds();
    for (flags, words) in [
        ("--adapter second/adapter", "--adapter was one with hash"),
        ("--lora-rank 2", "--adapter was one with hash"),
        ("--adapter first/adapter --quantize q8_0", "--quantize was unset"),
        ("--adapter first/adapter --lora-dropout 0.1", "--lora-dropout was unset"),
    ] {
        desk.train(&format!("{flags} --resume")).fails(2, &[words]);
    }
    desk.train(&format!("{GO_ON} --resume")).succeeds();
    assert_eq!(desk.weights("out"), desk.weights("whole"));

    // The first release recorded none of these flags.
    let path = desk.path("second/model/training.json");
    let mut finished = read_json(&path);
    let fixed = finished["record"]["fixed"].as_object_mut().unwrap();
    for flag in ["--adapter", "--quantize", "--lora-dropout"] {
        fixed.remove(flag).unwrap();
    }
    fs::write(path, finished.to_string()).unwrap();
    let resume = "--lora-rank 2 --lr 0.01 --out second --resume";
    desk.train(&format!("{resume} --quantize q8_0")).fails(2, &["--quantize was unset"]);
    desk.train(resume).succeeds();
}

#[test]
fn a_run_that_writes_only_its_adapter_finishes_like_any_other() {
    let (desk, flags) = (Desk::new(), "--lora-rank 2 --no-merge");
    fs::write(desk.path("turns.jinja"), "{% for m in messages %}{{ m.content }};{% endfor %}")
        .unwrap();
    let flags = format!("{flags} --chat-template turns.jinja");
    desk.train(&flags).succeeds();
    assert!(desk.path("out/report.html").exists() && !desk.path("out/model").exists());
    assert!(desk.train(&format!("{flags} --resume")).succeeds().contains("its adapter is in"));
    desk.train(&flags).fails(2, &["already holds a run"]);
    desk.train(&format!("{flags} --resume --steps 5")).fails(2, &["no checkpoint", "--adapter"]);
    let chat = "generate --model start --chat --prompt x --max-tokens 2 --device cpu";
    desk.command(chat).fails(2, &["no chat template"]);
    desk.command(&format!("{chat} --adapter out/adapter")).succeeds();
}

#[test]
fn an_export_in_bf16_has_the_rounded_weights_and_says_so() {
    let desk = Desk::with_model("gpt2");
    desk.train("--out exact").succeeds();
    desk.train("--export-dtype bf16").succeeds();
    let bytes = fs::read(desk.path("out/model/model.safetensors")).unwrap();
    let rounded = SafeTensors::deserialize(&bytes).unwrap();
    for (name, (shape, values)) in desk.weights("exact") {
        let (found, expected) =
            (rounded.tensor(&name).unwrap(), values.into_iter().map(bf16::from_f32));
        assert_eq!((found.dtype(), found.shape()), (Dtype::BF16, &shape[..]));
        assert_eq!(found.data(), Vec::from_iter(expected.flat_map(bf16::to_le_bytes)), "{name}");
    }
    let config = read_json(&desk.path("out/model/config.json"));
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["bfloat16"; 2]);
}

#[test]
fn plans_and_gathers_count_the_stored_form() {
    let desk = desk_for_blocks("llama");
    let mut sizes = Vec::new();
    for flags in
        ["", "--lora-rank 1", "--lora-rank 1 --quantize q8_0", "--lora-rank 1 --quantize q4_0"]
    {
        let flags = format!("{flags} --fsdp 2");
        let planned = plan(&desk, &flags);
        desk.train(&format!("{flags} --overwrite")).succeeds();
        let sent = planned["comm_bytes_per_step"].as_f64().unwrap();
        assert_relatively_close(&flags, &desk.column("out", "comm_bytes")[2..], &[sent], 0.02);
        sizes.push(planned["memory_bytes"]["parameters"].as_f64().unwrap());
    }
    assert!(
        sizes[1] < 0.6 * sizes[0] && sizes[2] < 0.8 * sizes[1] && sizes[3] < 0.85 * sizes[2],
        "{sizes:?}"
    );
}

#[test]
fn lora_on_an_8b_model_is_planned_within_its_targets() {
    let words = "plan --model llama3-8b --lora-rank 16 --precision bf16 --recompute --batch-size 1 \
                 --seq-len 512 --device cpu --threads 2 --json";
    for (flags, gib) in [("", 17.5), ("--quantize q4_0", 7.5)] {
        let printed = Desk::new().command(&format!("{words} {flags}")).succeeds();
        let peak = serde_json::from_str::<Value>(&printed).unwrap()["peak_bytes"].as_f64().unwrap();
        assert!(peak <= gib * 2f64.powi(30), "{flags}: {peak}");
    }
}

#[test]
fn adapters_are_replicated_if_the_model_fits_and_no_flag_says_otherwise() {
    let desk = Desk::new();
    let lora = "--model small --lora-rank 2 --steps 1 --no-merge --nproc 2";
    let peak = plan(&desk, &format!("{lora} --dp 2"))["peak_bytes"].as_u64().unwrap();
    for (flags, layout) in [
        (String::new(), "DDP"),
        (format!("--memory {peak}"), "DDP"),
        (format!("--memory {}", peak - 1), "FSDP"),
        ("--fsdp 2".into(), "FSDP"),
    ] {
        let (flags, layout) = (format!("{lora} {flags}"), format!("2 ranks with {layout}"));
        let trained = desk.train(&format!("{flags} --overwrite")).succeeds();
        let planned = format!("plan --batch-size 4 --seq-len 8 --device cpu --threads 1 {flags}");
        let planned = desk.command(&planned).succeeds();
        assert!(trained.contains(&layout) && planned.contains(&layout), "{trained}{planned}");
    }
    assert!(desk.train("--nproc 2 --overwrite").succeeds().contains("FSDP"));
}

#[test]
fn an_adapter_on_another_base_than_its_own_gets_a_warning() {
    let desk = desk_for_blocks("llama");
    desk.train("--lora-rank 2 --quantize q4_0 --out first").succeeds();
    let warnings = |flags: &str| {
        let generate = format!("generate --prompt x --max-tokens 1 --device cpu {GO_ON} {flags}");
        [desk.train(&format!("{GO_ON} {flags} --overwrite")), desk.command(&generate)]
            .map(|mut command| String::from_utf8(command.finish().stderr).unwrap())
    };
    for (flags, warning) in [
        ("--model start", "trained with --quantize q4_0"),
        ("--model first/model --quantize q4_0", "counts twice"),
    ] {
        assert!(warnings(flags).iter().all(|text| text.contains(warning)), "{flags}");
    }
    assert!(!warnings("--model start --quantize q4_0").concat().contains("the adapter"));
    desk.train("--lora-rank 2 --lora-targets all-linear,q_proj --out mixed").fails(2, &["alone"]);
}

#[test]
fn bf16_rounds_only_the_frozen_matrices() {
    let desk = Desk::with_model("biased");
    desk.train("--lora-rank 2 --lora-targets q_proj --precision bf16").succeeds();
    let (base, merged) = (read_tensors(&desk.path("start/model.safetensors")), desk.weights("out"));
    for (name, (shape, values)) in base.iter().filter(|(name, _)| !name.contains("q_proj.weight")) {
        let stored =
            |&value: &f32| if shape.len() > 1 { bf16::from_f32(value).into() } else { value };
        assert_eq!(merged[name].1, Vec::from_iter(values.iter().map(stored)), "{name}");
    }
}
