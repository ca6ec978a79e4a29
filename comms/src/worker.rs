//! Threads that each run one future, which is how tokio stays inside this crate.

use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Runtime};

use crate::{Error, Result};

/// A thread with a runtime of its own. Dropping it waits for its future.
pub(crate) struct Worker(Option<JoinHandle<()>>);

impl Worker {
    pub fn spawn<F: Future<Output = ()>>(
        name: &str,
        work: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Self> {
        // A runtime must not be dropped inside another, so even a failed start stays off the
        // caller's thread.
        let (report, started) = std::sync::mpsc::sync_channel(1);
        let run = move || match runtime() {
            Ok(runtime) => {
                let _ = report.send(Ok(()));
                runtime.block_on(work());
                // A name lookup cannot be cancelled, and nobody wants its answer any more.
                runtime.shutdown_background();
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        let worker = Self(Some(thread.map_err(|cause| Error::system("start a thread", cause))?));
        started.recv().map_err(|cause| Error::system("start a thread", cause))??;
        Ok(worker)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // A panic has been printed already, and has failed whatever waited on the thread.
            let _ = thread.join();
        }
    }
}

/// Runs `work` to its end. The caller may itself be inside a runtime.
pub(crate) fn block_on<T: Send + 'static, F: Future<Output = Result<T>>>(
    name: &str,
    work: impl FnOnce() -> F + Send + 'static,
) -> Result<T> {
    let (report, outcome) = std::sync::mpsc::sync_channel(1);
    let _worker = Worker::spawn(name, async move || drop(report.send(work().await)))?;
    outcome.recv().map_err(|_| Error::System(format!("the thread {name} panicked")))?
}

fn runtime() -> Result<Runtime> {
    let runtime = Builder::new_current_thread().enable_io().enable_time().build();
    runtime.map_err(|cause| Error::system("start an event loop", crate::open_files::explain(cause)))
}
