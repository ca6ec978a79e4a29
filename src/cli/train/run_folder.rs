//! The folder that a run writes, on each of its disks.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::auto::LayoutRecord;
use super::files::{
    ADAPTER, FLAGS_FILE, LAYOUT_FILE, METRICS_FILE, MODEL, REPLACED, REPORT_FILE, RUNS,
};
use super::finished::FINISHED_FILE;
use super::options::Options;
use super::rank::Rank;
use crate::checkpoint::manifest::MANIFEST_FILE;
use crate::durable::{publish_folder, remove_folder, rename, write_file};
use crate::text_file::is_listed;
use crate::train::{
    CHECKPOINTS, CheckpointDir, LOCK_FILE, LockedFolder, PROFILE_FILE, free_bytes, unwritable,
};
use crate::{Error, Result, units};

/// Holds the id of the launch that has started a run here, so that its restarts resume that run.
const LAUNCH: &str = ".launch";

/// A folder that this job alone writes, for as long as it lives.
pub(super) struct RunFolder {
    locked: LockedFolder,
    is_resumed: bool,
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    unwritable(path, "--out", cause)
}

impl RunFolder {
    /// Every rank calls it. It changes nothing of an earlier run.
    pub fn claim(rank: &Rank) -> Result<Self> {
        let Rank { options, consensus, .. } = rank;
        let chosen = match &rank.out {
            None if rank.is_rank_0() => default_path(options, rank.launch_id()),
            given => Ok(given.clone().unwrap_or_default()),
        };
        let chosen = consensus.agree(chosen)?;
        let path_on_rank_0 = consensus.broadcast(&chosen.to_string_lossy())?;
        let path = rank.out.clone().unwrap_or(path_on_rank_0.into());
        consensus.agree(check_holds_no_foreign_files(&path))?;
        let locked = LockedFolder::claim(&path, "--out", consensus)?;
        let [is_restart] =
            consensus.any([rank.is_rank_0() && was_started_by(&path, rank.launch_id())])?;
        let folder = Self { locked, is_resumed: options.resume || is_restart };
        consensus.agree(folder.check_is_free(options)).map(|()| folder)
    }

    pub fn locked(&self) -> LockedFolder {
        self.locked.clone()
    }

    /// On request, or because this job's launcher has started it again.
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Only once every disk has been [prepared](Self::prepare).
    pub fn mark_as_started_by(&self, launch_id: Option<&str>) -> Result<()> {
        let launch_id = launch_id.filter(|_| self.locked.holds_lock());
        launch_id.map_or(Ok(()), |id| write_file(&self.path().join(LAUNCH), id.as_bytes()))
    }

    /// Writes the run's flags to each of its disks.
    pub fn store_flags(&self, options: &Options) -> Result<()> {
        if self.locked.holds_lock() { options.run_flags.write(self.path()) } else { Ok(()) }
    }

    /// Writes what timing chose to each of the run's disks. A new run drops an older one's record.
    pub fn store_layout(&self, record: Option<&LayoutRecord>) -> Result<()> {
        match record {
            _ if !self.locked.holds_lock() => {}
            Some(record) => record.write(self.path())?,
            None if self.is_resumed => {}
            None => drop(fs::remove_file(self.path().join(LAYOUT_FILE))),
        }
        Ok(())
    }

