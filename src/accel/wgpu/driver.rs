//! An open wgpu device, whose failures become errors instead of panics.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gradmesh_comms::device_watch::DeviceWatch;

use super::adapters::Adapter;
use crate::{Error, Result};

/// Short beside any transfer, and long enough to leave the core to others.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is a count of what it names")]
pub struct Counts {
    pub buffers_created: u64,
    pub pipelines_created: u64,
    pub dispatches: u64,
    pub submits: u64,
    /// Waits of the computing thread for a result. Transfers between ranks wait on their own.
    pub readbacks: u64,
}

#[derive(Default)]
pub(super) struct Counters {
    pub buffers_created: AtomicU64,
    pub pipelines_created: AtomicU64,
    pub dispatches: AtomicU64,
    pub submits: AtomicU64,
    pub readbacks: AtomicU64,
}

pub(super) fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Ordering::Relaxed);
}

pub(super) struct Driver {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub name: String,
    pub counters: Counters,
    /// Every call that waits for the device goes through it.
    pub watch: DeviceWatch,
    /// The first failure. Every result after it is suspect, so every later call returns it.
    failure: Arc<OnceLock<String>>,
}

impl Driver {
    pub fn open(adapter: &Adapter, features: wgpu::Features, limits: wgpu::Limits) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            // SAFETY: the only experimental feature that is asked for is cooperative matrices, whose
            // loads and stores are not checked. Ours are within workgroup arrays, by constants.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.raw.request_device(&descriptor))
            .map_err(|cause| Error::Device(format!("cannot open {adapter}: {cause}")))?;
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error.get_or_init(|| format!("failed: {error}"));
        }));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| format!("was lost ({reason:?}) {message}").trim().to_owned());
        });
        let (name, counters) = (adapter.info.name.clone(), Counters::default());
        let watch = DeviceWatch::new(format!("the device {name}"))?;
        Ok(Self { device, queue, name, counters, watch, failure })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(self.error(failure)))
    }

    /// Records `problem`, unless an earlier one caused it.
    pub fn fail(&self, problem: impl std::fmt::Display) -> Error {
        self.error(self.failure.get_or_init(|| format!("was lost: {problem}")))
    }

    fn error(&self, failure: &str) -> Error {
        Error::Device(format!("the device {} {failure}", self.name))
    }

    /// Runs the callbacks of finished work, after waiting for all of it if `wait`.
    pub fn poll(&self, wait: bool) -> Result<()> {
        self.watch.time(|| self.poll_unwatched(wait))
    }

    fn poll_unwatched(&self, wait: bool) -> Result<()> {
        let kind = match wait {
            true => wgpu::wgt::PollType::Wait { submission_index: None, timeout: None },
            false => wgpu::wgt::PollType::Poll,
        };
        // The outer `Device::poll` panics when the device is lost.
        let core = self.device.as_core().ok_or_else(|| self.fail("it is not a native device"))?;
        core.poll(kind).map_err(|cause| self.fail(cause))?;
        self.check()
    }

    /// Polls until `done`, without waiting for work that was submitted after what it needs.
    pub fn poll_until(&self, done: impl Fn() -> bool) -> Result<()> {
        self.watch.time(|| {
            while !done() {
                self.poll_unwatched(false)?;
                if !done() {
                    std::thread::sleep(POLL_INTERVAL);
                }
            }
            self.check()
        })
    }

    /// `None` if there is no room. A buffer that the host writes starts mapped.
    pub fn create_buffer(&self, size: usize, usage: wgpu::BufferUsages) -> Option<wgpu::Buffer> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: size as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        });
        count(&self.counters.buffers_created);
        pollster::block_on(scope.pop()).is_none().then_some(buffer)
    }

    /// A buffer that is no tensor's, and that the back end cannot work without.
    pub fn create_own_buffer(
        &self,
        size: usize,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer> {
        let device = format!("the memory through which {} is reached", self.name);
        self.create_buffer(size, usage).ok_or(Error::OutOfMemory {
            device,
            requested: size,
            in_use: 0,
        })
    }

    pub fn counts(&self) -> Counts {
        let Counters { buffers_created, pipelines_created, dispatches, submits, readbacks } =
            &self.counters;
        let [buffers_created, pipelines_created, dispatches, submits, readbacks] =
            [buffers_created, pipelines_created, dispatches, submits, readbacks]
                .map(|counter| counter.load(Ordering::Relaxed));
        Counts { buffers_created, pipelines_created, dispatches, submits, readbacks }
    }
}
