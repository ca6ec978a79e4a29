//! `gradmesh run`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use clap::Args;

use crate::Result;
use crate::cli::cluster_options::ClusterOptions;
use crate::launch::checked_local_ranks;

#[derive(Args)]
pub(super) struct Options {
    /// The count of ranks on this machine
    #[arg(long, value_name = "N")]
    nproc: usize,
    /// The program and its arguments, after `--`
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    cluster: ClusterOptions,
}

pub(super) fn run(Options { nproc, program, cluster }: &Options) -> Result<ExitCode> {
    let status = cluster.to_cluster().launch(checked_local_ranks(*nproc)?, || {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]);
        command
    });
    Ok(status?.into())
}
