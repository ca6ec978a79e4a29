//! Describes one dispatch: a kernel, its constants, its operands and its parameters.

use smallvec::SmallVec;

use super::Wgpu;
use super::batch::Dispatch;
use super::bridges::Bridges;
use super::memory::lock;
use super::operand::Operand;
use super::source::{Binding, Form, Literal, Shader, Team, Variant};
use crate::error::ensure;
use crate::{DType, Result};

const MOST_GROUPS_ACROSS: usize = 65_535;
const DEFAULT_THREADS: usize = 256;
/// A software driver ends a thread's loops, with no error, after 65,535 iterations in all. A team
/// of 256 stays well within that on a row this wide.
const WIDEST_ROW: usize = 1 << 21;

#[must_use]
pub(super) struct Kernel<'a> {
    gpu: &'a Wgpu,
    variant: Variant,
    operands: SmallVec<[&'a Operand; 8]>,
    quads: SmallVec<[[u32; 4]; 4]>,
    words: SmallVec<[u32; 16]>,
}

impl Wgpu {
    /// Starts a dispatch of kernel `name` of `shader`, in which `V` has `lanes` elements, 1 or 4.
    pub(super) fn kernel(&self, shader: Shader, name: &'static str, lanes: usize) -> Kernel<'_> {
        let variant = Variant::new(shader, name, lanes, DEFAULT_THREADS);
        let (operands, quads, words) = Default::default();
        Kernel { gpu: self, variant, operands, quads, words }
    }
}

impl<'a> Kernel<'a> {
    /// Sets `THREADS`, the size of a workgroup, which is at most the default of 256.
    pub fn threads(mut self, threads: usize) -> Self {
        self.variant.threads = threads;
        self
    }

    /// For a kernel whose inner loops do little but read workgroup memory, since each check is a
    /// `min` on a read.
    ///
    /// # Safety
    ///
    /// Every index of the kernel must stay in bounds, whatever its operands hold.
    pub unsafe fn without_bounds_checks(mut self) -> Self {
        self.variant.has_bounds_checks = false;
        self
    }

    /// Gives the kernel teams that suit rows of `width` elements. See `include/team_*.wgsl`.
    pub fn teams(mut self, width: usize) -> Result<Self> {
        let operation = self.variant.kernel;
        ensure!(
            width <= WIDEST_ROW,
            operation,
            "a row of {width} is past wgpu's limit of {WIDEST_ROW}"
        );
        let together = if self.gpu.subgroups { Team::Subgroups } else { Team::Shared };
        let (team, threads) = match width / self.variant.lanes {
            ..=16 => (Team::Alone, 64),
            17..=512 => (together, 64),
            _ => (together, 256),
        };
        self.variant.team = Some(team);
        Ok(self.threads(threads))
    }

    /// A WGSL constant. Each value of it is another pipeline.
    pub fn constant(mut self, name: &'static str, value: impl Into<Literal>) -> Self {
        self.variant.constants.push((name, value.into()));
        self
    }

    /// `p.name`, a u32.
    pub fn uint(mut self, name: &'static str, value: usize) -> Self {
        self.variant.words.push((name, "u32"));
        self.words.push(value as u32);
        self
    }

    /// `p.name`, an f32.
    pub fn float(mut self, name: &'static str, value: f32) -> Self {
        self.variant.words.push((name, "f32"));
        self.words.push(value.to_bits());
        self
    }

    /// `p.name`, a `vec4<u32>` that ends with `values`, after as many of `padding` as it takes.
    pub fn uints(self, name: &'static str, values: &[usize], padding: u32) -> Self {
        self.quad([name, ""], values, padding)
    }

