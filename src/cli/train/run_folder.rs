//! The folder that a run writes, on each of its disks.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Options;
use super::consensus::Consensus;
use super::metrics::METRICS_FILE;
use super::profile::PROFILE_FILE;
use super::record::FINISHED_FILE;
use super::report::REPORT_FILE;
use super::series::{CHECKPOINTS, Series};
use super::source::model_name;
use crate::checkpoint::manifest::MANIFEST_FILE;
use crate::durable::{publish_folder, remove_folder, rename, write_file};
use crate::text_file::is_listed;
use crate::{Error, Result, console};

/// Locked by the disk's keeper, and holding the id of its job.
const LOCK: &str = ".lock";
/// Holds the id of the launch that has started a run here, so that its restarts resume that run.
const LAUNCH: &str = ".launch";
pub(super) const MODEL: &str = "model";
pub(super) const ADAPTER: &str = "adapter";
/// Holds the run that `--overwrite` or a longer run replaces, until the new one has succeeded.
const REPLACED: &str = "replaced";

/// A folder that this job alone writes, for as long as it lives.
pub(super) struct RunFolder {
    path: PathBuf,
    /// One rank on each disk has it, and tidies that disk. Rank 0 is one.
    lock: Option<File>,
    is_resumed: bool,
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    Error::Input(format!("cannot write a run to {}: {cause}; choose another --out", path.display()))
}

impl RunFolder {
    /// Every rank calls it. It changes nothing of an earlier run.
    pub fn claim(
        options: &Options,
        launch_id: Option<&str>,
        consensus: &Consensus,
    ) -> Result<Self> {
        let own_id = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        let first = (consensus.world.rank() == 0).then(|| {
            let path = options.out.clone().map_or_else(|| default_path(options, launch_id), Ok)?;
            Self::lock(path, &own_id).and_then(|own| own.check_is_ours(None).map(|()| own))
        });
        let first = consensus.agree(first.transpose())?;
        let [is_restart] = consensus
            .any([first.as_ref().is_some_and(|own| was_started_by(&own.path, launch_id))])?;
        let told = first.as_ref().map(|own| format!("{own_id} {}", own.path.display()));
        let told = consensus.world.exchange(told.unwrap_or_default().as_bytes())?.swap_remove(0);
        let told = String::from_utf8_lossy(&told);
        let (id, path) = told.split_once(' ').unwrap_or_default();
        let path = || options.out.clone().unwrap_or_else(|| path.into());
        let folder = consensus.agree(first.map_or_else(|| Self::lock(path(), id), Ok))?;
        let folder = Self { is_resumed: options.resume || is_restart, ..folder };
        consensus.agree(folder.check_is_ours(Some(id)))?;
        consensus.agree(folder.check_is_free(options)).map(|()| folder)
    }

    /// On request, or because this job's launcher has started it again.
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Only once every disk has been [prepared](Self::prepare).
    pub fn mark_as_started_by(&self, launch_id: Option<&str>) -> Result<()> {
        launch_id.map_or(Ok(()), |id| write_file(&self.path.join(LAUNCH), id.as_bytes()))
    }

