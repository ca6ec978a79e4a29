//! Keeps a run's work in memory while its disk does not take it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::rank::Rank;
use super::signals::StopSignal;
use crate::units::duration;
use crate::{Error, Result};

/// The pauses between tries double from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Every rank makes each call, and each save that it is given fails on all ranks or on none.
#[derive(Clone, Copy)]
pub(super) struct Retry<'a> {
    pub rank: &'a Rank<'a>,
    pub signal: &'a StopSignal,
}

impl Retry<'_> {
    /// Fails with `error`, unless all ranks have it and another try may get past it.
    pub fn recover_from_disk(&self, error: Error) -> Result<Error> {
        let consensus = &self.rank.consensus;
        let error = consensus.recover_from(error)?;
        match consensus.any([!matches!(error.without_source(), Error::Io(_))])? {
            [true] => consensus.agree(Err(error)),
            [false] => Ok(error),
        }
    }

    /// Saves a spare copy of `name`, which met `error`, at once: the process may be killed while it waits.
    pub fn save_spare(
        &self,
        name: &str,
        error: Error,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Unsaved> {
        let consensus = &self.rank.consensus;
        self.signal.start_waiting();
        let made = self.rank.is_rank_0().then(new_temporary_folder).flatten();
        let folder = consensus.broadcast(&made.unwrap_or_default())?;
        let mut spare = (!folder.is_empty()).then(|| std::env::temp_dir().join(folder).join(name));
        if let Some(Err(error)) = spare.as_deref().map(save) {
            remove_spare(spare.take());
            consensus.recover_from(error)?;
        }
        Ok(Unsaved { name: name.into(), error, spare })
    }

    /// Repeats `save` until it succeeds, a signal comes, or the time is up.
    pub fn until_saved(
        &self,
        unsaved: Unsaved,
        mut save: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let Unsaved { name, mut error, spare } = unsaved;
        let limit = minutes(self.rank.options.retry_minutes);
        let spare_words = match &spare {
            Some(path) => format!("a copy of it is in {}", path.display()),
            None => format!("{} took no copy of it either", std::env::temp_dir().display()),
        };
        let (started, mut pause, mut is_last) = (Instant::now(), FIRST_PAUSE, limit.is_zero());
        while !is_last {
            if [FIRST_PAUSE, LONGEST_PAUSE].contains(&pause) {
                self.rank.note(format!(
                    "warning: `{name}` is not saved yet: {error}; {spare_words}. Make room or mend \
                     the disk: the run tries again for {}, or until a signal",
                    duration(limit.saturating_sub(started.elapsed()) + FIRST_PAUSE)
                ));
            }
            is_last = self.wait(pause, || started.elapsed() >= limit)?;
            let Err(again) = save() else {
                remove_spare(spare);
                return Ok(());
            };
            (error, pause) = (self.recover_from_disk(again)?, LONGEST_PAUSE.min(2 * pause));
        }
        let problem = format!("`{name}` was not saved: {error}; {spare_words}");
        self.rank.consensus.agree(Err(Error::Io(problem)))
    }

    /// Returns whether the next try is the last.
    fn wait(&self, pause: Duration, is_time_up: impl Fn() -> bool) -> Result<bool> {
        let started = Instant::now();
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let is_last = self.signal.ends_wait() || is_time_up();
            match self.rank.consensus.any([is_last, started.elapsed() >= pause])? {
                [false, false] => {}
                [is_last, _] => return Ok(is_last),
            }
        }
    }
}

/// What the run's disk has refused.
pub(super) struct Unsaved {
    name: String,
    error: Error,
    spare: Option<PathBuf>,
}

/// The value of a flag that counts minutes.
pub(super) fn minutes(count: f64) -> Duration {
    Duration::from_secs_f64((60.0 * count).min(u32::MAX.into()))
}

/// The name of a new folder among the system's temporary files.
fn new_temporary_folder() -> Option<String> {
    let folder = tempfile::Builder::new().prefix("gradmesh-spare-").tempdir().ok()?.keep();
    Some(folder.file_name()?.to_str()?.into())
}

fn remove_spare(spare: Option<PathBuf>) {
    spare.as_deref().and_then(Path::parent).map(fs::remove_dir_all);
}
