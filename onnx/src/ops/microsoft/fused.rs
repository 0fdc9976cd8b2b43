//! Layers with their norms and activations.

use hetr_graph::{DType, Unary, Val};

use super::{on_images, plus};
use crate::call::Call;
use crate::ops::linear::{matmul, scaled, transposed};
use crate::ops::recurrent::activated;
use crate::ops::{Operator, Values, many, map, one};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    map("com.microsoft.Gelu", |_, x| x.gelu()),
    map("com.microsoft.BiasGelu", |c, x| plus(c, x, 1).gelu()).weights(&[1]),
    map("com.microsoft.FastGelu", |c, x| plus(c, x, 1).unary(Unary::Gelu)).weights(&[1]),
    map("com.microsoft.QuickGelu", |c, x| x * scaled(x, c.float("alpha", 1.702)).sigmoid()),
    map("com.microsoft.BiasAdd", |c, x| plus(c, plus(c, x, 1), 2)).weights(&[1]),
    one("com.microsoft.BiasSplitGelu", split_gelu).formula().weights(&[1]),
    one("com.microsoft.BiasSoftmax", biased_softmax).formula(),
    one("com.microsoft.FusedMatMul", fused_matmul).formula().weights(&[0, 1]),
    one("com.microsoft.TransposeMatMul", fused_matmul).formula().weights(&[0, 1]),
    one("com.microsoft.FusedGemm", fused_gemm).formula().weights(&[0, 1, 2]),
    one("com.microsoft.GemmFastGelu", |c| Ok(plus(c, fused_matmul(c)?, 2).unary(Unary::Gelu)))
        .formula()
        .weights(&[1, 2]),
    one("com.microsoft.FusedConv", fused_conv).formula().weights(&[1, 2]),
    one("com.microsoft.NhwcConv", nhwc_conv).formula().weights(&[1, 2]),
    one("com.microsoft.NhwcMaxPool", |c| on_images(c, "MaxPool", c.operands.clone(), true)),
    many("com.microsoft.SkipLayerNormalization", |c| skip_norm(c, true))
        .formula()
        .weights(&[2, 3, 4]),
    many("com.microsoft.SkipSimplifiedLayerNormalization", |c| skip_norm(c, false))
        .formula()
        .weights(&[2, 3]),
    many("SimplifiedLayerNormalization", |c| c.lower_as("RMSNormalization", c.operands.clone()))
        .weights(&[1]),
    many("com.microsoft.EmbedLayerNormalization", embed_norm).weights(&[2, 3, 4, 5, 6]),
    one("com.microsoft.GroupNorm", |c| group_norm(c, c.input(0)?)).formula().weights(&[1, 2]),
    many("com.microsoft.SkipGroupNorm", skip_group_norm).formula().weights(&[1, 2, 4]),
    one("com.microsoft.CDist", distances).formula(),
];

fn split_gelu<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let halves = plus(c, c.ranked(0, 3..=3)?, 1).split(2, 2);
    Ok(halves.at(2, 0) * halves.at(2, 1).gelu())
}

fn biased_softmax<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let [x, bias] = c.inputs()?;
    let (axis, sum) = (c.axis(1, x.rank())?, x + bias.expand(&x.dims()));
    Ok(sum.merge(axis..x.rank()).softmax(axis).reshape_to(&x.dims()))
}

fn fused_matmul<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let operand = |position, side: &str| {
        let x = c.ranked(position, 1..)?;
        let is_moved = c.flag(&format!("transBatch{side}"), false) && x.rank() > 2;
        Result::Ok(transposed(
            if is_moved { x.move_axis(0, x.rank() - 2) } else { x },
            c.flag(&format!("trans{side}"), false),
        ))
    };
    Ok(scaled(matmul(operand(0, "A")?, operand(1, "B")?), c.float("alpha", 1.0)))
}

fn activation<'a>(c: &Call<'a>, x: Val<'a>, [alpha, beta]: [f64; 2]) -> Val<'a> {
    match c.texts("activation").and_then(<[_]>::first).map_or("", |name| name) {
        "" => x,
        "Clip" => x.clamp(alpha, beta),
        "HardSwish" => x * (x / 6.0 + 0.5).clamp(0, 1),
        "Selu" => x.elu(alpha) * c.float("activation_gamma", 1.050_701),
        name => activated(x, name, alpha, beta),
    }
}

fn fused_gemm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let y = c.lower_as("Gemm", c.operands.clone())?[0];
    Ok(activation(c, y, ["activation_alpha", "activation_beta"].map(|name| c.float(name, 0.0))))
}

fn fused_conv<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let parameter = |at: usize| {
        c.floats("activation_params").and_then(|all| all.get(at)).map_or(0.0, |&own| own.into())
    };
    Ok(activation(c, plus(c, c.lower_as("Conv", c.operands.clone())?[0], 3), [0, 1].map(parameter)))
}

