//! DDP against FSDP: the memory and the time of a stack of large linear layers.
//!
//! ```sh
//! cargo run --release --example linear_memory -- --nproc 2 -n 16 -d 2048 -m 5 -p ddp
//! cargo run --release --example linear_memory -- --nproc 2 -n 16 -d 2048 -m 5 -p fsdp
//! ```

mod common;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use gradmesh::accel::{Accelerator, MemoryStats};
use gradmesh::comms::Collective;
use gradmesh::launch::RankProgram;
use gradmesh::nn::{Linear, Sequential};
use gradmesh::parallel::{Ddp, DeviceMesh, Fsdp};
use gradmesh::{Error, Result, Tensor};

const GIB: f64 = (1u64 << 30) as f64;

#[derive(Clone, Copy, ValueEnum)]
enum Parallelization {
    Fsdp,
    Ddp,
}

/// Runs forward and backward with no optimizer, so gradients accumulate, and prints the memory.
#[derive(Parser)]
struct LinearMemory {
    /// Layers
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    n_layers: u16,
    /// The width of each layer
    #[arg(short, long, default_value_t = 16384)]
    d_model: u32,
    /// Rows in each rank's input
    #[arg(short, long, default_value_t = 1)]
    batch_size: usize,
    /// Steps
    #[arg(short, long, default_value_t = 500)]
    max_steps: usize,
    /// The layout
    #[arg(short, long, value_enum, default_value_t = Parallelization::Fsdp)]
    parallelization: Parallelization,
    /// Print each step as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: common::Hardware,
}

impl RankProgram for LinearMemory {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let ranks = world.size();
        let mesh = DeviceMesh::new(accelerator, world, [("dp", ranks)])?;
        let (device, width) = (mesh.device(), self.d_model as usize);
        let model = Sequential::new((0..self.n_layers).map(|_| Linear::new(device, width, width)));
        match self.parallelization {
            Parallelization::Fsdp => Fsdp::new(mesh.axis("dp")?).unit("*").apply(&model)?,
            Parallelization::Ddp => Ddp::new(mesh.axis("dp")?).apply(&model)?,
        };
        if mesh.rank() == 0 {
            let count = model.parameter_count();
            print(format!("{model}\n{count} parameters, {:.2} GiB", count as f64 * 4.0 / GIB))?;
        }

        let input = Tensor::randn(device, mesh.rank() as u64, &[self.batch_size, width])?;
        mesh.world().barrier()?;
        for step in 1..=self.max_steps {
            let started = Instant::now();
            model.forward(&input)?.square()?.mean()?.backward()?;
            device.synchronize()?;
            let seconds = started.elapsed().as_secs_f64();
            print(self.line(mesh.rank(), step, seconds, device.memory()))?;
        }
        Ok(())
    }
}

impl LinearMemory {
    fn line(&self, rank: usize, step: usize, seconds: f64, memory: MemoryStats) -> String {
        let (current, peak) = (memory.current_bytes, memory.peak_bytes);
        if self.json {
            return format!(
                r#"{{"rank":{rank},"step":{step},"step_seconds":{seconds},"current_bytes":{current},"peak_bytes":{peak}}}"#
            );
        }
        let [current, peak] = [current, peak].map(|bytes| bytes as f64 / GIB);
        format!(
            "rank {rank}, step {step}: {seconds:.3} s, {current:.3} GiB now, {peak:.3} GiB at most"
        )
    }
}

/// One write for each line, so that the ranks' lines stay whole.
fn print(line: String) -> Result<()> {
    let written = std::io::stdout().write_all((line + "\n").as_bytes());
    written.map_err(|cause| Error::Io(format!("cannot print: {cause}")))
}

fn main() -> ExitCode {
    let program = LinearMemory::parse();
    program.hardware.launch(1).run(program)
}
