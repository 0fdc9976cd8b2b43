//! The domain `com.microsoft`, in which ONNX Runtime's optimiser, quantiser and model builder write
//! their fused ops. Each is lowered to what it was fused from.

mod attention;
mod blocks;
mod fused;
mod integer;
mod repack;

use hetr_graph::Val;

use super::{Operator, Values};
use crate::Result;
use crate::call::Call;
pub use repack::fuse_dequantize;

pub const TABLES: &[&[Operator]] = &[attention::TABLE, blocks::TABLE, fused::TABLE, integer::TABLE];

/// Those of its ops that mean what the standard's of that name do.
pub const STANDARD: &[&str] =
    &["DequantizeLinear", "GatherND", "GridSample", "QuantizeLinear", "Range", "Trilu"];

/// The standard `op`, with the attributes of `c`, on `operands` whose first may have its channels last.
fn on_images<'a>(
    c: &Call<'a>,
    op: &str,
    mut operands: Vec<Option<Val<'a>>>,
    is_last: bool,
) -> Result<Val<'a>> {
    let last = c.ranked(0, 2..)?.rank() - 1;
    let channels = if is_last { last } else { 1 };
    operands[0] = operands[0].map(|x| x.move_axis(channels, 1));
    let values: Values<'a> = c.lower_as(op, operands)?;
    c.emitter.check().map(|()| values[0].move_axis(1, channels))
}

/// `x` plus the input at `position`, if that is given.
fn plus<'a>(c: &Call<'a>, x: Val<'a>, position: usize) -> Val<'a> {
    c.optional(position).map_or(x, |bias| x + bias.cast(x.dtype()))
}
