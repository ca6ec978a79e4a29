//! Opening a device: in full, or restricted so that tests reach the paths of lesser adapters.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use wgpu::{Features, Limits};

use super::Wgpu;
use super::adapters::{Adapter, chosen_adapters, why_no_adapter};
use super::budget::Sharers;
use super::cooperative::Cooperative;
use super::driver::{Counts, Driver};
use super::matmul::Tuner;
use super::memory::{Memory, lock};
use super::pipelines::Pipelines;
use crate::{Error, Result};

/// Keeps every index in a window well within a u32.
const LARGEST_BINDING: u64 = 1 << 30;

/// Makes an adapter pass for a lesser one.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WgpuRestrictions {
    /// No optional feature, and WebGPU's default limits.
    pub baseline: bool,
    pub binding_bytes: Option<u64>,
    /// The largest buffer, which is at least a binding.
    pub buffer_bytes: Option<u64>,
    pub memory_bytes: Option<usize>,
    /// One of [`Wgpu::tile_names`], for every product that a tile can take.
    pub tile: Option<&'static str>,
}

impl Wgpu {
    /// The machine's best adapter, which is a software driver only if it has no GPU.
    ///
    /// The variables `WGPU_ADAPTER_NAME` and `WGPU_BACKEND` narrow the choice.
    pub fn new() -> Result<Self> {
        Self::for_local_rank(0)
    }

    /// Like [`new`](Self::new), where a machine's ranks take its GPUs in turn.
    pub fn for_local_rank(rank: usize) -> Result<Self> {
        let adapters = chosen_adapters();
        if adapters.is_empty() {
            return Err(Error::Input(format!("cannot use wgpu: {}", why_no_adapter())));
        }
        Self::open(&adapters[rank % adapters.len()], WgpuRestrictions::default())
    }

    /// `None` if the machine has no adapter.
    #[doc(hidden)]
    pub fn restricted(restrictions: WgpuRestrictions) -> Result<Option<Self>> {
        chosen_adapters().first().map(|adapter| Self::open(adapter, restrictions)).transpose()
    }

    /// With a rank's share of the memory.
    pub(crate) fn open_shared(adapter: &Adapter, sharers: Sharers) -> Result<Self> {
        let memory_bytes = Some(adapter.room(sharers));
        Self::open(adapter, WgpuRestrictions { memory_bytes, ..Default::default() })
    }

    fn open(adapter: &Adapter, restrictions: WgpuRestrictions) -> Result<Self> {
        let (mut features, mut limits) = match restrictions.baseline {
            true => {
                (Features::empty(), Limits::defaults().or_worse_values_from(&adapter.raw.limits()))
            }
            false => (adapter.raw.features(), adapter.raw.limits()),
        };
        let cooperative = Cooperative::new(adapter, features)?;
        features &= Features::SUBGROUP | Features::IMMEDIATES | Features::PIPELINE_CACHE;
        features |= cooperative.features();
        if !features.contains(Features::IMMEDIATES) {
            limits.max_immediate_size = 0;
        }
        let binding_limit = &mut limits.max_storage_buffer_binding_size;
        *binding_limit = restrictions.binding_bytes.unwrap_or(LARGEST_BINDING).min(*binding_limit);

        let room = restrictions.memory_bytes.unwrap_or_else(|| adapter.room(Sharers::ALONE));
        let driver = Driver::open(adapter, features, limits.clone())?;
        let largest_buffer = restrictions.buffer_bytes.unwrap_or(limits.max_buffer_size);
        let largest_buffer = largest_buffer.try_into().unwrap_or(usize::MAX);
        let memory = Memory::new(driver, room, largest_buffer)?;
        let uniforms = lock(&memory.batch).uniforms().clone();
        Ok(Self {
            adapter: adapter.clone(),
            memory,
            pipelines: Rc::default(),
            uniforms,
            binding_limit: limits.max_storage_buffer_binding_size as usize,
            binding_alignment: (limits.min_storage_buffer_offset_alignment as usize).max(16),
            subgroups: features.contains(Features::SUBGROUP) && adapter.info.subgroup_min_size >= 4,
            tuner: Tuner::new(restrictions.tile)?,
            cooperative,
        })
    }

    #[doc(hidden)]
    pub fn probe(&self) -> WgpuProbe {
        WgpuProbe {
            memory: Arc::clone(&self.memory),
            pipelines: Rc::clone(&self.pipelines),
            refusals: Rc::clone(&self.cooperative.refusals),
        }
    }
}

/// Lets a check look into a device that it has handed over.
#[doc(hidden)]
pub struct WgpuProbe {
    memory: Arc<Memory>,
    pipelines: Rc<Pipelines>,
    refusals: Rc<RefCell<Vec<String>>>,
}

impl WgpuProbe {
    pub fn counts(&self) -> Counts {
        self.memory.driver.counts()
    }

    /// Each cooperative variant that was turned off, and why.
    pub fn refusals(&self) -> Vec<String> {
        self.refusals.borrow().clone()
    }

    /// The kernel's name and the WGSL of every pipeline so far.
    pub fn sources(&self) -> Vec<(&'static str, String)> {
        self.pipelines.sources()
    }

    /// Drops these of the next batch's command buffers with no error, as Metal does one that it
    /// aborts. Copies and compute passes take turns, and copies come first.
    pub fn drop_command_buffers(&self, indices: std::ops::Range<usize>) {
        lock(&self.memory.batch).to_drop = indices;
    }

    /// Drops all of the next batch's command buffers.
    pub fn drop_next_batch(&self) {
        self.drop_command_buffers(0..usize::MAX);
    }

    /// Loses the device, as a reset of its driver would.
    pub fn lose_device(&self) {
        self.memory.driver.device.destroy();
    }
}
