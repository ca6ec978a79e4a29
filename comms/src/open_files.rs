//! The limit on a process's open files, each of which a connection counts against.

use std::io;

/// Raises this process's soft limit as far as its hard limit allows. Children inherit it.
pub(crate) fn raise_limit() {
    #[cfg(unix)]
    if let Some(limits) = limits() {
        // macOS refuses more than its `OPEN_MAX`, and Linux more than `fs.nr_open`.
        for wanted in [1 << 16, 10_240].map(|wanted| limits.rlim_max.min(wanted)) {
            let raised = libc::rlimit { rlim_cur: wanted.max(limits.rlim_cur), ..limits };
            // SAFETY: the call only reads `raised`, which outlives it.
            if unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raised) } == 0 {
                return;
            }
        }
    }
}

#[cfg(unix)]
fn limits() -> Option<libc::rlimit> {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call only writes `limits`, which outlives it.
    (unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) } == 0).then_some(limits)
}

/// Whether `error` says that this process has reached its limit.
pub(crate) fn are_used_up(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::EMFILE) {
        return true;
    }
    error.get_ref().is_some_and(|inner| inner.is::<UsedUp>())
}

/// Names the limit, if that is what `error` is about.
pub(crate) fn explain(error: io::Error) -> io::Error {
    #[cfg(unix)]
    if let Some(limits) = limits().filter(|_| are_used_up(&error)) {
        return io::Error::other(UsedUp(limits.rlim_cur.to_string()));
    }
    error
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the process has reached its limit of {0} open files; raise the hard limit (`ulimit -Hn`, or \
     LimitNOFILE under systemd)"
)]
#[cfg_attr(not(unix), allow(dead_code, reason = "only Unix has such a limit"))]
struct UsedUp(String);
