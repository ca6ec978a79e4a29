//! Four tensor-parallel plans for one small MLP, each checked against the plain model.
//!
//! ```sh
//! cargo run --release --example tp_mlp -- --nproc 3
//! ```

#[path = "common/checks.rs"]
mod checks;
mod common;

use std::process::ExitCode;

use checks::{passed, require_close, require_same_parameters};
use clap::Parser;
use gradmesh::accel::Accelerator;
use gradmesh::checkpoint::{load_model_state, model_state};
use gradmesh::comms::Collective;
use gradmesh::launch::RankProgram;
use gradmesh::nn::{Layer, Linear, Module, Param};
use gradmesh::parallel::{DTensor, DeviceMesh, Layout, Placement, Style, parallelize};
use gradmesh::{Device, Result, Tensor};

struct Mlp {
    net1: Layer<Linear>,
    net2: Layer<Linear>,
}

impl Mlp {
    fn new(device: &Device, bias: bool) -> Layer<Self> {
        let linear = if bias { Linear::new } else { Linear::without_bias };
        Layer::new(Self { net1: linear(device, 10, 32), net2: linear(device, 32, 10) })
    }
}

impl Module for Mlp {
    gradmesh::parts!(net1, net2);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.net2.forward(&self.net1.forward(x)?.relu()?)
    }
}

/// Compares each plan's parameters, output and gradients with the plain model's.
#[derive(Parser)]
struct TpMlp {
    #[command(flatten)]
    hardware: common::Hardware,
}

impl RankProgram for TpMlp {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let ranks = world.size();
        let mesh = DeviceMesh::new(accelerator, world, [("tp", ranks)])?;
        let (columns, rows) = (Style::column_wise(), Style::row_wise());
        let gathered = columns.output(Layout::Replicate);
        let plans = [
            [gathered, gathered],
            [columns, rows],
            [rows, gathered],
            [rows, rows.input(Layout::Replicate)],
        ];
        for (number, styles) in (1..).zip(plans) {
            let takes_a_chunk = styles[0] == rows;
            [true, false]
                .into_iter()
                .try_for_each(|bias| compare(&mesh, styles, takes_a_chunk, bias))?;
            passed(&mesh, &format!("plan {number}, with and without biases"))?;
        }
        Ok(())
    }
}

fn compare(
    mesh: &DeviceMesh,
    [first, second]: [Style; 2],
    takes_a_chunk: bool,
    bias: bool,
) -> Result<()> {
    let (device, axis) = (mesh.device(), mesh.axis("tp")?);
    let (plain, model) = (Mlp::new(device, bias), Mlp::new(device, bias));
    load_model_state(&model, &model_state(&plain)?)?;
    parallelize(&model, axis.clone(), [("net1", first), ("net2", second)])?;

    // Parameters, so that the inputs' gradients can be compared too.
    let values = Tensor::randn(device, 0, &[16, 10])?;
    let (whole, copy) = (Param::from_tensor(&values)?, Param::from_tensor(&values)?);
    let placement = if takes_a_chunk { Placement::Shard(1) } else { Placement::Replicate };
    let input = DTensor::distribute(&copy.value()?, &[(&axis, placement)])?.to_local();
    let (found, expected) = (model.forward(&input)?, plain.forward(&whole.value()?)?);
    require_close("the output", &found, &expected)?;

    [found, expected].iter().try_for_each(|output| output.square()?.sum()?.backward())?;
    let [found, expected] = [copy, whole].map(|input| input.full_grad().map(Option::unwrap));
    require_close("the input's gradient", &found?, &expected?)?;
    require_same_parameters(&model, &plain)
}

fn main() -> ExitCode {
    let program = TpMlp::parse();
    program.hardware.launch(2).run(program)
}
