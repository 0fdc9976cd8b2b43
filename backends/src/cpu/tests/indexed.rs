use hetr_graph::op::{Gather, Scatter, ScatterAdd};
use hetr_graph::program::{BadIndex, Operand};
use hetr_graph::{Binary, DType, Scalar};

use super::{Case, Cpu, InstructionSet, call, check_index, operand, positions, run};
use crate::Client;
use crate::problem::Indexed;

/// The table, the indices and the rows.
fn operands(kernel: &Indexed) -> [Operand; 3] {
    let &Indexed { batch, entries, picks, width, ref table, ref indices, ref rows } = kernel;
    [
        operand(table, &[batch, entries, width]),
        operand(indices, &[batch, picks]),
        operand(rows, &[batch, picks, width]),
    ]
}

/// Random operands, with some indices outside the table.
fn indexed(case: &mut Case, dtype: DType) -> Indexed {
    let batch = case.rng.pick(&[0, 1, 1, 2, 4]);
    let [entries, picks, width] = [(); 3].map(|()| case.rng.pick(&[0, 1, 7, 40, 150]));
    let index_dtype = case.rng.pick(&[DType::I32, DType::I64]);
    let indices = case.operand(index_dtype, &[batch, picks]);
    for position in positions(&[batch, picks]) {
        let index = case.rng.below(entries + 2) as i64 - 1;
        case.memory.set(&indices, &position, Scalar::Int(index.into()));
    }
    let table = case.tensor(dtype, &[batch, entries, width], &[]);
    let rows = case.tensor(dtype, &[batch, picks, width], &[]);
    Indexed { batch, entries, picks, width, table, indices, rows }
}

#[test]
fn gather_picks_rows_or_zeros() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let dtype = case.rng.pick(&[DType::Bool, DType::I32, DType::I64, DType::F32, DType::F64]);
        let kernel = indexed(&mut case, dtype);
        case.expect(&kernel.rows, &[kernel.batch, kernel.picks, kernel.width], |memory, at| {
            match memory.get(&kernel.indices, &at[..2]) {
                Scalar::Int(entry) if (0..kernel.entries as i128).contains(&entry) => {
                    memory.get(&kernel.table, &[at[0], entry as usize, at[2]])
                }
                _ => dtype.cast(Scalar::Int(0)),
            }
        });
        let [table, indices, rows] = operands(&kernel);
        case.check(&call(Gather { batch: 1, start: 0 }, vec![table, indices, rows]).into(), 0.0);
    }
}

#[test]
fn scatter_keeps_the_last_row_of_each_entry_and_the_other_entries() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let dtype = case.rng.pick(&[DType::Bool, DType::I64, DType::BF16, DType::F32]);
        let kernel = indexed(&mut case, dtype);
        case.expect(&kernel.table, &[kernel.batch, kernel.entries, kernel.width], |memory, at| {
            (0..kernel.picks)
                .rfind(|&p| memory.get(&kernel.indices, &[at[0], p]) == Scalar::Int(at[1] as i128))
                .map_or(memory.get(&kernel.table, at), |p| {
                    memory.get(&kernel.rows, &[at[0], p, at[2]])
                })
        });
        let [table, indices, rows] = operands(&kernel);
        case.check(
            &call(Scatter { batch: 1, start: 0 }, vec![table.clone(), rows, indices, table]).into(),
            0.0,
        );
    }
}

#[test]
fn scatter_add_sums_the_rows_of_each_entry() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let dtype = case.rng.pick(&[DType::I32, DType::I64, DType::F32, DType::F64]);
        let kernel = indexed(&mut case, dtype);
        case.expect(&kernel.table, &[kernel.batch, kernel.entries, kernel.width], |memory, at| {
            (0..kernel.picks)
                .filter(|&p| memory.get(&kernel.indices, &[at[0], p]) == Scalar::Int(at[1] as i128))
                .map(|pick| memory.get(&kernel.rows, &[at[0], pick, at[2]]))
                .fold(dtype.cast(Scalar::Int(0)), |sum, x| Binary::Add.eval(sum, x))
        });
        let [table, indices, rows] = operands(&kernel);
        case.check(
            &call(ScatterAdd { batch: 1, start: 0 }, vec![rows, indices, table]).into(),
            0.0,
        );
    }
}

#[test]
fn the_first_bad_index_is_reported() {
    for dtype in [DType::I32, DType::I64] {
        let mut case = Case::new(0);
        let indices = case.strided(dtype, &[4], vec![3]);
        for (at, index) in [2, 4, -1, 9].into_iter().enumerate() {
            case.memory.set(&indices, &[at], Scalar::Int(index.into()));
        }
        for (count, bound, bad) in [(0, 0, None), (2, 5, None), (4, 4, Some(4)), (4, 5, Some(-1))] {
            let kernel = check_index(&indices, count, bound, 7);
            let mut cpu = Cpu::open(InstructionSet::chosen().unwrap(), 1).unwrap();
            cpu.load(0, &case.program(kernel)).unwrap();
            cpu.backend.arena.bytes_mut().copy_from_slice(&case.memory.0);
            assert_eq!(run(&mut cpu, 0, &[]).1, bad.map(|index| BadIndex { check: 7, index }));
        }
    }
}
