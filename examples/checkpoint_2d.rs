//! Saves a model that is sharded in two dimensions, with its optimizer, and loads them again: on
//! the mesh, and in one process that knows nothing of the model.
//!
//! ```sh
//! cargo run --release --example checkpoint_2d
//! ```

#[path = "common/checks.rs"]
mod checks;
mod common;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use checks::{passed, require, require_close, require_same_parameters};
use clap::Parser;
use gradmesh::accel::Accelerator;
use gradmesh::checkpoint::{
    self, State, load_model_state, load_optimizer_state, model_state, optimizer_state,
};
use gradmesh::comms::Collective;
use gradmesh::launch::RankProgram;
use gradmesh::nn::{Layer, Linear, Module};
use gradmesh::optim::Adam;
use gradmesh::parallel::{DeviceMesh, Fsdp, Style, parallelize};
use gradmesh::{Device, Result, Tensor};

struct Net {
    net1: Layer<Linear>,
}

impl Net {
    fn sharded(mesh: &DeviceMesh, seed: u64) -> Result<Layer<Self>> {
        mesh.device().set_seed(seed);
        let model = Layer::new(Self { net1: Linear::new(mesh.device(), 4, 4) });
        parallelize(&model, mesh.axis("tp")?, [("net1.weight", Style::shard(0))])?;
        Fsdp::new(mesh.axis("dp")?).apply(&model)?;
        Ok(model)
    }
}

impl Module for Net {
    gradmesh::parts!(net1);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.net1.forward(x)?.sigmoid()
    }
}

/// Saves and loads a model and its optimizer on a mesh of `[dp, tp]`.
#[derive(Parser)]
struct Checkpoint2d {
    #[command(flatten)]
    hardware: common::Hardware,
    /// Keep the checkpoints `model` and `optimizer` in this folder
    #[arg(long)]
    out: Option<PathBuf>,
    /// Start from the `model` of this checkpoint, which PyTorch may have written
    #[arg(long)]
    start: Option<PathBuf>,
}

impl RankProgram for Checkpoint2d {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        // On 4 ranks, the `tp` groups are {0, 1} and {2, 3}.
        let (shape, ranks) = ([("dp", world.size().div_ceil(2)), ("tp", 2)], 0..world.size());
        let mesh = DeviceMesh::from_ranks(accelerator, world, shape, &Vec::from_iter(ranks))?;
        let job = mesh.world().exchange(std::process::id().to_string().as_bytes())?;
        let scratch = std::env::temp_dir().join(format!("checkpoint_2d-{}", job[0].escape_ascii()));
        let outcome = self.save_and_load(&mesh, self.out.as_ref().unwrap_or(&scratch));
        std::fs::remove_dir_all(scratch).ok();
        outcome
    }
}

impl Checkpoint2d {
    fn save_and_load(&self, mesh: &DeviceMesh, folder: &Path) -> Result<()> {
        let (model, other) = (Net::sharded(mesh, 0)?, Net::sharded(mesh, 1)?);
        if let Some(start) = &self.start {
            load_model_state(&model, checkpoint::open(start, mesh)?.get("model")?)?;
        }
        checkpoint::save(
            folder.join("model"),
            &State::map([("model", model_state(&model)?)]),
            mesh,
        )?;
        let mut state = State::map([("model", model_state(&other)?)]);
        checkpoint::load(folder.join("model"), &mut state, mesh)?;
        load_model_state(&other, state.get("model")?)?;
        require_same_parameters(&other, &model)?;
        passed(mesh, "a model built from another seed has the saved parameters")?;

        let mut optimizer = Adam::new(model.parameters(), 1e-4);
        let input = Tensor::randn(mesh.device(), mesh.axis("dp")?.rank() as u64, &[4])?;
        let output = model.forward(&input)?;
        require(output.shape() == [2], "this rank's share of the features")?;
        output.sum()?.backward()?;
        optimizer.step()?;
        let (folder, state) = (folder.join("optimizer"), optimizer_state(&model, &optimizer)?);
        checkpoint::save(&folder, &state, mesh)?;
        let mut fresh = Adam::new(other.parameters(), 1.0);
        load_optimizer_state(&other, &mut fresh, &checkpoint::open(&folder, mesh)?)?;
        let expected = state.full()?;
        require_same_averages(&optimizer_state(&other, &fresh)?.full()?, &expected)?;
        passed(mesh, "an optimizer that never stepped has the saved averages")?;

        if mesh.rank() == 0 {
            require_same_averages(&read_alone(&folder, mesh.device())?, &expected)?;
        }
        passed(mesh, "one process reads the whole tree")
    }
}

/// It uses no group and no model. The ranks must have shared a disk.
fn read_alone(folder: &Path, device: &Device) -> Result<State> {
    let stored = checkpoint::open(folder, device)?;
    println!("The metadata:\n{stored}\n");
    let whole = stored.full()?;
    print_leaves("The values", &whole).map(|()| whole)
}

fn print_leaves(path: &str, state: &State) -> Result<()> {
    match state {
        State::Map(entries) => {
            entries
                .iter()
                .try_for_each(|(key, entry)| print_leaves(&format!("{path} > {key}"), entry))?;
        }
        State::List(items) => {
            (0..)
                .zip(items)
                .try_for_each(|(at, item)| print_leaves(&format!("{path} > {at}"), item))?;
        }
        State::Tensor(tensor) => println!("{path}: {:?}", tensor.to_local().to_vec()?),
        plain => println!("{path}: {plain}"),
    }
    Ok(())
}

fn require_same_averages(found: &State, expected: &State) -> Result<()> {
    require(found.to_string() == expected.to_string(), "the tree and its plain values")?;
    ["net1.weight", "net1.bias"].into_iter().try_for_each(|name| {
        let average =
            |state: &State| state.get("state")?.get(name)?.get("exp_avg")?.as_tensor()?.full();
        require_close(name, &average(found)?, &average(expected)?)
    })
}

fn main() -> ExitCode {
    let program = Checkpoint2d::parse();
    program.hardware.launch(4).run(program)
}
