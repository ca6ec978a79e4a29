//! Finds the layouts that fit a device, best first.

use super::forecast::Forecast;
use super::rehearsal::Rehearsal;
use super::timing::Speeds;
use crate::Result;
use crate::cli::train::Options;
use crate::cli::train::layout::Layout;
use crate::workers::in_parallel;

const MOST_LISTED: usize = 4;
const MOST_THREADS: usize = 8;
/// A `--tp` that does not divide the key-value heads is a last resort, and is tried up to here.
const MOST_UNEVEN_TP: usize = 16;
/// Layouts are compared on models of this many layers and of one fewer. Those listed are then
/// rehearsed whole.
const SAMPLED_LAYERS: usize = 4;

pub(super) struct Candidate {
    pub rehearsal: Rehearsal,
    pub forecast: Forecast,
}

impl Candidate {
    /// Those that choose it, when they follow the flags that chose `given`.
    pub fn flags(&self, given: &Rehearsal) -> String {
        let Rehearsal { layout, settings, .. } = &self.rehearsal;
        let mut flags = layout.flags(given.layout);
        let is_limited =
            self.forecast.micro_batches > 1 || given.settings.micro_batch_size.is_some();
        if let Some(size) = settings.micro_batch_size.filter(|_| is_limited) {
            flags += &format!(" --micro-batch-size {size}");
        }
        if settings.shares != given.settings.shares {
            flags += &format!(" --shares {}", vec!["1"; layout.share_of(0).1].join(","));
        }
        flags
    }
}

/// On as many ranks as `given` has. The mesh flags in `fixed` narrow the search.
pub(super) fn layouts_that_fit(
    given: &Rehearsal,
    fixed: &Options,
    memory: u64,
    speeds: &Speeds,
) -> Result<Vec<Candidate>> {
    search(given, [fixed.dp, fixed.fsdp, fixed.tp], memory, speeds, MOST_LISTED)
}

pub(super) fn best_layout(given: &Rehearsal, memory: u64) -> Result<Option<Candidate>> {
    Ok(search(given, [None; 3], memory, &Speeds::default(), 1)?.pop())
}

fn search(
    given: &Rehearsal,
    fixed: [Option<usize>; 3],
    memory: u64,
    speeds: &Speeds,
    count: usize,
) -> Result<Vec<Candidate>> {
    // A weight, and if it trains its two averages, which no layout holds in less.
    let least_bytes = given.run(true, |stepper, _, _| {
        let trained: usize = stepper.params.iter().map(|own| own.numel()).sum();
        let weights = stepper.model.layer.parameters();
        Ok(weights.iter().map(|param| param.stored_bytes() as f64).sum::<f64>()
            + 8.0 * trained as f64)
    })?;
    let is_possible = |layout: &Layout| {
        let [dp, fsdp, tp] = layout.axes().map(|(_, size)| size);
        fixed.iter().zip([dp, fsdp, tp]).all(|(fixed, own)| fixed.is_none_or(|fixed| fixed == own))
            && least_bytes / (fsdp * tp) as f64 <= memory as f64
    };
    let keeps_shares =
        |layout: &Layout| [0, layout.share_of(0).1].contains(&given.settings.shares.len());
    let is_usual =
        |layout: &Layout| layout.warning_for(&given.config).is_none() && keeps_shares(layout);
    let (usual, mut others): (Vec<_>, Vec<_>) =
        given.layout.alternatives().into_iter().filter(is_possible).partition(is_usual);
    let found = best_of(given, &usual, memory, speeds, count)?;
    if !found.is_empty() {
        return Ok(found);
    }
    others.retain(|own| fixed[2].is_some() || own.axes()[2].1 <= MOST_UNEVEN_TP);
    let mut equal = given.clone();
    equal.settings.shares.clear();
    best_of(&equal, &others, memory, speeds, count)
}

fn best_of(
    given: &Rehearsal,
    meshes: &[Layout],
    memory: u64,
    speeds: &Speeds,
    count: usize,
) -> Result<Vec<Candidate>> {
    let mut found: Vec<Candidate> =
        in_parallel(meshes, MOST_THREADS, |&layout| variants(given, layout, memory))?
            .into_iter()
            .flatten()
            .collect();
    let order = |a: &Candidate, b: &Candidate| {
        let [merit_a, merit_b] = [a, b].map(|own| speeds.times(&own.forecast).merit());
        merit_a.total_cmp(&merit_b).then(a.forecast.micro_batches.cmp(&b.forecast.micro_batches))
    };
    found.sort_by(order);
    let (mut listed, mut rest) = (Vec::new(), &found[..]);
    while listed.len() < count && !rest.is_empty() {
        let (next, later) = rest.split_at(rest.len().min(count - listed.len()));
        let confirmed = in_parallel(next, MOST_THREADS, |own| {
            largest_that_fits(own.rehearsal.clone(), memory, Rehearsal::forecast)
        })?;
        listed.extend(confirmed.into_iter().flatten());
        rest = later;
    }
    listed.sort_by(order);
    Ok(listed)
}

/// The mesh `layout` as it is, and with recomputation unless that would only cost time.
fn variants(given: &Rehearsal, layout: Layout, memory: u64) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for layout in [layout, layout.recomputing()] {
        let mut rehearsal = Rehearsal { layout, rank: None, ..given.clone() };
        rehearsal.settings.micro_batch_size = Some(rehearsal.largest_micro_batch());
        found.extend(largest_that_fits(rehearsal, memory, sampled_forecast)?);
        if found.first().is_some_and(|own| own.forecast.micro_batches == 1) {
            break;
        }
    }
    Ok(found)
}

fn sampled_forecast(rehearsal: &Rehearsal) -> Result<Forecast> {
    let layers = rehearsal.config.clone().layers_mut().map_or(0, |own| *own);
    // A saved adapter fits only a model of all its layers.
    let is_fixed = rehearsal.settings.lora.as_ref().is_some_and(|lora| lora.saved_hash().is_some());
    let Some(more) = layers.checked_sub(SAMPLED_LAYERS + 1).filter(|_| !is_fixed) else {
        return rehearsal.forecast();
    };
    let with_layers = |count: usize| {
        let mut smaller = rehearsal.clone();
        smaller.config.layers_mut().into_iter().for_each(|own| *own = count);
        smaller.forecast()
    };
    Ok(with_layers(SAMPLED_LAYERS)?.extended(&with_layers(SAMPLED_LAYERS - 1)?, more + 1))
}

/// With its own micro-batch if that fits, or else with about the largest that does.
fn largest_that_fits(
    mut rehearsal: Rehearsal,
    memory: u64,
    forecast: fn(&Rehearsal) -> Result<Forecast>,
) -> Result<Option<Candidate>> {
    let (share, mut size) =
        (rehearsal.shares().largest(), rehearsal.settings.micro_batch_size.unwrap_or(1));
    let mut least = None;
    loop {
        // No larger than an even division into as many needs.
        rehearsal.settings.micro_batch_size = Some(share.div_ceil(share.div_ceil(size)));
        let own = forecast(&rehearsal)?;
        if own.peak_bytes <= memory {
            return Ok(Some(Candidate { rehearsal, forecast: own }));
        }
        rehearsal.settings.micro_batch_size = Some(1);
        let of_one = match least {
            None if size == 1 => own.peak_bytes,
            None => forecast(&rehearsal)?.peak_bytes,
            Some(known) => known,
        };
        if *least.insert(of_one) > memory {
            return Ok(None);
        }
        let room = (memory - of_one) as f64 / (own.peak_bytes - of_one) as f64;
        size = 1 + (room * (size - 1) as f64) as usize;
    }
}
