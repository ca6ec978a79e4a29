//! `gradmesh plan` and `gradmesh graph` for pipelines and unlike machines.

use serde_json::Value;

use crate::plans::{RUN, assert_plan_holds, plan};
use crate::support::{Desk, Outcome};

/// Two machines of one rank each, for `small`.
const PAIR: &str = "--model small --device cpu --threads 1 --nnodes 2 --nproc 1 --batch-size 16";

fn number(plan: &Value, key: &str) -> f64 {
    plan[key].as_f64().unwrap_or_else(|| panic!("{key} is not in {plan}"))
}

fn layers(plan: &Value) -> Vec<u64> {
    plan["by_rank"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rank["layers"].as_u64().unwrap())
        .collect()
}

/// A run reports only its largest rank, so each stage in turn gets the layers.
#[test]
fn a_plan_has_the_real_memory_and_traffic_of_each_stage() {
    let desk = Desk::new();
    for (flags, largest) in [
        ("--stages 4,0 --lora-rank 2 --recompute", 0),
        ("--stages 0,4,0 --extra-in-flight 1 --batch-size 21 --micro-batch-size 2 --seq-len 16", 1),
        ("--stages 1,3 --fsdp 2 --precision bf16", 2),
    ] {
        assert_eq!(plan(&desk, &format!("{RUN} {flags}"))["rank"], largest);
        assert_plan_holds(&desk, flags);
    }
    assert_plan_holds(&desk, "--model start --data text.txt --stages 1,1");
}

#[test]
fn an_8b_lora_fits_two_devices_of_12_gib_and_sends_for_under_2_s_at_1_gbit() {
    let flags = "--model llama3-8b --lora-rank 16 --precision bf16 --device cuda --nnodes 2 \
                 --nproc 1 --batch-size 8 --seq-len 1024 --memory 12GiB --tflops 25 --link-gbits 1";
    let planned = plan(&Desk::new(), &format!("{flags} --pp 2"));
    assert_eq!(planned["fits"], true);
    assert!(number(&planned, "peak_bytes") <= (12u64 << 30) as f64);
    // Each stage sends one bf16 vector of 4,096 values for each token, and the norm.
    let sent = number(&planned, "comm_bytes_per_step");
    assert!((0.0..100.0).contains(&(sent - 8.0 * 1024.0 * 4096.0 * 2.0)), "{sent}");
    assert!((number(&planned, "comm_seconds") - sent * 8e-9).abs() < 1e-9);
    assert!(2.0 * number(&planned, "comm_seconds") < 2.0);
}

#[test]
fn the_chosen_stages_are_the_fastest_that_fit() {
    let desk = Desk::new();
    let unlike = format!("{PAIR} --tflops 0.3,0.1 --link-gbits 10 --extra-in-flight 0");
    let chosen = plan(&desk, &format!("{unlike} --pp 2"));
    let total: u64 = layers(&chosen).iter().sum();
    let cut = |first: u64| plan(&desk, &format!("{unlike} --stages {first},{}", total - first));
    let cuts = Vec::from_iter((0..=total).map(cut));
    let seconds = |plan: &&Value| (number(plan, "step_seconds") * 1e6) as u64;
    assert_eq!(Some(&chosen), cuts.iter().min_by_key(seconds));
    assert!(layers(&chosen)[0] > 2 * layers(&chosen)[1], "{chosen}");

    // One byte too few for that cut moves one layer.
    let needed = chosen["by_rank"][0]["peak_bytes"].as_u64().unwrap();
    let tight = plan(&desk, &format!("{unlike} --pp 2 --memory {},1GiB", needed - 1));
    assert_eq!((layers(&tight)[0], &tight["fits"]), (layers(&chosen)[0] - 1, &true.into()));
}

#[test]
fn the_search_follows_the_link_and_the_speeds() {
    let desk = Desk::new();
    let best = |hardware: &str| {
        let planned = plan(&desk, &format!("{PAIR} --memory 1GiB {hardware}"));
        let best = planned["layouts"][0].clone();
        // The flags give the layout that was timed.
        let flags = best["flags"].as_str().unwrap().to_owned();
        let again = plan(&desk, &format!("{PAIR} {hardware} {flags}"));
        assert!(
            ["step_seconds", "peak_bytes"].iter().all(|&key| again[key] == best[key]),
            "{flags}"
        );
        flags
    };
    let flags = best("--tflops 0.1 --link-gbits 0.1 --latency-us 5000");
    assert!(flags.starts_with("--pp 2") && flags.contains("--extra-in-flight"), "{flags}");
    let flags = best("--tflops 0.3,0.1 --link-gbits 100");
    assert!(flags.starts_with("--dp 2") && flags.ends_with("--shares 12,4"), "{flags}");
}

#[test]
fn a_pipelines_bubble_is_one_cycle_for_each_added_stage() {
    let desk = Desk::new();
    // With so few tokens in the vocabulary, the output layer is next to nothing.
    desk.set_config("vocab_size", 1);
    for key in ["pad_token_id", "bos_token_id", "eos_token_id"] {
        desk.set_config(key, Value::Null);
    }
    desk.set_config("num_hidden_layers", 60);
    std::fs::remove_file(desk.path("start/model.safetensors")).unwrap();
    let flags = "--model start --device cpu --pp 3 --batch-size 4 --tflops 1 --link-gbits 1e9";
    let parts = &plan(&desk, flags)["step_seconds_by_cause"];
    let share = number(parts, "bubble") / number(parts, "compute");
    assert!((share - 2.0 / 4.0).abs() < 0.01, "{parts}");
}

#[test]
fn a_graph_shows_the_chosen_stage_with_its_sends_and_receives() {
    let desk = Desk::new();
    let graph = |flags: &str| {
        desk.command(&format!("graph --device cpu --stages 3,1 --batch-size 2 {flags}"))
    };
    for (stage, own, other) in [(0, "layers.2", "layers.3"), (1, "layers.3", "layers.2")] {
        let code = graph(&format!("--format text --stage {stage}")).succeeds();
        let runs = |layer: &str| code.contains(&format!("# forward model.{layer}.mlp"));
        assert!(runs(own) && !runs(other), "{code}");
        assert_eq!(["send(", "receive("].map(|call| code.matches(call).count()), [2, 2]);
    }
    // The first stage runs two forward passes in a row, and each has its column.
    let picture = graph("--format dot --stage 0").succeeds();
    assert_eq!(picture.matches("3 × model.layers.0 to 2").count(), 2, "{picture}");
    graph("--stage 2").fails(2, &["--stage 2", "2 stages"]);
}