    fn check_is_free(&self, options: &Options) -> Result<()> {
        if options.overwrite || self.is_resumed || !self.locked.holds_lock() {
            return Ok(());
        }
        let has_steps = self.path().join(METRICS_FILE).metadata().is_ok_and(|file| file.len() > 0);
        let problem = if is_listed(&self.path().join(self.result_name())) {
            "already holds a run; choose another --out, or pass --overwrite"
        } else if let Some(step) = self.checkpoints().steps()?.last() {
            &format!(
                "already holds an unfinished run; pass --resume to continue from step {step}, or \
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
        Error::Input(format!("{} {problem}", self.path().display()))
    }

    /// Refuses a disk that has no room for `bytes` more, and sets aside what the run replaces: a
    /// model, and with `overwrite` the checkpoints too.
    pub fn prepare(&self, bytes: u64, overwrite: bool) -> Result<()> {
        if !self.locked.holds_lock() {
            return Ok(());
        }
        self.checkpoints().remove_partials()?;
        self.discard_staged()?;
        if let Some(free) = free_bytes(self.path()).filter(|&free| free < bytes) {
            let [needed, free] = [bytes, free].map(units::bytes);
            return Err(self.refusal(&format!(
                "needs {needed} for its export, and its disk has {free} free; make room there, or \
                 move the run to another disk"
            )));
        }
        if !self.is_resumed {
            [PROFILE_FILE, REPORT_FILE]
                .iter()
                .for_each(|name| drop(fs::remove_file(self.path().join(name))));
        }
        let replaced = if overwrite && !self.is_resumed {
            &[MODEL, ADAPTER, CHECKPOINTS][..]
        } else {
            &[MODEL, ADAPTER]
        };
        self.set_aside(replaced).map_err(|cause| unusable(self.path(), cause))
    }

    /// For a new run that may leave this disk out. Afterwards it has only that run's flags, so that
    /// a resume takes nothing of an older run for its own.
    pub fn keep_only_flags(&self, options: &Options) -> Result<()> {
        if !self.locked.holds_lock() {
            return Ok(());
        }
        self.prepare(0, options.overwrite)?;
        for file in [METRICS_FILE, LAYOUT_FILE] {
            fs::remove_file(self.path().join(file)).ok();
        }
        self.store_flags(options)
    }

    fn set_aside(&self, names: &[&str]) -> io::Result<()> {
        let held: Vec<_> = names.iter().filter(|name| is_listed(&self.path().join(name))).collect();
        if held.is_empty() {
            return Ok(());
        }
        // A run that was set aside before stays too.
        let (mut aside, mut number) = (self.path().join(REPLACED), 1);
        while [MODEL, ADAPTER, CHECKPOINTS].iter().any(|name| is_listed(&aside.join(name))) {
            number += 1;
            aside = self.path().join(REPLACED).join(number.to_string());
        }
        fs::create_dir_all(&aside)?;
        for file in [METRICS_FILE, FLAGS_FILE, LAYOUT_FILE] {
            if is_listed(&self.path().join(file)) {
                fs::copy(self.path().join(file), aside.join(file))?;
            }
        }
        held.into_iter().try_for_each(|name| {
            match rename(self.path().join(name), aside.join(name)) {
                // On a disk with no locks, another rank may have been first.
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
                _ => Ok(()),
            }
        })
    }

    pub fn path(&self) -> &Path {
        self.locked.path()
    }

    /// The folder that a run here ends with: the model, unless a finished one wrote only the adapter.
    pub fn result_name(&self) -> &'static str {
        if is_listed(&self.path().join(ADAPTER).join(FINISHED_FILE)) { ADAPTER } else { MODEL }
    }

    pub fn checkpoints(&self) -> CheckpointDir {
        CheckpointDir::of_run(self.path())
    }

    fn staged(&self, name: &str) -> PathBuf {
        self.path().join(format!("{name}.partial"))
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
        publish_folder(&self.staged(name), &self.path().join(name)).map(|()| self.path().join(name))
    }

    pub fn remove_replaced_run(&self) -> Result<()> {
        if self.locked.holds_lock() { remove_folder(&self.path().join(REPLACED)) } else { Ok(()) }
    }
}

fn check_holds_no_foreign_files(path: &Path) -> Result<()> {
    let has = |name| is_listed(&path.join(name));
    let holds_checkpoints = CheckpointDir::at(path).steps().is_ok_and(|steps| !steps.is_empty());
    if has(MANIFEST_FILE) && has("shard-00001.safetensors") || holds_checkpoints {
        return Err(Error::Input(format!(
            "{} is within a run; give --out the run's own folder, which holds `checkpoints`",
            path.display()
        )));
    }
    let is_a_run = has(METRICS_FILE) || has(LOCK_FILE);
    let has_foreign_checkpoints = || has(CHECKPOINTS) && CheckpointDir::of_run(path).is_foreign();
    if !is_a_run && ([MODEL, ADAPTER, REPLACED].into_iter().any(has) || has_foreign_checkpoints()) {
        return Err(Error::Input(format!(
            "{} has a `model`, `adapter`, `checkpoints` or `replaced` that no run wrote; choose another --out",
            path.display()
        )));
    }
    Ok(())
}

fn was_started_by(folder: &Path, launch_id: Option<&str>) -> bool {
    launch_id
        .is_some_and(|id| fs::read(folder.join(LAUNCH)).is_ok_and(|stored| stored == id.as_bytes()))
}

/// The folders under `runs` that are named after a model.
struct DefaultFolders(String);

impl DefaultFolders {
    fn of(options: &Options) -> Self {
        // A run's own model is in a folder whose name says nothing.
        let model = Path::new(options.model_name());
        let named = model.ancestors().filter_map(Path::file_name).find(|name| *name != MODEL);
        Self(named.map_or("run".into(), |name| name.to_string_lossy().into()))
    }

