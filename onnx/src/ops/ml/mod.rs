//! The domain `ai.onnx.ml`, in which scikit-learn, XGBoost and LightGBM are exported.
//!
//! There are no strings. So a class that has a string for its label is given as its position among the
//! labels, and `ZipMap` leaves the scores as the matrix that they are.

mod features;
mod linear;
mod nodes;
mod trees;

use std::f64::consts::{PI, SQRT_2};

use hetr_graph::{DType, Reduction, Val};

use super::Operator;
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLES: &[&[Operator]] = &[features::TABLE, linear::TABLE, trees::TABLE];

/// The first input as `[row, feature]`. A vector is one row.
fn rows<'a>(c: &Call<'a>, dtype: DType) -> Result<Val<'a>> {
    let x = c.ranked(0, 1..=2)?.cast(dtype);
    Ok(if x.rank() == 1 { x.unsqueeze(0) } else { x })
}

/// The floats of an attribute, which may be none.
fn numbers<'a>(c: &Call<'a>, name: &str, dtype: DType) -> Val<'a> {
    let all = c.floats(name).unwrap_or_default();
    c.emitter.table(dtype, &[all.len()], |at| f64::from(all[at[0]]))
}

/// The labels of a classifier, whose attribute for integers has this name.
fn labels<'a>(c: &Call<'a>, name: &str) -> Result<Val<'a>> {
    let labels = match c.texts("classlabels_strings").filter(|all| !all.is_empty()) {
        Some(texts) => c.emitter.iota(c.emitter.dim(texts.len())),
        None => c.emitter.vector(DType::I64, c.ints(name).unwrap_or_default()),
    };
    ensure!(labels.elements() > 0, "it has no labels");
    Ok(labels)
}

/// The position of the first greatest score of each row.
fn best(scores: Val<'_>) -> Val<'_> {
    scores.arg_extreme(Reduction::Max, 1, false).squeeze(&[1])
}

const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];

fn transform(c: &Call<'_>) -> Result<&'static str> {
    c.choice("post_transform", &TRANSFORMS)
}

fn transformed<'a>(scores: Val<'a>, transform: &str) -> Val<'a> {
    match transform {
        "SOFTMAX" => scores.softmax(1),
        "LOGISTIC" => scores.sigmoid(),
        "SOFTMAX_ZERO" => scores.abs().gt(1e-7).select(scores, f64::NEG_INFINITY).safe_softmax(1),
        "PROBIT" => {
            // Winitzki's approximation, which the standard's reference uses.
            let (x, a) = (scores * 2.0 - 1.0, 0.147);
            let log = ((1.0 - x) * (1.0 + x)).log();
            let v = log * 0.5 + 2.0 / (PI * a);
            x.sign() * ((v * v - log / a).sqrt() - v).sqrt() * SQRT_2
        }
        _ => scores,
    }
}

/// The scores of two classes, from the column of the second alone.
fn with_other_class<'a>(score: Val<'a>, is_probability: bool, transform: &str) -> Val<'a> {
    let other = if is_probability && transform != "LOGISTIC" { 1.0 - score } else { -score };
    let both = score.emitter.concat(&[other, score], 1);
    if transform == "LOGISTIC" { both.sigmoid() } else { both }
}
