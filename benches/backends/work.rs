//! Work that a device repeats while it is timed.

use std::time::{Duration, Instant};

use gradmesh::accel::{Accelerator, AnyBuffer, View};
use gradmesh::{Device, Result};

use crate::array::Array;

/// Long enough that the wait for the device at a sample's end does not count.
const SAMPLE_TIME: Duration = Duration::from_millis(40);
const MOST_RUNS: usize = 2000;

pub type Kernels = dyn Accelerator<Buffer = AnyBuffer>;

pub struct Work {
    /// Of matrix products, with a multiplication and an addition as two.
    pub flops: f64,
    /// The fewest that must be read from and written to the device's memory.
    pub bytes: usize,
    device: Device,
    run: Box<dyn FnMut() -> Result<()>>,
    /// Known after the first sample.
    runs_in_a_sample: Option<usize>,
}

impl Work {
    pub fn new(device: &Device, run: impl FnMut() -> Result<()> + 'static) -> Self {
        let (device, run) = (device.clone(), Box::new(run));
        Self { flops: 0.0, bytes: 0, device, run, runs_in_a_sample: None }
    }

    /// `call` reads or writes each of `arrays` once.
    pub fn on_arrays<const N: usize>(
        device: &Device,
        arrays: [Array; N],
        call: impl Fn(&Kernels, [View<AnyBuffer>; N]) -> Result<()> + 'static,
    ) -> Self {
        let (bytes, owner) = (arrays.iter().map(Array::bytes).sum(), device.clone());
        let run = move || call(owner.kernels(), arrays.each_ref().map(Array::view));
        Self::new(device, run).with_bytes(bytes)
    }

    pub fn with_flops(self, flops: f64) -> Self {
        Self { flops, ..self }
    }

    pub fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    /// For bytes that are both read and written.
    pub fn with_more_bytes(self, bytes: usize) -> Self {
        Self { bytes: self.bytes + bytes, ..self }
    }

    /// The seconds that one run takes.
    pub fn sample(&mut self) -> Result<f64> {
        let runs = match self.runs_in_a_sample {
            Some(runs) => runs,
            None => {
                // The first run compiles and tunes.
                self.time(1)?;
                let fitting = SAMPLE_TIME.as_secs_f64() / self.time(1)?;
                *self.runs_in_a_sample.insert((fitting as usize).clamp(1, MOST_RUNS))
            }
        };
        self.time(runs)
    }

    fn time(&mut self, runs: usize) -> Result<f64> {
        let started = Instant::now();
        (0..runs).try_for_each(|_| (self.run)())?;
        self.device.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / runs as f64)
    }
}
