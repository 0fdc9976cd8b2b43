//! How devices divide attention on a split sequence: by a ring of blocks, by heads, or with all keys.

use std::ops::Range;

use hetr_graph::op::{Attention, Band};
use hetr_graph::{Binary, Cut, Elementwise, Module, Node, NodeId, Op, Phase, Scalar};

use crate::choice::Choice;

/// The most nodes of a bias that are looked at.
const MAX_BIAS_NODES: usize = 64;

/// The queries and the keys of some scores.
pub type Tile = [Range<usize>; 2];

/// Who computes which scores, among devices that each own some queries and some keys. In round `r`
/// each works with the one `r` places before it, so no two need the same partner at once.
pub struct Ring {
    band: Band,
    owned: Vec<Tile>,
    /// Whether the owner of keys may take on their scores, and whether all own equally much.
    balances: bool,
    is_even: bool,
}

/// One device's work in one round.
pub struct Turn {
    pub tile: Tile,
    /// Whether the partner sends its queries, rather than its keys and values.
    pub has_own_keys: bool,
}

impl Ring {
    pub fn new(band: Band, owned: Vec<Tile>) -> Self {
        let lengths = || owned.iter().map(|[queries, _]| queries.len());
        let (least, most) = (lengths().min().unwrap_or(0), lengths().max().unwrap_or(0));
        // A window gives all about the same work as it is.
        let is_triangle = band.before.is_none() && band.after.is_some();
        Self { band, balances: is_triangle && least > 0, is_even: most <= least + 1, owned }
    }

    pub fn size(&self) -> usize {
        self.owned.len()
    }

    /// The place that is `round` before `own`.
    pub fn partner(&self, own: usize, round: usize) -> usize {
        (own + self.size() - round) % self.size()
    }

    fn visible(&self, queries: usize, keys: usize) -> Option<Tile> {
        self.band.trimmed(&self.owned[queries][0], &self.owned[keys][1])
    }

    /// The scores of one place's `queries` on another's `keys`, as the part that each computes.
    ///
    /// Under a causal mask only one of two places has any on the other. Equal places take turns at
    /// those by their distance; otherwise each takes half, which is in proportion to what it owns.
    fn divided(&self, queries: usize, keys: usize) -> [Option<Tile>; 2] {
        let Some([all, seen]) = self.visible(queries, keys) else { return [None, None] };
        let distance = self.partner(queries, keys);
        let kept = match (2 * distance).cmp(&self.size()) {
            _ if !self.balances || self.visible(keys, queries).is_some() => all.len(),
            std::cmp::Ordering::Less if self.is_even => all.len(),
            std::cmp::Ordering::Greater if self.is_even => 0,
            _ => all.len() / 2,
        };
        [all.start..all.start + kept, all.start + kept..all.end]
            .map(|part| self.band.trimmed(&part, &seen))
    }

    /// What the place `own` computes in a round, if anything.
    pub fn turn(&self, own: usize, round: usize) -> Option<Turn> {
        let partner = self.partner(own, round);
        let ([first, _], [_, second]) = (self.divided(own, partner), self.divided(partner, own));
        let helps = || second.map(|tile| Turn { tile, has_own_keys: true });
        first.map(|tile| Turn { tile, has_own_keys: false }).or_else(helps)
    }

    /// The rows that travel in the forward pass: of keys and values, or of queries and results.
    fn rows_sent(&self) -> usize {
        let turns =
            (0..self.size()).flat_map(|own| (1..self.size()).map(move |round| (own, round)));
        let turns = turns.filter_map(|(own, round)| self.turn(own, round));
        turns.map(|turn| 2 * turn.tile[usize::from(!turn.has_own_keys)].len()).sum()
    }
}

/// The forward op of any attention whose sequence can be split, and where its bias is, if it has one.
pub fn attention_of(node: &Node) -> Option<(Attention, Option<usize>)> {
    let (forward, first_extra) = match &node.op {
        Op::Attention(op) => (*op, 3),
        Op::AttentionGrad(op) => (op.forward, 6),
        Op::AttentionAt(op) => (op.unmasked(), 4),
        _ => return None,
    };
    Some((forward, forward.extras(&Vec::from_iter(first_extra..node.inputs.len())).bias))
}

