//! Checks of a call's arguments, made before anything is staged or sent.

use super::array::byte_range;
use crate::{Error, Result, Sharded, Span};

fn invalid<T>(problem: String) -> Result<T> {
    Err(Error::InvalidCall(problem))
}

pub(super) fn spans<B>(spans: &[Span<B>]) -> Result<()> {
    spans.iter().try_for_each(|span| byte_range(span).map(drop))
}

pub(super) fn sharded<B>(arrays: &[Sharded<B>], rank: usize, size: usize) -> Result<()> {
    for (index, Sharded { whole, shard, counts }) in arrays.iter().enumerate() {
        byte_range(whole)?;
        byte_range(shard)?;
        let total = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
        let problem = if counts.len() != size {
            format!("{} counts for {size} ranks", counts.len())
        } else if total != Some(whole.len) {
            format!("the counts {counts:?}, which do not sum to its {} elements", whole.len)
        } else if shard.len != counts[rank] {
            format!(
                "a shard of {} elements, where rank {rank}'s count is {}",
                shard.len, counts[rank]
            )
        } else if shard.element != whole.element {
            format!("a shard of {:?} and a whole of {:?}", shard.element, whole.element)
        } else {
            continue;
        };
        return invalid(format!("array {index} of the call has {problem}"));
    }
    Ok(())
}

pub(super) fn member(rank: usize, size: usize) -> Result<()> {
    if rank < size { Ok(()) } else { invalid(format!("a group of {size} has no rank {rank}")) }
}

pub(super) fn peer(peer: usize, rank: usize, size: usize) -> Result<()> {
    if peer == rank {
        return invalid(format!("rank {rank} cannot send to itself or receive from itself"));
    }
    member(peer, size)
}

/// Gives the list that holds `rank`, and its place there.
pub(super) fn partition(
    groups: &[Vec<usize>],
    rank: usize,
    size: usize,
) -> Result<(&[usize], usize)> {
    let mut places = vec![None; size];
    for group in groups {
        if group.is_empty() {
            return invalid("a split cannot make a group with no ranks".into());
        }
        for (place, &listed) in group.iter().enumerate() {
            member(listed, size)?;
            if places[listed].replace((&group[..], place)).is_some() {
                return invalid(format!("a split lists rank {listed} twice"));
            }
        }
    }
    match (places.iter().position(Option::is_none), places[rank]) {
        (None, Some(place)) => Ok(place),
        (missing, _) => invalid(format!("a split leaves out rank {}", missing.unwrap_or(rank))),
    }
}
