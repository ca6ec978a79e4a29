//! A pass that cannot go on is an error on every rank, and never a hang or a wrong number.

use gradmesh::nn::{Activation, Layer, Sequential};
use gradmesh::optim::Sgd;
use gradmesh::{Error, Result, Tensor, no_grad};

use super::layout::{Layout, Rank, Units};
use super::net::Routed;
use crate::support::assert_fails;

fn wrapped(rank: &Rank) -> Result<(Layer<Routed>, Tensor)> {
    let model = Routed::new(rank.device(), 6);
    rank.wrap(&model)?;
    Ok((model, Tensor::randn(rank.device(), 0, &[2, 4])?))
}

fn fsdp() -> Layout {
    Layout::fsdp(3, Units::Linears, true)
}

#[test]
fn a_read_of_a_freed_unit_names_it_and_ends_every_rank() {
    for culprits in [1..2, 0..3] {
        let results = fsdp().run(|rank| {
            let (model, x) = wrapped(rank)?;
            if culprits.contains(&rank.share()) {
                model.route.set(&[0, 2, 1]);
            }
            Ok(model.forward(&x).and_then(|output| output.sum()?.backward()))
        });
        for (rank, result) in results.into_iter().enumerate() {
            let message = result.unwrap_err().to_string();
            // A culprit may find that another has already left.
            let named = message.contains("its unit, layers.1,") && culprits.contains(&rank);
            let lost = message.contains("lost rank") && culprits != (rank..rank + 1);
            assert!(named || lost, "rank {rank}: {message}");
        }
    }
}

#[test]
fn a_value_that_is_used_long_after_its_read_names_a_unit_in_backward() {
    fsdp().run(|rank| {
        let (model, x) = wrapped(rank)?;
        let output = model.call(&x, |model, x| {
            let first = model.layers[0].weight.value()?;
            model.layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?.matmul(&first)
        })?;
        assert_fails(output.sum()?.backward(), &["layers.5", "reshard_after_forward"]);
        rank.mesh.world().barrier()
    });
}

#[test]
fn a_sharded_parameter_cannot_be_read_outside_a_call() {
    fsdp().run(|rank| {
        let (model, x) = wrapped(rank)?;
        assert_fails(model.layers[2].forward(&x), &["layers.2.weight", "outside a call"]);
        model.forward(&x)?.sum()?.backward()
    });
}

#[test]
fn backward_after_a_step_is_an_error() {
    for layout in [Layout::ddp(2, 1), fsdp()] {
        layout.run(|rank| {
            let (model, x) = wrapped(rank)?;
            model.forward(&x)?.sum()?.backward()?;
            let stale = model.forward(&x)?.sum()?;
            Sgd::new(model.parameters(), 0.1).step()?;
            assert_fails(stale.backward(), &["changed after forward"]);
            Ok(())
        });
    }
}

/// Its gathers would pair with those of other units on the ranks that went on.
#[test]
fn a_model_is_refused_once_a_pass_has_stopped_halfway() {
    fsdp().run(|rank| {
        let (model, x) = wrapped(rank)?;
        model.route.set(&[1, 0]);
        assert_fails(no_grad(|| model.forward(&x)), &["layers.0"]);
        model.route.set(&[0, 1]);
        assert_fails(no_grad(|| model.forward(&x)), &["earlier pass", "out of step"]);
        rank.mesh.world().barrier()
    });
}

#[test]
fn ddp_goes_on_after_an_error_in_forward() {
    Layout::ddp(2, 1).run(|rank| {
        let (model, x) = wrapped(rank)?;
        if rank.share() == 1 {
            assert_fails(model.forward(&x.narrow(1, 0, 3)?), &["linear"]);
        }
        model.forward(&x)?.sum()?.backward()
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    InForward,
    InBackward,
    Panic,
}

fn faulty(fault: Option<Fault>) -> Layer<Activation> {
    let broken = || Error::invalid("faulty", "it broke");
    Activation::new("faulty", move |x| match fault {
        None => Ok(x.clone()),
        Some(Fault::InForward) => Err(broken()),
        Some(Fault::InBackward) => {
            Ok(x.detach().with_gradient("faulty", &[x], move |_, _| Err(broken())))
        }
        Some(Fault::Panic) => panic!("it broke"),
    })
}

#[test]
fn a_rank_that_fails_in_a_step_ends_the_others() {
    let layouts = [Layout::ddp(3, 1), fsdp(), Layout::hsdp(2, 2, Units::Linears, true)];
    for layout in layouts {
        for fault in [Fault::InForward, Fault::InBackward, Fault::Panic] {
            let results = layout.run(|rank| {
                let step = || {
                    let half = || Routed::new(rank.device(), 3).erased();
                    let middle = faulty((rank.share() == 1).then_some(fault)).erased();
                    let model = Sequential::new([half(), middle, half()]);
                    rank.wrap(&model)?;
                    model.forward(&Tensor::randn(rank.device(), 0, &[2, 4])?)?.sum()?.backward()
                };
                let caught = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
                Ok(caught.unwrap_or_else(|_| Err(Error::invalid("faulty", "it broke"))))
            });
            for (rank, result) in results.into_iter().enumerate() {
                assert_fails(result, &[if rank == 1 { "it broke" } else { "lost rank" }]);
            }
        }
    }
}
