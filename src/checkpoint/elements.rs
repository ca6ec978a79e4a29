//! The types that files hold, and the types that their values get on a device.

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::DType;

pub(super) fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::BF16 => Dtype::BF16,
        DType::U32 => Dtype::U32,
    }
}

/// `None` for a type that cannot be read.
pub(super) fn device_type(stored: Dtype) -> Option<DType> {
    use Dtype::*;
    match stored {
        F32 | F16 | F64 => Some(DType::F32),
        BF16 => Some(DType::BF16),
        BOOL | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => Some(DType::U32),
        _ => None,
    }
}

pub(crate) fn width(stored: Dtype) -> usize {
    stored.bitsize() / 8
}

/// The value of one element of a type that [`device_type`] knows.
pub(super) enum Number {
    Float(f64),
    Integer(i128),
}

impl Number {
    pub fn read(stored: Dtype, bytes: &[u8]) -> Self {
        fn integer<T: Pod + Into<i128>>(bytes: &[u8]) -> Number {
            Number::Integer(pod_read_unaligned::<T>(bytes).into())
        }
        fn float<T: Pod + Into<f64>>(bytes: &[u8]) -> Number {
            Number::Float(pod_read_unaligned::<T>(bytes).into())
        }
        match stored {
            Dtype::F64 => float::<f64>(bytes),
            Dtype::F32 => float::<f32>(bytes),
            Dtype::F16 => float::<f16>(bytes),
            Dtype::BF16 => float::<bf16>(bytes),
            Dtype::I8 => integer::<i8>(bytes),
            Dtype::I16 => integer::<i16>(bytes),
            Dtype::I32 => integer::<i32>(bytes),
            Dtype::I64 => integer::<i64>(bytes),
            Dtype::U16 => integer::<u16>(bytes),
            Dtype::U32 => integer::<u32>(bytes),
            Dtype::U64 => integer::<u64>(bytes),
            _ => integer::<u8>(bytes),
        }
    }
}

/// `bytes` in the type `to`. The error says why they cannot be.
pub(crate) fn convert(bytes: Vec<u8>, from: Dtype, to: DType) -> Result<Vec<u8>, String> {
    if from == stored_type(to) {
        return Ok(bytes);
    }
    let mut converted = Vec::with_capacity(bytes.len() / width(from) * to.size());
    for element in bytes.chunks_exact(width(from)) {
        match (Number::read(from, element), to) {
            (Number::Float(value), DType::F32) => converted.extend((value as f32).to_le_bytes()),
            (Number::Float(value), DType::BF16) => {
                converted.extend(bf16::from_f64(value).to_le_bytes());
            }
            (Number::Integer(value), DType::U32) => {
                let fitted = u32::try_from(value);
                let fitted = fitted.map_err(|_| format!("holds {value}, which is no u32"))?;
                converted.extend(fitted.to_le_bytes());
            }
            _ => return Err(format!("is stored as {from}, which cannot become {to}")),
        }
    }
    Ok(converted)
}
