//! The crate as its users see it.

mod buffer;
mod conformance;
#[cfg(all(feature = "nvidia", target_os = "linux"))]
mod cuda;
mod failures;
mod loans;
#[cfg(unix)]
mod processes;
mod read_ahead;
#[cfg(unix)]
mod waits;

use gradmesh_comms::{Protocol, Ring, run_local_over};

struct Over<const PROTOCOL: usize>;

impl<const PROTOCOL: usize> conformance::Transport for Over<PROTOCOL> {
    type Buffer = buffer::Buffer;
    type Group = Ring;

    fn run<T: Send>(ranks: usize, body: impl Fn(Ring) -> T + Sync) -> Vec<T> {
        run_local_over(PROTOCOLS[PROTOCOL], ranks, body).unwrap()
    }
}

conformance::suite!(tcp, crate::Over<0>);
conformance::suite!(shared_memory, crate::Over<1>);
#[cfg(feature = "quic")]
conformance::suite!(quic, crate::Over<2>);

/// Those that this build has.
const PROTOCOLS: &[Protocol] = if cfg!(feature = "quic") {
    &[Protocol::Tcp, Protocol::SharedMemory, Protocol::Quic]
} else {
    &[Protocol::Tcp, Protocol::SharedMemory]
};
