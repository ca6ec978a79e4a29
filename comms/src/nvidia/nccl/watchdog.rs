//! Watches a rank's collectives, and aborts them all when the job fails.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use super::TICK;
use super::deadlock::DeadlockSearch;
use super::fate::Vigil;
use super::launcher::Launcher;
use super::session::Session;
use crate::device_watch::{Excuse, awaited_device};
use crate::node::Wait;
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
        let (watched, retired) = (launcher.clone(), launcher.clone());
        let (mut vigils, mut search, mut holdup) = (Vec::new(), DeadlockSearch::new(), None);
        let tickers = [
            Ticker::start("gradmesh-watch", move || {
                watch(&watched.session, &mut vigils, &mut search)?;
                holdup = Holdup::find(&watched.session, holdup.take());
                Ok(())
            }),
            Ticker::start("gradmesh-retire", move || retired.retire()),
        ];
        let tickers = tickers.into_iter().collect::<Result<_>>();
        Ok(Self { tickers: tickers.map_err(|error| launcher.session.fate.fail(error))?, launcher })
    }
}

fn watch(
    session: &Session,
    vigils: &mut Vec<Option<Vigil>>,
    search: &mut DeadlockSearch,
) -> Result<()> {
    session.check_without_waiting().inspect_err(|_| session.abort())?;
    let communicators = session.communicators();
    vigils.resize_with(communicators.len(), || None);
    for (communicator, vigil) in communicators.iter().zip(vigils) {
        if let Some(since) = communicator.busy_since() {
            vigil.take_if(|vigil| vigil.since != since);
            vigil.get_or_insert(Vigil::new(since)).keep(&session.fate, &communicator.others);
        }
    }
    search.step(&communicators, &session.fate);
    Ok(())
}

/// The host waits for its GPU, and the GPU for other ranks. Whether those are slow or stuck is then
/// for the job to find out, and not for the device's own watch.
struct Holdup {
    launch: u64,
    _wait: Wait,
    _excuse: Excuse,
}

impl Holdup {
    fn find(session: &Session, earlier: Option<Self>) -> Option<Self> {
        let (device, communicators) = (awaited_device()?, session.communicators());
        let flights = communicators.iter().filter_map(|each| Some((each, each.oldest_flight()?)));
        let (owner, flight) = flights.min_by_key(|(_, flight)| flight.number)?;
        if owner.is_behind_compute() {
            return None;
        }
        earlier.filter(|earlier| earlier.launch == flight.number).or_else(|| {
            let (launch, others) = (flight.number, &owner.others);
            let work = format!("NCCL's launch {launch} on {device}, with ranks {others:?}");
            Some(Self { launch, _wait: session.fate.begin_wait(work)?, _excuse: Excuse::new() })
        })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let (session, start) = (&self.launcher.session, Instant::now());
        let patience = if thread::panicking() { PANIC_PATIENCE } else { LEAVING_PATIENCE };
        let busy = || session.communicators().iter().any(|each| each.busy_since().is_some());
        while session.fate.check().is_ok() && busy() {
            if start.elapsed() > patience {
                session.fate.give_up();
            }
            sleep(TICK / 10);
        }
        // The watcher stops first, so it is not aborting while this thread ends the communicators.
        drop(self.tickers.remove(0));
        if session.fate.check().is_ok() {
            session.fate.say_farewell();
            session.close();
        } else {
            session.abort();
        }
        self.tickers.clear();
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
