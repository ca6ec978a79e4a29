//! What a choice of device means on this machine.

use super::DeviceChoice;
#[cfg(feature = "cuda")]
use crate::accel::cuda::survey::Survey;
#[cfg(feature = "wgpu")]
use crate::accel::wgpu::adapters::{Adapter, chosen_adapters, why_no_adapter};
use crate::{Error, Result};

/// A back end, or why it cannot be used and the mend.
type Found = std::result::Result<Backend, String>;

pub(crate) enum Backend {
    Cpu {
        /// Why `auto` did not take the machine's GPU, if it has one.
        gpu_passed_over: Option<String>,
    },
    /// At least one adapter, which the machine's ranks take in turn.
    #[cfg(feature = "wgpu")]
    Wgpu(Vec<Adapter>),
    /// With the count of cards.
    #[cfg(feature = "cuda")]
    Cuda(usize),
}

impl Backend {
    pub fn choose(choice: DeviceChoice) -> Result<Self> {
        let refuse = |name: &str, why: String| {
            Error::Input(format!("cannot use --device {name}: {why}, or use --device cpu"))
        };
        match choice {
            DeviceChoice::Auto => Ok(Self::fastest()),
            DeviceChoice::Cpu => Ok(Self::Cpu { gpu_passed_over: None }),
            DeviceChoice::Wgpu => Self::wgpu().map_err(|why| refuse("wgpu", why)),
            DeviceChoice::Cuda => Self::cuda().map_err(|why| refuse("cuda", why)),
        }
    }

    fn fastest() -> Self {
        let found = Self::cuda().or_else(|_| Self::wgpu());
        let Some(backend) = found.ok().filter(|backend| backend.gpus() > 0) else {
            return Self::Cpu { gpu_passed_over: None };
        };
        #[cfg(feature = "wgpu")]
        if let Self::Wgpu(adapters) = &backend
            && let Some(why) = super::integrated::why_the_cpu_is_better(&adapters[0])
        {
            return Self::Cpu { gpu_passed_over: Some(why) };
        }
        backend
    }

    fn wgpu() -> Found {
        #[cfg(feature = "wgpu")]
        return Some(chosen_adapters())
            .filter(|all| !all.is_empty())
            .map(Self::Wgpu)
            .ok_or_else(why_no_adapter);
        #[cfg(not(feature = "wgpu"))]
        return Err(not_built("wgpu"));
    }

    fn cuda() -> Found {
        #[cfg(feature = "cuda")]
        return Survey::get().devices().map(Self::Cuda);
        #[cfg(not(feature = "cuda"))]
        return Err(not_built("cuda"));
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Cpu { .. } => "cpu",
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) => "wgpu",
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => "cuda",
        }
    }

    /// The count of GPUs that it uses.
    pub fn gpus(&self) -> usize {
        match self {
            Self::Cpu { .. } => 0,
            #[cfg(feature = "wgpu")]
            Self::Wgpu(adapters) => {
                adapters.iter().filter(|adapter| !adapter.is_software()).count()
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(cards) => *cards,
        }
    }

    /// What a user who made `choice` may not expect.
    pub fn caveat(&self, choice: DeviceChoice) -> Option<String> {
        if let Self::Cpu { gpu_passed_over: Some(why) } = self {
            let no_cuda = Self::cuda().err().filter(|_| has_nvidia_driver());
            let no_cuda = no_cuda.map(|why| format!(". CUDA cannot be used: {why}"));
            return Some(format!("using the CPU, since {why}{}", no_cuda.unwrap_or_default()));
        }
        match (choice, self.gpus()) {
            (DeviceChoice::Wgpu, 0) => Some(
                "wgpu has only a software driver here, which is far slower than --device cpu".into(),
            ),
            (DeviceChoice::Auto, _) if has_nvidia_driver() => {
                Self::cuda().err().map(|why| format!("using {}, not CUDA: {why}", self.name()))
            }
            (DeviceChoice::Auto, 0) => Some(
                "using the CPU, as there is no NVIDIA driver and no other GPU; `gradmesh doctor` says more".into(),
            ),
            _ => None,
        }
    }
}

fn has_nvidia_driver() -> bool {
    #[cfg(feature = "cuda")]
    return gradmesh_comms::nvidia::load(gradmesh_comms::nvidia::Library::Driver).is_ok();
    #[cfg(not(feature = "cuda"))]
    return false;
}

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn not_built(feature: &str) -> String {
    format!("gradmesh was built without it; build it with the feature `{feature}`")
}
