//! Finds the composites that a front end has spelled out in simpler ops.
//!
//! Binding asks about each result of an imported op as soon as it is emitted. That is before
//! autodiff, so a composite gets its own stable gradient. Only that result is replaced: the values
//! inside keep their names, and go if nothing else reads them. One that is a gradient's target or
//! is sharded has an `Identity` node, which no pattern looks through.

mod indexed;
pub(crate) mod mask;

use std::sync::LazyLock;

use crate::{Match, Matchable, NodeId, Pattern, Reduction, Unary, Val, pattern};
use indexed::Indexed;

/// From a match and the value that matched to an equal one, unless the axes or numbers do not fit.
type Rewrite = for<'e> fn(&Match<Indexed<'e>>, &Indexed<'e>) -> Option<Val<'e>>;

static RULES: LazyLock<[(Pattern, Rewrite); 6]> = LazyLock::new(|| {
    let normalised = pattern! {
        (Div (centred = (Sub x (Div (sum = (Sum x)) (const count))))
            (Sqrt (Add (Div (squares = (Sum (Mul centred centred))) (const squares_count))
                (const epsilon))))
    };

    let cubic =
        || pattern!([(Mul 0.044_715 (Mul x (Mul x x))) | (Mul x (Mul x (Mul x 0.044_715)))]);
    let gate = || pattern!((Add 1.0 (Tanh (Mul 0.797_884_56 (Add x {cubic()})))));
    let gated = pattern! {
        [(Mul (Mul x 0.5) {gate()}) | (Mul 0.5 (Mul x {gate()})) | (Mul x (Mul 0.5 {gate()}))]
    };

    let quotient = pattern!((Div (powers = (Exp x)) (sum = (Sum powers))));
    let exp_of_logs = pattern! {
        (Exp (Sub (shifted = (Sub x (max = (Max x)))) (Log (sum = (Sum (Exp shifted))))))
    };
    let without_nans = pattern!((Select (Ne weights weights) 0.0 (weights = (Softmax x))));

    let dot = || {
        pattern! {
            (dot = (Dot (queries = [(Mul q (const q_scale)) | q])
                (keys = [(Mul k (const k_scale)) | k])))
        }
    };
    let scaled =
        || pattern!([(Div {dot()} (const divisor)) | (Mul {dot()} (const scale)) | {dot()}]);
    let scores = || pattern!((scores = [(Add {scaled()} mask) | {scaled()}]));
    // What `without_nans` has become.
    let safe = pattern! {
        (Select (finite = (Lt (Abs [(Max scores) | scores]) {Pattern::Number(f64::INFINITY)}))
            (weights = (Softmax (Select finite {scores()} 0.0))) 0.0)
    };
    let weighted = pattern!((Dot (shares = [(weights = (Softmax {scores()})) | {safe}]) v));

    [
        (normalised, layer_norm),
        (gated, |found, y| Some(found["x"].view(&y.indices)?.unary(Unary::Gelu))),
        (quotient, softmax),
        (exp_of_logs, softmax),
        (without_nans, safe_softmax),
        (weighted, attention),
    ]
});

/// `value`, or the composite that it spells out if that ends at the node `first_new` or later.
pub(crate) fn recognise(value: Val<'_>, first_new: NodeId) -> Val<'_> {
    // A composite has the type of what it replaces, and a probe wants no more.
    if !value.is_float() || value.emitter.is_probe() {
        return value;
    }
    let y = Indexed::new(value);
    let source = y.source();
    let apply = |(pattern, rewrite): &(Pattern, Rewrite)| {
        pattern.matches(&source).iter().find_map(|found| rewrite(found, &y))
    };
    let rewritten = (source.value.id >= first_new).then(|| RULES.iter().find_map(apply));
    rewritten.flatten().map_or(value, |composite| composite.cast(value.dtype()))
}

fn layer_norm<'e>(found: &Match<Indexed<'e>>, y: &Indexed<'e>) -> Option<Val<'e>> {
    let (axes, epsilon) = (found["sum"].reduced_in(y)?, found["epsilon"].number()?);
    let &[axis] = &axes[..] else { return None };
    let is_length = |count| found[count].number() == Some(y.value.len(axis) as f64);
    let fits = found["squares"].reduced_in(y)? == axes
        && is_length("count")
        && is_length("squares_count")
        && (0.0..f64::INFINITY).contains(&epsilon);
    Some(found["x"].view(&y.indices).filter(|_| fits)?.layer_norm(axis, epsilon))
}

fn softmax<'e>(found: &Match<Indexed<'e>>, y: &Indexed<'e>) -> Option<Val<'e>> {
    let (x, axes) = (found["x"].view(&y.indices)?, found["sum"].reduced_in(y)?);
    if found.get("max").is_some_and(|max| max.reduced_in(y).as_ref() != Some(&axes)) {
        return None;
    } else if let [axis] = axes[..] {
        return Some(x.softmax(axis));
    }
    let powers = (x - x.reduce_keepdims(Reduction::Max, &axes)).exp();
    Some(powers / powers.sum(&axes))
}

fn safe_softmax<'e>(found: &Match<Indexed<'e>>, y: &Indexed<'e>) -> Option<Val<'e>> {
    let axis = y.axis_of(found["weights"].softmax_index()?)?;
    Some(found["x"].view(&y.indices)?.safe_softmax(axis))
}

fn attention<'e>(found: &Match<Indexed<'e>>, y: &Indexed<'e>) -> Option<Val<'e>> {
    let (queries, keys, v) = (&found["queries"], &found["keys"], &found["v"]);
    let (scores, key) = (found["dot"].source(), found["weights"].softmax_index()?);
    let (query, head_dim) = (queries.last_not_in(keys)?, queries.last_not_in(&scores)?);
    let value = v.last_not_in(&found["shares"])?;
    let is_over_keys = |finite: &Indexed<'e>| {
        finite.source().repeats.into_iter().eq(Some(key).filter(|key| key.dim.len != 1))
    };
    let fits = keys.has(key) && !queries.has(key) && !y.has(key);
    if !fits || !found.get("finite").is_none_or(is_over_keys) {
        return None;
    }

    let batch = scores.indices.iter().copied().filter(|index| ![query, key].contains(index));
    let ending_in = |last: [_; 2]| Vec::from_iter(batch.clone().chain(last));
    let q = found["q"].view(&queries.only_own(ending_in([query, head_dim])))?;
    let k = found["k"].view(&keys.only_own(ending_in([key, head_dim])))?;
    let v = v.view(&v.only_own(ending_in([key, value])))?;
    let mask = found.get("mask").map(|mask| mask.view(&ending_in([query, key])));
    let mask = mask.map_or(Some(None), |mask| mask.map(Some))?;
    let factor = |name| found.get(name).map_or(Some(1.0), Matchable::number);
    let scale = factor("scale")? * factor("q_scale")? * factor("k_scale")? / factor("divisor")?;

    let is_safe = found.get("finite").is_some();
    let if_all_masked = if is_safe { 0.0 } else { f64::NAN };
    let result =
        q.fused_attention([k, v], mask, scale, false, if_all_masked, None).unwrap_or_else(|| {
            let last = k.rank() - 1;
            let scores = q.matmul(k.move_axis(last, last - 1)) * scale;
            let scores = mask.map_or(scores, |mask| scores + mask);
            if is_safe { scores.safe_softmax(last) } else { scores.softmax(last) }.matmul(v)
        });
    Indexed::with(result, ending_in([query, value])).view(&y.indices)
}
