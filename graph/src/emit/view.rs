//! Transposes, repeats and reshapes, which imported ops put off for as long as possible.
//!
//! A value whose node is a `Broadcast` is a *view* of that node's operand, its *base*. Views of
//! views are merged, and other ops work on the bases of their operands and return a view. So a
//! network of convolutions keeps its channels last from end to end, and a mask is computed at the
//! size that it really has. Rules and passes never look through a node, which may carry a hint or
//! be the target of a gradient: to them each value is its own base.

use std::ops::Range;

use super::{Emitter, Number, Val, other_axes};
use crate::op::{Broadcast, Concat, Reshape, Slice, pick};
use crate::{Dim, Op};

fn lengths(dims: &[Dim]) -> Vec<usize> {
    dims.iter().map(|dim| dim.len).collect()
}

/// Of axes that are one, that of an input gives the label, or else that of a weight.
fn better(a: Dim, b: Dim) -> Dim {
    if a.label.index() <= b.label.index() { a } else { b }
}

impl Emitter {
    /// The axes that values with these axes broadcast to.
    pub fn broadcast_dims(&self, all: impl IntoIterator<Item = Vec<Dim>>) -> Vec<Dim> {
        all.into_iter().fold(Vec::new(), |a, b| {
            let (mut long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
            let shapes = [lengths(&long), lengths(&short)];
            for (a, &b) in long.iter_mut().rev().zip(short.iter().rev()) {
                *a = match (a.len, b.len) {
                    (m, n) if m == n => better(*a, b),
                    (1, _) => b,
                    (_, 1) => *a,
                    _ => self
                        .fail(format!("{:?} and {:?} do not broadcast", shapes[0], shapes[1]), *a),
                };
            }
            long
        })
    }

    /// Applies `op` to the bases of `operands`, which have one rank. It is also given where each
    /// of `axes` is in them, and it may change the lengths of those alone.
    pub(super) fn on_bases<'e>(
        &'e self,
        operands: &[Val<'e>],
        axes: &[usize],
        op: impl FnOnce(&[Val<'e>], &[usize]) -> Val<'e>,
    ) -> Val<'e> {
        if !self.is_importing() {
            return op(operands, axes);
        }
        let views: Vec<_> = operands.iter().map(|operand| operand.base()).collect();
        let largest = views.iter().rev().max_by_key(|(base, _)| (base.elements(), base.rank()));
        let mut order = largest.map(|(_, axes)| axes.clone()).unwrap_or_default();
        for &axis in views.iter().flat_map(|(_, axes)| axes).chain(axes) {
            if !order.contains(&axis) {
                order.insert(
                    order.iter().position(|&later| later > axis).unwrap_or(order.len()),
                    axis,
                );
            }
        }
        let within = |axes: &[usize]| -> Vec<_> {
            axes.iter().filter_map(|axis| order.iter().position(|other| other == axis)).collect()
        };
        let base = |(x, (base, axes)): (&Val<'e>, &(Val<'e>, Vec<usize>))| {
            base.broadcast(&within(axes), &pick(&x.dims(), &order))
        };
        let bases: Vec<_> = operands.iter().zip(&views).map(base).collect();
        let (result, mut dims) = (op(&bases, &within(axes)), operands[0].dims());
        order.iter().zip(result.dims()).for_each(|(&axis, dim)| dims[axis] = dim);
        result.broadcast(&order, &dims)
    }

    /// Joins `parts`, of which there is at least one, along `axis`.
    pub fn concat<'e>(&'e self, parts: &[Val<'e>], axis: usize) -> Val<'e> {
        let join = |parts: &[Val<'e>], at: &[usize]| {
            let mut ty = parts[0].ty();
            for part in parts[1..].iter().filter(|_| self.is_importing()) {
                ty.dims.iter_mut().zip(part.dims()).for_each(|(a, b)| *a = better(*a, b));
            }
            ty.dims[at[0]].len =
                parts.iter().fold(0, |len, part| part.len(at[0]).saturating_add(len));
            self.apply(Concat { axis: at[0] }, parts, ty)
        };
        let mut filled = parts.to_vec();
        if self.is_importing() {
            let first = parts[0].ty();
            let fits = |part: &&Val<'e>| {
                part.rank() == first.rank()
                    && part.ty().with_len(axis, first.dims[axis].len).shape() == first.shape()
            };
            if let Some(other) = parts.iter().find(|part| !fits(part)) {
                let problem = format!(
                    "{:?} and {:?} do not join on axis {axis}",
                    first.shape(),
                    other.shape()
                );
                return self.fail(problem, parts[0]);
            }
            filled.retain(|part| part.len(axis) > 0);
        }
        match filled[..] {
            [] => parts[0],
            [only] => only,
            _ => self.on_bases(&filled, &[axis], join),
        }
    }

    /// Joins `parts`, of which there is at least one, along a new `axis`.
    pub fn stack<'e>(&'e self, parts: &[Val<'e>], axis: usize) -> Val<'e> {
        let parts: Vec<_> =
            parts.iter().map(|part| part.unsqueeze(axis.min(part.rank()))).collect();
        self.concat(&parts, axis)
    }
}

impl<'e> Val<'e> {
    /// What `read` finds in its op, and its first operand, if that may be looked at.
    fn look_through<T>(self, read: impl FnOnce(&Op) -> Option<T>) -> Option<(Self, T)> {
        self.with_node(|node| {
            let first = node.inputs.first().filter(|_| self.emitter.is_importing())?;
            Some((self.emitter.val(*first), read(&node.op)?))
        })
    }

    /// Whether it can stand for a value with `dims`. To an imported op, labels are only a help.
    fn has(self, dims: &[Dim]) -> bool {
        let is_same =
            |(a, b): (&Dim, &Dim)| a == b || a.len == b.len && self.emitter.is_importing();
        self.rank() == dims.len()
            && self.with_node(|node| node.ty.dims.iter().zip(dims).all(is_same))
    }

    /// What it is a view of, and the axis that each axis of that has become.
    pub fn base(self) -> (Self, Vec<usize>) {
        self.look_through(
            |op| if let Op::Broadcast(view) = op { Some(view.axes.clone()) } else { None },
        )
        .unwrap_or_else(|| (self, (0..self.rank()).collect()))
    }

    /// Axis `i` becomes axis `axes[i]` of `dims`.
    pub fn broadcast(self, axes: &[usize], dims: &[Dim]) -> Self {
        let (base, inner) = self.base();
        let axes = pick(axes, &inner);
        if axes.is_sorted() && base.has(dims) {
            return base;
        }
        base.apply(Broadcast { axes }, &[], base.ty_with(dims))
    }

    /// Undoes the shape of a reduction of `like` along `axes`.
    pub fn spread(self, axes: &[usize], like: Self) -> Self {
        self.broadcast(&Vec::from_iter(other_axes(like.rank(), axes)), &like.dims())
    }

    /// Axis `order[i]` becomes axis `i`.
    pub fn permute(self, order: &[usize]) -> Self {
        let mut axes: Vec<_> = (0..order.len()).collect();
        axes.sort_by_key(|&axis| order[axis]);
        self.broadcast(&axes, &pick(&self.dims(), order))
    }

    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = other_axes(self.rank(), &[from]).collect();
        order.insert(to, from);
        self.permute(&order)
    }

    /// Broadcasts to exactly `dims`.
    pub fn expand(self, dims: &[Dim]) -> Self {
        let fits = |(own, dim): (&usize, &Dim)| [1, dim.len].contains(own);
        if self.rank() > dims.len() || !self.shape().iter().rev().zip(dims.iter().rev()).all(fits) {
            let problem = format!("{:?} does not broadcast to {:?}", self.shape(), lengths(dims));
            return self.emitter.fail(problem, self.like(0).broadcast(&[], dims));
        }
        let shift = dims.len() - self.rank();
        self.rearranged(dims, |axis| {
            (self.len(axis) == dims[axis + shift].len).then_some(axis + shift)
        })
    }

    /// A view with `dims`, where `moved` tells what becomes of each axis. Only one of length one
    /// may go.
    pub(crate) fn rearranged(self, dims: &[Dim], moved: impl Fn(usize) -> Option<usize>) -> Self {
        let (base, axes) = self.base();
        let (kept, axes): (Vec<_>, Vec<_>) =
            axes.iter().enumerate().filter_map(|(at, &axis)| Some((at, moved(axis)?))).unzip();
        base.reshape_to(&pick(&base.dims(), &kept)).broadcast(&axes, dims)
    }

    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut dims = self.dims();
        dims.insert(axis, self.emitter.dim(1));
        self.rearranged(&dims, |own| Some(own + usize::from(own >= axis)))
    }

