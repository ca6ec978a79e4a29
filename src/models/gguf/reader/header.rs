//! Parses and checks a header. No length in it is believed until the file is known to hold it.

use std::collections::BTreeMap;
use std::io::Read;

use crate::messages::shortened;
use crate::models::gguf::format::{
    DEFAULT_ALIGNMENT, MAGIC, Metadata, TensorInfo, TensorType, VERSION, Value, ValueType,
};
use crate::models::hf::config_keys::Checked;

/// The largest real headers, with 262,144 tokens and their merges, have about a quarter of these.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ARRAY_ITEMS: u64 = 1 << 22;
/// Of metadata entries, and of tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_DIMENSIONS: u32 = 4;
/// Version 1 had 32-bit lengths. Version 3 differs from 2 only in that a file may be big-endian.
const OLDEST_VERSION: u32 = 2;

/// The types of ggml that gradmesh does not read, by their ids.
#[rustfmt::skip]
const OTHER_TYPES: &[(u32, &str)] = &[
    (9, "Q8_1"), (10, "Q2_K"), (11, "Q3_K"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"),
    (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"), (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"),
    (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"),
    (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"), (41, "Q1_0"),
];

#[derive(Debug)]
pub(super) struct Header {
    pub metadata: Metadata,
    /// Their data lie within the file, and apart.
    pub tensors: BTreeMap<String, PlacedTensor>,
}

#[derive(Debug)]
pub(super) struct PlacedTensor {
    pub info: TensorInfo,
    /// The position of its data in the file.
    pub start: u64,
}

/// `file` is at its start, and has `file_len` bytes.
pub(super) fn parse(file: impl Read, file_len: u64) -> Checked<Header> {
    let mut parser = Parser { file, file_len, position: 0, array_items: 0 };
    parser.signature()?;
    let (tensor_count, entry_count) = (parser.count("tensors")?, parser.count("metadata keys")?);
    let (mut metadata, mut tensors) = (Metadata::new(), BTreeMap::new());
    for _ in 0..entry_count {
        let key = parser.name()?;
        let value_type = parser.value_type(&key)?;
        let value = parser.value(value_type, &key)?;
        insert_once(&mut metadata, key, value)?;
    }
    for _ in 0..tensor_count {
        let tensor = parser.tensor()?;
        insert_once(&mut tensors, tensor.info.name.clone(), tensor)?;
    }
    place(&mut tensors, parser.position, alignment_of(&metadata)?, file_len)?;
    Ok(Header { metadata, tensors })
}

/// The name of a key or a tensor, safe to print.
pub(in crate::models::gguf) fn quoted(name: &str) -> String {
    format!("`{}`", String::from_iter(name.escape_debug().take(100)))
}

fn damaged(problem: impl AsRef<str>) -> String {
    format!("{}; the file is damaged, so download or convert it again", problem.as_ref())
}

fn insert_once<T>(map: &mut BTreeMap<String, T>, name: String, value: T) -> Checked<()> {
    if map.contains_key(&name) {
        return Err(damaged(format!("its header lists {} twice", quoted(&name))));
    }
    map.insert(name, value);
    Ok(())
}

fn alignment_of(metadata: &Metadata) -> Checked<u64> {
    match metadata.get("general.alignment") {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::U32(alignment)) if alignment.is_power_of_two() => Ok(alignment.into()),
        Some(_) => Err(damaged("its `general.alignment` is not a u32 that is a power of two")),
    }
}

/// Turns each tensor's offset in the data into its position in the file.
fn place(
    tensors: &mut BTreeMap<String, PlacedTensor>,
    header_len: u64,
    alignment: u64,
    file_len: u64,
) -> Checked<()> {
    let data_start = header_len.next_multiple_of(alignment);
    let mut in_order = Vec::from_iter(tensors.values_mut());
    in_order.sort_by_key(|tensor| tensor.start);
    let mut previous_end = 0;
    for PlacedTensor { info, start } in in_order {
        let (name, TensorInfo { shape, tensor_type, .. }) = (quoted(&info.name), &*info);
        let Some(len) = info.byte_len() else {
            return Err(damaged(format!(
                "{name} has shape {shape:?}, which {tensor_type} cannot hold"
            )));
        };
        if !start.is_multiple_of(alignment) {
            return Err(damaged(format!("the offset of {name} is no multiple of {alignment}")));
        }
        *start = start.saturating_add(data_start);
        if *start < previous_end {
            return Err(damaged(format!("the data of {name} overlap another tensor's")));
        }
        previous_end = start.saturating_add(len);
        if previous_end > file_len {
            return Err(cut_short(&format!("the data of {name}"), file_len));
        }
    }
    Ok(())
}

fn cut_short(part: &str, file_len: u64) -> String {
    format!("it ends after {file_len} bytes, before the end of {part}; download it again")
}

struct Parser<R> {
    file: R,
    file_len: u64,
    position: u64,
    /// In all the arrays so far.
    array_items: u64,
}

impl<R: Read> Parser<R> {
    fn signature(&mut self) -> Checked<()> {
        if self.file_len < MAGIC.len() as u64 || self.bytes()? != MAGIC {
            return Err(
                "it does not start with `GGUF`; if it is a Git LFS pointer or a web page, \
                        download the file itself"
                    .into(),
            );
        }
        let (known, version) = (OLDEST_VERSION..=VERSION, self.u32()?);
        if known.contains(&version.swap_bytes()) {
            return Err("it is big-endian; use the little-endian file".into());
        }
        if !known.contains(&version) {
            return Err(format!(
                "it has version {version} of the format, and gradmesh reads {OLDEST_VERSION} and \
                 {VERSION}; convert the model again"
            ));
        }
        Ok(())
    }

    /// Refuses `len` more bytes of header, unless the file and the limit have room for them.
    fn check_room(&self, len: u64) -> Checked<()> {
        let end = self.position.saturating_add(len);
        if end > self.file_len {
            return Err(cut_short("its header", self.file_len));
        }
        if end > MAX_HEADER_BYTES {
            let mib = MAX_HEADER_BYTES >> 20;
            return Err(damaged(format!("its header is past the limit of {mib} MiB")));
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Checked<()> {
        self.check_room(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        (self.file.read_exact(bytes)).map_err(|cause| {
            format!("reading it failed ({cause}); check that nothing is changing it")
        })
    }

    fn bytes<const N: usize>(&mut self) -> Checked<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Checked<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Checked<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str) -> Checked<u64> {
        match self.u64()? {
            count @ ..=MAX_ENTRIES => Ok(count),
            count => {
                Err(damaged(format!("its {count} {what} are past the limit of {MAX_ENTRIES}")))
            }
        }
    }

    fn text(&mut self, len: u64) -> Checked<String> {
        self.check_room(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|error| {
            let text = shortened(&String::from_utf8_lossy(error.as_bytes()));
            damaged(format!("its header has the text \"{text}\", which is not UTF-8"))
        })
    }

    fn name(&mut self) -> Checked<String> {
        match self.u64()? {
            len @ 1..=MAX_NAME_BYTES => self.text(len),
            len => Err(damaged(format!(
                "its header has a name of {len} bytes, and not of 1 to {MAX_NAME_BYTES}"
            ))),
        }
    }

    fn value_type(&mut self, key: &str) -> Checked<ValueType> {
        let id = self.u32()?;
        let unknown = || damaged(format!("{} has the unknown value type {id}", quoted(key)));
        ValueType::from_id(id).ok_or_else(unknown)
    }

    fn value(&mut self, value_type: ValueType, key: &str) -> Checked<Value> {
        Ok(match value_type {
            ValueType::U8 => Value::U8(u8::from_le_bytes(self.bytes()?)),
            ValueType::I8 => Value::I8(i8::from_le_bytes(self.bytes()?)),
            ValueType::U16 => Value::U16(u16::from_le_bytes(self.bytes()?)),
            ValueType::I16 => Value::I16(i16::from_le_bytes(self.bytes()?)),
            ValueType::U32 => Value::U32(self.u32()?),
            ValueType::I32 => Value::I32(i32::from_le_bytes(self.bytes()?)),
            ValueType::U64 => Value::U64(self.u64()?),
            ValueType::I64 => Value::I64(i64::from_le_bytes(self.bytes()?)),
            ValueType::F32 => Value::F32(f32::from_le_bytes(self.bytes()?)),
            ValueType::F64 => Value::F64(f64::from_le_bytes(self.bytes()?)),
            ValueType::Bool => Value::Bool(self.bytes()? != [0]),
            ValueType::String => Value::String(self.u64().and_then(|len| self.text(len))?),
            ValueType::Array => self.array(key)?,
        })
    }

    fn array(&mut self, key: &str) -> Checked<Value> {
        let (item_type, len) = (self.value_type(key)?, self.u64()?);
        if item_type == ValueType::Array {
            // llama.cpp reads none either.
            return Err(damaged(format!("{} is an array of arrays", quoted(key))));
        }
        self.array_items = self.array_items.saturating_add(len);
        if self.array_items > MAX_ARRAY_ITEMS {
            return Err(damaged(format!(
                "with the {len} items of {}, its arrays are past the limit of {MAX_ARRAY_ITEMS} items",
                quoted(key)
            )));
        }
        let items = (0..len).map(|_| self.value(item_type, key));
        Ok(Value::Array(item_type, items.collect::<Checked<_>>()?))
    }

    /// Its `start` counts from the start of the data.
    fn tensor(&mut self) -> Checked<PlacedTensor> {
        let (name, dimensions) = (self.name()?, self.u32()?);
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(damaged(format!("{} has {dimensions} dimensions", quoted(&name))));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            let size = self.u64()?;
            let usable = usize::try_from(size).ok().filter(|&size| size > 0);
            let refusal = || damaged(format!("{} has a dimension of {size}", quoted(&name)));
            shape.insert(0, usable.ok_or_else(refusal)?);
        }
        let id = self.u32()?;
        let tensor_type = TensorType::from_id(id).ok_or_else(|| unsupported_type(&name, id))?;
        Ok(PlacedTensor { info: TensorInfo { name, shape, tensor_type }, start: self.u64()? })
    }
}

fn unsupported_type(tensor: &str, id: u32) -> String {
    let known = OTHER_TYPES.iter().find(|(known, _)| *known == id);
    let name = known.map_or_else(|| format!("number {id}"), |(_, name)| (*name).into());
    format!(
        "{} has the type {name}, which gradmesh does not read; use the model's file in Q4_K_M, \
         Q5_K_M, Q6_K, Q4_0, Q8_0, F16 or BF16",
        quoted(tensor)
    )
}
