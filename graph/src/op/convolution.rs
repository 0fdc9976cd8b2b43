//! Convolution, along any number of axes.
//!
//! It relates three tensors, and is linear in each: an input `[batch.., space.., group, in]`, a
//! filter `[space.., in, group, out]` and an output `[batch.., space.., group, out]`. The op makes
//! any one of them from the other two, so its gradients and the transposed convolution are the
//! same op in another role.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Applied, Canonical, Composite, Dot, Factors, Part, Rules, Signature, WindowAxis};
use super::{centred, ensure, with_one_batch_axis};
use crate::types::MAX_RANK;
use crate::{Dim, Kind, Op, Type, Val};

/// One of the three tensors of a [`Convolution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Role {
    Input,
    Filter,
    Output,
}

const ROLES: [Role; 3] = [Role::Input, Role::Filter, Role::Output];

/// What an axis of one of the tensors is.
#[derive(Clone, Copy, PartialEq)]
enum Letter {
    Batch(usize),
    Window(usize),
    Element(usize),
    Group,
    In,
    Out,
}

/// Each output is the sum, over a window of the input and over its group's channels, of input times
/// filter. The filter is not flipped. It may have [zero points](crate::Op::zero_points).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Convolution {
    /// The tensor that it makes. The operands are the other two, in the order of [`Role`].
    pub result: Role,
    /// One for each axis of space.
    #[serde(rename = "slides")]
    pub window_axes: Vec<WindowAxis>,
}

impl Convolution {
    /// The input, the filter and the output, from the two operands and the result.
    pub fn by_role<T>(&self, [first, second]: [T; 2], result: T) -> [T; 3] {
        match self.result {
            Role::Input => [result, first, second],
            Role::Filter => [first, result, second],
            Role::Output => [first, second, result],
        }
    }

    fn operand_roles(&self) -> [Role; 2] {
        match self.result {
            Role::Input => [Role::Filter, Role::Output],
            Role::Filter => [Role::Input, Role::Output],
            Role::Output => [Role::Input, Role::Filter],
        }
    }

    fn types<'a>(&self, types: &Signature<'a>) -> [&'a Type; 3] {
        self.by_role([types.operands[0], types.operands[1]], types.result)
    }

    /// The axes of space in the input, and in the output.
    fn space(&self, input: &Type) -> Range<usize> {
        input.rank() - 2 - self.window_axes.len()..input.rank() - 2
    }

    /// Whether an axis of space is empty.
    fn lacks_space(&self, input: &Type) -> bool {
        input.dims.iter().rev().skip(2).take(self.window_axes.len()).any(|dim| dim.len == 0)
    }

    /// The axes of a tensor. The input's are those that it has once it is unfolded.
    fn letters(&self, role: Role, batch: usize) -> Vec<Letter> {
        use Letter::{Batch, Element, Group, In, Out, Window};
        let (batch, space) = ((0..batch).map(Batch), 0..self.window_axes.len());
        match role {
            Role::Input => batch
                .chain(space.clone().map(Window))
                .chain([Group])
                .chain(space.map(Element))
                .chain([In])
                .collect(),
            Role::Filter => space.map(Element).chain([In, Group, Out]).collect(),
            Role::Output => batch.chain(space.map(Window)).chain([Group, Out]).collect(),
        }
    }
}

impl Rules for Convolution {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        types.same_dtype(&types.multiplicands()?)?;
        let ([input, filter, output], space) = (self.types(types), self.window_axes.len());
        let fits = filter.rank() == space + 3
            && input.rank() == output.rank()
            && input.rank() >= space + 2;
        ensure!(fits, "the ranks do not fit");
        let batch = input.rank() - space - 2;
        ensure!(batch + 2 * space + 2 <= MAX_RANK, "it has too many axes");
        let makes_nothing = self.result == Role::Input && self.lacks_space(input);
        ensure!(!makes_nothing, "the padding leaves nothing of the result");
        for (axis, window_axis) in self.window_axes.iter().enumerate() {
            window_axis.check(
                input.dims[batch + axis],
                filter.dims[axis].len,
                output.dims[batch + axis],
            )?;
        }
        types.of_kind(&[Kind::Int, Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let (space, rank) = (self.window_axes.len(), self.types(types)[0].rank());
        let batch = rank - space - 2;
        let [group, channel_in, channel_out] = [batch, batch + 1, batch + 2].map(Some);
        let image = |channel| {
            (0..batch).map(Some).chain(vec![None; space]).chain([group, channel]).collect()
        };
        let of = |role| match role {
            Role::Input => image(channel_in),
            Role::Filter => [vec![None; space], vec![channel_in, group, channel_out]].concat(),
            Role::Output => image(channel_out),
        };
        Factors::of_product(types, self.operand_roles().map(of), of(self.result))
    }

    /// Each axis of space is split by the elements of the input if that is the result, and
    /// otherwise by its windows.
    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors(types);
        for axis in self.space(self.types(types)[0]) {
            match self.result {
                Role::Input => factors.add(Some(axis), &[], &[(1, axis)]),
                Role::Filter => factors.add(None, &[(1, axis)], &[(0, axis)]),
                Role::Output => factors.add(Some(axis), &[], &[(0, axis)]),
            };
        }
        factors
    }

