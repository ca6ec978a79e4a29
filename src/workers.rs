//! Spreads independent pieces of host work over the cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;

use crate::{Error, Result};

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn worker_failed() -> Error {
    Error::Io("a worker thread failed".into())
}

/// The results in the order of `items`, or the first error in that order.
pub(crate) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    most_threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (next, threads) = (AtomicUsize::new(0), cores());
    let take_turns = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(indices.map_while(|index| Some((index, work(items.get(index)?)))))
    };
    let mut results = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let helpers =
            Vec::from_iter((1..threads.min(most_threads).min(items.len())).filter_map(start));
        let own = take_turns();
        let theirs = helpers.into_iter().map(|helper| helper.join().map_err(|_| worker_failed()));
        theirs.chain([Ok(own)]).collect::<Result<Vec<_>>>()
    })?
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    results.sort_by_key(|own| own.0);
    results.into_iter().map(|own| own.1).collect()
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
            std::thread::Builder::new().spawn_scoped(scope, send_all).ok().map(|_| receiver)
        };
        // Dropping these, before the scope waits, ends the threads.
        let receivers = Vec::from_iter((0..threads).map(start));
        items.iter().zip(receivers.iter().cycle()).try_for_each(|(item, receiver)| {
            consume(match receiver {
                Some(receiver) => receiver.recv().map_err(|_| worker_failed())??,
                // The system refused that thread.
                None => work(item)?,
            })
        })
    })
}

#[cfg(test)]
mod tests {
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
