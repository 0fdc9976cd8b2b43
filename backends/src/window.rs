//! Names for the sizes and views of convolutions and pools, as in [`crate::problem`].

use hetr_graph::op::{self, Role, WindowAxis};
use hetr_graph::program::{Call, Epilogue, Operand, View};
use hetr_graph::{Op, Reduction};

/// The axes of space that these kernels have. An op with fewer starts with [`Space::POINT`]s.
pub const SPACE_AXES: usize = 3;

/// One axis of space, and the windows along it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    /// The length of the axis, without padding.
    pub len: usize,
    /// The elements of a window.
    pub size: usize,
    /// How many windows fit, which is at least one.
    pub windows: usize,
    /// Where they lie.
    pub window_axis: WindowAxis,
}

impl Space {
    /// One element in one window.
    pub const POINT: Self = Self {
        len: 1,
        size: 1,
        windows: 1,
        window_axis: WindowAxis { stride: 1, dilation: 1, padding: [0, 0] },
    };

    /// The axes of space of an image before and after, each of which has one batch axis.
    fn of([input, output]: [&Operand; 2], windows: &[(usize, WindowAxis)]) -> [Self; SPACE_AXES] {
        let mut space = [Self::POINT; SPACE_AXES];
        for (axis, &(size, window_axis)) in windows.iter().enumerate() {
            space[SPACE_AXES - windows.len() + axis] = Self {
                len: input.shape[1 + axis],
                size,
                windows: output.shape[1 + axis],
                window_axis,
            };
        }
        space
    }
}

/// `view` with the axes of space that it lacks, having `count` from its axis `first` on.
fn padded(view: &View, first: usize, count: usize) -> View {
    let (before, after) = view.strides.split_at(first);
    View { strides: [before, &[0; SPACE_AXES][count..], after].concat(), ..view.clone() }
}

/// Writes one tensor of an [`op::Convolution`] from the other two.
#[derive(Clone, Debug, PartialEq)]
pub struct Convolution {
    /// The tensor that is written.
    pub result: Role,
    /// Independent images.
    pub batch: usize,
    /// The axes that windows slide along.
    pub space: [Space; SPACE_AXES],
    /// Independent groups of channels.
    pub groups: usize,
    /// The input's channels in each group.
    pub inputs: usize,
    /// The output's channels in each group.
    pub outputs: usize,
    /// By [`Role`], with the [`shapes`](Self::shapes).
    pub views: [View; 3],
    /// Empty unless the result is the output.
    pub epilogue: Epilogue,
}

impl Convolution {
    pub fn of(call: &Call) -> Self {
        let Op::Convolution(op @ op::Convolution { result, window_axes }) = &call.op else {
            unreachable!("{} is no convolution", call.op)
        };
        let [input, filter, output] = op.by_role([&call.inputs[0], &call.inputs[1]], call.output());
        let windows: Vec<_> =
            filter.shape.iter().copied().zip(window_axes.iter().copied()).collect();
        let &[inputs, groups, outputs] = filter.shape.last_chunk().expect("the rank was checked");
        let views = [(input, 1), (filter, 0), (output, 1)]
            .map(|(operand, first)| padded(&operand.view, first, window_axes.len()));
        let (space, epilogue) = (Space::of([input, output], &windows), call.epilogue.clone());
        Self {
            result: *result,
            batch: input.shape[0],
            space,
            groups,
            inputs,
            outputs,
            views,
            epilogue,
        }
    }

    /// The input `[batch, len.., groups, inputs]`, the filter `[size.., inputs, groups, outputs]`
    /// and the output `[batch, windows.., groups, outputs]`.
    pub fn shapes(&self) -> [[usize; SPACE_AXES + 3]; 3] {
        let &Self { batch, space: [z, y, x], groups, inputs, outputs, .. } = self;
        [
            [batch, z.len, y.len, x.len, groups, inputs],
            [z.size, y.size, x.size, inputs, groups, outputs],
            [batch, z.windows, y.windows, x.windows, groups, outputs],
        ]
    }
}

/// Writes `pooled`, as [`op::Pool`] defines it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// How the elements of a window combine.
    pub reduction: Reduction,
    /// Independent images.
    pub batch: usize,
    /// The axes that windows slide along.
    pub space: [Space; SPACE_AXES],
    /// Independent channels.
    pub channels: usize,
    /// `[batch, len.., channels]`
    pub input: View,
    /// `[batch, windows.., channels]`
    pub pooled: View,
}

impl Pool {
    /// For a gradient, `pooled` is that of the result, and that of the input comes with it.
    pub fn of(call: &Call) -> (Self, Option<View>) {
        let (input, output) = (&call.inputs[0], call.output());
        match &call.op {
            Op::Pool(op) => (Self::between(op, [input, output]), None),
            Op::PoolGrad(op::PoolGrad { forward }) => {
                let input_grad = padded(&output.view, 1, forward.windows.len());
                (Self::between(forward, [input, &call.inputs[1]]), Some(input_grad))
            }
            other => unreachable!("{other} is no pool"),
        }
    }

    fn between(op: &op::Pool, tensors @ [input, _]: [&Operand; 2]) -> Self {
        let count = op.windows.len();
        let (batch, channels) = (input.shape[0], input.shape[count + 1]);
        let [input, pooled] = tensors.map(|operand| padded(&operand.view, 1, count));
        let (reduction, space) = (op.reduction, Space::of(tensors, &op.windows));
        Self { reduction, batch, space, channels, input, pooled }
    }

    /// Those of `input` and `pooled`.
    pub fn shapes(&self) -> [[usize; SPACE_AXES + 2]; 2] {
        let &Self { batch, space: [z, y, x], channels, .. } = self;
        [[batch, z.len, y.len, x.len, channels], [batch, z.windows, y.windows, x.windows, channels]]
    }
}
