//! Buffers, transfers, statistics, and the order in which calls take effect.

use crate::accel::{AnyBuffer, Binary, Unary, View};
use crate::conformance::harness::{Kernels, Outcome, Suite};
use crate::{DType, Error};

type Finding = Result<(), Box<dyn std::error::Error>>;

macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(format!($($problem)+).into());
        }
    };
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.each_device("write and read", transfers_at_any_byte)?;
    suite.each_device("memory", statistics_follow_buffers)?;
    suite.each_device("allocate", impossible_sizes_are_out_of_memory)?;
    suite.each_device("write between kernels", calls_take_effect_in_order)?;
    suite.each_device("fill, unary and binary", kernels_reach_the_end_of_a_large_buffer)
}

fn floats<'a>(buffer: &'a AnyBuffer, shape: &'a [usize; 1]) -> View<'a, AnyBuffer> {
    View { buffer, dtype: DType::F32, offset: 0, shape, strides: &[1] }
}

fn transfers_at_any_byte(kernels: Kernels) -> Finding {
    for size in [0, 1, 2, 7, 64, 70_001] {
        let buffer = kernels.allocate(size)?;
        let mut model: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        kernels.write(&buffer, 0, &model)?;
        let edges = [0, 1, 2, 3, 4, 6, size / 2, size.saturating_sub(1), size];
        let ranges = edges.into_iter().flat_map(|start| edges.map(|end| start..end));
        for range in ranges.filter(|range| range.start <= range.end && range.end <= size) {
            model[range.clone()].iter_mut().for_each(|byte| *byte = byte.wrapping_add(37));
            kernels.write(&buffer, range.start, &model[range.clone()])?;
            for read in [range.clone(), 0..size] {
                let mut bytes = vec![0; read.len()];
                kernels.read(&buffer, read.start, &mut bytes)?;
                if let Some((at, byte)) = read.clone().zip(bytes).find(|&(at, b)| b != model[at]) {
                    let history = format!("after writing {range:?} of {size} and reading {read:?}");
                    return Err(format!("{history}, byte {at} is {byte}, not {}", model[at]).into());
                }
            }
        }
    }
    Ok(())
}

fn statistics_follow_buffers(kernels: Kernels) -> Finding {
    const BYTES: usize = 3_000_001;
    let settled = || kernels.synchronize().map(|()| kernels.memory());
    let start = settled()?.current_bytes;

    let buffer = kernels.allocate(BYTES)?;
    let held = settled()?;
    let counted = (start + BYTES..start + 2 * BYTES).contains(&held.current_bytes);
    require!(counted, "allocating {BYTES} bytes with {start} in use gives {held:?}");
    require!(held.peak_bytes >= held.current_bytes, "the peak is too low in {held:?}");

    let clone = buffer.clone();
    drop(buffer);
    require!(settled()? == held, "a buffer is no longer counted while a clone of it lives");
    drop(clone);
    let freed = settled()?;
    require!(freed.current_bytes == start, "freeing gives {freed:?}, not {start} bytes in use");
    require!(freed.peak_bytes == held.peak_bytes, "freeing changes {held:?} to {freed:?}");

    kernels.reset_peak_memory();
    let reset = kernels.memory();
    require!(reset.peak_bytes == start, "reset_peak_memory gives {reset:?}");
    Ok(())
}

fn impossible_sizes_are_out_of_memory(kernels: Kernels) -> Finding {
    let before = kernels.memory();
    for bytes in [usize::MAX >> 8, usize::MAX / 2 + 1, usize::MAX] {
        let result = kernels.allocate(bytes).map(|_| "a buffer");
        let refused =
            matches!(result, Err(Error::OutOfMemory { requested, .. }) if requested == bytes);
        require!(refused, "asking for {bytes} bytes gives {result:?}, not Error::OutOfMemory");
    }
    let after = kernels.memory();
    require!(after == before, "refused allocations change {before:?} to {after:?}");
    kernels.write(&kernels.allocate(4)?, 0, &[1; 4])?;
    Ok(kernels.synchronize()?)
}

/// A back end that queues kernels must not let a write, or a buffer's next owner, overtake them.
fn calls_take_effect_in_order(kernels: Kernels) -> Finding {
    const ROUNDS: u16 = 300;
    let total = kernels.allocate(8)?;
    kernels.fill(0.0, floats(&total, &[2]))?;
    let add = |term: &AnyBuffer| {
        kernels.binary(Binary::Add, floats(&total, &[2]), floats(term, &[2]), floats(&total, &[2]))
    };
    for round in 1..=ROUNDS {
        let term = kernels.allocate(8)?;
        kernels.fill(1.0, floats(&term, &[2]))?;
        add(&term)?;
        kernels.write(&term, 4, &f32::from(round).to_ne_bytes())?;
        add(&term)?;
    }
    let mut found = [0f32; 2];
    kernels.read(&total, 0, bytemuck::cast_slice_mut(&mut found))?;
    let expected = [2.0 * f32::from(ROUNDS), (1..=ROUNDS).map(|round| f32::from(round + 1)).sum()];
    require!(found == expected, "the running totals are {found:?}, not {expected:?}");
    Ok(())
}

/// It has more elements than 65,535 workgroups of 256 threads, and than an f32 can count.
fn kernels_reach_the_end_of_a_large_buffer(kernels: Kernels) -> Finding {
    const LEN: usize = (1 << 24) + 3;
    let (buffer, one) = (kernels.allocate(4 * LEN)?, kernels.allocate(4)?);
    let all = floats(&buffer, &[LEN]);
    kernels.fill(1.0, floats(&one, &[1]))?;
    kernels.fill(3.0, all)?;
    kernels.unary(Unary::Square, all, all)?;
    kernels.binary(Binary::Add, all, View { buffer: &one, strides: &[0], ..all }, all)?;
    let mut window = [0f32; 1024];
    for first in [0, LEN / 2, LEN - window.len()] {
        kernels.read(&buffer, 4 * first, bytemuck::cast_slice_mut(&mut window))?;
        if let Some((at, found)) = (first..).zip(window).find(|&(_, found)| found != 10.0) {
            return Err(format!("element {at} of {LEN} is {found}, not 3² + 1").into());
        }
    }
    Ok(())
}
