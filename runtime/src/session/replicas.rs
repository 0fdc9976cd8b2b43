//! Checking that ranks which read the same elements of an input were fed the same values. Each rank
//! takes a checksum of every box that it shares with another, and these travel with what the ranks
//! tell each other before a call anyway.

use std::collections::HashMap;
use std::ops::Range;

use hetr_graph::{Op, Region, runs};
use serde::{Deserialize, Serialize};

use crate::compile::Compiled;
use crate::{Device, Error, Result};

/// Of one box of an input.
#[derive(Serialize, Deserialize)]
pub struct Checksum {
    /// Which of the calls that are made together.
    call: usize,
    input: String,
    region: Region,
    crc: u32,
}

/// Those of the `bytes` that `device` is fed for this `region` of an `input` of a `call`.
pub fn checksums(
    (call, compiled): (usize, &Compiled),
    device: &Device,
    (input, region): (&str, &Region),
    bytes: &[u8],
) -> Vec<Checksum> {
    let (placed, mut shared) = (&compiled.plan.placed, Vec::<Region>::new());
    // An input that several ops read may have a placement for each.
    for (id, node) in placed.module.iter() {
        if !matches!(&node.op, Op::Input(read) if read.name == input) {
            continue;
        }
        let placement = placed.placement(id);
        for (member, _) in placement.mesh.devices.iter().enumerate().filter(|(_, d)| *d != device) {
            let overlap =
                |(a, b): (&Range<usize>, Range<usize>)| a.start.max(b.start)..a.end.min(b.end);
            let both = Vec::from_iter(region.iter().zip(placement.region(member)).map(overlap));
            if !both.iter().any(Range::is_empty) && !shared.contains(&both) {
                shared.push(both);
            }
        }
    }
    let shape = Vec::from_iter(region.iter().map(Range::len));
    let checksum = |both: Region| {
        let inner = both.iter().zip(region).map(|(a, b)| a.start - b.start..a.end - b.start);
        let (size, mut hasher) =
            (bytes.len() / shape.iter().product::<usize>(), crc32fast::Hasher::new());
        runs(&shape, size, &Vec::from_iter(inner)).for_each(|(run, _)| hasher.update(&bytes[run]));
        Checksum { call, input: input.into(), region: both, crc: hasher.finalize() }
    };
    shared.into_iter().map(checksum).collect()
}

/// Names the first input in which the checksums of two ranks differ.
pub fn compare(by_rank: &[Vec<Checksum>]) -> Result<()> {
    let mut seen = HashMap::new();
    for (rank, checksums) in by_rank.iter().enumerate() {
        for Checksum { call, input, region, crc } in checksums {
            let (first, theirs) = *seen.entry((call, input, region)).or_insert((rank, crc));
            if theirs != crc {
                let problem = format!(
                    "is an input that ranks {first} and {rank} both read, but they feed it different \
                     values; all ranks must feed the same array, so make any random one from one seed"
                );
                return Err(Error::Tensor { name: input.clone(), problem });
            }
        }
    }
    Ok(())
}