    fn quad(mut self, name: [&'static str; 2], values: &[usize], padding: u32) -> Self {
        let mut quad = [padding; 4];
        for (slot, &value) in quad.iter_mut().rev().zip(values.iter().rev()) {
            *slot = value as u32;
        }
        self.variant.quads.push(name);
        self.quads.push(quad);
        self
    }

    /// `p.name_strides`, for the operand just bound: its last 4 strides, in its accessors' unit.
    pub fn with_strides(self) -> Self {
        let Some((binding, operand)) = self.variant.bindings.last().zip(self.operands.last())
        else {
            return self;
        };
        let unit = binding.form.unit(self.variant.lanes);
        let strides: SmallVec<[usize; 4]> =
            operand.strides.iter().map(|stride| stride.div_ceil(unit)).collect();
        let name = binding.name;
        self.quad([name, "_strides"], &strides, 0)
    }

    /// Gives the kernel `name_get(index)`, which reads `V`s from the operand's first element on.
    pub fn input(self, name: &'static str, operand: &'a Operand) -> Self {
        self.bind(name, operand, Form::Vectors, false)
    }

    /// Like [`input`](Self::input), with `name_set(index, value)` too.
    pub fn output(self, name: &'static str, operand: &'a Operand) -> Self {
        self.bind(name, operand, Form::Vectors, true)
    }

    /// An input, or an output if `written`, whose accessors have any `form`.
    pub fn bind(
        mut self,
        name: &'static str,
        operand: &'a Operand,
        form: Form,
        written: bool,
    ) -> Self {
        debug_assert!(form != Form::Ids || operand.dtype == DType::U32);
        debug_assert!(operand.offset.is_multiple_of(form.unit(self.variant.lanes)));
        let dtype = operand.dtype;
        self.variant.bindings.push(Binding { name, dtype, form, written, writable: written });
        self.operands.push(operand);
        self
    }

    /// Its name and its WGSL, for a test of a kernel that this adapter cannot run.
    pub fn source(&self) -> (&'static str, String) {
        (self.variant.kernel, self.variant.source(false))
    }

    /// Runs `count` threads, and up to a few workgroups more.
    pub fn run_threads(self, count: usize) -> Result<()> {
        let groups = count.div_ceil(self.variant.threads);
        self.run_groups(groups)
    }

    /// Runs `count` [teams](Self::teams), and up to a few workgroups more.
    pub fn run_teams(self, count: usize) -> Result<()> {
        if self.variant.team == Some(Team::Alone) {
            self.run_threads(count)
        } else {
            self.run_groups(count)
        }
    }

    /// Runs `count` workgroups, and up to a few more. Every operand fits a window.
    pub fn run_groups(mut self, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let down = count.div_ceil(MOST_GROUPS_ACROSS);
        let grid = [count.div_ceil(down) as u32, down as u32];
        self.mark_shared_buffers();

        let mut parameters = self.quads.concat();
        parameters.extend(&self.words);
        parameters.push(grid[0]);
        let bridges = Bridges::build(self.gpu, &self.operands)?;
        let mut entries = Vec::with_capacity(self.operands.len() + 1);
        for (operand, binding) in self.operands.iter().zip(&self.variant.bindings) {
            let bound = self.gpu.bound_bytes(operand);
            let unit = operand.dtype.size() * binding.form.unit(self.variant.lanes);
            parameters.push(((operand.bytes().start - bound.start) / unit) as u32);
            let (buffer, start) = bridges.locate(operand, bound.start);
            entries.push((buffer, start, bound.len()));
        }
        let all = self.operands.iter().zip(&self.variant.bindings);
        let written: SmallVec<[&Operand; 4]> =
            all.filter(|(_, binding)| binding.written).map(|(&operand, _)| operand).collect();
        parameters.resize(parameters.len().next_multiple_of(4), 0);

        let (gpu, driver) = (self.gpu, &self.gpu.memory.driver);
        let pipeline = gpu.pipelines.get(driver, self.variant, size_of_val(&parameters[..]))?;
        let bindings = pipeline.bind(driver, entries, &gpu.uniforms);
        let (pipeline, immediate) = (pipeline.raw.clone(), pipeline.immediate);
        let dispatch = Dispatch { pipeline, bindings, parameters, immediate, grid };
        lock(&gpu.memory.batch).dispatch(driver, dispatch)?;
        written.into_iter().try_for_each(|operand| bridges.carry_back(operand))
    }

    /// wgpu lets no dispatch bind one buffer as both read-only and writable.
    fn mark_shared_buffers(&mut self) {
        for (index, operand) in self.operands.iter().enumerate() {
            let mut all = self.operands.iter().zip(&self.variant.bindings);
            let shared =
                all.any(|(other, binding)| binding.written && other.buffer.is(&operand.buffer));
            self.variant.bindings[index].writable = shared;
        }
    }
}
