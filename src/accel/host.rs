//! What the system says of the host's memory.

/// The most memory that this process could hold, as far as the system says.
///
/// Linux grants mappings that it cannot back and kills the process later, so pools check.
pub(crate) fn host_memory() -> usize {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let meminfo = read("/proc/meminfo");
    let field = |name: &str| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
    };
    let container = read("/sys/fs/cgroup/memory.max").trim().parse().unwrap_or(usize::MAX);
    let resident = field("MemTotal:").or_else(physical_memory).unwrap_or(usize::MAX).min(container);
    resident.saturating_add(field("SwapTotal:").unwrap_or(0))
}

#[cfg(unix)]
fn physical_memory() -> Option<usize> {
    // SAFETY: `sysconf` takes no pointer, and gives -1 for what it does not know.
    let [pages, page] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    usize::try_from(pages).ok()?.checked_mul(page.try_into().ok()?)
}

#[cfg(not(unix))]
fn physical_memory() -> Option<usize> {
    None
}
