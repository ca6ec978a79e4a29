//! `--resume`: whether a run has anything left to do, and whether these flags may continue it.

use std::path::Path;

use super::files::{FLAGS_FILE, MODEL};
use super::finished::FinishedRun;
use super::first_release::DATA_RULES;
use super::folder_contents::has_metrics;
use super::metrics_history::share_history;
use super::rank::Rank;
use super::run_folder::RunFolder;
use super::settings::Settings;
use super::stored_flags::RunFlags;
use crate::cli::console::{note, say};
use crate::text_file::{bad_file, is_listed};
use crate::train::keys::UNSET;
use crate::train::{AbsentHosts, RunFingerprint, SavedRun, Trainer, keys};
use crate::{Error, Result};

/// Flags that the first release did not have, with the values that its runs had.
const LATER_FLAGS: [(&str, &str); 4] = [
    ("--adapter", UNSET),
    ("--lora-dropout", UNSET),
    ("--quantize", UNSET),
    ("--objective", "sft"),
];
/// The same for flags that a resume may change.
const LATER_ADJUSTABLE_FLAGS: [(&str, &str); 6] = [
    ("--dpo-beta", UNSET),
    ("--decay-steps", UNSET),
    ("--min-lr", UNSET),
    ("--adam-beta1", "0.9"),
    ("--adam-beta2", "0.95"),
    ("--adam-eps", "1e-8"),
];

pub(super) struct Resume<'a> {
    pub rank: &'a Rank<'a>,
    pub folder: &'a RunFolder,
    pub settings: &'a Settings,
    pub fingerprint: &'a RunFingerprint,
}

