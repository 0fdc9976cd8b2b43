//! What the global order does for transfers that run beside kernels. All devices must agree on it,
//! so it is decided before the split. `lower/waits.rs` does the rest for each device.

use std::collections::HashMap;

use hetr_graph::NodeId;
use hetr_graph::program::CollectiveKind;

use crate::compress::compressions;
use crate::placed::Placed;

/// A message of this size is worth its round trips.
const BUCKET_BYTES: usize = 1 << 20;
/// Buckets grow from this size, because at first the link would only stand idle.
const FIRST_BUCKET_BYTES: usize = 128 << 10;

/// Starts each transfer of a variable about one large transfer earlier than it is needed.
pub fn prefetch(placed: Placed) -> Placed {
    let module = &placed.module;
    let travels = |id: NodeId| placed.remote_transfer(id).is_some();
    let transfers: Vec<_> = module.iter().filter(|(id, _)| travels(*id)).collect();
    let is_variable = |id: NodeId| module.is_parameter(&module[id]);
    let fetches = transfers.iter().filter(|(_, node)| is_variable(node.inputs[0]));
    let room = fetches.map(|(_, node)| node.ty.bytes()).max().unwrap_or(0) / 2;

    // Each node runs at the place of the first of these, in the order of the second.
    let mut keys: Vec<_> = module.iter().map(|(id, _)| (id, id)).collect();
    let (mut anchor, mut between) = (0, 0);
    for (at, &(id, node)) in transfers.iter().enumerate().skip(1) {
        while between > room {
            anchor += 1;
            between -= transfers[anchor].1.ty.bytes();
        }
        let (source, place) = (node.inputs[0], transfers[anchor.min(at - 1)].0);
        if is_variable(source) {
            keys[id.index()].0 = place;
            for source in module[source].inputs.iter().chain([&source]) {
                keys[source.index()].0 = keys[source.index()].0.min(place);
            }
        }
        between += node.ty.bytes();
    }
    keys.sort_unstable();
    placed.reordered(keys.into_iter().map(|(_, id)| id).collect())
}

/// Small all-reduces that go as one, where the last of them stands.
#[derive(Default)]
pub struct Buckets {
    /// The bucket of each transfer that is in one.
    of: HashMap<NodeId, usize>,
    members: Vec<Vec<NodeId>>,
}

impl Buckets {
    /// A bucket takes members until it is full or one of them is read.
    pub fn new(placed: &Placed) -> Self {
        let (mut buckets, mut open) = (Self::default(), HashMap::new());
        // The room in each bucket, and the bytes of all all-reduces so far.
        let (mut room, mut earlier): (Vec<usize>, usize) = Default::default();
        let compressed = compressions(placed);
        for (id, node) in placed.module.iter() {
            for bucket in node.inputs.iter().filter_map(|input| buckets.of.get(input)) {
                room[*bucket] = 0;
            }
            let Some(transfer) = placed.remote_transfer(id) else { continue };
            let Some(kind @ CollectiveKind::AllReduce(_)) =
                transfer.collective().map(|pattern| pattern.kind)
            else {
                continue;
            };
            let (bytes, size) = (node.ty.bytes(), earlier.clamp(FIRST_BUCKET_BYTES, BUCKET_BYTES));
            earlier = earlier.saturating_add(bytes);
            if !(1..size).contains(&bytes) || compressed.contains_key(&id) {
                continue;
            }
            let key = (&transfer.to.mesh, transfer.partials().to_vec(), kind, node.ty.dtype);
            let bucket = open.entry(key).or_insert(usize::MAX);
            if room.get(*bucket).is_none_or(|&room| room == 0) {
                *bucket = room.len();
                room.push(size);
                buckets.members.push(Vec::new());
            }
            room[*bucket] = room[*bucket].saturating_sub(bytes);
            buckets.members[*bucket].push(id);
            buckets.of.insert(id, *bucket);
        }
        buckets
    }

    /// The transfers that go together with `id`, itself included, unless it goes alone.
    pub fn of(&self, id: NodeId) -> Option<&[NodeId]> {
        Some(&self.members[*self.of.get(&id)?][..]).filter(|members| members.len() > 1)
    }
}
