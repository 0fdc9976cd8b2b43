//! The index space of a fused kernel, as threads divide it.

use std::cmp::Reverse;

use hetr_graph::program::{Fused, FusionKind, Instr, Store, Value, View};

use super::THREADS;
use super::index::{Axis, merged};

/// A smaller kernel is over sooner with a thread for each element.
pub const MIN_PACKED: usize = 1024;
/// Enough blocks to fill a large GPU several times over.
pub const ENOUGH_BLOCKS: usize = 1024;
/// The terms that one thread of a reduction combines: enough to be worth starting it, and few
/// enough that rounding errors stay small.
const TERMS: [usize; 2] = [16, 1024];

/// The axes are in two groups, each in the order of memory: `k` counts through those that are kept,
/// and `r` through those that are reduced.
pub struct Nest<'a> {
    pub kernel: &'a Fused,
    pub kept: Vec<usize>,
    pub reduced: Vec<usize>,
    /// Whether neighbours in memory lie along a kept axis.
    pub keeps_innermost: bool,
}

impl<'a> Nest<'a> {
    pub fn new(kernel: &'a Fused) -> Self {
        let Fused { shape, kind, values, stores } = kernel;
        let is_reduced = |axis: &usize| match kind {
            FusionKind::Map => false,
            FusionKind::Rows { first } => axis >= first,
            FusionKind::Reduce { axes } => axes.contains(axis),
        };
        let mut order: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] != 1).collect();
        // The first of the largest views decides, because scattered writes cost most.
        let views = stores.iter().map(|store| &store.view).chain(loads(values).map(|load| load.1));
        let size = |view: &&View| -> usize {
            order.iter().filter(|&&axis| view.strides[axis] > 0).map(|&axis| shape[axis]).product()
        };
        if let Some(leader) = views.min_by_key(|view| Reverse(size(view))) {
            order.sort_by_key(|&axis| Reverse(leader.strides[axis].wrapping_sub(1)));
        }
        let keeps_innermost = !order.last().is_some_and(is_reduced);
        let (reduced, kept) = order.into_iter().partition(is_reduced);
        Self { kernel, kept, reduced, keeps_innermost }
    }

    pub fn count(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.kernel.shape[axis]).product()
    }

    pub fn axes(&self, axes: &[usize], strides: &[usize]) -> Vec<Axis> {
        axes.iter().map(|&axis| (self.kernel.shape[axis], strides[axis])).collect()
    }

    /// What [`offset`](super::index::offset) needs for an element with these strides.
    pub fn parts(&self, strides: &[usize]) -> [(&'static str, Vec<Axis>); 2] {
        [("k", self.axes(&self.kept, strides)), ("r", self.axes(&self.reduced, strides))]
    }

    /// The strides whose offset is the position along `axis`.
    pub fn unit(&self, axis: usize) -> Vec<usize> {
        (0..self.kernel.shape.len()).map(|other| usize::from(other == axis)).collect()
    }

    /// Whether the view differs from one reduced position to another.
    pub fn moves(&self, view: &View) -> bool {
        self.reduced.iter().any(|&axis| view.strides[axis] > 0)
    }

    /// Whether each four values of `k`, from a multiple of four, are an aligned pack of the view.
    pub fn packs(&self, view: &View) -> bool {
        self.packs_along([&self.kept, &self.reduced], view)
    }

    /// The same for the first of these two groups.
    pub fn packs_along(&self, groups: [&[usize]; 2], view: &View) -> bool {
        let is_whole = |number: usize| number.is_multiple_of(4);
        let [along, other] = groups.map(|axes| merged(self.axes(axes, &view.strides)));
        let Some((&(len, 1), outer)) = along.split_last() else { return false };
        is_whole(len)
            && outer.iter().chain(&other).all(|&(_, stride)| is_whole(stride))
            && is_whole(view.alignment() / view.dtype.size())
    }

    /// Whether a value differs along the row, given which of those before it do.
    pub fn varies(&self, instr: &Instr, earlier: &[bool]) -> bool {
        match instr {
            Instr::Load(view) => self.moves(view),
            Instr::Index { axis, .. } => self.reduced.contains(axis),
            Instr::Apply(_, operands) => operands.iter().any(|&operand| earlier[operand]),
            Instr::Constant(_) | Instr::Reduce(..) => false,
        }
    }

    /// The values that vary along the row and that those which are `wanted` come from, in order.
    pub fn needed(&self, wanted: &[usize], varies: &[bool]) -> Vec<usize> {
        let mut is_needed = Vec::from_iter((0..varies.len()).map(|at| wanted.contains(&at)));
        for at in (0..varies.len()).rev().filter(|&at| varies[at]) {
            if let (true, Instr::Apply(_, operands)) =
                (is_needed[at], &self.kernel.values[at].instr)
            {
                operands.iter().for_each(|&operand| is_needed[operand] = true);
            }
        }
        (0..varies.len()).filter(|&at| varies[at] && is_needed[at]).collect()
    }

    /// Whether a view that it stores to is also loaded.
    pub fn is_in_place(&self) -> bool {
        let Fused { values, stores, .. } = self.kernel;
        let start = |view: &View| (view.storage, view.offset);
        stores.iter().any(|store| loads(values).any(|(_, view)| start(view) == start(&store.view)))
    }

    /// For a reduction: how many results a thread has, how many threads of a block share them, and how many blocks do.
    pub fn division(&self) -> [usize; 3] {
        let Fused { values, stores, .. } = self.kernel;
        let (results, terms) = (self.count(&self.kept), self.count(&self.reduced));
        let mut whole = stores.iter().filter(|store| store.value + 1 < values.len());
        let packs = results * terms >= MIN_PACKED
            && loads(values).any(|(_, view)| self.moves(view) && self.packs(view))
            && whole.all(|store| self.packs(&store.view));
        let each = if packs { 4 } else { 1 };
        let (slots, wanted) = (results / each, terms.div_ceil(4).next_power_of_two());
        // Neighbouring threads must read neighbouring elements.
        let side_by_side = if self.keeps_innermost { slots.min(32).next_power_of_two() } else { 1 };
        let lanes = wanted.min(THREADS / side_by_side);
        let blocks = slots.div_ceil(THREADS / lanes);
        let [most, fewest] = TERMS.map(|count| terms.div_ceil(lanes * count));
        [each, lanes, ENOUGH_BLOCKS.div_ceil(blocks).clamp(fewest, most)]
    }

    /// The kernel that stores the totals of `parts`. Without parts there are no terms.
    pub fn totals(&self, parts: Option<(usize, &View)>) -> Fused {
        let Fused { shape, values, stores, .. } = self.kernel;
        let last = values.len() - 1;
        let Value { dtype, instr: Instr::Reduce(by, _) } = values[last] else {
            unreachable!("the last value was checked to be a reduction")
        };
        let lengths: Vec<_> = self.kept.iter().map(|&axis| shape[axis]).collect();
        let (cuts, term) =
            parts.map_or((1, Instr::Constant(by.identity(dtype))), |(cuts, view)| {
                let strides = (0..=lengths.len()).map(|axis| lengths[axis..].iter().product());
                (cuts, Instr::Load(View { strides: strides.collect(), ..view.clone() }))
            });
        let store = |Store { view, .. }: &Store| {
            let strides = [0].into_iter().chain(self.kept.iter().map(|&axis| view.strides[axis]));
            Store { value: 1, view: View { strides: strides.collect(), ..view.clone() } }
        };
        Fused {
            shape: [&[cuts], &lengths[..]].concat(),
            kind: FusionKind::Reduce { axes: vec![0] },
            values: [term, Instr::Reduce(by, 0)].map(|instr| Value { dtype, instr }).into(),
            stores: stores.iter().filter(|store| store.value == last).map(store).collect(),
        }
    }
}

/// Each view that is loaded, with the position of its value.
pub fn loads(values: &[Value]) -> impl Iterator<Item = (usize, &View)> {
    values.iter().enumerate().filter_map(|(at, value)| match &value.instr {
        Instr::Load(view) => Some((at, view)),
        _ => None,
    })
}

/// The plain reduction that a kernel of rows longer than `short` is, if it is one. That can use more blocks.
pub fn as_reduction(
    kernel @ Fused { shape, kind, values, stores }: &Fused,
    short: usize,
) -> Option<Fused> {
    let FusionKind::Rows { first } = *kind else { return None };
    let reduces = |value: &Value| matches!(value.instr, Instr::Reduce(..));
    let is_one = shape[first..].iter().product::<usize>() > short
        && values.iter().position(reduces) == Some(values.len() - 1)
        && stores.iter().all(|store| {
            let moves =
                (first..shape.len()).any(|axis| shape[axis] > 1 && store.view.strides[axis] > 0);
            moves != (store.value == values.len() - 1)
        });
    let kind = FusionKind::Reduce { axes: (first..shape.len()).collect() };
    is_one.then(|| Fused { kind, ..kernel.clone() })
}
