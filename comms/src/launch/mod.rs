//! Starting a job's ranks as processes on each of its machines, and ending them together.

mod council;
mod inbox;
mod lifeline;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod ranks;
mod sequel;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use self::council::{Council, Met};
use self::inbox::Inbox;
pub(crate) use self::inbox::{blame, report_broken_link};
pub(crate) use self::lifeline::end_with_launcher;
use self::os::{Interrupts, Process};
use self::ranks::Ranks;
use self::sequel::{Ending, Outcome, Restarts, Sequel};
use crate::job::variables::Variables;
use crate::job::{
    AGENT_STORE_VARIABLE, COLLECTIVE_TIMEOUT_VARIABLE, ELASTIC_VARIABLE, LAUNCH_ID_VARIABLE,
    LAUNCHER_VARIABLE, LIVENESS_VARIABLE, PORT_VARIABLE,
};
use crate::rendezvous::fresh_id;
use crate::token::{TOKEN_VARIABLE, Token};
use crate::{Cluster, Error, Result, notice, open_files};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a machine whose ranks have succeeded waits for the others to end.
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(300);

/// How a rank ended.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Status(i32),
    Signal(i32),
}

/// What one start of the ranks needs.
struct Start {
    /// The number of this machine's first rank, and the count of all.
    first_rank: usize,
    size: usize,
    master: (String, u16),
    token: Token,
    launch_id: String,
    restarts: Restarts,
}

impl Cluster {
    /// Runs `command` as `ranks` processes here, with torchrun's variables and the job's token, and
    /// waits for them. With several machines each calls this, with a count of its own.
    ///
    /// Gives 0, or the exit status of the rank that failed first, or 1 if a signal killed that rank.
    /// The other ranks then get a moment to exit before they are terminated and at last killed. A
    /// status of 2 stands for bad input, after which there is no restart.
    ///
    /// On Unix, `SIGINT`, `SIGTERM`, `SIGHUP`, `SIGQUIT` and `SIGUSR1` are passed on to the ranks,
    /// which get as long as they need to save their work. If such a signal kills one, the result is
    /// 128 plus its number. A `SIGINT` after any of them kills the ranks. On Windows the same
    /// holds for Ctrl-C. Ctrl-Z suspends the ranks of all machines.
    ///
    /// With [`min_nodes`](Self::min_nodes), the ranks start again whenever a machine is lost or
    /// joins, and that is not counted as a restart. For one to join, they get a `SIGTERM`, and as
    /// long as they need. A `SIGTERM` or `SIGHUP` to a launcher then takes only its machine out.
    pub fn launch(&self, ranks: usize, command: impl Fn() -> Command) -> Result<u8> {
        self.check_counts(ranks)?;
        let (settings, first_port) =
            (self.settings_of_ranks()?, self.first_port(Variables::OF_PROCESS)?);
        if let Some(port) = first_port.filter(|&port| usize::from(u16::MAX - port) < ranks) {
            return Err(Error::Config(format!(
                "--port {port} leaves no room for {ranks} more ports below 65536; choose a lower one"
            )));
        }
        let command = || {
            let mut command = command();
            command.env_remove(ELASTIC_VARIABLE).envs(settings.clone());
            command
        };
        open_files::raise_limit();
        let mut council = (self.nodes > 1).then(|| Council::join(self, ranks)).transpose()?;
        let (launch_id, mut restarts) = (fresh_launch_id(), Restarts::default());
        loop {
            let reserved = first_port
                .map_or_else(|| reserve_port(self.nodes == 1), |port| Ok((None, port + 1)));
            let (_reservation, port) =
                reserved.map_err(|cause| Error::system("open a socket", cause))?;
            let start =
                match council.as_mut().map(|council| council.meet(port, restarts)).transpose()? {
                    Some(Met::Start(start)) => start,
                    Some(Met::JobOver(status)) => return Ok(status),
                    None => Start {
                        first_rank: 0,
                        size: ranks,
                        master: (Ipv4Addr::LOCALHOST.to_string(), port),
                        token: Token::fresh()?,
                        launch_id: launch_id.clone(),
                        restarts,
                    },
                };
            restarts = start.restarts;
            let outcome = self.run_generation(&start, ranks, command, council.as_mut())?;
            let sequel = outcome.sequel(self, &mut restarts);
            // Ranks that fail have said why.
            let is_untold =
                outcome.local.status == 0 || self.is_elastic() || outcome.has_bad_input();
            if let Some(news) = council.as_ref().and_then(Council::news).filter(|_| is_untold) {
                notice::failure(&news);
            }
            match sequel {
                Sequel::Restart(line) => notice::note(&line),
                Sequel::Leave(status) => {
                    council.iter_mut().for_each(Council::leave);
                    return Ok(status);
                }
                Sequel::EndJob(status) => {
                    council.iter_mut().for_each(|council| council.end_job(status));
                    return Ok(status);
                }
            }
        }
    }

