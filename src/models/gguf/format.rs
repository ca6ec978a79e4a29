//! The parts of a GGUF file, version 3. All numbers are little-endian.
//!
//! A file is [`MAGIC`], a u32 version, the u64 counts of tensors and of metadata entries, those
//! entries, a [`TensorInfo`] for each tensor, and then the tensors' data, each padded to the
//! alignment. A string is its u64 length and its UTF-8 bytes.

use std::collections::BTreeMap;
use std::fmt;

use crate::accel::Quantization;

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
pub(super) const VERSION: u32 = 3;
/// The alignment of tensor data, unless `general.alignment` gives another.
pub(super) const DEFAULT_ALIGNMENT: u64 = 32;

/// A file's metadata. An entry is stored as its key, a u32 [`ValueType`], and its value.
pub(super) type Metadata = BTreeMap<String, Value>;

/// The type of a metadata value. The discriminant is its id in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ValueType {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    String = 8,
    Array = 9,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

impl ValueType {
    pub fn from_id(id: u32) -> Option<Self> {
        use ValueType::*;
        let by_id = [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64];
        by_id.get(id as usize).copied()
    }
}

/// A metadata value. llama.cpp reads each key as one exact type.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    /// Stored as the u32 type of its items, their u64 count, and the items.
    Array(ValueType, Vec<Value>),
    U64(u64),
    I64(i64),
    F64(f64),
}

impl Value {
    pub fn value_type(&self) -> ValueType {
        match self {
            Self::U8(_) => ValueType::U8,
            Self::I8(_) => ValueType::I8,
            Self::U16(_) => ValueType::U16,
            Self::I16(_) => ValueType::I16,
            Self::U32(_) => ValueType::U32,
            Self::I32(_) => ValueType::I32,
            Self::F32(_) => ValueType::F32,
            Self::Bool(_) => ValueType::Bool,
            Self::String(_) => ValueType::String,
            Self::Array(..) => ValueType::Array,
            Self::U64(_) => ValueType::U64,
            Self::I64(_) => ValueType::I64,
            Self::F64(_) => ValueType::F64,
        }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::String(text.into())
    }

    /// A size from a config, whose limits keep it within a u32.
    pub fn count(count: usize) -> Self {
        Self::U32(count as u32)
    }

    pub fn texts(texts: impl IntoIterator<Item = String>) -> Self {
        Self::Array(ValueType::String, texts.into_iter().map(Self::String).collect())
    }

    pub fn integers(integers: impl IntoIterator<Item = i32>) -> Self {
        Self::Array(ValueType::I32, integers.into_iter().map(Self::I32).collect())
    }
}

/// How a tensor's values are stored. Blocks run along its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorType {
    F32,
    F16,
    BF16,
    Blocks(Quantization),
}

/// The types that gradmesh knows, with ggml's ids.
const TENSOR_TYPE_IDS: &[(TensorType, u32)] = &[
    (TensorType::F32, 0),
    (TensorType::F16, 1),
    (TensorType::Blocks(Quantization::Q4_0), 2),
    (TensorType::Blocks(Quantization::Q4_1), 3),
    (TensorType::Blocks(Quantization::Q5_0), 6),
    (TensorType::Blocks(Quantization::Q5_1), 7),
    (TensorType::Blocks(Quantization::Q8_0), 8),
    (TensorType::Blocks(Quantization::Q4K), 12),
    (TensorType::Blocks(Quantization::Q5K), 13),
    (TensorType::Blocks(Quantization::Q6K), 14),
    (TensorType::BF16, 30),
];

impl TensorType {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        TENSOR_TYPE_IDS.iter().find(|(_, known)| *known == id).map(|(kind, _)| *kind)
    }

    pub(super) fn id(self) -> u32 {
        let entry = TENSOR_TYPE_IDS.iter().find(|(known, _)| *known == self);
        entry.expect("every tensor type has an id").1
    }

    /// The bytes of a row of `columns` values, or `None` if the row is not whole blocks.
    pub(super) fn row_bytes(self, columns: usize) -> Option<usize> {
        let (block_len, block_bytes) = match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Blocks(format) => (format.block_len(), format.block_bytes()),
        };
        columns.is_multiple_of(block_len).then(|| (columns / block_len).checked_mul(block_bytes))?
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => f.write_str("f32"),
            Self::F16 => f.write_str("f16"),
            Self::BF16 => f.write_str("bf16"),
            Self::Blocks(format) => format.fmt(f),
        }
    }
}

/// A tensor's entry. It is stored as the name, the u32 number of dimensions, their u64 sizes
/// with the innermost first, the u32 type, and the u64 offset from the start of the data.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TensorInfo {
    pub name: String,
    /// With the innermost dimension last, as everywhere else in gradmesh.
    pub shape: Vec<usize>,
    pub tensor_type: TensorType,
}

impl TensorInfo {
    /// The size of its data, or `None` if its rows are not whole blocks or the size overflows.
    pub fn byte_len(&self) -> Option<u64> {
        let (&columns, outer) = self.shape.split_last()?;
        let row_bytes = self.tensor_type.row_bytes(columns)? as u64;
        outer.iter().try_fold(row_bytes, |bytes, &size| bytes.checked_mul(size as u64))
    }
}

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// An added token that is special: it is hidden in output.
    Control = 3,
    /// Any other added token.
    UserDefined = 4,
    /// A row of the embedding that no token has.
    Unused = 5,
    /// SentencePiece's `<0x00>` to `<0xFF>`.
    Byte = 6,
}
