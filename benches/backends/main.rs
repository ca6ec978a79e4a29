//! Benchmarks every back end and transport present, and ends with a table that compares them.

mod peaks;
mod table;
mod transports;
mod work;

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use gradmesh::accel::Cpu;
use gradmesh::{DType, Device, Result};
use table::Table;
use work::Work;

fn devices() -> Result<Vec<(&'static str, Device)>> {
    let mut devices = vec![("cpu", Device::new(Cpu::new()?))];
    #[cfg(feature = "wgpu")]
    match gradmesh::accel::Wgpu::new() {
        Ok(wgpu) => devices.push(("wgpu", Device::new(wgpu))),
        Err(why) => eprintln!("SKIPPED wgpu: {why}"),
    }
    #[cfg(feature = "cuda")]
    match gradmesh::accel::Cuda::new() {
        Ok(cuda) => devices.push(("cuda", Device::new(cuda))),
        Err(why) => eprintln!("SKIPPED cuda: {why}"),
    }
    Ok(devices)
}

/// Benchmarks `work`, and returns the seconds that a run took in each sample.
fn measure(criterion: &mut Criterion, work: &Work, backend: &str, device: &Device) -> Vec<f64> {
    let mut group = criterion.benchmark_group(work.name);
    group.throughput(Throughput::Elements(work.flops as u64)).sampling_mode(SamplingMode::Flat);
    let (mut samples, mut prepared) = (Vec::new(), None);
    group.bench_function(backend, |bencher| {
        let run = prepared.get_or_insert_with(|| {
            // The first run compiles and tunes.
            let mut run = (work.prepare)(device, work.dtype).expect(work.name);
            run().and_then(|()| device.synchronize()).expect(work.name);
            run
        });
        bencher.iter_custom(|runs| {
            let started = Instant::now();
            (0..runs).try_for_each(|_| run()).and_then(|()| device.synchronize()).expect(work.name);
            let elapsed = started.elapsed();
            samples.push(elapsed.as_secs_f64() / runs as f64);
            elapsed
        });
    });
    group.finish();
    samples
}

fn main() -> Result<()> {
    let mut criterion = (Criterion::default().sample_size(10))
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    let devices = devices()?;
    let (mut table, cpu_peak) = (Table::default(), peaks::cpu_flops());
    for (backend, device) in &devices {
        // A GPU does not tell its peak, so its fastest product stands for that.
        let mut peak = (*backend == "cpu").then_some(cpu_peak);
        let bf16_peak = device.name().contains("with BF16").then(peaks::cpu_bf16_flops).flatten();
        for work in work::all() {
            let mut seconds = measure(&mut criterion, &work, backend, device);
            seconds.sort_by(f64::total_cmp);
            let Some(speed) = seconds.get(seconds.len() / 2).map(|own| work.flops / own) else {
                continue;
            };
            peak = peak.or((work.name == "matmul").then_some(speed));
            let own_peak = bf16_peak.filter(|_| work.dtype == DType::BF16).or(peak);
            table.add_flops(work.description, backend, speed, own_peak);
        }
        let source =
            if *backend == "cpu" { "multiply-adds in registers" } else { "its own matmul" };
        table.notes.extend(peak.map(|own| {
            format!("{}: the peak is {:.0} GFLOP/s, of {source}.", device.name(), own / 1e9)
        }));
        table.notes.extend(bf16_peak.map(|own| {
            format!("In bf16 it is {:.0} GFLOP/s, of `vdpbf16ps` in registers.", own / 1e9)
        }));
    }
    criterion.final_summary();
    // As criterion's do, they run with no filter or with one that their name holds.
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    if words.all(|word| "transports".contains(&word)) {
        transports::measure(&mut table, cpu_peak);
    }
    print!("{table}");
    Ok(())
}
