//! Who takes part in a save or a load.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::parallel::{Axis, DeviceMesh, first_failure};
use crate::{Device, Error, Result};

/// The ranks that save or load together: those of a `&DeviceMesh`, or for a `&Device` this process
/// alone.
#[derive(Clone, Debug)]
pub struct Ranks {
    pub(super) device: Device,
    pub(super) world: Option<Axis>,
}

impl From<&DeviceMesh> for Ranks {
    fn from(mesh: &DeviceMesh) -> Self {
        Self { device: mesh.device().clone(), world: Some(mesh.world().clone()) }
    }
}

impl From<&Device> for Ranks {
    fn from(device: &Device) -> Self {
        Self { device: device.clone(), world: None }
    }
}

impl Ranks {
    pub(super) fn rank(&self) -> usize {
        self.world.as_ref().map_or(0, Axis::rank)
    }

    pub(super) fn size(&self) -> usize {
        self.world.as_ref().map_or(1, Axis::size)
    }

    /// `result`, unless any rank's is an error.
    pub(super) fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let Some(world) = &self.world else { return result };
        match first_failure(world, result.as_ref().err()) {
            Ok(failure) => failure.map_or(result, Err),
            Err(lost) => result.and(Err(lost)),
        }
    }

    /// Every rank's `local`, in rank order.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, local: T) -> Result<Vec<T>> {
        let Some(world) = &self.world else { return Ok(vec![local]) };
        let garbled = |cause: serde_json::Error| {
            Error::invalid("checkpoint", format!("the ranks are at different calls: {cause}"))
        };
        let all = world.exchange(&serde_json::to_vec(&local).map_err(garbled)?)?;
        all.iter().map(|json| serde_json::from_slice(json).map_err(garbled)).collect()
    }
}
