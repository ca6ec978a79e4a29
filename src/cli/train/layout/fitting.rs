//! The mesh flags for a job whose machines have changed, and whose ranks the given ones do not fit.

use super::choice::{check_flags, given_axes};
use super::{Layout, divisors};
use crate::cli::train::options::Options;

/// `options` with a mesh for so many `ranks`, and the change in words. `None` if they fit already,
/// or are wrong in themselves.
///
/// The inner axes carry the most traffic, and usually lie within a machine, so they keep what they
/// can of their sizes. The outermost one that was given makes up the difference.
pub(in crate::cli::train) fn fit_mesh(
    options: &Options,
    ranks: usize,
) -> Option<(Options, String)> {
    let fits = |options: &Options| Layout::choose(options, ranks, "").is_ok();
    if fits(options) || check_flags(options).is_err() {
        return None;
    }
    let mut fitted = options.clone();
    fitted.pp = options.stage_count();
    let takes_rest = fitted.fsdp.is_some();
    let Options { pp, dp, fsdp, tp, .. } = &mut fitted;
    let mut outer = Vec::from_iter([fsdp, dp, pp].into_iter().flatten().filter(|size| **size > 1));
    let outermost = outer.pop();
    let mut rest = ranks;
    for size in tp.iter_mut().chain(outer) {
        *size = divisors(rest).filter(|&divisor| size.is_multiple_of(divisor)).max().unwrap_or(1);
        rest /= *size;
    }
    match outermost {
        Some(size) if takes_rest => *size = rest,
        // What it leaves goes to FSDP. It stays an axis, since it was chosen for the links.
        Some(size) => {
            let nearest = divisors(rest).skip(1).min_by_key(|divisor| divisor.abs_diff(*size));
            *size = nearest.unwrap_or(1);
        }
        None => fitted.fsdp = None,
    }
    if fitted.pp != options.stage_count() {
        fitted.stages.clear();
    }
    fitted.sequence_parallel &= fitted.tp > Some(1);
    if !fits(&fitted) {
        fitted.shares.clear();
    }
    let [before, after] = [options, &fitted].map(|options| given_axes(options).0.join(" "));
    let mut changes =
        Vec::from_iter((before != after).then(|| format!("`{after}` for `{before}`")));
    changes.extend((fitted.shares != options.shares).then(|| "equal shares".into()));
    Some((fitted, changes.join(", and ")))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }

    fn options(flags: &str) -> Options {
        Command::parse_from(["train"].into_iter().chain(flags.split(' '))).options
    }

    #[test]
    fn the_outermost_axis_makes_up_for_a_machine() {
        for (flags, ranks, mesh) in [
            ("--fsdp 3", 2, [1, 1, 2, 1]),
            ("--dp 3", 2, [1, 2, 1, 1]),
            ("--pp 3", 2, [2, 1, 1, 1]),
            ("--pp 2", 3, [3, 1, 1, 1]),
            ("--pp 2", 1, [1, 1, 1, 1]),
            ("--pp 4", 6, [3, 1, 2, 1]),
            ("--stages 1,2,3", 2, [2, 1, 1, 1]),
            ("--pp 3 --fsdp 2", 4, [2, 1, 2, 1]),
            ("--dp 3 --fsdp 4 --tp 2", 16, [1, 2, 4, 2]),
            ("--tp 4 --sequence-parallel", 3, [1, 1, 3, 1]),
            ("--dp 1 --fsdp 1 --tp 4", 6, [1, 1, 3, 2]),
            ("--shares 1,2,3", 2, [1, 1, 2, 1]),
        ] {
            let (fitted, change) = fit_mesh(&options(flags), ranks).unwrap();
            let layout = Layout::choose(&fitted, ranks, "").unwrap();
            assert_eq!(layout.axes().map(|(_, size)| size), mesh, "{flags}: {change}");
        }
        assert_eq!(fit_mesh(&options("--pp 3"), 2).unwrap().1, "`--pp 2` for `--pp 3`");
        assert!(fit_mesh(&options("--pp 2"), 4).is_none());
    }
}
