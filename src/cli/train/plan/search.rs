//! Finds the layouts that fit a device, best first.

use super::dry_run::DryRun;
use super::timing::SpeedFlags;
use crate::Result;
use crate::cli::train::layout::Layout;
use crate::cli::train::options::Options;
use crate::train::Forecast;
use crate::workers::in_parallel;

const MOST_LISTED: usize = 4;
const MOST_THREADS: usize = 8;
/// A `--tp` that does not divide the key-value heads is a last resort, and is tried up to here.
const MOST_UNEVEN_TP: usize = 16;
/// Layouts are compared on models of this many layers and of one fewer. Those listed are then
/// run whole.
const SAMPLED_LAYERS: usize = 4;

pub(super) struct Candidate {
    pub dry_run: DryRun,
    pub forecast: Forecast,
}

impl Candidate {
    /// The flags that choose it, when they follow the flags that chose `given`.
    pub fn flags(&self, given: &DryRun) -> String {
        let DryRun { layout, settings, .. } = &self.dry_run;
        let mut flags = layout.flags(given.layout);
        let is_limited =
            self.forecast.micro_batches > 1 || given.settings.config.micro_batch_size.is_some();
        if let Some(size) = settings.config.micro_batch_size.filter(|_| is_limited) {
            flags += &format!(" --micro-batch-size {size}");
        }
        if settings.config.shares != given.settings.config.shares {
            flags += &format!(" --shares {}", vec!["1"; layout.data_parallel_size()].join(","));
        }
        flags
    }
}

/// The sizes that the flags have given to the axes.
#[derive(Clone, Copy, Default)]
struct FixedAxes {
    dp: Option<usize>,
    fsdp: Option<usize>,
    tp: Option<usize>,
}

impl FixedAxes {
    fn allows(self, layout: &Layout) -> bool {
        let axes = [(self.dp, layout.dp), (self.fsdp, layout.fsdp), (self.tp, layout.tp)];
        axes.iter().all(|&(fixed, size)| fixed.is_none_or(|fixed| fixed == size))
    }
}

/// On as many ranks as `given` has. The mesh flags in `fixed` narrow the search.
pub(super) fn layouts_that_fit(
    given: &DryRun,
    fixed: &Options,
    memory: u64,
    speeds: &SpeedFlags,
) -> Result<Vec<Candidate>> {
    let fixed = FixedAxes { dp: fixed.dp, fsdp: fixed.fsdp, tp: fixed.tp };
    search(given, fixed, memory, speeds, MOST_LISTED)
}

pub(super) fn best_layout(given: &DryRun, memory: u64) -> Result<Option<Candidate>> {
    Ok(search(given, FixedAxes::default(), memory, &SpeedFlags::default(), 1)?.pop())
}

fn search(
    given: &DryRun,
    fixed: FixedAxes,
    memory: u64,
    speeds: &SpeedFlags,
    count: usize,
) -> Result<Vec<Candidate>> {
    let least_bytes = given.model_state_bytes()?;
    let is_possible = |layout: &Layout| {
        fixed.allows(layout) && least_bytes / (layout.fsdp * layout.tp) as f64 <= memory as f64
    };
    let keeps_shares = |layout: &Layout| {
        [0, layout.data_parallel_size()].contains(&given.settings.config.shares.len())
    };
    let is_usual =
        |layout: &Layout| layout.warning_for(&given.model).is_none() && keeps_shares(layout);
    let (usual, mut others): (Vec<_>, Vec<_>) =
        given.layout.alternatives().into_iter().filter(is_possible).partition(is_usual);
    let found = best_of(given, &usual, memory, speeds, count)?;
    if !found.is_empty() {
        return Ok(found);
    }
    others.retain(|layout| fixed.tp.is_some() || layout.tp <= MOST_UNEVEN_TP);
    let mut equal = given.clone();
    equal.settings.config.shares.clear();
    best_of(&equal, &others, memory, speeds, count)
}