    /// With a new `axis`, along which it is repeated.
    pub fn repeated(self, axis: usize, count: usize) -> Self {
        let x = self.unsqueeze(axis);
        x.expand(&x.ty().with_len(axis, count).dims)
    }

    /// Without `axes`, which have length one.
    pub fn squeeze(self, axes: &[usize]) -> Self {
        let kept: Vec<_> = other_axes(self.rank(), axes).collect();
        self.rearranged(&pick(&self.dims(), &kept), |axis| {
            kept.iter().position(|&other| other == axis)
        })
    }

    /// With axes of length one after its own, up to this rank.
    pub fn trailing(self, rank: usize) -> Self {
        (self.rank()..rank).fold(self, Self::unsqueeze)
    }

    /// A vector as a tensor of this rank, whose other axes have length one.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        self.reshape(&[self.elements()]).trailing(rank - axis)
    }

    /// What it was before it was reshaped.
    pub fn unreshaped(self) -> Self {
        self.look_through(|op| matches!(op, Op::Reshape(_)).then_some(())).map_or(self, |(x, ())| x)
    }

    /// The same elements in the same order, under other axes.
    pub fn reshape_to(self, dims: &[Dim]) -> Self {
        let same = [self, self.unreshaped()].into_iter().find(|x| x.has(dims));
        same.unwrap_or_else(|| self.unreshaped().apply(Reshape {}, &[], self.ty_with(dims)))
    }

    /// Its elements along one axis, whose label means nothing.
    pub fn flat(self) -> Self {
        self.reshape_to(&[self.emitter.dim(self.elements())])
    }

    /// The same elements in the same order. An axis that stays as it is keeps its label.
    pub fn reshape(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self;
        }
        let x = self.unreshaped().unmerged();
        let (from, mut dims) = (x.dims(), self.emitter.dims(shape));
        let before = |dims: &[Dim], axis: usize| {
            dims[..axis].iter().fold(1, |all: usize, dim| all.saturating_mul(dim.len))
        };
        let mut moved: Vec<Option<usize>> = Vec::new();
        for (axis, dim) in from.iter().enumerate() {
            let is_same = |&to: &usize| {
                (dims[to].len, before(&dims, to)) == (dim.len, before(&from, axis))
                    && !moved.contains(&Some(to))
            };
            let to = (0..dims.len()).find(is_same);
            to.inspect(|&to| dims[to] = *dim);
            moved.push(to);
        }
        let only_ones_change = x.elements() == before(&dims, dims.len())
            && x.elements() > 0
            && from.iter().zip(&moved).all(|(dim, to)| dim.len == 1 || to.is_some());
        if only_ones_change { x.rearranged(&dims, |axis| moved[axis]) } else { x.reshape_to(&dims) }
    }

    /// The same elements in the same order. If it is a transpose of axes that a reshape has merged,
    /// they are apart again, because a split of one of them does not survive the merge.
    fn unmerged(self) -> Self {
        let (base, axes) = self.base();
        let parts = base.unreshaped();
        if base.id == self.id
            || parts.id == base.id
            || base.rank() != self.rank()
            || self.elements() == 0
        {
            return self;
        }
        let (mut groups, mut next) = (vec![0..0; axes.len()], 0);
        for (&axis, len) in axes.iter().zip(base.shape()) {
            let reaches = |&end: &usize| parts.shape()[next..end].iter().product::<usize>() == len;
            let Some(end) = (next..=parts.rank()).find(reaches) else { return self };
            (groups[axis], next) = (next..end, end);
        }
        parts.permute(&groups.into_iter().flatten().chain(next..parts.rank()).collect::<Vec<_>>())
    }

    /// With `parts` in the place of the axes in `range`.
    pub fn regroup(self, range: Range<usize>, parts: &[usize]) -> Self {
        let shape = self.shape();
        self.reshape(&[&shape[..range.start], parts, &shape[range.end..]].concat())
    }

    /// With the axes in `range` as one.
    pub fn merge(self, range: Range<usize>) -> Self {
        self.regroup(range.clone(), &[self.shape()[range].iter().product()])
    }

    /// With `axis` divided into `groups` and what is in each.
    pub fn split(self, axis: usize, groups: usize) -> Self {
        self.regroup(axis..axis + 1, &[groups, self.len(axis) / groups.max(1)])
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        if range == (0..self.len(axis)) {
            return self;
        }
        let slice = |x: Self, axis| {
            x.apply(Slice { axis, start: range.start }, &[], x.ty().with_len(axis, range.len()))
        };
        if !self.emitter.is_importing() || range.end > self.len(axis) {
            return slice(self, axis);
        }
        let ((base, axes), dims) = (self.base(), self.ty().with_len(axis, range.len()).dims);
        let Some(at) = axes.iter().position(|&other| other == axis) else {
            return base.broadcast(&axes, &dims);
        };
        if base.with_node(|node| node.op == Concat { axis: at }.into()) {
            let mut start = 0;
            for part in base.operands() {
                if range == (start..start + part.len(at)) {
                    return part.broadcast(&axes, &dims);
                }
                start += part.len(at);
            }
        }
        slice(base, at).broadcast(&axes, &dims)
    }

    /// The elements at one `index` of `axis`, which goes.
    pub fn at(self, axis: usize, index: usize) -> Self {
        self.slice(axis, index..index + 1).squeeze(&[axis])
    }

    /// With `value` added before and after the elements along `axis`.
    pub fn pad(self, axis: usize, margins: [usize; 2], value: impl Number) -> Self {
        self.pad_with(axis, margins, self.like(value))
    }

    /// The same, for a `value` without axes.
    pub fn pad_with(self, axis: usize, margins: [usize; 2], value: Self) -> Self {
        let [before, after] = margins.map(|len| {
            (len > 0).then(|| value.broadcast(&[], &self.ty().with_len(axis, len).dims))
        });
        self.emitter
            .concat(&Vec::from_iter([before, Some(self), after].into_iter().flatten()), axis)
    }
}
