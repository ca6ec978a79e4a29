//! Activation recomputation.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use gradmesh::nn::{Activation, Context, Dropout, Init, Layer, Linear, Param, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::parallel::Recompute;
use gradmesh::{Device, Result, Tensor, no_grad};

use crate::support::{assert_fails, cpu, gradients, on_mesh};

/// Eight blocks, each of which counts its runs.
fn model(device: &Device, runs: &Rc<Cell<usize>>) -> Layer<Sequential> {
    device.set_seed(0);
    Sequential::new((0..8).map(|_| {
        let runs = Rc::clone(runs);
        let counted = move |x: &Tensor| x.tanh().inspect(|_| runs.set(runs.get() + 1));
        let inner = Sequential::new([
            Activation::new("tanh", counted).erased(),
            Dropout::new(0.3).erased(),
        ]);
        Sequential::new([
            Linear::new(device, 8, 64).erased(),
            inner.erased(),
            Linear::new(device, 64, 8).erased(),
        ])
    }))
}

/// The gradients after two passes, the runs of a block, and the bytes that a forward pass keeps.
fn outcome(device: &Device, recompute: Option<Recompute>) -> Result<(Vec<f32>, usize, usize)> {
    let runs = Rc::default();
    let (model, input) = (model(device, &runs), Tensor::randn(device, 0, &[512, 8])?);
    recompute.iter().try_for_each(|policy| policy.apply(&model))?;
    model.forward(&input)?.square()?.mean()?.backward()?;
    let before = device.memory().current_bytes;
    let loss = model.forward(&input)?.square()?.mean()?;
    let kept = device.memory().current_bytes - before;
    loss.backward()?;
    Ok((gradients(&model)?, runs.get() / 16, kept))
}

#[test]
fn the_gradients_have_the_same_bits_with_dropout_in_less_memory() -> Result<()> {
    let (expected, runs, kept) = outcome(&cpu(), None)?;
    assert_eq!(runs, 1);
    let blocks = Recompute::new().layer("*");
    for (recompute, expected_runs, share) in
        [(blocks.clone(), 2, 10), (blocks.layer("*.1"), 3, 10), (Recompute::new(), 2, 50)]
    {
        let (found, runs, own_kept) = outcome(&cpu(), Some(recompute))?;
        assert!(found == expected);
        assert_eq!(runs, expected_runs);
        assert!(own_kept * share < kept, "{own_kept} against {kept}");
    }
    Ok(())
}

#[test]
fn resharded_inputs_take_a_ranks_share_of_the_memory() -> Result<()> {
    let (expected, _, kept) = outcome(&cpu(), Some(Recompute::new().layer("*")))?;
    for (found, _, own_kept) in on_mesh(&[("tp", 3)], |mesh| {
        outcome(mesh.device(), Some(Recompute::new().layer("*").reshard_inputs(mesh.axis("tp")?)))
    }) {
        assert!(found == expected);
        assert!(own_kept * 2 < kept, "{own_kept} against {kept}");
    }
    Ok(())
}

#[test]
fn misuse_is_an_error_and_a_dropped_graph_frees_its_inputs() -> Result<()> {
    let (device, runs) = (cpu(), Rc::default());
    let (model, input) = (model(&device, &runs), Tensor::randn(&device, 0, &[4, 8])?);
    assert_fails(Recompute::new().layer("blocks.*").apply(&model), &["Recompute", "blocks.*"]);
    Recompute::new().layer("*").apply(&model)?;
    no_grad(|| model.forward(&input))?;
    let idle = device.memory().current_bytes;
    drop(model.forward(&input)?);
    assert_eq!(device.memory().current_bytes, idle);

    model.forward(&input)?.sum()?.backward()?;
    let loss = model.forward(&input)?.sum()?;
    Sgd::new(model.parameters(), 0.1).step()?;
    assert_fails(loss.backward(), &["changed after forward"]);

    let loss = model.forward(&input)?.sum()?;
    model.eval();
    assert_fails(loss.backward(), &["recomputation", "mode"]);
    Ok(())
}