    fn lock(path: PathBuf, id: &str) -> Result<Self> {
        let (has, failed) = (|name| is_listed(&path.join(name)), |cause| unusable(&path, cause));
        let is_a_series = Series::at(&path).steps().is_ok_and(|steps| !steps.is_empty());
        if has(MANIFEST_FILE) && has("shard-00001.safetensors") || is_a_series {
            return Err(Error::Input(format!(
                "{} is within a run; give --out the run's own folder, which holds `checkpoints`",
                path.display()
            )));
        }
        let is_a_run = has(METRICS_FILE) || has(LOCK);
        if !is_a_run
            && (has(MODEL)
                || has(ADAPTER)
                || has(REPLACED)
                || has(CHECKPOINTS) && Series::of_run(&path).is_foreign())
        {
            return Err(Error::Input(format!(
                "{} has a `model`, `adapter`, `checkpoints` or `replaced` that no run wrote; choose another --out",
                path.display()
            )));
        }
        fs::create_dir_all(&path).map_err(failed)?;
        let mut file = File::options();
        let mut file =
            file.create(true).truncate(false).write(true).open(path.join(LOCK)).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Ok(Self { path, lock: None, is_resumed: false });
            }
            // Some network file systems have no locks, which is no reason to refuse a run.
            Err(TryLockError::Error(cause)) => console::note(format!(
                "warning: cannot lock {} ({cause}), so see to it that no other run writes there",
                path.display()
            )),
        }
        file.write_all(id.as_bytes()).and_then(|()| file.sync_data()).map_err(failed)?;
        Ok(Self { path, lock: Some(file), is_resumed: false })
    }

    /// Another rank of the job `id` may be the keeper.
    fn check_is_ours(&self, id: Option<&str>) -> Result<()> {
        // Where locks forbid reading, as on Windows, only rank 0 can tell.
        let holds =
            |id: &str| fs::read(self.path.join(LOCK)).map_or(true, |own| own == id.as_bytes());
        if self.is_keeper() || id.is_some_and(holds) {
            return Ok(());
        }
        Err(self.refusal("is being written by another run; wait for it, or choose another --out"))
    }

    fn check_is_free(&self, options: &Options) -> Result<()> {
        if options.overwrite || self.is_resumed || !self.is_keeper() {
            return Ok(());
        }
        let has_steps = self.path.join(METRICS_FILE).metadata().is_ok_and(|own| own.len() > 0);
        let problem = if is_listed(&self.path.join(self.result_name())) {
            "already holds a run; choose another --out, or pass --overwrite"
        } else if let Some(step) = self.checkpoints().steps()?.last() {
            &format!(
                "already holds an unfinished run; pass --resume to go on from step {step}, or \
                 --overwrite, or choose another --out"
            )
        } else if has_steps {
            "already holds an unfinished run; choose another --out, or pass --overwrite"
        } else {
            return Ok(());
        };
        Err(self.refusal(problem))
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::Input(format!("{} {problem}", self.path.display()))
    }

    pub fn is_keeper(&self) -> bool {
        self.lock.is_some()
    }

    /// Refuses a disk that has no room for `bytes` more, and sets aside what the run replaces: a
    /// model, and with `overwrite` the checkpoints too.
    pub fn prepare(&self, bytes: u64, overwrite: bool) -> Result<()> {
        if !self.is_keeper() {
            return Ok(());
        }
        self.checkpoints().remove_partials()?;
        self.discard_staged()?;
        if let Some(free) = self.free_bytes().filter(|&free| free < bytes) {
            let [needed, free] = [bytes, free].map(console::bytes);
            return Err(self.refusal(&format!(
                "needs {needed} for its export, and its disk has {free} free; make room there, or \
                 move the run to another disk"
            )));
        }
        if !self.is_resumed {
            [PROFILE_FILE, REPORT_FILE]
                .iter()
                .for_each(|name| drop(fs::remove_file(self.path.join(name))));
        }
        let replaced = if overwrite && !self.is_resumed {
            &[MODEL, ADAPTER, CHECKPOINTS][..]
        } else {
            &[MODEL, ADAPTER]
        };
        self.set_aside(replaced).map_err(|cause| unusable(&self.path, cause))
    }

    fn set_aside(&self, names: &[&str]) -> io::Result<()> {
        let held: Vec<_> = names.iter().filter(|name| is_listed(&self.path.join(name))).collect();
        if held.is_empty() {
            return Ok(());
        }
        // A run that was set aside before stays too.
        let (mut aside, mut number) = (self.path.join(REPLACED), 1);
        while [MODEL, ADAPTER, CHECKPOINTS].iter().any(|name| is_listed(&aside.join(name))) {
            number += 1;
            aside = self.path.join(REPLACED).join(number.to_string());
        }
        fs::create_dir_all(&aside)?;
        if is_listed(&self.path.join(METRICS_FILE)) {
            fs::copy(self.path.join(METRICS_FILE), aside.join(METRICS_FILE))?;
        }
        held.into_iter().try_for_each(|name| {
            match rename(self.path.join(name), aside.join(name)) {
                // On a disk with no locks, another rank may have been first.
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
                _ => Ok(()),
            }
        })
    }

    /// `None` on a file system that reports no size.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = fs4::statvfs(&self.path).ok().filter(|disk| disk.total_space() > 0);
        disk.map(|disk| disk.available_space())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that a run here ends with: the model, unless a finished one wrote only the adapter.
    pub fn result_name(&self) -> &'static str {
        if is_listed(&self.path.join(ADAPTER).join(FINISHED_FILE)) { ADAPTER } else { MODEL }
    }

    pub fn checkpoints(&self) -> Series {
        Series::of_run(&self.path)
    }

    fn staged(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.partial"))
    }

    /// An empty folder for the model or the adapter, which [`publish`](Self::publish) then renames.
    pub fn stage(&self, name: &str) -> Result<PathBuf> {
        let staged = self.staged(name);
        fs::create_dir(&staged).map_err(|cause| Error::io("create", &staged, cause))?;
        Ok(staged)
    }

    pub fn discard_staged(&self) -> Result<()> {
        [MODEL, ADAPTER].iter().try_for_each(|name| remove_folder(&self.staged(name)))
    }

    pub fn publish(&self, name: &str) -> Result<PathBuf> {
        publish_folder(&self.staged(name), &self.path.join(name)).map(|()| self.path.join(name))
    }

    pub fn remove_replaced_run(&self) -> Result<()> {
        if self.is_keeper() { remove_folder(&self.path.join(REPLACED)) } else { Ok(()) }
    }
}

