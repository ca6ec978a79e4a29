//! Measures how long a rank waits for its peers, apart from waiting for its own device.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use gradmesh_comms::{Pending, Transfer};

use crate::Device;

/// Shared by all of a rank's groups.
pub(super) struct Waits {
    device: Device,
    /// The time so far, while it is being measured.
    total: Cell<Option<Duration>>,
}

impl Waits {
    pub fn new(device: &Device) -> Rc<Self> {
        Rc::new(Self { device: device.clone(), total: Cell::new(None) })
    }

    /// The result of `work`, and the time that it took apart from waiting for collectives.
    pub fn busy_time<T>(
        &self,
        work: impl FnOnce() -> crate::Result<T>,
    ) -> crate::Result<(T, Duration)> {
        let started = Instant::now();
        self.total.set(Some(Duration::ZERO));
        let result = work().and_then(|output| self.device.synchronize().map(|()| output));
        let waited = self.total.take().unwrap_or_default();
        Ok((result?, started.elapsed().saturating_sub(waited)))
    }

    pub fn watch(self: &Rc<Self>, pending: Pending) -> Pending {
        match self.total.get() {
            Some(_) => Pending::new(Timed { pending, waits: Rc::clone(self) }),
            None => pending,
        }
    }
}

struct Timed {
    pending: Pending,
    waits: Rc<Waits>,
}

impl Transfer for Timed {
    fn wait(self: Box<Self>) -> gradmesh_comms::Result<()> {
        let Waits { device, total } = &*self.waits;
        device.synchronize().map_err(crate::Error::into_staging)?;
        let started = Instant::now();
        self.pending.wait()?;
        // On NCCL it is the device that waits.
        device.synchronize().map_err(crate::Error::into_staging)?;
        total.set(total.get().map(|so_far| so_far + started.elapsed()));
        Ok(())
    }
}
