//! Matmuls and convolutions of bytes: those that a file names, and those of floats that it has just
//! dequantized.

use hetr_graph::{Binary, DType, Element, Elementwise, Op, Val, Windows};

/// With more terms, a sum of products of centred bytes could overflow.
const MAX_TERMS: usize = 1 << 15;
/// The most work that goes into finding out what a zero point is.
const ZERO_POINT_WORK: u64 = 1 << 20;

/// Integers, and a zero point that broadcasts to them.
#[derive(Clone, Copy)]
pub struct Levels<'a> {
    pub values: Val<'a>,
    pub zero: Val<'a>,
}

/// A matmul, or a convolution with its groups and windows.
#[derive(Clone, Copy)]
pub enum Product<'w> {
    Matmul,
    Convolution(usize, &'w [Windows]),
}

impl<'a> Levels<'a> {
    /// As a scalar i32, if they are bytes that all have the same.
    fn one_zero(self) -> Option<Val<'a>> {
        let zero = self.zero.base().0;
        if zero.dtype() != self.values.dtype() || zero.dtype().size() != 1 {
            return None;
        } else if zero.elements() == 1 {
            return Some(zero.reshape(&[]).widened());
        }
        let known = zero.known_base(ZERO_POINT_WORK)?;
        let first = known.scalars().next()?;
        known.scalars().all(|other| other == first).then(|| zero.emitter.scalar(DType::I32, first))
    }

    fn centred(self) -> Val<'a> {
        self.values.widened() - self.zero.widened()
    }
}

impl Product<'_> {
    fn apply<'a>(self, a: Val<'a>, b: Val<'a>, zero_points: Option<[Val<'a>; 2]>) -> Val<'a> {
        match self {
            Self::Matmul => a.centred_matmul(b, zero_points),
            Self::Convolution(groups, windows) => {
                a.centred_conv(b, None, groups, windows, zero_points)
            }
        }
    }

    /// The axis of the second operand, of this rank, that the result's channels come from.
    fn channel_axis(self, rank: usize) -> Option<usize> {
        if matches!(self, Self::Matmul) { (rank > 1).then(|| rank - 1) } else { Some(0) }
    }

    /// A parameter of the second operand `b` as it applies to the result, if it varies with nothing
    /// but the channel.
    fn per_channel<'a>(self, parameter: Val<'a>, b: Val<'a>) -> Option<Val<'a>> {
        let (base, axes) = parameter.expand(&b.dims()).base();
        if base.elements() == 1 {
            return Some(base.reshape(&[]));
        }
        let axis = self.channel_axis(b.rank()).filter(|axis| axes.contains(axis))?;
        let flat = (base.elements() == b.len(axis)).then(|| base.reshape(&[b.len(axis)]))?;
        Some(if matches!(self, Self::Matmul) { flat } else { flat.along(1, b.rank()) })
    }

    /// The sums of the products of the centred integers.
    pub fn of_levels<'a>(self, a: Levels<'a>, b: Levels<'a>) -> Val<'a> {
        self.of_bytes(a, b).unwrap_or_else(|| self.apply(a.centred(), b.centred(), None))
    }

    /// The same, if kernels can multiply the bytes themselves.
    fn of_bytes<'a>(self, a: Levels<'a>, b: Levels<'a>) -> Option<Val<'a>> {
        let a_zero = a.one_zero()?;
        if let Some(b_zero) = b.one_zero() {
            return Some(self.apply(a.values, b.values, Some([a_zero, b_zero])));
        }
        // Each channel's zero point is multiplied by the sum of the other operand.
        let b_zero = self.per_channel(b.zero, b.values).filter(|_| b.values.dtype().size() == 1)?;
        let by = |weights| self.apply(a.values, weights, Some([a_zero, a_zero.like(0)]));
        let ones = |axis, len| b.values.like(1).expand(&b.values.ty().with_len(axis, len).dims);
        let sums = match self {
            Self::Matmul => by(ones(b.values.rank() - 1, 1)),
            Self::Convolution(1, _) => by(ones(0, 1)),
            Self::Convolution(groups, _) => {
                by(ones(0, groups)).repeated(2, b.values.len(0) / groups).merge(1..3)
            }
        };
        Some(by(b.values) - sums * b_zero.widened())
    }

    /// That of two floats, computed from their bytes if both are dequantized in a way that allows it.
    pub fn of_floats<'a>(self, a: Val<'a>, b: Val<'a>) -> Option<Val<'a>> {
        let ((a_levels, a_scale), (b_levels, b_scale)) = (dequantized(a)?, dequantized(b)?);
        let terms = match self {
            Self::Matmul => a.len(a.rank() - 1),
            Self::Convolution(..) => b.elements() / b.len(0).max(1),
        };
        let a_scale =
            Some(a_scale.base().0).filter(|scale| scale.elements() == 1 && terms <= MAX_TERMS)?;
        let scale = self.per_channel(b_scale, b)? * a_scale.reshape(&[]);
        Some(self.of_bytes(a_levels, b_levels)?.cast(DType::F32) * scale)
    }
}

