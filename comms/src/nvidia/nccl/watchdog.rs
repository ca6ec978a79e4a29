//! Watches a rank's collectives, and aborts them all when the job fails.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use super::TICK;
use super::fate::Vigil;
use super::launcher::Launcher;
use crate::{Error, Result};

/// How long a rank that leaves waits for its calls in flight. Its peers may never make them.
const LEAVING_PATIENCE: Duration = Duration::from_secs(30);
/// The same during a panic, when the job is most likely lost anyway.
const PANIC_PATIENCE: Duration = Duration::from_secs(1);

/// Dropping it takes the rank out of the job.
pub(super) struct Watchdog {
    pub launcher: Arc<Launcher>,
    tickers: Vec<Ticker>,
}

impl Watchdog {
    /// There are two threads because any call to the driver can block behind a host that waits for
    /// the GPU. The one that must abort makes none.
    pub fn start(launcher: Launcher) -> Result<Self> {
        let launcher = Arc::new(launcher);
        let (watched, retired, mut vigils) = (launcher.clone(), launcher.clone(), Vec::new());
        let tickers = [
            Ticker::start("gradmesh-watch", move || watch(&watched, &mut vigils)),
            Ticker::start("gradmesh-retire", move || retire(&retired)),
        ];
        let tickers = tickers.into_iter().collect::<Result<_>>();
        Ok(Self { tickers: tickers.map_err(|error| launcher.fate.fail(error))?, launcher })
    }
}

fn watch(launcher: &Launcher, vigils: &mut Vec<Option<Vigil>>) -> Result<()> {
    launcher.check().inspect_err(|_| launcher.abort())?;
    let communicators = launcher.communicators();
    vigils.resize_with(communicators.len(), || None);
    for (communicator, vigil) in communicators.iter().zip(vigils) {
        if let Some(since) = communicator.busy_since() {
            vigil.take_if(|vigil| vigil.since != since);
            vigil.get_or_insert(Vigil::new(since)).keep(&launcher.fate, &communicator.others);
        }
    }
    Ok(())
}

fn retire(launcher: &Launcher) -> Result<()> {
    let retired = launcher.communicators().iter().try_for_each(|each| each.retire());
    retired.map_err(|error| launcher.fate.explain(error))
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let (launcher, start) = (&self.launcher, Instant::now());
        let patience = if thread::panicking() { PANIC_PATIENCE } else { LEAVING_PATIENCE };
        let busy = || launcher.communicators().iter().any(|each| each.busy_since().is_some());
        while launcher.fate.check().is_ok() && busy() {
            if start.elapsed() > patience {
                launcher.fate.give_up();
            }
            sleep(TICK / 10);
        }
        // The watcher stops first, so it is not aborting while this thread is.
        drop(self.tickers.remove(0));
        if launcher.fate.check().is_ok() {
            launcher.fate.say_farewell();
        } else {
            launcher.abort();
        }
        self.tickers.clear();
        launcher.destroy();
    }
}

/// A thread that repeats a step until it fails. Dropping it waits for the present step.
struct Ticker(Option<(Sender<()>, JoinHandle<()>)>);

impl Ticker {
    fn start(name: &str, mut step: impl FnMut() -> Result<()> + Send + 'static) -> Result<Self> {
        let (stop, stopped) = channel();
        let run = move || {
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) && step().is_ok() {}
        };
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        Ok(Self(Some((stop, thread.map_err(|cause| Error::system("start a thread", cause))?))))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
