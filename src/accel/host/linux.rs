//! The host on Linux, from /proc and the files of cgroups.
//!
//! `sysinfo` finds no limit for a cgroup that leaves the memory controller to one above it, and
//! reads no limit on swap.

use std::path::{Path, PathBuf};

use super::Memory;

pub(super) fn memory() -> Option<Memory> {
    memory_under(Path::new("/"))
}

/// The same for all processes of a machine, whatever their containers.
pub(crate) fn machine_id() -> String {
    read("/proc/sys/kernel/random/boot_id")
}

pub(crate) fn host_name() -> String {
    read("/proc/sys/kernel/hostname").trim().into()
}

/// The cores that this process is bound to, such as `0-3,8`.
pub(crate) fn allowed_cores() -> String {
    word_after(&read("/proc/self/status"), "Cpus_allowed_list:").unwrap_or_default().into()
}

fn memory_under(root: &Path) -> Option<Memory> {
    let meminfo = read(root.join("proc/meminfo"));
    let bytes = |label| number_after(&meminfo, label)?.checked_mul(1024);
    let installed = bytes("MemTotal:")?;
    let (mut resident, mut swap) = (installed, bytes("SwapTotal:").unwrap_or(0));
    let mut available = bytes("MemAvailable:").or_else(|| bytes("MemFree:"))?;
    let mut with_swap = u64::MAX;
    for cgroup in memory_cgroups(root).unwrap_or_default() {
        // No limit is an absent file, or the word `max`. Each version has its own files.
        let limit = |name| read(cgroup.join(name)).trim().parse().unwrap_or(u64::MAX);
        let most = limit("memory.max").min(limit("memory.limit_in_bytes"));
        resident = resident.min(most);
        swap = swap.min(limit("memory.swap.max"));
        with_swap = with_swap.min(limit("memory.memsw.limit_in_bytes"));
        available = available.min(most.saturating_sub(held_bytes(&cgroup)));
    }
    let total = resident.saturating_add(swap).min(with_swap);
    Some(Memory { total, available, is_capped: resident < installed })
}

/// What `cgroup` and those below it hold, less the page cache, which gives way.
fn held_bytes(cgroup: &Path) -> u64 {
    let stat = read(cgroup.join("memory.stat"));
    let either = |[v1, v2]: [&str; 2]| number_after(&stat, v1).or_else(|| number_after(&stat, v2));
    [["total_rss", "anon"], ["total_shmem", "shmem"]].into_iter().filter_map(either).sum()
}

/// The folder of this process's cgroup, and those above it, whose limits bind it too.
fn memory_cgroups(root: &Path) -> Option<Vec<PathBuf>> {
    let has_memory =
        |controllers: &str| controllers.split(',').any(|controller| controller == "memory");
    let memberships = read(root.join("proc/self/cgroup"));
    // Where both versions are mounted, the controller is version 1's if that lists it.
    let in_v1 = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has_memory(controllers).then_some(path)
    });
    let membership =
        in_v1.or_else(|| memberships.lines().find_map(|line| line.strip_prefix("0::")))?;
    read(root.join("proc/self/mountinfo")).lines().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let is_its_hierarchy = match Vec::from_iter(file_system.split(' '))[..] {
            ["cgroup", _, options] => has_memory(options),
            ["cgroup2", ..] => in_v1.is_none(),
            _ => false,
        };
        // A container may be shown only a part of the hierarchy.
        let mut fields = mount.split(' ').skip(3);
        let (shown, mount_point) = (fields.next()?, fields.next()?.strip_prefix('/')?);
        let below = Path::new(membership).strip_prefix(shown).ok().filter(|_| is_its_hierarchy)?;
        Some(below.ancestors().map(|path| root.join(mount_point).join(path)).collect())
    })
}

/// Empty if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

fn word_after<'a>(table: &'a str, label: &str) -> Option<&'a str> {
    table.lines().map(str::split_whitespace).find_map(|mut words| {
        let is_its_line = words.next() == Some(label);
        words.next().filter(|_| is_its_line)
    })
}

fn number_after(table: &str, label: &str) -> Option<u64> {
    word_after(table, label)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::{folder, write};

    const MEMINFO: &str =
        "MemTotal: 100 kB\nMemFree: 5 kB\nMemAvailable: 80 kB\nSwapTotal: 10 kB\n";
    const V2: &str = "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    fn memory_with(cgroup: &str, mounts: &str, files: &[(&str, &str)]) -> Memory {
        let root = folder();
        let proc = [
            ("proc/meminfo", MEMINFO),
            ("proc/self/cgroup", cgroup),
            ("proc/self/mountinfo", mounts),
        ];
        for (name, text) in proc.iter().chain(files) {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            write(&root, name, text);
        }
        memory_under(root.path()).unwrap()
    }

    #[test]
    fn with_no_limit_the_machine_counts() {
        let unlimited = [("cg/user/memory.max", "max\n"), ("cg/other/memory.max", "1\n")];
        let machine = Memory { total: 110 << 10, available: 80 << 10, is_capped: false };
        assert_eq!(memory_with("0::/user\n", V2, &unlimited), machine);
        assert_eq!(memory_with("", "", &[]), machine);
        assert_eq!(memory_under(folder().path()), None);
    }

    #[test]
    fn a_limit_past_the_machines_memory_or_on_swap_alone_is_no_cap() {
        let files = [("cg/pod/memory.max", "999999\n"), ("cg/pod/memory.swap.max", "0\n")];
        let expected = Memory { total: 100 << 10, available: 80 << 10, is_capped: false };
        assert_eq!(memory_with("0::/pod\n", V2, &files), expected);
    }

    #[test]
    fn the_tightest_of_nested_cgroups_counts() {
        let files = [
            ("cg/slurm/memory.max", "9000\n"),
            ("cg/slurm/memory.swap.max", "100\n"),
            ("cg/slurm/memory.stat", "anon_thp 1\nanon 7000\nfile 1500\nshmem 500\n"),
            ("cg/slurm/job/memory.max", "4000\n"),
            ("cg/slurm/job/memory.stat", "anon 1000\n"),
            ("cg/slurm/job/step/memory.max", "max\n"),
        ];
        let expected = Memory { total: 4100, available: 1500, is_capped: true };
        assert_eq!(memory_with("0::/slurm/job/step/task\n", V2, &files), expected);
    }

    #[test]
    fn version_1_counts_in_a_container_that_is_shown_a_part_of_it() {
        let mounts = format!(
            "{V2}31 23 0:27 /docker/a /v1/cpu rw - cgroup cgroup rw,cpu\n\
             32 23 0:28 /docker/a /v1/memory rw - cgroup cgroup rw,memory\n"
        );
        let files = [
            ("v1/memory/memory.limit_in_bytes", "4000\n"),
            ("v1/memory/memory.memsw.limit_in_bytes", "6000\n"),
            ("v1/memory/memory.stat", "rss 1\nshmem 1\ntotal_rss 900\ntotal_shmem 100\n"),
            ("v1/memory/inner/memory.limit_in_bytes", "9223372036854771712\n"),
        ];
        let cgroup = "5:cpu:/docker/a\n4:memory:/docker/a/inner\n0::/\n";
        let expected = Memory { total: 6000, available: 3000, is_capped: true };
        assert_eq!(memory_with(cgroup, &mounts, &files), expected);
    }
}
