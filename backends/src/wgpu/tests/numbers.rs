//! The arithmetic that hetr writes itself, against the host's.

use hetr_graph::program::{Fused, FusionKind, Instr, Kernel, Program, Step, Store, Value};
use hetr_graph::random::threefry;
use hetr_graph::{Binary, DType, Element, Elementwise, Scalar, Unary};

use super::{gpu, run, view};

const COUNT: usize = 20_000;

/// A function, and how many units of the last place it may be off, given its operands.
type Limit = (Elementwise, fn(f64, f64) -> f64);

/// The awkward values in all pairs, and then random ones whose exponents are within `spread`.
fn pairs(spread: u64) -> [Vec<f64>; 2] {
    let sizes = [0.0, 1e-30, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 1e19, 3e38, f64::INFINITY];
    let awkward = Vec::from_iter(sizes.iter().flat_map(|&x| [x, -x]).chain([f64::NAN]));
    let count = awkward.len();
    let random = |key: u64, at: u64| {
        let (bits, exponent) = (threefry(key, at), threefry(key + 2, at) % (2 * spread));
        f64::from_bits(bits & !(0x7ff << 52) | (1023 + exponent - spread) << 52)
    };
    [count, 1].map(|step| {
        let first = (0..count * count).map(|at| awkward[at / step % count]);
        first.chain((0..).map(|at| random(step as u64, at))).take(COUNT).collect()
    })
}

fn check<T: Element + bytemuck::Pod + Into<f64>>(spread: u64, functions: &[Limit]) {
    let (dtype, mut gpu) = (T::DTYPE, gpu());
    let inputs = pairs(spread)
        .map(|all| Vec::from_iter(all.into_iter().map(|x| T::from_scalar(Scalar::Float(x)))));
    let (bytes, epsilon, tiny) = match dtype {
        DType::F32 => (4 * COUNT, f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        _ => (8 * COUNT, f64::EPSILON, f64::MIN_POSITIVE),
    };
    for &(function, units) in functions {
        let operands = if matches!(function, Elementwise::Unary(_)) { vec![0] } else { vec![0, 1] };
        let loads = [0, bytes].map(|offset| Instr::Load(view(offset, dtype, &[1])));
        let values = loads.into_iter().chain([Instr::Apply(function, operands.clone())]);
        let kernel = Fused {
            shape: vec![COUNT],
            kind: FusionKind::Map,
            values: values.map(|instr| Value { dtype, instr }).collect(),
            stores: vec![Store { value: 2, view: view(2 * bytes, dtype, &[1]) }],
        };
        let program = Program {
            steps: vec![Step::Kernel(Kernel::Fused(kernel))],
            arena_bytes: 3 * bytes,
            inputs: [0..2 * bytes; 1].into(),
            results: [2 * bytes..3 * bytes; 1].into(),
            ..Program::default()
        };
        let (results, _) = run(&mut gpu, &program, bytemuck::cast_slice(&inputs.concat()));
        for (at, actual) in bytemuck::pod_collect_to_vec::<u8, T>(&results).into_iter().enumerate()
        {
            let [a, b]: [f64; 2] = [0, 1].map(|side| inputs[side][at].into());
            let expected = function.eval(&[a, b].map(Scalar::Float)[..operands.len()], dtype);
            let (actual, expected): (f64, _) = (actual.into(), f64::from_scalar(expected));
            let limit = units(a, b) * epsilon * expected.abs() + 2.0 * tiny;
            assert!(
                actual == expected
                    || (actual - expected).abs() <= limit && expected.is_finite()
                    || actual.is_nan() && expected.is_nan(),
                "{function} of {a:e} and {b:e} is {actual:e} in {dtype}, not {expected:e}"
            );
        }
    }
}

fn exactly(function: Elementwise) -> Limit {
    (function, |_, _| 0.0)
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn f32_division_and_remainders_are_exact_and_functions_nearly() {
    use Unary::*;
    let exact = [Binary::Div, Binary::Rem, Binary::Max].map(Elementwise::Binary).map(exactly);
    let all =
        [Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh, Sigmoid, Erf].map(Elementwise::Unary);
    let near = all
        .into_iter()
        .chain([Elementwise::Binary(Binary::Pow)])
        .map(|function| (function, (|_, _| 4.0) as _));
    let functions = Vec::from_iter(exact.into_iter().chain(near));
    [6, 120].into_iter().for_each(|spread| check::<f32>(spread, &functions));
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn f64_arithmetic_is_exact_and_functions_are_as_exact_as_their_operands() {
    use Binary::*;
    use Unary::*;
    let exact = [Add, Sub, Mul, Div, Max, Min].map(Elementwise::Binary).into_iter();
    let exact = exact.chain([Neg, Abs, Sign, Floor, Round, Sqrt].map(Elementwise::Unary));
    let near: [Limit; 5] = [
        (Elementwise::Unary(Exp), |_, _| 2.0),
        (Elementwise::Unary(Log), |_, _| 3.0),
        (Elementwise::Unary(Sin), |x, _| {
            3.0 + (x / x.tan()).abs()
                + 2.0 * f64::from(x.abs() > 1e15) / (x.sin() * f64::EPSILON).abs().max(1e-300)
        }),
        (Elementwise::Unary(Cos), |x, _| {
            3.0 + (x * x.tan()).abs()
                + 2.0 * f64::from(x.abs() > 1e15) / (x.cos() * f64::EPSILON).abs()
        }),
        (Elementwise::Binary(Pow), |x, y| 3.0 + y.abs() * (1.0 + 3.0 * x.abs().ln().abs())),
    ];
    let functions = Vec::from_iter(exact.map(exactly).chain(near));
    [6, 40, 1000].into_iter().for_each(|spread| check::<f64>(spread, &functions));
}
