//! Matmuls and Fourier transforms.

use std::f64::consts::TAU;

use hetr_graph::op::Rounds;
use hetr_graph::{DType, Reduction, Round, Val, contract};

use super::integer::Product;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("MatMul", |c| Ok(matmul(c.ranked(0, 1..)?, c.ranked(1, 1..)?))).weights(&[0, 1]),
    one("Gemm", gemm).formula().weights(&[0, 1, 2]),
    one("GroupedMatMul", grouped).formula().weights(&[1, 3]),
    one("Einsum", einsum).formula().weights(&[0, 1, 2]),
    one("Det", determinant).formula(),
    one("DFT", dft).formula().known(&[1, 2]),
    one("STFT", stft).formula().known(&[1, 3]).settings(&[2]),
];

pub fn matmul<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    Product::Matmul.of_floats(a, b).unwrap_or_else(|| a.matmul(b))
}

pub fn transposed(x: Val<'_>, is_asked: bool) -> Val<'_> {
    if is_asked && x.rank() > 1 { x.move_axis(x.rank() - 1, x.rank() - 2) } else { x }
}

pub fn scaled(x: Val<'_>, by: f64) -> Val<'_> {
    match by {
        1.0 => x,
        _ if x.is_float() => x * by,
        _ => (x.cast(DType::F64) * by).cast(x.dtype()),
    }
}

/// A matrix with the axes apart again that a reshape has merged into its rows. An uneven split of
/// the batch would not survive the merge.
fn with_rows_apart(x: Val<'_>) -> Val<'_> {
    let before = x.unreshaped();
    let gives_rows = |&axis: &usize| before.shape()[..axis].iter().product::<usize>() == x.len(0);
    match (1..before.rank()).rfind(gives_rows).filter(|_| x.elements() > 0) {
        Some(axis) => before.merge(axis..before.rank()),
        None => x,
    }
}

fn gemm<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let a = transposed(c.ranked(0, 1..)?, c.flag("transA", false));
    let b = transposed(c.ranked(1, 2..=2)?, c.flag("transB", false));
    let bias = c.optional(2).filter(|_| c.float("beta", 1.0) != 0.0);
    let may_part = a.rank() == 2 && bias.is_none_or(|bias| bias.rank() < 2);
    let y = scaled(matmul(if may_part { with_rows_apart(a) } else { a }, b), c.float("alpha", 1.0));
    let y = bias.map_or(y, |bias| y + scaled(bias, c.float("beta", 1.0)).expand(&y.dims()));
    Ok(y.reshape(&[&a.shape()[..a.rank() - 1], &[b.len(1)]].concat()))
}

fn grouped<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, weights) =
        (c.ranked(0, 2..=2)?, transposed(c.ranked(1, 3..=3)?, c.flag("transB", false)));
    let groups = c.ranked(2, 2..=2)?.checked_on(weights.dims()[0]);
    let all = contract([(x, b"mk"), (weights, b"gkn")], b"mgn");
    Ok(c.optional(3).map_or(all, |bias| all + bias.expand(&all.dims())).gather(1, groups))
}