impl Resume<'_> {
    /// Whether the folder holds the result of all the steps. Every rank gets the answer of the
    /// first that has a result, which is rank 0 unless the run has left its machine out.
    pub fn is_finished(&self) -> Result<bool> {
        let (consensus, world) = (&self.rank.consensus, self.rank.mesh.world());
        let has_result = is_listed(&self.folder.path().join(self.folder.result_name()));
        let all = world.exchange(&[u8::from(has_result)])?;
        let is_reader = all.iter().position(|has| has == &[1]) == Some(world.rank());
        let is_finished = if is_reader { self.read_is_finished() } else { Ok(false) };
        Ok(consensus.any([consensus.agree(is_finished)?])? == [true])
    }

    /// Gives `trainer` the newest whole checkpoint. Returns whether it has steps to take.
    pub fn load(&self, trainer: &mut Trainer) -> Result<bool> {
        let check = |saved: &SavedRun, path: &Path| self.check_checkpoint(saved, path);
        self.rank.consensus.agree(self.check_disk_is_of_this_run())?;
        let saved = trainer.resume(self.folder.checkpoints(), &check);
        let saved = saved.map_err(|error| self.failure_to_load(error))?;
        let Some(SavedRun { state, fingerprint, .. }) = saved else {
            self.rank.consensus.agree(self.check_nothing_is_lost())?;
            let run = if self.rank.options.is_built_in_run() {
                "the built-in run, of the tiny model on a built-in tale,"
            } else {
                "the run"
            };
            self.rank.note(format!(
                "note: there is no checkpoint to resume from in {}, so {run} starts at step 1",
                self.folder.path().display()
            ));
            return Ok(true);
        };
        for change in self.changes_since(fingerprint) {
            self.rank.note(format!("note: {change}"));
        }
        let (step, config) = (state.step, &self.settings.config);
        share_history(self.rank, self.folder, step)?;
        let Some(stop) = config.stop_after.filter(|&stop| stop <= step && stop < config.steps)
        else {
            return Ok(true);
        };
        self.rank.say(format!(
            "the run is at step {step}; to continue, drop or raise --stop-after {stop}"
        ));
        Ok(false)
    }

    fn failure_to_load(&self, error: Error) -> Error {
        match error {
            // Status 1 lets the launcher try again, when those hosts may be back.
            _ if AbsentHosts::caused(&error) && self.folder.must_go_on() => {
                self.rank.job.inspect(|job| job.ask_for_machine());
                Error::Io(error.to_string())
            }
            Error::Damaged(problem) => Error::Damaged(problem + " with --overwrite"),
            other => other,
        }
    }

    /// The checkpoint that is loaded may be on other disks only, and this one's would be removed as
    /// old or set aside as damaged.
    fn check_disk_is_of_this_run(&self) -> Result<()> {
        let checkpoints = self.folder.checkpoints();
        let steps = if self.folder.keeps_records() { checkpoints.steps()? } else { Vec::new() };
        let mut paths = steps.into_iter().rev().map(|step| checkpoints.path(step));
        let newest = paths.find_map(|path| Some((SavedRun::from_manifest(&path).ok()?, path)));
        newest.map_or(Ok(()), |(saved, path)| self.check_same_run(&saved.fingerprint, &path))
    }

    fn read_is_finished(&self) -> Result<bool> {
        let name = self.folder.result_name();
        let result = self.folder.path().join(name);
        let Some(FinishedRun { steps, fingerprint, .. }) = FinishedRun::read(&result)? else {
            return Ok(false);
        };
        self.check_same_run(&fingerprint, self.folder.path())?;
        let is_finished = steps >= self.settings.config.steps;
        if is_finished {
            for change in self.changes_since(fingerprint) {
                note(format!("note: {change}, to no effect"));
            }
            say(format!(
                "the run is finished, after {steps} steps; its {name} is in {}",
                result.display()
            ));
        } else if let Some(best) = self.lone_best_step()?.filter(|&best| best < steps) {
            return Err(
                self.no_way_on(&format!("of its step {steps} (only the best, of step {best})"))
            );
        } else if !self.folder.checkpoints().steps()?.is_empty() {
            note(format!(
                "note: the {name} of step {steps} is kept in `replaced` until this run is finished; \
                 the steps after the newest checkpoint are taken again"
            ));
        }
        Ok(is_finished)
    }

    /// The step of the run's only checkpoint, if that was saved for nothing but being the best.
    fn lone_best_step(&self) -> Result<Option<u64>> {
        let checkpoints = self.folder.checkpoints();
        let [step] = checkpoints.steps()?[..] else { return Ok(None) };
        let best = SavedRun::from_manifest(&checkpoints.path(step)).ok().and_then(|run| run.best);
        Ok(best.filter(|best| best.is_extra && best.step == step).map(|best| best.step))
    }

    fn changes_since(&self, mut earlier: RunFingerprint) -> Vec<String> {
        for (flag, value) in LATER_ADJUSTABLE_FLAGS {
            earlier.adjustable.entry(flag.into()).or_insert(value.into());
        }
        self.fingerprint.changes_since(&earlier)
    }

    /// Fails unless this run continues `earlier`, which is stored at `path`.
    fn check_same_run(&self, earlier: &RunFingerprint, path: &Path) -> Result<()> {
        let mut earlier = earlier.clone();
        for (flag, value) in LATER_FLAGS {
            earlier.fixed.entry(flag.into()).or_insert(value.into());
        }
        if !earlier.fixed.contains_key(DATA_RULES.0) {
            // Its config lacks the end tokens that a run now adds, and they change no weight.
            earlier.fixed.remove(&format!("{}eos_token_id", keys::CONFIG_PREFIX));
        }
        let Some(conflicts) = self.fingerprint.conflicts_with(&earlier) else { return Ok(()) };
        if self.rank.options.is_built_in_run() && !is_listed(&self.folder.path().join(FLAGS_FILE)) {
            return Err(Error::Input(format!(
                "{} has no stored flags, as an earlier gradmesh wrote no {FLAGS_FILE}; give the run's \
                 whole command again, with --resume ({conflicts})",
                self.folder.path().display()
            )));
        }
        Err(Error::Input(format!(
            "{} is of another run: {conflicts}; resume with that run's model, data and flags, or \
             choose another --out",
            path.display()
        )))
    }

    fn check_checkpoint(&self, saved: &SavedRun, path: &Path) -> Result<()> {
        self.check_same_run(&saved.fingerprint, path)?;
        let (state, config) = (saved.state, &self.settings.config);
        if self.settings.counts_epochs && state.samples != state.step * config.batch_size as u64 {
            let problem = "it had another --batch-size, so --epochs would miscount; give that size, or --steps";
            return Err(bad_file("checkpoint", path, problem));
        }
        if state.step > config.steps {
            let problem = format!("it is past --steps {}; raise that", config.steps);
            return Err(bad_file("checkpoint", path, problem));
        }
        Ok(())
    }

    /// Fails if a start at step 1 would replace a result, or the metrics of another run.
    fn check_nothing_is_lost(&self) -> Result<()> {
        let path = self.folder.path();
        if !self.folder.keeps_records() {
            return Ok(());
        }
        if is_listed(&path.join(self.folder.result_name())) {
            return Err(self.no_way_on("to continue from"));
        }
        if !has_metrics(path) || !self.rank.options.is_built_in_run() {
            return Ok(());
        }
        let problem = if !is_listed(&path.join(FLAGS_FILE)) {
            "has no stored flags and no checkpoint; give the run's whole command again, with \
             --resume, or if it was the built-in run, give --overwrite in place of --resume"
        } else if RunFlags::name_inputs_in(path) {
            "holds another run than the built-in one; to resume it, name that folder with --out"
        } else {
            return Ok(());
        };
        Err(Error::Input(format!("{} {problem}", path.display())))
    }

    /// The error for a folder with a result, which lacks the checkpoint that `which` describes.
    fn no_way_on(&self, which: &str) -> Error {
        let name = self.folder.result_name();
        Error::Input(format!(
            "{} has {} but no checkpoint {which}; train from it with --{name} {} and another --out",
            self.folder.path().display(),
            if name == MODEL { "a model" } else { "an adapter" },
            self.folder.path().join(name).display()
        ))
    }
}
