//! Convolution and its gradients: by cuDNN, or else as a tiled matmul over windows.

use hetr_graph::DType;
use hetr_graph::op::WindowAxis;
use hetr_graph::program::{Call, View, dense_strides};

use super::function::{Function, emit};
use super::scalar::cast;
use super::scratch::VECTOR_BYTES;
use super::tiled::Product;
use super::{Address, Problem, Renderer};
use crate::codegen::scratch::advanced;
use crate::codegen::windows::{PLACES, TAPS, Unfolded, WINDOWS};
use crate::window::{Convolution, SPACE_AXES, Space};

/// The order in memory that cuDNN wants of each tensor's axes.
const ORDERS: [[usize; 6]; 3] = [[0, 1, 2, 3, 4, 5], [4, 5, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]];

impl Function {
    /// Defines the place of a tap of a window. In the padding it does `otherwise`.
    pub fn find_place(&mut self, axis: usize, space: &Space, otherwise: &str) {
        let WindowAxis { stride, dilation, padding: [before, _] } = space.window_axis;
        let [x, t, w] = [PLACES, TAPS, WINDOWS].map(|names| names[axis]);
        emit!(self, "const u64 {x} = (u64){w} * {stride} + (u64){t} * {dilation} - {before};");
        emit!(self, "if ({x} >= {}) {otherwise};", space.len);
    }

    /// Defines the window that has a tap at a place. If there is none it does `otherwise`.
    pub fn find_window(&mut self, axis: usize, space: &Space, otherwise: &str) {
        let WindowAxis { stride, dilation, padding: [before, _] } = space.window_axis;
        let [x, t, w] = [PLACES, TAPS, WINDOWS].map(|names| names[axis]);
        let reach = space.len + before + space.size.saturating_mul(dilation);
        let int = if reach.max(stride) < 1 << 31 { "i32" } else { "i64" };
        emit!(self, "const {int} {w}_start = ({int}){x} + {before} - ({int}){t} * {dilation};");
        emit!(self, "const {int} {w} = {w}_start / {stride};");
        emit!(
            self,
            "if ({w}_start < 0 || {w}_start % {stride} || {w} >= {}) {otherwise};",
            space.windows
        );
    }
}

impl Renderer<'_> {
    pub(super) fn convolution(&mut self, call: &Call) {
        let mut kernel = Convolution::of(call);
        let (shapes, result) = (kernel.shapes(), kernel.result as usize);
        let (shape, view) = (&shapes[result], kernel.views[result].clone());
        if let Some(residual) = &mut kernel.epilogue.residual {
            (residual.shape, residual.view.strides) = (shape.to_vec(), view.strides.clone());
        }
        if shapes.as_flattened().contains(&0) {
            self.clear(shape, &view);
            self.finish(shape, &view, &kernel.epilogue, &view);
        } else if !self.by_cudnn(&kernel) {
            self.over_windows(&kernel);
        }
    }

    /// Whether cuDNN does it. Its result has the dtype of its operands.
    fn by_cudnn(&mut self, kernel: &Convolution) -> bool {
        // cuDNN pads both ends alike. Where that gives other windows, it gets a padded copy.
        let is_even = kernel.space.iter().all(|&Space { len, size, windows, window_axis }| {
            let padding = [window_axis.padding[0]; 2];
            WindowAxis { padding, ..window_axis }.count(len, size) == Some(windows)
        });
        let mut padded = kernel.clone();
        for Space { len, window_axis, .. } in padded.space.iter_mut().filter(|_| !is_even) {
            *len += std::mem::take(&mut window_axis.padding).iter().sum::<usize>();
        }
        let (result, shapes, own_shapes) =
            (kernel.result as usize, padded.shapes(), kernel.shapes());
        let dtype = kernel.views[(result + 1) % 3].dtype;
        let Some(plan) = describe(&padded, dtype).and_then(|problem| self.plan(problem)) else {
            return false;
        };

        let staged = [0, 1, 2].map(|role| {
            let (view, shape) = (&kernel.views[role], &shapes[role]);
            let strides = dense_strides(shape, ORDERS[role].into_iter());
            let is_fit = (view.dtype, shape) == (dtype, &own_shapes[role])
                && view.alignment() >= VECTOR_BYTES
                && (0..shape.len())
                    .all(|axis| shape[axis] == 1 || view.strides[axis] == strides[axis]);
            if is_fit {
                return [view.clone(), view.clone()];
            }
            let whole = View { strides, ..self.scratch(dtype, shape) };
            let margins = kernel.space.iter().map(|space| space.window_axis.padding[0]);
            let inner = (1..).zip(margins).filter(|_| *shape != own_shapes[role]);
            let inner = inner.fold(whole.clone(), |view, (axis, by)| advanced(&view, axis, by));
            if role != result {
                if *shape != own_shapes[role] {
                    self.clear(shape, &whole);
                }
                self.copy(&own_shapes[role], view, &inner);
            }
            [whole, inner]
        });
        self.call_library(plan, staged.iter().map(|[whole, _]| Address::from(whole)).collect());
        self.finish(
            &own_shapes[result],
            &staged[result][1],
            &kernel.epilogue,
            &kernel.views[result],
        );
        true
    }

    fn over_windows(&mut self, kernel: &Convolution) {
        let Convolution { result, space, views, epilogue, .. } = kernel;
        let Unfolded { axes, operands: [left, right], product, lie_along } = Unfolded::of(kernel);
        let read = |function: &mut Function, role: usize| {
            let (view, element) = (&views[role], function.element(&views[role], &axes[role]));
            emit!(function, "return {};", cast(view.dtype, &element, view.dtype.widened()));
        };
        let find = if left == 0 { Function::find_place } else { Function::find_window };
        let read_left = |function: &mut Function| {
            (0..SPACE_AXES).for_each(|axis| find(function, axis, &space[axis], "return 0"));
            read(function, left);
        };
        self.tiled(&Product {
            axes: product,
            operands: [&read_left, &|function| read(function, right)],
            lie_along,
            scale: 1.0,
            out: (&views[*result as usize], axes[*result as usize].clone()),
            epilogue,
        });
    }
}

/// In cuDNN's terms, unless a number is too large for it.
fn describe(kernel: &Convolution, dtype: DType) -> Option<Problem> {
    let &Convolution { result, batch, groups, inputs, outputs, .. } = kernel;
    let space = &kernel.space[usize::from(kernel.space[0] == Space::POINT)..];
    let narrow = |number: usize| i32::try_from(number).ok();
    let list = |first: &[usize], of: fn(&Space) -> usize| -> Option<Vec<i32>> {
        first.iter().copied().chain(space.iter().map(of)).map(narrow).collect()
    };
    for shape in kernel.shapes() {
        narrow(shape.iter().try_fold(1usize, |all, &len| all.checked_mul(len))?)?;
    }
    Some(Problem::Convolution(super::Convolution {
        result,
        dtype,
        shapes: [
            list(&[batch, groups * inputs], |space| space.len)?,
            list(&[groups * outputs, inputs], |space| space.size)?,
            list(&[batch, groups * outputs], |space| space.windows)?,
        ],
        groups: narrow(groups)?,
        padding: list(&[], |space| space.window_axis.padding[0])?,
        strides: list(&[], |space| space.window_axis.stride)?,
        dilations: list(&[], |space| space.window_axis.dilation)?,
    }))
}
