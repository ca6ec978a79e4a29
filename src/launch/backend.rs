//! What a choice of device means on this machine.

use super::DeviceChoice;
#[cfg(feature = "wgpu")]
use crate::accel::wgpu::adapters::{Adapter, chosen_adapters, why_no_adapter};
use crate::{Error, Result};

pub(crate) enum Backend {
    Cpu,
    /// At least one adapter, which the machine's ranks take in turn.
    #[cfg(feature = "wgpu")]
    Wgpu(Vec<Adapter>),
}

impl Backend {
    pub fn choose(choice: DeviceChoice) -> Result<Self> {
        match choice {
            DeviceChoice::Auto => {
                Ok(Self::wgpu().ok().filter(|own| own.gpus() > 0).unwrap_or(Self::Cpu))
            }
            DeviceChoice::Cpu => Ok(Self::Cpu),
            DeviceChoice::Wgpu => Self::wgpu().map_err(|why| {
                Error::Input(format!("cannot use --device wgpu: {why}, or use --device cpu"))
            }),
        }
    }

    #[cfg(feature = "wgpu")]
    fn wgpu() -> std::result::Result<Self, String> {
        let adapters = chosen_adapters();
        if adapters.is_empty() { Err(why_no_adapter()) } else { Ok(Self::Wgpu(adapters)) }
    }

    #[cfg(not(feature = "wgpu"))]
    fn wgpu() -> std::result::Result<Self, String> {
        Err("gradmesh was built without it; build it with the feature `wgpu`".into())
    }

    /// The count of GPUs that it uses.
    pub fn gpus(&self) -> usize {
        match self {
            Self::Cpu => 0,
            #[cfg(feature = "wgpu")]
            Self::Wgpu(adapters) => adapters.iter().filter(|own| !own.is_software()).count(),
        }
    }

    /// What a user who chose it may not expect.
    pub fn caveat(&self) -> Option<&'static str> {
        (!matches!(self, Self::Cpu) && self.gpus() == 0).then_some(
            "wgpu has only a software driver here, which is far slower than --device cpu",
        )
    }
}
