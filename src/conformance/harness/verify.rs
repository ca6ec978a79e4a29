//! Runs one call on every device, and reports what went wrong.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Case, Kernels, Layout, Operand, Outcome, Skips};
use crate::Device;
use crate::accel::{AnyBuffer, View};
use crate::conformance::Failure;

type Call<'a> = &'a dyn Fn(Kernels, &[View<AnyBuffer>]) -> crate::Result<()>;

impl Case<'_> {
    /// Checks that `call`, given a view of each of `operands`, leaves them as they expect.
    ///
    /// `method` is its name, with the arguments that are not views.
    pub fn verify<const N: usize>(
        &self,
        method: impl Display,
        operands: [Operand; N],
        call: impl Fn(Kernels, [View<AnyBuffer>; N]) -> crate::Result<()>,
    ) -> Outcome {
        self.verify_list(&method, &operands, &|kernels, views| {
            call(kernels, std::array::from_fn(|index| views[index]))
        })
    }

    /// Like [`verify`](Self::verify), for any count of operands.
    pub fn verify_list(&self, method: &dyn Display, operands: &[Operand], call: Call) -> Outcome {
        let before: Vec<_> = operands.iter().map(Operand::bytes).collect();
        let skips = &self.suite.skips;
        let trial = Trial { operands, before, one_buffer: self.one_in(5), call, skips };
        self.suite.pairs.iter().try_for_each(|pair| {
            trial.judge(pair).map_err(|problem| {
                let mut report = format!("{method} on {}: {problem}", pair[0].name());
                for (index, operand) in operands.iter().enumerate() {
                    report += &format!("\n  {index}. {operand}");
                }
                if trial.one_buffer {
                    report += "\n  All share one buffer, and each offset counts from its own part.";
                }
                Failure(report)
            })
        })
    }
}

struct Trial<'a> {
    operands: &'a [Operand],
    before: Vec<Vec<u8>>,
    /// Whether the operands lie one after another in one buffer, as sharded parameters do.
    one_buffer: bool,
    call: Call<'a>,
    skips: &'a Skips,
}

impl Trial<'_> {
    fn judge(&self, [device, twin]: &[Device; 2]) -> Result<(), String> {
        let (Some(first), Some(second)) = (self.run(device)?, self.run(twin)?) else {
            return Ok(());
        };
        for (index, operand) in self.operands.iter().enumerate() {
            let repeats = || {
                operand.same(&first[index], &second[index]).map_err(|change| {
                    format!("a second run, on {}, gave other bits: {change}", twin.name())
                })
            };
            let verdict =
                operand.judge(&self.before[index], &first[index]).and_then(|()| repeats());
            verdict.map_err(|problem| format!("{problem} (operand {index})"))?;
        }
        Ok(())
    }

    /// Each operand's bytes after the call, or `None` if the check is skipped.
    fn run(&self, device: &Device) -> Result<Option<Vec<Vec<u8>>>, String> {
        match catch_unwind(AssertUnwindSafe(|| self.call_and_read(device.kernels()))) {
            Ok(Ok(bytes)) => Ok(Some(bytes)),
            Ok(Err(error)) if self.skips.excuses(device, &error) => Ok(None),
            Ok(Err(error)) => Err(format!("it failed: {error}")),
            Err(_) => Err("it panicked".into()),
        }
    }

    fn call_and_read(&self, kernels: Kernels) -> crate::Result<Vec<Vec<u8>>> {
        let homes = self.allocate(kernels)?;
        let mut views = Vec::new();
        for ((operand, bytes), (buffer, start)) in
            self.operands.iter().zip(&self.before).zip(&homes)
        {
            kernels.write(buffer, *start, bytes)?;
            let Layout { dtype, offset, ref shape, ref strides, .. } = operand.layout;
            views.push(View {
                buffer,
                dtype,
                offset: start / dtype.size() + offset,
                shape,
                strides,
            });
        }
        (self.call)(kernels, &views)?;
        let read = |(before, (buffer, start)): (&Vec<u8>, &(AnyBuffer, usize))| {
            let mut after = vec![0; before.len()];
            kernels.read(buffer, *start, &mut after).map(|()| after)
        };
        self.before.iter().zip(&homes).map(read).collect()
    }

    /// Each operand's buffer, and the byte at which its part starts.
    fn allocate(&self, kernels: Kernels) -> crate::Result<Vec<(AnyBuffer, usize)>> {
        let lens = self.before.iter().map(Vec::len);
        if !self.one_buffer {
            return lens.map(|len| Ok((kernels.allocate(len)?, 0))).collect();
        }
        let lens = lens.map(|len| len.next_multiple_of(size_of::<f32>()));
        let buffer = kernels.allocate(lens.clone().sum())?;
        let starts = lens.scan(0, |next, len| Some(std::mem::replace(next, *next + len)));
        Ok(starts.map(|start| (buffer.clone(), start)).collect())
    }
}
