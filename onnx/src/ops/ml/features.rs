//! What a pipeline does to its features, and to its labels.

use hetr_graph::{DType, Reduction, Val};

use super::{numbers, rows};
use crate::call::{self, Call};
use crate::ops::{Operator, one};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("ai.onnx.ml.ArrayFeatureExtractor", extract),
    one("ai.onnx.ml.Binarizer", |c| {
        c.input(0).map(|x| x.gt(c.float("threshold", 0.0)).cast(x.dtype()))
    }),
    one("ai.onnx.ml.FeatureVectorizer", vectorize),
    one("ai.onnx.ml.Imputer", impute),
    one("ai.onnx.ml.LabelEncoder", encode),
    one("ai.onnx.ml.Normalizer", normalise),
    one("ai.onnx.ml.OneHotEncoder", one_hot),
    one("ai.onnx.ml.Scaler", scale),
    one("ai.onnx.ml.ZipMap", |c| c.input(0)),
];

fn extract<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, indices) = (c.ranked(0, 1..)?, c.input(1)?);
    let (x, indices) =
        (if x.rank() == 1 { x.unsqueeze(0) } else { x }, indices.merge(0..indices.rank()));
    let last = x.rank() - 1;
    Ok(x.take(last, indices.indices_on(x.dims()[last])))
}

fn vectorize<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (all, widths) = (c.all()?, call::shape(c.ints("inputdimensions").unwrap_or_default())?);
    ensure!(
        all.len() == widths.len() && all.iter().all(|x| x.rank() > 0),
        "it needs a width for each input"
    );
    let fitted = |(x, width): (Val<'a>, usize)| {
        let x = if x.rank() == 1 { x.unsqueeze(0) } else { x.merge(1..x.rank()) }.cast(DType::F32);
        x.slice(1, 0..width.min(x.len(1))).pad(1, [0, width.saturating_sub(x.len(1))], 0)
    };
    Ok(c.emitter.concat(&Vec::from_iter(all.into_iter().zip(widths).map(fitted)), 1))
}

fn impute<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (is_missing, values) = match (x.is_float(), c.float("replaced_value_float", 0.0)) {
        (true, mark) if mark.is_nan() => {
            (x.is_nan(), numbers(c, "imputed_value_floats", x.dtype()))
        }
        (true, mark) => (x.eq(mark), numbers(c, "imputed_value_floats", x.dtype())),
        (false, _) => {
            let values = c.ints("imputed_value_int64s").unwrap_or_default();
            (x.eq(c.int("replaced_value_int64", 0)), c.emitter.vector(x.dtype(), values))
        }
    };
    Ok(is_missing.select(values.expand(&x.dims()), x))
}

fn encode<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let list = |name: &str| {
        let ints = c.ints(&format!("{name}_int64s")).map(|all| c.emitter.vector(DType::I64, all));
        let floats = c
            .floats(&format!("{name}_floats"))
            .map(|_| numbers(c, &format!("{name}_floats"), DType::F32));
        let tensor = c.tensor(&format!("{name}_tensor"))?.map(|all| c.emitter.constant(all).flat());
        tensor.or(ints).or(floats).ok_or(format!("its {name} are strings, which are not supported"))
    };
    let (x, keys, values) = (c.input(0)?, list("keys")?, list("values")?);
    ensure!(keys.elements() == values.elements(), "it needs a value for each key");
    let default = match c.tensor("default_tensor")? {
        Some(default) => c.emitter.constant(default).reshape(&[]).cast(values.dtype()),
        None if values.is_float() => values.like(c.float("default_float", -0.0)),
        None => values.like(c.int("default_int64", -1)),
    };
    let (last, each) = (x.rank(), x.unsqueeze(x.rank()));
    let matches = each.eq(keys) | each.is_nan() & keys.is_nan();
    // Of equal keys the last counts, and the default stands first.
    let found =
        (matches.positions(last) + 1).masked(matches).reduce_keepdims(Reduction::Max, &[last]);
    Ok(values.pad_with(0, [1, 0], default).take(0, found.max(0).squeeze(&[last])))
}

fn normalise<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = rows(c, DType::F32)?;
    let norm = match c.choice("norm", &["MAX", "L1", "L2"])? {
        "MAX" => x.reduce_keepdims(Reduction::Max, &[1]),
        "L1" => x.abs().sum(&[1]),
        _ => (x * x).sum(&[1]).root(2.0),
    };
    Ok((x / norm.eq(0).select(x.like(1), norm)).reshape(&c.input(0)?.shape()))
}

fn one_hot<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let categories =
        c.ints("cats_int64s").ok_or("its categories are strings, which are not supported")?;
    let (x, categories) = (c.input(0)?.cast(DType::I64), c.emitter.vector(DType::I64, categories));
    let matches = x.unsqueeze(x.rank()).eq(categories);
    if !c.flag("zeros", true) {
        // An unknown category has the position beyond the last.
        matches.find(x.rank(), false).checked_on(categories.dims()[0]);
    }
    Ok(matches.cast(DType::F32))
}

fn scale<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let x = x.cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    let [offset, scale] =
        ["offset", "scale"].map(|name| numbers(c, name, x.dtype()).expand(&x.dims()));
    Ok(((x - offset) * scale).cast(DType::F32))
}
