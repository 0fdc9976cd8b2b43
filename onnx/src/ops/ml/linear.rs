//! Linear models and support vector machines.

use hetr_graph::{DType, Reduction, Round, Val};

use super::{best, labels, numbers, rows, transform, transformed, with_other_class};
use crate::call::{self, Call};
use crate::ops::control::repeat_while;
use crate::ops::{Operator, Values, many, one};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("ai.onnx.ml.LinearClassifier", classify),
    one("ai.onnx.ml.LinearRegressor", regress),
    many("ai.onnx.ml.SVMClassifier", classify_by_vectors),
    one("ai.onnx.ml.SVMRegressor", regress_by_vectors),
];

/// The most passes in which libsvm couples the probabilities of pairs.
const COUPLING_PASSES: usize = 100;

/// An attribute as rows of as many numbers as `x` has features.
fn matrix<'a>(c: &Call<'a>, name: &str, x: Val<'a>) -> Result<Val<'a>> {
    let (all, features) = (numbers(c, name, x.dtype()), x.len(1));
    let fits = features > 0 && all.elements() > 0 && all.elements().is_multiple_of(features);
    ensure!(fits, "its {} {name} do not fit {features} features", all.elements());
    Ok(all.split(0, all.elements() / features))
}

fn affine<'a>(c: &Call<'a>, dtype: DType, intercepts: &str) -> Result<Val<'a>> {
    let (x, intercepts) = (rows(c, dtype)?, numbers(c, intercepts, dtype));
    let y = x.matmul(matrix(c, "coefficients", x)?.move_axis(0, 1));
    Ok(if intercepts.elements() == 0 { y } else { y + intercepts.expand(&y.dims()) })
}

fn regress<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (y, targets) = (affine(c, DType::F32, "intercepts")?, c.count("targets")?);
    ensure!(y.len(1) == targets, "its coefficients are for {} targets, not {targets}", y.len(1));
    Ok(transformed(y, transform(c)?))
}

fn classify<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (scores, labels) = (affine(c, DType::F32, "intercepts")?, labels(c, "classlabels_ints")?);
    if (scores.len(1), labels.len(0)) == (1, 2) {
        let label = labels.take(0, scores.at(1, 0).gt(0).cast(DType::I64));
        return Ok(vec![label, with_other_class(scores, true, transform(c)?)]);
    }
    ensure!(
        scores.len(1) == labels.len(0),
        "its coefficients are for {} classes, not {}",
        scores.len(1),
        labels.len(0)
    );
    Ok(vec![labels.take(0, best(scores)), transformed(scores, transform(c)?)])
}

/// `[row, support vector]`
fn kernel<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let parameter = |at: usize| {
        c.floats("kernel_params").and_then(|all| all.get(at)).map_or(0.0, |&own| f64::from(own))
    };
    let (gamma, kind) =
        (parameter(0), c.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])?);
    // A distance is a difference of large sums here, which f32 would lose.
    let x = rows(c, DType::F32)?.cast(if kind == "RBF" { DType::F64 } else { DType::F32 });
    let vectors = matrix(c, "support_vectors", x)?.move_axis(0, 1);
    let dots = x.matmul(vectors);
    Ok(match kind {
        "POLY" => (dots * gamma + parameter(1)).power(x.like(parameter(2))),
        "SIGMOID" => (dots * gamma + parameter(1)).tanh(),
        "RBF" => (((x * x).sum(&[1]) + (vectors * vectors).sum(&[0]) - dots * 2.0)
            .cast(DType::F32)
            * -gamma)
            .exp(),
        _ => dots,
    })
}

fn regress_by_vectors<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let y = match c.int("n_supports", 0) {
        0 => affine(c, DType::F32, "rho")?,
        _ => {
            kernel(c)?.matmul(numbers(c, "coefficients", DType::F32).unsqueeze(1))
                + c.float("rho", 0.0)
        }
    };
    Ok(if c.flag("one_class", false) { y.gt(0).select(y.like(1), -1) } else { y })
}

