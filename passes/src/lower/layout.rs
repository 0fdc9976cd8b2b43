//! Values that cost nothing to make: strided views, constants and indices.

use hetr_graph::program::{View, dense_strides};
use hetr_graph::{Node, Op, Scalar};

/// How to get at a value.
#[derive(Clone)]
pub enum Source {
    Memory(View),
    Constant(Scalar),
    Index { axis: usize, start: usize },
}

impl Source {
    /// The result of `node`, a view op, on this value of shape `from`. `None` if it needs a copy.
    pub fn viewed(&self, node: &Node, from: &[usize]) -> Option<Self> {
        Some(match (self.clone(), &node.op) {
            (constant @ Self::Constant(_), _) => constant,
            (Self::Index { axis, start }, Op::Broadcast(broadcast)) => {
                Self::Index { axis: broadcast.axes[axis], start }
            }
            (Self::Index { axis, start }, Op::Slice(slice)) => Self::Index {
                axis,
                start: if slice.axis == axis { start + slice.start } else { start },
            },
            (Self::Index { .. }, _) => return None,
            (Self::Memory(view), Op::Broadcast(broadcast)) => {
                Self::Memory(spread(view, &broadcast.axes, node.ty.rank()))
            }
            (Self::Memory(view), Op::Slice(slice)) => {
                Self::Memory(advanced(view, slice.axis, slice.start))
            }
            (Self::Memory(view), _) => Self::Memory(View {
                strides: restride(from, &view.strides, &node.ty.shape())?,
                ..view
            }),
        })
    }
}

/// Axis `i` of `view` becomes axis `axes[i]` of `rank`, and it repeats along the others.
pub fn spread(view: View, axes: &[usize], rank: usize) -> View {
    let mut strides = vec![0; rank];
    axes.iter().zip(&view.strides).for_each(|(&axis, &stride)| strides[axis] = stride);
    View { strides, ..view }
}

/// `view` from index `start` of `axis` on.
pub fn advanced(view: View, axis: usize, start: usize) -> View {
    View { offset: view.offset + start * view.strides[axis] * view.dtype.size(), ..view }
}

/// Whether the elements lie in row-major order without gaps.
pub fn is_dense(shape: &[usize], strides: &[usize]) -> bool {
    let dense = dense_strides(shape, 0..shape.len());
    (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis])
}

/// Strides that visit the same elements in the same order under the shape `to`, if there are any.
pub fn restride(from: &[usize], strides: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    if from.contains(&0) {
        return Some(vec![0; to.len()]);
    }
    // The length and stride of each run of axes that steps evenly, outermost first.
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (&len, &stride) in from.iter().zip(strides).filter(|(len, _)| **len > 1) {
        match runs.last_mut() {
            Some(outer) if outer.1 == len * stride => *outer = (outer.0 * len, stride),
            _ => runs.push((len, stride)),
        }
    }
    let mut result = vec![0; to.len()];
    for (axis, &len) in to.iter().enumerate().rev().filter(|(_, len)| **len > 1) {
        let (left, stride) = runs.pop().filter(|(left, _)| left.is_multiple_of(len))?;
        result[axis] = stride;
        runs.extend((left > len).then_some((left / len, stride * len)));
    }
    Some(result)
}

/// The one stride with which `axes` of `view`, outermost first, can be walked, if there is one.
pub fn merged_stride(view: &View, shape: &[usize], axes: &[usize]) -> Option<usize> {
    let (lengths, strides): (Vec<_>, Vec<_>) =
        axes.iter().map(|&axis| (shape[axis], view.strides[axis])).unzip();
    Some(restride(&lengths, &strides, &[lengths.iter().product()])?[0])
}

/// The axes of `view` from the outermost in memory to the innermost.
pub fn memory_order(view: &View, axes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut order: Vec<_> = axes.into_iter().collect();
    // An axis along which the view repeats says nothing, and is best put outside.
    order.sort_by_key(|&axis| std::cmp::Reverse(view.strides[axis].wrapping_sub(1)));
    order
}
