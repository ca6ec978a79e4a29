//! What a choice of transport means for a job's devices.

#[cfg(feature = "cuda")]
use gradmesh_comms::nvidia::Nccl;
use gradmesh_comms::{Collective, Ring, notice};

use super::CommsChoice;
#[cfg(feature = "cuda")]
use super::{RankProgram, start_program};
use crate::accel::CpuBuffer;
#[cfg(feature = "cuda")]
use crate::accel::Cuda;
use crate::{Error, Result};

/// Whether the ranks are to try NCCL. Every rank calls it, and gets the same answer.
pub(super) fn tries_nccl(choice: CommsChoice, world: &Ring, is_on_cuda: bool) -> Result<bool> {
    let all = Collective::<CpuBuffer>::exchange(world, &[choice as u8, is_on_cuda.into()])?;
    if let Some(rank) = all.iter().position(|other| other.first() != all[0].first()) {
        let problem =
            format!("ranks 0 and {rank} differ in --comms; start every rank with the same");
        return Err(Error::Input(problem));
    }
    let on_cuda = |rank: &Vec<u8>| rank.get(1) == Some(&1);
    match (choice, all.iter().position(|rank| !on_cuda(rank))) {
        (CommsChoice::Tcp | CommsChoice::Quic, _) => Ok(false),
        (_, None) => Ok(choice == CommsChoice::Nccl || world.size() > 1),
        (CommsChoice::Auto, _) if !all.iter().any(on_cuda) => Ok(false),
        (_, Some(rank)) => {
            give_up_nccl(choice, world, &format!("rank {rank} is not on CUDA")).map(|()| false)
        }
    }
}

/// An error if NCCL was asked for, and else a note.
fn give_up_nccl(choice: CommsChoice, world: &Ring, why: &str) -> Result<()> {
    if choice == CommsChoice::Nccl {
        return Err(Error::Input(format!(
            "cannot use --comms nccl: {why}; --comms tcp works without it"
        )));
    }
    if world.rank() == 0 {
        notice::note(&format!("note: using the ring, which is slower than NCCL: {why}"));
    }
    Ok(())
}

#[cfg(feature = "cuda")]
pub(super) fn run_on_cuda(
    choice: CommsChoice,
    cuda: Cuda,
    world: Ring,
    program: impl RankProgram,
) -> Result<()> {
    let stream = cuda.compute_stream();
    if tries_nccl(choice, &world, true)? {
        match Nccl::obstacle(&world, Some(&stream))? {
            None => return start_program(program, cuda, Nccl::connect(world, stream)?),
            Some(why) => give_up_nccl(choice, &world, &why)?,
        }
    }
    start_program(program, cuda, world)
}
