use hetr_graph::op::{Attention, AttentionAt, AttentionGrad, Band, Real};
use hetr_graph::program::{Call, Operand, View};
use hetr_graph::{DType, Element, Scalar, random};

use super::{Case, Memory, operand, positions};
use crate::problem::{Dropout, Heads};

type Rows = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The result, the three gradients and the log-sum-exp of one head, straight from the definition.
fn oracle(memory: &Memory, heads: &Heads, out_grad: &View, head: &[usize]) -> [Rows; 5] {
    let at = |view, index: &[usize]| memory.float(view, &[head, index].concat());
    let read = |view, rows: usize, columns: usize| -> Rows {
        (0..rows).map(|row| (0..columns).map(|column| at(view, &[row, column])).collect()).collect()
    };
    let q = read(&heads.q, heads.queries, heads.head_dim);
    let k = read(&heads.k, heads.keys, heads.head_dim);
    let v = read(&heads.v, heads.keys, heads.value_dim);
    let out_grad = read(out_grad, heads.queries, heads.value_dim);
    let zeros = |like: &Rows| like.iter().map(|row| vec![0.0; row.len()]).collect::<Rows>();
    let [mut out, mut q_grad, mut k_grad, mut v_grad] = [&out_grad, &q, &k, &v].map(zeros);
    let mut log_sums = Vec::new();
    let add = |sum: &mut [f64], factor: f64, row: &[f64]| {
        sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += factor * x);
    };

    for i in 0..heads.queries {
        let last = heads.last.as_ref().map(|view| at(view, &[i]));
        let last = last.or(heads.causal.then_some(i as f64));
        let seen =
            (0..heads.keys).filter(|&key| last.is_none_or(|last| key as f64 <= last)).count();
        let is_in_band = |j: usize| {
            let behind = i as i64 - j as i64;
            heads.band.before.is_none_or(|most| behind <= most)
                && heads.band.after.is_none_or(|most| -behind <= most)
        };
        let bias = |j| match &heads.bias {
            _ if !is_in_band(j) => f64::NEG_INFINITY,
            bias => bias.as_ref().map_or(0.0, |view| at(view, &[i, j])),
        };
        let scores = Vec::from_iter((0..seen).map(|j| heads.scale * dot(&q[i], &k[j]) + bias(j)));
        let most = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - most).exp()).sum();
        log_sums.push(vec![most + total.ln()]);
        let weight = |j: usize| (scores[j] - most).exp() / total.max(1.0);
        let kept = |j: usize| {
            let Some(Dropout { rate, draws }) = &heads.dropout else { return 1.0 };
            let [key, first] = draws.each_ref().map(|view| at(view, &[i]) as i64);
            f64::from(f64::from(random::uniform_f32(key, first + j as i64)) >= *rate) / (1.0 - rate)
        };
        (0..seen).for_each(|j| add(&mut out[i], weight(j) * kept(j), &v[j]));
        // The gradient's kernel is given the result as it was stored.
        let stored = |&x: &f64| f64::from_scalar(heads.q.dtype.cast(Scalar::Float(x)));
        let mean = dot(&out_grad[i], &Vec::from_iter(out[i].iter().map(stored)));
        for j in 0..seen {
            let score_grad = heads.scale * weight(j) * (kept(j) * dot(&out_grad[i], &v[j]) - mean);
            add(&mut q_grad[i], score_grad, &k[j]);
            add(&mut k_grad[j], score_grad, &q[i]);
            add(&mut v_grad[j], weight(j) * kept(j), &out_grad[i]);
        }
    }
    [out, q_grad, k_grad, v_grad, log_sums]
}

