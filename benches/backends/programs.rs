//! Running the `gradmesh` binary, and PyTorch.

use std::env::consts::EXE_SUFFIX;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// It is looked for beside this program, as a bundle has it, and one folder up, as cargo has it.
pub fn gradmesh(words: &str) -> Result<Command> {
    let this_program = std::env::current_exe()?;
    let mut places = this_program
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(format!("gradmesh{EXE_SUFFIX}")));
    let found = places.find(|place| place.is_file());
    let missing =
        || format!("there is no gradmesh beside {}, or one folder up", this_program.display());
    let mut command = Command::new(found.ok_or_else(missing)?);
    command.args(words.split_whitespace());
    Ok(command)
}

/// Its standard output. Its warnings and errors go to this program's standard error.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    let started = command.stderr(Stdio::inherit()).output();
    let output = started.map_err(|cause| format!("cannot start {program}: {cause}"))?;
    if !output.status.success() {
        return Err(format!("{program} failed ({})", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Its lines that are JSON objects.
pub fn json_lines<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let objects = text.lines().filter(|line| line.starts_with('{'));
    Ok(objects.map(serde_json::from_str).collect::<serde_json::Result<_>>()?)
}

/// A line of `metrics.jsonl`, which the PyTorch script imitates.
#[derive(Deserialize)]
pub struct StepMetrics {
    /// `None` if it is not finite.
    pub loss: Option<f64>,
    /// Likewise, and PyTorch does not give it.
    pub grad_norm: Option<f64>,
    pub tokens: usize,
    pub step_seconds: f64,
    /// PyTorch does not count it on the CPU.
    pub peak_bytes: Option<u64>,
}

/// Runs a command of `gradmesh train` in the folder `out`.
pub fn train(mut command: Command, out: &Path) -> Result<Vec<StepMetrics>> {
    output_of(command.arg("--out").arg(out))?;
    json_lines(&std::fs::read_to_string(out.join("metrics.jsonl"))?)
}

/// How to start `benches/pytorch/gpu_peer.py`.
#[derive(clap::Args)]
pub struct Peer {
    /// The command that runs PyTorch's side, after `--`
    #[arg(last = true)]
    peer: Vec<String>,
}

impl Peer {
    /// The lines that it prints for `request`.
    pub fn ask(&self, task: &str, request: &serde_json::Value) -> Result<String> {
        let (program, arguments) = self.peer.split_first().ok_or("give PyTorch's command")?;
        output_of(Command::new(program).args(arguments).arg(task).arg(request.to_string()))
    }
}
