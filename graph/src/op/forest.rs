//! Ensembles of decision trees.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Factors, Rounds, Rules, Signature, ensure};
use crate::{DType, Dim, Kind, Reduction, Round, Type, Val};

/// `(x[row, feature], roots[group, tree], links[node, 5], thresholds[node], leaves[leaf, value])` to
/// `[row, group, value]`: for each group of trees, the sum of the leaves that a row reaches.
///
/// The links of a node are where to go if its feature is NaN, less than its threshold, greater and
/// equal, and then that feature. The first nodes are the leaves, and lead to themselves. A number that
/// names no node or feature gives a result without meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Forest {
    /// The most steps from a root to a leaf.
    pub depth: usize,
}

impl Rules for Forest {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let (all @ [x, roots, links, thresholds, leaves], result) =
            (types.exactly()?, types.result);
        ensure!(
            all.map(Type::rank) == [2, 2, 2, 1, 2] && result.rank() == 3,
            "the ranks do not fit"
        );
        let nodes = thresholds.dims[0].len;
        let fits = links.shape() == [nodes, 5]
            && (1..=nodes).contains(&leaves.dims[0].len)
            && x.dims[1].len > 0;
        ensure!(fits, "its tables do not fit");
        ensure!([roots.dtype, links.dtype] == [DType::I32; 2], "nodes are numbered in i32");
        types.same_dtype(&[x, thresholds, leaves])?;
        types.of_kind(&[Kind::Float])
    }

    fn factors(&self, _: &Signature<'_>) -> Factors {
        let [row, group, value, tree] = [0, 1, 2, 3].map(Some);
        let operands =
            vec![vec![row, None], vec![group, tree], vec![None; 2], vec![None], vec![None, value]];
        Factors::new(operands, vec![row, group, value])
    }

    /// It is constant between its thresholds, and its leaves are no weights.
    fn gradient<'e>(&self, _: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        None
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        let walks = types.operands[0].dims[0].len as u64 * types.operands[1].elements() as u64;
        walks.saturating_mul((4 * self.depth + types.result.dims[2].len) as u64)
    }
}

impl Composite for Forest {
    /// All rows go down all trees together, a level in each round.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let &[x, roots, links, thresholds, leaves] = operands else {
            unreachable!("it was checked")
        };
        let first = roots.broadcast(&[1, 2], &[&result.dims[..1], &roots.dims()].concat());
        let link = |node: Val<'e>, which: Val<'e>| {
            links.flat().gather(0, node.cast(DType::I64) * 5 + which)
        };
        let step = |state: &[Val<'e>], _: &[Val<'e>]| {
            let (node, threshold) = (state[0], thresholds.gather(0, state[0]));
            let feature = x.gather(1, link(node, node.fill(4).cast(DType::I64)));
            let which =
                feature.le(threshold).cast(DType::I64) + feature.ge(threshold).cast(DType::I64) * 2;
            Ok(Round { state: vec![link(node, which)], outputs: Vec::new() })
        };
        let reached = x.emitter.repeat(
            Rounds::along(Dim::unlabelled(self.depth), false),
            &[first],
            &[],
            step,
        );
        leaves
            .gather(0, reached.expect("a round keeps its types").state[0])
            .reduce(Reduction::Sum, &[2])
    }
}

impl fmt::Display for Forest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "forest of depth {}", self.depth)
    }
}
