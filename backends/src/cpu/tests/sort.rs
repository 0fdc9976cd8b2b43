use hetr_graph::op::TopK;
use hetr_graph::program::Call;
use hetr_graph::{DType, Scalar};

use super::device::assert_allocates_nothing;
use super::{Case, operand, positions};

#[test]
fn rows_of_any_strides_with_ties_and_nans() {
    for seed in 0..120 {
        let mut case = Case::new(seed);
        let dtype = case.rng.pick(&[DType::F32, DType::F32, DType::F64, DType::I32, DType::I64]);
        let batch = case.rng.pick::<&[usize]>(&[&[], &[], &[3], &[2, 1, 2], &[0], &[40]]);
        let len = case.rng.pick(&[0, 1, 2, 9, 70, if batch.is_empty() { 700 } else { 5 }]);
        let (k, descending) = (case.rng.below(len.min(200) + 1), seed % 2 == 0);
        let [shape, kept] = [len, k].map(|last| [batch, &[last]].concat());
        let input = case.operand(dtype, &shape);
        for index in positions(&shape) {
            if let Some(&odd) = [f64::NAN, 0.0, -0.0, 1.0, 1.0].get(case.rng.below(15)) {
                case.memory.set(&input, &index, Scalar::Float(odd));
            }
        }
        // A stable sort of the whole row.
        let position = |memory: &super::Memory, index: &[usize]| {
            let value = |at: usize| memory.float(&input, &[&index[..batch.len()], &[at]].concat());
            let key = |at| if value(at).is_nan() { i64::MAX } else { (value(at) * 64.0) as i64 };
            let mut order: Vec<_> = (0..len).collect();
            order.sort_by_cached_key(|&at| if descending { -key(at) } else { key(at) });
            [&index[..batch.len()], &[order[index[batch.len()]]]].concat()
        };
        let [values, places] = [dtype, DType::I64].map(|dtype| case.tensor(dtype, &kept, &[]));
        let mut outputs = vec![None, None];
        if seed % 3 != 0 {
            case.expect(&values, &kept, |memory, at| memory.get(&input, &position(memory, at)));
            outputs[0] = Some(operand(&values, &kept));
        }
        if seed % 3 != 1 {
            case.expect(&places, &kept, |memory, at| {
                Scalar::Int(position(memory, at)[batch.len()] as i128)
            });
            outputs[1] = Some(operand(&places, &kept));
        }
        let op = TopK { k: Some(k), descending, positions: false };
        let kernel = Call::new(op, vec![operand(&input, &shape)], outputs).into();
        case.check(&kernel, 0.0);
        assert_allocates_nothing(&case.program(kernel));
    }
}
