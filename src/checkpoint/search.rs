//! Finds a whole save among what the ranks' disks hold under one checkpoint's name.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Ranks;
use super::fault::Fault;
use super::folder::Folder;
use super::manifest::{Manifest, damaged};
use super::source::{BadCopy, Presence, Source};
use super::staging::UNCONFIRMED_FILE;
use crate::text_file::is_listed;
use crate::{Error, Result};

const MOST_FILES_NAMED: usize = 8;

/// Why a checkpoint cannot be used, from the mildest reason on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Shortfall {
    /// Its save was cut short when only some disks had given it its name.
    Unfinished,
    /// It was saved on several disks, and these ranks have too few of those.
    Incomplete,
    Damaged,
    /// It may be whole: a read failed, or something else did.
    Unknown,
    /// It is not what the caller wants, or of a newer format.
    Refused,
}

pub(crate) struct Unusable {
    pub shortfall: Shortfall,
    pub error: Error,
}

impl From<Error> for Unusable {
    fn from(error: Error) -> Self {
        let shortfall = match error.without_source() {
            Error::Damaged(_) => Shortfall::Damaged,
            other if other.exit_status() == 2 => Shortfall::Refused,
            _ => Shortfall::Unknown,
        };
        Self { shortfall, error }
    }
}

/// What `read` makes of the first save at `path` that is whole. All `ranks` call it, and get the
/// same outcome. Hosts that each saved a step alone hold different saves of it.
pub(crate) fn read_any_save<T>(
    path: &Path,
    ranks: &Ranks,
    mut read: impl FnMut(Rc<Source>) -> Result<T>,
) -> std::result::Result<T, Unusable> {
    let mut search = Search::start(path, ranks)?;
    let mut worst: Option<Unusable> = None;
    for lender in search.lenders() {
        let outcome = search.open(lender).and_then(|save| Ok(ranks.agree(read(Rc::new(save)))?));
        match outcome {
            Err(unusable) if unusable.shortfall < Shortfall::Refused => {
                let earlier = worst.filter(|worst| worst.shortfall >= unusable.shortfall);
                worst = earlier.or(Some(unusable));
            }
            settled => return settled,
        }
    }
    Err(worst.unwrap_or_else(|| damaged(path, "no rank has its manifest").into()))
}

/// A save's id, and a checksum of its list of files, since PyTorch's shards have no id.
type Identity = (String, u32);

/// What a rank finds at the checkpoint's path, from the least telling on.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Finding {
    NoFolder,
    Save(Identity),
    NoManifest,
    ReadError(String),
    Refusal,
}

/// One save's files on one rank's disk.
#[derive(Serialize, Deserialize)]
struct Holdings {
    presence: Presence,
    /// A `1` for each file that is there at its full length.
    files: String,
    /// The files that are there and cannot be used.
    faults: Vec<(usize, Fault)>,
    is_unconfirmed: bool,
}

struct Search<'a> {
    path: &'a Path,
    ranks: &'a Ranks,
    local: Option<Folder>,
    /// For each rank.
    findings: Vec<Finding>,
}

impl<'a> Search<'a> {
    fn start(path: &'a Path, ranks: &'a Ranks) -> Result<Self> {
        let local = Folder::open(path);
        let findings = ranks.gather(match &local {
            Ok(Folder { manifest, .. }) => {
                let files = manifest.files.iter().map(|f| format!("{} {}", f.name, f.bytes));
                let checksum = crc32fast::hash(files.collect::<String>().as_bytes());
                Finding::Save((manifest.id.clone(), checksum))
            }
            Err(Error::Io(problem)) => Finding::ReadError(problem.clone()),
            Err(_) if !path.is_dir() => Finding::NoFolder,
            Err(Error::Input(_)) => Finding::Refusal,
            Err(_) => Finding::NoManifest,
        })?;
        let has_save = findings.iter().any(|finding| matches!(finding, Finding::Save(_)));
        if !has_save || findings.contains(&Finding::Refusal) {
            let tells = findings.iter().max() == findings.get(ranks.rank());
            ranks.agree(local.as_ref().err().filter(|_| tells).cloned().map_or(Ok(()), Err))?;
        }
        Ok(Self { path, ranks, local: local.ok(), findings })
    }

    /// For each save, the first rank that has its manifest.
    fn lenders(&self) -> Vec<usize> {
        let is_first = |&rank: &usize| {
            let finding = &self.findings[rank];
            matches!(finding, Finding::Save(_)) && !self.findings[..rank].contains(finding)
        };
        (0..self.findings.len()).filter(is_first).collect()
    }

