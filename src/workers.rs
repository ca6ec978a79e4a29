//! Spreads independent pieces of host work over the cores.

use std::sync::mpsc::sync_channel;

use rayon::prelude::*;
use rayon::{ThreadBuilder, ThreadPoolBuilder};

use crate::{Error, Result};

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn worker_failed() -> Error {
    Error::Io("a worker thread failed".into())
}

/// Runs `work` on each item. Returns the results in the order of `items`, or the first error.
///
/// A thread that waits for another rayon pool, such as the CPU back end's, starts other items
/// meanwhile. So `work` must not hold a lock or thread-local state across such a wait.
pub(crate) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    max_threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let threads = cores().min(max_threads).min(items.len());
    if threads > 1 {
        // Items differ in cost, so each is a task. Rayon's collection into a `Result` would
        // give any of the errors, not the first.
        let run_all = || items.par_iter().with_max_len(1).map(&work).collect::<Vec<_>>();
        // The global pool has no limit per call, and panics if its threads cannot start.
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        if let Ok(results) = builder.build_scoped(ThreadBuilder::run, |pool| pool.install(run_all))
        {
            return results.into_iter().collect();
        }
    }
    // One thread is enough, or the system refused more.
    items.iter().map(work).collect()
}

/// Gives `consume` the results in the order of `items`, on this thread, while `threads` others work
/// ahead by at most two results each. It ends at the first error.
pub(crate) fn pipeline<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
    mut consume: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let (threads, work) = (threads.min(items.len()), &work);
    if threads < 2 {
        return items.iter().try_for_each(|item| consume(work(item)?));
    }
    std::thread::scope(|scope| {
        let start = |first| {
            let (sender, receiver) = sync_channel(1);
            let mut results = items.iter().skip(first).step_by(threads).map(work);
            let send_all = move || results.try_for_each(|result| sender.send(result)).is_ok();
            std::thread::Builder::new().spawn_scoped(scope, send_all).ok()?;
            Some(receiver)
        };
        // Dropping the receivers, before the scope waits, ends the threads.
        let receivers = Vec::from_iter((0..threads).map(start));
        for (item, receiver) in items.iter().zip(receivers.iter().cycle()) {
            let result = match receiver {
                Some(receiver) => receiver.recv().map_err(|_| worker_failed())?,
                // The system refused that thread.
                None => work(item),
            };
            consume(result?)?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn a_pipeline_keeps_the_order_and_ends_at_the_first_error() {
        let items = Vec::from_iter(0..1000);
        for threads in [1, 3, 7] {
            let (worked, mut seen) = (AtomicUsize::new(0), Vec::new());
            let work = |&item: &usize| {
                worked.fetch_add(1, Ordering::Relaxed);
                if item < 50 { Ok(item) } else { Err(Error::Io(item.to_string())) }
            };
            let outcome = pipeline(&items, threads, work, |item| {
                seen.push(item);
                Ok(())
            });
            assert_eq!((outcome.unwrap_err().to_string(), &seen[..]), ("50".into(), &items[..50]));
            assert!(worked.into_inner() <= 51 + 2 * threads);
        }
    }
}
