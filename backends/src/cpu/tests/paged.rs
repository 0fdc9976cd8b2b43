use hetr_graph::op::{PagedAttention, Real};
use hetr_graph::program::Call;
use hetr_graph::{DType, Element, Scalar};

use super::{Case, operand, positions};

#[test]
fn each_token_attends_to_the_pages_of_its_sequence() {
    for seed in 0..40 {
        let mut case = Case::new(seed);
        let rng = &mut case.rng;
        let (tokens, heads, group) =
            (rng.pick(&[1, 3, 50]), rng.pick(&[1, 2]), rng.pick(&[1, 3, 9]));
        let (head_dim, page, pages) =
            (rng.pick(&[6, 16, 64, 72]), rng.pick(&[5, 32]), rng.pick(&[1, 5]));
        let (tokens, head_dim) = if seed == 1 { (1, 300) } else { (tokens, head_dim) };
        let (window, cap) =
            (rng.pick(&[None, None, Some(1), Some(20)]), rng.pick(&[None, Some(Real(2.0))]));
        let start = rng.pick(&[0, 0, 3, 2 * page]);
        let (op, dtype) = (
            PagedAttention { cap, start, ..PagedAttention::new(page, 0.3, window, None) },
            rng.pick(&[DType::F32, DType::F16, DType::BF16]),
        );
        let (slots, context) = (7 * page, (pages * page) as i128);
        let (queries, cache) = ([tokens, heads, group, head_dim], [heads, slots, head_dim]);
        let shapes: [&[usize]; 7] =
            [&queries, &cache, &cache, &[tokens], &[tokens], &[2, pages], &queries];
        let dtypes = [DType::F32, dtype, dtype, DType::I32, DType::I32, DType::I32, DType::F32];
        let views: [_; 7] = std::array::from_fn(|at| case.dense(dtypes[at], shapes[at]));
        let [q, keys, values, places, sequences, table, out] = &views;

        // Runs of tokens as in a prompt, with padding and indices outside their tables among them.
        let (mut place, mut sequence) = (0, 0);
        for token in 0..tokens {
            place += 1;
            if token == 0 || case.rng.below(20) == 0 {
                place = case.rng.pick(&[-1, 0, context / 2, context - 3, context - 1, context + 5]);
                sequence = case.rng.pick(&[0, 0, 0, 1, 1, 1, -1, 2]);
            }
            case.memory.set(places, &[token], Scalar::Int(place));
            case.memory.set(sequences, &[token], Scalar::Int(sequence));
        }
        for at in positions(&[2, pages]) {
            case.memory.set(
                table,
                &at,
                Scalar::Int(case.rng.pick(&[0, 1, 2, 3, 4, 5, 5, 4, 3, -1, 7])),
            );
        }
        // No sequence has the last page.
        for at in positions(&cache).filter(|at| (6 * page..7 * page).contains(&(at[1] + start))) {
            [keys, values]
                .iter()
                .for_each(|view| case.memory.set(view, &at, Scalar::Float(f64::NAN)));
        }

        let memory = &case.memory;
        let attend = |at: Vec<usize>| {
            let [place, sequence] =
                [places, sequences].map(|view| i64::from_scalar(memory.get(view, &at[..1])));
            let first = window.map_or(0, |window| (place + 1 - window as i64).max(0));
            let (mut sums, mut total) = (vec![0.0; head_dim], 0.0f64);
            for key in (first..(place + 1).min(context as i64)).map(|key| key as usize) {
                let own = if (0..2).contains(&sequence) {
                    memory.float(table, &[sequence as usize, key / page])
                } else {
                    0.0
                };
                let slot = own * page as f64 + (key % page) as f64 - start as f64;
                if !(0.0..slots as f64).contains(&slot) {
                    continue;
                }
                let element = |view, e| memory.float(view, &[at[1], slot as usize, e]);
                let products = (0..head_dim)
                    .map(|e| memory.float(q, &[&at[..], &[e]].concat()) * element(keys, e));
                let score = 0.3 * products.sum::<f64>();
                let weight = cap.map_or(score, |Real(cap)| cap * (score / cap).tanh()).exp();
                sums.iter_mut()
                    .enumerate()
                    .for_each(|(e, sum)| *sum += weight * element(values, e));
                total += weight;
            }
            let share = if total > 0.0 { total.recip() } else { 0.0 };
            (
                Vec::from_iter(sums.iter().map(|sum| Scalar::Float(sum * share))),
                Scalar::Float(total.ln()),
            )
        };
        let (rows, sums): (Vec<_>, _) = positions(&queries[..3]).map(attend).unzip();
        case.expected.push((out.clone(), queries.into(), rows.concat()));
        let log_sum_exp = (seed % 2 == 0).then(|| {
            let view = case.dense(DType::F32, &queries[..3]);
            case.expected.push((view.clone(), queries[..3].into(), sums));
            operand(&view, &queries[..3])
        });
        let mut inputs =
            Vec::from_iter(views.iter().zip(shapes).map(|(view, shape)| operand(view, shape)));
        let outputs = vec![inputs.pop(), log_sum_exp];
        case.check(&Call::new(op, inputs, outputs).into(), 1e-5);
    }
}