/// Gaussian elimination. Each round takes the largest element of a column from the rows that are left.
fn determinant<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.ranked(0, 2..)?;
    let (rows, columns) = (x.rank() - 2, x.rank() - 1);
    ensure!(x.len(rows) == x.len(columns), "{:?} is not square", x.shape());
    let step = |state: &[Val<'a>], column: &[Val<'a>]| {
        let &[x, is_left, product] = state else { unreachable!("the state has three parts") };
        let own = x.take(columns, column[0]).unsqueeze(columns);
        let row = is_left.select(own.abs(), -1).arg_extreme(Reduction::Max, rows, false);
        let is_pivot = own.positions(rows).eq(row);
        let (pivot, passed) = (
            own.masked(is_pivot).sum(&[rows]),
            (is_left & own.positions(rows).lt(row)).cast(DType::I32),
        );
        let sign = (passed.sum(&[rows]).remainder(2) * -2 + 1).cast(x.dtype());
        let rest = x - own / pivot.eq(0).select(x.like(1), pivot) * x.masked(is_pivot).sum(&[rows]);
        Ok(Round {
            state: vec![rest, is_left & !is_pivot, product * pivot * sign],
            outputs: Vec::new(),
        })
    };
    let column = x.ty().with_len(columns, 1);
    let first = [
        x,
        c.emitter.full(&column.with_dtype(DType::Bool), 1),
        c.emitter.full(&column.with_len(rows, 1), 1),
    ];
    let order = c.emitter.iota(x.dims()[columns]);
    Ok(c.emitter.repeat(Rounds::along(order.dims()[0], false), &first, &[order], step)?.state[2]
        .squeeze(&[rows, columns]))
}

/// The letters of one term. An ellipsis stands for `count` digits, which end at the same one.
fn letters(term: &str, count: usize) -> Vec<u8> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let dots = (0..count as u8).rev().filter(|_| term.contains("..."));
    before.bytes().chain(dots).chain(after.bytes()).collect()
}

fn einsum<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let equation = c.texts("equation").and_then(<[_]>::first).ok_or("it lacks an equation")?;
    let (equation, operands) = (equation.replace(' ', ""), c.all()?);
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    let is_term =
        |term: &str| term.replacen("...", "", 1).bytes().all(|letter| letter.is_ascii_alphabetic());
    let fits =
        left.split(',').count() == operands.len() && left.split(',').chain(right).all(is_term);
    ensure!(
        fits && operands.len() <= 64,
        "{equation:?} is no equation for {} inputs",
        operands.len()
    );

    let (mut terms, mut dots) = (Vec::new(), 0);
    for (term, x) in left.split(',').zip(operands) {
        let count = x.rank().saturating_sub(letters(term, 0).len());
        ensure!(letters(term, count).len() == x.rank(), "{term:?} does not fit {:?}", x.shape());
        dots = dots.max(count);
        terms.push((x, letters(term, count)));
    }
    let count = |letter: &u8| left.bytes().filter(|other| other == letter).count();
    let implied =
        || (0..dots as u8).rev().chain((b'A'..=b'z').filter(|letter| count(letter) == 1)).collect();
    let result: Vec<u8> = right.map_or_else(implied, |right| letters(right, dots));

    let (mut product, mut held) = (None, Vec::new());
    for (number, (x, own)) in terms.iter().enumerate() {
        let later = terms[number + 1..].iter().flat_map(|(_, letters)| letters);
        let needed: Vec<u8> = result.iter().chain(later).copied().collect();
        let (x, own) = simplified(*x, own.clone(), &[&needed[..], &held].concat());
        let both = held.iter().chain(own.iter().filter(|letter| !held.contains(letter))).copied();
        let next: Vec<_> = both.filter(|letter| needed.contains(letter)).collect();
        product = Some(product.map_or(x, |y| contract([(y, &held), (x, &own)], &next)));
        held = next;
    }
    let order =
        result.iter().map(|letter| held.iter().position(|own| own == letter).map(|at| at as i64));
    let order =
        order.collect::<Option<Vec<_>>>().ok_or("its result has a letter that no input has")?;
    Ok(product.ok_or("it has no inputs")?.permute(&call::axes(&order, held.len())?))
}

/// Takes the diagonal where a letter repeats, and sums over the letters that are not `needed`.
fn simplified<'a>(mut x: Val<'a>, mut letters: Vec<u8>, needed: &[u8]) -> (Val<'a>, Vec<u8>) {
    for axis in (0..letters.len()).rev() {
        if let Some(twin) = letters[..axis].iter().position(|&other| other == letters[axis]) {
            x = x.positions(axis).eq(x.positions(twin)).select(x, 0);
        } else if needed.contains(&letters[axis]) {
            continue;
        }
        x = x.sum(&[axis]).squeeze(&[axis]);
        letters.remove(axis);
    }
    (x, letters)
}

