//! The file by which a machine that comes back finds the job's others, and knows not to go on alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::report::{Id, Report, Votes};
use crate::{Error, Result, cache_folder};

/// Launchers of one job that share a cache folder take a file each.
const MOST_FILES: usize = 4096;
const MOST_ENDS: usize = 64;
const LIMIT_BYTES: u64 = 16 << 20;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Memory {
    /// The launcher that wrote it, and those before it on this machine.
    pub launchers: BTreeSet<Id>,
    pub votes: Votes,
    pub addresses: BTreeMap<Id, SocketAddr>,
    /// The lineages of the last jobs that have ended, for a machine that missed their end.
    pub ended: Vec<u64>,
}

impl Memory {
    pub fn of(own: &Report, addresses: BTreeMap<Id, SocketAddr>) -> Self {
        let is_known = |id: &Id| own.votes.generations().any(|known| known.has(*id));
        let earlier = own.machine.predecessors.iter().copied().filter(is_known);
        Self {
            launchers: earlier.chain([own.id()]).collect(),
            votes: own.votes.clone(),
            addresses,
            ended: own.ended.clone(),
        }
    }

    /// Once the job of `own` has ended.
    pub fn of_end(own: &Report) -> Self {
        let lineage = own.votes.established.as_ref().map(|last| last.lineage);
        let ended = lineage.into_iter().chain(own.ended.iter().copied());
        Self { ended: ended.take(MOST_ENDS).collect(), ..Self::default() }
    }

    /// Makes `own` the successor of the launcher that wrote it.
    pub fn pass_on(&self, own: &mut Report) {
        own.votes = Votes { accepted: None, ..self.votes.clone() };
        own.votes.exited.extend(&self.launchers);
        own.ended.clone_from(&self.ended);
        own.machine.predecessors.clone_from(&self.launchers);
    }
}

/// It is locked while it lives, so whoever wrote what it holds has exited.
pub(super) struct Record {
    pub path: PathBuf,
    file: File,
    written: Option<Memory>,
}

fn path_of(job_name: &str, number: usize) -> Option<PathBuf> {
    Some(cache_folder()?.join("jobs").join(format!("{job_name}-{number}.json")))
}

impl Record {
    /// Also gives what the machine's last launcher of this job has left, if that was cut short.
    pub fn open(job_name: &str) -> Result<(Self, Option<Memory>)> {
        let open = |number: usize| -> io::Result<Option<Self>> {
            let path = path_of(job_name, number).ok_or(io::ErrorKind::NotFound)?;
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            match file.try_lock() {
                Ok(()) => Ok(Some(Self { path, file, written: None })),
                Err(fs::TryLockError::WouldBlock) => Ok(None),
                Err(fs::TryLockError::Error(cause)) => Err(cause),
            }
        };
        let record = (0..MOST_FILES).find_map(|number| open(number).transpose());
        let record = record.unwrap_or(Err(io::ErrorKind::ResourceBusy.into())).map_err(unusable)?;
        let text = io::BufReader::new((&record.file).take(LIMIT_BYTES));
        // A new file is empty.
        let memory = serde_json::from_reader(text).ok();
        Ok((record, memory))
    }

    /// Writes in place, which works on a full disk too.
    pub fn write(&mut self, memory: Memory) -> Result<()> {
        if self.written.as_ref() == Some(&memory) {
            return Ok(());
        }
        let text = serde_json::to_vec(self.written.insert(memory)).unwrap_or_default();
        let mut write = || {
            self.file.rewind()?;
            self.file.write_all(&text)?;
            self.file.set_len(text.len() as u64)?;
            self.file.sync_data()
        };
        write().map_err(unusable)
    }

    /// For a job that needs every machine, and so ends whatever had its name before.
    pub fn remove_all(job_name: &str) {
        let paths = (0..MOST_FILES).map_while(|number| path_of(job_name, number));
        paths.take_while(|path| path.exists()).for_each(|path| drop(fs::remove_file(path)));
    }
}

fn unusable(cause: io::Error) -> Error {
    Error::system("note this job's machines in the cache folder (GRADMESH_CACHE_DIR)", cause)
}
