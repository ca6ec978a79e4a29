//! Waiting awake for what is a few microseconds away.
//!
//! Waking a thread that sleeps takes longer than a small call does, and each such call would need
//! three wakes: the transfer thread's, its peer's, and the caller's.

use std::time::{Duration, Instant};

/// A call of more bytes is not worth it.
const SMALL_CALL_BYTES: usize = 32 << 10;
const LONGEST: Duration = Duration::from_micros(60);

pub(super) struct Linger(Option<Instant>);

impl Linger {
    /// Starts waiting, on account of a call of `bytes`.
    pub fn for_call(bytes: usize) -> Self {
        Self((bytes <= SMALL_CALL_BYTES).then(|| Instant::now() + LONGEST))
    }

    /// Gives the core to any thread that can use it. False once it is time to sleep instead.
    pub fn goes_on(&mut self) -> bool {
        self.0.take_if(|end| *end < Instant::now());
        self.0.inspect(|_| std::thread::yield_now()).is_some()
    }

    /// What `attempt` gives before that time.
    pub fn on<T>(mut self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            match attempt() {
                None if self.goes_on() => {}
                outcome => return outcome,
            }
        }
    }
}
