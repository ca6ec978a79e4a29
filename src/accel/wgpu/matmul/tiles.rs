//! The tile shapes that an adapter chooses from, and their kernels.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::product::{Product, transposed};
use crate::Result;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::{Form, Shader, shader};

/// The side of a block, in elements.
const QUAD: usize = 4;
const DIRECT_THREADS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::accel::wgpu) struct Tile {
    /// With the rows and columns of the whole tile.
    pub name: &'static str,
    /// The blocks of sums that one thread holds, down and across.
    blocks: [usize; 2],
    /// The threads, down and across, that share it through workgroup memory. Without them each
    /// thread works alone, with no barrier.
    team: Option<[usize; 2]>,
}

/// The first is quick to compile and never far from the best on a small product.
pub(in crate::accel::wgpu) const TILES: [Tile; 7] = [
    Tile { name: "direct 4x4", blocks: [1, 1], team: None },
    Tile { name: "direct 8x8", blocks: [2, 2], team: None },
    Tile { name: "direct 16x16", blocks: [4, 4], team: None },
    Tile { name: "staged 32x32", blocks: [1, 1], team: Some([8, 8]) },
    Tile { name: "staged 64x64", blocks: [1, 1], team: Some([16, 16]) },
    Tile { name: "staged 64x128", blocks: [2, 2], team: Some([8, 16]) },
    Tile { name: "staged 128x128", blocks: [2, 2], team: Some([16, 16]) },
];

/// How a kernel reads an operand, numbered as in the shader.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::accel::wgpu) enum Reads {
    Scalars,
    AlongDepth,
    AcrossLines,
}

impl Reads {
    pub fn of(operand: &Operand) -> Self {
        if operand.is_vectorizable() {
            Self::AlongDepth
        } else if transposed(operand).is_vectorizable() {
            Self::AcrossLines
        } else {
            Self::Scalars
        }
    }

    pub fn form(self) -> Form {
        if self == Self::Scalars { Form::Splats } else { Form::Vectors }
    }
}

impl Tile {
    pub fn named(name: &str) -> Option<Self> {
        TILES.into_iter().find(|tile| tile.name == name)
    }

    /// Whether a thread's sums fit a GPU's registers.
    pub fn fits_registers(self) -> bool {
        self.blocks[0] * self.blocks[1] <= 4
    }

    pub fn shader(self) -> Shader {
        static TEXTS: LazyLock<HashMap<&str, String>> =
            LazyLock::new(|| TILES.map(|tile| (tile.name, tile.text())).into());
        Shader { name: self.name, text: &TEXTS[self.name] }
    }

    fn text(self) -> String {
        let ([down, across], team) = (self.blocks, self.team.unwrap_or([1, 1]));
        let mut text = format!(
            "const DOWN = {down}u;\nconst ACROSS = {across}u;\n\
             const THREADS_DOWN = {}u;\nconst THREADS_ACROSS = {}u;\n",
            team[0], team[1]
        );
        text += &unrolled(shader!("matmul_tiles"), [down, across]);
        for name in ["a", "b"] {
            text += &format!("//@kernel {}\n", KERNELS.as_flattened().join(" "));
            text += &for_operand(shader!("include/matmul_operand"), name);
        }
        text
    }

    /// One dispatch.
    pub fn multiply(self, gpu: &Wgpu, product: &Product) -> Result<()> {
        let [batch, rows, columns, _] = product.shape();
        let team = self.team.unwrap_or([1, 1]);
        let down = rows.div_ceil(team[0] * self.blocks[0] * QUAD);
        let across = columns.div_ceil(team[1] * self.blocks[1] * QUAD);

        let [a, b] = [&product.a, &product.b].map(Reads::of);
        let is_aligned = product.out.is_vectorizable();
        let out = if is_aligned { Form::Vectors } else { Form::Scalars };
        let name = KERNELS[usize::from(self.team.is_some())][usize::from(is_aligned)];
        let kernel = (product
            .bind(gpu.kernel(self.shader(), name, QUAD), [a.form(), b.form(), out]))
        .constant("A_READS", a as usize)
        .constant("B_READS", b as usize)
        .uint("tiles_down", down)
        .uint("tiles_across", across);
        match self.team {
            Some(_) => kernel.threads(team[0] * team[1]).run_groups(batch * down * across),
            None => kernel.threads(DIRECT_THREADS).run_threads(batch * down * across),
        }
    }
}

/// By whether the tile is staged, and then by whether the result is aligned.
const KERNELS: [[&str; 2]; 2] =
    [["matmul_direct_unaligned", "matmul_direct"], ["matmul_staged_unaligned", "matmul_staged"]];

/// The text of `shader`, with its lines of `$i` repeated `down` times, and those of `$j` `across`.
pub(in crate::accel::wgpu) fn unrolled(shader: Shader, [down, across]: [usize; 2]) -> String {
    let mut text = shader.text.to_owned();
    for (marker, count) in [("$j", across), ("$i", down)] {
        text = text.split_inclusive('\n').map(|line| repeated(line, marker, count)).collect();
    }
    text
}

/// The text of `shader`, with the operand's `name` for `$x`, and in capitals for `$X`.
pub(in crate::accel::wgpu) fn for_operand(shader: Shader, name: &str) -> String {
    shader.text.replace("$x", name).replace("$X", &name.to_uppercase())
}

/// A line of code with `marker`, once for each number up to `count`. Any other line is unchanged.
fn repeated(line: &str, marker: &str, count: usize) -> String {
    if line.starts_with("//") || !line.contains(marker) {
        return line.into();
    }
    (0..count).map(|number| line.replace(marker, &number.to_string())).collect()
}
