//! Ends a process whose GPU makes no progress.
//!
//! A call to a driver cannot be interrupted, and any call may block behind a kernel that hangs. So a
//! thread counts the calls that return. If none does for too long, it fails the job and exits.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, sleep};
use std::time::Duration;

use crate::job::variables::Variables;
use crate::locking::lock;
use crate::node::Node;
use crate::patience::Patience;
use crate::{Cluster, Error, Result, Ring, notice};

/// The ticks without a return after which a device counts as awaited.
const SUSPECT_TICKS: u32 = 2;
/// How long the other ranks get to hear of the failure. Telling them takes two rounds of 2 s at most.
const LONGEST_ANNOUNCEMENT: Duration = Duration::from_secs(5);

/// The time-out, and the job to fail. Without them nothing is watched.
static TERMS: OnceLock<(Duration, Weak<Node>)> = OnceLock::new();
/// The devices in whose driver a call is stuck now.
static AWAITED: Mutex<Vec<Arc<Calls>>> = Mutex::new(Vec::new());
static EXCUSES: AtomicUsize = AtomicUsize::new(0);

/// Lets the devices that are opened from now on end this process, which is a rank of `world`.
pub fn limit_waits(cluster: &Cluster, world: &Ring) -> Result<()> {
    let limit = cluster.collective_timeout(Variables::OF_PROCESS)?;
    TERMS.get_or_init(|| (limit, world.node().map_or_else(Weak::new, Arc::downgrade)));
    Ok(())
}

/// The name of a device that this process has been waiting for.
pub(crate) fn awaited_device() -> Option<String> {
    lock(&AWAITED).first().map(|calls| calls.device.clone())
}

/// Until it is dropped, the GPU waits for other ranks, and is not at fault.
#[cfg(feature = "nvidia")]
pub(crate) struct Excuse(());

#[cfg(feature = "nvidia")]
impl Excuse {
    pub fn new() -> Self {
        EXCUSES.fetch_add(1, Relaxed);
        Self(())
    }
}

#[cfg(feature = "nvidia")]
impl Drop for Excuse {
    fn drop(&mut self) {
        EXCUSES.fetch_sub(1, Relaxed);
    }
}

struct Calls {
    device: String,
    begun: AtomicU64,
    returned: AtomicU64,
}

/// Watches the calls to one device's driver.
pub struct DeviceWatch(Arc<Calls>);

impl DeviceWatch {
    /// For the `device` of this name.
    pub fn new(device: String) -> Result<Self> {
        let calls = Arc::new(Calls { device, begun: 0.into(), returned: 0.into() });
        if let Some((limit, node)) = TERMS.get() {
            let watched = Arc::downgrade(&calls);
            let watch = move || await_hang(&watched, *limit).map(|error| give_up(error, node));
            let watcher = thread::Builder::new().name("gradmesh-device".into()).spawn(watch);
            watcher.map_err(|cause| Error::system("start a thread", cause))?;
        }
        Ok(Self(calls))
    }

    /// Runs `call`, which may wait for the device.
    pub fn time<T>(&self, call: impl FnOnce() -> T) -> T {
        struct Return<'a>(&'a Calls);
        impl Drop for Return<'_> {
            fn drop(&mut self) {
                self.0.returned.fetch_add(1, Relaxed);
            }
        }
        self.0.begun.fetch_add(1, Relaxed);
        let _even_on_a_panic = Return(&self.0);
        call()
    }
}

/// `None` once the device has been closed.
fn await_hang(calls: &Weak<Calls>, limit: Duration) -> Option<Error> {
    let (mut patience, mut returned, mut still_ticks) = (Patience::new(limit), 0, 0);
    while patience.waited() < limit {
        sleep(patience.tick());
        let calls = calls.upgrade()?;
        let earlier = std::mem::replace(&mut returned, calls.returned.load(Relaxed));
        let is_still = returned == earlier && calls.begun.load(Relaxed) > returned;
        still_ticks = if is_still { still_ticks + 1 } else { 0 };
        {
            let mut awaited = lock(&AWAITED);
            awaited.retain(|other| !Arc::ptr_eq(other, &calls));
            awaited.extend((still_ticks >= SUSPECT_TICKS).then(|| calls.clone()));
        }
        if !is_still || EXCUSES.load(Relaxed) > 0 {
            patience = Patience::new(limit);
        } else if patience.count_tick() {
            let (waited, device) = (patience.waited(), &calls.device);
            notice::note(&format!("note: after {waited:.0?}, {device} has not finished its work"));
        }
    }
    Some(Error::Stalled(format!(
        "{} has made no progress within the --collective-timeout of {limit:?}; look for its faults \
         in the system's log, or raise that limit if it is only slow",
        calls.upgrade()?.device
    )))
}

fn give_up(error: Error, node: &Weak<Node>) {
    match node.upgrade() {
        // The program's listener reports it.
        Some(node) => {
            node.fail(Error::RankLost { rank: node.rank(), reason: error.to_string() });
            let announced = async move || {
                let _ = tokio::time::timeout(LONGEST_ANNOUNCEMENT, node.failed()).await;
                Ok(())
            };
            let _ = crate::worker::block_on("gradmesh-device", announced);
        }
        None => notice::failure(&format!("error: {error}")),
    }
    // SAFETY: `_exit` touches no memory. It skips the driver's exit handlers, which would hang too.
    #[cfg(unix)]
    unsafe {
        libc::_exit(1)
    };
    #[cfg(not(unix))]
    std::process::exit(1);
}