fn nhwc_conv<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let filter = c.ranked(1, 3..)?;
    on_images(
        c,
        "Conv",
        vec![c.optional(0), Some(filter.move_axis(filter.rank() - 1, 1)), c.optional(2)],
        true,
    )
}

fn skip_norm<'a>(c: &Call<'a>, is_centred: bool) -> Result<Values<'a>> {
    let (x, gain, epsilon) = (c.ranked(0, 1..)?, c.input(2)?, c.float("epsilon", 1e-12));
    let (sum, last) =
        (plus(c, x + c.input(1)?.expand(&x.dims()), 3 + usize::from(is_centred)), x.rank() - 1);
    let mean =
        if is_centred { sum.mean(&[last]) } else { sum.slice(last, 0..x.len(last).min(1)).fill(0) };
    let centred = if is_centred { sum - mean } else { sum };
    let inverse = 1.0 / ((centred * centred).mean(&[last]) + epsilon).sqrt();
    let y = if is_centred {
        plus(c, sum.layer_norm(last, epsilon) * gain, 3)
    } else {
        sum * inverse * gain
    };
    Ok(vec![y, mean, inverse, sum])
}

/// From the tables of words, positions and segments, and then the gain and the bias, each of which
/// `restore` makes floats of.
pub fn embedded<'a>(
    c: &Call<'a>,
    positions: Option<Val<'a>>,
    restore: impl Fn(usize, Val<'a>) -> Result<Val<'a>>,
) -> Result<Values<'a>> {
    let ids = c.ranked(0, 2..=2)?;
    let rows = |position: usize, ids: Val<'a>| {
        let table = c.ranked(position, 2..=2)?;
        restore(position, table.take(0, ids.checked_on(table.dims()[0])))
    };
    let count = c.ranked(3, 2..=2)?.len(0);
    ensure!(
        positions.is_some() || ids.len(1) <= count,
        "it has {count} positions, not {}",
        ids.len(1)
    );
    let placed = match positions {
        Some(positions) => rows(3, positions)?,
        None => restore(3, c.input(3)?.slice(0, 0..ids.len(1)))?,
    };
    let mut sum = rows(2, ids)? + placed;
    if let Some(segments) = c.optional(1) {
        sum = sum + rows(4, segments)?;
    }
    c.emitter.check()?;
    let y = sum.layer_norm(2, c.float("epsilon", 1e-12)) * restore(5, c.input(5)?)?
        + restore(6, c.input(6)?)?;
    let mask = c.optional(7).map_or(ids.fill(0).cast(DType::I32), |mask| {
        mask.eq(1).cast(DType::I32).expand(&ids.dims())
    });
    Ok(vec![y, mask.sum(&[1]).squeeze(&[1]), sum])
}

fn embed_norm<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (mut values, dtype) =
        (embedded(c, c.optional(8), |_, x| Ok(x.widened()))?, c.input(2)?.dtype());
    [0, 2].into_iter().for_each(|at| values[at] = values[at].cast(dtype));
    Ok(values)
}

fn group_norm<'a>(c: &Call<'a>, x: Val<'a>) -> Result<Val<'a>> {
    let (rank, [gain, bias]) =
        (c.ranked(0, 3..)?.rank(), [c.input(1)?, c.input(2)?].map(|own| own.cast(x.dtype())));
    let channels = if c.flag("channels_last", true) { rank - 1 } else { 1 };
    let x = x.move_axis(channels, 1);
    let y = x.group_norm(c.count("groups")?, c.float("epsilon", 1e-5)).reshape(&x.shape())
        * gain.along(1, rank)
        + bias.along(1, rank);
    Ok(if c.flag("activation", false) { y * y.sigmoid() } else { y }.move_axis(1, channels))
}

fn skip_group_norm<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    ensure!(c.flag("channels_last", true), "its channels must come last");
    let (x, skip) = (c.ranked(0, 4..=4)?, c.ranked(3, 2..=4)?);
    let skip = if skip.rank() == 2 { skip.unsqueeze(1).unsqueeze(1) } else { skip };
    let sum = x + plus(c, skip, 4).expand(&x.dims());
    Ok(vec![group_norm(c, sum)?, sum])
}

fn distances<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let [a, b] =
        [c.ranked(0, 2..=2)?, c.ranked(1, 2..=2)?.move_axis(0, 1)].map(|x| x.cast(DType::F64));
    let squares = ((a * a).sum(&[1]) + (b * b).sum(&[0]) - a.matmul(b) * 2.0)
        .max(0)
        .cast(c.input(0)?.dtype());
    Ok(if c.choice("metric", &["sqeuclidean", "euclidean"])? == "euclidean" {
        squares.root(2.0)
    } else {
        squares
    })
}
