//! `layout.json`, by which a resume takes the layout that timing chose for the run.

use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::survey::{Survey, from_each_rank};
use crate::Result;
use crate::cli::train::files::{LAYOUT_FILE, METRICS_FILE};
use crate::cli::train::layout::Layout;
use crate::cli::train::options::Options;
use crate::cli::train::plan::{DryRun, Fixed};
use crate::cli::train::rank::Rank;
use crate::cli::train::run_folder::resumed_path;
use crate::cli::train::settings::Settings;
use crate::durable::replace_file;
use crate::text_file::{is_listed, read_json};
use crate::train::CheckpointDir;

const LIMIT_BYTES: u64 = 64 << 20;

/// All that `--layout auto` may choose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Choice {
    /// The job's ranks that take part, in ascending order.
    pub ranks: Vec<usize>,
    pp: usize,
    dp: usize,
    fsdp: usize,
    tp: usize,
    sequence_parallel: bool,
    recompute: bool,
    stages: Vec<usize>,
    extra_in_flight: usize,
    pub shares: Vec<usize>,
    pub micro_batch_size: Option<usize>,
}

impl Choice {
    pub fn new(dry_run: &DryRun, ranks: Vec<usize>) -> Self {
        let Layout { pp, dp, fsdp, tp, sequence_parallel, recompute, extra_in_flight, .. } =
            dry_run.layout;
        let (stages, config) = (dry_run.layout.stages.clone(), &dry_run.settings.config);
        let (shares, micro_batch_size) = (config.shares.clone(), config.micro_batch_size);
        Self {
            ranks,
            pp,
            dp,
            fsdp,
            tp,
            sequence_parallel,
            recompute,
            stages,
            extra_in_flight,
            shares,
            micro_batch_size,
        }
    }

    /// Its layout, with the precisions of `given`.
    pub fn layout(&self, given: &Layout) -> Layout {
        let Self { pp, dp, fsdp, tp, sequence_parallel, recompute, extra_in_flight, .. } = *self;
        let stages = self.stages.clone();
        Layout { pp, dp, fsdp, tp, stages, extra_in_flight, sequence_parallel, recompute, ..*given }
    }

