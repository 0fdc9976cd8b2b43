use hetr_graph::program::{Epilogue, Kernel, View};
use hetr_graph::{Binary, DType, Element, Scalar, Unary};

use super::{Case, matmul, operand, positions};

fn shape(batch: &[usize], rows: usize, columns: usize) -> Vec<usize> {
    [batch, &[rows, columns]].concat()
}

fn check(mut case: Case, batch: &[usize], [m, k, n]: [usize; 3], [lhs, rhs, out]: [View; 3]) {
    let dtype = out.dtype;
    case.expect(&out, &shape(batch, m, n), |memory, index| {
        let (mut left, mut right) = (index.to_vec(), index.to_vec());
        dtype.cast((0..k).fold(dtype.cast(Scalar::Int(0)), |sum, step| {
            (left[batch.len() + 1], right[batch.len()]) = (step, step);
            let [a, b] = [memory.get(&lhs, &left), memory.get(&rhs, &right)]
                .map(|factor| dtype.cast(factor));
            Binary::Add.eval(sum, Binary::Mul.eval(a, b))
        }))
    });
    case.check(&matmul(batch, [m, k, n], [lhs, rhs, out]), 1e-5);
}

#[test]
fn random_sizes_and_strides() {
    for seed in 0..300 {
        let mut case = Case::new(seed);
        let dtype = case.rng.pick(&[DType::F32, DType::F32, DType::F64, DType::I32, DType::I64]);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[1], &[3], &[2, 2], &[0]]);
        let [m, k, n] = [(); 3].map(|()| case.rng.pick(&[0, 1, 1, 2, 5, 6, 7, 10, 16, 23, 33, 67]));
        let lhs = case.operand(dtype, &shape(batch, m, k));
        let rhs = case.operand(dtype, &shape(batch, k, n));
        let out = case.tensor(dtype, &shape(batch, m, n), &[]);
        check(case, batch, [m, k, n], [lhs, rhs, out]);
    }
}

#[test]
fn sizes_beyond_one_block_in_every_orientation() {
    let sizes = [
        [53, 270, 70],
        [7, 256, 530],
        [67, 140, 301],
        [110, 10, 130],
        [1, 70, 1100],
        [2, 259, 135],
        [3, 300, 128],
        [700, 40, 1],
        [1, 20_000, 1],
        [7, 9000, 5],
    ];
    for (seed, [m, k, n]) in (0..).zip(sizes) {
        for transposed in 0..8 {
            let mut case = Case::new(seed);
            let dtype = if transposed % 3 == 2 { DType::F64 } else { DType::F32 };
            let views = [(0, m, k), (1, k, n), (2, m, n)].map(|(bit, rows, columns)| {
                let strides = if transposed >> bit & 1 == 1 { [1, rows] } else { [columns, 1] };
                case.strided(dtype, &[rows, columns], strides.to_vec())
            });
            check(case, &[], [m, k, n], views);
        }
    }
}

#[test]
fn large_sizes_in_every_orientation() {
    let cases = (0..8).map(|transposed| (transposed, &[2][..], [199, 259, 205]));
    for (transposed, batch, [m, k, n]) in cases.chain([(0, &[][..], [193, 128, 4110])]) {
        let mut case = Case::new(transposed);
        let dtype = if transposed % 3 == 2 { DType::F64 } else { DType::F32 };
        let views @ [lhs, rhs, out] =
            &[(0, m, k), (1, k, n), (2, m, n)].map(|(bit, rows, columns)| {
                let strides = if transposed >> bit & 1 == 1 { [1, rows] } else { [columns, 1] };
                let strides = batch.iter().map(|_| rows * columns).chain(strides).collect();
                case.strided(dtype, &shape(batch, rows, columns), strides)
            });
        // Reading each factor anew for each product would take minutes.
        let lines = |view, count: usize, [line, step]: [usize; 2]| -> Vec<Vec<f64>> {
            let element = |number: usize, at: usize| {
                let mut index = [number / count, 0, 0];
                (index[line], index[step]) = (number % count, at);
                case.memory.float(view, &index[1 - batch.len()..])
            };
            let all = 0..count * batch.iter().product::<usize>();
            all.map(|number| (0..k).map(|at| element(number, at)).collect()).collect()
        };
        let (rows, columns) = (lines(lhs, m, [1, 2]), lines(rhs, n, [2, 1]));
        case.expect(out, &shape(batch, m, n), |_, index| {
            let (at, &[row, column]) = index.split_last_chunk().unwrap();
            let at = at.first().unwrap_or(&0);
            let factors = rows[at * m + row].iter().zip(&columns[at * n + column]);
            dtype.cast(Scalar::Float(factors.map(|(a, b)| a * b).sum()))
        });
        case.check(&matmul(batch, [m, k, n], views.clone()), 1e-5);
    }
}