/// Changes the split of each attention for which a ring is not the best way, or not exact.
pub fn choose_methods(module: &Module, choices: &mut [Option<Choice>]) {
    let trains = module.nodes.iter().any(|node| node.origin.phase == Phase::Backward);
    for (node, choice) in module.nodes.iter().zip(choices) {
        let (Some((op, bias)), Some(choice)) = (attention_of(node), choice) else { continue };
        let batch = module[node.inputs[0]].ty.rank() - 2;
        let [query, key] = [0, 1].map(|at| choice.factors.operands[at][batch].expect("it has one"));
        if choice.cuts[key].is_whole() {
            continue;
        }
        let bias = bias.map(|at| module.broadcast_base(node.inputs[at]));
        let varies = |(base, axes): &(NodeId, Vec<usize>)| {
            axes.iter().zip(module[*base].ty.shape()).any(|(&axis, len)| axis == batch && len > 1)
        };
        let is_dense = bias.as_ref().is_some_and(varies);
        let may_ring = !is_dense && bias.is_none_or(|(base, _)| is_mask(module, base));
        let by_heads = by_heads(choice, batch, [query, key]).filter(|_| !is_dense);
        // A cache is long and stays where it is, so it never moves to the heads.
        let by_heads = by_heads.filter(|_| !matches!(node.op, Op::AttentionAt(_)));
        let ring_costs_more = || {
            let owned = choice.cuts[query].parts().zip(choice.cuts[key].parts()).map(Tile::from);
            let ring = Ring::new(op.visible(), owned.collect());
            let rows = choice.cuts[query].extent() + choice.cuts[key].extent();
            // The backward pass of a ring sends twice what the forward pass does.
            let [passes, ring_passes] = if trains { [2, 3] } else { [1, 1] };
            2 * rows * (ring.size() - 1) * passes < ring.rows_sent() * ring.size() * ring_passes
        };
        let whole = match by_heads.filter(|_| !may_ring || ring_costs_more()) {
            Some((head, cut)) => {
                choice.cuts[head] = cut;
                vec![query, key]
            }
            None if may_ring => Vec::new(),
            None => vec![key],
        };
        whole.into_iter().for_each(|own| choice.cuts[own] = Cut::whole(choice.cuts[own].extent()));
    }
}

/// One of the `batch` factors, and its split along the mesh axes of both `sequences`, if it divides
/// exactly in their proportions.
fn by_heads(choice: &Choice, batch: usize, sequences: [usize; 2]) -> Option<(usize, Cut)> {
    let (Choice { mesh, cuts, .. }, along) = (choice, &choice.cuts[sequences[0]].along);
    let parts = |&axis: &usize| {
        let shares = || mesh.axes[axis].shares.iter().map(|&share| share as usize);
        shares().sum::<usize>() / shares().fold(0, hetr_graph::op::gcd)
    };
    let parts = along.iter().map(parts).fold(1, usize::saturating_mul);
    let divides = |&head: &usize| cuts[head].parts().all(|part| part.len().is_multiple_of(parts));
    let head = (0..batch).rev().find(divides).filter(|_| *along == cuts[sequences[1]].along)?;
    Some((head, along.iter().fold(cuts[head].clone(), |cut, &axis| cut.refined(mesh, axis))))
}

/// Whether `bias` can only be zero or minus infinity. A finite bias may be so large that it swallows
/// the log-sum-exp by which blocks merge.
fn is_mask(module: &Module, bias: NodeId) -> bool {
    let mut waiting = vec![bias];
    for _ in 0..MAX_BIAS_NODES {
        let Some(node) = waiting.pop().map(|id| &module[id]) else { return true };
        let is_level = |value| [0.0, f64::NEG_INFINITY].map(Scalar::Float).contains(&value);
        match &node.op {
            Op::Constant(constant) if constant.value.scalars().all(is_level) => {}
            Op::Elementwise(Elementwise::Select) => waiting.extend(&node.inputs[1..]),
            Op::Elementwise(Elementwise::Cast | Elementwise::Binary(Binary::Add))
            | Op::Broadcast(_)
            | Op::Reshape(_)
            | Op::Slice(_) => waiting.extend(&node.inputs),
            _ => return false,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use hetr_graph::apportion;

    use super::*;

    #[test]
    fn causal_work_is_in_proportion_to_the_shares_and_done_once() {
        for shares in [&[1, 1][..], &[1; 3], &[1; 4], &[1; 7], &[3, 1], &[1, 2, 5]] {
            let (len, total) = (3360, shares.iter().sum::<u32>());
            let parts =
                Vec::from_iter(apportion(len, shares).windows(2).map(|ends| ends[0]..ends[1]));
            let ring = Ring::new(
                Band::CAUSAL,
                parts.into_iter().map(|part| [part.clone(), part]).collect(),
            );
            let work = |own| {
                let turns = (0..shares.len()).filter_map(|round| ring.turn(own, round));
                let scores = |[queries, keys]: Tile| {
                    queries.map(move |query| (query + 1).min(keys.end) - keys.start)
                };
                turns.flat_map(|turn| scores(turn.tile)).sum::<usize>()
            };
            let all = len * (len + 1) / 2;
            assert_eq!((0..shares.len()).map(work).sum::<usize>(), all);
            for (own, &share) in shares.iter().enumerate() {
                assert_eq!(work(own), all / total as usize * share as usize, "{shares:?}");
            }
        }
    }
}