/// The first and the middle bin of a real signal are real. Exporters spell out `atan2` with `y > 0`, which
/// would give a negative one the phase -π, where PyTorch has π and Kokoro's voice depends on it. So they
/// get an imaginary part of the other sign, far below their last digit.
const LEAN: f64 = 1.0 / (1u64 << 60) as f64;

/// The product of `x[.., sample, part]` with a table of `[samples, bins]` angles, each turning by
/// `sign / len` of a circle per step and scaled by `weight(sample)`.
fn fourier<'a>(
    x: Val<'a>,
    len: usize,
    bins: usize,
    sign: f64,
    weight: impl Fn(usize) -> f64,
) -> Val<'a> {
    let last = x.rank() - 1;
    let table = x.emitter.table(x.dtype(), &[x.len(last - 1), x.len(last), bins, 2], |at| {
        let angle = sign * TAU * (at[0] * at[2] % len.max(1)) as f64 / len as f64;
        let (sin, cos) = angle.sin_cos();
        let sin = if (2 * at[2]).is_multiple_of(len.max(1)) { -cos * LEAN } else { sin };
        weight(at[0]) * [[cos, sin], [-sin, cos]][at[1] % 2][at[3]]
    });
    let y = x.merge(last - 1..last + 1).matmul(table.merge(2..4).merge(0..2));
    y.regroup(last - 1..last, &[bins, 2])
}

fn dft<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, is_inverse, one_sided) =
        (c.ranked(0, 2..)?, c.flag("inverse", false), c.flag("onesided", false));
    let axis = c.ints_or_input("axis", 2)?.and_then(|axes| axes.first().copied());
    let (axis, at) =
        (call::axis(axis.unwrap_or(if c.opset() < 20 { 1 } else { -2 }), x.rank())?, x.rank() - 2);
    ensure!(axis <= at && [1, 2].contains(&x.len(at + 1)), "{:?} is not a signal", x.shape());
    let to_real = is_inverse && one_sided;
    let len = match c.optional(1) {
        Some(_) => call::length(c.known_scalar(1)?)?,
        None if to_real => 2 * x.len(axis).saturating_sub(1),
        None => x.len(axis),
    };
    let x = x
        .slice(axis, 0..x.len(axis).min(if to_real { len / 2 + 1 } else { len }))
        .move_axis(axis, at);
    // Of a one-sided spectrum, all but the first and the middle bin stand for two.
    let copies = |bin| if to_real && bin > 0 && 2 * bin != len { 2.0 } else { 1.0 };
    let y = match is_inverse {
        true => fourier(x, len, len, 1.0, |bin| copies(bin) / len as f64),
        false => fourier(x, len, if one_sided { len / 2 + 1 } else { len }, -1.0, |_| 1.0),
    };
    Ok(y.slice(at + 1, 0..if to_real { 1 } else { 2 }).move_axis(at, axis))
}

fn stft<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, step) = (c.ranked(0, 2..=3)?.trailing(3), call::length(c.known_scalar(1)?)?);
    let len = match (c.optional(3), c.optional(2)) {
        (Some(_), _) => call::length(c.known_scalar(3)?)?,
        (None, window) => window.map_or(x.len(1), Val::elements),
    };
    ensure!(step > 0 && len <= x.len(1), "frames of {len} every {step} do not fit {}", x.len(1));
    let starts = c.emitter.iota(c.emitter.dim((x.len(1) - len) / step + 1)) * step;
    let frames = x.take(1, starts.unsqueeze(1) + c.emitter.iota(c.emitter.dim(len)));
    let frames = c.optional(2).map_or(frames, |window| frames * window.along(0, 2));
    Ok(fourier(frames, len, if c.flag("onesided", true) { len / 2 + 1 } else { len }, -1.0, |_| {
        1.0
    }))
}
