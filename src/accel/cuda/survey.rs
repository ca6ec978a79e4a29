//! What this machine has of CUDA. It opens no context, so it takes no memory on any card.

use std::ffi::CStr;
use std::fmt;
use std::sync::OnceLock;

use super::compiler::Nvrtc;
use super::driver::describe;
use super::libraries::cublas;
use super::libraries::driver::{self as sys, CUdevice_attribute, CUresult};

const OLDEST_CUDA: i32 = 12;
/// The oldest card that the kernels are written for.
const OLDEST_CAPABILITY: i32 = 70;

/// A GPU, as the driver describes it.
#[derive(Clone, Debug)]
pub(super) struct Card {
    pub device: sys::CUdevice,
    pub ordinal: i32,
    pub name: String,
    /// 86 for 8.6.
    pub capability: i32,
    pub bytes: usize,
    pub uuid: [u8; 16],
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda ({}, device {})", self.name, self.ordinal)
    }
}

fn require(status: CUresult) -> Result<(), String> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(no_device()),
        _ => Err(format!(
            "NVIDIA's driver does not work: {}; check it with nvidia-smi, and restart the machine \
             if it was just updated",
            describe(status)
        )),
    }
}

fn no_device() -> String {
    match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => format!(
            "NVIDIA's driver shows no GPU with CUDA_VISIBLE_DEVICES={list:?}; change or unset that"
        ),
        Err(_) => "NVIDIA's driver shows no GPU; check with nvidia-smi, and start a container \
                   with `--gpus all`"
            .into(),
    }
}

impl Card {
    fn all() -> Result<Vec<Self>, String> {
        let mut count = 0;
        // SAFETY: the driver is open, and the second call writes one integer.
        unsafe {
            require(sys::cuInit(0)).and_then(|()| require(sys::cuDeviceGetCount(&mut count)))
        }?;
        if count == 0 { Err(no_device()) } else { (0..count).map(Self::new).collect() }
    }

    fn new(ordinal: i32) -> Result<Self, String> {
        use CUdevice_attribute::*;
        let (mut device, mut bytes, mut name) = (0, 0, [0u8; 256]);
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: each call writes one value, or no more bytes than it is told.
        unsafe {
            require(sys::cuDeviceGet(&mut device, ordinal))?;
            require(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            require(sys::cuDeviceTotalMem_v2(&mut bytes, device))?;
            require(sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            require(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })
                .map(|()| value)
        };
        Ok(Self {
            device,
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            bytes,
            uuid: bytemuck::cast(uuid.bytes),
        })
    }

    fn details(&self) -> String {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&self.uuid[part])).join("-");
        let (capability, gib) = (dotted(self.capability), self.bytes as f64 / f64::from(1 << 30));
        let Self { ordinal, name, .. } = self;
        format!("device {ordinal}: {name}, capability {capability}, {gib:.1} GiB, GPU-{uuid}")
    }

    /// What to compile for. A cubin also runs on later cards of its own generation.
    fn architecture(&self, nvrtc: &Nvrtc) -> Result<i32, String> {
        let (capability, known) = (self.capability, nvrtc.architectures.iter().copied());
        let has = format!("{} has compute capability {}", self.name, dotted(capability));
        if capability < OLDEST_CAPABILITY {
            return Err(format!("{has}, and gradmesh needs {}", dotted(OLDEST_CAPABILITY)));
        }
        known
            .clone()
            .filter(|&known| known / 10 == capability / 10 && known <= capability)
            .max()
            .ok_or_else(|| {
                let too_old = known.min().is_some_and(|oldest| capability < oldest);
                let mend = if too_old { "that of CUDA 12 in its place" } else { "a newer one" };
                format!("{has}, which NVRTC {} does not support; install {mend}", nvrtc.version())
            })
    }
}

fn dotted(capability: i32) -> String {
    format!("{}.{}", capability / 10, capability % 10)
}

