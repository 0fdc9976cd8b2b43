//! Reads the trees of an ensemble from its attributes, and lays them out for [`Forest`](hetr_graph::op::Forest).

use std::collections::HashMap;

use hetr_graph::{Array, DType, Element, Scalar};

use crate::program::{Attribute, Node};
use crate::tensors::Tensors;
use crate::{Result, ensure};

/// By the number that `TreeEnsemble` gives each.
pub const AGGREGATES: [&str; 4] = ["AVERAGE", "SUM", "MIN", "MAX"];
const MODES: [&str; 7] = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"];
/// For each mode, whether it holds of a feature that is less than the threshold, greater and equal.
const HOLDS: [[bool; 3]; 7] = {
    const T: bool = true;
    const F: bool = false;
    [[T, F, T], [T, F, F], [F, T, T], [F, T, F], [F, F, T], [T, T, F], [F, F, T]]
};
const NOT_EQUAL: usize = 5;
const MEMBER: usize = 6;
/// The most numbers in the table of leaves.
const MAX_VALUES: usize = 1 << 28;

#[derive(Clone, Copy)]
enum Link {
    Leaf(usize),
    Branch(usize),
}

struct Branch {
    feature: i64,
    threshold: f64,
    mode: usize,
    missing_is_true: bool,
    /// If its comparison is false, and if it is true.
    next: [Link; 2],
}

#[derive(Default)]
struct Trees {
    roots: Vec<Link>,
    branches: Vec<Branch>,
    /// For each leaf, targets with their values.
    leaves: Vec<Vec<(i64, f64)>>,
    is_f64: bool,
}

fn ints<'n>(node: &'n Node, name: &str) -> &'n [i64] {
    if let Some(Attribute::Ints(all)) = node.attributes.get(name) { all } else { &[] }
}

/// Lists that must have `len` entries each.
fn columns<'n, const N: usize>(
    node: &'n Node,
    names: [&str; N],
    len: usize,
) -> Result<[&'n [i64]; N]> {
    let short = names.iter().find(|name| ints(node, name).len() != len);
    short.map_or(Ok(names.map(|name| ints(node, name))), |name| {
        Err(format!("{name} must have {len} entries"))
    })
}

