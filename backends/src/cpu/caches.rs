//! The sizes of a core's caches, which block sizes follow from.

use std::sync::LazyLock;

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    /// The first level, for data.
    pub l1: usize,
    pub l2: usize,
}

impl Caches {
    /// Those of the first core, or usual ones where the system does not tell.
    pub fn of_host() -> Self {
        static HOST: LazyLock<Caches> = LazyLock::new(|| Caches {
            l1: size(0).unwrap_or(32 << 10).clamp(16 << 10, 128 << 10),
            // A larger one is shared among cores.
            l2: size(2).unwrap_or(512 << 10).clamp(256 << 10, 2 << 20),
        });
        *HOST
    }
}

fn size(index: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}
