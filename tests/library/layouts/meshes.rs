//! Meshes from lists of ranks, sub-meshes, and tensors distributed over them.

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::nn::{Linear, Param};
use gradmesh::parallel::Placement::{Partial, Replicate, Shard};
use gradmesh::parallel::{Axis, DTensor, DeviceMesh};
use gradmesh::{Result, Tensor};

use crate::support::{assert_close, assert_fails, on_mesh};

fn members(axis: &Axis, rank: usize) -> Result<Vec<u8>> {
    Ok(axis.exchange(&[rank as u8])?.concat())
}

#[test]
fn a_list_of_ranks_fills_the_grid() {
    let groups = |order: &'static [usize]| {
        run_local(4, |world| {
            let mesh = DeviceMesh::from_ranks(
                Cpu::with_threads(1)?,
                world,
                [("dp", 2), ("tp", 2)],
                order,
            )?;
            Ok([members(&mesh.axis("dp")?, mesh.rank())?, members(&mesh.axis("tp")?, mesh.rank())?])
        })
    };
    assert_eq!(groups(&[3, 0, 1, 2]).unwrap().remove(1).unwrap(), [[3, 1], [1, 2]]);
    for outcome in groups(&[0, 1, 1, 3]).unwrap() {
        assert_fails(outcome, &["[0, 1, 1, 3]", "each of the 4 ranks once"]);
    }
}

#[test]
fn a_submesh_spans_its_axes_in_their_order() {
    let all = on_mesh(&[("a", 2), ("b", 2), ("c", 2)], |mesh| {
        assert_fails(mesh.submesh(&["a", "a"]), &["twice"]);
        assert_fails(mesh.submesh(&["d"]), &["no axis \"d\""]);
        let plane = mesh.submesh(&["c", "a"])?;
        assert_eq!(plane.axis("a")?, mesh.axis("a")?);
        let (turned, line) = (plane.submesh(&["a", "c"])?, plane.submesh(&["a"])?);
        [plane, turned, line]
            .iter()
            .map(|submesh| members(submesh.world(), mesh.rank()))
            .collect::<Result<Vec<_>>>()
    });
    assert_eq!(all[3], [vec![2, 6, 3, 7], vec![2, 3, 6, 7], vec![3, 7]]);
}

#[test]
fn distributing_takes_rank_0s_values_and_gives_the_whole_gradient() {
    on_mesh(&[("a", 2), ("b", 3)], |mesh| {
        let (device, a, b) = (mesh.device(), mesh.axis("a")?, mesh.axis("b")?);
        let values = |seed: usize| Tensor::randn(device, seed as u64, &[3, 2]);
        for placements in [[Shard(0), Shard(0)], [Replicate, Shard(1)], [Partial, Replicate]] {
            let whole = Param::from_tensor(&values(mesh.rank())?)?;
            let spread =
                DTensor::distribute(&whole.value()?, &[(&a, placements[0]), (&b, placements[1])])?;
            assert_eq!([spread.placement(&a), spread.placement(&b)], placements);
            assert_eq!(spread.full()?.to_vec()?, values(0)?.to_vec()?);
            spread.full()?.mul(&values(9)?)?.sum()?.backward()?;
            assert_eq!(whole.full_grad()?.unwrap().to_vec()?, values(9)?.to_vec()?);
        }
        let unlike = Tensor::zeros(device, &[1 + b.rank()])?;
        assert_fails(DTensor::distribute(&unlike, &[(&b, Replicate)]), &["differ in their tensor"]);
        Ok(())
    });
}

#[test]
fn a_plain_module_maps_a_replicated_or_sample_sharded_tensor() {
    on_mesh(&[("dp", 4)], |mesh| {
        let (layer, whole) =
            (Linear::new(mesh.device(), 2, 3), Tensor::randn(mesh.device(), 0, &[5, 2])?);
        let mapped = |placement| {
            DTensor::distribute(&whole, &[(&mesh.axis("dp")?, placement)])?
                .map_local(|x| layer.forward(x))
        };
        for placement in [Replicate, Shard(0)] {
            assert_close(
                "rows",
                &mapped(placement)?.full()?.to_vec()?,
                &layer.forward(&whole)?.to_vec()?,
                1e-6,
            );
        }
        assert_fails(mapped(Shard(1)), &["map_local", "dimension 0"]);
        Ok(())
    });
}
