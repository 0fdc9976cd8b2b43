//! The ways to divide a model, as they are written.

use std::fmt;
use std::str::FromStr;

use hetr_graph::Shard;

use super::{DATA, EXPERT, LONG, PIPELINE, StrategyError, TENSOR};

/// Each way to split: its name, its mesh axis, and what it shards.
pub(super) const WAYS: [(&str, usize, Option<Shard>); 10] = [
    ("data", DATA, None),
    ("tensor", TENSOR, None),
    ("pipeline", PIPELINE, None),
    ("fsdp", DATA, Some(Shard::Parameters)),
    ("zero1", DATA, Some(Shard::State)),
    ("zero2", DATA, Some(Shard::Gradients)),
    ("hybrid", TENSOR, None),
    ("sequence", LONG, None),
    ("space", LONG, None),
    ("expert", EXPERT, None),
];
pub(super) const HYBRID: usize = 6;
const SEQUENCE: usize = 7;
const SPACE: usize = 8;
const BY_EXPERT: usize = 9;

/// How to divide a model among devices, written as on the command line: `data`, `tensor`,
/// `pipeline`, `hybrid`, `fsdp`, `zero1`, `zero2`, `sequence`, `space`, `expert`, or a mix with sizes
/// such as `data=2,tensor=2,pipeline=2`. One size may be left out, and takes the remaining devices.
/// `auto` leaves it to a search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// Positions in [`WAYS`], with their sizes. `auto` has none.
    pub(super) ways: Vec<(usize, Option<usize>)>,
}

impl Split {
    #[doc(hidden)]
    pub const AUTO: Self = Self { ways: Vec::new() };

    #[doc(hidden)]
    pub fn data() -> Self {
        Self { ways: vec![(0, None)] }
    }

    #[doc(hidden)]
    pub fn is_auto(&self) -> bool {
        self.ways.is_empty()
    }

    #[doc(hidden)]
    pub fn may_be_pipeline(&self) -> bool {
        self.is_auto() || self.ways.iter().any(|&(way, _)| WAYS[way].1 == PIPELINE || way == HYBRID)
    }

    /// The split for a mesh of these sizes.
    pub(crate) fn of(sizes: [usize; 3], shard: Option<Shard>) -> Self {
        let way = |axis| {
            WAYS.iter().position(|way| (way.1, way.2) == (axis, shard.filter(|_| axis == DATA)))
        };
        let used = (0..3).filter(|&axis| sizes[axis] > 1);
        match Vec::from_iter(used.filter_map(|axis| Some((way(axis)?, Some(sizes[axis]))))) {
            ways if ways.len() > 1 => Self { ways },
            ways => {
                ways.first().map_or_else(Self::data, |&(way, _)| Self { ways: vec![(way, None)] })
            }
        }
    }

    /// The split of a long axis, which `is_space` or a sequence, in each of so many `replicas`.
    pub(crate) fn long(is_space: bool, replicas: usize) -> Self {
        let data = (replicas > 1).then_some((0, Some(replicas)));
        Self {
            ways: [(if is_space { SPACE } else { SEQUENCE }, None)]
                .into_iter()
                .chain(data)
                .collect(),
        }
    }

    /// Whether it is one way over all devices.
    pub(crate) fn is_plain(&self) -> bool {
        self.ways.len() == 1
    }

    pub(crate) fn expert() -> Self {
        Self { ways: vec![(BY_EXPERT, None)] }
    }

    /// The same with `hybrid` for `tensor`.
    pub(crate) fn hybrid(&self) -> Self {
        let way =
            |&(way, size): &(usize, _)| (if WAYS[way].1 == TENSOR { HYBRID } else { way }, size);
        Self { ways: self.ways.iter().map(way).collect() }
    }
}

impl FromStr for Split {
    type Err = StrategyError;

    fn from_str(text: &str) -> Result<Self, StrategyError> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::AUTO);
        }
        let mut ways: Vec<(usize, Option<usize>)> = Vec::new();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (name, size) = part
                .split_once(['=', ':'])
                .map_or((part, None), |(name, size)| (name.trim(), Some(size)));
            let way =
                WAYS.iter().position(|way| way.0.eq_ignore_ascii_case(name)).ok_or_else(|| {
                    StrategyError(format!(
                        "unknown split {name:?}; there are {}, and auto on its own",
                        WAYS.map(|way| way.0).join(", ")
                    ))
                })?;
            let size = size
                .map(|size| size.trim().parse().ok().filter(|&size| size > 0).ok_or(size))
                .transpose();
            let size =
                size.map_err(|size| StrategyError(format!("{size:?} is not a number of devices")))?;
            if let Some((other, _)) = ways.iter().find(|(other, _)| WAYS[*other].1 == WAYS[way].1) {
                return Err(StrategyError(format!(
                    "{} and {name} cannot be mixed",
                    WAYS[*other].0
                )));
            }
            ways.push((way, size));
        }
        if ways.is_empty() || ways.iter().filter(|(_, size)| size.is_none()).count() > 1 {
            return Err(StrategyError(format!(
                "in {text:?}, name a split, and give all but one a size: data,tensor=2"
            )));
        }
        Ok(Self { ways })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_auto() {
            return f.write_str("auto");
        }
        let way = |&(way, size): &(usize, Option<usize>)| match size {
            Some(size) => format!("{}={size}", WAYS[way].0),
            None => WAYS[way].0.to_owned(),
        };
        f.write_str(&self.ways.iter().map(way).collect::<Vec<_>>().join(","))
    }
}