#[test]
fn a_parameter_can_be_the_input() -> Result<()> {
    let gradients_with = |recompute: bool| {
        let device = cpu();
        let model = Sequential::new((0..3).map(|_| Linear::new(&device, 4, 4)));
        if recompute {
            Recompute::new().apply(&model)?;
        }
        let queries = Param::new(&device, &[3, 4], Init::Normal(1.0));
        model.forward(&queries.value()?)?.square()?.sum()?.backward()?;
        gradients(&model)
    };
    assert_eq!(gradients_with(true)?, gradients_with(false)?);
    Ok(())
}

type FindMask = fn(&RefCell<Tensor>) -> Result<Tensor>;

/// The gradients of two passes with different masks, which `mask` finds, and then one backward.
fn masked_gradients(recompute: Option<Recompute>, mask: FindMask) -> Result<Vec<f32>> {
    let device = cpu();
    let cell = Rc::new(RefCell::new(Tensor::zeros(&device, &[2])?));
    let held = Rc::clone(&cell);
    let masked = Activation::new("mask", move |x| x.mul(&mask(&held)?));
    let model = Sequential::new([Linear::new(&device, 2, 2).erased(), masked.erased()]);
    recompute.iter().try_for_each(|policy| policy.apply(&model))?;
    let mut total = Tensor::zeros(&device, &[])?;
    // The masks have the same sum and the same norm.
    for (seed, values) in [(0, [1.0, 0.0]), (1, [0.0, 1.0])] {
        cell.replace(Tensor::from_slice(&device, &values, &[2])?);
        let context = Context::new().with_input("mask", cell.borrow().clone());
        let input = Tensor::randn(&device, seed, &[3, 2])?;
        total = total.add(&context.scope(|| model.forward(&input))?.sum()?)?;
    }
    total.backward()?;
    gradients(&model)
}

#[test]
fn a_mask_in_the_context_is_found_again_and_one_in_a_changed_cell_is_an_error() -> Result<()> {
    let from_context = |_: &RefCell<Tensor>| Context::current().input("mask").cloned();
    let expected = masked_gradients(None, from_context)?;
    assert!(expected.iter().all(|&gradient| gradient != 0.0));
    for recompute in [Recompute::new(), Recompute::new().assume_pure()] {
        assert_eq!(masked_gradients(Some(recompute), from_context)?, expected);
    }
    let from_cells: [FindMask; 3] = [
        |cell| Ok(cell.borrow().clone()),
        |cell| cell.borrow().scale(2.0),
        |cell| Tensor::from_slice(cell.borrow().device(), &cell.borrow().to_vec()?, &[2]),
    ];
    for from_cell in from_cells {
        let outcome = masked_gradients(Some(Recompute::new()), from_cell);
        assert_fails(outcome, &["recomputation", "other values", "Context"]);
    }
    Ok(())
}

#[test]
fn a_forward_may_unwrap_and_only_a_pure_one_ends_before_its_last_product() -> Result<()> {
    let run = |recompute: Option<Recompute>, unwraps: bool| {
        let (device, ends) = (cpu(), Rc::new(Cell::new(0)));
        let (linear, counted) = (Linear::new(&device, 4, 4), Rc::clone(&ends));
        let inner = linear.clone();
        let model = Activation::new("twice", move |x| {
            let output = inner.forward(&inner.forward(x)?.tanh()?);
            let output = if unwraps { output.expect("the product fits") } else { output? };
            counted.set(counted.get() + 1);
            Ok(output)
        });
        recompute.iter().try_for_each(|policy| policy.apply(&model))?;
        model.forward(&Tensor::randn(&device, 0, &[3, 4])?)?.sum()?.backward()?;
        Ok::<_, gradmesh::Error>((gradients(&linear)?, ends.get()))
    };
    let (expected, _) = run(None, true)?;
    assert_eq!(run(Some(Recompute::new()), true)?, (expected.clone(), 2));
    assert_eq!(run(Some(Recompute::new().assume_pure()), false)?, (expected, 1));
    Ok(())
}