fn was_started_by(folder: &Path, launch_id: Option<&str>) -> bool {
    launch_id.is_some_and(|id| fs::read(folder.join(LAUNCH)).is_ok_and(|own| own == id.as_bytes()))
}

/// A new folder under `runs`, named after the model. For `--resume`, the last such that was made.
fn default_path(options: &Options, launch_id: Option<&str>) -> Result<PathBuf> {
    let runs = Path::new("runs");
    fs::create_dir_all(runs).map_err(|cause| unusable(runs, cause))?;
    // A run's own model is in a folder whose name says nothing.
    let model = Path::new(model_name(options.model.as_deref()));
    let named = model.ancestors().filter_map(Path::file_name).find(|name| *name != MODEL);
    let name = named.map_or("run".into(), |name| name.to_string_lossy());
    let numbered = |number: u64| match number {
        1 => runs.join(&*name),
        _ => runs.join(format!("{name}-{number}")),
    };
    let number_of = |entry: io::Result<fs::DirEntry>| {
        let found = entry.ok()?.file_name().into_string().ok()?;
        let ending = found.strip_prefix(&*name)?;
        if ending.is_empty() { Some(1) } else { ending.strip_prefix('-')?.parse::<u32>().ok() }
    };
    let last = runs.read_dir().map_err(|cause| unusable(runs, cause))?.filter_map(number_of).max();
    let folders = runs.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    if let Some(own) = folders.into_iter().find(|path| was_started_by(path, launch_id)) {
        return Ok(own);
    }
    if let Some(last) = last.filter(|_| options.resume) {
        return Ok(numbered(last.into()));
    }
    let mut number = u64::from(last.unwrap_or(0));
    loop {
        number += 1;
        match fs::create_dir(numbered(number)) {
            Ok(()) => return Ok(numbered(number)),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(unusable(&numbered(number), cause)),
        }
    }
}

/// Where `--model` is now, if it was the model of the run that `--overwrite` has set aside.
pub(super) fn moved_model(options: &Options) -> Option<String> {
    let aside = moved(options, Path::new(options.model.as_ref()?), MODEL)?;
    Some(aside.to_string_lossy().into_owned())
}

/// `--adapter`, or where it is now if `--overwrite` has set it aside.
pub(super) fn adapter_folder(options: &Options) -> Option<PathBuf> {
    let given = options.adapter.as_ref()?;
    moved(options, given, ADAPTER).or_else(|| Some(given.clone()))
}

fn moved(options: &Options, given: &Path, name: &str) -> Option<PathBuf> {
    let out = options.out.as_ref()?;
    let aside = out.join(REPLACED).join(name);
    (given == out.join(name) && !is_listed(given) && aside.is_dir()).then_some(aside)
}
