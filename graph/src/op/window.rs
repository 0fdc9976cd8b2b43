//! Windows that slide along an axis, which convolution and pooling share.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Gather, ScatterAdd, ensure, within};
use crate::types::MAX_ELEMENTS;
use crate::{DType, Dim, Scalar, Type, Val};

/// How a window moves along one axis. Element `k` of window `w` is element
/// `w * stride + k * dilation - padding[0]` of the axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WindowAxis {
    /// Elements from one window to the next.
    pub stride: usize,
    /// Elements from one of a window's elements to the next.
    pub dilation: usize,
    /// How far windows may reach before the first element and after the last.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// How many windows of `size` fit on an axis of `len`, if any does.
    pub fn count(self, len: usize, size: usize) -> Option<usize> {
        let padded = len.checked_add(self.padding[0])?.checked_add(self.padding[1])?;
        let span = size.checked_sub(1)?.checked_mul(self.dilation)?.checked_add(1)?;
        Some(padded.checked_sub(span)?.checked_div(self.stride)? + 1)
    }

    /// The least length on which `count` windows of `size` fit.
    pub(crate) fn covered(self, count: usize, size: usize) -> usize {
        let reach = |count: usize, step| count.saturating_sub(1).saturating_mul(step);
        let last = reach(count, self.stride).saturating_add(reach(size, self.dilation));
        last.saturating_add(1).saturating_sub(self.padding[0].saturating_add(self.padding[1]))
    }

    /// From the first element of some `windows` of `size` to their last, counted with the padding.
    fn spanned(self, windows: &Range<usize>, size: usize) -> Range<usize> {
        windows.start * self.stride
            ..(windows.end - 1) * self.stride + (size - 1) * self.dilation + 1
    }

    /// The elements of an axis of `len` that lie under some `windows` of `size`.
    pub(super) fn under(self, windows: &Range<usize>, size: usize, len: usize) -> Range<usize> {
        match windows.is_empty() {
            true => 0..0,
            false => {
                within(&self.spanned(windows, size), &(self.padding[0]..self.padding[0] + len))
            }
        }
    }

    /// Those of `count` windows of `size` that span any of some `elements`.
    pub(super) fn over(self, elements: &Range<usize>, size: usize, count: usize) -> Range<usize> {
        let [start, end] = [elements.start, elements.end].map(|index| index + self.padding[0]);
        let first = start.saturating_sub((size - 1) * self.dilation).div_ceil(self.stride);
        first.min(count)..end.div_ceil(self.stride).min(count)
    }

    /// How some `windows` of `size` move over the `elements` alone. Those start no earlier than the
    /// first window, and end less than a stride after the last.
    pub(super) fn part(self, windows: &Range<usize>, size: usize, elements: &Range<usize>) -> Self {
        let spanned = self.spanned(windows, size);
        let [start, end] = [elements.start, elements.end].map(|index| index + self.padding[0]);
        let padding = match elements.is_empty() {
            true => [spanned.len(), 0],
            false => [start - spanned.start, spanned.end.saturating_sub(end)],
        };
        Self { padding, ..self }
    }

    /// Checks that windows of `size` along `axis` are as many as `windows`.
    pub(super) fn check(self, axis: Dim, size: usize, windows: Dim) -> Result<(), String> {
        let steps = [size, self.stride, self.dilation];
        ensure!(!steps.contains(&0), "a window's size, stride and dilation cannot be zero");
        let is_bounded = steps.iter().chain(&self.padding).all(|&step| step <= MAX_ELEMENTS);
        ensure!(is_bounded, "a window's size must be fixed, and its steps at most {MAX_ELEMENTS}");
        match self.count(axis.len, size) {
            _ if axis.is_open() => Ok(()),
            None => Err(format!("a window of {size} with {self} does not fit on {}", axis.len)),
            Some(len) if windows.agrees(Dim { len, ..windows }) => Ok(()),
            Some(len) => Err(format!("there are {len} windows, not {}", windows.len)),
        }
    }

    /// Whether the windows lie end to end from the first element on, within `len`.
    fn tiles(self, len: usize, [windows, size]: [Dim; 2]) -> bool {
        let touch =
            (self.stride == size.len || windows.len == 1) && (self.dilation == 1 || size.len == 1);
        touch && self.padding[0] == 0 && windows.len * size.len <= len
    }

    /// Where each element of each window lies, as indices for the leading axes of `like`.
    pub(super) fn indices<'e>(self, like: Val<'e>, leading: &[Dim], parts: [Dim; 2]) -> Val<'e> {
        let ty = Type { dtype: DType::I64, dims: parts.into() };
        let number = |value: usize| like.emitter.full(&ty, Scalar::Int(value as i128));
        let [window, element] = [0, 1].map(|axis| number(0).positions(axis));
        let indices = window * number(self.stride) + element * number(self.dilation)
            - number(self.padding[0]);
        indices.broadcast(&[leading.len(), leading.len() + 1], &[leading, &parts].concat())
    }

    /// `x` with `axis` replaced by `parts`: the windows and their elements. Padding reads as zero.
    pub(super) fn unfold<'e>(self, x: Val<'e>, axis: usize, parts: [Dim; 2]) -> Val<'e> {
        let Type { dtype, dims } = x.ty();
        let unfolded = [&dims[..axis], &parts, &dims[axis + 1..]].concat();
        if self.tiles(dims[axis].len, parts) {
            return x.slice(axis, 0..parts[0].len * parts[1].len).reshape_to(&unfolded);
        }
        let indices = self.indices(x, &dims[..axis], parts);
        x.apply(Gather { batch: axis, start: 0 }, &[indices], Type { dtype, dims: unfolded })
    }

    /// The transpose of [`unfold`](Self::unfold): adds each window back onto `whole`.
    pub(super) fn fold<'e>(self, x: Val<'e>, axis: usize, whole: Dim) -> Val<'e> {
        let Type { dtype, dims } = x.ty();
        let parts = [dims[axis], dims[axis + 1]];
        let folded = Type { dtype, dims: [&dims[..axis], &[whole], &dims[axis + 2..]].concat() };
        if self.tiles(whole.len, parts) {
            let covered = parts[0].len * parts[1].len;
            let joined = x.reshape_to(&folded.with_len(axis, covered).dims);
            return joined.pad(axis, [0, whole.len - covered], Scalar::Int(0));
        }
        x.apply(
            ScatterAdd { batch: axis, start: 0 },
            &[self.indices(x, &dims[..axis], parts)],
            folded,
        )
    }
}

impl fmt::Display for WindowAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stride, dilation, padding: [before, after] } = self;
        write!(f, "stride {stride}, dilation {dilation}, padding {before}+{after}")
    }
}
