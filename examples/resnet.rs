//! Trains a small ResNet of its own with `Trainer`, with evaluation, a stop and a resume.
//!
//! ```sh
//! cargo run --release --example resnet -- --layout ddp --stop-after 20
//! cargo run --release --example resnet -- --layout fsdp --nproc 3 --resume
//! ```

mod common;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use gradmesh::data::{Batch, BatchInfo, Dataset, Subset};
use gradmesh::nn::{Activation, BatchNorm, Conv2d, Convolution, Layer, Linear, Module, Sequential};
use gradmesh::train::{MetricsFile, TrainConfig, Trainer};
use gradmesh::{Device, Result, Tensor, accel::Accelerator, comms::Collective};
use gradmesh::{launch::RankProgram, optim::Sgd, parallel::DeviceMesh};

const SIDE: usize = 12;
const CLASSES: usize = 4;

/// Noisy stripes, whose direction is the class.
struct Stripes;

impl Dataset for Stripes {
    type Sample = (Vec<f32>, u32);

    fn len(&self) -> usize {
        600
    }

    fn sample(&self, index: usize) -> Result<Self::Sample> {
        let class = index / 3 % CLASSES;
        let pixel = |at: usize| {
            let (x, y) = (at % SIDE, at / SIDE);
            let is_lit = ([x, y, x + y, x + SIDE - y][class] + index) % 4 < 2;
            let noise = (index * SIDE * SIDE + at).pow(2) % 1009;
            f32::from(is_lit) + noise as f32 / 1024.0
        };
        Ok(((0..SIDE * SIDE).map(pixel).collect(), class as u32))
    }

    fn collate(&self, device: &Device, samples: Vec<Self::Sample>, _: &BatchInfo) -> Result<Batch> {
        let (pixels, labels): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
        let images = Tensor::from_slice(device, &pixels.concat(), &[labels.len(), 1, SIDE, SIDE])?;
        Ok(Batch::new(images, Tensor::from_ids(device, &labels, &[labels.len()])?))
    }
}

fn conv_norm(device: &Device, inputs: usize, outputs: usize, stride: usize) -> Result<Layer> {
    let options = Convolution::new().stride(stride).padding(1);
    let conv = Conv2d::without_bias(device, inputs, outputs, 3, options)?;
    Ok(Sequential::new([conv.erased(), BatchNorm::new(device, outputs)?.erased()]).erased())
}

struct ResidualBlock {
    first: Layer,
    second: Layer,
    /// Present if the block changes the shape.
    shortcut: Option<Layer>,
}

impl Module for ResidualBlock {
    gradmesh::parts!(first, second, shortcut);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let residual = self.second.forward(&self.first.forward(x)?.relu()?)?;
        let shortcut = self.shortcut.as_ref().map_or(Ok(x.clone()), |layer| layer.forward(x))?;
        residual.add(&shortcut)?.relu()
    }
}

fn resnet(device: &Device) -> Result<Layer<Sequential>> {
    let relu = Activation::new("relu", Tensor::relu);
    let mut layers = vec![conv_norm(device, 1, 8, 1)?, relu.erased()];
    for (inputs, outputs, stride) in [(8, 8, 1), (8, 16, 2), (16, 16, 1)] {
        let first = conv_norm(device, inputs, outputs, stride)?;
        let second = conv_norm(device, outputs, outputs, 1)?;
        let shortcut = (stride > 1).then(|| conv_norm(device, inputs, outputs, stride));
        let shortcut = shortcut.transpose()?;
        layers.push(Layer::new(ResidualBlock { first, second, shortcut }).erased());
    }
    let pool = Activation::new("pool", |x| x.adaptive_avg_pool2d(1)?.flatten(1));
    layers.extend([pool.erased(), Linear::new(device, 16, CLASSES).erased()]);
    Ok(Sequential::new(layers))
}

/// Trains a ResNet to tell stripes apart. Every layout gives the same numbers.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "fsdp", value_parser = ["ddp", "fsdp"])]
    layout: String,
    /// The folder for metrics.jsonl and the checkpoints
    #[arg(long, default_value = "runs/resnet")]
    out: PathBuf,
    /// Save a checkpoint after this step, and exit
    #[arg(long)]
    stop_after: Option<u64>,
    /// Continue from the newest checkpoint, on any layout
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    hardware: common::Hardware,
}

impl RankProgram for &Options {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let axis = (if self.layout == "ddp" { "dp" } else { "fsdp" }, world.size());
        let mesh = DeviceMesh::new(accelerator, world, [axis])?;
        let data = Subset::hold_out(Stripes, 100)?;

        let mut config = TrainConfig::default();
        config.steps = 40;
        config.batch_size = 20;
        config.shuffle = false;
        config.eval_every = Some(10);
        config.output_dir = Some(self.out.clone());
        config.stop_after = self.stop_after;
        config.resume = self.resume;
        let mut trainer = Trainer::new(config, &mesh, resnet(mesh.device())?)
            .blocks("*")
            .optimizer(|params| Sgd::new(params, 0.05).momentum(0.9))
            .validation(&data.held_out)
            .callback(MetricsFile::new(self.out.join("metrics.jsonl")));
        let outcome = trainer.fit(&data.training)?;

        let accuracy = 100.0 * trainer.evaluate(&data.held_out)?.metrics["accuracy"];
        if mesh.rank() == 0 {
            println!("{outcome:?} after step {}, accuracy {accuracy:.0}%", trainer.state().step);
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    options.hardware.launch(2).run(&options)
}
