//! Conversations and preference pairs, from the data to a model that knows where to stop.

use std::fs;

use serde_json::{Map, Value, json};

use crate::support::{Desk, Outcome, assert_relatively_close, read_json};

const QUOTE: u32 = 2;
const END_OF_TEXT: u32 = 96;
const END_OF_TURN: u32 = 98;
const CHAT: &str = "--data chats.jsonl --chat-template chatml --seq-len 64";

/// Its tokens are the printable characters, a line break, and three markers that only its config lists.
fn desk_with_tokenizer(eos_token: Value) -> Desk {
    let desk = Desk::new();
    let characters = (' '..='~').chain(['\n']).map(String::from);
    let vocab: Map<_, _> = characters.zip(0..).map(|(text, id)| (text, json!(id))).collect();
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let tokenizer = json!({"version": "1.0", "model": model, "decoder": {"type": "Fuse"}});
    let markers = ["<|end|>", "<|im_start|>", "<|im_end|>"];
    let config = json!({"eos_token": eos_token, "additional_special_tokens": markers});
    fs::write(desk.path("start/tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(desk.path("start/tokenizer_config.json"), config.to_string()).unwrap();

    let mut config = read_json(&desk.path("start/config.json"));
    config.as_object_mut().unwrap().remove("eos_token_id");
    fs::write(desk.path("start/config.json"), config.to_string()).unwrap();
    let record = json!({"instruction": "Tide?", "output": "Six.", "id": 1});
    fs::write(desk.path("chats.jsonl"), format!("{record}\n{record}\n")).unwrap();
    desk
}

fn end_tokens(desk: &Desk, file: &str) -> Value {
    read_json(&desk.path(file))["eos_token_id"].take()
}

#[test]
fn the_tokenizers_end_token_and_the_templates_marker_are_in_every_export() {
    let desk = desk_with_tokenizer(json!("<|end|>"));
    let ends = json!([END_OF_TEXT, END_OF_TURN]);
    desk.train(&format!("{CHAT} --lora-rank 2 --checkpoint-every 3"))
        .fails(0, &["warning: `id` is not used, in 2 records"]);
    desk.command("checkpoint export out --out saved").succeeds();
    desk.command("export --model start --adapter saved --out merged").succeeds();
    for file in [
        "out/model/config.json",
        "out/adapter/generation_config.json",
        "saved/generation_config.json",
        "merged/config.json",
    ] {
        assert_eq!(end_tokens(&desk, file), ends, "{file}");
    }

    // The model now ships the template, so no flag is needed.
    desk.set_config("eos_token_id", END_OF_TEXT);
    fs::copy(desk.path("merged/chat_template.jinja"), desk.path("start/chat_template.jinja"))
        .unwrap();
    desk.train("--data chats.jsonl --seq-len 64 --out shipped").succeeds();
    assert_eq!(end_tokens(&desk, "shipped/model/config.json"), ends);
}

#[test]
fn an_end_token_that_is_an_ordinary_character_is_an_error() {
    let words = ["id 2", r#""\"""#, "`eos_token_id`"];
    let desk = desk_with_tokenizer(Value::Null);
    desk.train("--data chats.jsonl --columns text=output").fails(2, &words);
    desk.command("generate --model start --prompt a --max-tokens 1 --device cpu").fails(0, &words);
    desk.set_config("eos_token_id", Value::Null);
    desk.train("--data chats.jsonl --columns text=output").succeeds();

    let desk = desk_with_tokenizer(json!("<|end|>"));
    desk.set_config("eos_token_id", QUOTE);
    desk.command(&format!("data preview --model start {CHAT}")).fails(2, &words);
}

#[test]
fn lora_trains_the_row_of_a_marker_that_was_never_trained() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    let desk = desk_with_tokenizer(json!("<|end|>"));
    let mut before = Vec::new();
    desk.change_weights(|tensors| {
        let (shape, values) = tensors.get_mut(EMBEDDING).unwrap();
        let (width, twin) = (shape[1], END_OF_TURN as usize + 1);
        values.copy_within(twin * width..(twin + 1) * width, END_OF_TURN as usize * width);
        before.clone_from(values);
    });
    let run = format!("{CHAT} --lora-rank 2 --fsdp 2");
    assert!(
        desk.train(&format!("{run} --stop-after 2")).succeeds().contains("train too: <|im_end|>")
    );
    desk.command("train --resume --out out --tp 2").succeeds();
    let (shape, after) = &desk.weights("out")[EMBEDDING];
    let rows = before.chunks(shape[1]).zip(after.chunks(shape[1])).zip(0..);
    let changed = Vec::from_iter(rows.filter(|((old, new), _)| old != new).map(|(_, id)| id));
    assert_eq!(changed, [END_OF_TURN]);
}

#[test]
fn a_full_dpo_runs_reference_has_the_models_buffers() {
    let desk = Desk::with_model("gemma4");
    let pair = json!({"prompt": "A ring has", "chosen": " no end", "rejected": " two"});
    fs::write(desk.path("pairs.json"), json!([pair]).to_string()).unwrap();
    desk.train("--data pairs.json --objective dpo --seq-len 32 --steps 1").succeeds();
    assert_relatively_close("the first loss", &desk.column("out", "loss"), &[2f64.ln()], 1e-6);
}

#[test]
fn dpo_gives_the_same_losses_on_every_layout_and_eval_gives_its_last() {
    let desk = desk_with_tokenizer(json!("<|end|>"));
    let pair =
        |word: &str| json!({"instruction": word, "chosen": format!("{word}."), "rejected": "No"});
    fs::write(desk.path("pairs.json"), json!(["a", "bb", "ccc"].map(pair)).to_string()).unwrap();
    let data = "--data pairs.json --chat-template chatml --seq-len 64";
    desk.train(data).fails(2, &["preference pair", "--objective dpo"]);

    let run = format!(
        "{data} --objective dpo --eval-data pairs.json --lora-rank 2 --lr 0.01 --batch-size 3"
    );
    desk.train(&run).succeeds();
    desk.train(&format!("{run} --fsdp 2 --micro-batch-size 1 --out sharded")).succeeds();
    let [losses, sharded] = ["out", "sharded"].map(|out| desk.column(out, "loss"));
    assert_relatively_close("the first loss", &losses[..1], &[2f64.ln()], 1e-6);
    assert!(losses[2] < 0.99 * losses[0], "{losses:?}");
    assert_relatively_close("loss", &sharded, &losses, 1e-4);

    let eval = format!(
        "eval --model start --adapter out/adapter {data} --objective dpo --device cpu --json"
    );
    let found: Value = serde_json::from_str(&desk.command(&eval).succeeds()).unwrap();
    let [found, last] =
        [&found, &desk.metrics("out")[2]].map(|row| row["eval_loss"].as_f64().unwrap());
    assert_relatively_close("eval_loss", &[found], &[last], 1e-5);
}

#[test]
fn eval_takes_a_folders_test_split_if_it_has_no_validation_split() {
    let desk = Desk::new();
    fs::create_dir(desk.path("set")).unwrap();
    fs::write(desk.path("set/train.csv"), "text\none\ntwo\n").unwrap();
    fs::write(desk.path("set/test.csv"), "text\nthree\n").unwrap();
    let output = desk.command("eval --model start --data set --device cpu --json").succeeds();
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["samples"], 1);
}
