//! How much memory this process can ever get.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

/// What one process may take: the [`shared_limit`], or less under `ulimit -v`.
pub fn limit() -> u64 {
    let space = rustix::process::getrlimit(rustix::process::Resource::As).current;
    shared_limit().min(space.unwrap_or(u64::MAX))
}

/// The machine's memory and swap, or what a cgroup allows of them. It does not count what is in use,
/// so the answer is the same on every run. Outside Linux there is no limit.
pub fn shared_limit() -> u64 {
    static LIMIT: OnceLock<u64> = OnceLock::new();
    *LIMIT.get_or_init(|| limit_under(Path::new("/")))
}

/// What this process could take now, with no swapping. Outside Linux, half of the memory.
pub fn available() -> u64 {
    limit().min(meminfo(Path::new("/"), "MemAvailable:").unwrap_or_else(|| installed() / 2))
}

/// All the machine's memory, on any system.
#[allow(unsafe_code)]
fn installed() -> u64 {
    // SAFETY: the call touches no memory.
    let sizes =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    sizes.into_iter().map(|size| size as u64).fold(1, u64::saturating_mul)
}

fn meminfo(root: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let kibibytes = |line: &str| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok();
    text.lines().find_map(kibibytes).map(|count: u64| count << 10)
}

fn limit_under(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let mut memory = meminfo(root, "MemTotal:").unwrap_or(u64::MAX);
    let mut swap = meminfo(root, "SwapTotal:").unwrap_or(0);
    let mut both = u64::MAX;

    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", group)
            }
            _ => continue,
        };
        // The limits of all enclosing groups hold. A container sees its own at the top.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let bytes = |file| read(&folder.join(file)).trim().parse().unwrap_or(u64::MAX);
            memory = memory.min(bytes("memory.max")).min(bytes("memory.limit_in_bytes"));
            swap = swap.min(bytes("memory.swap.max"));
            both = both.min(bytes("memory.memsw.limit_in_bytes"));
        }
    }
    memory.saturating_add(swap).min(both)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_machine_and_all_enclosing_cgroups_counts() {
        let limit = |files: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            for (path, text) in
                [&[("proc/meminfo", "MemTotal:  8 kB\nSwapTotal: 1 kB")], files].concat()
            {
                fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
                fs::write(root.path().join(path), text).unwrap();
            }
            limit_under(root.path())
        };
        assert_eq!(limit(&[]), 9216);
        let version_2 = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/memory.max", "3000\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.swap.max", "0\n"),
        ];
        assert_eq!(limit(&version_2), 3000);
        let container = [
            ("proc/self/cgroup", "5:pids:/other\n4:cpu,memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "2500\n"),
        ];
        assert_eq!(limit(&container), 2500);
        assert_eq!(limit(&container[..2]), 3024);
    }
}
