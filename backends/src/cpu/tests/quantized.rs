//! Weights in blocks, and experts. The elements of a block are what `BlockLayout::dequantize` says,
//! which the Python tests compare with the `gguf` package.

use hetr_graph::half::f16;
use hetr_graph::op::{Activation, Dequantize, Experts, QuantizedMatmul};
use hetr_graph::program::Operand;
use hetr_graph::{BlockFormat, DType, Scalar};

use super::{Case, call, operand, positions};

/// A dense matrix, and the elements of each of its rows.
struct Matrix {
    operand: Operand,
    rows: Vec<Vec<f32>>,
}

impl Case {
    fn floats(&mut self, dtype: DType, shape: &[usize]) -> Matrix {
        let (view, (len, outer)) = (self.dense(dtype, shape), shape.split_last().unwrap());
        let element = |row: &[usize], at| self.memory.float(&view, &[row, &[at]].concat()) as f32;
        let rows = positions(outer).map(|row| (0..*len).map(|at| element(&row, at)).collect());
        Matrix { rows: rows.collect(), operand: operand(&view, shape) }
    }

    /// Random bytes, with factors that keep the elements below about one. Some are subnormal.
    fn blocks(&mut self, format: BlockFormat, outer: &[usize], len: usize) -> Matrix {
        let (layout, bytes) = (format.layout(), format.bytes_of(len).unwrap());
        let shape = [outer, &[bytes]].concat();
        let view = self.dense(DType::U8, &shape);
        let row = |row: usize| {
            let mut elements = vec![0.0; len];
            for (at, elements) in elements.chunks_mut(layout.elements).enumerate() {
                let start = view.offset + row * bytes + at * layout.bytes;
                let block = &mut self.memory.0[start..][..layout.bytes];
                let mut set_factors = |block: &mut [u8], size: f32| {
                    for byte in layout.min_factor.into_iter().chain([layout.factor]) {
                        let factor = f16::from_f32(size * self.rng.pick(&[1.0, 0.7, -0.4, 0.01]));
                        match layout.is_factor_f32 {
                            true => block[byte..][..4]
                                .copy_from_slice(&(factor.to_f32() / 3.0).to_le_bytes()),
                            false => block[byte..][..2].copy_from_slice(&factor.to_le_bytes()),
                        }
                    }
                };
                let bits =
                    layout.low.width + layout.high.width + 3 * u32::from(layout.is_non_linear);
                set_factors(
                    block,
                    32.0 / (layout.elements.pow(2) / 32) as f32 / (1 << bits) as f32,
                );
                layout.dequantize(block, elements);
            }
            elements
        };
        Matrix {
            rows: (0..outer.iter().product()).map(row).collect(),
            operand: operand(&view, &shape),
        }
    }
}

