//! The examples, which `cargo test` builds beside the binary.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Desk, Outcome, assert_relatively_close, reference};

pub fn example(name: &str, flags: &str) -> Command {
    let folder = Path::new(env!("CARGO_BIN_EXE_gradmesh")).with_file_name("examples");
    let path = folder.join(name).with_extension(std::env::consts::EXE_EXTENSION);
    assert!(path.exists(), "{name} is not built; run `cargo build --examples` first");
    let mut command = crate::child::command(path);
    command.args(flags.split_whitespace());
    command
}

#[test]
fn linear_memory_is_flat_and_lower_under_fsdp() {
    let peak = |layout: &str| {
        let flags = format!("--device cpu --nproc 4 -n 16 -d 512 -m 5 --json -p {layout}");
        let printed = example("linear_memory", &flags).succeeds();
        assert!(printed.starts_with("Sequential(") && printed.contains("4202496 parameters"));
        let rows = printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let rank_rows: Vec<Value> = rows.filter(|row| row["rank"] == 3).collect();
        assert_eq!(rank_rows.len(), 5);
        for key in ["current_bytes", "peak_bytes"] {
            assert!(
                rank_rows[2..].iter().all(|row| row[key] == rank_rows[1][key]),
                "{rank_rows:?}"
            );
        }
        rank_rows[4]["peak_bytes"].as_u64().unwrap()
    };
    let whole_model = 4 * 4_202_496;
    assert!(peak("fsdp") < whole_model && peak("ddp") > 2 * whole_model);
    example("linear_memory", "-p zero").fails(2, &["fsdp, ddp"]);
}

/// They end with an error if a comparison fails.
#[track_caller]
pub fn assert_parallel_examples_pass(hardware: &str) {
    assert_eq!(example("tp_mlp", hardware).succeeds().matches("ok: plan").count(), 4);
    assert_eq!(example("fsdp_tp_2d", hardware).succeeds().matches("ok: ").count(), 5);
    let printed = example("checkpoint_2d", hardware).succeeds();
    assert_eq!(printed.matches("ok: ").count(), 3);
    assert!(printed.contains("> state > net1.weight > exp_avg: ["), "{printed}");
    let folder = tempfile::tempdir().unwrap();
    for mode in [
        "",
        "--mode replicate",
        "--mode fully-shard --bf16",
        "--mode fully-shard --no-reshard-after-forward",
    ] {
        let printed =
            example("conv_graph", &format!("{hardware} {mode}")).current_dir(&folder).succeeds();
        assert!(printed.contains("ok: graph break at examples/conv_graph.rs:"), "{printed}");
        let picture = std::fs::read_to_string(folder.path().join("model_graph.svg")).unwrap();
        assert_eq!(picture.contains("all_gather"), mode.contains("shard"));
    }
}

#[test]
fn when_one_rank_of_an_example_fails_its_error_is_printed_and_all_end() {
    let words = ["error on rank 0: cannot write", "error on rank 1: lost rank 0"];
    example("conv_graph", "--device cpu --svg no/such/folder.svg").fails(1, &words);
}

#[test]
fn the_tensor_parallel_examples_pass_also_where_sizes_do_not_divide() {
    assert_parallel_examples_pass("--device cpu");
    for ranks in [1, 3, 4] {
        example("tp_mlp", &format!("--device cpu --nproc {ranks}")).succeeds();
    }
    example("fsdp_tp_2d", "--device cpu --nproc 6").succeeds();
    example("fsdp_tp_2d", "--device cpu --nproc 3").fails(2, &["4 places", "3 ranks"]);
}

/// `tests/interop/resnet.py` compares its numbers with PyTorch's.
#[test]
fn the_resnet_learns_across_a_stop_and_a_resume_on_another_layout() {
    let desk = Desk::new();
    let run = |flags: &str| {
        example("resnet", &format!("--device cpu {flags}")).current_dir(desk.path("")).succeeds()
    };
    assert!(run("--layout ddp --stop-after 15").starts_with("Stopped after step 15"));
    let printed = run("--layout fsdp --nproc 3 --resume");
    let accuracy = printed.strip_prefix("Finished after step 40, accuracy ").expect(&printed);
    assert!(accuracy.trim_end().trim_end_matches('%').parse::<u32>().unwrap() > 90, "{printed}");

    desk.command("checkpoint export runs/resnet --out exported").succeeds();
    let file = std::fs::read(desk.path("exported/model.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
    assert_eq!(tensors.tensor("0.1.num_batches_tracked").unwrap().data(), 40i64.to_le_bytes());
    assert_eq!(tensors.tensor("0.1.running_var").unwrap().shape(), [8]);
}

#[test]
fn muon_gives_the_same_falling_losses_on_any_count_of_ranks() {
    let [whole, sharded] = [1, 3].map(|ranks| {
        let mut command = example("muon", &format!("--device cpu --steps 12 --nproc {ranks}"));
        let printed = command.arg("--data").arg(reference("text.txt")).succeeds();
        let loss = |line: &str| line.split_whitespace().nth(3).unwrap().parse().unwrap();
        printed.lines().map(loss).collect::<Vec<f64>>()
    });
    assert_relatively_close("the losses", &sharded, &whole, 1e-3);
    assert!(whole[11] < whole[0] - 1.5, "{whole:?}");
}
