//! Where a run's folder is: at `--out`, or else under `runs`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::{MODEL, RUNS};
use super::launch_mark::was_started_by;
use super::options::Options;
use super::rank::Rank;
use crate::Result;
use crate::train::unwritable;

/// `--out`, which may differ between machines. One that has none takes rank 0's.
pub(super) fn chosen_path(rank: &Rank) -> Result<PathBuf> {
    let on_rank_0 = rank.out.as_deref().unwrap_or(Path::new("")).to_string_lossy();
    let on_rank_0 = match rank.consensus.broadcast(&on_rank_0)? {
        given if given.is_empty() => default_path(rank)?,
        given => given.into(),
    };
    Ok(rank.out.clone().unwrap_or(on_rank_0))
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

/// The folder that this launch has started on any machine, or for `--resume` the last that was
/// made, or else a new one. Every rank calls it.
fn default_path(rank: &Rank) -> Result<PathBuf> {
    let Rank { options, consensus, .. } = rank;
    let started = default_path_started_by(rank.launch_id());
    for local in [started, last_default_path(options).filter(|_| options.resume)] {
        let all =
            consensus.world.exchange(local.unwrap_or_default().to_string_lossy().as_bytes())?;
        if let Some(path) = all.iter().find(|path| !path.is_empty()) {
            return Ok(String::from_utf8_lossy(path).as_ref().into());
        }
    }
    let new = consensus.agree(rank.is_rank_0().then(|| new_default_path(options)).transpose())?;
    consensus.broadcast(&new.unwrap_or_default().to_string_lossy()).map(PathBuf::from)
}

fn new_default_path(options: &Options) -> Result<PathBuf> {
    let (runs, named) = (Path::new(RUNS), DefaultFolders::of(options));
    let unusable = |path: &Path, cause| unwritable(path, "--out", cause);
    let last = fs::create_dir_all(runs).and_then(|()| named.last_number());
    let mut number = u64::from(last.map_err(|cause| unusable(runs, cause))?.unwrap_or(0));
    loop {
        number += 1;
        let path = named.numbered(number);
        match fs::create_dir(&path) {
            Ok(()) => return Ok(path),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(unusable(&path, cause)),
        }
    }
}
