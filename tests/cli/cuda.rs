//! `--device cuda` and `--comms nccl`. These need several cards, or to break one, so they run on
//! the stand-ins of `scripts/with-cuda-standin`.

mod hangs;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::checkpoints::disks::on_hosts;
use crate::child::{self, Watched};
use crate::examples::{assert_parallel_examples_pass, example};
use crate::parity::{OTHER_FAMILIES, assert_families_train_as_pytorch, assert_trains_as_pytorch};
use crate::support::{Desk, Outcome, assert_relatively_close};

/// `None` skips the test, and says so.
fn desk() -> Option<Desk> {
    let found = std::env::var_os("CUDA_STANDIN").map(|_| Desk::with_model("biased"));
    if found.is_none() {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let notice = format!("SKIPPED {test}: it runs under scripts/with-cuda-standin\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    found
}

/// The same command, on a machine that lacks `library`.
fn without(library: &str, inner: &Command) -> Command {
    let mut command =
        child::command(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/with-cuda-standin"));
    command.arg(inner.get_program()).args(inner.get_args());
    command.current_dir(inner.get_current_dir().unwrap()).env("CUDA_STANDIN_WITHOUT", library);
    // Keeps the search away from any real library, and `auto` from any real adapter.
    let folders = std::env::var("LD_LIBRARY_PATH").unwrap();
    let others: Vec<_> = folders.split(':').filter(|folder| !folder.ends_with(library)).collect();
    command
        .env("GRADMESH_CUDA_LIBRARY_PATH", others.join(":"))
        .env("WGPU_ADAPTER_NAME", "no such adapter");
    command
}

/// Its standard error and then its standard output, after status 0.
#[track_caller]
fn all_output(command: &mut Command) -> String {
    let output = command.finish();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn it_trains_as_pytorch_does_over_nccl_and_over_tcp() {
    let layouts = ["--nproc 1", "--dp 2", "--fsdp 3", "--tp 2 --fsdp 2", "--comms tcp --fsdp 2"];
    for layout in desk().map_or(&[][..], |_| &layouts) {
        assert_trains_as_pytorch(&format!("--device cuda --comms nccl {layout}"));
    }
}

#[test]
fn a_pipeline_trains_as_pytorch_does_over_nccl() {
    let Some(desk) = desk() else { return };
    for layout in ["--pp 3", "--stages 1,1 --fsdp 2"] {
        assert_trains_as_pytorch(&format!("--device cuda --comms nccl {layout}"));
    }
    let flags = "--device cuda --comms nccl --stages 1,1 --extra-in-flight 1 --steps 1";
    desk.train(flags).fails(0, &["--extra-in-flight has no effect on NCCL"]);
}

#[test]
fn it_trains_every_family_adapters_and_images() {
    if desk().is_some() {
        assert_families_train_as_pytorch(OTHER_FAMILIES, "--device cuda --nproc 1");
        crate::finetunes::assert_tunes_alike(&["qwen3"], &["--device cuda --comms nccl --fsdp 2"]);
        crate::adapters::assert_quantizes_alike(
            &["llama"],
            &["--device cuda --comms nccl --fsdp 2"],
        );
        crate::finetunes::assert_classifies_alike(&["--device cuda --comms nccl --dp 2"]);
    }
}

#[test]
fn a_run_resumes_over_nccl_from_private_disks() {
    let Some(desk) = desk() else { return };
    desk.train("--out whole").succeeds();
    on_hosts(&desk, 2, "RANK", "--device cuda --comms nccl --stop-after 1").succeeds();
    on_hosts(&desk, 3, "RANK", "--device cuda --comms nccl --resume").succeeds();
    let [found, expected] = ["host0", "whole"].map(|run| desk.column(run, "loss"));
    assert_relatively_close("loss", &found, &expected, 1e-5);
}

#[test]
fn in_bf16_and_with_dropout_it_gives_the_cpus_losses() {
    let Some(desk) = desk() else { return };
    for (flags, tolerance) in [
        ("--precision bf16 --dp 2", 3e-3),
        ("--precision bf16 --fsdp 2", 3e-3),
        ("--precision bf16 --tp 2 --fsdp 2", 3e-3),
        ("--dropout 0.3 --tp 2 --sequence-parallel --recompute", 2e-6),
    ] {
        let [found, expected] = ["cuda --comms nccl", "cpu"].map(|device| {
            desk.train(&format!("--overwrite --device {device} {flags}")).succeeds();
            desk.column("out", "loss")
        });
        assert_relatively_close(flags, &found, &expected, tolerance);
    }
}

/// Its heads are 32 wide, so attention in bf16 is fused.
const TINY: &str = "--model tiny --steps 2 --batch-size 4 --seq-len 150";

#[test]
fn with_fused_attention_it_gives_the_cpus_losses_and_norms() {
    let Some(desk) = desk() else { return };
    let record = |len: usize| serde_json::json!({"text": "To be, or not to be. ".repeat(len)});
    let records = [7, 1, 3, 6, 2, 5, 1, 4].map(|len| record(len).to_string());
    std::fs::write(desk.path("records.jsonl"), records.join("\n")).unwrap();
    for flags in ["--tp 2 --fsdp 2", "--tp 2 --dp 2 --data records.jsonl --dropout 0.2"] {
        let [found, expected] = ["cuda --comms nccl", "cpu"].map(|device| {
            let run = format!("train {TINY} --precision bf16 --device {device} {flags}");
            let output = all_output(&mut desk.command(&format!("{run} --out out --overwrite")));
            assert!(!output.contains("fused attention"), "{output}");
            ["loss", "grad_norm"].map(|key| desk.column("out", key))
        });
        assert_relatively_close(flags, &found[0], &expected[0], 2e-3);
        // On any back end, bf16 moves a norm by some thousandths.
        assert_relatively_close(flags, &found[1], &expected[1], 1e-2);
    }
}

#[test]
fn a_plan_counts_the_kernels_scratch() {
    let Some(desk) = desk() else { return };
    let peaks = ["--precision f32", "--precision bf16 --no-fused-attention", "--precision bf16"];
    let [_, unfused, fused] = peaks.map(|flags| {
        let run = format!("{TINY} --device cuda --nproc 1 {flags}");
        let plan = desk.command(&format!("plan --json {run}")).succeeds();
        let planned = serde_json::from_str::<Value>(&plan).unwrap()["peak_bytes"].as_f64().unwrap();
        desk.command(&format!("train {run} --out out --overwrite")).succeeds();
        let real = desk.column("out", "peak_bytes")[1];
        // Attention on cuBLAS takes over 3 MB of scratch.
        assert!((planned - real).abs() < 30_000.0, "{flags}: {planned} and {real}");
        real
    });
    assert!(fused < unfused, "{fused} and {unfused}");
}

#[test]
fn the_examples_and_generation_run_on_it() {
    let Some(desk) = desk() else { return };
    assert_parallel_examples_pass("--device cuda --comms nccl");
    example("linear_memory", "--device cuda --comms nccl --nproc 2 -d 64 -m 2").succeeds();
    let [found, expected] = ["cuda", "cpu"].map(|device| {
        desk.command(&format!("generate --model start --prompt A --max-tokens 9 --device {device}"))
            .succeeds()
    });
    assert_eq!(found, expected);
}

#[test]
fn auto_takes_every_card_and_nccl() {
    let Some(desk) = desk() else { return };
    let printed = desk.train("--device auto").env("CUDA_VISIBLE_DEVICES", "1,4,5").succeeds();
    assert!(printed.contains("3 ranks with FSDP over nccl, on cuda"), "{printed}");
}

#[test]
fn with_a_library_missing_auto_says_why_and_a_request_is_refused() {
    let Some(desk) = desk() else { return };
    for (library, name) in [("driver", "NVIDIA driver"), ("nvrtc", "NVRTC"), ("cublas", "cuBLAS")] {
        let printed = all_output(&mut without(library, &desk.train("--overwrite --device auto")));
        assert!(printed.contains(name) && printed.contains("on cpu"), "{printed}");
        without(library, &desk.train("--device cuda"))
            .fails(2, &["--device cuda", name.trim_start_matches("NVIDIA ")]);
    }
    let printed = all_output(&mut without("nccl", &desk.train("--overwrite --device cuda --dp 2")));
    assert!(
        printed.contains("using the ring") && printed.contains("over shared memory"),
        "{printed}"
    );
    without("nccl", &desk.train("--device cuda --comms nccl --dp 2"))
        .fails(2, &["NCCL", "--comms tcp"]);
    desk.train("--device cpu --comms nccl").fails(2, &["rank 0 is not on CUDA"]);
}

#[test]
fn a_driver_older_than_nvrtc_works_and_one_too_old_is_named() {
    let Some(desk) = desk() else { return };
    desk.train("--device cuda --nproc 1").env("CUDA_STANDIN_NVRTC", "13.2").succeeds();
    desk.train("--device cuda --nproc 1")
        .env("CUDA_STANDIN_DRIVER", "11.4")
        .fails(2, &["11.4", "12"]);
}

#[test]
fn ranks_on_one_card_cannot_use_nccl_but_those_shown_only_their_own_can() {
    let Some(desk) = desk() else { return };
    let one_card = ("CUDA_VISIBLE_DEVICES", "3");
    desk.train("--device cuda --comms nccl --dp 2")
        .envs([one_card])
        .fails(2, &["GPU-", "--comms tcp"]);
    let printed = all_output(desk.train("--device cuda --dp 2").envs([one_card]));
    assert!(
        printed.contains("using the ring") && printed.contains("over shared memory"),
        "{printed}"
    );

    let inner = desk.train("--overwrite --device cuda --comms nccl");
    let mut launcher = desk.command("run --nproc 2 -- sh -c");
    launcher.arg("CUDA_VISIBLE_DEVICES=$LOCAL_RANK exec \"$0\" \"$@\"").arg(inner.get_program());
    assert!(launcher.args(inner.get_args()).succeeds().contains("over nccl"));
}

#[test]
fn a_card_that_fails_in_mid_run_ends_every_rank_with_no_model() {
    let Some(desk) = desk() else { return };
    let failure = [("CUDA_STANDIN_FAIL_AFTER", "400"), ("CUDA_STANDIN_FAIL_DEVICE", "1")];
    for comms in ["nccl", "tcp"] {
        let mut run =
            desk.train(&format!("--overwrite --device cuda --comms {comms} --fsdp 2 --steps 50"));
        run.envs(failure).fails(1, &["rank 1"]);
        assert!(!desk.path("out/model").exists());
    }
}

#[test]
fn a_steady_step_allocates_nothing_and_waits_only_for_its_norm_and_its_loss() {
    let Some(desk) = desk() else { return };
    // Both are past the steps in which ranks compare their speeds.
    let [short, long] = [6, 16].map(|steps| {
        let counters = desk.path(&format!("counters-{steps}"));
        let mut run =
            desk.train(&format!("--overwrite --device cuda --comms nccl --fsdp 2 --steps {steps}"));
        run.env("CUDA_STANDIN_COUNTERS", &counters).succeeds();
        let lines = std::fs::read_to_string(counters).unwrap();
        let processes: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        ["allocations", "pinned_allocations", "module_loads", "host_waits"].map(|name| {
            processes.iter().map(|process| process[name].as_u64().unwrap()).sum::<u64>()
        })
    });
    assert_eq!(long[..3], short[..3]);
    let [held, peak] = ["held_bytes", "peak_bytes"].map(|key| desk.column("out", key));
    assert!(held[5] == held[15] && held[15] >= peak[15], "{held:?} for {peak:?}");
    assert!(long[3] - short[3] <= 2 * 2 * 10, "{short:?} and {long:?}");
}

#[test]
fn a_run_that_is_refused_says_who_else_takes_the_card() {
    let Some(desk) = desk() else { return };
    let large = "--device cuda --model small --seq-len 256 --batch-size 64";
    let small_card = [("CUDA_STANDIN_MEMORY_MIB", "256"), ("CUDA_VISIBLE_DEVICES", "0")];
    // Each has what is free, or its share, less 16 MiB of reserve and a 20th for the pool's gaps.
    for (flags, taken, expected) in [
        ("--nproc 1", "0", "device 0) has 228 MiB"),
        ("--nproc 1", "112", "libraries hold 112 MiB of 256 MiB (see nvidia-smi), has 122 MiB"),
        // A stand-in's process does not see the other's 32 MiB.
        ("--dp 2", "0", "which 2 ranks share, has 122 MiB"),
    ] {
        let mut run = desk.train(&format!("{large} {flags}"));
        run.envs(small_card).env("CUDA_STANDIN_TAKEN_MIB", taken).fails(2, &[expected]);
    }
    // Each of NCCL's communicators takes a 32nd of the card.
    for (flags, expected) in [("--fsdp 2", "has 220 MiB"), ("--fsdp 2 --tp 2", "has 205 MiB")] {
        desk.train(&format!("{large} {flags}")).envs([small_card[0]]).fails(2, &[expected]);
    }
}

#[test]
fn a_note_says_when_the_precision_does_not_suit_the_card() {
    let Some(desk) = desk() else { return };
    for (capability, flags, expected) in [
        ("9.0", "", Some("tensor cores idle; --precision bf16")),
        ("9.0", "--tf32", None),
        ("9.0", "--precision bf16", None),
        ("7.5", "", None),
        ("7.5", "--tf32", Some("this card has 7.5, so --tf32 has no effect")),
    ] {
        let mut run = desk.train(&format!("--overwrite --device cuda --nproc 1 --steps 1 {flags}"));
        let printed = all_output(run.env("CUDA_STANDIN_CAPABILITY", capability));
        let notes = Vec::from_iter(printed.lines().filter(|line| line.starts_with("note:")));
        assert_eq!(notes.len(), usize::from(expected.is_some()), "{printed}");
        assert!(expected.is_none_or(|words| notes[0].contains(words)), "{printed}");
    }
}

#[test]
fn a_card_without_bf16_says_so_and_gives_the_cpus_losses_in_it() {
    let Some(desk) = desk() else { return };
    desk.train("--precision bf16 --out cpu").succeeds();
    let mut run = desk.train("--precision bf16 --device cuda --nproc 1");
    let printed = all_output(run.env("CUDA_STANDIN_CAPABILITY", "7.5"));
    assert!(printed.contains("this card has 7.5, so products run in f32"), "{printed}");
    let [found, expected] = ["out", "cpu"].map(|run| desk.column(run, "loss"));
    assert_relatively_close("loss", &found, &expected, 3e-3);
}

#[test]
fn doctor_tries_each_card_and_says_how_to_get_what_is_missing() {
    let Some(desk) = desk() else { return };
    let report =
        without("nccl", &desk.command("doctor")).env("CUDA_STANDIN_DEVICES", "2").succeeds();
    for words in ["works (card 1)", "libnvrtc", "nccl      missing:", "takes cuda, on 2 GPUs"] {
        assert!(report.contains(words), "{words:?} is not in: {report}");
    }
    let mut doctor = desk.command("doctor");
    doctor.envs([("CUDA_STANDIN_DEVICES", "1"), ("WGPU_ADAPTER_NAME", "no such adapter")]);
    assert!(doctor.succeeds().contains("  starts"));
}