    /// Does [`launch`](Self::launch) with this executable and its arguments.
    ///
    /// The copies find themselves under a launcher by [`job`](Self::job).
    pub fn relaunch(&self, ranks: usize) -> Result<u8> {
        let program = std::env::current_exe()
            .map_err(|cause| Error::Config(format!("cannot find this executable: {cause}")))?;
        self.launch(ranks, || {
            let mut command = Command::new(&program);
            command.args(std::env::args_os().skip(1));
            command
        })
    }

    fn check_counts(&self, ranks: usize) -> Result<()> {
        let Self { nodes, node_rank, .. } = *self;
        let problem = if ranks == 0 {
            "a job needs at least one rank".into()
        } else if let Some(fewest) = self.min_nodes.filter(|fewest| !(1..=nodes).contains(fewest)) {
            format!("--nnodes {fewest}:{nodes} must go from at least 1 up to the larger count")
        } else if node_rank >= nodes && !self.is_elastic() {
            format!("--node-rank {node_rank} must be less than --nnodes {nodes}")
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }

    /// The variables by which any program's ranks get this cluster's settings.
    fn settings_of_ranks(&self) -> Result<Vec<(&'static str, String)>> {
        let (variables, seconds) =
            (Variables::OF_PROCESS, |limit: Duration| limit.as_secs_f64().to_string());
        let mut settings = vec![
            (LIVENESS_VARIABLE, seconds(self.checked_liveness(variables)?)),
            (COLLECTIVE_TIMEOUT_VARIABLE, seconds(self.collective_timeout(variables)?)),
        ];
        settings.extend(self.port.map(|port| (PORT_VARIABLE, port.to_string())));
        settings.extend(self.is_elastic().then(|| (ELASTIC_VARIABLE, "1".into())));
        Ok(settings)
    }

    /// Runs the ranks here, and waits for the other machines to end theirs.
    fn run_generation(
        &self,
        start: &Start,
        ranks: usize,
        command: impl Fn() -> Command,
        mut council: Option<&mut Council>,
    ) -> Result<Outcome> {
        let started = Instant::now();
        let ran = run_ranks(start, ranks, command, council.as_deref_mut());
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
        let outcome = match council {
            Some(council) => council.conclude(local, patience),
            None => Outcome { local, ..Outcome::default() },
        };
        ran.map(|_| Outcome { lasted: started.elapsed(), ..outcome })
    }
}

/// Also gives whether the job goes on without these ranks.
fn run_ranks(
    start: &Start,
    ranks: usize,
    command: impl Fn() -> Command,
    council: Option<&mut Council>,
) -> Result<(Ending, bool)> {
    let Start { first_rank, size, master: (host, port), token, launch_id, .. } = start;
    let inbox = Inbox::open().map_err(|cause| Error::system("open a loopback socket", cause))?;
    let interrupts = Interrupts::catch().map_err(|cause| Error::system("catch signals", cause))?;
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

fn fresh_launch_id() -> String {
    format!("{:016x}", fresh_id())
}

/// Finds a free port. Linux lets rank 0 listen on a port that is bound here but not listened on,
/// and meanwhile hands it to nobody else.
fn reserve_port(is_for_loopback: bool) -> io::Result<(Option<Socket>, u16)> {
    let ip = if is_for_loopback { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((ip, 0)).into())?;
    socket.set_reuse_address(true)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((cfg!(target_os = "linux").then_some(socket), address.port()))
}
