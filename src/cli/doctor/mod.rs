//! `gradmesh doctor`.

mod report;
mod sheet;

use std::path::PathBuf;
use std::process::ExitCode;

use gradmesh_comms::{Job, run_local};
use sheet::Sheet;

use crate::accel::{Accelerator, Cpu, host_memory};
use crate::cli::console::say;
use crate::launch::{Backend, DeviceChoice};
use crate::models::{Llama, LlamaConfig};
use crate::parallel::{DeviceMesh, clip_grad_norm};
use crate::units::{bytes, counted};
use crate::{Device, Error, Result, Tensor};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Also run the conformance checks and a benchmark on each device, and write it all to this
    /// file to share. It takes a few minutes
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub(super) fn doctor(options: &Options) -> Result<ExitCode> {
    let mut sheet = Sheet::new(options.report.as_deref())?;
    sheet.line(format!(
        "gradmesh {} on {} {}",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    ))?;
    sheet.section("cpu", processor()?)?;
    sheet.section("cuda", cards())?;
    sheet.section("nccl", nccl())?;
    sheet.section("wgpu", adapters())?;
    // A report is meant for others, who need not know this machine's addresses.
    Sheet::new(None)?.section("network", network())?;
    sheet.section("launcher", [launcher()])?;
    sheet.section("auto", [automatic_choice()?])?;

    let Some(path) = &options.report else { return Ok(ExitCode::SUCCESS) };
    let passed = report::examine_devices(&mut sheet)?;
    say(format!("the report is in {}", path.display()));
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn processor() -> Result<[String; 2]> {
    let cpu = Cpu::new()?;
    let memory = Some(host_memory()).filter(|&known| known < usize::MAX);
    let memory = memory.map(|known| format!(", {} of memory", bytes(known as u64)));
    Ok([format!("{}{}", cpu.name(), memory.unwrap_or_default()), trial(Ok(cpu))])
}

fn automatic_choice() -> Result<String> {
    #[cfg(feature = "wgpu")]
    for adapter in crate::accel::wgpu::adapters::chosen_adapters() {
        crate::launch::integrated::forget_speeds(&adapter);
    }
    let backend = Backend::choose(DeviceChoice::Auto)?;
    let choice = match (&backend, backend.gpus()) {
        (Backend::Cpu { gpu_passed_over: Some(why) }, _) => format!("the CPU, since {why}"),
        (_, 0) => "the CPU, since no GPU can be used".into(),
        (_, gpus) => format!("{}, on {}", backend.name(), counted(gpus, "GPU")),
    };
    Ok(format!("--device auto takes {choice}"))
}

/// The loss and the gradient's norm of a small model, which takes every kernel of a training step.
fn small_step(device: &Device) -> Result<[f32; 2]> {
    let config = r#"{"model_type": "llama", "vocab_size": 128, "hidden_size": 128, "intermediate_size": 128,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}"#;
    let model = Llama::new(&LlamaConfig::from_json(config)?, device)?;
    let ids = Tensor::from_ids(device, &Vec::from_iter(0..48), &[1, 48])?;
    let loss = model.loss(&ids, &ids)?;
    loss.backward()?;
    Ok([loss.item()?, clip_grad_norm(&model.parameters(), 1.0)?])
}

/// Compares it with one thread of the CPU, since a driver that is listed may still not work.
fn trial(accelerator: Result<impl Accelerator>) -> String {
    let both = || -> Result<[[f32; 2]; 2]> {
        Ok([
            small_step(&Device::new(accelerator?))?,
            small_step(&Device::new(Cpu::with_threads(1)?))?,
        ])
    };
    match both() {
        Ok([found, cpus]) if found.iter().zip(cpus).all(|(a, b)| (a / b - 1.0).abs() < 1e-4) => {
            "  works".into()
        }
        Ok([found, cpus]) => {
            format!("  FAILS: a test gave {found:?}, not {cpus:?}; update the driver")
        }
        Err(error) => format!("  FAILS: {error}"),
    }
}

/// Each trial runs only once the lines before it are out, since a driver may crash in it.
#[cfg(feature = "cuda")]
fn cards() -> impl Iterator<Item = String> {
    let survey = crate::accel::cuda::survey::Survey::get();
    let trials = (0..survey.devices().unwrap_or(0))
        .map(|card| format!("{} (card {card})", trial(crate::accel::Cuda::for_local_rank(card))));
    let missing = survey.devices().err().map(|why| format!("missing: {why}"));
    survey.lines().iter().cloned().chain(trials).chain(missing)
}

#[cfg(feature = "cuda")]
fn nccl() -> Vec<String> {
    use gradmesh_comms::nvidia::{Library, Nccl, load};
    let found = Nccl::version().and_then(|version| Ok((version, &load(Library::Nccl)?.path)));
    let (version, path) = match found {
        Ok(found) => found,
        Err(why) => return vec![format!("missing: {why}")],
    };
    // Only starting it shows whether it was built for a newer CUDA than the driver's.
    let started = crate::accel::Cuda::new().ok().map(|cuda| {
        match Nccl::connect(gradmesh_comms::Ring::single(), cuda.compute_stream()) {
            Ok(_) => "  starts".into(),
            Err(error) => format!("  FAILS: {error}; install the NCCL for the driver's CUDA"),
        }
    });
    [format!("{version}, {}", path.display())].into_iter().chain(started).collect()
}

#[cfg(not(feature = "cuda"))]
fn cards() -> Vec<String> {
    nccl()
}

#[cfg(not(feature = "cuda"))]
fn nccl() -> Vec<String> {
    vec!["missing: gradmesh was built without the feature `cuda`".into()]
}

/// Lazy, as [`cards`] is.
#[cfg(feature = "wgpu")]
fn adapters() -> impl Iterator<Item = String> {
    use crate::accel::Wgpu;
    use crate::accel::wgpu::adapters::{Adapter, all_adapters, why_no_adapter};
    use crate::accel::wgpu::budget::Sharers;

    let lines_of = |adapter: Adapter| {
        let description = [adapter.to_string(), format!("  {}", adapter.details())];
        let verdict = move || match adapter.shortcoming() {
            Some(shortcoming) => format!("  unusable: it {shortcoming}"),
            None if !adapter.has_the_wanted_name() => "  not tried, by WGPU_ADAPTER_NAME".into(),
            None => trial(Wgpu::open_shared(&adapter, Sharers::ALONE)),
        };
        description.into_iter().chain(std::iter::once_with(verdict))
    };
    let missing = Backend::choose(DeviceChoice::Wgpu).is_err().then(why_no_adapter);
    all_adapters()
        .into_iter()
        .flat_map(lines_of)
        .chain(missing.map(|why| format!("missing: {why}")))
}

#[cfg(not(feature = "wgpu"))]
fn adapters() -> Vec<String> {
    vec!["missing: gradmesh was built without the feature `wgpu`".into()]
}

fn network() -> Vec<String> {
    let mut lines: Vec<String> = match if_addrs::get_if_addrs() {
        Ok(all) => all.iter().map(|link| format!("{} {}", link.name, link.ip())).collect(),
        Err(cause) => vec![format!("cannot list the interfaces: {cause}")],
    };
    let met = run_local(2, |world| {
        let mesh = DeviceMesh::new(Cpu::with_threads(1)?, world, [("dp", 2)])?;
        mesh.world().barrier()
    });
    lines.push(match met.map_err(Error::from).and_then(|ranks| ranks.into_iter().collect()) {
        Ok(()) => "  tcp works on loopback".into(),
        Err(error) => format!("  tcp FAILS on loopback: {error}"),
    });
    lines
}

fn launcher() -> String {
    match Job::from_env() {
        Ok(None) => "none; --nproc starts the ranks".into(),
        Ok(Some(job)) => format!("rank {} of {}, with {} here", job.rank, job.size, job.local_size),
        Err(error) => format!("FAILS: {error}"),
    }
}
