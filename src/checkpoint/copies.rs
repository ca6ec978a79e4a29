//! Copies a checkpoint's files between disks, so that none is on one disk alone.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use super::Ranks;
use super::disks::Disks;
use super::fault::Fault;
use super::folder::Folder;
use super::manifest::{MANIFEST_FILE, Manifest};
use super::shard::CHUNK_BYTES;
use super::source::{Presence, Source};
use super::staging::{INCOMPLETE, Staging, confirm, fresh_id};
use crate::durable::{rename, replace_file, sync_folder};
use crate::safetensors_file::read_exact_at;
use crate::text_file::is_listed;
use crate::{Error, Result};

/// A file that one rank sends to a rank on another disk.
pub(super) struct Delivery {
    /// An index into the manifest's files.
    pub file: usize,
    pub giver: usize,
    pub taker: usize,
}

/// Copies files of `manifest` from the folder `from` to the folder `to`, each as its rank sees
/// them. A copy is synced, and checked against every checksum. All `ranks` call it.
pub(super) fn deliver(
    deliveries: &[Delivery],
    manifest: &Manifest,
    [from, to]: [&Path; 2],
    ranks: &Ranks,
) -> Result<()> {
    let (mut outcome, mut taken) = (Ok(()), Vec::new());
    // All ranks go through all transfers in one order, so none can wait for a later one.
    for &Delivery { file, giver, taker } in deliveries {
        let (name, len) = (&manifest.files[file].name, manifest.files[file].bytes);
        if ranks.rank() == giver {
            outcome = outcome.and(give(&from.join(name), len, taker, ranks)?);
        } else if ranks.rank() == taker {
            outcome = outcome.and(take(&to.join(name), len, giver, ranks)?);
            taken.push(file);
        }
    }
    ranks.agree(outcome)?;
    let check = || {
        let faults = Folder::new(to, manifest.clone()).faults_among(&taken);
        let unlike = |fault: &Fault| Error::io("make a copy in", to, fault);
        faults.first().map(unlike).map_or(Ok(()), Err)
    };
    ranks.agree(if taken.is_empty() { Ok(()) } else { check() })
}

/// The start and the length of each chunk of a file of `len` bytes.
fn chunks(len: u64) -> impl Iterator<Item = (u64, usize)> {
    let starts = (0..len).step_by(CHUNK_BYTES);
    starts.map(move |start| (start, (len - start).min(CHUNK_BYTES as u64) as usize))
}

/// The inner error is a failed read. The bytes are sent all the same, as the taker waits.
fn give(path: &Path, len: u64, taker: usize, ranks: &Ranks) -> Result<Result<()>> {
    let (mut file, mut chunk) = (File::open(path), Vec::new());
    for (start, len) in chunks(len) {
        chunk.resize(len, 0);
        file = file.and_then(|file| read_exact_at(&file, &mut chunk, start).map(|()| file));
        ranks.send_bytes(&chunk, taker)?;
    }
    Ok(file.map(drop).map_err(|cause| Error::io("read", path, cause)))
}

/// The inner error is a failed write. The bytes are received all the same, as the giver waits.
fn take(path: &Path, len: u64, giver: usize, ranks: &Ranks) -> Result<Result<()>> {
    let mut file = File::create(path);
    for (_, len) in chunks(len) {
        let chunk = ranks.receive_bytes(len, giver)?;
        file = file.and_then(|mut file| file.write_all(&chunk).map(|()| file));
    }
    Ok(file.and_then(|file| file.sync_all()).map_err(|cause| Error::io("write", path, cause)))
}

impl Source {
    /// Gives the next disk a copy of each file that only one disk has. All ranks call it, and get
    /// the same outcome.
    pub(crate) fn keep_on_two_disks(&self) -> Result<()> {
        let (Folder { path, manifest, .. }, ranks) = (&self.folder, &self.ranks);
        confirm(path);
        let is_everywhere = self.presence.iter().all(|&presence| presence == Presence::Same)
            && self.bad_copies.borrow().is_empty()
            && self.holders.iter().all(|holders| holders.len() == ranks.size());
        if is_everywhere || self.presence.contains(&Presence::Other { has_every_file: true }) {
            return Ok(());
        }
        let id = ranks.gather(fresh_id())?.swap_remove(0);
        let mut staging = Staging::to_add_to(path, &id);
        ranks.agree(staging.create())?;
        let deliveries = self.missing_copies(&Disks::find(&staging, ranks)?);
        deliver(&deliveries, manifest, [path, &staging.path], ranks)?;
        let taken = deliveries.iter().filter(|delivery| delivery.taker == ranks.rank());
        let names = Vec::from_iter(taken.map(|taken| manifest.files[taken.file].name.as_str()));
        ranks.agree(if names.is_empty() { Ok(()) } else { self.adopt(&staging, &names, &id) })
    }

    fn missing_copies(&self, disks: &Disks) -> Vec<Delivery> {
        let (mut deliveries, bad_copies) = (Vec::new(), self.bad_copies.borrow());
        for (file, holders) in self.holders.iter().enumerate() {
            let is_good = |rank: &usize| {
                holders.binary_search(rank).is_ok()
                    && !bad_copies.iter().any(|bad| (bad.file, bad.rank) == (file, *rank))
            };
            let has_it = |ranks: &&[usize]| {
                self.presence[ranks[0]] == Presence::Same && ranks.iter().all(is_good)
            };
            let safe_on = Vec::from_iter(disks.all().filter(has_it));
            let giver = safe_on.first().map(|ranks| ranks[0]);
            let Some(giver) = giver.or(holders.iter().copied().find(is_good)) else { continue };
            let takers = disks.after(giver).take(usize::from(safe_on.len() < 2));
            deliveries.extend(takers.map(|ranks| Delivery { file, giver, taker: ranks[0] }));
        }
        deliveries
    }

    /// Moves the files of `names` from `staging` into this disk's folder of the checkpoint.
    fn adopt(&self, staging: &Staging, names: &[&str], id: &str) -> Result<()> {
        let (Folder { path, manifest, .. }, presence) =
            (&self.folder, self.presence[self.ranks.rank()]);
        let moved = |from: &Path, to: &Path| {
            rename(from, to).map_err(|cause| Error::io("rename", from, cause))
        };
        if matches!(presence, Presence::Other { .. }) {
            moved(path, &path.with_extension(format!("{INCOMPLETE}-{id}")))?;
        }
        if !is_listed(path) || fs::remove_dir(path).is_ok() {
            staging.write(MANIFEST_FILE, manifest.encode()?.as_bytes())?;
            return staging.publish();
        }
        names.iter().try_for_each(|name| moved(&staging.path.join(name), &path.join(name)))?;
        if presence == Presence::Unknown {
            replace_file(&path.join(MANIFEST_FILE), manifest.encode()?.as_bytes())?;
        }
        sync_folder(path)
    }
}