/// Some keys are hidden, and some queries see none or have all their scores swallowed.
fn bias(case: &mut Case, shape: &[usize]) -> View {
    let is_padding = case.is_for_cpus && case.rng.below(2) == 0;
    let view = if is_padding {
        case.tensor(DType::F32, shape, &[shape.len() - 2])
    } else {
        case.operand(DType::F32, shape)
    };
    let [first, end] = [0, 1].map(|end| end * shape[shape.len() - 1] / 3 + case.rng.below(40));
    let padding = case.rng.pick(&[f32::MIN.into(), f64::NEG_INFINITY]);
    for index in positions(shape) {
        let value = match index.last_chunk() {
            Some([_, key]) if is_padding && !(first..end).contains(key) => padding,
            Some([2, _]) if view.strides[shape.len() - 2] > 0 => f32::MIN.into(),
            Some([4, _]) if view.strides[shape.len() - 2] > 0 => f64::NEG_INFINITY,
            _ if case.memory.float(&view, &index) < -1.0 => f64::NEG_INFINITY,
            _ => continue,
        };
        case.memory.set(&view, &index, Scalar::Float(value));
    }
    view
}

/// Checks a random variant of the op, with operands of `dtype`, and its gradient.
fn check(case: &mut Case, dtype: DType, batch: &[usize], sizes: [usize; 4], tolerance: f64) {
    let ([queries, keys, head_dim, value_dim], seed) = (sizes, case.rng.seed);
    let shapes: [&[usize]; 6] = [
        &[queries, value_dim],
        &[queries, head_dim],
        &[keys, head_dim],
        &[keys, value_dim],
        &[queries],
        &[queries, keys],
    ];
    let shapes = shapes.map(|last| [batch, last].concat());
    let [out_grad, q, k, v] = [0, 1, 2, 3].map(|which| case.operand(dtype, &shapes[which]));
    let (scale, causal) = (case.rng.pick(&[0.125, 0.3, -0.2]), seed % 3 == 0);
    // From -128 to 128, so many are out of range.
    let last = (seed % 3 == 1).then(|| case.operand(DType::I64, &shapes[4]));
    let bias = (last.is_none() && case.rng.below(2) == 0).then(|| bias(case, &shapes[5]));
    let dropout = (last.is_none() && case.rng.below(3) == 0).then(|| Dropout {
        rate: 0.25,
        draws: [(); 2].map(|()| case.operand(DType::I64, &shapes[4])),
    });
    let (rate, batch) = (dropout.as_ref().map_or(0.0, |dropout| dropout.rate), batch.to_vec());
    let mut reach = || case.rng.pick(&[None, Some(0), Some(5), Some(40), Some(-3)]);
    let [before, after] = [(); 2].map(|()| reach());
    let band =
        if case.is_for_cpus && last.is_none() { Band { before, after } } else { Band::default() };
    #[rustfmt::skip]
    let heads = Heads {
        batch, queries, keys, head_dim, value_dim, scale, causal, band, q, k, v, last, bias, dropout,
        totals: None,
    };

    let answers: Vec<_> = positions(&heads.batch)
        .map(|head| (oracle(&case.memory, &heads, &out_grad, &head), head))
        .collect();
    let answer = |which: usize, index: &[usize]| {
        let (head, at) = index.split_at(heads.batch.len());
        let (answer, _) = answers.iter().find(|(_, own)| own == head).unwrap();
        Scalar::Float(answer[which][at[0]][*at.get(1).unwrap_or(&0)])
    };
    let result = |case: &mut Case, which: usize| {
        let dtype = if which == 4 { DType::F32 } else { case.rng.pick(&[dtype, DType::F32]) };
        let view = case.tensor(dtype, &shapes[which], &[]);
        case.expect(&view, &shapes[which], |_, index| answer(which, index));
        operand(&view, &shapes[which])
    };
    let views = [&heads.q, &heads.k, &heads.v].into_iter().zip(&shapes[1..]);
    let inputs: Vec<_> = views.map(|(view, shape)| operand(view, shape)).collect();
    if let Some(last) = &heads.last {
        let op = AttentionAt { scale: Real(scale), log_sum_exp: false };
        let outputs = vec![Some(result(case, 0)), (seed % 2 == 0).then(|| result(case, 4))];
        let inputs = [inputs, vec![operand(last, &shapes[4])]].concat();
        return case.check(&Call::new(op, inputs, outputs).into(), tolerance);
    }
    let draws = heads.dropout.iter().flat_map(|dropout| &dropout.draws);
    let extras = heads.bias.iter().map(|view| operand(view, &shapes[5]));
    let extras: Vec<Operand> = extras.chain(draws.map(|view| operand(view, &shapes[4]))).collect();
    let forward = Attention { dropout: Real(rate), band, ..Attention::new(scale, causal) };
    let wanted = case.rng.pick(&[[true, false], [true, true], [true, true], [false, true]]);
    let outputs = [0, 1].map(|at| wanted[at].then(|| result(case, 4 * at)));
    let kernel = Call::new(forward, [&inputs[..], &extras].concat(), outputs.into());
    case.check(&kernel.into(), tolerance);

    if dtype == DType::F16 {
        return;
    }
    case.expected.clear();
    let saved = [(0, dtype), (4, DType::F32)].map(|(which, dtype)| {
        let view = case.tensor(dtype, &shapes[which], &[]);
        positions(&shapes[which]).for_each(|at| case.memory.set(&view, &at, answer(which, &at)));
        operand(&view, &shapes[which])
    });
    let wanted = 1 + case.rng.below(7);
    let grads =
        [1, 2, 3].map(|which| (wanted >> (which - 1) & 1 == 1).then(|| result(case, which)));
    let inputs = [&inputs[..], &[operand(&out_grad, &shapes[0])], &saved, &extras].concat();
    // All keys are a block too, unless a huge bias has swallowed their log-sum-exp.
    let is_block = heads.bias.is_none() && case.rng.below(2) == 0;
    let kernel = Call::new(AttentionGrad { forward, operand: 0, is_block }, inputs, grads.into());
    case.check(&kernel.into(), 5.0 * tolerance);
}

