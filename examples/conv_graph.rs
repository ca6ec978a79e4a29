//! Captures a CNN's forward pass on a mesh as one graph, shows it, and runs it on new inputs.
//!
//! ```sh
//! cargo run --release --example conv_graph -- --mode fully-shard --bf16
//! ```

#[path = "common/checks.rs"]
#[allow(dead_code, reason = "the examples share it")]
mod checks;
mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use checks::{passed, require};
use clap::{Parser, ValueEnum};
use gradmesh::accel::Accelerator;
use gradmesh::comms::Collective;
use gradmesh::graph::Graph;
use gradmesh::launch::RankProgram;
use gradmesh::nn::{Conv2d, Convolution, Layer, Linear, Module};
use gradmesh::parallel::{DTensor, Ddp, DeviceMesh, Fsdp, MixedPrecision, Placement};
use gradmesh::{DType, Device, Error, Result, Tensor, no_grad};

struct Cnn {
    conv1: Layer<Conv2d>,
    conv2: Layer<Conv2d>,
    fc: Layer<Linear>,
}

impl Cnn {
    fn new(device: &Device) -> Result<Layer<Self>> {
        let conv =
            |inputs, outputs| Conv2d::new(device, inputs, outputs, 2, Convolution::new().stride(2));
        Ok(Layer::new(Self {
            conv1: conv(1, 16)?,
            conv2: conv(16, 32)?,
            fc: Linear::new(device, 1568, 10),
        }))
    }
}

impl Module for Cnn {
    gradmesh::parts!(conv1, conv2, fc);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.conv2.forward(&self.conv1.forward(x)?.relu()?)?.relu()?;
        self.fc.forward(&x.flatten(1)?)?.log_softmax(-1)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Replicate,
    FullyShard,
}

/// Captures, prints, draws and replays a CNN's forward pass.
#[derive(Parser)]
struct ConvGraph {
    #[command(flatten)]
    hardware: common::Hardware,
    /// Wrap the model as data parallel [default: plain parameters, which count as replicated]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// Gather and compute in bf16
    #[arg(long)]
    bf16: bool,
    /// Under fully-shard, keep the gathered parameters after forward
    #[arg(long)]
    no_reshard_after_forward: bool,
    /// Where the picture goes
    #[arg(long, default_value = "model_graph.svg")]
    svg: PathBuf,
}

impl RankProgram for ConvGraph {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let ranks = world.size();
        let mesh = DeviceMesh::new(accelerator, world, [("dp", ranks)])?;
        let (device, axis, model) = (mesh.device(), mesh.axis("dp")?, self.model(&mesh)?);
        let image =
            |seed: u64| Tensor::randn(device, 10 * seed + mesh.rank() as u64, &[1, 1, 28, 28]);
        // Every rank ends up with rank 0's image.
        let forward = |inputs: &[Tensor]| {
            let input = DTensor::distribute(&inputs[0], &[(&axis, Placement::Replicate)])?;
            Ok(input.map_local(|x| model.forward(x))?.to_local())
        };

        let graph = Graph::of_forward(&model, &[&image(0)?], forward)?;
        if mesh.rank() == 0 {
            self.show(&graph)?;
        }
        for seed in 1..4 {
            let eager = no_grad(|| forward(&[image(seed)?]))?.to_vec()?;
            require(graph.run(&[&image(seed)?])?.to_vec()? == eager, "the graph's result")?;
            let all = axis.exchange(bytemuck::cast_slice(&eager))?;
            require(all.iter().all(|result| *result == all[0]), "the ranks' results")?;
        }
        passed(&mesh, "on new inputs, the graph gives the eager result")?;

        let peeking = |inputs: &[Tensor]| {
            let output = forward(inputs)?;
            output.scale(output.sum()?.item()?.recip())
        };
        let broken = Graph::of_forward(&model, &[&image(0)?], peeking)?;
        require(broken.breaks().len() == 1 && broken.run(&[&image(1)?]).is_err(), "the break")?;
        passed(&mesh, &broken.breaks()[0].to_string())
    }
}

impl ConvGraph {
    fn model(&self, mesh: &DeviceMesh) -> Result<Layer<Cnn>> {
        let (model, axis) = (Cnn::new(mesh.device())?, mesh.axis("dp")?);
        model.eval();
        if self.bf16 {
            MixedPrecision::new(DType::BF16).output(DType::F32).apply(&model)?;
        }
        let fsdp =
            Fsdp::new(axis.clone()).unit("*").reshard_after_forward(!self.no_reshard_after_forward);
        match self.mode {
            Some(Mode::Replicate) => drop(Ddp::new(axis).apply(&model)?),
            Some(Mode::FullyShard) => drop(fsdp.apply(&model)?),
            None => {}
        }
        Ok(model)
    }

    fn show(&self, graph: &Graph) -> Result<()> {
        println!("{}\n{}", graph.to_code(), graph.to_table());
        let written = std::fs::write(&self.svg, graph.to_svg());
        written.map_err(|cause| Error::Io(format!("cannot write {}: {cause}", self.svg.display())))
    }
}

fn main() -> ExitCode {
    let program = ConvGraph::parse();
    program.hardware.launch(2).run(program)
}
