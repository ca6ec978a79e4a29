//! Keeps a checkpoint from taking the final model's room on the disk.

use super::checkpointer::CheckpointSetup;
use super::dir::free_bytes;
use crate::checkpoint::State;
use crate::train::consensus::Consensus;
use crate::units::bytes;
use crate::{Error, Result};

/// The count of disks on which each shard is written, if there are that many.
const COPIES: u64 = 2;

/// About what `checkpoint` will take of a disk. Every rank calls it, also one that has none.
pub(super) fn bytes_on_each_disk(
    checkpoint: Option<&State>,
    setup: &CheckpointSetup,
    consensus: &Consensus,
) -> Result<u64> {
    let holders = consensus.world.exchange(&[u8::from(setup.folder.holds_lock())])?;
    let disks = holders.iter().filter(|holds| holds[..] == [1]).count() as u64;
    let attached: usize = setup.attachments.iter().map(|(_, content)| content.len()).sum();
    Ok(checkpoint.map_or(0, tensor_bytes) * COPIES / disks.max(COPIES) + attached as u64)
}

pub(super) fn check_room(setup: &CheckpointSetup, checkpoint_bytes: u64) -> Result<()> {
    let CheckpointSetup { folder, reserved_bytes, .. } = setup;
    match free_bytes(folder.path()) {
        Some(free) if *reserved_bytes > 0 && free < reserved_bytes + checkpoint_bytes => {
            Err(Error::Io(format!(
                "the disk of {} has {} free, so it would leave no room for the model",
                folder.path().display(),
                bytes(free)
            )))
        }
        _ => Ok(()),
    }
}

/// Over all ranks.
fn tensor_bytes(state: &State) -> u64 {
    match state {
        State::Map(entries) => entries.values().map(tensor_bytes).sum(),
        State::List(items) => items.iter().map(tensor_bytes).sum(),
        State::Tensor(tensor) => {
            (tensor.shape().iter().product::<usize>() * tensor.to_local().dtype().size()) as u64
        }
        _ => 0,
    }
}