#[test]
fn results_and_gradients_at_random_sizes_and_strides() {
    for seed in 0..160 {
        let mut case = Case::new(seed);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[3], &[2, 2], &[2, 1], &[0]]);
        let [queries, keys] = [(); 2].map(|()| case.rng.pick(&[0, 1, 3, 5, 16, 32, 33, 47, 70]));
        let [head_dim, value_dim] = [(); 2].map(|()| case.rng.pick(&[0, 1, 3, 8, 16, 21, 70]));
        check(&mut case, DType::F32, batch, [queries, keys, head_dim, value_dim], 2e-5);
    }
}

#[test]
fn bands_and_padding_in_f32_and_bf16() {
    for seed in 0..90 {
        let mut case = Case::on_cpus(seed);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[2]]);
        let [queries, keys] = [(); 2].map(|()| case.rng.pick(&[0, 1, 5, 33, 70, 110]));
        let [head_dim, value_dim] = [(); 2].map(|()| case.rng.pick(&[0, 3, 16, 21, 36]));
        // Attention over a cache is for f32 alone.
        let is_f32 = seed % 3 == 1 || seed % 2 == 0;
        let (dtype, tolerance) = if is_f32 { (DType::F32, 2e-5) } else { (DType::BF16, 1e-2) };
        check(&mut case, dtype, batch, [queries, keys, head_dim, value_dim], tolerance);
    }
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn results_and_gradients_in_16_bits_on_a_gpu() {
    let sizes = [
        [130, 200, 64, 64],
        [70, 33, 128, 128],
        [150, 70, 24, 40],
        [1, 140, 64, 64],
        [3, 70, 80, 21],
        [17, 9, 12, 8],
        [200, 137, 16, 8],
    ];
    for seed in 0..21 {
        let mut case = Case { is_for_gpus: true, is_tidy: seed % 5 != 4, ..Case::new(seed) };
        let batch = case.rng.pick::<&[usize]>(&[&[], &[2], &[2, 2]]);
        let (dtype, tolerance) =
            if seed % 4 == 3 { (DType::F16, 1e-3) } else { (DType::BF16, 5e-3) };
        check(&mut case, dtype, batch, sizes[seed as usize % sizes.len()], tolerance);
    }
}
