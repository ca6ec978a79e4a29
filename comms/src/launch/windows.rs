//! Processes and Ctrl-C on Windows.

use std::io;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use windows_sys::Win32::Foundation::{FALSE, STATUS_CONTROL_C_EXIT, TRUE};
use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::core::BOOL;

use super::Exit;

/// Dropping it kills the process.
pub(super) struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(Self)
    }

    pub fn exit(&mut self) -> io::Result<Option<Exit>> {
        Ok(self.0.try_wait()?.map(|status| match status.code().unwrap_or(1) {
            STATUS_CONTROL_C_EXIT => Exit::Signal(INTERRUPT),
            code => Exit::Status(code),
        }))
    }

    /// The only signal is Ctrl-C, which the console has already given to each of its processes.
    pub fn signal(&mut self, _signal: i32) {}

    /// Windows has no such call, so ranks here miss a machine that is suspended for long.
    pub fn pause(&mut self, _is_paused: bool) {}

    pub fn terminate(&mut self) {
        // It fails only for a process that has ended.
        let _ = self.0.kill();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.terminate();
        let _ = self.0.wait();
    }
}

pub(super) fn die() {
    std::process::exit(1);
}

/// A console has no Ctrl-Z.
pub(super) fn suspend() {}

pub(super) fn is_for_this_machine(_signal: i32) -> bool {
    false
}

pub(super) const INTERRUPT: i32 = 2;
static INTERRUPTS_SEEN: AtomicUsize = AtomicUsize::new(0);

/// Any other event goes on to the default handler, which ends the process.
extern "system" fn note_interrupt(event: u32) -> BOOL {
    if event != CTRL_C_EVENT {
        return FALSE;
    }
    INTERRUPTS_SEEN.fetch_add(1, SeqCst);
    TRUE
}

/// Catches Ctrl-C for as long as it lives.
pub(super) struct Interrupts {
    seen: usize,
}

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        let seen = INTERRUPTS_SEEN.load(SeqCst);
        // SAFETY: the handler is a function of this program, and only adds to an atomic.
        match unsafe { SetConsoleCtrlHandler(Some(note_interrupt), TRUE) } {
            FALSE => Err(io::Error::last_os_error()),
            _ => Ok(Self { seen }),
        }
    }

    pub fn take_suspension(&mut self) -> bool {
        false
    }

    /// The signal that has arrived since the last call, if any.
    pub fn take(&mut self) -> Option<i32> {
        let before = std::mem::replace(&mut self.seen, INTERRUPTS_SEEN.load(SeqCst));
        (before != self.seen).then_some(INTERRUPT)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        // SAFETY: this only takes the entry that `catch` made off the list of handlers.
        unsafe { SetConsoleCtrlHandler(Some(note_interrupt), FALSE) };
    }
}

pub(super) fn describe_signal(_signal: i32) -> String {
    "Ctrl-C".into()
}
