//! Tree ensembles. Their attributes become the tables of the graph's [`Forest`] once, as the file is read.

use hetr_graph::op::Forest;
use hetr_graph::{DType, Reduction, Val};

use super::nodes::{self, AGGREGATES};
use super::{TRANSFORMS, best, labels, numbers, rows, transform, transformed, with_other_class};
use crate::call::Call;
use crate::ops::{Operator, Values, many, one};
use crate::{Result, ensure};

const TABLES: &[usize] = &[1, 2, 3, 4, 5];

pub const TABLE: &[Operator] = &[
    one("ai.onnx.ml.TreeEnsemble", ensemble).prepared(nodes::from_positions).settings(TABLES),
    many("ai.onnx.ml.TreeEnsembleClassifier", classify).prepared(nodes::from_ids).settings(TABLES),
    one("ai.onnx.ml.TreeEnsembleRegressor", regress).prepared(nodes::from_ids).settings(TABLES),
];

/// `[row, target]`
fn aggregated<'a>(c: &Call<'a>, aggregate: &str) -> Result<Val<'a>> {
    let [x, roots, links, thresholds, leaves] = c.inputs()?;
    let dtype = if x.dtype() == DType::F64 { DType::F64 } else { thresholds.dtype() };
    let (x, features) = (rows(c, dtype)?, c.int("features", 0));
    ensure!(
        x.len(1) as i64 >= features.max(1),
        "its trees read {features} features, but there are {}",
        x.len(1)
    );
    let dims = [x.dims()[0], roots.dims()[0], leaves.dims()[1]];
    let forest = Forest { depth: c.int("depth", 0) as usize };
    let y = x.apply(
        forest,
        &[roots, links, thresholds.cast(dtype), leaves.cast(dtype)],
        x.ty_with(&dims),
    );
    let extreme = |which: Reduction| {
        let found = y.reduce_keepdims(which, &[1]).squeeze(&[1]);
        found.masked(found.ne(which.identity(dtype)))
    };
    Ok(match aggregate {
        "MIN" => extreme(Reduction::Min),
        "MAX" => extreme(Reduction::Max),
        "AVERAGE" => y.merge(1..3) / c.int("trees", 1),
        _ => y.merge(1..3),
    })
}

fn base_values<'a>(c: &Call<'a>, dtype: DType) -> Result<Val<'a>> {
    let tensor =
        c.tensor("base_values_as_tensor")?.map(|all| c.emitter.constant(all).flat().cast(dtype));
    Ok(tensor.unwrap_or_else(|| numbers(c, "base_values", dtype)))
}

fn with_base<'a>(y: Val<'a>, base: Val<'a>) -> Val<'a> {
    if base.elements() == 0 { y } else { y + base.expand(&y.dims()) }
}

fn ensemble<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let pick = |name, default, all: &[&'static str]| {
        usize::try_from(c.int(name, default))
            .ok()
            .and_then(|at| all.get(at).copied())
            .ok_or(format!("it has no such {name}"))
    };
    let y = aggregated(c, pick("aggregate_function", 1, &AGGREGATES)?)?;
    Ok(transformed(y, pick("post_transform", 0, &TRANSFORMS)?).cast(c.input(0)?.dtype()))
}

fn regress<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let y = aggregated(c, c.choice("aggregate_function", &["SUM", "AVERAGE", "MIN", "MAX"])?)?;
    Ok(transformed(with_base(y, base_values(c, y.dtype())?), transform(c)?).cast(DType::F32))
}

fn classify<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (y, labels, transform) =
        (aggregated(c, "SUM")?, labels(c, "classlabels_int64s")?, transform(c)?);
    let base = base_values(c, y.dtype())?;
    let (class, scores) = if (y.len(1), labels.len(0)) == (1, 2) {
        // The trees score the second class alone: a forest gives its probability, and boosting its logit.
        let score = with_base(y, base.slice(0, base.len(0).saturating_sub(1)..base.len(0)));
        let is_probability = c.flag("is_positive", false) && transform != "LOGISTIC";
        let is_second = score.at(1, 0).gt(if is_probability { 0.5 } else { 0.0 });
        (is_second.cast(DType::I64), with_other_class(score, is_probability, transform))
    } else {
        let scores = with_base(y, base);
        (best(scores), transformed(scores, transform))
    };
    Ok(vec![labels.take(0, class), scores.cast(DType::F32)])
}
