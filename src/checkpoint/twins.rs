//! Writes each shard a second time, on another disk, while the first is being written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Ranks;
use super::boxes::Area;
use super::disks::Disks;
use super::shard::Shard;
use super::shard_writer::{Feed, ShardWriter};
use crate::{Result, Tensor};

/// The second writer of a shard.
#[derive(Clone, Copy)]
pub(super) struct Twin {
    /// The rank whose shard it is.
    pub owner: usize,
    pub writer: usize,
    /// Whether the writer has replicas of all the shard's boxes, so that nothing is sent.
    has_replicas: bool,
}

/// A twin for each of `shards`, which are by their owners, if there are several `disks`. `held` has
/// each rank's box of each tensor. They are in the order in which their values are to travel.
pub(super) fn choose_twins(
    shards: &BTreeMap<usize, Shard>,
    held: &[Vec<Area>],
    disks: &Disks,
) -> Vec<Twin> {
    let (mut twins, mut loads) = (Vec::new(), vec![0; held.len()]);
    for (&owner, shard) in shards {
        let Some(next_disk) = disks.after(owner).next() else { break };
        let has_replicas = |rank: &usize| {
            shard.boxes().iter().all(|stored| held[*rank][stored.tensor] == stored.area)
        };
        let with_replicas = disks.after(owner).find_map(|ranks| {
            ranks.iter().copied().filter(has_replicas).min_by_key(|&rank| loads[rank])
        });
        let in_same_place = next_disk[disks.place_of(owner).1 % next_disk.len()];
        let writer = with_replicas.unwrap_or(in_same_place);
        loads[writer] += shard.value_bytes();
        twins.push(Twin { owner, writer, has_replicas: with_replicas.is_some() });
    }
    // A rank sends or receives, not both at once. So every other rank sends, and then the rest.
    twins.sort_by_key(|twin| {
        let (disk, place) = disks.place_of(twin.owner);
        (disk + place) % 2
    });
    twins
}

/// One rank's part in writing the files of a save.
pub(super) struct Writing<'a> {
    pub ranks: &'a Ranks,
    pub folder: &'a Path,
    pub id: &'a str,
    pub shards: &'a BTreeMap<usize, Shard>,
    pub twins: &'a [Twin],
    /// This rank's box of each tensor.
    pub values: &'a [Tensor],
    /// For all of this rank's copies on the host.
    pub budget_bytes: usize,
}

impl Writing<'_> {
    /// Starts a writer for each shard that this rank writes, and gives them by the shards' owners.
    /// All ranks call it.
    pub fn start(&self) -> Result<BTreeMap<usize, ShardWriter>> {
        let rank = self.ranks.rank();
        let replicated = self.twins.iter().filter(|twin| twin.has_replicas && twin.writer == rank);
        let at_hand = self.shards.contains_key(&rank).then_some(rank).into_iter();
        let started = at_hand.chain(replicated.map(|twin| twin.owner)).map(|owner| {
            let (feed, writer) = self.open(owner)?;
            self.shards[&owner].copy_values(self.values, feed).map(|()| (owner, writer))
        });
        // On NCCL an aborted collective leaves garbage, and only the next call, this one, says so.
        let mut writers: BTreeMap<_, _> = self.ranks.agree(started.collect())?;
        if self.twins.iter().all(|twin| twin.has_replicas) {
            return Ok(writers);
        }
        let sent = || self.twins.iter().filter(|twin| !twin.has_replicas);
        let opened = sent().filter(|twin| twin.writer == rank).map(|twin| self.open(twin.owner));
        let opened: Vec<_> = self.ranks.agree(opened.collect())?;
        let (mut opened, mut outcome) = (opened.into_iter(), Ok(()));
        // All ranks go through all transfers in one order, so none can wait for a later one.
        for twin in sent() {
            if twin.owner == rank {
                self.send(twin.writer)?;
            } else if twin.writer == rank
                && let Some((feed, writer)) = opened.next()
            {
                outcome = outcome.and(self.receive(twin.owner, feed)?);
                writers.insert(twin.owner, writer);
            }
        }
        self.ranks.agree(outcome).map(|()| writers)
    }

    fn path_of(&self, owner: usize) -> PathBuf {
        self.folder.join(format!("shard-{:05}.safetensors", owner + 1))
    }

    fn open(&self, owner: usize) -> Result<(Feed, ShardWriter)> {
        let as_twin = self.twins.iter().filter(|twin| twin.writer == self.ranks.rank()).count();
        let budget_bytes = self.budget_bytes / (1 + as_twin);
        ShardWriter::start(self.path_of(owner), self.id, &self.shards[&owner], budget_bytes)
    }

    fn send(&self, to: usize) -> Result<()> {
        let shard = &self.shards[&self.ranks.rank()];
        let (mut reader, mut chunk) = (shard.reader(self.values), Vec::new());
        shard.chunk_lengths().try_for_each(|len| {
            chunk.resize(len, 0);
            reader.fill(&mut chunk)?;
            self.ranks.send_bytes(&chunk, to)
        })
    }

    /// The inner error is this rank's alone. All bytes are received all the same, as `owner` waits.
    fn receive(&self, owner: usize, feed: Feed) -> Result<Result<()>> {
        let mut outcome = Ok(());
        for len in self.shards[&owner].chunk_lengths() {
            let words = self.ranks.receive_words(len, owner)?;
            let hand_over = |()| feed.hand_over(len, |chunk| words.read_bytes(0, chunk)).map(drop);
            outcome = outcome.and_then(hand_over);
        }
        Ok(outcome)
    }
}