    fn numbered(&self, number: u64) -> PathBuf {
        let Self(name) = self;
        Path::new(RUNS).join(if number == 1 { name.clone() } else { format!("{name}-{number}") })
    }

    fn last_number(&self) -> io::Result<Option<u32>> {
        let number_of = |entry: io::Result<fs::DirEntry>| {
            let found = entry.ok()?.file_name().into_string().ok()?;
            let ending = found.strip_prefix(&self.0)?;
            if ending.is_empty() { Some(1) } else { ending.strip_prefix('-')?.parse().ok() }
        };
        Ok(Path::new(RUNS).read_dir()?.filter_map(number_of).max())
    }
}

/// The folder that `--resume` continues if there is no `--out`.
pub(super) fn last_default_path(options: &Options) -> Option<PathBuf> {
    let folders = DefaultFolders::of(options);
    Some(folders.numbered(folders.last_number().ok()??.into()))
}

fn default_path_started_by(launch_id: Option<&str>) -> Option<PathBuf> {
    let mut folders = Path::new(RUNS).read_dir().ok()?.flatten().map(|entry| entry.path());
    folders.find(|path| was_started_by(path, launch_id))
}

/// The folder here of the run that `rank` continues, on request or in a restart, before any is claimed.
pub(super) fn resumed_path(rank: &Rank) -> Option<PathBuf> {
    let (options, launch_id) = (rank.options, rank.launch_id());
    match &options.out {
        Some(out) => (options.resume || was_started_by(out, launch_id)).then(|| out.clone()),
        None => default_path_started_by(launch_id)
            .or_else(|| last_default_path(options).filter(|_| options.resume)),
    }
}

/// For a machine that a resumed run leaves out, so that `--resume --out DIR` finds its flags there too.
/// The folder of any run, which may be this one's on a shared disk, stays as it is.
pub(super) fn store_flags_for_absent_run(options: &Options) {
    let is_free =
        |out: &&PathBuf| !is_listed(&out.join(LOCK_FILE)) && !is_listed(&out.join(METRICS_FILE));
    if let Some(out) = options.out.as_ref().filter(is_free) {
        // Without them, a resume here needs the whole command.
        fs::create_dir_all(out).ok();
        options.run_flags.write(out).ok();
    }
}

/// A new folder under `runs`, named after the model. For `--resume`, the last such that was made.
fn default_path(options: &Options, launch_id: Option<&str>) -> Result<PathBuf> {
    let runs = Path::new(RUNS);
    fs::create_dir_all(runs).map_err(|cause| unusable(runs, cause))?;
    let named = DefaultFolders::of(options);
    let numbered = |number: u64| named.numbered(number);
    let last = named.last_number().map_err(|cause| unusable(runs, cause))?;
    if let Some(started) = default_path_started_by(launch_id) {
        return Ok(started);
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
