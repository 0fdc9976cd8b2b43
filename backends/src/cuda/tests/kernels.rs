use hetr_graph::half::{bf16, f16};
use hetr_graph::program::{
    BadIndex, Fused, FusionKind, Instr, Kernel, Program, Step, Store, Value, VariableSlot,
};
use hetr_graph::{DType, Elementwise};

use super::{gpu, run, view};
use crate::cpu::tests::{check_index, matmul};
use crate::{Access, Client, Error};

fn cast(from: DType, to: DType, input: &[u8]) -> Vec<u8> {
    let (count, end) = (input.len() / from.size(), input.len().next_multiple_of(64));
    let values = vec![
        Value { dtype: from, instr: Instr::Load(view(0, from, &[1])) },
        Value { dtype: to, instr: Instr::Apply(Elementwise::Cast, vec![0]) },
    ];
    let stores = vec![Store { value: 1, view: view(end, to, &[1]) }];
    let kernel = Fused { shape: vec![count], kind: FusionKind::Map, values, stores };
    let program = Program {
        steps: vec![Step::Kernel(Kernel::Fused(kernel))],
        arena_bytes: end + count * to.size(),
        inputs: [0..input.len(); 1].into(),
        results: [end..end + count * to.size(); 1].into(),
        ..Program::default()
    };
    run(&mut gpu(), &program, input).0
}

