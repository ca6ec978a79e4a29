//! Compares the back ends, each at a size that fills it.

use clap::ValueEnum;
use gradmesh::accel::Cpu;
use gradmesh::{DType, Device};

use crate::operations::{Operations, Pass};
use crate::ranking::{Entry, Ranking};
use crate::shape::Shape;
use crate::table::per_second;
use crate::timing::interleaved;
use crate::work::Work;
use crate::{Result, peaks};

const ROUNDS: usize = 11;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    Cpu,
    Wgpu,
    Cuda,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Wgpu => "wgpu",
            Self::Cuda => "cuda",
        }
    }

    pub fn open(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::new(Cpu::new()?)),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(Device::new(gradmesh::accel::Wgpu::new()?)),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(Device::new(gradmesh::accel::Cuda::new()?)),
            #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
            _ => Err(format!("gradmesh was built without the feature `{}`", self.name()).into()),
        }
    }
}

/// The model of the card, as PyTorch names it, in `cuda (MODEL, device 0)` or `wgpu (MODEL on Vulkan)`.
pub fn card_of(device_name: &str) -> &str {
    let inside = |start, end| Some(device_name.strip_prefix(start)?.rsplit_once(end)?.0);
    inside("cuda (", ", device ").or_else(|| inside("wgpu (", " on ")).unwrap_or(device_name)
}

/// Whether the second rank of a job would get a CUDA card of its own.
pub fn has_two_cards() -> bool {
    #[cfg(feature = "cuda")]
    if let [Ok(first), Ok(second)] = [0, 1].map(gradmesh::accel::Cuda::for_local_rank) {
        return Device::new(first).name() != Device::new(second).name();
    }
    false
}

#[derive(Clone, Copy)]
struct Sizes {
    matrix_side: usize,
    images: [usize; 4],
    model: Shape,
}

impl Sizes {
    const TINY: Self = Self { matrix_side: 64, images: [1, 8, 8, 8], model: Shape::TINY };
    const FOR_SOFTWARE: Self = Self {
        matrix_side: 512,
        images: [2, 32, 32, 32],
        model: Shape { width: 256, mlp_width: 704, heads: 4, length: 128, ..Shape::TINY },
    };
    const FOR_A_CPU: Self = Self {
        matrix_side: 2048,
        images: [8, 64, 32, 32],
        model: Shape { vocabulary: 4096, layers: 2, batch: 2, length: 512, ..Shape::SMOLLM2 },
    };
    const FOR_A_GPU: Self = Self {
        matrix_side: 8192,
        images: [64, 128, 56, 56],
        model: Shape { vocabulary: 8192, layers: 1, batch: 4, ..Shape::LLAMA_1B },
    };

    /// Its speed decides, since its name tells too little: a laptop's GPU may be slower than a
    /// server's CPU.
    fn that_fill(device: &Device) -> Result<Self> {
        for (sizes, most_flops) in [(Self::FOR_SOFTWARE, 25e9), (Self::FOR_A_CPU, 3e12)] {
            let operations = Operations { device, dtype: DType::F32, shape: sizes.model };
            let mut product = operations.square_product(sizes.matrix_side)?;
            if product.flops / product.sample()?.min(product.sample()?) < most_flops {
                return Ok(sizes);
            }
        }
        Ok(Self::FOR_A_GPU)
    }
}

/// A device, computing in one dtype.
struct Rival {
    label: String,
    device: Device,
    dtype: DType,
    sizes: Sizes,
    peak: Option<f64>,
}

/// Work, and its size in words.
type Make = fn(Operations, Sizes) -> gradmesh::Result<(Work, String)>;

/// The name by which each is chosen, and its title.
const WORKS: [(&str, &str, Make); 4] = [
    ("matmul", "Matmul", |operations, Sizes { matrix_side: side, .. }| {
        Ok((operations.square_product(side)?, format!("{side}³")))
    }),
    ("convolution", "Convolution 3 × 3, with backward", |operations, Sizes { images, .. }| {
        Ok((operations.convolution(images)?, images.map(|size| size.to_string()).join(" × ")))
    }),
    ("attention", "Causal attention, with backward", |operations, Sizes { model, .. }| {
        let size = format!("{} × {}, {} heads", model.batch, model.length, model.heads);
        Ok((operations.attention(Pass::Both, None)?, size))
    }),
    ("step", "Training step of a Llama", |operations, Sizes { model, .. }| {
        let size = format!("{} × {}, width {}", model.batch, model.length, model.width);
        Ok((operations.training_step()?, size))
    }),
];

fn rivals(ranking: &mut Ranking, small: bool) -> Result<Vec<Rival>> {
    let mut rivals = Vec::new();
    for &backend in Backend::value_variants() {
        let device = match backend.open() {
            Ok(device) => device,
            Err(why) => {
                ranking.notes.push(format!("SKIPPED {}: {why}", backend.name()));
                continue;
            }
        };
        let sizes = if small { Sizes::TINY } else { Sizes::that_fill(&device)? };
        let peak = (backend == Backend::Cpu && !small).then(peaks::cpu_flops);
        let has_bf16 = peak.is_some() && device.name().contains("with BF16");
        let bf16_peak = has_bf16.then(peaks::cpu_bf16_flops).flatten().or(peak);
        let source = match peak.zip(bf16_peak) {
            Some((f32, bf16)) => {
                let [f32, bf16] = [f32, bf16].map(|rate| per_second(rate, "FLOP"));
                format!("of multiply-adds in registers, {f32} in f32 and {bf16} in bf16")
            }
            None => "its own matmul".into(),
        };
        ranking.notes.push(format!("{}: the peak is {source}.", device.name()));
        for (dtype, peak) in [(DType::F32, peak), (DType::BF16, bf16_peak)] {
            let label = format!("{}, {dtype}", backend.name());
            rivals.push(Rival { label, device: device.clone(), dtype, sizes, peak });
        }
    }
    Ok(rivals)
}

pub fn compare(ranking: &mut Ranking, is_chosen: impl Fn(&str) -> bool, small: bool) -> Result<()> {
    let chosen = Vec::from_iter(WORKS.into_iter().filter(|(name, ..)| is_chosen(name)));
    if chosen.is_empty() {
        return Ok(());
    }
    let mut rivals = rivals(ranking, small)?;
    for (name, title, make) in chosen {
        let mut works = Vec::new();
        for &Rival { ref device, dtype, sizes, .. } in &rivals {
            works.push(make(Operations { device, dtype, shape: sizes.model }, sizes)?);
        }
        let rounds = if small { 2 } else { ROUNDS };
        let speeds = interleaved(rounds, &mut works, |(work, _)| Ok(work.flops / work.sample()?))?;
        let mut entries = Vec::new();
        for ((rival, (_, size)), speeds) in rivals.iter_mut().zip(works).zip(speeds) {
            // A GPU does not tell its peak, so its large product stands for that.
            rival.peak = rival.peak.or((name == "matmul").then(|| speeds.median()));
            entries.push(Entry { on: rival.label.clone(), size, speeds, peak: rival.peak });
        }
        ranking.add(title, entries, |speed| per_second(speed, "FLOP"));
    }
    Ok(())
}