    fn reach(
        &self,
        types: &Signature<'_>,
        (_, axis): (usize, usize),
        part: Range<usize>,
    ) -> Range<usize> {
        let [input, filter, output] = self.types(types);
        let own = axis - self.space(input).start;
        let (window_axis, size) = (self.window_axes[own], filter.dims[own].len);
        match self.result {
            Role::Input => window_axis.over(&part, size, output.dims[axis].len),
            _ => window_axis.under(&part, size, input.dims[axis].len),
        }
    }

    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        let [input, filter, _] = self.types(part.whole);
        let [elements, _, windows] = self.by_role([&part.held[0], &part.held[1]], part.wanted);
        let (mut op, mut computed) = (self.clone(), part.wanted.clone());
        for (own, axis) in self.space(input).enumerate() {
            let (window_axis, size) = (self.window_axes[own], filter.dims[own].len);
            let (mut elements, windows) = (elements[axis].clone(), &windows[axis]);
            if self.result == Role::Input {
                // What no window spans stays zero.
                let spanned = window_axis.under(windows, size, input.dims[axis].len);
                let end = spanned.end + window_axis.stride - 1;
                elements = elements.start.max(spanned.start)..elements.end.min(end);
                if elements.is_empty() || spanned.is_empty() {
                    return part.zeros();
                }
                computed[axis] = elements.clone();
            } else if windows.is_empty() {
                return part.zeros();
            }
            op.window_axes[own] = window_axis.part(windows, size, &elements);
        }
        let ty = part.whole.result.with_shape(computed.iter().map(Range::len));
        part.fitted(part.operands[0].emitter.push(op, part.operands, ty), &computed)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let tensors = self.by_role(applied.operands.try_into().ok()?, applied.grad);
        let op =
            Self { result: self.operand_roles()[operand], window_axes: self.window_axes.clone() };
        let [first, second] = op.operand_roles().map(|role| tensors[role as usize]);
        let own = applied.operands[operand];
        let is_empty = op.result == Role::Input && self.lacks_space(&own.ty());
        Some(if is_empty { own.fill(0) } else { first.apply(op, &[second], own.ty()) })
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        let [_, filter, output] = self.types(types);
        let summed = filter.shape()[..=self.window_axes.len()].iter().product::<usize>();
        (output.elements() as u64).saturating_mul(2 * summed as u64)
    }

    fn multiplicands(&self) -> usize {
        2
    }

    /// One batch axis.
    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        let (tensors, space) = (self.types(types), self.window_axes.len());
        let shape = |role| match tensors[role as usize] {
            filter if role == Role::Filter => filter.shape(),
            image => with_one_batch_axis(image, image.rank() - space - 2),
        };
        let mut shapes = Vec::from(self.operand_roles().map(shape));
        shapes.resize(types.operands.len(), Vec::new());
        shapes.push(shape(self.result));
        Some(Canonical { op: self.clone().into(), shapes })
    }

    fn plainer<'e>(&self, operands: &[Val<'e>]) -> Option<(Op, Vec<Val<'e>>)> {
        (operands.len() > 2).then(|| (self.clone().into(), centred(operands).into()))
    }

    fn bias_axes(&self) -> Option<usize> {
        (self.result == Role::Output).then_some(2)
    }
}

impl Composite for Convolution {
    /// One matmul on the input's windows.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let operands = centred(operands);
        let [input, filter, output] = self.by_role(operands.map(Val::ty), result.clone());
        let (space, batch) = (self.window_axes.len(), input.rank() - self.window_axes.len() - 2);
        let parts = |axis: usize| [output.dims[batch + axis], filter.dims[axis]];
        let letters = ROLES.map(|role| self.letters(role, batch));
        // Unfolding leaves each axis of windows next to its elements. The matmul wants all that it
        // sums side by side.
        let pairs = (0..space).flat_map(|axis| [Letter::Window(axis), Letter::Element(axis)]);
        let unfolded: Vec<_> =
            (0..batch).map(Letter::Batch).chain(pairs).chain([Letter::Group, Letter::In]).collect();
        let dims = |letters: &[Letter]| -> Vec<Dim> {
            let dim = |letter: &Letter| match *letter {
                Letter::Batch(axis) => input.dims[axis],
                Letter::Window(axis) => parts(axis)[0],
                Letter::Element(axis) => parts(axis)[1],
                Letter::Group => input.dims[batch + space],
                Letter::In | Letter::Out => input.dims[batch + space + 1],
            };
            letters.iter().map(dim).collect()
        };
        let reordered = |x: Val<'e>, from: &[Letter], to: &[Letter]| {
            let axes = from.iter().filter_map(|letter| to.iter().position(|other| other == letter));
            x.broadcast(&Vec::from_iter(axes), &dims(to))
        };

        let [mut first, second] = operands;
        let [lhs, rhs] = self.operand_roles().map(|role| &letters[role as usize]);
        let dot = Dot::new(lhs, rhs, &letters[self.result as usize]);
        if self.result == Role::Input {
            let windows =
                first.apply(dot, &[second], Type { dtype: result.dtype, dims: dims(&letters[0]) });
            let fold = |x, axis: usize| {
                self.window_axes[axis].fold(x, batch + axis, input.dims[batch + axis])
            };
            return (0..space).fold(reordered(windows, &letters[0], &unfolded), fold);
        }
        for axis in (0..space).rev() {
            first = self.window_axes[axis].unfold(first, batch + axis, parts(axis));
        }
        reordered(first, &unfolded, &letters[0]).apply(dot, &[second], result.clone())
    }
}

impl fmt::Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            ["convolution_input", "convolution_filter", "convolution"][self.result as usize],
        )?;
        self.window_axes.iter().try_for_each(|window_axis| write!(f, " ({window_axis})"))
    }
}
