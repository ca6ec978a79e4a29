//! Runs a kernel's tasks on the calling thread and its helpers.
//!
//! Threads take tasks as they come free, so a result must not depend on which thread ran what.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// About a millisecond: longer than one task, so that the caller seldom has to be woken.
const YIELDS_BEFORE_SLEEP: usize = 2000;

pub(super) struct Threads {
    helpers: Option<ThreadPool>,
}

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        let helpers = (count > 1).then(|| {
            ThreadPoolBuilder::new()
                .num_threads(count - 1)
                .thread_name(|index| format!("gradmesh-cpu-{index}"))
                .build()
                .map_err(|cause| Error::Device(format!("cannot start {count} threads: {cause}")))
        });
        Ok(Self { helpers: helpers.transpose()? })
    }

    pub fn count(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    pub fn each<T>(&self, tasks: impl ExactSizeIterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        self.each_with(std::iter::repeat(()), tasks, |(), task| run(task));
    }

    /// Like [`each`](Self::each), giving every thread one of `states` for all its tasks.
    pub fn each_with<S, T>(
        &self,
        states: impl Iterator<Item = S> + Send,
        tasks: impl ExactSizeIterator<Item = T> + Send,
        run: impl Fn(&mut S, T) + Sync,
    ) {
        fn next<I: Iterator>(items: &Mutex<I>) -> Option<I::Item> {
            items.lock().unwrap_or_else(PoisonError::into_inner).next()
        }
        let workers = self.count().min(tasks.len());
        let (states, tasks) = (Mutex::new(states), Mutex::new(tasks));
        self.run_on(workers, &|| {
            if let Some(mut state) = next(&states) {
                while let Some(task) = next(&tasks) {
                    run(&mut state, task);
                }
            }
        });
    }

    fn run_on(&self, workers: usize, work: &(dyn Fn() + Sync)) {
        let Some(helpers) = self.helpers.as_ref().filter(|_| workers > 1) else {
            return work();
        };
        let running = AtomicUsize::new(workers - 1);
        helpers.in_place_scope(|scope| {
            for _ in 1..workers {
                scope.spawn(|_| {
                    work();
                    running.fetch_sub(1, Ordering::Release);
                });
            }
            work();
            for _ in 0..YIELDS_BEFORE_SLEEP {
                if running.load(Ordering::Acquire) == 0 {
                    break;
                }
                std::thread::yield_now();
            }
        });
    }
}
