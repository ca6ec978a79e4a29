//! Tensors that are saved on one drawn mesh load on another, from shared disks or private ones.

use std::path::{Path, PathBuf};

use gradmesh::checkpoint::{self, State};
use gradmesh::parallel::{DTensor, DeviceMesh, Placement};
use gradmesh::{DType, Result, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::counting;
use crate::support::on_mesh;

#[derive(Clone, Debug)]
struct Side {
    sizes: [usize; 2],
    /// For each tensor and axis: a dimension, modulo those that it has, or 3 or 4 for no cut.
    choices: Vec<[usize; 2]>,
    disks: usize,
}

impl Side {
    fn run(&self, body: impl Fn(&DeviceMesh) -> Result<()> + Sync) {
        on_mesh(&[("a", self.sizes[0]), ("b", self.sizes[1])], body);
    }

    fn folder(&self, root: &Path, rank: usize) -> PathBuf {
        root.join(format!("disk{}/saved", rank % self.disks))
    }

    fn state(&self, mesh: &DeviceMesh, wholes: &[Tensor]) -> Result<State> {
        let axes = [mesh.axis("a")?, mesh.axis("b")?];
        let spread = |(whole, choices): (&Tensor, &[usize; 2])| {
            let place = |choice: usize| match choice {
                4 if whole.dtype() == DType::F32 => Placement::Partial,
                ..=2 if whole.ndim() > 0 => Placement::Shard(choice % whole.ndim()),
                _ => Placement::Replicate,
            };
            let placements = [0, 1].map(|axis| (&axes[axis], place(choices[axis])));
            DTensor::distribute(whole, &placements).map(State::from)
        };
        let tensors = wholes.iter().zip(&self.choices).map(spread).collect::<Result<_>>()?;
        Ok(State::map([("tensors", State::List(tensors))]))
    }
}

fn sides() -> impl Strategy<Value = Side> {
    ([1..4usize, 1..3usize], vec([0..5usize, 0..5usize], 4), 1..4usize)
        .prop_map(|(sizes, choices, disks)| Side { sizes, choices, disks })
}

fn check(tensors: &[(Vec<usize>, DType)], saver: &Side, loader: &Side) {
    let wholes = |mesh: &DeviceMesh, first: usize| {
        let whole = |(shape, dtype): &(Vec<usize>, DType)| {
            counting(mesh.device(), shape, first)?.to_dtype(*dtype)
        };
        tensors.iter().map(whole).collect::<Result<Vec<_>>>()
    };
    let root = tempfile::tempdir().unwrap();
    // Every disk that was written must still be within some rank's reach.
    let saver = Side {
        disks: saver.disks.min(loader.disks).min(loader.sizes.iter().product()),
        ..saver.clone()
    };
    saver.run(|mesh| {
        checkpoint::save(
            saver.folder(root.path(), mesh.rank()),
            &saver.state(mesh, &wholes(mesh, 0)?)?,
            mesh,
        )
    });
    loader.run(|mesh| {
        let mut state = loader.state(mesh, &wholes(mesh, 9)?)?;
        let layouts = state.to_string();
        checkpoint::load(loader.folder(root.path(), mesh.rank()), &mut state, mesh)?;
        assert_eq!(state.to_string(), layouts);
        for (found, expected) in state.get("tensors")?.as_list()?.iter().zip(wholes(mesh, 0)?) {
            assert!(found.as_tensor()?.full()?.to_vec()? == expected.to_vec()?);
        }
        Ok(())
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        max_shrink_iters: 200,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_mesh_loads_what_any_other_saved(
        tensors in vec((vec(0..8usize, 0..4), select(vec![DType::F32, DType::BF16, DType::U32])), 1..5),
        saver in sides(),
        loader in sides(),
    ) {
        check(&tensors, &saver, &loader);
    }
}

#[test]
fn boxes_of_many_blocks_and_chunks_are_cut_anywhere() {
    let tensors = [(vec![3, 1_500_001], DType::F32), (vec![700_001, 3], DType::BF16)];
    let saver = Side { sizes: [2, 1], choices: vec![[0, 3], [1, 3]], disks: 2 };
    check(&tensors, &saver, &Side { sizes: [3, 1], choices: vec![[1, 3], [0, 3]], disks: 2 });
}
