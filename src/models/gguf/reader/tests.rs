use std::path::PathBuf;

use super::*;
use crate::models::gguf::format::{Value, ValueType};
use crate::test_files::{assert_refused, folder, write};

/// A header, put together field by field.
#[derive(Clone)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn start(version: u32, tensors: u64, keys: u64) -> Self {
        Self(MAGIC.into()).u32(version).u64(tensors).u64(keys)
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn u32(self, number: u32) -> Self {
        self.raw(&number.to_le_bytes())
    }

    fn u64(self, number: u64) -> Self {
        self.raw(&number.to_le_bytes())
    }

    fn text(self, text: &str) -> Self {
        self.u64(text.len() as u64).raw(text.as_bytes())
    }

    fn key(self, key: &str, value_type: ValueType) -> Self {
        self.text(key).u32(value_type as u32)
    }

    fn tensor(self, name: &str, sizes: &[u64], type_id: u32, offset: u64) -> Self {
        let named = self.text(name).u32(sizes.len() as u32);
        sizes.iter().fold(named, |bytes, &size| bytes.u64(size)).u32(type_id).u64(offset)
    }

    /// The padding, and then `data`.
    fn data(mut self, data: &[u8]) -> Self {
        self.0.resize(self.0.len().next_multiple_of(32), 0);
        self.raw(data)
    }
}

/// `header` at the start of an endless file of zeros, so that only a limit can refuse a length.
fn parse_in_huge_file(header: &Bytes) -> String {
    header::parse(header.0.as_slice().chain(std::io::repeat(0)), 1 << 50).unwrap_err()
}

#[test]
fn each_fault_of_a_header_is_refused_by_name() {
    let (one_key, array) = (Bytes::start(3, 0, 1), ValueType::Array);
    let key = |value_type| one_key.clone().key("k", value_type);
    let tensor = |sizes: &[u64], id, offset| Bytes::start(3, 1, 0).tensor("t", sizes, id, offset);
    let two =
        |name, offset| Bytes::start(3, 2, 0).tensor("t", &[16], 0, 0).tensor(name, &[8], 0, offset);
    let alignment = |value_type| one_key.clone().key("general.alignment", value_type);
    let flag = |bytes: Bytes| bytes.key("k", ValueType::Bool).raw(&[1]);
    for (header, words) in [
        (Bytes(b"version https://git-lfs".into()), "does not start with `GGUF`"),
        (Bytes::start(1, 0, 0), "version 1"),
        (Bytes::start(4, 0, 0), "version 4"),
        (Bytes::start(3 << 24, 0, 0), "big-endian"),
        (Bytes::start(3, u64::MAX, 0), "tensors are past the limit"),
        (Bytes::start(3, 0, 65_537), "65537 metadata keys"),
        (Bytes::start(3, 0, 9), "a name of 0 bytes"),
        (one_key.clone().u64(1 << 40), "a name of 1099511627776 bytes"),
        (one_key.clone().u64(1).raw(&[0xff]), "not UTF-8"),
        (one_key.clone().text("k\n").u32(13), "`k\\n` has the unknown value type 13"),
        (key(ValueType::String).u64(64 << 20), "limit of 64 MiB"),
        (key(ValueType::String).u64(u64::MAX), "before the end of its header"),
        (key(array).u32(array as u32).u64(1), "array of arrays"),
        (key(array).u32(0).u64(u64::MAX), "past the limit of 4194304 items"),
        (flag(flag(Bytes::start(3, 0, 2))), "`k` twice"),
        (alignment(ValueType::U32).u32(0), "power of two"),
        (alignment(ValueType::U32).u32(48), "power of two"),
        (alignment(ValueType::U64).u64(32), "not a u32"),
        (tensor(&[], 0, 0), "0 dimensions"),
        (tensor(&[1; 5], 0, 0), "5 dimensions"),
        (tensor(&[4, 0], 0, 0), "a dimension of 0"),
        (tensor(&[1 << 31, 1 << 31, 1 << 31], 0, 0), "f32 cannot hold"),
        (tensor(&[128, 2], 12, 0), "[2, 128], which q4_k cannot hold"),
        (tensor(&[256], 23, 0), "the type IQ4_XS"),
        (tensor(&[256], 999, 0), "the type number 999"),
        (tensor(&[8], 0, 8), "no multiple of 32"),
        (tensor(&[8], 0, u64::MAX - 31), "before the end of the data of `t`"),
        (two("t", 64), "`t` twice"),
        (two("u", 32), "`u` overlap"),
    ] {
        let problem = parse_in_huge_file(&header);
        assert!(problem.contains(words), "{words:?} is not in: {problem}");
    }
}

#[test]
fn a_file_is_read_whole_and_refused_when_cut_anywhere() -> Result<()> {
    // 1.5 and -2 in f16, and then in bf16.
    let data = [&[0x00, 0x3e, 0x00, 0xc0][..], &[0; 28], &[0xc0, 0x3f, 0x00, 0xc0]].concat();
    let header = Bytes::start(2, 2, 1).key("k", ValueType::Array).u32(3).u64(1).raw(&[0xfe, 0xff]);
    let Bytes(whole) = header.tensor("b", &[1, 2], 30, 32).tensor("a", &[2], 1, 0).data(&data);
    let folder = folder();
    let path = write(&folder, "no extension", &whole);
    let file = GgufFile::open(&path)?;
    assert!(is_gguf(&path) && !is_gguf(folder.path()));
    assert_eq!(file.metadata["k"], Value::Array(ValueType::I16, vec![Value::I16(-2)]));
    assert_eq!(file.tensors["b"].info.shape, [2, 1]);
    for tensor in file.tensors.values() {
        assert_eq!(tensor.read_whole()?, [1.5, -2.0]);
    }
    for len in 0..whole.len() {
        assert!(header::parse(&whole[..len], len as u64).is_err(), "{len} bytes");
    }
    Ok(())
}

#[test]
fn the_parts_of_a_split_file_must_fit_together() -> Result<()> {
    let folder = folder();
    let part = |place: u32, index: u32, tensor: &str| -> PathBuf {
        let keys = [("split.no", index), ("split.count", 2), ("split.tensors.count", 2)];
        let add = |bytes: Bytes, (key, count)| bytes.key(key, ValueType::U32).u32(count);
        let header = keys.into_iter().fold(Bytes::start(3, 1, 3), add).tensor(tensor, &[1], 0, 0);
        write(&folder, &format!("m-0000{place}-of-00002.gguf"), header.data(&[0; 4]).0)
    };
    let first = part(1, 0, "a");
    assert_refused(GgufFile::open(&first), &["m-00002-of-00002.gguf", "does not exist"]);
    for (index, tensor) in [(0, "b"), (1, "a")] {
        part(2, index, tensor);
        assert_refused(GgufFile::open(&first), &["do not fit together"]);
    }
    assert_refused(GgufFile::open(&part(2, 1, "b")), &["name the first", "-00001-of-00002.gguf"]);
    assert!(GgufFile::open(&first)?.tensors.keys().eq(["a", "b"]));
    Ok(())
}
