//! `gradmesh doctor`.

use std::process::ExitCode;

use gradmesh_comms::{Job, run_local};

use crate::accel::{Accelerator, Cpu, host_memory};
use crate::console::{bytes, counted, say};
use crate::launch::{Backend, DeviceChoice};
use crate::{Device, Error, Result, Tensor};

pub(super) fn doctor() -> Result<ExitCode> {
    say(format!(
        "gradmesh {} on {} {}",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    ));
    let cpu = Cpu::new()?;
    let memory = Some(host_memory()).filter(|&known| known < usize::MAX);
    let memory = memory.map(|known| format!(", {} of memory", bytes(known as u64)));
    section("cpu", [format!("{}{}", cpu.name(), memory.unwrap_or_default()), trial(Ok(cpu))]);
    section("wgpu", adapters());
    section("network", network());
    section("launcher", [launcher()]);
    let auto = match Backend::choose(DeviceChoice::Auto)?.gpus() {
        0 => "the CPU, since no GPU was found".into(),
        gpus => format!("wgpu, on {}", counted(gpus, "GPU")),
    };
    section("auto", [format!("--device auto takes {auto}")]);
    Ok(ExitCode::SUCCESS)
}

fn section(title: &str, lines: impl IntoIterator<Item = String>) {
    for (index, line) in lines.into_iter().enumerate() {
        say(format!("{:10}{line}", if index == 0 { title } else { "" }));
    }
}

/// Runs a few kernels, since a driver that is listed may still not work.
fn trial(accelerator: Result<impl Accelerator>) -> String {
    let sum = accelerator.and_then(|accelerator| {
        let ones = Tensor::full(&Device::new(accelerator), 1.0, &[8, 8])?;
        ones.matmul(&ones)?.sum()?.item()
    });
    match sum {
        Ok(512.0) => "  works".into(),
        Ok(sum) => format!("  FAILS: a test gave {sum}, not 512; update the driver"),
        Err(error) => format!("  FAILS: {error}"),
    }
}

#[cfg(feature = "wgpu")]
fn adapters() -> Vec<String> {
    use crate::accel::Wgpu;
    use crate::accel::wgpu::adapters::{all_adapters, why_no_adapter};

    let mut lines = Vec::new();
    for adapter in all_adapters() {
        lines.extend([adapter.to_string(), format!("  {}", adapter.details())]);
        lines.push(match adapter.shortcoming() {
            Some(shortcoming) => format!("  unusable: it {shortcoming}"),
            None => trial(Wgpu::open(&adapter, Default::default())),
        });
    }
    if Backend::choose(DeviceChoice::Wgpu).is_err() {
        lines.push(format!("missing: {}", why_no_adapter()));
    }
    lines
}

#[cfg(not(feature = "wgpu"))]
fn adapters() -> Vec<String> {
    vec!["missing: gradmesh was built without the feature `wgpu`".into()]
}

fn network() -> Vec<String> {
    let mut lines: Vec<String> = match if_addrs::get_if_addrs() {
        Ok(all) => all.iter().map(|own| format!("{} {}", own.name, own.ip())).collect(),
        Err(cause) => vec![format!("cannot list the interfaces: {cause}")],
    };
    let met = run_local(2, |world| {
        let mesh = crate::parallel::DeviceMesh::new(Cpu::with_threads(1)?, world, [("dp", 2)])?;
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
