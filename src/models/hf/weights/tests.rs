use std::fs;
use std::path::Path;

use bytemuck::cast_slice;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::file_names::{INDEX_FILE, SINGLE_FILE};
use super::{StoredTensor, WeightFiles, WeightWriter};
use crate::test_files::{assert_refused, folder, write};
use crate::{DType, Error, Result};

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|value| value as f32).collect()
}

/// A file with one tensor, from the safetensors crate's own writer.
fn file_of(name: &str, dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Vec<u8> {
    let view = TensorView::new(dtype, shape.into(), bytes).unwrap();
    safetensors::serialize([(name, view)], None).unwrap()
}

fn small_file(name: &str) -> Vec<u8> {
    file_of(name, Dtype::F32, &[4], cast_slice(&counting(4)))
}

fn stored(folder: &Path, dtype: Dtype, shape: &[usize], bytes: &[u8]) -> StoredTensor {
    write(folder, SINGLE_FILE, file_of("w", dtype, shape, bytes));
    WeightFiles::open(folder).unwrap().unwrap().get("w").unwrap()
}

fn read(tensor: &StoredTensor, offset: &[usize], size: &[usize]) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    tensor.read_box(offset, size, &mut |piece| {
        assert!((1..=1 << 20).contains(&size_of_val(piece)));
        values.extend(piece);
        Ok(())
    })?;
    Ok(values)
}

fn listed(tensors: &[(&str, &[usize])]) -> Vec<(String, Vec<usize>)> {
    tensors.iter().map(|(name, shape)| (name.to_string(), shape.to_vec())).collect()
}

fn file_names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_box_of_a_small_tensor_reads_in_row_major_order() {
    let folder = folder();
    let tensor = stored(folder.path(), Dtype::F32, &[2, 3, 4], cast_slice(&counting(24)));
    let ranges =
        |length: usize| (0..=length).flat_map(move |at| (at..=length).map(move |to| at..to));
    for a in ranges(2) {
        for b in ranges(3) {
            for c in ranges(4) {
                let inside = |i: &usize| {
                    a.contains(&(i / 12)) && b.contains(&(i / 4 % 3)) && c.contains(&(i % 4))
                };
                let expected: Vec<_> = (0..24).filter(inside).map(|i| i as f32).collect();
                let values =
                    read(&tensor, &[a.start, b.start, c.start], &[a.len(), b.len(), c.len()]);
                assert_eq!(values.unwrap(), expected);
            }
        }
    }
    for (offset, size) in
        [(&[0, 0, 1][..], &[2, 3, 4][..]), (&[0], &[2]), (&[usize::MAX; 3], &[1; 3])]
    {
        assert!(matches!(read(&tensor, offset, size), Err(Error::Invalid { .. })));
    }
}

#[test]
fn large_boxes_come_in_pieces() {
    let (folder, values) = (folder(), counting(700 * 1001));
    let tensor = stored(folder.path(), Dtype::F32, &[700, 1001], cast_slice(&values));
    assert!(read(&tensor, &[0, 0], &[700, 1001]).unwrap() == values);
    let columns: Vec<_> = values.chunks(1001).flat_map(|row| &row[2..999]).copied().collect();
    assert!(read(&tensor, &[0, 2], &[700, 997]).unwrap() == columns);
}

#[test]
fn every_float_type_becomes_f32() {
    let values = [0.0, -1.5, 0.09375, 256.0, f32::INFINITY];
    for (dtype, bytes) in [
        (Dtype::F16, cast_slice::<_, u8>(&values.map(f16::from_f32))),
        (Dtype::BF16, cast_slice(&values.map(bf16::from_f32))),
        (Dtype::F64, cast_slice(&values.map(f64::from))),
    ] {
        let folder = folder();
        assert_eq!(
            read(&stored(folder.path(), dtype, &[5], bytes), &[1], &[4]).unwrap(),
            values[1..]
        );
    }
    let folder = folder();
    let quantized = stored(folder.path(), Dtype::I8, &[2], &[1, 2]);
    assert_refused(read(&quantized, &[0], &[2]), &["`w`", "I8", SINGLE_FILE]);
}

