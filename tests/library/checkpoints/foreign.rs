//! Folders in PyTorch's form, made here. tests/interop checks those that PyTorch itself writes.

use std::path::Path;

use gradmesh::checkpoint::{self, State};
use gradmesh::{Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::support::{assert_fails, cpu};

/// Each box is a name, a type, an offset, a size and bytes.
type Boxes<'a> = [(&'a str, Dtype, &'a [usize], &'a [usize], &'a [u8])];

fn write_shard(folder: &Path, number: usize, boxes: &Boxes) {
    let origins =
        boxes.iter().map(|piece| (piece.0.to_owned(), json!({ "saved_offsets": piece.2 })));
    let origins = Value::Object(Map::from_iter(origins)).to_string();
    let views = boxes
        .iter()
        .map(|piece| (piece.0, TensorView::new(piece.1, piece.3.into(), piece.4).unwrap()));
    let metadata = [("DCP_SHARDING_INFO".to_owned(), origins)].into();
    let path = folder.join(format!("shard-{number:05}-model-00001-of-00001.safetensors"));
    safetensors::serialize_to_file(views, Some(metadata), &path).unwrap();
}

#[test]
fn boxes_are_joined_and_converted_and_a_gap_is_named() -> Result<()> {
    let (device, folder) = (cpu(), tempfile::tempdir().unwrap());
    let column = |number: usize, values: [f64; 2]| {
        let bytes = bytemuck::bytes_of(&values);
        write_shard(
            folder.path(),
            number + 1,
            &[("model.a.w", Dtype::F64, &[0, number], &[2, 1], bytes)],
        );
    };
    let (step, negative) = (7f32.to_le_bytes(), (-1i64).to_le_bytes());
    write_shard(
        folder.path(),
        9,
        &[("state.a.step", Dtype::F32, &[], &[], &step), ("id", Dtype::I64, &[0], &[1], &negative)],
    );
    column(0, [1.0, 4.0]);
    column(2, [3.0, 6.0]);
    assert_fails(checkpoint::open(folder.path(), &device), &["`model.a.w`", "only 4 of the 6"]);
    column(1, [2.0, 5.0]);

    let saved = checkpoint::open(folder.path(), &device)?;
    assert_eq!(
        saved.get("model")?.get("a.w")?.as_stored()?.read()?.to_vec()?,
        [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    );
    assert_fails(saved.get("id")?.full(), &["holds -1"]);
    let nested = |leaves: [State; 2]| {
        let [weight, step] = leaves;
        let under_a = |key, leaf| State::map([("a", State::map([(key, leaf)]))]);
        State::map([("model", under_a("w", weight)), ("state", under_a("step", step))])
    };
    let mut state = nested([Tensor::zeros(&device, &[2, 3])?.into(), 0.into()]);
    checkpoint::load(folder.path(), &mut state, &device)?;
    assert_eq!(*state.get("state")?.get("a")?.get("step")?.as_integer()?, 7);
    Ok(())
}
