//! Collectives on NCCL, with a GPU for each rank.

mod failures;
mod gpu;
mod one_gpu;
mod rules;
mod streams;
mod waits;

use std::process::Command;
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};

use gradmesh_comms::nvidia::{Library, Nccl, load};
use gradmesh_comms::run_local;
use tempfile::TempDir;

use self::gpu::{Buffer, has_gpus, on_gpu, skip};
use crate::conformance::{self, Transport, results};
use crate::processes::this_test;

/// Jobs that share GPUs can hold up each other's collectives, so one runs at a time.
fn take_gpus() -> MutexGuard<'static, ()> {
    static GPUS: Mutex<()> = Mutex::new(());
    GPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The running test in a shell that hides its death from the launcher, which would end the others.
fn shielded(folder: &TempDir) -> Command {
    let (test, mut shell) = (this_test(folder), Command::new("sh"));
    shell.args(["-c", r#""$@" > /dev/null; true"#, "sh"]).arg(test.get_program());
    shell.args(test.get_args()).envs(test.get_envs().map(|(name, value)| (name, value.unwrap())));
    shell
}

struct OnNccl;

impl Transport for OnNccl {
    type Buffer = Buffer;
    type Group = Nccl;

    // ncclAvg multiplies each rank's floats by 1 / ranks before it adds them.
    const DIVIDES_LAST: bool = false;
    // ncclMax and ncclMin are fmaxf and fminf, which give the operand that is a number.
    const EXTREMES_KEEP_NAN: bool = false;
    // ncclSend keeps its stream until the peer's ncclRecv runs.
    const BUFFERS_SENDS: bool = false;

    fn is_available() -> bool {
        has_gpus(results::MOST_RANKS)
    }

    fn run<T: Send>(ranks: usize, body: impl Fn(Nccl) -> T + Sync) -> Vec<T> {
        let (_gpus, connected) = (take_gpus(), Barrier::new(ranks));
        let rank = |ring: gradmesh_comms::Ring| {
            on_gpu(ring.rank(), |stream| {
                let world = Nccl::connect(ring, stream);
                // Or a failure that the test causes could reach a rank that is still connecting.
                connected.wait();
                body(world.unwrap())
            })
        };
        run_local(ranks, rank).unwrap()
    }
}

conformance::suite!(nccl, crate::cuda::OnNccl);

#[test]
fn one_rank_gives_the_right_values() {
    if has_gpus(1) {
        results::one_rank_gives_the_right_values::<OnNccl>();
    }
}

/// It needs no GPU, so it can run on NVIDIA's own NCCL anywhere.
#[test]
fn the_libraries_have_every_function_that_is_called() {
    for (library, names) in Nccl::symbols() {
        match load(library) {
            Ok(loaded) => loaded.check_symbols(names).unwrap(),
            Err(reason) if std::env::var_os("GRADMESH_REQUIRE_CUDA").is_none() => skip(&reason),
            // Whoever requires CUDA without a driver finds out from the other tests.
            Err(reason) => assert_eq!(library, Library::Driver, "{reason}"),
        }
    }
}
