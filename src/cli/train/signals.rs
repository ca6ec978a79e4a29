//! The signals that ask a run to save its work and exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::cli::console::note;
use crate::launch::has_reported_error;
use crate::train::Callback;
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// One Ctrl-C can reach a rank twice within this: directly, and through its launcher.
const ECHO: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub(super) struct StopSignal {
    asked: Arc<AtomicBool>,
    /// Set by each signal, and cleared when a wait for the disk starts.
    asked_again: Arc<AtomicBool>,
    is_waiting: Arc<AtomicBool>,
}

impl StopSignal {
    /// Catches the signals for the rest of the process's life. A later Ctrl-C ends it at once.
    ///
    /// In an elastic job, the launcher sends one whenever a machine joins or leaves.
    pub fn listen(announce: bool, is_elastic: bool) -> Result<Self> {
        let (request, impatient) = (Self::default(), Arc::<AtomicBool>::default());
        let Self { asked, asked_again, is_waiting } = request.clone();
        let start = || {
            flag::register_conditional_default(SIGINT, Arc::clone(&impatient))?;
            for signal in caught() {
                flag::register(signal, Arc::clone(&asked_again))?;
                flag::register(signal, Arc::clone(&asked))?;
            }
            std::thread::Builder::new().name("gradmesh-signals".into()).spawn(move || {
                while !asked.load(SeqCst) {
                    std::thread::sleep(POLL_INTERVAL);
                }
                // After a failure, the signal is the launcher ending this rank.
                if announce && !is_waiting.load(SeqCst) && !has_reported_error() {
                    let hint = if is_elastic { "" } else { "; Ctrl-C now quits without one" };
                    note(format!("\nsaving a checkpoint after this step{hint}"));
                }
                std::thread::sleep(ECHO);
                impatient.store(true, SeqCst);
            })
        };
        start()
            .map(|_| request)
            .map_err(|cause| Error::Io(format!("cannot catch signals: {cause}")))
    }

    pub fn has_come(&self) -> bool {
        self.asked.load(SeqCst)
    }

    /// From now on a new signal [ends the wait](Self::ends_wait).
    pub fn start_waiting(&self) {
        if self.has_come() {
            std::thread::sleep(ECHO);
        }
        self.is_waiting.store(true, SeqCst);
        self.asked_again.store(false, SeqCst);
    }

    pub fn ends_wait(&self) -> bool {
        self.asked_again.load(SeqCst)
    }
}

impl Callback for StopSignal {
    fn should_stop(&mut self) -> bool {
        self.has_come()
    }
}

#[cfg(unix)]
fn caught() -> Vec<i32> {
    use signal_hook::consts::{SIGHUP, SIGUSR1};
    // SAFETY: `sigaction` is plain data, for which zeros are valid.
    let mut hangup: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: `hangup` is valid for writing, and a null action changes nothing.
    unsafe { libc::sigaction(SIGHUP, std::ptr::null(), &mut hangup) };
    // Under `nohup`, a run is meant to outlive its terminal.
    let hangup = (hangup.sa_sigaction != libc::SIG_IGN).then_some(SIGHUP);
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
}

#[cfg(not(unix))]
fn caught() -> Vec<i32> {
    vec![SIGINT, SIGTERM]
}
