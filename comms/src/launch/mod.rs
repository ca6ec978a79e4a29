//! Starting a job's ranks as processes on this machine, and ending them together.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "portable.rs")]
mod os;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Command;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use self::os::{Interrupts, Process};
use crate::job::{AGENT_STORE_VARIABLE, LAUNCHER_VARIABLE};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After a rank fails, how long the rest get to exit unasked, and then again once asked.
const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// One Ctrl-C can arrive twice within this, as from `timeout`.
const ECHO: Duration = Duration::from_millis(250);

/// How a rank ended.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Status(i32),
    #[cfg_attr(not(unix), expect(dead_code))]
    Signal(i32),
}

/// Runs `command` as `ranks` processes with torchrun's variables, and waits for them.
///
/// Gives 0, or the exit status of the rank that failed first, or 1 if a signal killed that rank.
/// The other ranks then get a moment to exit before they are terminated and at last killed.
///
/// On Unix, `SIGINT`, `SIGTERM`, `SIGHUP`, `SIGQUIT` and `SIGUSR1` are passed on to the ranks, which
/// get as long as they need to save their work. If such a signal kills one, the result is 128 plus
/// its number. A `SIGINT` after any of them kills the ranks.
pub fn launch(ranks: usize, command: impl Fn() -> Command) -> Result<u8> {
    if ranks == 0 {
        return Err(Error::Config("a job needs at least one rank".into()));
    }
    let no_socket = |cause| Error::system("open a loopback socket", cause);
    let (_reservation, port) = reserve_port().map_err(no_socket)?;
    let (inbox, inbox_address) = open_inbox().map_err(no_socket)?;
    let interrupts = Interrupts::catch().map_err(|cause| Error::system("catch signals", cause))?;
    let start = |rank: usize| {
        let mut command = command();
        command
            .envs([("RANK", rank.to_string()), ("LOCAL_RANK", rank.to_string())])
            .envs([("WORLD_SIZE", ranks.to_string()), ("LOCAL_WORLD_SIZE", ranks.to_string())])
            .envs([
                ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
                ("MASTER_PORT", port.to_string()),
            ])
            .env(LAUNCHER_VARIABLE, inbox_address.to_string())
            .env_remove(AGENT_STORE_VARIABLE);
        Process::spawn(&mut command).map_err(|cause| {
            Error::Config(format!("cannot start `{}`: {cause}", command.get_program().display()))
        })
    };
    let running = (0..ranks).map(|rank| Ok((rank, start(rank)?))).collect::<Result<_>>()?;
    let mut job = Ranks { running, ended: Vec::new(), failures: Vec::new(), interrupts };
    job.supervise(&inbox).map_err(|cause| Error::system("wait for a rank", cause))
}

/// Does [`launch`] with this executable and its arguments.
///
/// The copies find themselves under a launcher by [`Job::from_env`](crate::Job::from_env).
pub fn relaunch(ranks: usize) -> Result<u8> {
    let program = std::env::current_exe()
        .map_err(|cause| Error::Config(format!("cannot find this executable: {cause}")))?;
    launch(ranks, || {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1));
        command
    })
}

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

fn first_blamed(inbox: &UdpSocket) -> Option<usize> {
    let mut rank = [0; 8];
    inbox.recv(&mut rank).ok().and_then(|_| u64::from_le_bytes(rank).try_into().ok())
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

/// Dropping it kills whatever is left of the ranks.
struct Ranks {
    running: Vec<(usize, Process)>,
    ended: Vec<Process>,
    /// In the order seen.
    failures: Vec<(usize, Exit)>,
    interrupts: Interrupts,
}

impl Ranks {
    fn supervise(&mut self, inbox: &UdpSocket) -> io::Result<u8> {
        let mut first_signal: Option<(i32, Instant)> = None;
        while let Some(signal) = self.wait(|ranks| !ranks.failures.is_empty())? {
            let (_, since) = *first_signal.get_or_insert((signal, Instant::now()));
            if signal == os::INTERRUPT && since.elapsed() > ECHO {
                return Ok(128 + signal as u8);
            }
            self.running.iter_mut().for_each(|(_, process)| process.signal(signal));
        }
        self.wait_for(FAILURE_GRACE)?;
        if let Some((signal, _)) = first_signal
            && self.failures.iter().any(|failure| failure.1 == Exit::Signal(signal))
        {
            return Ok(128 + signal as u8);
        }
        // Settled first, so that the launcher's own signals are not taken for failures.
        let status = self.status(first_blamed(inbox));
        self.running.iter_mut().for_each(|(_, process)| process.terminate());
        self.wait_for(FAILURE_GRACE)?;
        Ok(status)
    }

    fn wait_for(&mut self, patience: Duration) -> io::Result<Option<i32>> {
        let start = Instant::now();
        self.wait(|_| start.elapsed() >= patience)
    }

    /// Waits until all ranks have ended, or `enough` holds, or the signal that it gives arrives.
    fn wait(&mut self, enough: impl Fn(&Self) -> bool) -> io::Result<Option<i32>> {
        loop {
            self.note_exits()?;
            let interrupt = self.interrupts.take();
            if interrupt.is_some() || self.running.is_empty() || enough(self) {
                return Ok(interrupt);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn note_exits(&mut self) -> io::Result<()> {
        let known = self.failures.len();
        for (rank, mut process) in std::mem::take(&mut self.running) {
            match process.exit()? {
                None => self.running.push((rank, process)),
                Some(exit) => {
                    self.failures.extend((exit != Exit::Status(0)).then_some((rank, exit)));
                    self.ended.push(process);
                }
            }
        }
        // Among exits seen together, a plain 1 is the likeliest to be a mere consequence.
        self.failures[known..].sort_by_key(|failure| failure.1 == Exit::Status(1));
        Ok(())
    }

    fn status(&self, blamed: Option<usize>) -> u8 {
        let blamed = self.failures.iter().find(|failure| Some(failure.0) == blamed);
        match blamed.or(self.failures.first()) {
            None => 0,
            Some(&(_, Exit::Status(status))) => u8::try_from(status).unwrap_or(1),
            Some(&(rank, Exit::Signal(signal))) => {
                // One write, so that the ranks' own lines cannot cut into it.
                let line = format!("rank {rank} was killed by {}\n", os::describe_signal(signal));
                let _ = io::stderr().write_all(line.as_bytes());
                1
            }
        }
    }
}
