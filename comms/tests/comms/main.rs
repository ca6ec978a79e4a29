//! The crate as its users see it.

mod buffer;
mod conformance;
#[cfg(all(feature = "nvidia", target_os = "linux"))]
mod cuda;
mod failures;
mod loans;
#[cfg(unix)]
mod processes;

use gradmesh_comms::{Ring, run_local};

struct Tcp;

impl conformance::Transport for Tcp {
    type Buffer = buffer::Buffer;
    type Group = Ring;

    fn run<T: Send>(ranks: usize, body: impl Fn(Ring) -> T + Sync) -> Vec<T> {
        run_local(ranks, body).unwrap()
    }
}

conformance::suite!(tcp, crate::Tcp);