    /// The save of `lender`, if each of its files is on some rank's disk.
    fn open(&mut self, lender: usize) -> std::result::Result<Source, Unusable> {
        let folder = self.with_manifest_of(lender)?;
        let all = self.ranks.gather(self.holdings(&folder, lender))?;
        let holders_of = |file: usize| {
            let holds = |rank: &usize| all[*rank].files.as_bytes().get(file) == Some(&b'1');
            (0..all.len()).filter(holds).collect()
        };
        let bad_copies = all.iter().enumerate().flat_map(|(rank, holdings)| {
            holdings.faults.iter().cloned().map(move |(file, fault)| BadCopy { file, rank, fault })
        });
        let source = Source {
            ranks: self.ranks.clone(),
            presence: all.iter().map(|holdings| holdings.presence).collect(),
            holders: (0..folder.manifest.files.len()).map(holders_of).collect(),
            reported: RefCell::default(),
            bad_copies: RefCell::new(bad_copies.collect()),
            folder,
        };
        self.check_is_whole(&source, all.iter().any(|holdings| holdings.is_unconfirmed))?;
        Ok(source)
    }

    fn with_manifest_of(&mut self, lender: usize) -> Result<Folder> {
        let is_everywhere = self.findings.iter().all(|finding| *finding == self.findings[lender]);
        if let Some(folder) = self.local.take_if(|_| is_everywhere) {
            return Ok(folder);
        }
        let lent = self.local.as_ref().filter(|_| self.ranks.rank() == lender);
        let lent = lent.map(|folder| serde_json::to_string(&folder.manifest).unwrap_or_default());
        let json = self.ranks.gather(lent)?.swap_remove(lender).unwrap_or_default();
        let manifest: Manifest =
            serde_json::from_str(&json).map_err(|cause| damaged(self.path, cause))?;
        Ok(Folder::new(self.path, manifest))
    }

    fn holdings(&self, folder: &Folder, lender: usize) -> Holdings {
        let presence = match &self.local {
            _ if self.findings[self.ranks.rank()] == self.findings[lender] => Presence::Same,
            Some(other) => {
                let mut files = 0..other.manifest.files.len();
                Presence::Other { has_every_file: files.all(|file| other.flaw_of(file).is_none()) }
            }
            None => Presence::Unknown,
        };
        // Files beside another save's manifest are that save's.
        let is_ours = !matches!(presence, Presence::Other { .. });
        let (mut files, mut faults) = (String::new(), Vec::new());
        for file in (0..folder.manifest.files.len()).filter(|_| is_ours) {
            let fault = folder.flaw_of(file);
            files.push(if fault.is_none() { '1' } else { '0' });
            let fault = fault.filter(|fault| !matches!(fault, Fault::Missing(_)));
            faults.extend(fault.map(|fault| (file, fault)));
        }
        let is_unconfirmed = is_ours && is_listed(&self.path.join(UNCONFIRMED_FILE));
        Holdings { presence, files, faults, is_unconfirmed }
    }

    fn check_is_whole(
        &self,
        source: &Source,
        is_unconfirmed: bool,
    ) -> std::result::Result<(), Unusable> {
        let faults = Vec::from_iter(source.lost_files().map(|file| source.fault_of(file)));
        if faults.is_empty() {
            return Ok(());
        }
        if let Some(fault) = faults.iter().find(|fault| matches!(fault, Fault::Unreadable(_))) {
            return Err(fault.clone().into_error(self.path).into());
        }
        for (rank, finding) in self.findings.iter().enumerate() {
            if let Finding::ReadError(problem) = finding {
                return Err(Error::Io(format!("on rank {rank}: {problem}")).into());
            }
        }
        let mut named = Vec::from_iter(faults.iter().take(MOST_FILES_NAMED).map(Fault::to_string));
        if faults.len() > named.len() {
            named.push(format!("{} more files are lost", faults.len() - named.len()));
        }
        let (named, disks) = (named.join("; "), source.folder.manifest.disks);
        if disks < 2 || !faults.iter().all(|fault| matches!(fault, Fault::Missing(_))) {
            return Err(damaged(self.path, named).into());
        }
        Err(Unusable {
            shortfall: if is_unconfirmed { Shortfall::Unfinished } else { Shortfall::Incomplete },
            error: Error::Damaged(format!(
                "the checkpoint {} was saved on {disks} disks, and is not whole on those here: {named}",
                self.path.display()
            )),
        })
    }
}
