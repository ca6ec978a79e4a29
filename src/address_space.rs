//! Limits on address space, such as `ulimit -v`, which count memory that is only reserved.
//!
//! A large reservation that just fits leaves nothing for what comes later, so a run could fail under
//! a limit that is higher than one it passes under.

/// The lower of `ulimit -v` and `ulimit -d`, in bytes, if either is set.
pub(crate) fn limit() -> Option<usize> {
    #[cfg(unix)]
    {
        let limits = [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| {
            let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
            // SAFETY: the pointer is to a live `rlimit`, which a failure leaves as it is.
            unsafe { libc::getrlimit(resource, &mut limit) };
            limit.rlim_cur
        });
        let lowest = limits.into_iter().filter(|&limit| limit != libc::RLIM_INFINITY).min()?;
        usize::try_from(lowest).ok()
    }
    #[cfg(not(unix))]
    None
}

/// glibc reserves an arena of 64 MiB for each thread, up to 8 for each core. This keeps them to a
/// small part of the limit, unless the user has set their count. Call it before any thread starts.
#[cfg(feature = "cli")]
pub(crate) fn limit_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if let Some(limit) = limit().filter(|_| std::env::var_os("MALLOC_ARENA_MAX").is_none()) {
        const LIMIT_PER_ARENA: usize = 2 << 30;
        let arenas = (1 + limit / LIMIT_PER_ARENA).min(8 * crate::workers::cores());
        // SAFETY: `mallopt` takes no pointer.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, arenas as libc::c_int) };
    }
}
