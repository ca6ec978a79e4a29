//! The crate as its users see it.

mod buffer;
mod conformance;
#[cfg(all(feature = "nvidia", target_os = "linux"))]
mod cuda;
mod failures;
mod loans;
#[cfg(unix)]
mod processes;

use gradmesh_comms::{Protocol, Ring, run_local_over};

struct Over<const QUIC: bool>;

impl<const QUIC: bool> conformance::Transport for Over<QUIC> {
    type Buffer = buffer::Buffer;
    type Group = Ring;

    fn run<T: Send>(ranks: usize, body: impl Fn(Ring) -> T + Sync) -> Vec<T> {
        run_local_over(PROTOCOLS[usize::from(QUIC)], ranks, body).unwrap()
    }
}

conformance::suite!(tcp, crate::Over<false>);
#[cfg(feature = "quic")]
conformance::suite!(quic, crate::Over<true>);

/// Those that this build has.
const PROTOCOLS: &[Protocol] =
    if cfg!(feature = "quic") { &[Protocol::Tcp, Protocol::Quic] } else { &[Protocol::Tcp] };