#[test]
fn either_operand_may_be_low_precision() {
    for seed in 0..300 {
        let mut case = Case::new(seed);
        let mut dtypes = [DType::F32, case.rng.pick(&[DType::F16, DType::BF16, DType::I8])];
        dtypes.rotate_left(usize::from(seed % 4 == 0));
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[], &[2]]);
        let m = case.rng.pick(&[1, 1, 2, 4, 5, 8, 9, 20]);
        let [k, n] = [(); 2].map(|()| case.rng.pick(&[0, 1, 7, 32, 67, 131, 270]));
        let lhs = case.operand(dtypes[0], &shape(batch, m, k));
        let rhs = case.operand(dtypes[1], &shape(batch, k, n));
        let out = case.tensor(DType::F32, &shape(batch, m, n), &[]);
        check(case, batch, [m, k, n], [lhs, rhs, out]);
    }
}

#[test]
fn both_operands_may_be_bf16_or_bytes() {
    for seed in 0..150 {
        let mut case = Case::on_cpus(seed);
        let dtypes @ [left, right, result] = case.narrow_dtypes();
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[], &[2]]);
        let mut sizes = [[1, 5, 6, 13, 34], [0, 3, 32, 67, 130], [1, 7, 32, 49, 70]]
            .map(|all| case.rng.pick(&all));
        sizes[0] *= if seed % 25 == 0 { 31 } else { 1 };
        let [m, k, n] = sizes;
        let (lhs, rhs) =
            (case.operand(left, &shape(batch, m, k)), case.operand(right, &shape(batch, k, n)));
        let (out, (scalars, zeros)) =
            (case.tensor(result, &shape(batch, m, n), &[]), case.zero_points([left, right]));
        case.expect(&out, &shape(batch, m, n), |memory, index| {
            let (mut own, mut other) = (index.to_vec(), index.to_vec());
            let products = (0..k).map(|step| {
                (own[batch.len() + 1], other[batch.len()]) = (step, step);
                (memory.float(&lhs, &own) - zeros[0]) * (memory.float(&rhs, &other) - zeros[1])
            });
            result.cast(Scalar::Float(products.sum()))
        });
        let Kernel::Call(mut call) = matmul(batch, sizes, [lhs, rhs, out]) else { unreachable!() };
        call.inputs.extend(scalars);
        call.rounds_weights = dtypes[1] == DType::F32;
        // All sums are exact.
        case.check(&Kernel::Call(call), 0.0);
    }
}

/// AVX2's own instruction for bytes would cut these sums off.
#[test]
fn the_largest_bytes_do_not_saturate() {
    for weight in [-128, 127] {
        let mut case = Case::on_cpus(2);
        let views = [(DType::U8, [7, 64]), (DType::I8, [64, 33]), (DType::I32, [7, 33])]
            .map(|(dtype, shape)| case.dense(dtype, &shape));
        for (view, shape, value) in [(&views[0], [7, 64], 255), (&views[1], [64, 33], weight)] {
            positions(&shape).for_each(|index| case.memory.set(view, &index, Scalar::Int(value)));
        }
        case.expect(&views[2], &[7, 33], |_, _| Scalar::Int(64 * 255 * weight));
        case.check(&matmul(&[], [7, 64, 33], views), 0.0);
    }
}

