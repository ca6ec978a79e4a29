//! The limit on a process's open files, each of which a connection counts against.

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