#[test]
#[ignore = "needs a GPU or scripts/test-cuda"]
fn every_16_bit_float_and_every_tie_between_two_converts_as_on_the_host() {
    type Pair = (DType, fn(u16) -> f32, fn(f32) -> u16);
    let formats: [Pair; 2] = [
        (DType::F16, |bits| f16::from_bits(bits).to_f32(), |x| f16::from_f32(x).to_bits()),
        (DType::BF16, |bits| bf16::from_bits(bits).to_f32(), |x| bf16::from_f32(x).to_bits()),
    ];
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for (dtype, widen, narrow) in formats {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        let wide = cast(dtype, DType::F32, bytemuck::cast_slice(&all));
        for (&bits, x) in all.iter().zip(wide.as_chunks().0) {
            assert!(same(f32::from_ne_bytes(*x), widen(bits)), "{dtype} {bits:#x}");
        }
        let ties = all.iter().map(|&bits| widen(bits) / 2.0 + widen(bits.wrapping_add(1)) / 2.0);
        let points = ties.chain([65520.0, 1e-30, f32::MAX, f32::INFINITY]);
        let points: Vec<_> = points.flat_map(|x| [x.next_down(), x, x.next_up()]).collect();
        let rounded = cast(DType::F32, dtype, bytemuck::cast_slice(&points));
        for (&x, bits) in points.iter().zip(rounded.as_chunks().0) {
            assert!(same(widen(u16::from_ne_bytes(*bits)), widen(narrow(x))), "{dtype} of {x:e}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-cuda"]
fn offsets_beyond_32_bits_do_not_wrap() {
    let far = (1 << 32) + 64;
    let (near, apart) = (view(0, DType::U8, &[1]), view(64, DType::U8, &[far / 2]));
    let program = Program {
        steps: vec![Step::Kernel(Kernel::Fused(Fused::writing(&[3], Instr::Load(near), &apart)))],
        arena_bytes: far + 65,
        inputs: [0..3; 1].into(),
        results: [0, far / 2, far].map(|at| 64 + at..65 + at).into(),
        ..Program::default()
    };
    assert_eq!(run(&mut gpu(), &program, &[7, 8, 9]).0, [7, 8, 9]);
}

#[test]
#[ignore = "needs a GPU or scripts/test-cuda"]
fn a_batch_of_matmuls_may_be_longer_than_an_axis_of_a_grid() {
    let (count, end) = (70_000, 70_000 * 8);
    let rows = (0..count).flat_map(|at| [at as f32, 1.0]);
    let input: Vec<_> = rows.chain([1.0, 2.0, 3.0, 4.0]).collect();
    let [lhs, rhs, out] = [(0, 2), (end, 0), (end + 64, 2)]
        .map(|(offset, step)| view(offset, DType::F32, &[step, 2, 1]));
    let program = Program {
        steps: vec![Step::Kernel(matmul(&[count], [1, 2, 2], [lhs, rhs, out]))],
        arena_bytes: 2 * end + 64,
        inputs: [0..end + 16; 1].into(),
        results: [end + 64..2 * end + 64; 1].into(),
        ..Program::default()
    };
    let expected = (0..count).flat_map(|at| [at + 3, 2 * at + 4]);
    let expected: Vec<_> = expected.flat_map(|x| (x as f32).to_ne_bytes()).collect();
    assert!(run(&mut gpu(), &program, bytemuck::cast_slice(&input)).0 == expected);
}

#[test]
#[ignore = "needs a GPU or scripts/test-cuda"]
fn the_first_bad_index_of_the_first_check_that_fails_is_reported() {
    let mut indices = vec![0i64; 5000];
    (indices[1500], indices[2100], indices[4999]) = (5, -1, 9);
    let check = |(check, (count, bound))| {
        let indices = view(0, DType::I64, &[1]);
        Step::Kernel(check_index(&indices, count, bound, check))
    };
    let mut gpu = gpu();
    for (checks, expected) in [
        ([(1500, 1), (5000, 6), (5000, 1)], Some(BadIndex { check: 1, index: -1 })),
        ([(1500, 1), (2100, 6), (0, 0)], None),
        ([(5000, 5), (1500, 1), (5000, 6)], Some(BadIndex { check: 0, index: 5 })),
    ] {
        let steps = checks.into_iter().enumerate().map(check).collect();
        let inputs = [0..40_000; 1].into();
        let program = Program { steps, arena_bytes: 40_000, inputs, ..Program::default() };
        assert_eq!(run(&mut gpu, &program, bytemuck::cast_slice(&indices)).1, expected);
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-cuda"]
fn graphs_follow_an_arena_that_moves_and_a_refused_load_changes_nothing() {
    let copy =
        Fused::writing(&[4], Instr::Load(view(0, DType::U8, &[1])), &view(64, DType::U8, &[1]));
    let (inputs, results) = ([0..4; 1].into(), [64..68; 1].into());
    let steps = vec![Step::Kernel(Kernel::Fused(copy))];
    let program = Program { steps, arena_bytes: 68, inputs, results, ..Program::default() };
    let (mut gpu, slot) = (gpu(), |name: &str, bytes| VariableSlot { name: name.into(), bytes });
    run(&mut gpu, &program, &[0; 4]);
    gpu.variable(&slot("kept", 2), Access::Replace, &mut |bytes| bytes.fill(3)).unwrap();

    for (bytes, mark) in [1 << 20, 1 << 50, usize::MAX].into_iter().zip(1..) {
        for (arena_bytes, variables) in [(bytes, vec![]), (0, vec![slot("a", 4), slot("b", bytes)])]
        {
            let loaded = gpu.load(1, &Program { arena_bytes, variables, ..Program::default() });
            match loaded {
                Ok(_) => assert_eq!(mark, 1),
                Err(error) => {
                    assert!(
                        matches!(
                            (mark, &error),
                            (2, Error::OutOfGpuMemory { .. }) | (3, Error::OutOfMemory(_))
                        ),
                        "{error}"
                    )
                }
            }
            gpu.variables.retain(|name, _| mark > 1 || name == "kept");
            assert_eq!(gpu.variables.len(), 1);
            assert_eq!(crate::cpu::tests::run(&mut gpu, 0, &[mark; 4]).0, [mark; 4]);
        }
    }
    let mut kept = Vec::new();
    gpu.variable(&slot("kept", 2), Access::Read, &mut |bytes| kept = bytes.to_vec()).unwrap();
    assert_eq!(kept, [3, 3]);
}
