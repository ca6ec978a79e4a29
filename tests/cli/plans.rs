//! `gradmesh plan`, `gradmesh graph`, and what `train` does with a plan.

use serde_json::Value;

use crate::support::{Desk, Outcome, read_json};

/// Large enough that the kernels' scratch is not most of the memory.
pub const RUN: &str = "--model tiny --device cpu --threads 1 --steps 2 --batch-size 7 --seq-len 64";

pub fn plan(desk: &Desk, flags: &str) -> Value {
    serde_json::from_str(&desk.command(&format!("plan --json {flags}")).succeeds()).unwrap()
}

/// The last line of the metrics.
fn train(desk: &Desk, flags: &str) -> Value {
    desk.command(&format!("train {RUN} --out out --overwrite {flags}")).succeeds();
    desk.metrics("out").pop().unwrap()
}

#[track_caller]
pub fn assert_plan_holds(desk: &Desk, flags: &str) {
    let (planned, real) = (plan(desk, &format!("{RUN} {flags}")), train(desk, flags));
    let [ours, theirs] = [&planned, &real].map(|report| report["peak_bytes"].as_f64().unwrap());
    assert!((ours / theirs - 1.0).abs() < 0.03, "{flags}: {ours} and {theirs}");
    assert_eq!(planned["comm_bytes_per_step"], real["comm_bytes"], "{flags}");
    let parts = planned["memory_bytes"].as_object().unwrap().values();
    assert_eq!(parts.map(|bytes| bytes.as_f64().unwrap()).sum::<f64>(), ours);
}

#[test]
fn a_plan_has_the_real_runs_memory_and_traffic() {
    let desk = Desk::new();
    for flags in [
        "--nproc 1",
        "--dp 3 --precision bf16",
        "--fsdp 3 --recompute --precision bf16",
        "--dp 2 --fsdp 2 --precision bf16 --reduce-dtype bf16",
        "--fsdp 2 --shares 1,6 --micro-batch-size 1",
        "--tp 2 --sequence-parallel --micro-batch-size 2",
        "--tp 2 --fsdp 2 --recompute",
        "--dp 2 --fsdp 2 --micro-batch-size 1 --batch-size 9",
    ] {
        assert_plan_holds(&desk, flags);
    }
}

#[test]
fn a_plan_follows_shared_keys_fused_projections_and_recurrent_states() {
    for model in ["phi3", "gemma4", "qwen3.5"] {
        let desk = Desk::with_model(model);
        let flags = "--model start --data text.txt --seq-len 130 --tp 2 --fsdp 2";
        assert_plan_holds(&desk, flags);
    }
}

#[test]
fn the_llama_3_presets_have_their_sizes_on_any_count_of_ranks() {
    let desk = Desk::new();
    for (model, ranks, parameters) in [
        ("8b", 8, 8_030_261_248u64),
        ("70b", 512, 70_553_706_496),
        ("405b", 16384, 405_853_388_800),
    ] {
        let planned = plan(
            &desk,
            &format!(
                "--model llama3-{model} --device cuda --nproc {ranks} --tp 8 --batch-size {ranks}"
            ),
        );
        assert_eq!(planned["parameters"], parameters);
        // Six for each weight and token, and a little for attention.
        let share =
            planned["flops_per_step"].as_f64().unwrap() / (6.0 * parameters as f64 * 8192.0);
        assert!((1.0..1.1).contains(&share), "{model}: {share}");
        let state = &planned["memory_bytes"];
        assert_eq!(
            state["optimizer_state"].as_u64(),
            state["parameters"].as_u64().map(|bytes| 2 * bytes)
        );
    }
}

