use hetr_graph::op::{Attention, AttentionAt, AttentionGrad, Real};
use hetr_graph::program::{Call, View};
use hetr_graph::{DType, Scalar};

use super::{Case, Memory, call, operand, positions};
use crate::problem::Heads;

type Rows = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The result and the three gradients of one head, straight from the definition.
fn oracle(
    memory: &Memory,
    heads: &Heads,
    last: Option<&View>,
    out_grad: &View,
    head: &[usize],
) -> [Rows; 4] {
    let read = |view, rows: usize, columns: usize| -> Rows {
        let element = |row, column| memory.float(view, &[head, &[row, column]].concat());
        (0..rows).map(|row| (0..columns).map(|column| element(row, column)).collect()).collect()
    };
    let q = read(&heads.q, heads.queries, heads.head_dim);
    let k = read(&heads.k, heads.keys, heads.head_dim);
    let v = read(&heads.v, heads.keys, heads.value_dim);
    let out_grad = read(out_grad, heads.queries, heads.value_dim);
    let zeros = |like: &Rows| like.iter().map(|row| vec![0.0; row.len()]).collect::<Rows>();
    let [mut out, mut q_grad, mut k_grad, mut v_grad] = [&out_grad, &q, &k, &v].map(zeros);
    let add = |sum: &mut [f64], factor: f64, row: &[f64]| {
        sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += factor * x);
    };

    for i in 0..heads.queries {
        let last = last.map(|view| memory.float(view, &[head, &[i]].concat()));
        let last = last.or(heads.causal.then_some(i as f64));
        let seen =
            (0..heads.keys).filter(|&key| last.is_none_or(|last| key as f64 <= last)).count();
        let exps: Vec<_> =
            k[..seen].iter().map(|key| (heads.scale * dot(&q[i], key)).exp()).collect();
        let total: f64 = exps.iter().sum();
        (0..seen).for_each(|j| add(&mut out[i], exps[j] / total, &v[j]));
        let mean = dot(&out_grad[i], &out[i]);
        for j in 0..seen {
            let score_grad = heads.scale * exps[j] / total * (dot(&out_grad[i], &v[j]) - mean);
            add(&mut q_grad[i], score_grad, &k[j]);
            add(&mut k_grad[j], score_grad, &q[i]);
            add(&mut v_grad[j], exps[j] / total, &out_grad[i]);
        }
    }
    [out, q_grad, k_grad, v_grad]
}

#[test]
fn results_and_gradients_at_random_sizes_and_strides() {
    for seed in 0..160 {
        let mut case = Case::new(seed);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[3], &[2, 2], &[2, 1], &[0]]).to_vec();
        let [queries, keys] = [(); 2].map(|()| case.rng.pick(&[0, 1, 3, 5, 16, 32, 33, 47, 70]));
        let [head_dim, value_dim] = [(); 2].map(|()| case.rng.pick(&[0, 1, 3, 8, 16, 21, 70]));
        let shapes =
            [[queries, value_dim], [queries, head_dim], [keys, head_dim], [keys, value_dim]]
                .map(|matrix| [&batch[..], &matrix].concat());
        let [out_grad, q, k, v] = shapes.each_ref().map(|shape| case.operand(DType::F32, shape));
        let (scale, causal) = (case.rng.pick(&[0.125, 0.3, -0.2]), seed % 3 == 0);
        case.is_for_cpus = seed % 3 == 1;
        // From -128 to 128, so many are out of range.
        let last = case.is_for_cpus.then(|| case.operand(DType::I64, &shapes[0][..=batch.len()]));
        let heads = Heads { batch, queries, keys, head_dim, value_dim, scale, causal, q, k, v };

        let answers: Vec<_> = positions(&heads.batch)
            .map(|head| (oracle(&case.memory, &heads, last.as_ref(), &out_grad, &head), head))
            .collect();
        let result = |case: &mut Case, which: usize| {
            let view = case.tensor(DType::F32, &shapes[which], &[]);
            case.expect(&view, &shapes[which], |_, index| {
                let (head, &[row, column]) = index.split_last_chunk().unwrap();
                let (answer, _) = answers.iter().find(|(_, own)| own == head).unwrap();
                Scalar::Float(answer[which][row][column])
            });
            view
        };

        let out = operand(&result(&mut case, 0), &shapes[0]);
        let views = [&heads.q, &heads.k, &heads.v].into_iter().zip(&shapes[1..]);
        let inputs: Vec<_> = views.map(|(view, shape)| operand(view, shape)).collect();
        let forward = Attention { scale: Real(scale), causal };
        if let Some(last) = last {
            let others = vec![operand(&last, &shapes[0][..=heads.batch.len()]), out];
            let op = AttentionAt { scale: Real(scale) };
            case.check(&call(op, [inputs, others].concat()).into(), 2e-5);
            continue;
        }
        case.check(&call(forward, [&inputs[..], &[out]].concat()).into(), 2e-5);
        case.expected.clear();
        let wanted = 1 + case.rng.below(7);
        let grads = [1, 2, 3].map(|which| {
            (wanted >> (which - 1) & 1 == 1)
                .then(|| operand(&result(&mut case, which), &shapes[which]))
        });
        let inputs = [inputs, vec![operand(&out_grad, &shapes[0])]].concat();
        case.check(
            &Call::new(AttentionGrad { forward, operand: 0 }, inputs, grads.into()).into(),
            1e-4,
        );
    }
}
