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
/// each rank's box of each tensor.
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
        if self.sent().next().is_none() {
            return Ok(writers);
        }
        let owners = self.sent().filter(|twin| twin.writer == rank).map(|twin| twin.owner);
        let opened = owners.map(|owner| Ok((owner, self.open(owner)?)));
        let opened: Vec<_> = self.ranks.agree(opened.collect())?;
        let mut feeds = BTreeMap::new();
        for (owner, (feed, writer)) in opened {
            feeds.insert(owner, feed);
            writers.insert(owner, writer);
        }
        self.transfer(feeds).map(|()| writers)
    }

    /// The twins whose values must travel.
    fn sent(&self) -> impl Iterator<Item = &Twin> {
        self.twins.iter().filter(|twin| !twin.has_replicas)
    }

    fn path_of(&self, owner: usize) -> PathBuf {
        self.folder.join(format!("shard-{:05}.safetensors", owner + 1))
    }

    fn open(&self, owner: usize) -> Result<(Feed, ShardWriter)> {
        let as_twin = self.twins.iter().filter(|twin| twin.writer == self.ranks.rank()).count();
        let budget_bytes = self.budget_bytes / (1 + as_twin);
        ShardWriter::start(self.path_of(owner), self.id, &self.shards[&owner], budget_bytes)
    }

    /// Each round moves a chunk of every shard, so that all links are busy in both directions.
    /// `feeds` are for the shards that this rank receives, by their owners.
    fn transfer(&self, feeds: BTreeMap<usize, Feed>) -> Result<()> {
        let Self { ranks, shards, .. } = *self;
        let own = self.sent().find(|twin| twin.owner == ranks.rank());
        let mut reader = own.map(|twin| shards[&twin.owner].reader(self.values));
        let rounds = self.sent().map(|twin| shards[&twin.owner].chunk_lengths().count()).max();
        let (mut chunk, mut handed_over) = (Vec::new(), Ok(()));
        for round in 0..rounds.unwrap_or(0) {
            let len_of = |owner: usize| shards[&owner].chunk_lengths().nth(round);
            let outgoing = own.zip(reader.as_mut()).and_then(|(twin, reader)| {
                chunk.resize(len_of(twin.owner)?, 0);
                let words = reader.fill(&mut chunk).and_then(|()| ranks.words_of(&chunk));
                Some(words.map(|words| (twin.writer, words)))
            });
            let incoming = feeds.keys().filter_map(|&owner| {
                Some(ranks.words_for(len_of(owner)?).map(|words| (owner, words)))
            });
            let prepare = |()| Ok((outgoing.transpose()?, incoming.collect::<Result<Vec<_>>>()?));
            // No rank waits for one that has failed, or sends faster than its twin can write.
            let (outgoing, incoming) = ranks.agree(handed_over.and_then(prepare))?;
            ranks.trade(outgoing.as_ref(), &incoming)?;
            handed_over = incoming.iter().try_for_each(|(owner, words)| {
                let len = len_of(*owner).unwrap_or(0);
                feeds[owner].hand_over(len, |chunk| words.read_bytes(0, chunk)).map(drop)
            });
        }
        ranks.agree(handed_over)
    }
}