fn classify_by_vectors<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let labels = labels(c, "classlabels_ints")?;
    let counts =
        c.ints("vectors_per_class").unwrap_or_default().iter().map(|&count| call::length(count));
    let (classes, counts) = (labels.len(0), counts.collect::<Result<Vec<_>>>()?);
    if counts.iter().all(|&count| count == 0) {
        let scores = affine(c, DType::F32, "")? + c.float("rho", 0.0);
        ensure!(
            scores.len(1) == classes,
            "its coefficients are for {} classes, not {classes}",
            scores.len(1)
        );
        return Ok(vec![labels.take(0, best(scores)), transformed(scores, transform(c)?)]);
    }
    let (kernel, coefficients) = (kernel(c)?, c.floats("coefficients").unwrap_or_default());
    let vectors = kernel.len(1);
    let fits = counts.len() == classes
        && counts.iter().sum::<usize>() == vectors
        && coefficients.len() == (classes - 1) * vectors;
    ensure!(fits && classes > 1, "its support vectors do not fit its classes");
    c.emitter.count_unrolled(classes * classes)?;

    // One machine for each pair of classes. A vector has a coefficient against each other class.
    let pairs = Vec::from_iter((0..classes).flat_map(|a| (a + 1..classes).map(move |b| [a, b])));
    let class_of =
        Vec::from_iter((0..classes).flat_map(|class| std::iter::repeat_n(class, counts[class])));
    let weights = c.emitter.table(DType::F32, &[vectors, pairs.len()], |at| {
        match (class_of[at[0]], pairs[at[1]]) {
            (own, [a, b]) if own == a => coefficients[(b - 1) * vectors + at[0]].into(),
            (own, [a, b]) if own == b => coefficients[a * vectors + at[0]].into(),
            _ => 0.0,
        }
    });
    let scores = kernel.matmul(weights) + numbers(c, "rho", DType::F32);
    let is_side = |side: usize| {
        c.emitter
            .table(DType::F32, &[pairs.len(), classes], |at| i32::from(pairs[at[0]][side] == at[1]))
    };
    let wins = scores.gt(0).cast(DType::F32);
    let label = labels.take(0, best(wins.matmul(is_side(0)) + (1.0 - wins).matmul(is_side(1))));

    let [slope, offset] = ["prob_a", "prob_b"].map(|name| numbers(c, name, DType::F32));
    let scores = match (slope.elements(), classes) {
        (0, 2) => {
            return Ok(vec![
                label,
                with_other_class(scores, transform(c)? != "NONE", transform(c)?),
            ]);
        }
        (0, _) => scores,
        _ => coupled(
            (-(scores * slope + offset)).sigmoid().clamp(1e-7, 1.0 - 1e-7),
            &pairs,
            classes,
        )?,
    };
    Ok(vec![label, transformed(scores, transform(c)?)])
}

/// The probability of each class, from that of the first of each pair against the second: the second
/// method of Wu, Lin and Weng (2004). It stops where libsvm does, or the digits would differ.
fn coupled<'a>(pairwise: Val<'a>, pairs: &[[usize; 2]], classes: usize) -> Result<Val<'a>> {
    let emitter = pairwise.emitter;
    // Rows go last, so that kernels run along them.
    let pairwise = pairwise.move_axis(0, 1);
    let mut places = vec![2 * pairs.len(); classes * classes];
    for (at, &[a, b]) in pairs.iter().enumerate() {
        (places[a * classes + b], places[b * classes + a]) = (at, pairs.len() + at);
    }
    let both_ways = emitter.concat(&[pairwise, 1.0 - pairwise], 0).pad(0, [0, 1], 0);
    let r = both_ways.take(0, emitter.vector(DType::I64, &places).split(0, classes));
    let diagonal = (r * r).sum(&[0]).squeeze(&[0]);
    let q = r.positions(0).eq(r.positions(1)).select(diagonal, -(r * r.move_axis(0, 1)));

    let products = |p: Val<'a>| {
        let qp = (q * p).sum(&[1]).squeeze(&[1]);
        (qp, (p * qp).sum(&[0]))
    };
    let is_open = |p: Val<'a>| {
        let (qp, pqp) = products(p);
        (qp - pqp).abs().reduce_keepdims(Reduction::Max, &[0]).ge(0.005 / classes as f64)
    };
    let any = |open: Val<'a>| open.reduce_keepdims(Reduction::Max, &[0, 1]).reshape(&[]);
    let step = |state: &[Val<'a>]| {
        let mut p = state[0];
        for class in 0..classes {
            let (qp, pqp) = ((q.at(0, class) * p).sum(&[0]), products(p).1);
            let change = (pqp - qp) / diagonal.at(0, class);
            p = p.positions(0).eq(class).select(p + change, p) / (change + 1.0);
        }
        let p = is_open(state[0]).select(p, state[0]);
        Ok((any(is_open(p)), Round { state: vec![p], outputs: Vec::new() }))
    };
    let first = diagonal.fill(1.0 / classes as f64);
    Ok(repeat_while(emitter, COUPLING_PASSES, &[first], step)?.state[0].move_axis(0, 1))
}
