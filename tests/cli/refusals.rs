//! Bad input ends with status 2 and one message that says what to do, and writes nothing.

use std::fs;

use crate::support::{Desk, Outcome};

#[track_caller]
fn assert_refused(desk: &Desk, flags: &str, words: &[&str]) {
    let errors = desk.train(flags).fails(2, words);
    assert_eq!(errors.lines().count(), 1, "{errors}");
    assert!(!desk.path("out").exists());
}

#[track_caller]
fn assert_model_refused(spoil: impl FnOnce(&Desk), words: &[&str]) {
    let desk = Desk::new();
    spoil(&desk);
    assert_refused(&desk, "", words);
    assert_refused(&desk, "--fsdp 2", words);
}

#[test]
fn a_missing_or_truncated_weight_file() {
    assert_model_refused(
        |desk| {
            fs::remove_file(desk.path("start/model.safetensors")).unwrap();
            let index = r#"{"weight_map": {"model.norm.weight": "part-1.safetensors"}}"#;
            fs::write(desk.path("start/model.safetensors.index.json"), index).unwrap();
        },
        &["part-1.safetensors", "missing", "download"],
    );
    assert_model_refused(
        |desk| {
            let path = desk.path("start/model.safetensors");
            let bytes = fs::read(&path).unwrap();
            fs::write(path, &bytes[..bytes.len() - 5]).unwrap();
        },
        &["model.safetensors", "truncated", "download"],
    );
}

#[test]
fn weights_that_do_not_fit_the_config() {
    assert_model_refused(
        |desk| desk.set_config("intermediate_size", 14),
        &["mlp.gate_proj.weight", "[13, 18]", "[14, 18]", "config.json"],
    );
    assert_model_refused(
        |desk| desk.set_config("num_hidden_layers", 3),
        &["lack `model.layers.2."],
    );
    assert_model_refused(
        |desk| desk.set_config("num_hidden_layers", 1),
        &["hold `model.layers.1."],
    );
    assert_model_refused(
        |desk| desk.set_config("tie_word_embeddings", false),
        &["lm_head.weight", "set `tie_word_embeddings` to true"],
    );
    let desk = Desk::with_model("biased");
    desk.set_config("tie_word_embeddings", true);
    assert_refused(&desk, "", &["their weights differ", "to false"]);
}

#[test]
fn an_unsupported_config() {
    assert_model_refused(|desk| desk.set_config("hidden_act", "gelu"), &["hidden_act", "silu"]);
    assert_model_refused(
        |desk| desk.set_config("model_type", "mamba"),
        &["mamba", "llama, mistral"],
    );
}

#[test]
fn a_file_that_the_export_would_copy() {
    let spoil = |desk: &Desk| fs::write(desk.path("start/added_tokens.json"), b"{\xff}").unwrap();
    assert_model_refused(spoil, &["added_tokens.json"]);
}

#[test]
fn a_text_shorter_than_one_window() {
    let desk = Desk::new();
    fs::write(desk.path("text.txt"), "short").unwrap();
    assert_refused(&desk, "--dp 2", &["too short", "--seq-len 4 or less"]);
}

#[test]
fn a_mesh_that_does_not_match_the_ranks() {
    let desk = Desk::new();
    assert_refused(&desk, "--nproc 3 --dp 2 --fsdp 2", &["needs 4 ranks", "--nproc is 3", "make"]);
    assert_refused(&desk, "--nproc 3 --dp 2", &["a multiple of 2 ranks"]);
    assert_refused(&desk, "--nproc 4 --tp 3", &["`--tp 3` needs a multiple of 3 ranks"]);
    assert_refused(&desk, "--sequence-parallel", &["add --tp"]);
    assert_refused(&desk, "--nproc 1000", &["1 to 256"]);
}

#[test]
fn stages_that_do_not_match_the_ranks_or_the_model() {
    let desk = Desk::new();
    assert_refused(&desk, "--nproc 3 --pp 2", &["`--pp 2` needs a multiple of 2 ranks"]);
    assert_refused(&desk, "--nproc 2 --stages 1,0,1", &["`--stages 1,0,1` needs a multiple of 3"]);
    assert_refused(&desk, "--pp 3 --stages 1,1", &["lists 2 stages", "--pp is 3", "drop --pp"]);
    assert_refused(&desk, "--stages 1,2", &["has 3 layers", "the model has 2", "--pp 2 alone"]);
    assert_refused(&desk, "--nproc 2 --pp 2 --shares 1,1", &["each stage has 1 data-parallel"]);
    assert_refused(&desk, "--pp 2 --memory 1GB,1GB,1GB", &["lists 3 values", "for each rank"]);
    for flags in ["--pp 0", "--pp 257", "--stages 1,-1", "--stages 1,,1", "--extra-in-flight 65"] {
        desk.train(flags).fails(2, &[flags.split(' ').next().unwrap()]);
    }
}

#[test]
fn flags_out_of_range() {
    let desk = Desk::new();
    for flags in
        ["--steps 0", "--batch-size 0", "--lr -1", "--lr nan", "--dropout 1", "--device tpu"]
    {
        desk.train(flags).fails(2, &[flags.split(' ').next().unwrap()]);
    }
    assert_refused(&desk, "--batch-size 16000000", &["--micro-batch-size"]);
    assert_refused(&desk, "--model ./nowhere", &["does not exist"]);
    assert_refused(&desk, "--out text.txt", &["choose another --out"]);
}

#[cfg(unix)]
#[test]
fn ranks_that_were_started_differently() {
    let desk = Desk::new();
    fs::write(desk.path("0.txt"), "one text that is long enough").unwrap();
    fs::write(desk.path("1.txt"), "another one, of the same size").unwrap();
    for (flags, words) in [
        ("--seed $RANK", &["flags", "--seed 0", "--seed 1"][..]),
        ("--data $RANK.txt", &["differ in their data"]),
        ("--data $((RANK * 2)).txt", &["on rank 1", "2.txt"]),
    ] {
        let inner = desk.train("");
        let mut launcher = desk.command("run --nproc 2 -- sh -c");
        launcher.arg(format!("exec \"$0\" \"$@\" {flags}")).arg(inner.get_program());
        launcher.args(inner.get_args()).fails(2, words);
    }
}
