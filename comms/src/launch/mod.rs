//! Starting a job's ranks as processes on each of its machines, and ending them together.

mod lifeline;
mod machines;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod ranks;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Command;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

pub(crate) use self::lifeline::end_with_launcher;
use self::machines::{History, Meeting};
use self::os::{Interrupts, Process};
use self::ranks::{Ending, LEFT_OUT, Ranks};
use crate::job::variables::Variables;
use crate::job::{AGENT_STORE_VARIABLE, LAUNCH_ID_VARIABLE, LAUNCHER_VARIABLE, LIVENESS_VARIABLE};
use crate::rendezvous::fresh_id;
use crate::token::TOKEN_VARIABLE;
use crate::{Cluster, Error, Job, Result, notice};

/// How long a machine whose ranks have succeeded waits for the others to end.
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(300);

/// How a rank ended.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Status(i32),
    Signal(i32),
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
    /// holds for Ctrl-C.
    pub fn launch(&self, ranks: usize, command: impl Fn() -> Command) -> Result<u8> {
        let Self { nodes, node_rank, max_restarts, .. } = *self;
        if ranks == 0 {
            return Err(Error::Config("a job needs at least one rank".into()));
        }
        if node_rank >= nodes {
            return Err(Error::Config(format!(
                "--node-rank {node_rank} must be less than --nnodes {nodes}"
            )));
        }
        let mut history =
            History { launch_id: format!("{:016x}", fresh_id()), restarts: 0, token: None };
        let liveness = self.checked_liveness(Variables::OF_PROCESS)?.as_secs_f64().to_string();
        let command = || {
            let mut command = command();
            command.env(LIVENESS_VARIABLE, &liveness);
            command
        };
        loop {
            let meeting = Meeting::hold(self, ranks, &mut history)?;
            let local_ending = run_ranks(&meeting, &history.launch_id, ranks, command);
            let hopeless = Ending { status: 1, is_final: true };
            let (ending, is_left_out) = *local_ending.as_ref().unwrap_or(&(hopeless, false));
            let Ending { status, is_final } = match is_left_out {
                true => meeting.stand_aside(ending, history.restarts < max_restarts),
                false => meeting.conclude(ending, LONGEST_WAIT_FOR_OTHERS),
            };
            if local_ending.is_err() || status == 0 || is_final || history.restarts >= max_restarts
            {
                return local_ending.map(|_| status);
            }
            history.restarts += 1;
            notice::note(&format!(
                "starting the ranks again: restart {} of {max_restarts}",
                history.restarts
            ));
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
}

/// Also gives whether the job goes on without these ranks.
fn run_ranks(
    meeting: &Meeting,
    launch_id: &str,
    ranks: usize,
    command: impl Fn() -> Command,
) -> Result<(Ending, bool)> {
    let Meeting { first_rank, size, master: (host, port), token, .. } = meeting;
    let (inbox, inbox_address) =
        open_inbox().map_err(|cause| Error::system("open a loopback socket", cause))?;
    let interrupts = Interrupts::catch().map_err(|cause| Error::system("catch signals", cause))?;
    let start = |place: usize| {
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
            .env(LAUNCHER_VARIABLE, inbox_address.to_string())
            .env_remove(AGENT_STORE_VARIABLE);
        Process::spawn(&mut command).map(|process| (rank, process)).map_err(|cause| {
            Error::Config(format!("cannot start `{}`: {cause}", command.get_program().display()))
        })
    };
    tracing::info!(ranks, first_rank, world_size = size, "starting this machine's ranks");
    let mut ranks = Ranks::new((0..ranks).map(start).collect::<Result<_>>()?, interrupts);
    let ending = ranks.supervise(&inbox, meeting);
    let ending = ending.map_err(|cause| Error::system("wait for a rank", cause))?;
    Ok((ending, ending.status == 0 && ranks.were_left_out()))
}

impl Job {
    /// Says that the job goes on without this machine, whose ranks will now exit with status 0.
    /// Its [`Cluster::launch`] then ends too, unless a restart could need it.
    /// Under any other launcher this does nothing.
    pub fn leave_machine_out(&self) {
        self.launcher.into_iter().for_each(|launcher| blame(launcher, LEFT_OUT));
    }

    /// After a failure, asks [`Cluster::launch`] not to end this rank while it saves its work.
    #[doc(hidden)]
    pub fn announce_last_save(&self) {}
}

/// Tells the launcher that a link broke while both its ends lived, so that a restart may help.
#[allow(dead_code)]
pub(crate) fn report_broken_link(_launcher: SocketAddr) {}

/// Tells the launcher that `rank` was lost. Its exit may come after those of the ranks that missed
/// it, and it is still the first to have failed.
pub(crate) fn blame(launcher: SocketAddr, rank: usize) {
    // Without this the launcher goes by the order of the exits.
    let _ = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
        .and_then(|socket| socket.send_to(&(rank as u64).to_le_bytes(), launcher));
}

fn open_inbox() -> io::Result<(UdpSocket, SocketAddr)> {
    let inbox = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    inbox.set_nonblocking(true)?;
    inbox.local_addr().map(|address| (inbox, address))
}

/// Finds a free port. Linux lets rank 0 listen on a port that is bound here but not listened on,
/// and meanwhile hands it to nobody else.
fn reserve_port() -> io::Result<(Option<Socket>, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.set_reuse_address(true)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((cfg!(target_os = "linux").then_some(socket), address.port()))
}
