//! The constants that cooperative attention is compiled with.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::offer::Matrices;
use crate::accel::wgpu::matmul::tiles::unrolled;
use crate::accel::wgpu::source::{Shader, shader};

/// The subgroups that multiply. Each has a matrix's side of the rows.
const SUBGROUPS: usize = 4;
/// The tokens of an operand that stream past at once.
const COLUMNS: usize = 32;
/// The most storage buffers that a pass binds.
const BINDINGS: u32 = 9;
/// The threads that share a token exchange values within a subgroup.
const SMALLEST_SUBGROUP: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::accel::wgpu::cooperative) struct Variant {
    pub matrices: Matrices,
    pub width: usize,
    pub soft_cap: bool,
    pub dropout: bool,
}

impl Variant {
    pub const WIDTHS: [usize; 5] = [32, 64, 80, 96, 128];

    /// The queries or keys that one workgroup takes.
    pub fn rows(self) -> usize {
        SUBGROUPS * self.matrices.side
    }

    pub fn threads(gpu: &Wgpu) -> usize {
        Self::threads_for(*gpu.adapter.subgroup_sizes().end())
    }

    /// A workgroup's, where a subgroup has up to `subgroup_size`.
    pub fn threads_for(subgroup_size: usize) -> usize {
        SUBGROUPS * subgroup_size.max(32)
    }

    /// Whether the threads of a row get equal shares of a head's quads, in a workgroup of `threads`.
    pub fn is_shared_evenly(self, threads: usize) -> bool {
        (self.width / 4).is_multiple_of(threads / self.rows())
    }

    pub fn fits(self, gpu: &Wgpu) -> bool {
        let limits = gpu.adapter.raw.limits();
        let halves = 2 * COLUMNS * (self.width + 8) + self.rows() * (COLUMNS + 8);
        let floats = 2 * COLUMNS + self.rows() * (2 * COLUMNS + 4);
        2 * halves + 4 * floats <= limits.max_compute_workgroup_storage_size as usize
            && limits.max_storage_buffers_per_shader_stage >= BINDINGS
            && *gpu.adapter.subgroup_sizes().start() >= SMALLEST_SUBGROUP
            && self.is_shared_evenly(Self::threads(gpu))
    }

    pub fn shader(self) -> Shader {
        static SHADERS: LazyLock<HashMap<(Matrices, usize), [String; 2]>> = LazyLock::new(|| {
            let name_and_text = |matrices: Matrices, width: usize| {
                let constants = format!("const WIDTH = {width}u;\nconst COLUMNS = {COLUMNS}u;\n");
                let body = unrolled(shader!("cooperative/attention"), [width / matrices.side, 0]);
                [format!("heads of {width} on {matrices}"), matrices.header() + &constants + &body]
            };
            let all = Matrices::ALL.map(|matrices| Variant::WIDTHS.map(|width| (matrices, width)));
            all.concat().into_iter().map(|key| (key, name_and_text(key.0, key.1))).collect()
        });
        let [name, text] = &SHADERS[&(self.matrices, self.width)];
        Shader { name, text }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let soft_cap = if self.soft_cap { ", a soft cap" } else { "" };
        let dropout = if self.dropout { ", dropout" } else { "" };
        let Self { width, matrices, .. } = self;
        write!(f, "cooperative attention ({matrices}, heads of {width}{soft_cap}{dropout})")
    }
}
