//! FSDP over tensor parallelism on a 2-D mesh, checked against FSDP over all ranks.
//!
//! ```sh
//! cargo run --release --example fsdp_tp_2d
//! ```

#[path = "common/checks.rs"]
mod checks;
mod common;

use std::process::ExitCode;

use checks::{passed, require, require_close, require_same_parameters};
use clap::Parser;
use gradmesh::accel::Accelerator;
use gradmesh::checkpoint::{model_state, optimizer_state};
use gradmesh::comms::Collective;
use gradmesh::launch::RankProgram;
use gradmesh::nn::{Layer, Linear, Module};
use gradmesh::optim::{Adam, ParamGroup};
use gradmesh::parallel::{
    Axis, DeviceMesh, Fsdp, Placement, Recompute, Style, parallelize, with_full_parameters,
};
use gradmesh::{Device, Result, Tensor, no_grad};

struct Net {
    net1: Layer<Linear>,
    net2: Layer<Linear>,
    net3: Layer<Linear>,
}

impl Net {
    fn new(device: &Device) -> Layer<Self> {
        device.set_seed(0);
        let [net1, net2, net3] = [(5, 8), (8, 4), (4, 12)].map(|(i, o)| Linear::new(device, i, o));
        Layer::new(Self { net1, net2, net3 })
    }
}

impl Module for Net {
    gradmesh::parts!(net1, net2, net3);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        [&self.net1, &self.net2, &self.net3]
            .iter()
            .try_fold(x.clone(), |x, net| net.forward(&x)?.relu())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    OneUnit,
    Recomputed,
    /// The optimizer gets its parameters by their original names.
    ByName,
    NestedUnits,
    ParameterGroups,
}

impl Variant {
    fn shard(self, model: &Layer<Net>, axis: Axis) -> Result<Adam> {
        let nested = matches!(self, Self::NestedUnits | Self::ParameterGroups);
        let fsdp = Fsdp::new(axis);
        if nested { fsdp.unit("net1").unit("net2") } else { fsdp }.apply(model)?;
        Ok(match self {
            Self::ParameterGroups => Adam::new(model.net1.parameters(), 0.02)
                .group(ParamGroup::new(model.net2.parameters()).learning_rate(0.15)),
            Self::ByName => {
                let named = model.named_parameters();
                let original =
                    (named[0].0.as_str(), named[0].1.shape()) == ("net1.weight", &[8, 5]);
                require(original, "the original name and shape")?;
                Adam::new(named.into_iter().map(|(_, param)| param), 0.01)
            }
            _ => Adam::new(model.parameters(), 0.01),
        })
    }
}

/// Trains both models for 5 steps in five variants, and compares them throughout.
#[derive(Parser)]
struct FsdpTp {
    #[command(flatten)]
    hardware: common::Hardware,
}

impl RankProgram for FsdpTp {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        use Variant::*;
        let shape = [("dp", world.size().div_ceil(2)), ("tp", 2)];
        let mesh = DeviceMesh::new(accelerator, world, shape)?;
        for variant in [OneUnit, Recomputed, ByName, NestedUnits, ParameterGroups] {
            compare(&mesh, variant)?;
            passed(&mesh, &format!("{variant:?}"))?;
        }
        Ok(())
    }
}

fn compare(mesh: &DeviceMesh, variant: Variant) -> Result<()> {
    let (device, dp, tp) = (mesh.device(), mesh.axis("dp")?, mesh.axis("tp")?);
    let (baseline, model) = (Net::new(device), Net::new(device));
    parallelize(&model, tp.clone(), [("", Style::pairwise())])?;
    if variant == Variant::Recomputed {
        Recompute::new().reshard_inputs(tp).apply(&model)?;
    }
    let mut optimizers =
        [variant.shard(&baseline, mesh.world().clone())?, variant.shard(&model, dp.clone())?];

    let first_net3 = model.net3.weight.full_value()?;
    compare_gathered(&model, &baseline)?;
    for step in 0..5 {
        let input = Tensor::randn(device, (step * dp.size() + dp.rank()) as u64, &[4, 5])?;
        let outputs = [model.forward(&input)?, baseline.forward(&input)?];
        require_close("the outputs before a step", &outputs[0], &outputs[1])?;
        outputs.iter().try_for_each(|output| output.sum()?.backward())?;
        optimizers.iter_mut().try_for_each(Adam::step)?;
        require_same_parameters(&model, &baseline)?;
        no_grad(|| {
            require_close(
                "the outputs after it",
                &model.forward(&input)?,
                &baseline.forward(&input)?,
            )
        })?;
    }
    compare_gathered(&model, &baseline)?;
    let unchanged = model.net3.weight.full_value()?.to_vec()? == first_net3.to_vec()?;
    require(unchanged == (variant == Variant::ParameterGroups), "what is in no group")?;
    check_placements(mesh, &model, &optimizers[1])
}

fn compare_gathered(model: &Layer<Net>, baseline: &Layer<Net>) -> Result<()> {
    with_full_parameters(model, |found| {
        with_full_parameters(baseline, |expected| {
            expected
                .iter()
                .try_for_each(|(name, expected)| require_close(name, &found[name], expected))
        })
    })
}

fn check_placements(mesh: &DeviceMesh, model: &Layer<Net>, optimizer: &Adam) -> Result<()> {
    let axes = [mesh.axis("dp")?, mesh.axis("tp")?];
    let (weights, histories) = (model_state(model)?, optimizer_state(model, optimizer)?);
    let on_dp = if axes[0].size() > 1 { Placement::Shard(0) } else { Placement::Replicate };
    for (name, on_tp) in [("net1.weight", Placement::Shard(0)), ("net3.bias", Placement::Replicate)]
    {
        // A parameter that is in no group has no history.
        let mean =
            histories.get("state")?.as_map()?.get(name).map(|history| history.get("exp_avg"));
        for state in [weights.get(name)?].into_iter().chain(mean.transpose()?) {
            let tensor = state.as_tensor()?;
            require(axes.each_ref().map(|axis| tensor.placement(axis)) == [on_dp, on_tp], name)?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let program = FsdpTp::parse();
    program.hardware.launch(4).run(program)
}
