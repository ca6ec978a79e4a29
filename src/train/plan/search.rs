//! Finds the layouts that fit a device, best first.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::forecast::Forecast;
use super::rehearsal::Rehearsal;
use super::timing::Speeds;
use crate::train::Options;
use crate::train::batches::MOST_TOKENS;
use crate::train::layout::Layout;
use crate::{Error, Result};

const MOST_LISTED: usize = 4;
/// Layouts are compared on models of this many layers and of one fewer. Those listed are then
/// rehearsed whole.
const SAMPLED_LAYERS: usize = 4;
/// A weight and its two averages, which no layout holds in less.
const LEAST_BYTES_A_PARAMETER: f64 = 12.0;

pub(super) struct Candidate {
    pub rehearsal: Rehearsal,
    pub forecast: Forecast,
}

impl Candidate {
    pub fn flags(&self) -> String {
        let micro =
            self.rehearsal.settings.micro_batch_size.filter(|_| self.forecast.micro_batches > 1);
        self.rehearsal.layout.flags()
            + &micro.map(|own| format!(" --micro-batch-size {own}")).unwrap_or_default()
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
    let parameters = given.run(true, |stepper, _, _| Ok(stepper.model.parameter_count()))? as f64;
    let is_possible = |layout: &Layout| {
        let [dp, fsdp, tp] = layout.axes().map(|(_, size)| size);
        fixed.iter().zip([dp, fsdp, tp]).all(|(fixed, own)| fixed.is_none_or(|fixed| fixed == own))
            && (fixed[2].is_some() || given.config.num_key_value_heads.is_multiple_of(tp))
            && [0, dp * fsdp].contains(&given.settings.shares.len())
            && parameters * LEAST_BYTES_A_PARAMETER / (fsdp * tp) as f64 <= memory as f64
    };
    let meshes = Vec::from_iter(given.layout.alternatives().into_iter().filter(is_possible));
    let mut found: Vec<Candidate> =
        in_parallel(&meshes, |&layout| variants(given, layout, memory))?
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
        let confirmed = in_parallel(next, |own| {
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
        let most = rehearsal.shares().largest().min(MOST_TOKENS / rehearsal.settings.seq_len);
        rehearsal.settings.micro_batch_size = Some(most);
        found.extend(largest_that_fits(rehearsal, memory, sampled_forecast)?);
        if found.first().is_some_and(|own| own.forecast.micro_batches == 1) {
            break;
        }
    }
    Ok(found)
}

fn sampled_forecast(rehearsal: &Rehearsal) -> Result<Forecast> {
    let Some(more) = rehearsal.config.num_hidden_layers.checked_sub(SAMPLED_LAYERS + 1) else {
        return rehearsal.forecast();
    };
    let with_layers = |count: usize| {
        let mut smaller = rehearsal.clone();
        smaller.config.num_hidden_layers = count;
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

/// In the order of `items`.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (next, threads) =
        (AtomicUsize::new(0), std::thread::available_parallelism().map_or(1, usize::from));
    let take_turns = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(indices.map_while(|index| Some((index, work(items.get(index)?)))))
    };
    let mut results = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let helpers = Vec::from_iter((1..threads.min(8)).filter_map(start));
        let own = take_turns();
        let theirs = helpers.into_iter().map(|helper| {
            helper.join().map_err(|_| Error::Io("a thread of the plan failed".into()))
        });
        theirs.chain([Ok(own)]).collect::<Result<Vec<_>>>()
    })?
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    results.sort_by_key(|own| own.0);
    results.into_iter().map(|own| own.1).collect()
}
