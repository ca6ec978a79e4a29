//! Benchmarks every back end and transport present, and ends with tables that compare them.

mod collectives;
mod table;
mod work;

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use gradmesh::accel::Cpu;
use gradmesh::{Device, Result};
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
            let mut run = (work.prepare)(device).expect(work.name);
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
    let mut table = Table::new(devices.iter().map(|(backend, device)| (*backend, device.name())));
    for work in work::all() {
        let each = devices.iter().map(|(name, own)| measure(&mut criterion, &work, name, own));
        table.add(&work, each.collect());
    }
    criterion.final_summary();
    print!("{table}");
    // As criterion does, it runs with no filter or with one that its name holds.
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    if words.all(|word| "collectives".contains(&word)) {
        collectives::report();
    }
    Ok(())
}
