//! The lock by which one job alone writes a run's folder, on each of its disks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gradmesh_comms::{Job, notice};

use crate::checkpoint::staging::fresh_id;
use crate::train::consensus::Consensus;
use crate::{Error, Result};

/// Locked by one rank on each disk, and holding the id of its job.
pub(crate) const LOCK_FILE: &str = ".lock";

/// A run's folder, locked for as long as a clone of this lives.
#[derive(Clone)]
pub(crate) struct LockedFolder {
    path: PathBuf,
    /// One rank on each disk holds the lock, and tidies that disk. Rank 0 is one of them.
    lock: Option<Rc<File>>,
}

/// `setting` is the name by which the user chose the folder.
pub(crate) fn unwritable(path: &Path, setting: &str, cause: io::Error) -> Error {
    let path = path.display();
    Error::Input(format!("cannot write a run to {path}: {cause}; choose another {setting}"))
        .with_source(cause)
}

/// The id of this process's launch, if that goes on when a machine is lost.
fn elastic_launch() -> Option<String> {
    Job::from_env().ok()?.filter(|job| job.is_elastic)?.launch_id
}

impl LockedFolder {
    /// Creates the folder if need be. Every rank calls it.
    pub fn claim(path: &Path, setting: &str, consensus: &Consensus) -> Result<Self> {
        let random_id = fresh_id();
        let launch = elastic_launch();
        let job_id =
            consensus.broadcast(&format!("{random_id}{}", launch.as_deref().unwrap_or("")))?;
        let is_rank_0 = consensus.world.rank() == 0;
        let lock = || Self::lock(path, &job_id).map_err(|cause| unwritable(path, setting, cause));
        let in_use = || {
            Error::Input(format!(
                "{} is being written by another run; wait for it, or choose another {setting}",
                path.display()
            ))
        };
        let is_stale = |folder: &Self| {
            launch.as_ref().is_some_and(|launch| folder.is_held_by_lost_machine(&job_id, launch))
        };
        let remove_lock = || drop(fs::remove_file(path.join(LOCK_FILE)));
        let mut folder = consensus.in_turn(is_rank_0, || {
            let mut folder = lock()?;
            if is_rank_0 && is_stale(&folder) {
                remove_lock();
                folder = lock()?;
            }
            if is_rank_0 && !folder.holds_lock() { Err(in_use()) } else { Ok(folder) }
        })?;
        // On any other disk the ranks keep in step, so that none removes a neighbour's new lock.
        let is_stale_here = is_stale(&folder);
        if consensus.any([is_stale_here])? == [true] {
            consensus.agree(Ok(is_stale_here.then(remove_lock)))?;
            folder = consensus.agree(if is_stale_here { lock() } else { Ok(folder) })?;
        }
        consensus.agree(if folder.is_held_by(&job_id) { Ok(folder) } else { Err(in_use()) })
    }

    fn lock(path: &Path, job_id: &str) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let mut options = File::options();
        let mut file =
            options.create(true).truncate(false).write(true).open(path.join(LOCK_FILE))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(Self { path: path.into(), lock: None }),
            // Some network file systems have no locks, which is no reason to refuse a run.
            Err(TryLockError::Error(cause)) => notice::warning(&format!(
                "cannot lock {} ({cause}), so see to it that no other run writes there",
                path.display()
            )),
        }
        file.write_all(job_id.as_bytes())?;
        file.set_len(job_id.len() as u64)?;
        file.sync_data()?;
        Ok(Self { path: path.into(), lock: Some(Rc::new(file)) })
    }

    fn is_held_by(&self, job_id: &str) -> bool {
        // Where locks forbid reading, as on Windows, only rank 0 can tell.
        let names_job = || {
            fs::read(self.path.join(LOCK_FILE)).map_or(true, |holder| holder == job_id.as_bytes())
        };
        self.holds_lock() || names_job()
    }

    /// A frozen machine keeps its lock, though its launch has gone on without it.
    fn is_held_by_lost_machine(&self, job_id: &str, launch: &str) -> bool {
        let holder = || fs::read_to_string(self.path.join(LOCK_FILE)).unwrap_or_default();
        !self.is_held_by(job_id) && holder().ends_with(launch)
    }

    pub fn holds_lock(&self) -> bool {
        self.lock.is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
