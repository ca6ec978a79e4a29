//! Recording, backward, and the life of a graph.

use gradmesh::nn::{Activation, LayerNorm, Linear, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::{Gradients, Result, Tensor, no_grad};

use super::{device, gradient, param, vector};
use crate::support::assert_fails;

#[test]
fn no_grad_and_detach_stop_recording() -> Result<()> {
    let x = param(&device(), &[3.0]);
    let tracked = x.value()?;
    let untracked = no_grad(|| {
        no_grad(|| ());
        tracked.square()
    })?;
    assert_fails(untracked.backward(), &["backward", "no_grad"]);
    tracked.mul(&tracked.detach())?.add(&untracked)?.backward()?;
    assert_eq!(gradient(&x), [3.0]);
    Ok(())
}

#[test]
fn recording_resumes_after_a_panic_under_no_grad() -> Result<()> {
    let unwound = std::panic::catch_unwind(|| no_grad(|| std::panic::resume_unwind(Box::new(()))));
    assert!(unwound.is_err());
    assert!(param(&device(), &[1.0]).value()?.requires_grad());
    Ok(())
}

#[test]
fn a_custom_operation_gives_gradients_only_where_they_are_wanted() -> Result<()> {
    let device = device();
    let x = param(&device, &[2.0, 3.0]);
    let (a, b) = (x.value()?, vector(&device, &[5.0, 7.0]));
    let saved = b.save();
    let y = no_grad(|| a.mul(&b))?.with_gradient("product", &[&a, &b], move |dy, inputs| {
        assert!(inputs.wants(0) && !inputs.wants(1));
        inputs.add(0, || dy.mul(&saved.get()?))?;
        inputs.add(1, || panic!("a constant needs no gradient"))
    });
    y.scale(2.0)?.sum()?.backward()?;
    assert_eq!(gradient(&x), [10.0, 14.0]);
    Ok(())
}

#[test]
fn a_faulty_custom_operation_is_an_error() -> Result<()> {
    type Backward = fn(Tensor, &mut Gradients) -> Result<()>;
    let faults: [(Backward, &str); 4] = [
        (|dy, inputs| inputs.add(0, || Ok(dy)), "no gradient for input 1"),
        (|dy, inputs| inputs.add(2, || Ok(dy)), "no input 2"),
        (|dy, inputs| inputs.add(0, || dy.sum()), "shape [2]"),
        (|_, inputs| inputs.add(0, || Tensor::zeros(&device(), &[2])), "device"),
    ];
    let x = param(&device(), &[2.0, 3.0]).value()?;
    for (backward, words) in faults {
        let y = x.detach().with_gradient("faulty", &[&x, &x], backward);
        assert_fails(y.sum()?.backward(), &["faulty", words]);
    }
    Ok(())
}

#[test]
fn backward_through_a_freed_graph_fails_and_adds_nothing() -> Result<()> {
    let x = param(&device(), &[3.0]);
    let y = x.value()?.square()?;
    y.backward()?;
    assert_fails(y.backward(), &["backward", "square", "run forward again"]);
    assert_fails(y.add(&x.value()?)?.backward(), &["backward", "square"]);
    assert_eq!(gradient(&x), [6.0]);
    Ok(())
}

#[test]
fn a_wrong_first_gradient_leaves_the_graph_whole() -> Result<()> {
    let (device, other) = (device(), device());
    let x = param(&device, &[1.0, 2.0]);
    let y = x.value()?.square()?;
    assert_fails(y.backward(), &["backward", "[2]", "sum or mean"]);
    assert_fails(y.backward_with(&vector(&device, &[1.0])), &["backward", "[1]", "[2]"]);
    assert_fails(y.backward_with(&vector(&other, &[1.0, 1.0])), &["backward", "device"]);
    y.sum()?.backward()?;
    assert_eq!(gradient(&x), [2.0, 4.0]);
    Ok(())
}

#[test]
fn backward_after_a_parameter_changed_fails() -> Result<()> {
    let device = device();
    let x = param(&device, &[3.0]);
    let stale = x.value()?.square()?;
    x.value()?.backward()?;
    Sgd::new([x.clone()], 1.0).step()?;
    assert_fails(stale.backward(), &["backward", "[1]", "changed after forward"]);

    let stale = x.value()?.unsqueeze(0)?.square()?;
    x.assign(&vector(&device, &[5.0]))?;
    assert_fails(stale.backward(), &["changed after forward"]);
    Ok(())
}

#[test]
fn gradients_add_up_until_they_are_cleared_and_change_no_other_tensor() -> Result<()> {
    let device = device();
    let (a, b) = (param(&device, &[0.0, 0.0]), param(&device, &[0.0, 0.0]));
    let given = vector(&device, &[1.0, 2.0]);
    a.value()?.add(&b.value()?)?.backward_with(&given)?;
    let first = a.full_grad()?.unwrap();
    a.value()?.backward_with(&given)?;
    a.value()?.narrow(0, 1, 1)?.backward()?;
    assert_eq!(gradient(&a), [2.0, 5.0]);
    assert_eq!([gradient(&b), first.to_vec()?, given.to_vec()?], [[1.0, 2.0]; 3]);
    a.zero_grad();
    assert!(a.full_grad()?.is_none());
    a.value()?.sum()?.backward()?;
    assert_eq!(gradient(&a), [1.0, 1.0]);
    Ok(())
}

#[test]
fn a_long_chain_is_run_and_dropped_without_overflowing_the_stack() -> Result<()> {
    let links: [fn(&Tensor) -> Result<Tensor>; 3] = [
        Tensor::neg,
        |x| x.maximum(x),
        |x| {
            let held = x.clone();
            Ok(x.detach().with_gradient("holds its input", &[x], move |dy, inputs| {
                inputs.add(0, || dy.reshape(held.shape()))
            }))
        },
    ];
    for link in links {
        let x = param(&device(), &[1.0]);
        let chain = || (0..100_000).try_fold(x.value()?, |x, _| link(&x));
        drop(chain()?);
        chain()?.backward()?;
        assert_eq!(gradient(&x), [1.0]);
    }
    Ok(())
}

#[test]
fn memory_is_flat_over_many_passes() -> Result<()> {
    let device = device();
    let model = Sequential::new([
        Linear::new(&device, 8, 16).erased(),
        LayerNorm::new(&device, 16, 1e-5).erased(),
        Activation::new("softmax", |x| x.softmax(-1)).erased(),
    ]);
    let x = Tensor::randn(&device, 0, &[4, 8])?;
    let forward = || model.forward(&x)?.square()?.mean();
    forward()?.backward()?;
    let idle = device.memory().current_bytes;
    for _ in 0..1000 {
        let recorded = forward()?;
        assert!(device.memory().current_bytes > idle + 2 * size_of::<[[f32; 16]; 4]>());
        drop(recorded);
        assert_eq!(device.memory().current_bytes, idle);
    }
    for _ in 0..1000 {
        let (unrecorded, finished) = (no_grad(forward)?, forward()?);
        finished.backward()?;
        let held = device.memory().current_bytes - idle;
        drop((unrecorded, finished));
        assert_eq!(device.memory().current_bytes, idle);
        let _two_numbers = [Tensor::zeros(&device, &[])?, Tensor::zeros(&device, &[])?];
        assert_eq!(device.memory().current_bytes - idle, held);
    }
    Ok(())
}
