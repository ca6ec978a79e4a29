//! One start of a job's ranks, from their variables to the outcome on all machines.

use std::process::Command;
use std::time::{Duration, Instant};

use super::council::Council;
use super::inbox::Inbox;
use super::os::{self, Interrupts, Process};
use super::ranks::Ranks;
use super::sequel::{Ending, Outcome, Restarts};
use crate::job::{AGENT_STORE_VARIABLE, LAUNCH_ID_VARIABLE, LAUNCHER_VARIABLE, RESTART_VARIABLE};
use crate::token::{TOKEN_VARIABLE, Token};
use crate::{Cluster, Error, Result, notice};

/// How long a machine whose ranks have succeeded waits for the others to end.
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(300);

/// What one start of the ranks needs.
pub(super) struct Start {
    /// The number of this machine's first rank, and the count of all.
    pub first_rank: usize,
    pub size: usize,
    pub master: (String, u16),
    pub token: Token,
    pub launch_id: String,
    /// Whether ranks have been started in this launch before, here or on another machine.
    pub is_restart: bool,
    pub restarts: Restarts,
}

impl Cluster {
    /// Runs the ranks here, and waits for the other machines to end theirs.
    pub(super) fn run_generation(
        &self,
        start: &Start,
        ranks: usize,
        command: impl Fn() -> Command,
        interrupts: &mut Interrupts,
        mut council: Option<&mut Council>,
    ) -> Result<Outcome> {
        let started = Instant::now();
        let ran = run_ranks(start, ranks, command, interrupts, council.as_deref_mut());
        let is_leaving = self.is_elastic();
        let hopeless =
            Ending { status: 1, stops_job: !is_leaving, is_leaving, ..Ending::default() };
        let (mut local, is_left_out) = *ran.as_ref().unwrap_or(&(hopeless, false));
        let may_restart = self.is_elastic() || start.restarts.after_failures < self.max_restarts;
        let patience = if is_left_out && may_restart {
            notice::note("waiting for the job to end, since a restart may need this machine");
            Duration::MAX
        } else if is_left_out || ran.is_err() {
            local.is_leaving |= is_left_out;
            Duration::ZERO
        } else {
            LONGEST_WAIT_FOR_OTHERS
        };
        let mut is_interrupted = false;
        let mut heed_signals = || {
            if interrupts.take_suspension() {
                os::suspend();
            }
            is_interrupted |= interrupts.take().is_some();
            is_interrupted
        };
        let outcome = match council {
            Some(council) => council.conclude(local, patience, &mut heed_signals),
            None => Outcome { local, ..Outcome::default() },
        };
        let is_interrupted = heed_signals();
        ran.map(|_| Outcome { is_interrupted, lasted: started.elapsed(), ..outcome })
    }
}

/// Also gives whether the job goes on without these ranks.
fn run_ranks(
    start: &Start,
    ranks: usize,
    command: impl Fn() -> Command,
    interrupts: &mut Interrupts,
    council: Option<&mut Council>,
) -> Result<(Ending, bool)> {
    let Start { first_rank, size, master: (host, port), token, launch_id, .. } = start;
    let inbox = Inbox::open().map_err(|cause| Error::system("open a loopback socket", cause))?;
    let spawn = |place: usize| {
        let (mut command, rank) = (command(), first_rank + place);
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", *size),
            ("LOCAL_RANK", place),
            ("LOCAL_WORLD_SIZE", ranks),
        ];
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .envs([("MASTER_ADDR", host), ("MASTER_PORT", &port.to_string())])
            .envs([(TOKEN_VARIABLE, token.reveal()), (LAUNCH_ID_VARIABLE, launch_id)])
            .env(RESTART_VARIABLE, if start.is_restart { "1" } else { "" })
            .env(LAUNCHER_VARIABLE, inbox.address.to_string())
            .env_remove(AGENT_STORE_VARIABLE);
        Process::spawn(&mut command).map(|process| (rank, process)).map_err(|cause| {
            Error::Config(format!("cannot start `{}`: {cause}", command.get_program().display()))
        })
    };
    tracing::info!(ranks, first_rank, world_size = size, "starting this machine's ranks");
    let running = (0..ranks).map(spawn).collect::<Result<_>>()?;
    let mut ranks = Ranks::new(running, interrupts, inbox, council);
    let ending = ranks.supervise().map_err(|cause| Error::system("wait for a rank", cause))?;
    Ok((ending, ending.status == 0 && ranks.inbox.is_left_out))
}