#[test]
fn a_batch_may_share_its_right_operand() {
    for m in [1, 9] {
        let mut case = Case::new(0);
        let lhs = case.dense(DType::F32, &[2, 3, m, 20]);
        let rhs = case.tensor(DType::F32, &[2, 3, 20, 18], &[0, 1]);
        let out = case.dense(DType::F32, &[2, 3, m, 18]);
        check(case, &[2, 3], [m, 20, 18], [lhs, rhs, out]);
    }
}

#[test]
fn integers_wrap() {
    let mut case = Case::new(0);
    let views = [(); 3].map(|()| case.dense(DType::I32, &[3, 3]));
    case.memory.set(&views[0], &[1, 1], Scalar::Int(i32::MAX.into()));
    check(case, &[], [3, 3, 3], views);
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn epilogues_and_16_bit_floats_on_a_gpu() {
    use DType::{BF16, F16, F32, I8};
    let dtypes = [
        [BF16; 3],
        [F16; 3],
        [BF16, BF16, F32],
        [F32; 3],
        [F32, BF16, F32],
        [I8, F32, F32],
        [F32, F16, F32],
    ];
    let sizes = [
        [1, 2064, 48],
        [3, 32, 80],
        [48, 64, 7],
        [20, 48, 32],
        [33, 27, 41],
        [17, 80, 70],
        [5, 1, 9],
        [4, 0, 3],
    ];
    for seed in 0..112 {
        let mut case = Case { is_for_gpus: true, is_tidy: seed % 5 > 0, ..Case::new(seed) };
        let (dtypes, sizes @ [m, k, n]) = (dtypes[seed as usize % 7], sizes[seed as usize % 8]);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[], &[2]]);
        let shapes = [[m, k], [k, n], [m, n]].map(|[rows, columns]| shape(batch, rows, columns));
        let views @ [lhs, rhs, out] =
            &[0, 1, 2].map(|at| case.tensor(dtypes[at], &shapes[at], &[]));
        let [has_bias, has_residual] = [2, 3].map(|odds| case.rng.below(odds) == 0);
        let bias_dtype = case.rng.pick(&[F32, out.dtype]);
        let (activation, floor, ceiling) = case.rng.pick(&[
            (None, None, None),
            (Some(Unary::Gelu), None, None),
            (None, Some(0.0), None),
            (None, Some(-1.0), Some(6.0)),
        ]);
        let bias = has_bias.then(|| operand(&case.dense(bias_dtype, &[n]), &[n]));
        let residual = has_residual.then(|| {
            operand(&case.strided(out.dtype, &shapes[2], out.strides.clone()), &shapes[2])
        });
        case.expect(out, &shapes[2], |memory, index| {
            let (at, &[row, column]) = index.split_last_chunk().unwrap();
            let product = |term| {
                memory.float(lhs, &[at, &[row, term]].concat())
                    * memory.float(rhs, &[at, &[term, column]].concat())
            };
            let sum = (0..k).map(product).sum::<f64>()
                + bias.as_ref().map_or(0.0, |bias| memory.float(&bias.view, &[column]))
                + residual.as_ref().map_or(0.0, |residual| memory.float(&residual.view, index));
            let sum =
                activation.map_or(sum, |gelu| f64::from_scalar(gelu.eval(Scalar::Float(sum))));
            Scalar::Float(sum.clamp(floor.unwrap_or(f64::MIN), ceiling.unwrap_or(f64::MAX)))
        });
        let Kernel::Call(mut call) = matmul(batch, sizes, views.clone()) else { unreachable!() };
        call.epilogue = Epilogue { bias, residual, activation, floor, ceiling };
        case.check(&Kernel::Call(call), if out.dtype == F32 { 1e-5 } else { 6e-3 });
    }
}