fn best_of(
    given: &DryRun,
    meshes: &[Layout],
    memory: u64,
    speeds: &SpeedFlags,
    count: usize,
) -> Result<Vec<Candidate>> {
    let mut found: Vec<Candidate> =
        in_parallel(meshes, MOST_THREADS, |&layout| variants(given, layout, memory))?
            .into_iter()
            .flatten()
            .collect();
    let order = |a: &Candidate, b: &Candidate| {
        let [merit_a, merit_b] = [a, b].map(|candidate| speeds.times(&candidate.forecast).merit());
        merit_a.total_cmp(&merit_b).then(a.forecast.micro_batches.cmp(&b.forecast.micro_batches))
    };
    found.sort_by(order);
    let (mut listed, mut rest) = (Vec::new(), &found[..]);
    while listed.len() < count && !rest.is_empty() {
        let (next, later) = rest.split_at(rest.len().min(count - listed.len()));
        let confirmed = in_parallel(next, MOST_THREADS, |candidate| {
            largest_that_fits(candidate.dry_run.clone(), memory, DryRun::forecast)
        })?;
        listed.extend(confirmed.into_iter().flatten());
        rest = later;
    }
    listed.sort_by(order);
    Ok(listed)
}

/// The mesh `layout` as it is, and with recomputation unless that would only cost time.
fn variants(given: &DryRun, layout: Layout, memory: u64) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for layout in [layout, layout.recomputing()] {
        let mut dry_run = DryRun { layout, rank: None, ..given.clone() };
        dry_run.settings.config.micro_batch_size = Some(dry_run.largest_micro_batch());
        found.extend(largest_that_fits(dry_run, memory, sampled_forecast)?);
        if found.first().is_some_and(|first| first.forecast.micro_batches == 1) {
            break;
        }
    }
    Ok(found)
}

fn sampled_forecast(dry_run: &DryRun) -> Result<Forecast> {
    let layers = dry_run.model.layer_count().unwrap_or(0);
    // A saved adapter fits only a model of all its layers. So does a GGUF file, whose layers differ.
    let is_fixed = dry_run.gguf.is_some()
        || dry_run.settings.lora.as_ref().is_some_and(|lora| lora.saved_hash().is_some());
    let Some(more) = layers.checked_sub(SAMPLED_LAYERS + 1).filter(|_| !is_fixed) else {
        return dry_run.forecast();
    };
    let with_layers = |count: usize| {
        let mut smaller = dry_run.clone();
        smaller.model.set_layer_count(count);
        smaller.forecast()
    };
    Ok(with_layers(SAMPLED_LAYERS)?.extended(&with_layers(SAMPLED_LAYERS - 1)?, more + 1))
}

/// With its own micro-batch if that fits, or else with about the largest that does.
fn largest_that_fits(
    mut dry_run: DryRun,
    memory: u64,
    forecast: fn(&DryRun) -> Result<Forecast>,
) -> Result<Option<Candidate>> {
    let (share, mut size) =
        (dry_run.shares().largest(), dry_run.settings.config.micro_batch_size.unwrap_or(1));
    let mut least = None;
    loop {
        // No larger than an even division into as many needs.
        dry_run.settings.config.micro_batch_size = Some(share.div_ceil(share.div_ceil(size)));
        let tried = forecast(&dry_run)?;
        if tried.peak_bytes <= memory {
            return Ok(Some(Candidate { dry_run, forecast: tried }));
        }
        dry_run.settings.config.micro_batch_size = Some(1);
        let of_one = match least {
            None if size == 1 => tried.peak_bytes,
            None => forecast(&dry_run)?.peak_bytes,
            Some(known) => known,
        };
        if *least.insert(of_one) > memory {
            return Ok(None);
        }
        let room = (memory - of_one) as f64 / (tried.peak_bytes - of_one) as f64;
        size = 1 + (room * (size - 1) as f64) as usize;
    }
}
