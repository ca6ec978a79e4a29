//! Every layout gives the numbers that PyTorch gave in `tests/reference/models.py`.

use crate::support::{Desk, Outcome, assert_relatively_close, read_json, read_tensors, reference};

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[track_caller]
pub fn assert_trains_as_pytorch(layout: &str) {
    assert_families_train_as_pytorch(&["biased", "tied"], layout);
}

pub const OTHER_FAMILIES: &[&str] =
    &["mistral", "qwen2", "qwen3", "gpt2", "smollm3", "phi3", "gemma3", "gemma4", "qwen3.5"];

#[track_caller]
pub fn assert_families_train_as_pytorch(models: &[&str], layout: &str) {
    for &model in models {
        let (desk, folder) = (Desk::with_model(model), reference(model));
        let expected = read_json(&folder.join("expected.json"));
        desk.train(&format!("{} {layout}", expected["flags"].as_str().unwrap())).succeeds();

        for (key, tolerance) in [("loss", 2e-6), ("grad_norm", 2e-5), ("lr", 1e-12)] {
            let steps = expected["steps"].as_array().unwrap().iter();
            let wanted: Vec<f64> = steps.map(|step| step[key].as_f64().unwrap()).collect();
            let what = format!("{key} of {model} with {layout:?}");
            assert_relatively_close(&what, &desk.column("out", key), &wanted, tolerance);
        }
        let [first, last] = ["model", "expected"]
            .map(|name| read_tensors(&folder.join(format!("{name}.safetensors"))));
        let found = desk.weights("out");
        assert!(found.keys().eq(first.keys()));
        for (name, (shape, mut values)) in found {
            // A bias on the keys has no gradient but rounding, which Adam makes into whole steps.
            if name.ends_with("c_attn.bias") {
                let keys = shape[0] / 3..shape[0] / 3 * 2;
                values[keys.clone()].copy_from_slice(&last[&name].1[keys]);
            }
            assert_eq!(shape, last[&name].0);
            if name.ends_with("layer_scalar") {
                assert_eq!(values, first[&name].1);
                continue;
            }
            let share =
                distance(&values, &last[&name].1) / distance(&first[&name].1, &last[&name].1);
            assert!(
                share < 2e-3,
                "{name} of {model} with {layout:?} is off by {share} of its update"
            );
        }
    }
}

#[test]
fn one_rank() {
    assert_trains_as_pytorch("");
    assert_trains_as_pytorch("--micro-batch-size 2 --threads 3");
}

#[test]
fn the_other_families() {
    for layout in
        ["", "--tp 2 --fsdp 2", "--tp 4 --sequence-parallel --recompute --micro-batch-size 2"]
    {
        assert_families_train_as_pytorch(OTHER_FAMILIES, layout);
    }
}

#[test]
fn ddp() {
    assert_trains_as_pytorch("--dp 2");
    assert_trains_as_pytorch("--dp 3 --micro-batch-size 1");
}

#[test]
fn fsdp() {
    assert_trains_as_pytorch("--fsdp 2");
    assert_trains_as_pytorch("--nproc 4 --micro-batch-size 1");
}

#[test]
fn hsdp() {
    assert_trains_as_pytorch("--dp 2 --fsdp 2");
}

#[test]
fn more_ranks_than_samples() {
    assert_trains_as_pytorch("--nproc 6 --dp 2");
}

#[test]
fn tensor_parallel() {
    assert_trains_as_pytorch("--tp 2");
    assert_trains_as_pytorch("--tp 4 --sequence-parallel --micro-batch-size 2");
    assert_trains_as_pytorch("--dp 2 --fsdp 2 --tp 2 --recompute");
}

#[test]
fn pipelines() {
    assert_trains_as_pytorch("--pp 2");
    assert_trains_as_pytorch("--stages 0,2,0 --extra-in-flight 1 --micro-batch-size 2");
    assert_families_train_as_pytorch(&["tied", "gemma4"], "--pp 2 --fsdp 2 --tp 2 --recompute");
}

#[test]
fn bf16_stays_near_f32_and_is_not_f32() {
    let desk = Desk::with_model("biased");
    desk.train("").succeeds();
    desk.train("--out half --precision bf16 --fsdp 2 --tp 2 --sequence-parallel --recompute")
        .succeeds();
    let [full, half] = ["out", "half"].map(|out| desk.column(out, "loss"));
    assert_relatively_close("loss", &half, &full, 1e-2);
    assert!((half[0] / full[0] - 1.0).abs() > 1e-5);
}

#[test]
fn dropout_changes_the_numbers_alike_on_every_layout() {
    let desk = Desk::new();
    desk.set_config("attention_dropout", 0.4);
    let losses = |flags: &str| {
        desk.train(&format!("--overwrite {flags}")).succeeds();
        desk.column("out", "loss")
    };
    let alone = losses("");
    assert_relatively_close(
        "loss",
        &losses("--fsdp 3 --tp 2 --micro-batch-size 1 --recompute"),
        &alone,
        2e-6,
    );
    assert_relatively_close("loss", &losses("--stages 1,1 --recompute"), &alone, 2e-6);
    assert!((losses("--dropout 0")[0] - alone[0]).abs() > 1e-3);
}