impl Trees {
    /// Those of a list or a tensor.
    fn numbers(&mut self, node: &Node, name: &str) -> Result<Vec<f64>> {
        match node.attributes.get(&format!("{name}_as_tensor")).or(node.attributes.get(name)) {
            Some(Attribute::Floats(all)) => Ok(all.iter().copied().map(f64::from).collect()),
            Some(Attribute::Tensor(data)) => {
                self.is_f64 |= data.dtype == DType::F64;
                Ok(data.read()?.scalars().map(f64::from_scalar).collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// For the ops that know a node by its tree and its id.
pub fn from_ids(node: &mut Node, tensors: &mut Tensors) -> Result<()> {
    let (mut trees, is_classifier) = (Trees::default(), node.operator.name.ends_with("Classifier"));
    let kind = if is_classifier { "class" } else { "target" };
    let (thresholds, weights) =
        (trees.numbers(node, "nodes_values")?, trees.numbers(node, &format!("{kind}_weights"))?);
    let names = [
        "nodes_treeids",
        "nodes_nodeids",
        "nodes_featureids",
        "nodes_falsenodeids",
        "nodes_truenodeids",
    ];
    let [tree, id, feature, if_false, if_true] = columns(node, names, thresholds.len())?;
    let modes = match node.attributes.get("nodes_modes") {
        Some(Attribute::Texts(modes)) if modes.len() == tree.len() => modes,
        _ => return Err(format!("nodes_modes must have {} entries", tree.len())),
    };

    let (mut links, mut branches) = (HashMap::with_capacity(tree.len()), Vec::new());
    for at in 0..tree.len() {
        let link = if modes[at] == "LEAF" {
            Link::Leaf(trees.leaves.len())
        } else {
            Link::Branch(branches.len())
        };
        match link {
            Link::Leaf(_) => trees.leaves.push(Vec::new()),
            Link::Branch(_) => branches.push(at),
        }
        ensure!(
            links.insert([tree[at], id[at]], link).is_none(),
            "tree {} has node {} twice",
            tree[at],
            id[at]
        );
        trees.roots.extend((at == 0 || tree[at] != tree[at - 1]).then_some(link));
    }
    let find = |tree, id| {
        links.get(&[tree, id]).copied().ok_or_else(|| format!("tree {tree} has no node {id}"))
    };
    for at in branches {
        let mode =
            MODES[..MEMBER].iter().position(|mode| modes[at].strip_prefix("BRANCH_") == Some(mode));
        trees.branches.push(Branch {
            feature: feature[at],
            threshold: thresholds[at],
            mode: mode.ok_or_else(|| format!("there is no mode {:?}", modes[at]))?,
            missing_is_true: ints(node, "nodes_missing_value_tracks_true").get(at) == Some(&1),
            next: [find(tree[at], if_false[at])?, find(tree[at], if_true[at])?],
        });
    }

    let names = ["treeids", "nodeids", "ids"].map(|name| format!("{kind}_{name}"));
    let [tree, id, target] = columns(node, names.each_ref().map(String::as_str), weights.len())?;
    let targets = match node.attributes.get("classlabels_strings") {
        _ if !is_classifier => node.int("n_targets").unwrap_or(1),
        Some(Attribute::Texts(labels)) if !labels.is_empty() => labels.len() as i64,
        _ => ints(node, "classlabels_int64s").len() as i64,
    };
    let is_binary = is_classifier && targets == 2 && target.iter().all(|own| *own == target[0]);
    for at in 0..weights.len() {
        if let Link::Leaf(leaf) = find(tree[at], id[at])? {
            trees.leaves[leaf].push((if is_binary { 0 } else { target[at] }, weights[at]));
        }
    }
    let aggregate = match node.attributes.get("aggregate_function") {
        Some(Attribute::Texts(name)) => {
            AGGREGATES.iter().position(|own| name.first().is_some_and(|name| name == own))
        }
        _ => None,
    };
    let is_positive = weights.iter().all(|&weight| weight >= 0.0);
    node.attributes.insert("is_positive".into(), Attribute::Ints(vec![is_positive.into()]));
    trees.store(node, tensors, if is_binary { 1 } else { targets }, aggregate.unwrap_or(1) as i64)
}

/// For `TreeEnsemble`, which knows nodes and leaves by their positions.
pub fn from_positions(node: &mut Node, tensors: &mut Tensors) -> Result<()> {
    let mut trees = Trees::default();
    let [splits, modes, weights, members] =
        ["nodes_splits", "nodes_modes", "leaf_weights", "membership_values"]
            .map(|name| trees.numbers(node, name));
    let (splits, modes, weights, members) = (splits?, modes?, weights?, members?);
    let names = [
        "nodes_featureids",
        "nodes_falsenodeids",
        "nodes_truenodeids",
        "nodes_falseleafs",
        "nodes_trueleafs",
    ];
    let [feature, if_false, if_true, false_is_leaf, true_is_leaf] =
        columns(node, names, splits.len())?;
    let [targets] = columns(node, ["leaf_targetids"], weights.len())?;
    let link = |at: i64, is_leaf: i64| {
        let (link, count): (fn(_) -> _, _) =
            if is_leaf != 0 { (Link::Leaf, weights.len()) } else { (Link::Branch, splits.len()) };
        usize::try_from(at)
            .ok()
            .filter(|&at| at < count)
            .map(link)
            .ok_or_else(|| format!("it has no node {at}"))
    };
    // A set becomes a chain of comparisons, whose further ones stand after the file's.
    let (mut sets, mut further) = (members.split(|member| member.is_nan()), Vec::new());
    for at in 0..splits.len() {
        let mode = modes
            .get(at)
            .map(|&mode| mode as usize)
            .filter(|&mode| mode <= MEMBER)
            .ok_or("a node has no mode")?;
        let thresholds =
            if mode == MEMBER { sets.next().unwrap_or_default() } else { &splits[at..=at] };
        let missing_is_true = ints(node, "nodes_missing_value_tracks_true").get(at) == Some(&1);
        let branch = |threshold, next| Branch {
            feature: feature[at],
            threshold,
            mode,
            missing_is_true,
            next,
        };
        let mut next =
            [link(if_false[at], false_is_leaf[at])?, link(if_true[at], true_is_leaf[at])?];
        let (&first, others) = thresholds.split_first().ok_or("a set has no members")?;
        for &threshold in others {
            further.push(branch(threshold, next));
            next[0] = Link::Branch(splits.len() + further.len() - 1);
        }
        trees.branches.push(branch(first, next));
    }
    trees.branches.extend(further);
    trees.roots =
        ints(node, "tree_roots").iter().map(|&root| link(root, 0)).collect::<Result<_>>()?;
    trees.leaves =
        targets.iter().zip(weights).map(|(&target, weight)| vec![(target, weight)]).collect();
    trees.store(
        node,
        tensors,
        node.int("n_targets").unwrap_or(1),
        node.int("aggregate_function").unwrap_or(1),
    )
}

/// What lies below a link.
#[derive(Clone, Copy, Default)]
struct Below {
    depth: usize,
    /// The least and the greatest target.
    targets: Option<[i64; 2]>,
}

impl Below {
    fn and(self, other: Self) -> Self {
        let both = self.targets.zip(other.targets).map(|(a, b)| [a[0].min(b[0]), a[1].max(b[1])]);
        Self {
            depth: self.depth.max(other.depth),
            targets: both.or(self.targets).or(other.targets),
        }
    }
}

impl Trees {
    /// That of each root.
    fn survey(&self) -> Result<Vec<Below>> {
        let (mut known, mut is_open) =
            (vec![None; self.branches.len()], vec![false; self.branches.len()]);
        let below = |known: &[Option<Below>], link| match link {
            Link::Branch(at) => known[at],
            Link::Leaf(at) => {
                let each = self.leaves[at]
                    .iter()
                    .map(|&(target, _)| Below { depth: 0, targets: Some([target; 2]) });
                Some(each.fold(Below::default(), Below::and))
            }
        };
        let mut path = self.roots.clone();
        while let Some(link) = path.pop() {
            let (Link::Branch(at), None) = (link, below(&known, link)) else { continue };
            let next = self.branches[at].next;
            if let [Some(a), Some(b)] = next.map(|link| below(&known, link)) {
                known[at] = Some(Below { depth: a.and(b).depth + 1, ..a.and(b) });
            } else {
                ensure!(!std::mem::replace(&mut is_open[at], true), "a tree has a cycle");
                path.extend([link, next[0], next[1]]);
            }
        }
        Ok(self.roots.iter().filter_map(|&root| below(&known, root)).collect())
    }

    /// Makes its tables the further inputs of `node`, in place of the attributes.
    fn store(
        mut self,
        node: &mut Node,
        tensors: &mut Tensors,
        targets: i64,
        aggregate: i64,
    ) -> Result<()> {
        let below = self.survey()?;
        let all = below.iter().copied().fold(Below::default(), Below::and);
        let is_target = |&(target, _): &(i64, f64)| (0..targets).contains(&target);
        ensure!(
            targets > 0 && self.leaves.iter().flatten().all(is_target),
            "a leaf is for none of its {targets} targets"
        );
        let features = self.branches.iter().map(|branch| branch.feature);
        ensure!(
            features.clone().all(|own| (0..i32::MAX.into()).contains(&own)),
            "a node reads no feature"
        );
        let (features, trees) = (features.max().map_or(0, |last| last + 1), self.roots.len());

        // Boosting gives each tree one target, and each target then sums only its own trees.
        let is_extreme = aggregate > 1;
        let is_by_target =
            !is_extreme && below.iter().all(|own| own.targets.is_none_or(|[a, b]| a == b));
        let (empty, width) =
            (Link::Leaf(self.leaves.len()), if is_by_target { 1 } else { targets as usize });
        self.leaves.push(Vec::new());
        ensure!(
            (targets as usize).max(self.leaves.len().saturating_mul(width)) <= MAX_VALUES,
            "its leaves have more than {MAX_VALUES} values"
        );
        let mut groups: Vec<Vec<Link>> = vec![
            Vec::new();
            if is_extreme {
                trees
            } else if is_by_target {
                targets as usize
            } else {
                1
            }
        ];
        for (tree, (&root, below)) in self.roots.iter().zip(below).enumerate() {
            let target =
                below.targets.filter(|_| is_by_target).map_or(0, |[only, _]| only as usize);
            groups[if is_extreme { tree } else { target }].push(root);
        }

        let none = [0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY][aggregate.clamp(0, 3) as usize];
        let mut values = vec![none; self.leaves.len() * width];
        for (row, leaf) in values.chunks_mut(width).zip(&self.leaves) {
            for &(target, value) in leaf {
                let own = &mut row[if is_by_target { 0 } else { target as usize }];
                *own = [*own + value, *own + value, own.min(value), own.max(value)]
                    [aggregate.clamp(0, 3) as usize];
            }
        }
        let (leaves, nodes) = (self.leaves.len(), self.leaves.len() + self.branches.len());
        let number = |link| match link {
            Link::Leaf(at) => Scalar::Int(at as i128),
            Link::Branch(at) => Scalar::Int((leaves + at) as i128),
        };
        let branch = |node: usize| Some(&self.branches[node.checked_sub(leaves)?]);
        let link = |at: &[usize]| match (branch(at[0]), at[1]) {
            (own, 4) => Scalar::Int(own.map_or(0, |own| own.feature.into())),
            (None, _) => number(Link::Leaf(at[0])),
            (Some(own), 0) => {
                number(own.next[usize::from(own.missing_is_true || own.mode == NOT_EQUAL)])
            }
            (Some(own), side) => number(own.next[usize::from(HOLDS[own.mode][side - 1])]),
        };
        let (dtype, longest) = (
            if self.is_f64 { DType::F64 } else { DType::F32 },
            groups.iter().map(Vec::len).max().unwrap_or(0),
        );
        ensure!(groups.len().saturating_mul(longest) <= MAX_VALUES, "it has too many targets");
        let tables = [
            (
                "roots",
                Array::from_fn(DType::I32, vec![groups.len(), longest], |at| {
                    number(*groups[at[0]].get(at[1]).unwrap_or(&empty))
                }),
            ),
            ("links", Array::from_fn(DType::I32, vec![nodes, 5], link)),
            (
                "thresholds",
                Array::from_fn(dtype, vec![nodes], |at| {
                    Scalar::Float(branch(at[0]).map_or(0.0, |own| own.threshold))
                }),
            ),
            (
                "leaves",
                Array::from_fn(dtype, vec![leaves, width], |at| {
                    Scalar::Float(values[at[0] * width + at[1]])
                }),
            ),
        ];

        node.inputs.resize(1, String::new());
        node.inputs.extend(
            tables.map(|(name, table)| tensors.add(&format!("{}.{name}", node.name), table.into())),
        );
        let is_table = |name: &str| {
            ["nodes_", "class_", "target_", "leaf_", "membership_"]
                .iter()
                .any(|own| name.starts_with(own))
        };
        node.attributes.retain(|name, _| !is_table(name));
        let facts = [("depth", all.depth as i64), ("features", features), ("trees", trees as i64)];
        node.attributes
            .extend(facts.map(|(name, fact)| (name.into(), Attribute::Ints(vec![fact]))));
        Ok(())
    }
}
