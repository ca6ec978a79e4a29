//! Writes a GGUF file: the whole header first, and then each tensor's rows as they come.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::conversion::Conversion;
use super::format::{DEFAULT_ALIGNMENT, MAGIC, Metadata, TensorInfo, TensorType, VERSION, Value};
use crate::error::ensure;
use crate::models::hf::export::Sink;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    position: u64,
    /// Each with the place of its data in the file.
    tensors: Vec<(TensorInfo, u64)>,
}

impl Writer {
    pub fn create(path: &Path, metadata: &Metadata, tensors: Vec<TensorInfo>) -> Result<Self> {
        let mut header = Vec::from(MAGIC);
        header.extend(VERSION.to_le_bytes());
        put_size(&mut header, tensors.len());
        put_size(&mut header, metadata.len());
        for (key, value) in metadata {
            put_text(&mut header, key);
            header.extend((value.value_type() as u32).to_le_bytes());
            put_value(&mut header, value);
        }
        let (mut offsets, mut data_len) = (Vec::new(), 0u64);
        for tensor in &tensors {
            put_text(&mut header, &tensor.name);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().rev().for_each(|&size| put_size(&mut header, size));
            header.extend(tensor.tensor_type.id().to_le_bytes());
            header.extend(data_len.to_le_bytes());
            offsets.push(data_len);
            let byte_len = tensor.byte_len();
            ensure!(
                byte_len.is_some(),
                "export",
                "the rows of {} are not whole blocks",
                tensor.name
            );
            data_len += byte_len.unwrap_or(0).next_multiple_of(DEFAULT_ALIGNMENT);
        }
        let data_start = (header.len() as u64).next_multiple_of(DEFAULT_ALIGNMENT);
        // The padding is what no write covers.
        let create = || -> io::Result<File> {
            let mut file = File::create(path)?;
            file.write_all(&header)?;
            file.set_len(data_start + data_len)?;
            Ok(file)
        };
        let file = create().map_err(|cause| Error::io("write", path, cause))?;
        Ok(Self {
            path: path.into(),
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            position: header.len() as u64,
            tensors: tensors.into_iter().zip(offsets.iter().map(|at| data_start + at)).collect(),
        })
    }

    /// Writes the tensor `index`, whose values `read` gives in pieces of any length, before
    /// `conversion`. A row goes straight to its place, so reordering rows takes no memory.
    pub fn write_tensor(
        &mut self,
        index: usize,
        conversion: Conversion,
        read: impl FnOnce(Sink) -> Result<()>,
    ) -> Result<()> {
        let (TensorInfo { name, shape, tensor_type }, start) = self.tensors[index].clone();
        let columns = shape[1..].iter().product();
        let (mut row, mut converted) = (Vec::with_capacity(columns), vec![0.0; columns]);
        let mut bytes = vec![0; tensor_type.row_bytes(columns).unwrap_or_default()];
        let mut rows = 0;
        read(&mut |mut values| {
            while !values.is_empty() {
                let (head, rest) = values.split_at(values.len().min(columns - row.len()));
                row.extend_from_slice(head);
                values = rest;
                if row.len() < columns {
                    break;
                }
                conversion.row_to_gguf(&row, &mut converted);
                check_finite(&name, &converted)?;
                encode(tensor_type, &converted, &mut bytes)?;
                let place = conversion.rows.map_or(rows, |order| order.destination(rows));
                self.write_at(start + place as u64 * bytes.len() as u64, &bytes)
                    .map_err(|cause| Error::io("write", &self.path, cause))?;
                row.clear();
                rows += 1;
            }
            Ok(())
        })?;
        ensure!(
            rows == shape[0] && row.is_empty(),
            "export",
            "{name} got {rows} rows of {shape:?}"
        );
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(|cause| Error::io("write", &self.path, cause))
    }

    fn write_at(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        if position != self.position {
            self.file.seek(SeekFrom::Start(position))?;
        }
        self.position = position + bytes.len() as u64;
        self.file.write_all(bytes)
    }
}

fn check_finite(name: &str, values: &[f32]) -> Result<()> {
    // Unlike `all`, a fold has no early exit, and is vectorised.
    if values.iter().fold(true, |are_finite, value| are_finite & value.is_finite()) {
        return Ok(());
    }
    Err(Error::Input(format!(
        "the tensor `{name}` is not finite, so the model is damaged or its training diverged; \
         export another"
    )))
}

fn encode(tensor_type: TensorType, values: &[f32], bytes: &mut [u8]) -> Result<()> {
    fn each<const N: usize>(values: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
        for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            *bytes = encode(value);
        }
    }
    match tensor_type {
        TensorType::F32 => each(values, bytes, f32::to_le_bytes),
        TensorType::F16 => each(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
        TensorType::BF16 => each(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
        TensorType::Blocks(format) => format.quantize(values, bytes)?,
    }
    Ok(())
}

fn put_size(header: &mut Vec<u8>, size: usize) {
    header.extend((size as u64).to_le_bytes());
}

fn put_text(header: &mut Vec<u8>, text: &str) {
    put_size(header, text.len());
    header.extend(text.as_bytes());
}

fn put_value(header: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(number) => header.push(*number),
        Value::I8(number) => header.extend(number.to_le_bytes()),
        Value::U16(number) => header.extend(number.to_le_bytes()),
        Value::I16(number) => header.extend(number.to_le_bytes()),
        Value::U32(number) => header.extend(number.to_le_bytes()),
        Value::I32(number) => header.extend(number.to_le_bytes()),
        Value::U64(number) => header.extend(number.to_le_bytes()),
        Value::I64(number) => header.extend(number.to_le_bytes()),
        Value::F32(number) => header.extend(number.to_le_bytes()),
        Value::F64(number) => header.extend(number.to_le_bytes()),
        Value::Bool(flag) => header.push(u8::from(*flag)),
        Value::String(text) => put_text(header, text),
        Value::Array(item_type, items) => {
            header.extend((*item_type as u32).to_le_bytes());
            put_size(header, items.len());
            items.iter().for_each(|item| put_value(header, item));
        }
    }
}
