//! Where the scales of a block are, as literals. A table in memory would cost a load before each load.

use hetr_graph::blocks::{BlockLayout, Packed};

/// For the scales (0) or the minimums (1): the byte, shift and width of their low and of their high
/// bits. Each is its least value, and four bits for each group that are added to that.
pub fn members(layout: BlockLayout, which: usize) -> [(u64, u64); 6] {
    let of_group = |group: usize| {
        let Packed { low, high, .. } = layout.scale_and_min(group)[which];
        [low, high].map(|bits| [bits.byte as u64, bits.shift.into(), bits.width.into()]).concat()
    };
    let groups = Vec::from_iter((0..layout.elements / layout.group).map(of_group));
    std::array::from_fn(|member| {
        let values = groups.iter().map(|group| group[member]);
        let least = values.clone().min().unwrap_or(0);
        assert!(values.clone().all(|value| value - least < 16), "the scales of a block are close");
        (least, values.rev().fold(0, |steps, value| steps << 4 | (value - least)))
    })
}
