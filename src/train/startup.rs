//! The stages before a trainer's first step. `fit` goes through those that are left, so the command
//! line can call some itself, to check and print between them.

use std::path::Path;

use super::checkpoints::checkpointer::{CheckpointSetup, Checkpointer};
use super::checkpoints::dir::CheckpointDir;
use super::checkpoints::fingerprint::RunFingerprint;
use super::checkpoints::lock::LockedFolder;
use super::checkpoints::notes::SaveNotes;
use super::checkpoints::resume::{AbsentHosts, CheckpointLoader, ResumeCheck};
use super::checkpoints::rollback::roll_back;
use super::checkpoints::state::SavedRun;
use super::config::{TrainConfig, bad_setting};
use super::consensus::Consensus;
use super::parts::Trainer;
use crate::data::Dataset;
use crate::error::ensure;
use crate::nn::{Module, Param, sync_replicas};
use crate::parallel::check_same;
use crate::text_file::bad_file;
use crate::{Error, Result};

impl<M: Module + ?Sized> Trainer<'_, M> {
    pub(crate) fn set_consensus(&mut self, consensus: &Consensus) {
        self.consensus = consensus.clone();
    }

    pub(super) fn check_ranks_agree(&self, training: &impl Dataset) -> Result<()> {
        let world = self.runner.mesh.world();
        let settings = self.runner.config.shared_settings(self.runner.axes.stages());
        check_same(world, "training config", &settings)?;
        let mut lines = vec![format!("{} samples", training.len()), training.fingerprint()];
        if let Some(data) = self.validation {
            lines.extend([
                format!("{} to evaluate on", data.sample_count()),
                data.data_fingerprint(),
            ]);
        }
        check_same(world, "data", &lines)?;
        if self.validation.is_some_and(|data| data.sample_count() == 0) {
            return Err(Error::Input("the validation set has no samples".into()));
        }
        let config = &self.runner.config;
        for (key, is_set) in [
            ("eval_every", config.eval_every.is_some()),
            ("eval_at_start", config.eval_at_start),
            ("keep_best_checkpoint", config.keep_best_checkpoint),
        ] {
            if is_set && self.validation.is_none() {
                return Err(bad_setting(key, "needs data; give the trainer a `validation` set"));
            }
        }
        Ok(())
    }

    /// Checks the config and wraps the model, unless that has been done.
    pub(crate) fn parallelize(&mut self) -> Result<()> {
        let too_late = "set `blocks` and `tp_plan` before the first step";
        ensure!(!self.startup.is_plan_stale, "Trainer", "{too_late}");
        if !self.startup.is_parallelized {
            let runner = &mut self.runner;
            runner.axes.check_cover(&runner.mesh)?;
            runner.config.check(runner.axes.data_parallel_size())?;
            runner.parallelize(&self.parallel_spec)?;
            self.startup.is_parallelized = true;
            self.warn_of_unused_learning_rate();
        }
        self.runner.check_optimizer()
    }

    fn warn_of_unused_learning_rate(&self) {
        let (given, used) = (self.runner.config.learning_rate, self.runner.optimizer.base_rate());
        if given != used && given != TrainConfig::default().learning_rate {
            self.consensus.warn(format!(
                "the config's `learning_rate` of {given} is only for the default optimizer; this \
                 one was given {used}"
            ));
        }
    }

    pub(super) fn is_resume_pending(&self) -> bool {
        self.runner.config.resume && self.checkpointer.is_none()
    }

    /// Reads or draws this rank's part of each weight that does not exist yet.
    pub(crate) fn materialize_weights(&mut self) -> Result<()> {
        if !self.startup.has_weights {
            let params = self.held_parameters();
            let values = params.iter().map(Param::local_value_to_update).collect();
            let values: Vec<_> = self.consensus.agree(values)?;
            // Hosts may draw the last bit of a random weight differently.
            sync_replicas(params.iter().zip(values))?;
            self.startup.has_weights = true;
        }
        Ok(())
    }

    /// Loads the newest whole checkpoint in `dir`, if there is any, or at a lower learning rate the
    /// last from before a divergence.
    pub(crate) fn resume(
        &mut self,
        dir: CheckpointDir,
        check: ResumeCheck,
    ) -> Result<Option<SavedRun>> {
        let loader = CheckpointLoader {
            dir: dir.clone(),
            check,
            mesh: &self.runner.mesh,
            consensus: &self.consensus,
            model: self.runner.model.erased(),
            optimizer: &mut *self.runner.optimizer,
        };
        let saved = loader.load_newest()?;
        if let Some(saved) = &saved {
            let (step, rate) = (saved.state.step, self.runner.optimizer.base_rate());
            let notes = SaveNotes::read(&dir.path(step), &self.consensus)?;
            if roll_back(&dir, step, &notes, rate, &self.consensus)? {
                return self.resume(dir, check);
            }
            tracing::info!("resumed from the checkpoint of step {step}");
            self.startup.resumed_notes = notes;
            self.state = saved.state;
            self.startup.resumed_best = saved.best;
        }
        Ok(saved)
    }

    /// Says where checkpoints go from the present step on.
    pub(crate) fn save_to(&mut self, setup: CheckpointSetup) {
        let runner = &mut self.runner;
        runner.config.output_dir = Some(setup.folder.path().into());
        let (keep, step) = (runner.config.keep_checkpoints, self.state.step);
        let (best, health) = (self.startup.resumed_best.take(), self.startup.resumed_notes.health);
        self.checkpointer =
            Some(Checkpointer::new(setup, &runner.mesh, &self.consensus, keep, step, best, health));
    }

    /// Locks the config's folder, and resumes from it or checks that it holds no run.
    pub(super) fn open_output_dir(&mut self, training: &impl Dataset) -> Result<()> {
        if self
            .startup
            .data_fingerprint
            .as_ref()
            .is_some_and(|known| *known != training.fingerprint())
        {
            let problem =
                "the checkpoints in `output_dir` are of other data; use a new trainer and folder";
            return Err(Error::Input(problem.into()));
        }
        let (Some(path), None) = (&self.runner.config.output_dir, &self.checkpointer) else {
            return Ok(());
        };
        let folder = LockedFolder::claim(path, "`output_dir`", &self.consensus)?;
        let dir = CheckpointDir::of_run(folder.path());
        let fingerprint = RunFingerprint::of(&self.runner, training);
        if self.runner.config.resume {
            self.resume_same_run(dir.clone(), &fingerprint)?;
        } else if let Some(step) = self.consensus.union(dir.steps())?.last() {
            return Err(Error::Input(format!(
                "{} already holds a run; set `resume` to continue from step {step}, or choose another \
                 `output_dir`",
                folder.path().display()
            )));
        }
        self.consensus.agree(if folder.holds_lock() { dir.remove_partials() } else { Ok(()) })?;
        self.startup.data_fingerprint = Some(training.fingerprint());
        self.save_to(CheckpointSetup {
            folder,
            fingerprint,
            attachments: Vec::new(),
            reserved_bytes: 0,
            is_exported: false,
            loss_settings: String::new(),
            vocabulary_size: None,
            rolling: None,
            stops_routinely: false,
            // Any other program would be refused its folder when it is started again.
            rescues: self.runner.config.resume || self.runner.config.checkpoint_every.is_some(),
        });
        Ok(())
    }

    fn resume_same_run(&mut self, dir: CheckpointDir, fingerprint: &RunFingerprint) -> Result<()> {
        let steps = self.runner.config.steps;
        let check = |saved: &SavedRun, path: &Path| {
            let problem = match fingerprint.conflicts_with(&saved.fingerprint) {
                Some(conflicts) => {
                    format!("it is of another run: {conflicts}; choose another `output_dir`")
                }
                None if saved.state.step > steps => {
                    format!("it is past the config's {steps} `steps`; raise them")
                }
                None => return Ok(()),
            };
            Err(bad_file("checkpoint", path, problem))
        };
        // Programs match on a bare `Error::Damaged`.
        let bare = |error: Error| match AbsentHosts::caused(&error) {
            true => error.without_source().clone(),
            false => error,
        };
        if let Some(saved) = self.resume(dir, &check).map_err(bare)? {
            for change in fingerprint.changes_since(&saved.fingerprint) {
                self.consensus.warn(change);
            }
        }
        Ok(())
    }
}
