//! Products whose quantised weight is widened in the tile, and so never in device memory.

use super::variant::{Decoding, Variant};
use crate::Result;
use crate::accel::DType;
use crate::accel::gpu::quantized::QuantizedProduct;
use crate::accel::wgpu::matmul::product::{Product, Window, cut_to_size};
use crate::accel::wgpu::memory::lock;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::{Wgpu, WgpuBuffer};

/// Says whether it took the product.
pub(in crate::accel::wgpu) fn multiply_blocks(
    gpu: &Wgpu,
    product: &QuantizedProduct<WgpuBuffer>,
) -> Result<bool> {
    let QuantizedProduct { transposed, ref a, ref weight, ref out, accumulate } = *product;
    let Some(decoding) = Decoding::of(weight.format, transposed) else { return Ok(false) };
    let shape = [1, out.shape[1], out.shape[2], a.shape[2]];
    // The result may be built up in f32.
    let spans = [a.bytes().len(), weight.words.bytes().len(), out.numel() * size_of::<f32>()];
    let are_floats = a.dtype != DType::U32 && out.dtype != DType::U32;
    if !are_floats
        || !out.is_vectorizable()
        || spans.iter().any(|&bytes| bytes > gpu.window_bytes())
    {
        return Ok(false);
    }
    let Some(tile) = super::fastest_tile(gpu, [a.dtype; 2], shape)? else {
        return Ok(false);
    };
    let mut windows = Vec::new();
    cut_to_size(shape.map(|size| 0..size), &mut windows);
    let part_of = |out: &Operand, [_, rows, columns, depth]: &Window| {
        let blocks =
            if transposed { weight.part(columns, depth) } else { weight.part(depth, columns) };
        Product {
            a: a.narrow(1, rows).narrow(2, depth),
            b: blocks.words,
            out: out.narrow(1, rows).narrow(2, columns),
            accumulate: accumulate || depth.start > 0,
        }
    };
    let takes_passes = windows.iter().any(|[.., depth]| depth.start > 0);
    let out_dtype = if takes_passes { DType::F32 } else { out.dtype };
    let variants = windows.iter().map(|window| Variant {
        out_dtype,
        ..Variant::of(tile, &part_of(out, window), Some(decoding))
    });
    if !super::are_right(gpu, variants)? {
        return Ok(false);
    }
    let multiply = |out: &Operand| {
        windows.iter().try_for_each(|window| {
            let part = part_of(out, window);
            tile.multiply(gpu, &part, Some(decoding))?;
            lock(&gpu.memory.batch).add_work(&gpu.memory.driver, part.work())
        })
    };
    if out_dtype != out.dtype {
        gpu.update_in_f32(out, accumulate, multiply)?;
    } else {
        multiply(out)?;
    }
    Ok(true)
}
