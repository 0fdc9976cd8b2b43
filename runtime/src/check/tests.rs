//! No placement is known to go wrong, so these tests spoil the values of a sound run.

use hetr_train::optim::{Optimizer, Sgd};
use ndarray::{Array2, arr1};

use super::*;
use crate::internal::TransformerExt;
use crate::{Devices, Graph, Init, Tensor, Transformer};

/// Checks in batches of `budget` bytes, with 1 added to one element of the value of an op. Also
/// returns the number of batches.
fn check(
    computation: &Computation,
    feeds: &[Feed<'_>],
    budget: usize,
    spoilt: Option<(Tensor<'_>, &[usize])>,
) -> (Option<Difference>, usize) {
    let mut session = computation.shared.session().unwrap();
    let binding = computation.compiled_for(&mut session, feeds).unwrap().binding;
    let module = session.bind(&computation.function, &binding).unwrap();
    let mut checker = Checker::new(module, &computation.function, feeds, 1e-4);
    let batches = checker.batches(&session, budget);
    let found = batches.iter().find_map(|batch| {
        let mut values = checker.run_placed(&mut session, batch).unwrap();
        for piece in &batch.checked {
            let (origin, region) =
                (checker.module[piece.node].origin, piece.region(&checker.module));
            let Some((_, index)) = spoilt.filter(|(op, index)| {
                op.source_op() == Some(origin.source_op)
                    && region.iter().zip(*index).all(|(range, at)| range.contains(at))
            }) else {
                continue;
            };
            let start = |axis| region.get(axis).map_or(0, |range: &std::ops::Range<_>| range.start);
            let index = Vec::from_iter(index.iter().enumerate().map(|(axis, at)| at - start(axis)));
            let mut value = values[piece].view::<f32>().unwrap().to_owned();
            value[&index[..]] += 1.0;
            values.insert(piece.clone(), Array::from_view(&value));
        }
        checker.compare(batch, &values).unwrap()
    });
    (found.map(|found| checker.difference(found)), batches.len())
}

#[test]
fn a_wrong_op_or_write_is_named_even_beside_a_huge_operand() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let key = g.axis("key", 2);
    let (scores, w) = (g.input::<f32>("scores", key), g.variable::<f32>("w", key, Init::Zeros));
    let (weights, fed) = (scores.softmax(key), arr1(&[0.5f32, -1e9]));
    let update = w.assign(weights * 2);
    let (computation, feeds) = (hetr.computation([update]).unwrap(), [scores.feed(&fed)]);
    for budget in [1, usize::MAX] {
        assert_eq!(check(&computation, &feeds, budget, None).0, None);
        for (spoilt, name) in [(weights, "softmax"), (update, "assign")] {
            let (difference, _) = check(&computation, &feeds, budget, Some((spoilt, &[1])));
            assert_eq!(difference.map(|found| (found.op, found.position)), Some((name.into(), 1)));
        }
    }
    assert_eq!(hetr.get::<f32>(w).unwrap(), arr1(&[0.0, 0.0]).into_dyn());
}

#[test]
fn ops_that_are_cut_into_pieces_agree_and_show_a_fault_where_it_is() {
    for split in ["data", "tensor", "pipeline", "fsdp"] {
        let g = Graph::new();
        let (batch, position) = (g.axis("batch", 4), g.axis("position", 3));
        let (token, width, hidden) = (g.axis("token", 5), g.axis("width", 6), g.axis("hidden", 8));
        let tokens = g.input::<i64>("tokens", [batch, position]);
        let vectors =
            g.variable::<f32>("table", [token, width], Init::Xavier).gather(token, tokens);
        let matmul =
            vectors.dropout(0.5).dot(g.variable::<f32>("w", [width, hidden], Init::Xavier));
        let flat = matmul.tanh().flatten([position, hidden], "flat");
        let loss = (flat * flat).mean(flat.axes());
        let builder = Transformer::builder().devices(Devices::cpu(0..2));
        let hetr = builder.split(split.parse().unwrap()).build().unwrap();
        let step = hetr.computation([loss, Sgd::new(0.1).minimize(loss)]).unwrap();
        let fed = Array2::from_shape_fn((4, 3), |(row, at)| ((row + 2 * at) % 5) as i64);
        let (feeds, before) =
            ([tokens.feed(&fed)], g.variables().into_iter().map(|variable| hetr.array(variable)));
        let before = Vec::from_iter(before);

        let (difference, batches) = check(&step, &feeds, 300, None);
        assert!(difference.is_none() && batches > 20, "{split}: {difference:?} in {batches}");
        let found = check(&step, &feeds, 300, Some((matmul, &[3, 2, 6]))).0.unwrap();
        assert_eq!((&*found.op, found.position), ("dot", (3 * 3 + 2) * 8 + 6), "{split}");
        assert!(g.variables().into_iter().map(|variable| hetr.array(variable)).eq(before));
    }
}
