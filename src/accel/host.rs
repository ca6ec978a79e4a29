//! What the system says of the host's memory.

/// The most memory that this process could hold, as far as the system says.
///
/// Linux grants mappings that it cannot back and kills the process later, so pools check.
pub(crate) fn host_memory() -> usize {
    let resident = meminfo("MemTotal:").or_else(physical_memory).unwrap_or(usize::MAX);
    resident.min(container_limit()).saturating_add(meminfo("SwapTotal:").unwrap_or(0))
}

/// The memory that could be taken now without swapping. Where the system does not say, a guess.
pub(crate) fn available_host_memory() -> usize {
    const GUESS: usize = 1 << 30;
    let free = meminfo("MemAvailable:").or_else(|| Some(physical_memory()? / 4)).unwrap_or(GUESS);
    let held = number_after("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    free.min(container_limit().saturating_sub(held))
}

fn meminfo(name: &str) -> Option<usize> {
    number_after("/proc/meminfo", name)?.checked_mul(1024)
}

fn container_limit() -> usize {
    number_after("/sys/fs/cgroup/memory.max", "").unwrap_or(usize::MAX)
}

fn number_after(path: &str, label: &str) -> Option<usize> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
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
