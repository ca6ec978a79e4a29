//! Spreads independent pieces of host work over the cores.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

/// The results in the order of `items`, or the first error in that order.
pub(crate) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    most_threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (next, threads) =
        (AtomicUsize::new(0), std::thread::available_parallelism().map_or(1, usize::from));
    let take_turns = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(indices.map_while(|index| Some((index, work(items.get(index)?)))))
    };
    let mut results = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let helpers =
            Vec::from_iter((1..threads.min(most_threads).min(items.len())).filter_map(start));
        let own = take_turns();
        let theirs = helpers
            .into_iter()
            .map(|helper| helper.join().map_err(|_| Error::Io("a worker thread failed".into())));
        theirs.chain([Ok(own)]).collect::<Result<Vec<_>>>()
    })?
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    results.sort_by_key(|own| own.0);
    results.into_iter().map(|own| own.1).collect()
}
