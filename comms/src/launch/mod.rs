//! Starting a job's ranks as processes on each of its machines, and ending them together.

mod council;
mod generation;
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
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use self::council::{Council, Met};
use self::generation::Start;
pub(crate) use self::inbox::{blame, report_broken_link};
pub(crate) use self::lifeline::end_with_launcher;
use self::os::Interrupts;
use self::sequel::{Restarts, Sequel};
use crate::job::variables::Variables;
use crate::job::{COLLECTIVE_TIMEOUT_VARIABLE, ELASTIC_VARIABLE, LIVENESS_VARIABLE, PORT_VARIABLE};
use crate::rendezvous::{fresh_id, ports};
use crate::token::Token;
use crate::{Cluster, Error, Result, notice, open_files};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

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
    /// holds for Ctrl-C. Ctrl-Z suspends the ranks of all machines.
    ///
    /// With [`min_nodes`](Self::min_nodes), the ranks start again whenever a machine is lost or
    /// joins, and that is not counted as a restart. For one to join, they get a `SIGTERM`, and as
    /// long as they need. A `SIGTERM` or `SIGHUP` to a launcher then takes only its machine out.
    pub fn launch(&self, ranks: usize, command: impl Fn() -> Command) -> Result<u8> {
        self.check_counts(ranks)?;
        let (settings, first_port) =
            (self.settings_of_ranks()?, self.first_port(Variables::OF_PROCESS)?);
        ports::check_room(first_port, ranks)?;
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
                        is_restart: restarts != Restarts::default(),
                        restarts,
                    },
                };
            restarts = start.restarts;
            // Held to the end, since a signal to all machines may get here after the ranks have ended.
            let mut interrupts =
                Interrupts::catch().map_err(|cause| Error::system("catch signals", cause))?;
            let outcome =
                self.run_generation(&start, ranks, command, &mut interrupts, council.as_mut())?;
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
