//! What wrapping does to a model, and what it refuses.

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::nn::{Layer, Linear, Sequential};
use gradmesh::parallel::{DTensor, Ddp, DeviceMesh, Fsdp, Placement};
use gradmesh::{Device, Result, Tensor};

use super::layout::{Layout, Units, everywhere};
use super::net::{Net, NetShape, Routed};
use crate::support::{assert_fails, cpu, on_mesh};

fn net(device: &Device, seed: u64) -> Layer<Sequential> {
    device.set_seed(seed);
    Net::new(device, &NetShape::default()).model
}

/// A parameter's name, shape and values.
type Contents = (String, Vec<usize>, Vec<f32>);

fn contents(model: &Layer<Sequential>) -> Result<Vec<Contents>> {
    let each = model.named_parameters().into_iter();
    each.map(|(name, param)| Ok((name, param.shape().to_vec(), param.full_value()?.to_vec()?)))
        .collect()
}

#[test]
fn every_layout_starts_from_the_same_names_shapes_and_bits() {
    let expected = contents(&net(&cpu(), 7)).unwrap();
    everywhere(|rank| {
        let model = net(rank.device(), 7);
        let before = rank.device().memory().peak_bytes;
        rank.wrap(&model)?;
        assert_eq!(rank.device().memory().peak_bytes, before, "wrapping made a parameter");
        assert_eq!(contents(&model)?, expected);
        Ok(())
    });
}

#[test]
fn parameters_take_the_values_of_rank_0() {
    let expected = contents(&net(&cpu(), 0)).unwrap();
    for (filled, only_the_last_differs) in
        [(true, false), (false, false), (true, true), (false, true)]
    {
        everywhere(|rank| {
            let differs = !only_the_last_differs || rank.mesh.rank() + 1 == rank.mesh.size();
            let model = net(rank.device(), if differs { rank.mesh.rank() as u64 } else { 0 });
            if filled && differs {
                contents(&model)?;
            }
            rank.wrap(&model)?;
            assert_eq!(contents(&model)?, expected);
            Ok(())
        });
    }
}

#[test]
fn fsdp_stores_each_rank_s_rows() {
    let rows = Layout::fsdp(4, Units::Root, true).run(|rank| {
        let model = net(rank.device(), 0);
        rank.wrap(&model)?;
        let table = DTensor::from_param(&model.parameters()[0])?;
        assert_eq!(table.shape(), [5, 3]);
        assert_eq!(table.placement(&rank.mesh.axis("shard")?), Placement::Shard(0));
        Ok(table.to_local().shape()[0])
    });
    assert_eq!(rows, [2, 2, 1, 0]);
}

#[test]
fn every_rank_is_told_how_the_models_differ() {
    for layout in Layout::all() {
        layout.run(|rank| {
            let last = rank.mesh.size() - 1;
            let hidden = vec![1, if rank.mesh.rank() == last { 6 } else { 4 }];
            let net = Net::new(rank.device(), &NetShape { hidden, ..NetShape::default() });
            let odd = format!("rank {last} has 2.up.weight of shape [6, 3]");
            assert_fails(rank.wrap(&net.model).map(drop), &["model", "[4, 3]", &odd]);
            Ok(())
        });
    }
}

#[test]
fn ranks_are_told_how_their_layouts_differ() {
    on_mesh(&[("dp", 2)], |mesh| {
        let (fsdp, ddp) = (Fsdp::new(mesh.axis("dp")?), Ddp::new(mesh.axis("dp")?));
        let (model, first) = (Routed::new(mesh.device(), 2), mesh.rank() == 0);
        for (other, word) in [
            (fsdp.clone().unit("layers.*"), "layers.*"),
            (fsdp.clone().sum_gradients(), "Sum"),
            (fsdp.clone().reshard_after_forward(false), "reshard_after_forward"),
        ] {
            let result = if first { &fsdp } else { &other }.apply(&model);
            assert_fails(result.map(drop), &["layout", word]);
        }
        let result = if first { ddp.apply(&model) } else { fsdp.apply(&model) };
        assert_fails(result.map(drop), &["layout", "Ddp", "Fsdp"]);
        let result = ddp.bucket_bytes(100 + mesh.rank()).apply(&model);
        assert_fails(result.map(drop), &["layout", "100", "101"]);
        Ok(())
    });
}

#[test]
fn a_wrong_mesh_is_explained() {
    let check = |shape: fn(usize) -> Vec<(&'static str, usize)>, words: &[&str]| {
        let each = run_local(2, |world| {
            let shape = shape(world.rank());
            DeviceMesh::new(Cpu::with_threads(1)?, world, shape).map(drop)
        });
        each.unwrap().into_iter().for_each(|result| assert_fails(result, words));
    };
    check(|rank| vec![(["dp", "tp"][rank], 2)], &["rank 0 has [dp=2]", "rank 1 has [tp=2]"]);
    check(|_| vec![("dp", 3)], &["3 places", "2 ranks"]);
    check(|_| vec![("dp", 2), ("tp", 0)], &["0 places"]);
    check(|_| vec![("dp", 2), ("dp", 1)], &["two axes named dp"]);
}

#[test]
fn ranks_fill_a_mesh_in_row_major_order() {
    on_mesh(&[("a", 2), ("b", 3)], |mesh| {
        let line = |name| Result::Ok(mesh.axis(name)?.exchange(&[mesh.rank() as u8])?.concat());
        let (row, column) = (mesh.rank() as u8 / 3, mesh.rank() as u8 % 3);
        assert_eq!(line("a")?, [column, column + 3]);
        assert_eq!(line("b")?, [3 * row, 3 * row + 1, 3 * row + 2]);
        let local = Tensor::full(mesh.device(), mesh.rank() as f32, &[])?;
        assert_eq!(mesh.axis("b")?.broadcast(&local, 2)?.item()?, f32::from(3 * row + 2));
        assert_fails(mesh.axis("c"), &["\"c\"", "\"a\", \"b\""]);
        Ok(())
    });
}

#[test]
fn a_wrong_wrapping_is_refused() {
    on_mesh(&[("dp", 2)], |mesh| {
        let (axis, model) = (mesh.axis("dp")?, Routed::new(mesh.device(), 2));
        let fsdp = || Fsdp::new(axis.clone());
        let refused =
            |fsdp: Fsdp, words: &[&str]| assert_fails(fsdp.apply(&model).map(drop), words);
        refused(fsdp().unit("blocks.*"), &["blocks.*", "layers.0"]);
        refused(fsdp().unit_of_type::<Sequential>(), &["Sequential"]);
        refused(fsdp().replicate(axis.clone()), &["dp"]);
        refused(fsdp().replicate(mesh.world().clone()), &["dp", "world"]);
        assert_fails(fsdp().apply(&Linear::new(&cpu(), 2, 2)).map(drop), &["weight", "device"]);
        fsdp().apply(&model.layers[1])?;
        refused(fsdp(), &["layers.1.weight", "already wrapped"]);
        Ok(())
    });
}
