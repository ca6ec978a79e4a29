//! Redistributions, with values and gradients.

use gradmesh::nn::{Init, Param};
use gradmesh::optim::AdamW;
use gradmesh::parallel::Placement::{self, Partial, Replicate, Shard};
use gradmesh::parallel::{Axis, DTensor, DeviceMesh};
use gradmesh::{Result, Tensor};

use crate::support::{assert_close, assert_fails, cpu, on_mesh};

/// Axes with their placements, in the order that they cut.
type Placed<'a> = Vec<(&'a Axis, Placement)>;

/// Small whole numbers, so that every sum is exact.
fn counting(mesh: &DeviceMesh, shape: &[usize], first: usize) -> Result<Tensor> {
    let values = (first..).take(shape.iter().product()).map(|value| value as f32);
    Tensor::from_slice(mesh.device(), &values.collect::<Vec<_>>(), shape)
}

/// This rank's box of `whole`, worked out with no collective.
fn own_box(whole: &Tensor, placed: &Placed) -> Result<Tensor> {
    placed.iter().try_fold(whole.clone(), |x, &(axis, placement)| match placement {
        Shard(dim) => Ok(x.chunk(axis.size(), dim as isize)?.remove(axis.rank())),
        _ => Ok(x),
    })
}

/// As [`own_box`], and along each partial axis a different term on every rank.
fn own_term(whole: &Tensor, placed: &Placed) -> Result<Tensor> {
    let mut partial = placed.iter().filter(|(_, placement)| *placement == Partial);
    partial.try_fold(own_box(whole, placed)?, |x, (axis, _)| match axis.rank() {
        0 => x.scale(2.0 - (1..=axis.size()).sum::<usize>() as f32),
        rank => x.scale(rank as f32 + 1.0),
    })
}

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor, what: &str) {
    let contents = |x: &Tensor| (x.shape().to_vec(), x.to_vec().unwrap());
    assert_eq!(contents(found), contents(expected), "{what}");
}

fn check_move(
    mesh: &DeviceMesh,
    shape: &[usize],
    from: &Placed,
    (axis, to): (&Axis, Placement),
) -> Result<()> {
    let what = format!("{shape:?} from {from:?} to {to:?} along {}", axis.name());
    let (whole, weights) = (counting(mesh, shape, 1)?, counting(mesh, shape, 100)?);
    let local = Param::from_tensor(&own_term(&whole, from)?)?;
    let moved = DTensor::from_local(&local.value()?, shape, from)?.redistribute(axis, to)?;

    // The moved axis cuts last, but for the axes that had cut its old pieces.
    let place = from.iter().position(|&(other, _)| other == axis).unwrap();
    let mut placed = from.clone();
    if from[place].1 != to {
        let inside = |&(_, placement): &(&Axis, Placement)| {
            matches!(placement, Shard(_)) && placement == from[place].1
        };
        let (inner, others): (Placed, Placed) = from[place + 1..].iter().copied().partition(inside);
        placed = [&from[..place], &others, &[(axis, to)], &inner].concat();
    }
    assert_eq!(moved.shape(), shape);
    assert!(placed.iter().all(|&(axis, placement)| moved.placement(axis) == placement), "{what}");
    if placed.iter().all(|&(_, placement)| placement != Partial) {
        assert_same(&moved.to_local(), &own_box(&whole, &placed)?, &what);
    }
    let full = moved.full()?;
    assert_same(&full, &whole, &what);
    full.mul(&weights)?.sum()?.backward()?;
    assert_same(&local.local_grad()?.unwrap(), &own_box(&weights, from)?, &what);
    Ok(())
}

fn placements(shape: &[usize]) -> Vec<Placement> {
    [Replicate, Partial].into_iter().chain((0..shape.len()).map(Shard)).collect()
}

