//! Decides which rank writes each box, so that a replicated one is written once.

use std::collections::BTreeMap;

use super::boxes::{Area, check_tiling};
use crate::parallel::DTensor;
use crate::{Error, Result};

/// For each of `tensors`, its boxes with their writers. `held` has each rank's box of each tensor.
pub(super) fn divide(
    tensors: &BTreeMap<String, DTensor>,
    held: &[Vec<Area>],
) -> Result<Vec<Vec<(Area, usize)>>> {
    let mut candidates = Vec::new();
    for (index, (name, tensor)) in tensors.iter().enumerate() {
        let mut holders: BTreeMap<&Area, Vec<usize>> = BTreeMap::new();
        for (rank, areas) in held.iter().enumerate().filter(|(_, areas)| areas[index].numel() > 0) {
            holders.entry(&areas[index]).or_default().push(rank);
        }
        check_tiling(tensor.shape(), holders.keys().copied().collect()).map_err(|problem| {
            let hint = "save with the whole mesh that it is spread over";
            Error::invalid("save", format!("for `{name}`, {problem}; {hint}"))
        })?;
        candidates.extend(holders.into_iter().map(|(area, ranks)| (index, area, ranks)));
    }
    // Boxes with no choice come first and then the largest, which evens out the ranks' bytes.
    candidates.sort_by_key(|(_, area, ranks)| (ranks.len(), std::cmp::Reverse(area.numel())));
    let (mut loads, mut writers) = (vec![0; held.len()], vec![Vec::new(); tensors.len()]);
    for (index, area, ranks) in candidates {
        let writer = ranks.into_iter().min_by_key(|&rank| loads[rank]).unwrap_or_default();
        loads[writer] += area.numel();
        writers[index].push((area.clone(), writer));
    }
    writers.iter_mut().for_each(|boxes| boxes.sort());
    Ok(writers)
}