fn rounded(x: &[f32]) -> Vec<f32> {
    let group = |group: &[f32]| {
        let most = group.iter().fold(1e-30, |most: f32, x| most.max(x.abs()));
        Vec::from_iter(
            group.iter().map(|x| (x * (127.0 / most)).round_ties_even() * (most / 127.0)),
        )
    };
    x.chunks(32).flat_map(group).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn blocks_widen() {
    for (seed, format) in (0..).zip(BlockFormat::ALL) {
        let (mut case, len) = (Case::new(seed % 10), 2 * format.layout().elements);
        let (blocks, out) = (case.blocks(format, &[3], len), case.dense(DType::F32, &[3, len]));
        case.expect(&out, &[3, len], |_, at| Scalar::Float(blocks.rows[at[0]][at[1]].into()));
        case.check(
            &call(Dequantize { format }, vec![blocks.operand, operand(&out, &[3, len])]).into(),
            1e-7,
        );
    }
}

#[test]
fn each_format_multiplies_one_row_a_few_and_many() {
    let sizes = [[1, 37, 3], [5, 16, 1], [70, 67, 2]];
    for (seed, (format, [m, n, blocks])) in
        (0..).zip(BlockFormat::ALL.into_iter().flat_map(|format| sizes.map(|own| (format, own))))
    {
        let (mut case, k) = (Case::new(seed), blocks * format.layout().elements);
        case.caches.l2 = case.rng.pick(&[1 << 10, 1 << 20]);
        let (mut x, weights) =
            (case.floats(DType::F32, &[m, 1, k]), case.blocks(format, &[n, 1], k));
        // A row of zeros has no largest element, and what is not finite must show.
        for (row, value, count) in
            [(1, 0.0, k), (2, f32::NAN, 1), (3, f32::INFINITY, 1)].into_iter().filter(|_| m > 3)
        {
            for at in k - count..k {
                x.rows[row][at] = value;
                case.memory.set(&x.operand.view, &[row, 0, at], Scalar::Float(value.into()));
            }
        }
        let (out, rows) = (
            case.dense(DType::F32, &[m, n]),
            Vec::from_iter(x.rows.iter().map(|row| rounded(row))),
        );
        case.expect(&out, &[m, n], |_, at| Scalar::Float(dot(&rows[at[0]], &weights.rows[at[1]])));
        let tensors = vec![x.operand, weights.operand, operand(&out, &[m, n])];
        case.check(&call(QuantizedMatmul { format }, tensors).into(), 2e-5);
    }
}

#[test]
fn experts_compute_the_tokens_that_chose_them() {
    use Activation::*;
    use BlockFormat::*;
    let kinds = [
        ([None; 3], DType::F32, Silu, [37, 21]),
        ([None; 3], DType::BF16, GeluNew, [40, 70]),
        ([None; 3], DType::F16, Relu, [9, 16]),
        ([Some(Q4_K), Some(Q4_K), None], DType::F32, Silu, [256, 19]),
        ([Some(Q5_1), Some(Q8_0), None], DType::F16, Silu, [64, 70]),
        ([Some(Q4_0), None, Some(Q6_K)], DType::F32, Gelu, [32, 256]),
    ];
    let all = kinds.into_iter().flat_map(|kind| [1, 5, 60].map(|tokens| (kind, tokens)));
    for (seed, ((formats, dtype, activation, [width, hidden]), tokens)) in (0..).zip(all) {
        let (mut case, experts, choices, start) = (Case::new(seed % 10), 3, 3, seed as usize % 2);
        case.caches.l2 = case.rng.pick(&[1 << 10, 1 << 20]);
        let [x, shares] = [width, choices].map(|len| case.floats(DType::F32, &[tokens, len]));
        let chosen = case.dense(DType::I64, &[tokens, choices]);
        for at in positions(&[tokens, choices]) {
            case.memory.set(
                &chosen,
                &at,
                Scalar::Int(case.rng.pick(&[-1, 0, 1, 1, 1, 1, 2, 3, 4])),
            );
        }
        let weights = [0, 1, 2].map(|at| {
            let [outputs, inputs] = if at < 2 { [hidden, width] } else { [width, hidden] };
            match formats[at] {
                Some(format) => case.blocks(format, &[experts, outputs], inputs),
                None => case.floats(dtype, &[experts, outputs, inputs]),
            }
        });
        let project = |at: usize, expert: usize, x: &[f32]| {
            let (x, rows) = (formats[at].map_or(x.into(), |_| rounded(x)), &weights[at].rows);
            Vec::from_iter(
                rows.chunks(rows.len() / experts)
                    .nth(expert)
                    .unwrap()
                    .iter()
                    .map(|row| dot(row, &x)),
            )
        };
        let gate = |x: f64| match activation {
            Silu => x / (1.0 + (-x).exp()),
            Relu => x.max(0.0),
            // They differ by less than the rounding that follows the exact one.
            GeluNew | Gelu => {
                x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044715 * x.powi(3))).tanh())
            }
        };
        let mut expected = vec![vec![0.0; width]; tokens];
        for at in positions(&[tokens, choices]) {
            let expert = case.memory.float(&chosen, &at) - start as f64;
            if (0.0..experts as f64).contains(&expert) {
                let [gates, ups] =
                    [0, 1].map(|which| project(which, expert as usize, &x.rows[at[0]]));
                let middle =
                    Vec::from_iter(gates.iter().zip(ups).map(|(&x, up)| (gate(x) * up) as f32));
                for (sum, y) in expected[at[0]].iter_mut().zip(project(2, expert as usize, &middle))
                {
                    *sum += f64::from(shares.rows[at[0]][at[1]]) * y;
                }
            }
        }
        let out = case.dense(DType::F32, &[tokens, width]);
        case.expect(&out, &[tokens, width], |_, at| Scalar::Float(expected[at[0]][at[1]]));
        let inputs = [x.operand, operand(&chosen, &[tokens, choices]), shares.operand];
        let tensors =
            [&inputs[..], &weights.map(|own| own.operand), &[operand(&out, &[tokens, width])]]
                .concat();
        // A hidden unit near a tie may round either way.
        let size = expected.iter().flatten().fold(1.0, |size: f64, x| size.max(x.abs()));
        let tolerance = size * if formats[2].is_some() { 3e-3 } else { 2e-6 };
        case.check(
            &call(Experts { activation, formats, start, among: None }, tensors).into(),
            tolerance,
        );
    }
}
