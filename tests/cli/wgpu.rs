//! `--device wgpu`, `--device auto` and `gradmesh doctor`.

#[path = "../common/adapter.rs"]
mod adapter;

use gradmesh::accel::Accelerator;

use crate::checkpoints::resuming::assert_resumes_on;
use crate::checkpoints::{RUN, assert_unbroken, desk_with_whole_run};
use crate::examples::{assert_parallel_examples_pass, example};
use crate::finetunes::{assert_classifies_alike, assert_tunes_alike};
use crate::parity::{OTHER_FAMILIES, assert_families_train_as_pytorch, assert_trains_as_pytorch};
use crate::support::{Desk, Outcome};

pub fn has_adapter() -> bool {
    adapter::open(Default::default()).is_some()
}

#[test]
fn it_trains_as_pytorch_does() {
    for layout in ["--nproc 1", "--dp 2", "--fsdp 2", "--tp 2 --sequence-parallel --recompute"]
        .into_iter()
        .filter(|_| has_adapter())
    {
        assert_trains_as_pytorch(&format!("--device wgpu {layout}"));
    }
}

#[test]
fn it_trains_every_family_adapters_and_images() {
    if has_adapter() {
        assert_families_train_as_pytorch(OTHER_FAMILIES, "--device wgpu");
        assert_tunes_alike(&["gpt2"], &["--device wgpu --fsdp 2"]);
        let layouts = ["--device wgpu --fsdp 2", "--device cpu,wgpu --tp 2"];
        crate::adapters::assert_quantizes_alike(&["llama"], &layouts);
        assert_classifies_alike(&["--device wgpu --dp 2"]);
    }
}

#[test]
fn beside_a_cpu_it_trains_as_pytorch_does_and_resumes_with_the_same_bits() {
    for layout in ["--dp 2 --shares 2,1", "--fsdp 2 --shares 2,1", "--tp 2", "--stages 1,1"]
        .into_iter()
        .filter(|_| has_adapter())
    {
        let flags = format!("--device cpu,wgpu {layout}");
        assert_trains_as_pytorch(&flags);
        let desk = desk_with_whole_run(&flags);
        let printed = desk.train(&format!("{RUN} {flags} --stop-after 3")).succeeds();
        assert!(printed.contains("1 x cpu") && printed.contains("1 x wgpu"), "{printed}");
        desk.train(&format!("{RUN} {flags} --resume")).succeeds();
        assert_unbroken(&desk, "out");
    }
}

#[test]
fn it_resumes_what_the_cpu_saved_and_the_cpu_what_it_saved() {
    if has_adapter() {
        assert_resumes_on(
            &["--device wgpu --nproc 1", "--device wgpu --fsdp 2"],
            "--tp 2 --fsdp 2",
        );
        assert_resumes_on(&["--fsdp 3"], "--device wgpu --tp 2");
    }
}

#[test]
fn it_generates_the_cpus_text_and_runs_the_examples() {
    if !has_adapter() {
        return;
    }
    let desk = Desk::new();
    let text = |device| {
        desk.command(&format!("generate --model start --prompt A --max-tokens 9 --device {device}"))
            .succeeds()
    };
    assert_eq!(text("wgpu"), text("cpu"));
    assert_parallel_examples_pass("--device wgpu");
    let printed = example("linear_memory", "--device wgpu --nproc 2 -d 64 -m 2").succeeds();
    assert!(printed.contains("rank 1, step 2"), "{printed}");
}

#[test]
fn a_software_driver_is_taken_only_on_request_and_is_named() {
    let Some(wgpu) = adapter::open(Default::default()) else { return };
    let (desk, is_software) = (Desk::new(), wgpu.name().contains("software"));
    let printed = desk.train("--device auto --nproc 1").env("CUDA_VISIBLE_DEVICES", "").succeeds();
    let is_slower = desk.command("doctor").succeeds().contains("more slowly");
    assert_eq!(printed.contains("on cpu"), is_software || is_slower, "{printed}");
    let printed = desk.train("--device wgpu --nproc 1 --overwrite").succeeds();
    assert!(printed.contains(&wgpu.name()), "{printed}");
    let report = desk.command("doctor").succeeds();
    assert!(report.matches("  works").count() >= 2 && !report.contains("FAILS"), "{report}");
}

#[test]
fn with_no_adapter_auto_takes_the_cpu_and_wgpu_says_why_it_cannot() {
    let desk = Desk::new();
    let hidden = [("WGPU_ADAPTER_NAME", "no such adapter"), ("CUDA_VISIBLE_DEVICES", "")];
    assert!(desk.train("--device auto").envs(hidden).succeeds().contains("on cpu"));
    let errors = desk.train("--device wgpu --fsdp 2").envs(hidden).fails(2, &["--device cpu"]);
    assert_eq!(errors.lines().count(), 1, "{errors}");
    assert!(desk.command("doctor").envs(hidden).succeeds().contains("missing: no usable adapter"));
}

#[test]
fn running_out_of_memory_names_the_sizes_and_the_flags() {
    let desk = Desk::with_huge_model();
    for device in ["cpu", "wgpu"].into_iter().filter(|&device| device == "cpu" || has_adapter()) {
        let words = ["out of memory", "2.2 TiB more", "--micro-batch-size"];
        desk.train(&format!("--device {device} --nproc 1 --ignore-plan")).fails(1, &words);
    }
}

#[test]
fn a_report_has_every_check_and_timing_of_the_cpu_and_no_address() {
    let desk = Desk::new();
    let hidden = [("WGPU_ADAPTER_NAME", "no such adapter"), ("CUDA_VISIBLE_DEVICES", "")];
    desk.command("doctor --report nowhere/report.txt").fails(2, &["nowhere/report.txt"]);

    let printed = desk.command("doctor --report report.txt").envs(hidden).succeeds();
    let report = std::fs::read_to_string(desk.path("report.txt")).unwrap();
    assert_eq!(report.matches("passes\n").count(), gradmesh::conformance::FAMILIES.len());
    assert_eq!([" GFLOP/s", " tokens/s"].map(|unit| report.matches(unit).count()), [2, 2]);
    assert!(report.contains("every check passed"), "{report}");
    assert!(printed.contains("127.0.0.1") && !report.contains("127.0.0.1"), "{report}");
}
