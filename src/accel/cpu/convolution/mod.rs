//! Convolution, as matrix products of the weights with blocks of patches.
//!
//! A strided image is first split into [`Phases`], so that every patch is read with a step
//! of 1. The input's gradient is then one more convolution for each phase.

mod canvas;
mod patches;
mod phases;
mod product;
mod weight;

use canvas::Canvas;
use patches::{Patches, Tap};
use phases::Phases;
use product::Product;

use super::{Cpu, CpuBuffer, CpuView};
use crate::Result;
use crate::accel::{Axis, Convolution, Geometry, Target};

/// Makes a kernel that just covers the image a 1 × 1 kernel over more channels. The input's gradient
/// would otherwise spend nearly all its products on padding.
fn flattened(geometry: Geometry) -> Geometry {
    let covers = |axis: &Axis| axis.kernel == axis.size && axis.padding == 0;
    if !geometry.axes.iter().all(covers) {
        return geometry;
    }
    let point = Axis { size: 1, kernel: 1, stride: 1, padding: 0, dilation: 1, windows: 1 };
    Geometry { inputs: geometry.inputs * geometry.taps(), axes: [point; 2], ..geometry }
}

/// Runs `run` on the patches of `x`.
fn with_patches(
    cpu: &Cpu,
    geometry: Geometry,
    x: &[f32],
    run: impl FnOnce(&Patches) -> Result<()>,
) -> Result<()> {
    let phases = Phases::new(geometry.axes);
    let split = (!phases.is_whole()).then(|| phases.split(cpu, x)).transpose()?;
    let taps = (0..geometry.taps()).map(|tap| {
        let (phase, shift) = phases.place(tap);
        Tap { start: phase * phases.area(), shift }
    });
    run(&Patches {
        source: split.as_deref().unwrap_or(x),
        batch: geometry.batch,
        groups: geometry.groups,
        channels: geometry.inputs,
        channel_len: phases.count() * phases.area(),
        plane: phases.plane(),
        grid: geometry.axes.map(|axis| axis.windows),
        taps: taps.collect(),
    })
}

pub(super) fn forward(
    cpu: &Cpu,
    options: Convolution,
    [x, weight, out]: [CpuView; 3],
    bias: Option<CpuView>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, weight.shape)?.giving(out.shape)?;
    let (area, filters) = (geometry.output_area(), weight.shape[0]);
    let (x, weight) = (cpu.input(x, x.numel())?, cpu.input(weight, weight.numel())?);
    let bias = bias.map(|bias| cpu.input(bias, filters)).transpose()?;
    let (bias, mut out) = (bias.as_deref(), cpu.output(out, out.numel(), false)?);
    if out.is_empty() || x.is_empty() {
        cpu.each_row(&mut out, area, |row, out| out.fill(bias.map_or(0.0, |b| b[row % filters])));
        return out.finish();
    }
    with_patches(cpu, geometry, &x, |patches| {
        let (outputs, out) = (geometry.outputs, Canvas::new(&mut out));
        let (channel_len, accumulate) = (area, false);
        Product { patches, weight: &weight, outputs, bias, out, channel_len, accumulate }.run(cpu)
    })?;
    out.finish()
}

pub(super) fn input_gradient(
    cpu: &Cpu,
    options: Convolution,
    [weight, dy]: [CpuView; 2],
    Target { view: dx, accumulate }: Target<CpuBuffer>,
) -> Result<()> {
    let geometry = flattened(options.geometry(dx.shape, weight.shape)?.giving(dy.shape)?);
    let (weight, dy) = (cpu.input(weight, weight.numel())?, cpu.input(dy, dy.numel())?);
    let (phases, mut dx) = (Phases::new(geometry.axes), cpu.output(dx, dx.numel(), accumulate)?);
    if dx.is_empty() || dy.is_empty() {
        if !accumulate {
            dx.fill(0.0);
        }
    } else if phases.is_whole() {
        phase_gradients(cpu, geometry, &phases, [&weight, &dy], &mut dx, accumulate)?;
    } else {
        let mut split = phases.room(cpu, dx.len())?;
        phase_gradients(cpu, geometry, &phases, [&weight, &dy], &mut split, false)?;
        phases.merge(cpu, &split, &mut dx, accumulate);
    }
    dx.finish()
}

/// Writes or adds the gradient of an input that is split into `phases`.
fn phase_gradients(
    cpu: &Cpu,
    geometry: Geometry,
    phases: &Phases,
    [weight, dy]: [&[f32]; 2],
    dx: &mut [f32],
    accumulate: bool,
) -> Result<()> {
    let Geometry { batch, groups, inputs, outputs, axes } = geometry;
    let (all_taps, mut room) = (geometry.taps(), cpu.temporary(weight.len())?);
    for phase in 0..phases.count() {
        let phase_taps = phases.taps_of(phase);
        // `[groups, inputs, outputs, phase taps]`
        let turned = &mut room[..weight.len() / all_taps * phase_taps.len()];
        cpu.each_row(turned, outputs * phase_taps.len(), |channel, row| {
            let (group, input) = (channel / inputs, channel % inputs);
            for (filter, to) in (group * outputs..).zip(row.chunks_exact_mut(phase_taps.len())) {
                let from = &weight[(filter * inputs + input) * all_taps..][..all_taps];
                to.iter_mut().zip(&phase_taps).for_each(|(to, &tap)| *to = from[tap]);
            }
        });
        let backward = |&tap: &usize| Tap { start: 0, shift: phases.place(tap).1.map(|by| -by) };
        let patches = &Patches {
            source: dy,
            batch,
            groups,
            channels: outputs,
            channel_len: geometry.output_area(),
            plane: axes.map(|axis| axis.windows),
            grid: phases.plane(),
            taps: phase_taps.iter().map(backward).collect(),
        };
        let out = Canvas::new(&mut dx[phase * phases.area()..]);
        let (weight, channel_len) = (&*turned, phases.count() * phases.area());
        Product { patches, weight, outputs: inputs, bias: None, out, channel_len, accumulate }
            .run(cpu)?;
    }
    Ok(())
}

pub(super) fn weight_gradient(
    cpu: &Cpu,
    options: Convolution,
    [x, dy]: [CpuView; 2],
    Target { view: dweight, accumulate }: Target<CpuBuffer>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, dweight.shape)?.giving(dy.shape)?;
    let (x, dy) = (cpu.input(x, x.numel())?, cpu.input(dy, dy.numel())?);
    let mut dweight = cpu.output(dweight, dweight.numel(), accumulate)?;
    if !accumulate {
        dweight.fill(0.0);
    }
    if !dweight.is_empty() && !dy.is_empty() {
        with_patches(cpu, geometry, &x, |patches| {
            weight::add_gradient(cpu, patches, geometry.outputs, &dy, &mut dweight)
        })?;
    }
    dweight.finish()
}
