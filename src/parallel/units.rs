//! Dividing a model's parameters into the units that travel together.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::selection::Selector;
use crate::nn::{Entry, Layer, Param};

/// Parameters that are gathered, and whose gradients are reduced, in one call.
pub(super) struct Members {
    pub name: String,
    /// Its own number and those of the units inside it, in the order of the model.
    pub nest: Range<usize>,
    pub params: Vec<(String, Param)>,
}

impl Members {
    pub fn encloses(&self, other: &Self) -> bool {
        self.nest.contains(&other.nest.start)
    }
}

/// The selected layers. One inside a recomputed layer gives way to that, since backward runs the
/// whole of it again, in forward order.
fn unit_names(model: &Layer, selectors: &[Selector]) -> HashSet<String> {
    let mut names = HashSet::new();
    let mut recomputed: Option<String> = None;
    model.walk("", &mut |name, entry| {
        let Entry::Layer(layer) = entry else { return };
        recomputed.take_if(|outer| !name.starts_with(&format!("{outer}.")));
        if !model.is_recomputed() && selectors.iter().any(|selector| selector.matches(name, layer))
        {
            names.insert(recomputed.as_deref().unwrap_or(name).to_owned());
        }
        if layer.is_recomputed() {
            recomputed.get_or_insert_with(|| name.to_owned());
        }
    });
    names
}

/// A unit for the root and for each selected layer, outer before inner. Each parameter goes to the
/// innermost unit that holds all its uses, and units left with none are dropped.
pub(super) fn by_layer(model: &Layer, selectors: &[Selector]) -> Vec<Members> {
    let chosen = unit_names(model, selectors);
    let mut units = vec![Members { name: "the root".into(), nest: 0..1, params: Vec::new() }];
    // The units around the place that the walk has reached, each with the prefix of its names.
    let mut open = vec![(0, String::new())];
    let mut homes: HashMap<*const (), Vec<usize>> = HashMap::new();
    model.walk("", &mut |name, entry| {
        open.retain(|(_, prefix)| name.starts_with(prefix));
        match entry {
            Entry::Layer(_) if chosen.contains(name) => {
                let number = units.len();
                units.push(Members { name: name.into(), nest: number..number, params: Vec::new() });
                open.push((number, format!("{name}.")));
                open.iter().for_each(|&(unit, _)| units[unit].nest.end = number + 1);
            }
            Entry::Layer(_) => {}
            Entry::Param(param) => {
                let around: Vec<usize> = open.iter().map(|&(unit, _)| unit).collect();
                let home = homes.entry(param.id()).or_insert_with(|| around.clone());
                home.retain(|unit| around.contains(unit));
            }
        }
    });
    for (name, param) in model.named_parameters() {
        let innermost = homes[&param.id()].last().copied().unwrap_or_default();
        units[innermost].params.push((name, param));
    }
    units.retain(|unit| !unit.params.is_empty());
    units
}

/// Runs of consecutive parameters, each closed once it has `bytes` of gradients. They fill from
/// the model's end, as gradients do, and are numbered from `first`.
pub(super) fn by_size(params: Vec<(String, Param)>, bytes: usize, first: usize) -> Vec<Members> {
    let (mut buckets, mut held) = (Vec::<Vec<(String, Param)>>::new(), usize::MAX);
    for (name, param) in params.into_iter().rev() {
        if held >= bytes {
            buckets.push(Vec::new());
            held = 0;
        }
        if param.is_trainable() {
            held += param.local_shape().iter().product::<usize>() * size_of::<f32>();
        }
        if let Some(bucket) = buckets.last_mut() {
            bucket.push((name, param));
        }
    }
    let unit = |(params, number): (Vec<(String, Param)>, usize)| Members {
        name: format!("the bucket of {}", params[0].0),
        nest: number..number + 1,
        params,
    };
    buckets.into_iter().rev().zip(first..).map(unit).collect()
}
