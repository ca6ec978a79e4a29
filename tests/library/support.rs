//! What all these tests share.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::nn::{Layer, Module, Param};
use gradmesh::parallel::DeviceMesh;
use gradmesh::{Device, Result};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

pub fn cpu() -> Device {
    Device::new(Cpu::with_threads(1).unwrap())
}

/// A file or folder of `tests/reference`.
pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(name)
}

/// Runs `body` on every rank of a mesh of CPUs, and gives the results in rank order.
pub fn on_mesh<T: Send>(
    shape: &[(&str, usize)],
    body: impl Fn(&DeviceMesh) -> Result<T> + Sync,
) -> Vec<T> {
    let ranks = shape.iter().map(|(_, size)| size).product();
    let results = run_local(ranks, |world| {
        body(&DeviceMesh::new(Cpu::with_threads(1)?, world, shape.iter().copied())?)
    });
    results.unwrap().into_iter().map(|result| result.unwrap()).collect()
}

/// Each value is within `tolerance` of the expected one, as a share of the largest expected or 1.
#[track_caller]
pub fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len(), "{what}: the lengths differ");
    let scale = expected.iter().fold(1.0, |scale: f32, value| scale.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = found == expected || (found - expected).abs() <= tolerance * scale;
        assert!(close, "{what}: element {index} is {found}, not {expected}");
    }
}

/// `result` is an error whose message holds all of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.expect_err("it should have failed").to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// Every parameter's whole gradient, one after another. Every rank calls it.
pub fn gradients<M: Module + ?Sized>(model: &Layer<M>) -> Result<Vec<f32>> {
    let each =
        |param: &Param| param.full_grad()?.map_or(Ok(Vec::new()), |gradient| gradient.to_vec());
    Ok(model.parameters().iter().map(each).collect::<Result<Vec<_>>>()?.concat())
}

/// Every buffer's values, one after another.
pub fn buffer_values<M: Module + ?Sized>(model: &Layer<M>) -> Result<Vec<f32>> {
    let each = model.named_buffers().into_iter().map(|(_, buffer)| buffer.value()?.to_vec());
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// The result of `work`, and the warnings that it gave on this thread, one on each line.
pub fn with_warnings<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, String)> {
    // While it knows only one subscriber, `tracing` lets a thread with none disable an event for all.
    let _second = Dispatch::new(NoSubscriber::default());
    let warnings = Arc::new(Warnings::default());
    let result = tracing::subscriber::with_default(warnings.clone(), work)?;
    Ok((result, warnings.0.lock().unwrap().join("\n")))
}

#[derive(Default)]
struct Warnings(Mutex<Vec<String>>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        let mut lines = self.0.lock().unwrap();
        event.record(&mut |_: &Field, text: &dyn Debug| lines.push(format!("{text:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