/// The operands of the function that `x` is a view of, as the same views.
fn operands_of(x: Val<'_>, function: Elementwise) -> Option<Vec<Val<'_>>> {
    let (base, axes) = x.base();
    let viewed = || base.operands().into_iter().map(|operand| operand.broadcast(&axes, &x.dims()));
    base.with_node(|node| node.op == Op::Elementwise(function)).then(|| viewed().collect())
}

/// `x / divisor` without a division for each element, if `x` is the result of a product of bytes or
/// a sum of quantized tensors. ONNX Runtime rounds in this way too.
pub fn requantized<'a>(x: Val<'a>, divisor: Val<'a>) -> Option<Val<'a>> {
    let small = |x: Val<'a>| {
        let (base, axes) = x.base();
        (base.elements() < x.elements()).then(|| (base / divisor).broadcast(&axes, &x.dims()))
    };
    let scaled = |x: Val<'a>, is_sums: bool| {
        let [steps, scale] = operands_of(x, Elementwise::Binary(Binary::Mul))?[..] else {
            return None;
        };
        let sums =
            operands_of(steps, Elementwise::Cast).filter(|from| from[0].dtype() == DType::I32);
        let fits = sums.is_some() || !is_sums && dequantized(x).is_some();
        Some(steps * small(scale).filter(|_| fits)?)
    };
    if divisor.rank() > 0 || [x.dtype(), divisor.dtype()] != [DType::F32; 2] {
        return None;
    }
    let Some([a, b]) = operands_of(x, Elementwise::Binary(Binary::Add)).map(|all| [all[0], all[1]])
    else {
        return scaled(x, true);
    };
    Some(scaled(a, false)? + small(b).or_else(|| scaled(b, false))?)
}

/// The bytes and the scale of an f32 that is `(bytes - zero point) * scale`.
fn dequantized(x: Val<'_>) -> Option<(Levels<'_>, Val<'_>)> {
    let [steps, scale] = operands_of(x, Elementwise::Binary(Binary::Mul))?[..] else { return None };
    let [wide, zero] = operands_of(steps, Elementwise::Binary(Binary::Sub))?[..] else {
        return None;
    };
    let values = operands_of(wide, Elementwise::Cast)?[0];
    let (dtype, known) = (values.dtype(), zero.known_base(ZERO_POINT_WORK)?);
    let is_level = |zero| f64::from_scalar(dtype.cast(zero)) == f64::from_scalar(zero);
    let fits = matches!(dtype, DType::U8 | DType::I8) && x.dtype() == DType::F32;
    (fits && known.scalars().all(is_level))
        .then(|| (Levels { values, zero: zero.cast(dtype) }, scale))
}