#[test]
fn a_slow_link_shows_that_more_machines_cannot_help() {
    let (desk, flags) =
        (Desk::new(), "--model small --device cpu --fsdp 2 --tflops 0.1 --link-gbits");
    let planned = plan(&desk, &format!("{flags} 0.1"));
    let wire_seconds = planned["comm_bytes_per_step"].as_f64().unwrap() * 8.0 / 1e8;
    assert!((planned["least_step_seconds"].as_f64().unwrap() / wire_seconds - 1.0).abs() < 1e-9);
    assert!(desk.command(&format!("plan {flags} 0.1")).succeeds().contains("cannot help"));
    assert!(!desk.command(&format!("plan {flags} 100")).succeeds().contains("cannot help"));
    desk.command("plan --tflops 1").fails(2, &["--link-gbits"]);
    desk.command("plan --memory 80").fails(2, &["80GiB"]);
    desk.command("plan --nproc 2 --rank 2").fails(2, &["--rank 2"]);
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_flags_that_do() {
    let (desk, tight) = (Desk::new(), "--nproc 2 --memory 11MiB");
    let errors = desk
        .command(&format!("train {RUN} {tight} --dp 2 --out out"))
        .fails(2, &["11.0 MiB", "--ignore-plan"]);
    assert!(!desk.path("out").exists() && errors.lines().count() == 1, "{errors}");
    let advised = errors.split('`').nth(1).unwrap();
    assert!(train(&desk, &format!("{tight} {advised}"))["peak_bytes"].as_u64() <= Some(11 << 20));
    assert!(
        train(&desk, &format!("{tight} --dp 2 --ignore-plan"))["peak_bytes"].as_u64()
            > Some(11 << 20)
    );

    let planned = plan(&desk, &format!("{RUN} {tight}"));
    assert_eq!(
        (&planned["fits"], &planned["layouts"][0]["flags"]),
        (&false.into(), &advised.into())
    );
    desk.command(&format!("train {RUN} --memory 1MiB")).fails(2, &["no layout on so few ranks"]);
}

#[test]
fn a_refusal_names_only_what_can_help() {
    let desk = Desk::with_huge_model();
    let one_sample = "--ignore-plan --micro-batch-size 1";
    for (flags, status, helps, cannot_help) in [
        ("--nproc 1".into(), 2, "add machines", ["ranks", "--seq-len"]),
        (format!("--nproc 1 {one_sample}"), 1, "add machines", ["--fsdp", "--micro-batch-size"]),
        (format!("--dp 2 {one_sample}"), 1, "--fsdp", ["machines", "--micro-batch-size"]),
    ] {
        let errors = desk.train(&format!("--device cpu {flags}")).fails(status, &[helps]);
        assert!(!cannot_help.iter().any(|word| errors.contains(word)), "{errors}");
    }
    let long = format!("train {RUN} --nproc 1 --seq-len 256 --memory 16MiB");
    desk.command(&long).fails(2, &["no layout", "lower --seq-len"]);
}

#[test]
fn a_graph_is_shown_in_each_format_from_the_config_alone() {
    let desk = Desk::new();
    std::fs::write(desk.path("start/model.safetensors"), "not read").unwrap();
    std::fs::write(desk.path("run.toml"), "model = 'start'\ntp = 3\nfsdp = 2").unwrap();
    for (format, start) in
        [("table", "phase"), ("text", "def step"), ("dot", "digraph"), ("svg", "<svg")]
    {
        let printed = desk
            .command(&format!("graph --config run.toml --device cpu --format {format}"))
            .succeeds();
        let holds = ["self_attn.q_proj", "reduce_scatter", "tp: Partial", "adam", "graph break"];
        assert!(
            printed.starts_with(start) && holds.iter().all(|text| printed.contains(text)),
            "{printed}"
        );
    }
}

#[test]
fn a_profile_has_every_ranks_kernels_and_collectives_and_changes_no_result() {
    let desk = Desk::new();
    desk.train("--tp 2 --fsdp 2 --steps 5 --out plain").succeeds();
    desk.train("--tp 2 --fsdp 2 --steps 5 --profile").succeeds();
    assert!(desk.weights("out") == desk.weights("plain"));
    let profile = read_json(&desk.path("out/profile.json"));
    for process in 1..=4 {
        let count = |kind: &str, name: &str| {
            let is_it = |event: &&Value| {
                event["pid"] == process && event["ph"] == kind && event["name"] == name
            };
            profile["traceEvents"].as_array().unwrap().iter().filter(is_it).count()
        };
        assert_eq!(
            [count("X", "step 1"), count("X", "step 4"), count("X", "attention")],
            [0, 1, 6]
        );
        assert_eq!(
            [count("b", "reduce_scatter on fsdp"), count("e", "reduce_scatter on fsdp")],
            [9, 9]
        );
    }
    desk.train("--steps 1 --profile --out short").succeeds();
    assert!(desk.path("short/profile.json").exists());
}

#[test]
fn the_flags_that_a_refusal_names_work_after_the_users_own() {
    let desk = Desk::new();
    for given in [
        "--nproc 4 --tp 2 --sequence-parallel --recompute --batch-size 64 --micro-batch-size 32 --memory 15MiB",
        "--nproc 2 --shares 3,1 --memory 10MiB",
    ] {
        let train = format!(
            "train --device cpu --threads 1 --steps 1 --samples 0 --out out --overwrite {given}"
        );
        let refusal = desk.command(&train).fails(2, &["would need"]);
        desk.command(&format!("{train} {}", refusal.split('`').nth(1).unwrap())).succeeds();
    }
    desk.command("train --device cpu --steps 1 --out out --resume --memory 1MiB").succeeds();
}
