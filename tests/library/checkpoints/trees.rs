//! What is written and read of a tree, and what is refused.

use std::fs;

use gradmesh::checkpoint::{self, Saving, State};
use gradmesh::parallel::{DTensor, DeviceMesh, Placement};
use gradmesh::{Error, Result, Tensor};

use super::counting;
use crate::support::{assert_fails, cpu, on_mesh};

fn rows(mesh: &DeviceMesh, first: usize) -> Result<State> {
    let whole = counting(mesh.device(), &[4, 3], first)?;
    let cut = DTensor::distribute(&whole, &[(&mesh.axis("dp")?, Placement::Shard(0))])?;
    Ok(State::map([("rows", cut.into())]))
}

#[test]
fn plain_values_and_odd_keys_come_back_exactly() -> Result<()> {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let floats = [0.1 + 0.2, -0.0, 5e-324, f64::MAX, f64::NEG_INFINITY, f64::NAN];
    let state = State::map([
        ("floats", State::List(floats.map(State::from).into())),
        (
            "\"crc32\":<é>\n",
            State::map([("", i64::MIN.into()), ("a.b", "\r\n\0 \"crc32\":1}".into())]),
        ),
        ("empty", State::List(vec![State::List(vec![]), true.into()])),
        ("view", counting(&device, &[2, 3], 0)?.transpose(0, 1)?.into()),
    ]);
    checkpoint::save(folder.path(), &state, &device)?;
    let found = checkpoint::open(folder.path(), &device)?;
    assert_eq!(found.get("view")?.as_stored()?.read()?.to_vec()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(found.full()?.to_string(), state.to_string());
    Ok(())
}

#[test]
fn replicated_boxes_are_written_once_and_shared_out() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[("dp", 2)], |mesh| {
        let each =
            (0..4).map(|at| Ok((at.to_string(), counting(mesh.device(), &[1000], at)?.into())));
        checkpoint::save(folder.path(), &State::Map(each.collect::<Result<_>>()?), mesh)
    });
    for shard in ["shard-00001.safetensors", "shard-00002.safetensors"] {
        assert_eq!(fs::metadata(folder.path().join(shard)).unwrap().len() / 1000, 8);
    }
}

#[test]
fn a_load_reads_only_what_it_is_asked_for_and_names_any_flipped_bit() -> Result<()> {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let one = |name: &str| Ok::<_, Error>((name.to_owned(), counting(&device, &[2], 0)?.into()));
    let mut both = State::map([one("a")?, one("b")?, ("step".into(), 4.into())]);
    checkpoint::save(folder.path(), &both, &device)?;
    for name in ["manifest.json", "shard-00001.safetensors"] {
        let (path, good) = (folder.path().join(name), fs::read(folder.path().join(name)).unwrap());
        // The manifest's last byte is only the end of its line.
        for place in 0..good.len() - usize::from(name == "manifest.json") {
            let mut bad = good.clone();
            bad[place] ^= 1 << (place % 8);
            fs::write(&path, bad).unwrap();
            let error =
                checkpoint::load(folder.path(), &mut both, &device).unwrap_err().to_string();
            assert!(error.contains(name), "{place}: {error}");
        }
        if name == "manifest.json" {
            fs::write(path, good).unwrap();
        }
    }
    checkpoint::load(folder.path(), &mut State::map([one("a")?]), &device)
}

#[test]
fn every_rank_hears_of_a_shard_that_is_damaged() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "shard-00002.safetensors");
    on_mesh(&[("dp", 2)], |mesh| checkpoint::save(folder.path(), &rows(mesh, 0)?, mesh));
    let (shard, mut bytes) =
        (folder.path().join(name), fs::read(folder.path().join(name)).unwrap());
    let assert_named = |words: &str| {
        on_mesh(&[("dp", 2)], |mesh| {
            let mut state = rows(mesh, 5)?;
            let outcome = checkpoint::load(folder.path(), &mut state, mesh);
            assert!(matches!(outcome, Err(Error::Damaged(_))));
            assert_fails(outcome, &[name, words]);
            assert_eq!(state.get("rows")?.as_tensor()?.full()?.to_vec()?[0], 5.0);
            Ok(())
        })
    };
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&shard, &bytes).unwrap();
    assert_named("checksum in `rows`[2..4, 0..3]");
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_named("is truncated");
    fs::remove_file(&shard).unwrap();
    assert_named("is missing, with `rows`[2..4, 0..3]");
}

#[test]
fn a_state_that_cannot_be_saved_or_filled_is_refused_on_every_rank() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("saved");
    on_mesh(&[("dp", 2)], |mesh| {
        let (leaf, save) = (State::from(Tensor::zeros(mesh.device(), &[1])?), |state: State| {
            checkpoint::save(&folder, &state, mesh)
        });
        assert_fails(save(leaf.clone()), &["must be a map"]);
        assert_fails(
            save(State::map([("a.b", leaf.clone()), ("a", State::map([("b", leaf.clone())]))])),
            &["named `a.b`"],
        );
        assert_fails(save(State::map([("__metadata__", leaf.clone())])), &["__metadata__"]);
        assert_fails(
            save((0..40).fold(leaf.clone(), |tree, _| State::map([("k", tree)]))),
            &["32 levels"],
        );
        assert_fails(
            save(State::map([("step", (mesh.rank() as i64).into())])),
            &["rank 1 has `step` = 1"],
        );
        assert_fails(
            checkpoint::save(&folder, &rows(mesh, 0)?, mesh.device()),
            &["only 6 of the 12", "whole mesh"],
        );
        save(rows(mesh, 0)?)?;
        assert_fails(save(rows(mesh, 0)?), &["already exists"]);

        let load = |key: &str, like: State| {
            checkpoint::load(&folder, &mut State::map([(key, like)]), mesh)
        };
        assert_fails(load("rows", leaf.clone()), &["`rows` has shape [4, 3], not [1]"]);
        assert_fails(load("rows", true.into()), &["not a flag"]);
        assert_fails(load("columns", leaf), &["no `columns`"]);
        let ids = Tensor::from_ids(mesh.device(), &[0; 12], &[4, 3])?;
        assert_fails(load("rows", ids.into()), &["F32, which cannot become u32"]);
        Ok(())
    });
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
}

#[test]
fn a_save_that_is_dropped_leaves_nothing() -> Result<()> {
    let (device, root) = (cpu(), tempfile::tempdir().unwrap());
    let state = State::map([("a", counting(&device, &[9], 0)?.into())]);
    let saving = Saving::start(root.path().join("saved"), &state, &device)?;
    assert!(!root.path().join("saved").exists());
    drop(saving);
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    Ok(())
}