/// The libraries and cards that were found.
pub(crate) struct Survey {
    lines: Vec<String>,
    usable: Result<(Nvrtc, Vec<(Card, i32)>), String>,
}

impl Survey {
    /// It is made once in a process.
    pub fn get() -> &'static Self {
        static SURVEY: OnceLock<Survey> = OnceLock::new();
        SURVEY.get_or_init(|| {
            let mut lines = Vec::new();
            let usable = look(&mut lines);
            Self { lines, usable }
        })
    }

    /// The count of usable cards, which is at least 1, or why there is none and the mend.
    pub fn devices(&self) -> Result<usize, String> {
        self.usable.as_ref().map(|(_, cards)| cards.len()).map_err(String::clone)
    }

    /// A line for each library and card that was found, up to the first obstacle.
    pub fn lines(&self) -> &[String] {
        &self.lines
    }

    /// The card of a local rank, its compiler, and the architecture to compile for.
    pub(super) fn choose(&self, local_rank: usize) -> Result<(&Card, &Nvrtc, i32), String> {
        let (nvrtc, cards) = self.usable.as_ref().map_err(String::clone)?;
        let (card, architecture) = &cards[local_rank % cards.len()];
        Ok((card, nvrtc, *architecture))
    }
}

fn look(lines: &mut Vec<String>) -> Result<(Nvrtc, Vec<(Card, i32)>), String> {
    let (path, mut version) = (sys::open()?, 0);
    // SAFETY: the driver is open, and it writes one integer.
    require(unsafe { sys::cuDriverGetVersion(&mut version) })?;
    let (major, found) = (version / 1000, format!("{}.{}", version / 1000, version % 1000 / 10));
    lines.push(format!("driver for CUDA {found}: {}", path.display()));
    let too_old = |need: i32| {
        format!("NVIDIA's driver is too old: found one for CUDA {found}, need {need}.0")
    };
    if major < OLDEST_CUDA {
        return Err(format!("{}; update the driver", too_old(OLDEST_CUDA)));
    }
    // Within a major version, any driver runs the cubins and libraries of any toolkit.
    let suits = |library: &str, version: i32| match version {
        ..OLDEST_CUDA => Err(format!(
            "{library} is too old: found version {version}, need {OLDEST_CUDA}; install a newer one"
        )),
        _ if version > major => Err(format!(
            "{} for {library} {version}; update the driver, or install {library} {major}, as in NVIDIA's \
             wheels whose names end in -cu{major}",
            too_old(version)
        )),
        _ => Ok(()),
    };
    let cards = Card::all()?;
    lines.extend(cards.iter().map(Card::details));

    let nvrtc = Nvrtc::open()?;
    lines.push(format!("NVRTC {}: {}", nvrtc.version(), nvrtc.path.display()));
    suits("NVRTC", nvrtc.major)?;
    let path = cublas::open()?;
    let [major, minor, patch] = cublas_version()?;
    lines.push(format!("cuBLAS {major}.{minor}.{patch}: {}", path.display()));
    suits("cuBLAS", major)?;

    let (mut usable, mut obstacle) = (Vec::new(), String::new());
    for card in cards {
        match card.architecture(&nvrtc) {
            Ok(architecture) => usable.push((card, architecture)),
            Err(why) => {
                lines.push(format!("device {} is not used: {why}", card.ordinal));
                obstacle = why;
            }
        }
    }
    if usable.is_empty() { Err(obstacle) } else { Ok((nvrtc, usable)) }
}

fn cublas_version() -> Result<[i32; 3], String> {
    use cublas::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
    let mut version = [0; 3];
    for (part, property) in version.iter_mut().zip([MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]) {
        // SAFETY: cuBLAS is open, and it writes one integer.
        let status = unsafe { cublas::cublasGetProperty(property, part) };
        if status != cublas::cublasStatus_t::CUBLAS_STATUS_SUCCESS {
            return Err(format!("cuBLAS does not give its version ({status:?}); install it again"));
        }
    }
    Ok(version)
}
