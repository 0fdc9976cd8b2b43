//! Whether the pieces of one op agree with one device.

use hetr_graph::{Array, Module, Node, Reduction, Scalar, with_element};

use super::batches::Piece;
use crate::Element;

/// An element that differs: its row-major position, and its values as placed and on one device.
pub type Mismatch = (usize, f64, f64);

/// What the pieces of an op have shown so far.
#[derive(Default)]
pub struct Verdict {
    /// The largest magnitude, of which the tolerance is a part.
    scale: f64,
    /// The largest difference, and where it is.
    worst: Option<(f64, Mismatch)>,
}

impl Verdict {
    pub fn add(
        &mut self,
        module: &Module,
        piece: &Piece,
        [placed, expected]: [&Array; 2],
        operands: &[&Array],
    ) {
        let is_same = placed.bytes() == expected.bytes();
        if is_same && piece.part.is_none() {
            return;
        }
        let terms = if may_cancel(module, &module[piece.node]) { operands } else { &[] };
        self.scale = terms
            .iter()
            .chain([&expected])
            .map(|array| magnitude(array))
            .fold(self.scale, f64::max);
        if is_same {
            return;
        }
        with_element!(placed.dtype(), T => {
            for (at, (&a, &b)) in elements::<T>(placed).iter().zip(elements::<T>(expected)).enumerate() {
                let (a, b) = (a.to_scalar(), b.to_scalar());
                let distance = distance(a, b);
                if distance > self.worst.map_or(0.0, |(worst, _)| worst) {
                    let found = (position(module, piece, at), f64::from_scalar(a), f64::from_scalar(b));
                    self.worst = Some((distance, found));
                }
            }
        });
    }

    /// The element that differs most, if that is by more than the `tolerance` allows.
    pub fn mismatch(self, tolerance: f64) -> Option<Mismatch> {
        let (distance, mismatch) = self.worst?;
        (distance == f64::INFINITY || distance > tolerance * self.scale).then_some(mismatch)
    }
}

fn elements<T: Element>(array: &Array) -> &[T] {
    array.view().and_then(|view| view.to_slice()).expect("both runs give the op's dtype")
}

/// Where element `at` of `piece` is in the whole value.
fn position(module: &Module, piece: &Piece, at: usize) -> usize {
    let Some((axis, range)) = &piece.part else { return at };
    let shape = module[piece.node].ty.shape();
    let inner: usize = shape[axis + 1..].iter().product();
    let (outer, within) = (at / (range.len() * inner), at % (range.len() * inner));
    (outer * shape[*axis] + range.start) * inner + within
}

/// Whether the op adds terms in an order that depends on the placement, so that its rounding is in
/// proportion to the terms and not to the result.
fn may_cancel(module: &Module, node: &Node) -> bool {
    let factors = node.op.rules().factors(&module.signature(node));
    let sums = factors.reduction == Reduction::Sum
        && factors.operands.iter().flatten().flatten().any(|&factor| factors.is_reduced(factor));
    node.op.has_value() && (sums || node.op.rules().is_additive())
}

/// The largest finite float.
fn magnitude(value: &Array) -> f64 {
    with_element!(value.dtype(), T => {
        elements::<T>(value).iter().fold(0.0, |largest: f64, element| match element.to_scalar() {
            Scalar::Float(x) if x.is_finite() => largest.max(x.abs()),
            _ => largest,
        })
    })
}

/// Infinite between integers that are not equal, and between a NaN and a number.
fn distance(a: Scalar, b: Scalar) -> f64 {
    match (a, b) {
        _ if a == b => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_nan() && b.is_nan() => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if !(a - b).is_nan() => (a - b).abs(),
        _ => f64::INFINITY,
    }
}
