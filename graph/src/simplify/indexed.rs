//! Values whose axes carry indices, as in an einsum, so that a pattern need not say where a tensor
//! is transposed, repeated or cast.

use crate::emit::other_axes;
use crate::op::{Reduce, pick};
use crate::{
    Binary, Compare, DType, Dim, Elementwise, Kind, Matchable, NodeId, Op, Reduction, Unary, Val,
};

/// What axes of several values have in common, like a letter of an einsum.
#[derive(Clone, Copy, PartialEq)]
pub struct Index {
    /// The node and the axis or factor where it was first met.
    id: (NodeId, usize),
    pub dim: Dim,
}

#[derive(Clone)]
pub struct Indexed<'e> {
    pub value: Val<'e>,
    /// One for each axis.
    pub indices: Vec<Index>,
    /// Those along which its readers repeat it. A reduction below is taken to be along these.
    pub repeats: Vec<Index>,
}

/// Axes of length one come and go, so only the others have to agree.
fn long(indices: &[Index]) -> impl Iterator<Item = Index> {
    indices.iter().copied().filter(|index| index.dim.len != 1)
}

/// What patterns call an op.
fn name(op: &Op) -> Option<&'static str> {
    Some(match op {
        Op::Elementwise(op) => match op {
            Elementwise::Unary(Unary::Abs) => "Abs",
            Elementwise::Unary(Unary::Exp) => "Exp",
            Elementwise::Unary(Unary::Log) => "Log",
            Elementwise::Unary(Unary::Sqrt) => "Sqrt",
            Elementwise::Unary(Unary::Tanh) => "Tanh",
            Elementwise::Binary(Binary::Add) => "Add",
            Elementwise::Binary(Binary::Sub) => "Sub",
            Elementwise::Binary(Binary::Mul) => "Mul",
            Elementwise::Binary(Binary::Div) => "Div",
            Elementwise::Compare(Compare::Lt) => "Lt",
            Elementwise::Compare(Compare::Ne) => "Ne",
            Elementwise::Select => "Select",
            _ => return None,
        },
        Op::Reduce(Reduce { reduction: Reduction::Sum, .. }) => "Sum",
        Op::Reduce(Reduce { reduction: Reduction::Max, .. }) => "Max",
        Op::Softmax(_) => "Softmax",
        Op::Dot(_) => "Dot",
        _ => return None,
    })
}

/// Whether an op called `wanted` comes before all views and casts. It takes no memory, so most
/// patterns fail quickly.
fn may_be(value: Val<'_>, wanted: &str) -> bool {
    let module = value.emitter.module();
    let mut node = &module[value.id];
    while let Op::Broadcast(_) | Op::Reshape(_) | Op::Elementwise(Elementwise::Cast) = node.op {
        node = &module[node.inputs[0]];
    }
    name(&node.op) == Some(wanted)
}

impl<'e> Indexed<'e> {
    /// With new indices.
    pub fn new(value: Val<'e>) -> Self {
        let index = |(axis, dim)| Index { id: (value.id, axis), dim };
        Self::with(value, value.dims().into_iter().enumerate().map(index).collect())
    }

    pub fn with(value: Val<'e>, indices: Vec<Index>) -> Self {
        Self { value, indices, repeats: Vec::new() }
    }

    /// `value`, whose [long] axes take `indices` in order, if their lengths are the same.
    fn with_long(value: Val<'e>, mut indices: impl Iterator<Item = Index>) -> Option<Self> {
        let mut new = Self::new(value);
        for own in new.indices.iter_mut().filter(|own| own.dim.len != 1) {
            *own = indices.next().filter(|index| index.dim.len == own.dim.len)?;
        }
        indices.next().is_none().then_some(new)
    }

    /// What it is computed by, before all views and casts between f32 and 16-bit floats.
    pub fn source(&self) -> Self {
        let mut source = self.clone();
        while let Some(earlier) = source.before_view() {
            source = earlier;
        }
        source
    }