    /// Whether a job of so many `ranks` could run it on so many `layers`. A file may have been edited.
    fn is_sound(&self, ranks: usize, layers: usize) -> bool {
        let places =
            [self.pp, self.dp, self.fsdp, self.tp].into_iter().fold(1, usize::saturating_mul);
        let has_shares = || {
            self.shares.len() == self.dp * self.fsdp
                && self.shares.iter().any(|&share| share > 0)
                && self.shares.iter().all(|&share| u32::try_from(share).is_ok())
        };
        let has_stages = || {
            self.stages.len() == self.pp
                && self.stages.iter().copied().fold(0, usize::saturating_add) == layers
        };
        self.ranks.is_sorted_by(|a, b| a < b)
            && self.ranks.last().is_some_and(|&last| last < ranks)
            && places == self.ranks.len()
            && (self.stages.is_empty() || has_stages())
            && (self.shares.is_empty() || has_shares())
            && self.micro_batch_size != Some(0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::cli::train) struct LayoutRecord {
    pub(super) choice: Choice,
    /// A line for each rank of the job that it was chosen for.
    machines: Vec<String>,
    /// The flags that it was chosen for.
    flags: Vec<String>,
    /// In seconds since 1970. A machine that was left out may still hold an older run's record.
    chosen_at: u64,
}

/// What the run that a job resumes says about its layout.
pub(super) enum Earlier {
    Holds(LayoutRecord),
    /// With the reason in words.
    Void(&'static str),
    Absent,
}

impl LayoutRecord {
    pub(super) fn new(choice: Choice, survey: &Survey, flags: Vec<String>) -> Self {
        let chosen_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { choice, machines: survey.identities(), flags, chosen_at }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        replace_file(
            &folder.join(LAYOUT_FILE),
            format!("{:#}\n", serde_json::json!(self)).as_bytes(),
        )
    }

    /// Looks on every machine, since each may have a disk of its own. Every rank calls it.
    pub(super) fn find(
        rank: &Rank,
        survey: &Survey,
        flags: &[String],
        layers: usize,
    ) -> Result<Earlier> {
        let path = resumed_path(rank).map(|folder| folder.join(LAYOUT_FILE));
        let path = path.filter(|path| rank.is_local_rank_0() && is_listed(path));
        let read = |path: &Path| read_json::<Self>(path, "the layout", LIMIT_BYTES).map_err(drop);
        let local = path.as_deref().map(read);
        // Only the newest record travels, since each lists all ranks.
        let date = local.as_ref().map(|read| read.as_ref().map_or(0, |record| record.chosen_at));
        let dates = from_each_rank(rank, &date)?;
        let Some(holder) =
            (0..dates.len()).filter(|&at| dates[at].is_some()).max_by_key(|&at| dates[at])
        else {
            return Ok(Earlier::Absent);
        };
        let sent = local.and_then(|read| read.ok()).filter(|_| holder == rank.mesh.rank());
        Ok(match from_each_rank(rank, &sent)?.swap_remove(holder) {
            Some(record) if record.machines != survey.identities() => {
                Earlier::Void("these are not the machines that the run's layout was chosen for")
            }
            Some(record) if record.flags != flags => {
                Earlier::Void("these are not the flags that the run's layout was chosen for")
            }
            Some(record) if record.choice.is_sound(survey.ranks.len(), layers) => {
                Earlier::Holds(record)
            }
            _ => Earlier::Void("the run's layout.json is damaged"),
        })
    }
}

/// The flags that a choice depends on, and that a resume may change.
pub(in crate::cli::train) fn deciding_flags(options: &Options, settings: &Settings) -> Vec<String> {
    let fixed = Fixed::all_of(options);
    let flags = serde_json::json!({
        "layout": options.layout.map(|_| "auto"),
        "pp": fixed.pp,
        "dp": fixed.dp,
        "fsdp": fixed.fsdp,
        "tp": fixed.tp,
        "stages": fixed.stages,
        "extra-in-flight": fixed.extra_in_flight,
        "shares": fixed.shares,
        "micro-batch-size": fixed.micro_batch_size,
        "recompute": fixed.recompute,
        "sequence-parallel": fixed.sequence_parallel,
        "batch-size": settings.config.batch_size,
        "precision": format!("{:?}", options.precision).to_lowercase(),
        "reduce-dtype": format!("{:?}", options.reduce_dtype).to_lowercase(),
    });
    let given = flags.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| format!("--{name} {value}").replace(['"', '[', ']'], "")).collect()
}

/// The machines that hold files of the resumed run which the others may lack. Every rank calls it.
pub(super) fn machines_with_own_files(rank: &Rank, survey: &Survey) -> Result<Vec<usize>> {
    let digests = from_each_rank(rank, &resumed_path(rank).and_then(|path| listing_digest(&path)))?;
    let digests = Vec::from_iter(survey.machines.iter().map(|ranks| digests[ranks[0]]));
    if digests.iter().all(|digest| *digest == digests[0]) {
        return Ok(Vec::new());
    }
    let is_first_with =
        |&at: &usize| digests[at].is_some() && !digests[..at].contains(&digests[at]);
    Ok((0..digests.len()).filter(is_first_with).collect())
}

/// Of the names of the metrics and of the checkpoints' files in `folder`. `None` if it has none.
fn listing_digest(folder: &Path) -> Option<u32> {
    let checkpoints = CheckpointDir::of_run(folder);
    let mut names =
        Vec::from_iter(is_listed(&folder.join(METRICS_FILE)).then(|| METRICS_FILE.into()));
    for step in checkpoints.steps().unwrap_or_default() {
        let files = checkpoints.path(step).read_dir().into_iter().flatten().flatten();
        names.extend(files.map(|file| format!("{step}/{}", file.file_name().display())));
    }
    names.sort();
    (!names.is_empty()).then(|| crc32fast::hash(names.join("\n").as_bytes()))
}