#[test]
fn a_damaged_file_is_refused() {
    let good = small_file("w");
    let with_header = |json: &str| [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    let huge = r#"{"w":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}"#;
    let mut cases = vec![
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n".to_vec(), "git lfs pull"),
        (b"<!DOCTYPE html><html>".to_vec(), "not safetensors"),
        ([&good[..], &[0]].concat(), "corrupt"),
        (with_header("{oops"), "corrupt"),
        (with_header(huge), "overflow"),
    ];
    cases.extend((0..good.len()).map(|length| (good[..length].to_vec(), "truncated")));
    let folder = folder();
    for (content, words) in cases {
        write(&folder, SINGLE_FILE, content);
        assert_refused(WeightFiles::open(folder.path()), &[SINGLE_FILE, words]);
    }
}

#[test]
fn a_file_cut_after_opening_is_an_error() {
    let folder = folder();
    let tensor = stored(folder.path(), Dtype::F32, &[4], cast_slice(&counting(4)));
    fs::write(tensor.file(), "").unwrap();
    assert_refused(read(&tensor, &[0], &[4]), &["`w`", SINGLE_FILE]);
}

#[test]
fn only_a_folder_without_any_weights_gives_none() {
    let folder = folder();
    for name in ["config.json", "tokenizer.model", "training_args.bin", "README.md"] {
        write(&folder, name, "");
    }
    assert!(WeightFiles::open(folder.path()).unwrap().is_none());
    assert_refused(WeightFiles::open(&folder.path().join("gone")), &["check the path"]);
    for (name, fix) in [
        ("pytorch_model.bin", "save_pretrained"),
        ("pytorch_model.bin.index.json", "save_pretrained"),
        ("consolidated.00.pth", "save_pretrained"),
        ("Model.Q4_K_M.GGUF", "name that file"),
        ("adapter_model.safetensors", "merge"),
        ("model-00001-of-00002.safetensors", "download the index"),
        ("model.fp16.safetensors", "copy that file"),
        ("model.safetensors.index.fp16.json", "copy that index"),
        ("model.safetensors.crdownload", "finish the download"),
    ] {
        let path = write(&folder, name, "");
        assert_refused(WeightFiles::open(folder.path()), &[name, fix]);
        fs::remove_file(path).unwrap();
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("gone", folder.path().join(SINGLE_FILE)).unwrap();
        assert_refused(WeightFiles::open(folder.path()), &["link"]);
    }
}

#[test]
fn an_index_must_agree_with_its_shards() {
    let folder = folder();
    write(&folder, "one.safetensors", small_file("a"));
    write(&folder, "two.safetensors", small_file("b"));
    write(&folder, "cut.safetensors", &small_file("b")[..20]);
    let open = |shard: &str| {
        let index = json!({"weight_map": {"a": "one.safetensors", "b": shard}});
        write(&folder, INDEX_FILE, format!("\u{feff}{index}"));
        WeightFiles::open(folder.path())
    };
    let files = open("two.safetensors").unwrap().unwrap();
    assert_eq!(files.names().collect::<Vec<_>>(), ["a", "b"]);
    assert!(files.get("b").unwrap().file().ends_with("two.safetensors"));
    assert_refused(open("gone.safetensors"), &["gone.safetensors", "missing"]);
    assert_refused(open("cut.safetensors"), &["cut.safetensors", "truncated"]);
    assert_refused(open("one.safetensors"), &["lacks `b`"]);
    for outside in ["../two.safetensors", "/two.safetensors", "a/../../b", "..\\b", "C:b", ""] {
        assert_refused(open(outside), &[INDEX_FILE, "outside"]);
    }
    for index in ["{}", r#"{"weight_map": {}}"#] {
        write(&folder, INDEX_FILE, index);
        assert_refused(WeightFiles::open(folder.path()), &[INDEX_FILE]);
    }
}

#[test]
fn written_weights_read_back_from_any_shards_and_pieces() {
    let tensors: [(&str, &[usize]); 5] =
        [("z", &[2, 3]), ("scalar", &[]), ("big", &[20]), ("a", &[3]), ("empty", &[0, 4])];
    // One folder throughout, so that each export replaces one of another form.
    let folder = folder();
    for (limit, piece, shard) in [
        (1000, 30, SINGLE_FILE),
        (28, 4, "model-00003-of-00003.safetensors"),
        (120, 1, SINGLE_FILE),
        (1, 30, "model-00004-of-00004.safetensors"),
    ] {
        let mut writer = WeightWriter::with_shard_limit(
            folder.path(),
            vec![],
            listed(&tensors),
            DType::F32,
            limit,
        )
        .unwrap();
        counting(30).chunks(piece).for_each(|values| writer.write(values).unwrap());
        writer.finish().unwrap();

        let files = WeightFiles::open(folder.path()).unwrap().unwrap();
        let values = tensors.map(|(name, shape)| {
            let tensor = files.get(name).unwrap();
            assert_eq!(tensor.shape(), shape);
            read(&tensor, &vec![0; shape.len()], shape).unwrap()
        });
        assert_eq!(values.concat(), counting(30));
        assert!(files.get("a").unwrap().file().ends_with(shard));
        let bytes = fs::read(folder.path().join(shard)).unwrap();
        let (header_length, header) = SafeTensors::read_metadata(&bytes).unwrap();
        assert_eq!(header_length % 8, 0);
        assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
    }
}

#[test]
fn a_miscounted_export_fails_and_leaves_nothing() {
    let folder = folder();
    let tensors = listed(&[("a", &[2]), ("b", &[2])]);
    let mut writer =
        WeightWriter::with_shard_limit(folder.path(), vec![], tensors, DType::F32, 8).unwrap();
    assert!(matches!(writer.write(&counting(5)), Err(Error::Invalid { .. })));
    writer.write(&counting(3)).unwrap();
    assert!(file_names(folder.path()).iter().all(|name| name.ends_with(".partial")));
    assert!(matches!(writer.finish(), Err(Error::Invalid { .. })));
    assert!(file_names(folder.path()).is_empty());

    assert!(
        WeightWriter::create(folder.path(), vec![], listed(&[("a", &[]), ("a", &[])]), DType::F32)
            .is_err()
    );
    let not_a_folder = write(&folder, "file", "");
    assert!(matches!(
        WeightWriter::create(&not_a_folder, vec![], vec![], DType::F32),
        Err(Error::Io(_))
    ));
}