    fn before_view(&self) -> Option<Self> {
        let value = self.value;
        if let Some(unrounded) = value.unrounded() {
            return Some(Self { value: unrounded, ..self.clone() });
        }
        let widens_to_f32 =
            |x: Val<'e>| x.dtype().kind() == Kind::Float && x.dtype().widened() == DType::F32;
        value.with_node(|node| {
            let operand = value.emitter.val(*node.inputs.first()?);
            match &node.op {
                Op::Broadcast(view) => {
                    let new = Vec::from_iter(other_axes(self.indices.len(), &view.axes));
                    let mut repeats = self.repeats.clone();
                    repeats.extend(long(&pick(&self.indices, &new)));
                    Some(Self { value: operand, indices: pick(&self.indices, &view.axes), repeats })
                }
                Op::Reshape(_) => Self::with_long(operand, long(&self.indices))
                    .map(|before| Self { repeats: self.repeats.clone(), ..before }),
                Op::Elementwise(Elementwise::Cast)
                    if widens_to_f32(value) && widens_to_f32(operand) =>
                {
                    Some(Self { value: operand, ..self.clone() })
                }
                _ => None,
            }
        })
    }

    pub fn axis_of(&self, index: Index) -> Option<usize> {
        self.indices.iter().position(|&own| own == index)
    }

    pub fn has(&self, index: Index) -> bool {
        self.indices.contains(&index)
    }

    pub fn last_not_in(&self, other: &Self) -> Option<Index> {
        self.indices.iter().copied().rfind(|&index| !other.has(index))
    }

    /// `indices`, with length one for those that it lacks, so that it broadcasts along them.
    pub fn only_own(&self, mut indices: Vec<Index>) -> Vec<Index> {
        indices.iter_mut().filter(|index| !self.has(**index)).for_each(|index| index.dim.len = 1);
        indices
    }

    /// The axes of `whole` along which it is a reduction.
    pub fn reduced_in(&self, whole: &Self) -> Option<Vec<usize>> {
        self.source().repeats.into_iter().map(|index| whole.axis_of(index)).collect()
    }

    /// The index along which it is a softmax.
    pub fn softmax_index(&self) -> Option<Index> {
        let Self { value, indices, .. } = self.source();
        value.with_node(|node| match &node.op {
            Op::Softmax(softmax) => Some(indices[softmax.axis]),
            _ => None,
        })
    }

    /// Its values with an axis for each of `indices`, if those include all its [long] ones.
    pub fn view(&self, indices: &[Index]) -> Option<Val<'e>> {
        let moved = |axis: usize| indices.iter().position(|&index| index == self.indices[axis]);
        let dims = Vec::from_iter(indices.iter().map(|index| index.dim));
        let fits = long(&self.indices).all(|own| indices.contains(&own));
        // Widening anew puts the cast before any views.
        let stored = self.value.before_widening().unwrap_or(self.value);
        fits.then(|| stored.widened().rearranged(&dims, moved))
    }
}

impl Matchable for Indexed<'_> {
    fn operands_of(&self, wanted: &str) -> Option<Vec<Self>> {
        let source = may_be(self.value, wanted).then(|| self.source())?;
        let Self { value, indices, repeats } = &source;
        let op = value.with_node(|node| (name(&node.op)? == wanted).then(|| node.op.clone()))?;
        let operands = value.operands();
        match op {
            Op::Reduce(Reduce { axes, .. }) => {
                let (mut x, mut reduced) = (Self::new(operands[0]), repeats.iter());
                for &axis in axes.iter().filter(|&&axis| operands[0].len(axis) != 1) {
                    let len = operands[0].len(axis);
                    x.indices[axis] = *reduced.next().filter(|index| index.dim.len == len)?;
                }
                let kept = other_axes(x.indices.len(), &axes);
                kept.zip(indices).for_each(|(axis, &index)| x.indices[axis] = index);
                reduced.next().is_none().then(|| vec![x])
            }
            // Only a matmul, which sums over one factor.
            Op::Dot(dot) if dot.lhs.iter().max() == Some(&indices.len()) => {
                let summed = dot.lhs.iter().position(|&factor| factor == indices.len())?;
                let summed =
                    Index { id: (value.id, indices.len()), dim: operands[0].dims()[summed] };
                let factors = [&indices[..], &[summed]].concat();
                let operand = |(x, own): (_, Vec<usize>)| Self::with(x, pick(&factors, &own));
                Some(operands.into_iter().zip([dot.lhs, dot.rhs]).map(operand).collect())
            }
            Op::Dot(_) => None,
            _ => Some(operands.into_iter().map(|value| Self { value, ..source.clone() }).collect()),
        }
    }

    fn number(&self) -> Option<f64> {
        self.source().value.number()
    }

    fn is_same(&self, other: &Self) -> bool {
        let (a, b) = (self.source(), other.source());
        a.value.id == b.value.id && long(&a.indices).eq(long(&b.indices))
    }
}
