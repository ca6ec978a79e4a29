//! What a rank holds, by its device's own count.

use gradmesh::nn::{Layer, Linear, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::{Result, Tensor, no_grad};

use super::layout::{Layout, Rank, Units};

const WIDTH: usize = 64;
const LAYER_BYTES: usize = WIDTH * WIDTH * size_of::<f32>();
const MODEL_BYTES: usize = 48 * LAYER_BYTES;

fn wrapped(rank: &Rank) -> Result<(Layer<Sequential>, Tensor)> {
    let layer = |_| Sequential::new([Linear::without_bias(rank.device(), WIDTH, WIDTH)]);
    let model = Sequential::new((0..MODEL_BYTES / LAYER_BYTES).map(layer));
    rank.wrap(&model)?;
    Ok((model, Tensor::randn(rank.device(), 0, &[1, WIDTH])?))
}

/// What the back end's kernels take for themselves, as one layer alone shows. No layout changes it.
fn scratch_bytes() -> usize {
    Layout::REFERENCE.run(|rank| {
        let layer = Linear::without_bias(rank.device(), WIDTH, WIDTH);
        let x = Tensor::randn(rank.device(), 0, &[1, WIDTH])?;
        layer.forward(&layer.forward(&x)?)?.sum()?.backward()?;
        Ok(rank.device().memory().peak_bytes - 2 * LAYER_BYTES)
    })[0]
}

/// The peak, less scratch, of each of `count` runs of `work`. The first counts from the start.
fn peaks(rank: &Rank, count: usize, mut work: impl FnMut() -> Result<()>) -> Result<Vec<usize>> {
    let scratch = scratch_bytes();
    let peak = |_| {
        work()?;
        let peak = rank.device().memory().peak_bytes - scratch;
        rank.device().reset_peak_memory();
        Ok(peak)
    };
    (0..count).map(peak).collect()
}

/// The most that any rank held in training, which is checked to be flat from the second step.
fn training_peak(layout: Layout) -> usize {
    let each = layout.run(|rank| {
        let (model, x) = wrapped(rank)?;
        let mut optimizer = Sgd::new(model.parameters(), 0.1);
        let peaks = peaks(rank, 4, || {
            model.forward(&x)?.sum()?.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();
            Ok(())
        })?;
        assert!(peaks[1..].iter().all(|&peak| peak == peaks[1]), "{peaks:?}");
        Ok(peaks)
    });
    each.concat().into_iter().max().unwrap()
}

#[test]
fn fsdp_never_holds_the_whole_model() {
    // Shards of values and gradients; two gathered units; up to three units' gradients in transit.
    let peak = training_peak(Layout::fsdp(4, Units::Linears, true));
    assert!(peak <= MODEL_BYTES / 2 + 5 * LAYER_BYTES, "{peak} of {MODEL_BYTES}");
    let peak = training_peak(Layout::hsdp(2, 3, Units::Linears, true));
    assert!(peak < MODEL_BYTES, "{peak} of {MODEL_BYTES}");
}

#[test]
fn without_resharding_fsdp_holds_whole_values_but_not_whole_gradients() {
    let peak = training_peak(Layout::fsdp(4, Units::Linears, false));
    let expected = MODEL_BYTES..=MODEL_BYTES * 3 / 2 + 5 * LAYER_BYTES;
    assert!(expected.contains(&peak), "{peak} of {MODEL_BYTES}");
}

#[test]
fn ddp_holds_one_copy_of_the_gradients() {
    let peak = training_peak(Layout::ddp(2, 4 * LAYER_BYTES));
    assert!(peak <= 2 * MODEL_BYTES + 2 * LAYER_BYTES, "{peak} of {MODEL_BYTES}");
}

#[test]
fn a_long_forward_only_loop_stays_flat() {
    for (reshard, recorded) in [(true, false), (true, true), (false, false), (false, true)] {
        Layout::fsdp(2, Units::Linears, reshard).run(|rank| {
            let (model, x) = wrapped(rank)?;
            let forward = || model.forward(&x).map(drop);
            let peaks = peaks(rank, 20, || if recorded { forward() } else { no_grad(forward) })?;
            assert!(peaks[1..].iter().all(|&peak| peak == peaks[1]), "{peaks:?}");
            assert!(!reshard || peaks[1] <= MODEL_BYTES / 2 + 4 * LAYER_BYTES, "{peaks:?}");
            let held = rank.device().memory().current_bytes - scratch_bytes();
            assert!(recorded || held < MODEL_BYTES / 2 + LAYER_BYTES, "{held}");
            Ok(())
        });
    }
}
