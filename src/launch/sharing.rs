//! Finds the ranks that share a rank's cores or GPU. A launcher may have given each its own.

use gradmesh_comms::{Collective, Ring};

use crate::Result;
use crate::accel::{CpuBuffer, allowed_cores, machine_id};

/// The count of ranks that name the same `thing` as this one, itself included. Every rank calls it.
pub(super) fn ranks_sharing(world: &Ring, thing: &[u8]) -> Result<usize> {
    let all = Collective::<CpuBuffer>::exchange(world, thing)?;
    Ok(all.iter().filter(|theirs| *theirs == thing).count())
}

/// The same for a `thing` whose name holds only on this machine, which runs `local_ranks`.
pub(super) fn ranks_sharing_here(world: &Ring, thing: &str, local_ranks: usize) -> Result<usize> {
    let name = format!("{thing} of {}", machine_id());
    Ok(ranks_sharing(world, name.as_bytes())?.min(local_ranks))
}

/// The count of ranks that share this one's cores. Every rank calls it.
pub(super) fn ranks_on_cores(world: &Ring, local_ranks: usize) -> Result<usize> {
    let cores = allowed_cores();
    let bound_alike = ranks_sharing_here(world, &cores, local_ranks)?;
    // Less than the binding allows is a container's quota, which all of its ranks share.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let has_quota = count_cores(&cores).is_some_and(|bound| usable < bound);
    Ok(if has_quota { local_ranks } else { bound_alike })
}

/// Of a list such as `0-3,8`.
fn count_cores(list: &str) -> Option<usize> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    list.split(',').map(count).sum()
}

#[cfg(test)]
mod tests {
    use gradmesh_comms::run_local;

    use super::*;

    #[test]
    fn a_list_of_cores_is_counted() {
        assert_eq!(["0-3,8,10-11", "5", ""].map(count_cores), [Some(7), Some(1), None]);
    }

    #[test]
    fn only_ranks_that_are_bound_to_the_same_cores_share_them() {
        let cores = ["0-3", "4-7", "4-7"];
        let counts = run_local(3, |world| ranks_sharing_here(&world, cores[world.rank()], 3));
        assert_eq!(Vec::from_iter(counts.unwrap().into_iter().map(Result::unwrap)), [1, 2, 2]);
    }
}
