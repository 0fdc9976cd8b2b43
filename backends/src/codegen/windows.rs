//! Names for the axes of convolutions and pools.

use hetr_graph::op::Role;

use super::index::Axes;
use crate::window::{Convolution, Pool, SPACE_AXES, Space};

/// The names of the positions along each axis of space: in the input, in a window, and of a window.
pub const PLACES: [&str; SPACE_AXES] = ["x0", "x1", "x2"];
pub const TAPS: [&str; SPACE_AXES] = ["t0", "t1", "t2"];
pub const WINDOWS: [&str; SPACE_AXES] = ["w0", "w1", "w2"];

/// Each of `names` with the `length` of its axis.
fn along(
    names: [&'static str; SPACE_AXES],
    space: &[Space; SPACE_AXES],
    length: fn(&Space) -> usize,
) -> Axes<'static> {
    names.into_iter().zip(space.iter().map(length)).collect()
}

/// The named axes of the input and of the pooled tensor.
pub fn pool_axes(pool: &Pool) -> [Axes<'static>; 2] {
    let places = along(PLACES, &pool.space, |space| space.len);
    let windows = along(WINDOWS, &pool.space, |space| space.windows);
    [places, windows]
        .map(|space| [&[("image", pool.batch)], &space[..], &[("c", pool.channels)]].concat())
}

/// A convolution as a matmul over windows that are never copied out.
pub struct Unfolded {
    /// Those of each tensor, by [`Role`].
    pub axes: [Axes<'static>; 3],
    /// The roles of the operands. The left one is the image whose position follows from those of the
    /// other two tensors.
    pub operands: [usize; 2],
    /// The axes of the matmul's batch, rows, columns and sum.
    pub product: [Axes<'static>; 4],
    /// Whether the neighbours in memory of each operand usually lie along the sum.
    pub lie_along: [bool; 2],
}

impl Unfolded {
    pub fn of(kernel @ Convolution { result, space, .. }: &Convolution) -> Self {
        let places = along(PLACES, space, |space| space.len);
        let taps = along(TAPS, space, |space| space.size);
        let windows = along(WINDOWS, space, |space| space.windows);
        let [image, group, input, output] = [
            ("image", kernel.batch),
            ("family", kernel.groups),
            ("input", kernel.inputs),
            ("output", kernel.outputs),
        ]
        .map(|axis| vec![axis]);
        let axes = [
            [&image[..], &places, &group, &input].concat(),
            [&taps[..], &input, &group, &output].concat(),
            [&image[..], &windows, &group, &output].concat(),
        ];
        let (operands, [m, n, k]) = match result {
            Role::Output => {
                ([0, 1], [[&image[..], &windows].concat(), output, [taps, input].concat()])
            }
            Role::Input => {
                ([2, 1], [[&image[..], &places].concat(), input, [taps, output].concat()])
            }
            Role::Filter => ([0, 2], [[taps, input].concat(), output, [image, windows].concat()]),
        };
        let lie_along = [*result != Role::Filter, *result == Role::Input];
        Self { axes, operands, product: [group, m, n, k], lie_along }
    }
}
