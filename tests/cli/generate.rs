//! `gradmesh generate`, and through it the forms in which weights are saved.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Desk, Outcome, Tensors, read_json, reference};

#[track_caller]
fn assert_writes_as_pytorch(desk: &Desk, model: &str) {
    let expected = read_json(&reference(model).join("expected.json"));
    let mut command = desk.command("generate --model start --max-tokens 24 --device cpu --prompt");
    let text = command.arg(expected["prompt"].as_str().unwrap()).succeeds();
    assert_eq!(text.strip_suffix('\n'), expected["text"].as_str());
}

#[test]
fn greedy_text_is_pytorchs() {
    for model in ["biased", "tied"].iter().chain(crate::parity::OTHER_FAMILIES) {
        assert_writes_as_pytorch(&Desk::with_model(model), model);
    }
}

#[test]
fn every_form_of_a_tied_models_weights_gives_the_same_text() {
    const TABLE: &str = "model.embed_tokens.weight";
    let forms: [fn(&mut Tensors); 4] = [
        |all| drop(all.insert("lm_head.weight".into(), all[TABLE].clone())),
        |all| {
            let table = all.remove(TABLE).unwrap();
            all.insert("lm_head.weight".into(), table);
        },
        |all| *all = all.iter().map(|(name, tensor)| (name[6..].into(), tensor.clone())).collect(),
        |all| {
            all.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), (vec![1], vec![1.0]));
        },
    ];
    for form in forms {
        let desk = Desk::new();
        desk.change_weights(form);
        assert_writes_as_pytorch(&desk, "tied");
    }
}

#[test]
fn old_gpt2_files_give_the_same_text_up_to_the_last_position() {
    let desk = Desk::with_model("gpt2");
    desk.change_weights(|all| {
        *all = all
            .iter()
            .map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone()))
            .collect();
        all.insert("h.0.attn.bias".into(), (vec![1, 1, 2, 2], vec![1.0; 4]));
        all.insert("h.1.attn.masked_bias".into(), (vec![], vec![-1e4]));
    });
    assert_writes_as_pytorch(&desk, "gpt2");
    let generate = |prompt: String| {
        desk.command(&format!("generate --model start --device cpu --prompt {prompt}"))
    };
    assert_eq!(generate("a".repeat(39)).succeeds().chars().count(), 42);
    generate("a".repeat(41)).fails(2, &["at most 40"]);
}

#[test]
fn drawn_text_depends_on_the_seed_alone_and_stops_at_an_end_token() {
    let desk = Desk::new();
    let text = |seed: u64| {
        let flags = "--model start --prompt A --temperature 1.5 --max-tokens 30 --device cpu";
        desk.command(&format!("generate {flags} --seed {seed}")).succeeds()
    };
    let whole = text(1);
    assert!(whole.len() == 32 && whole == text(1) && whole != text(2));
    let end = whole.as_bytes()[20];
    desk.set_config("eos_token_id", end);
    let stop = 1 + whole[1..].find(char::from(end)).unwrap();
    assert_eq!(text(1), format!("{}\n", &whole[..stop]));
}

#[test]
fn a_prompt_or_model_that_cannot_work_is_refused() {
    let desk = Desk::new();
    desk.command("generate --model start --prompt").arg("").fails(2, &["prompt is empty"]);
    desk.command("generate --model start --prompt é").fails(2, &["`vocab_size` is 127"]);
    fs::remove_file(desk.path("start/model.safetensors")).unwrap();
    desk.command("generate --model start --prompt A").fails(2, &["no weights"]);
}

#[test]
fn a_batch_gives_each_prompts_own_text_and_why_it_ended() {
    let desk = Desk::with_model("gpt2");
    let generate = |flags: &str| {
        desk.command(&format!("generate --model start --device cpu --max-tokens 9 {flags}"))
    };
    generate("--prompt A").fails(0, &["cut short by --max-tokens 9"]);
    let alone = generate("--prompt A").succeeds();
    let batch = |records: &[Value]| {
        let lines = records.iter().map(|record| format!("{record}\n"));
        fs::write(desk.path("all.jsonl"), String::from_iter(lines)).unwrap();
        generate("--prompts all.jsonl")
    };
    let answers = |records: &[Value]| -> Vec<Value> {
        batch(records).succeeds().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let records = [json!({"id": 7, "prompt": "A"}), json!({"prompt": "a".repeat(39)})];
    let found = answers(&records);
    let text = &alone[1..10];
    let first =
        json!({"id": 7, "prompt": "A", "generated_text": text, "finish_reason": "max_tokens"});
    assert!(found[0] == first && found[1]["finish_reason"] == "last_position", "{found:?}");
    batch(&[json!({"prompt": "A"}), json!({"prompt": "a".repeat(41)})])
        .fails(2, &["line 2", "at most 40"]);

    // This template gives the same prompt, and ends an answer at the text's first letter.
    let template = format!(
        "{{% for m in messages %}}{{{{ m.content }}}}{{{{ {:?} if m.role == 'assistant' }}}}{{% endfor %}}",
        &text[..1]
    );
    fs::write(desk.path("start/chat_template.jinja"), template).unwrap();
    let found = answers(&[json!({"messages": [{"role": "user", "content": "A"}]})]);
    assert_eq!([&found[0]["generated_text"], &found[0]["finish_reason"]], ["", "stop"]);
}