#[test]
fn every_move_along_one_axis() {
    for ranks in [1, 2, 4] {
        on_mesh(&[("x", ranks)], |mesh| {
            let axis = mesh.axis("x")?;
            for shape in [&[][..], &[1], &[5, 3], &[0, 2], &[2, 3, 4]] {
                for from in placements(shape) {
                    for to in placements(shape) {
                        check_move(mesh, shape, &vec![(&axis, from)], (&axis, to))?;
                    }
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_move_on_a_mesh_of_two_axes() {
    on_mesh(&[("x", 2), ("y", 3)], |mesh| {
        let (x, y, shape) = (mesh.axis("x")?, mesh.axis("y")?, [7, 2]);
        let all = placements(&shape);
        for (first, second) in [(&x, &y), (&y, &x)] {
            for (&a, &b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
                for target in all.iter().flat_map(|&to| [(first, to), (second, to)]) {
                    check_move(mesh, &shape, &vec![(first, a), (second, b)], target)?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn inner_cuts_keep_their_order_when_an_outer_one_is_undone() {
    on_mesh(&[("x", 2), ("y", 2), ("z", 2)], |mesh| {
        let axes = [mesh.axis("x")?, mesh.axis("y")?, mesh.axis("z")?];
        let from = axes.iter().map(|axis| (axis, Shard(0))).collect();
        check_move(mesh, &[11], &from, (&axes[0], Replicate))
    });
}

#[test]
fn a_replicated_parameter_on_sharded_activations_sums_its_gradient() {
    fn train(weight: &Param, loss: impl Fn(Tensor) -> Result<Tensor>) -> Result<Vec<f32>> {
        let (mut optimizer, mut seen) = (AdamW::new([weight.clone()], 0.1), Vec::new());
        for _ in 0..3 {
            loss(weight.value()?)?.backward()?;
            seen.extend(weight.local_grad()?.unwrap().to_vec()?);
            optimizer.step()?;
            optimizer.zero_grad();
        }
        Ok([seen, weight.local_value()?.to_vec()?].concat())
    }
    let device = cpu();
    let x = Tensor::randn(&device, 1, &[5, 3]).unwrap();
    let weight = Param::new(&device, &[2, 3], Init::Normal(1.0));
    let expected = train(&weight, |weight| x.linear(&weight, None)?.square()?.sum()).unwrap();

    for (rows, columns) in [(1, 4), (2, 3)] {
        let each = on_mesh(&[("a", rows), ("b", columns)], |mesh| {
            let (a, b) = (mesh.axis("a")?, mesh.axis("b")?);
            let x = DTensor::replicated(&Tensor::randn(mesh.device(), 1, &[5, 3])?);
            let x = x.redistribute(&a, Shard(0))?.redistribute(&b, Shard(0))?.to_local();
            train(&Param::new(mesh.device(), &[2, 3], Init::Normal(1.0)), |weight| {
                let weight =
                    DTensor::replicated(&weight).to_local_with_partial_gradient(&[&a, &b])?;
                let local_loss = x.linear(&weight, None)?.square()?.sum()?;
                DTensor::from_local(&local_loss, &[], &[(&a, Partial), (&b, Partial)])?.full()
            })
        });
        assert_close("gradients and values", &each[0], &expected, 1e-5);
        assert!(each.iter().all(|copy| *copy == each[0]), "the copies differ");
    }
}

#[test]
fn wrong_placements_are_refused() {
    on_mesh(&[("x", 2)], |mesh| {
        let (x, world, local) = (mesh.axis("x")?, mesh.world(), counting(mesh, &[2, 3], 0)?);
        let placed = |shape: &[usize], placed: Placed| DTensor::from_local(&local, shape, &placed);
        assert_fails(placed(&[6, 3], vec![(&x, Shard(0))]), &["[3, 3]", "[2, 3]"]);
        assert_fails(placed(&[2, 3], vec![(&x, Shard(2))]), &["no dimension 2"]);
        assert_fails(placed(&[2, 3], vec![(&x, Partial), (&x, Partial)]), &["two placements"]);
        assert_fails(placed(&[8, 3], vec![(&x, Shard(0)), (world, Shard(0))]), &["x", "world"]);

        let (sharded, whole) =
            (placed(&[4, 3], vec![(&x, Shard(0))])?, DTensor::replicated(&local));
        assert_fails(sharded.redistribute(world, Shard(1)), &["x", "world"]);
        assert_fails(sharded.to_local_with_partial_gradient(&[&x]), &["not replicated along x"]);
        assert_fails(whole.to_local_with_partial_gradient(&[&x, &x]), &["x", "same ranks"]);
        Ok(())
    });
}
