//! Processes and signals on Unix.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::{io, mem, ptr};

use super::Exit;

/// A rank, which leads a session of its own so that signals reach what it has started too.
/// Dropping it kills them all.
pub(super) struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let launcher = std::process::id();
        let detach = move || {
            // SAFETY: `setsid` takes no arguments and touches no memory.
            check(unsafe { libc::setsid() })?;
            die_with(launcher)
        };
        // SAFETY: `detach` only makes system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(detach) }.spawn().map(Self)
    }

    /// Leaves the process unreaped, so that its id cannot pass to another while it is still used.
    pub fn exit(&mut self) -> io::Result<Option<Exit>> {
        // SAFETY: `siginfo_t` is plain data, for which zeros are valid.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: `info` is valid for writing.
        check(unsafe { libc::waitid(libc::P_PID, self.0.id() as libc::id_t, &mut info, options) })?;
        // SAFETY: `waitid` has filled in the fields of a child's exit, or left them zero.
        let (pid, status) = unsafe { (info.si_pid(), info.si_status()) };
        let exited = info.si_code == libc::CLD_EXITED;
        Ok((pid != 0).then_some(if exited { Exit::Status(status) } else { Exit::Signal(status) }))
    }

    pub fn signal(&mut self, signal: i32) {
        // SAFETY: `killpg` touches no memory, and the group is that of an unreaped child.
        unsafe { libc::killpg(self.0.id() as libc::pid_t, signal) };
    }

    /// A process that leads its own session ignores Ctrl-Z's signal, but none can ignore this one.
    pub fn pause(&mut self, is_paused: bool) {
        self.signal(if is_paused { libc::SIGSTOP } else { libc::SIGCONT });
    }

    pub fn terminate(&mut self) {
        self.signal(libc::SIGTERM);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        let _ = self.0.wait();
    }
}

/// Has the kernel kill this process when the launcher dies, however it dies.
#[cfg(target_os = "linux")]
fn die_with(launcher: u32) -> io::Result<()> {
    // SAFETY: this option of `prctl` takes a signal's number and touches no memory.
    check(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) })?;
    let too_late = std::os::unix::process::parent_id() != launcher;
    if too_late { Err(io::Error::from_raw_os_error(libc::ESRCH)) } else { Ok(()) }
}

#[cfg(not(target_os = "linux"))]
fn die_with(_launcher: u32) -> io::Result<()> {
    Ok(())
}

/// Ends this process as the kernel would, with no exit handlers, which could wait on other threads.
pub(super) fn die() {
    // SAFETY: `raise` touches no memory.
    unsafe { libc::raise(libc::SIGKILL) };
    // A container's first process ignores its own signals.
    // SAFETY: `_exit` touches no memory.
    unsafe { libc::_exit(128 + libc::SIGKILL) }
}

/// Stops this process until it is continued.
pub(super) fn suspend() {
    // SAFETY: `raise` touches no memory.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Whether `signal` tells of a machine that shuts down or a terminal that closes, and not of a wish
/// to end the whole job.
pub(super) fn is_for_this_machine(signal: i32) -> bool {
    [libc::SIGTERM, libc::SIGHUP].contains(&signal)
}

pub(super) const INTERRUPT: i32 = libc::SIGINT;
const CAUGHT: [i32; 6] =
    [INTERRUPT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGTSTP];
static IS_SUSPENSION_DUE: AtomicBool = AtomicBool::new(false);
static LATEST_SIGNAL: AtomicI32 = AtomicI32::new(0);
static SIGNALS_SEEN: AtomicUsize = AtomicUsize::new(0);
/// The count of launches under way, and the handlers to restore after the last.
static DISPLACED: Mutex<(usize, Vec<(i32, libc::sigaction)>)> = Mutex::new((0, Vec::new()));

extern "C" fn note_signal(signal: i32) {
    if signal == libc::SIGTSTP {
        return IS_SUSPENSION_DUE.store(true, SeqCst);
    }
    LATEST_SIGNAL.store(signal, SeqCst);
    SIGNALS_SEEN.fetch_add(1, SeqCst);
}

/// Catches the signals that ask a program to stop, for as long as it lives.
pub(super) struct Interrupts {
    seen: usize,
}

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        // Made before the lock is taken, so that an early return unlocks and then restores.
        let interrupts = Self { seen: SIGNALS_SEEN.load(SeqCst) };
        let mut displaced = DISPLACED.lock().unwrap_or_else(PoisonError::into_inner);
        displaced.0 += 1;
        if displaced.0 > 1 {
            return Ok(interrupts);
        }
        for signal in CAUGHT {
            // SAFETY: `sigaction` is plain data, and zeros are the default action with no mask.
            let [mut ours, mut previous]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
            // SAFETY: `previous` is valid for writing, and a null action changes nothing.
            check(unsafe { libc::sigaction(signal, ptr::null(), &mut previous) })?;
            // Under `nohup`, for one, a signal is meant to do nothing.
            if previous.sa_sigaction != libc::SIG_IGN {
                ours.sa_sigaction = note_signal as extern "C" fn(i32) as libc::sighandler_t;
                ours.sa_flags = libc::SA_RESTART;
                // SAFETY: the handler only stores to atomics, which is safe in any context.
                check(unsafe { libc::sigaction(signal, &ours, ptr::null_mut()) })?;
                displaced.1.push((signal, previous));
            }
        }
        Ok(interrupts)
    }

    /// Whether Ctrl-Z has been pressed since the last call.
    pub fn take_suspension(&mut self) -> bool {
        IS_SUSPENSION_DUE.swap(false, SeqCst)
    }

    /// The signal that has arrived since the last call, if any.
    pub fn take(&mut self) -> Option<i32> {
        let before = mem::replace(&mut self.seen, SIGNALS_SEEN.load(SeqCst));
        (before != self.seen).then(|| LATEST_SIGNAL.load(SeqCst))
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        let mut displaced = DISPLACED.lock().unwrap_or_else(PoisonError::into_inner);
        displaced.0 -= 1;
        if displaced.0 == 0 {
            for (signal, previous) in displaced.1.drain(..) {
                // SAFETY: `previous` is the action that this process had installed before.
                unsafe { libc::sigaction(signal, &previous, ptr::null_mut()) };
            }
        }
    }
}

/// Such as `signal 9 (SIGKILL)`.
pub(super) fn describe_signal(signal: i32) -> String {
    ExitStatus::from_raw(signal).to_string().replace("signal:", "signal")
}

fn check(status: i32) -> io::Result<()> {
    if status == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
