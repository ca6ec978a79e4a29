//! One tile of the cooperative product: its source, and its dispatches.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use super::variant::{Decoding, Variant};
use crate::Result;
use crate::accel::DType;
use crate::accel::gpu::quantized::shader_id;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::offer::{Factor, Matrices};
use crate::accel::wgpu::kernel::Kernel;
use crate::accel::wgpu::matmul::product::Product;
use crate::accel::wgpu::matmul::tiles::{for_operand, unrolled};
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::{Form, Shader, shader};

const QUAD: usize = 4;
/// The subgroups that share a tile.
const QUARTERS: usize = 4;
/// The steps that are staged at once.
const PANEL_DEPTH: usize = 32;
/// Moves a panel's lines to other banks, and keeps them at multiples of 16 bytes, as Vulkan requires.
const PADDING: usize = 8;
/// The lines whose exponents one workgroup finds: `GROUP_QUADS` of the shader, in lines.
const GROUP_LINES: usize = 4 * QUAD;
/// The kernels that read `b` as floats, and then those that decode it.
const DENSE_KERNELS: &str = "exponents cooperative cooperative_unaligned";
const BLOCK_KERNELS: &str = "exponents_of_blocks cooperative_of_blocks";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::accel::wgpu) struct CooperativeTile {
    pub(in crate::accel::wgpu::cooperative) matrices: Matrices,
    /// The matrices of sums that a subgroup holds, both down and across.
    fragments: usize,
}

impl CooperativeTile {
    /// The smaller comes first. Both add in the same order.
    pub(in crate::accel::wgpu::cooperative) fn all_of(matrices: Matrices) -> [Self; 2] {
        [2, 4].map(|fragments| Self { matrices, fragments })
    }

    pub fn shader(self) -> Shader {
        static TEXTS: LazyLock<HashMap<CooperativeTile, [String; 2]>> = LazyLock::new(|| {
            let tiles = Matrices::ALL.into_iter().flat_map(CooperativeTile::all_of);
            tiles
                .map(|tile| (tile, [tile.to_string(), text(tile.matrices, tile.fragments)]))
                .collect()
        });
        let [name, text] = &TEXTS[&self];
        Shader { name, text }
    }

    /// Its rows, and its columns.
    pub fn side(self) -> usize {
        2 * self.fragments * self.matrices.side
    }

    /// An upper bound on its workgroup memory.
    pub fn workgroup_bytes(self) -> usize {
        let panel = self.side() * (PANEL_DEPTH + PADDING) * self.matrices.factor.dtype().size();
        let (exponents, results) = (self.side(), QUARTERS * self.matrices.side.pow(2));
        2 * panel + size_of::<f32>() * (2 * exponents + results)
    }

    /// A part of a product, of the size that one dispatch takes. With a `decoding`, its result is
    /// vectorizable.
    pub fn multiply(self, gpu: &Wgpu, product: &Product, decoding: Option<Decoding>) -> Result<()> {
        let exponents = room_for_exponents(gpu, product)?;
        let subgroup_size = *gpu.adapter.subgroup_sizes().end();
        let dispatches = self.dispatches(gpu, product, decoding, &exponents, subgroup_size);
        dispatches.into_iter().try_for_each(|(kernel, groups)| kernel.run_groups(groups))
    }

    /// The names and the WGSL of the kernels that [`multiply`](Self::multiply) would run on an adapter
    /// whose subgroups have up to `subgroup_size` threads.
    pub fn sources(
        self,
        gpu: &Wgpu,
        product: &Product,
        decoding: Option<Decoding>,
        subgroup_size: usize,
    ) -> Result<Vec<(&'static str, String)>> {
        let exponents = room_for_exponents(gpu, product)?;
        let dispatches = self.dispatches(gpu, product, decoding, &exponents, subgroup_size);
        Ok(dispatches.iter().map(|(kernel, _)| kernel.source()).collect())
    }

    /// Each kernel in order, with its count of workgroups.
    fn dispatches<'a>(
        self,
        gpu: &'a Wgpu,
        product: &'a Product,
        decoding: Option<Decoding>,
        [a_exponents, b_exponents]: &'a [Operand; 2],
        subgroup_size: usize,
    ) -> Vec<(Kernel<'a>, usize)> {
        let [batch, rows, columns, _] = product.shape();
        let Variant { reads: [a, b], is_aligned, .. } = Variant::of(self, product, decoding);
        let b_form = if decoding.is_some() { Form::Ids } else { b.form() };
        let out_form = if is_aligned { Form::Vectors } else { Form::Scalars };
        let start = |name, writes_exponents| {
            (product
                .bind(gpu.cooperative_kernel(self.shader(), name), [a.form(), b_form, out_form]))
            .bind("a_exponents", a_exponents, Form::Vectors, writes_exponents)
            .bind("b_exponents", b_exponents, Form::Vectors, writes_exponents)
            .constant("A_READS", a as usize)
            .constant("B_READS", b as usize)
            .constant("FORMAT", decoding.map_or(0, |decoding| shader_id(decoding.format())))
        };
        let [finding, multiplying] = match (decoding, is_aligned) {
            (Some(_), _) => ["exponents_of_blocks", "cooperative_of_blocks"],
            (None, true) => ["exponents", "cooperative"],
            (None, false) => ["exponents", "cooperative_unaligned"],
        };

        let mut dispatches = Vec::new();
        if self.matrices.factor == Factor::F16 {
            let [of_a, of_b] = [rows, columns].map(|lines| batch * lines.div_ceil(GROUP_LINES));
            dispatches.push((start(finding, true).uint("a_groups", of_a), of_a + of_b));
        }
        let [down, across] = [rows, columns].map(|lines| lines.div_ceil(self.side()));
        let kernel = (start(multiplying, false).uint("tiles_down", down))
            .uint("tiles_across", across)
            .threads(QUARTERS * subgroup_size);
        dispatches.push((kernel, batch * down * across));
        dispatches
    }
}

impl fmt::Display for CooperativeTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cooperative product ({}, tiles of {})", self.matrices, self.side())
    }
}

/// For each row of `a`, and each column of `b`.
fn room_for_exponents(gpu: &Wgpu, product: &Product) -> Result<[Operand; 2]> {
    let [batch, rows, columns, _] = product.shape();
    let room = |lines: usize| gpu.scratch(DType::F32, &[batch * lines.next_multiple_of(QUAD)]);
    Ok([room(rows)?, room(columns)?])
}

fn text(matrices: Matrices, fragments: usize) -> String {
    let (mut text, is_scaled) = (matrices.header(), matrices.factor == Factor::F16);
    text += &format!(
        "const FRAGMENTS = {fragments}u;\nconst SCALED = {is_scaled};\n\
         const PANEL_DEPTH = {PANEL_DEPTH}u;\nconst PADDING = {PADDING}u;\n"
    );
    text += &unrolled(shader!("cooperative/matmul"), [fragments; 2]);
    let all_kernels = format!("{DENSE_KERNELS} {BLOCK_KERNELS}");
    for (name, readers) in [("a", all_kernels.as_str()), ("b", DENSE_KERNELS)] {
        text += &format!("//@kernel {readers}\n");
        text += &for_operand(shader!("include/matmul_operand"), name);
        text += &for_operand(shader!("cooperative/operand"), name);
    }
    text
}
