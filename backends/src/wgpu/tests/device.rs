//! Limits, failures and the cost of a call.

use hetr_graph::program::{
    Fused, FusionKind, Instr, Kernel, Program, Step, Storage, Store, Value, VariableSlot, View,
};
use hetr_graph::{Binary, DType, Elementwise};

use super::{gpu, run, view, weaken};
use crate::cpu::tests::{check_index, matmul};
use crate::wgpu::run::Counts;
use crate::wgpu::tuning::Nobody;
use crate::{Access, Client, Error};

fn slot(name: impl ToString, bytes: usize) -> VariableSlot {
    VariableSlot { name: name.to_string(), bytes }
}

/// Copies four bytes of its input, so many times over.
fn copying(count: usize) -> Program {
    let copy =
        Fused::writing(&[4], Instr::Load(view(0, DType::U8, &[1])), &view(64, DType::U8, &[1]));
    let (inputs, results) = ([0..4; 1].into(), [64..68; 1].into());
    Program {
        steps: vec![Step::Kernel(Kernel::Fused(copy)); count],
        arena_bytes: 68,
        inputs,
        results,
        ..Program::default()
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_call_is_one_submission_for_256_dispatches_and_copies_only_its_inputs_and_results() {
    let mut gpu = gpu();
    for (dispatches, submissions) in [(200, 1), (600, 3)] {
        assert_eq!(run(&mut gpu, &copying(dispatches), &[1, 2, 3, 4]).0, [1, 2, 3, 4]);
        assert_eq!(
            gpu.backend.counts,
            Counts { dispatches, submissions, bytes_in: 4, bytes_out: 4 }
        );
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_tensor_may_be_larger_than_a_binding_and_a_dispatch() {
    let mut gpu = gpu();
    // The software driver's own limits are as low.
    let target = &mut gpu.backend.context.target;
    (target.page_bytes, target.max_groups) = (128 << 20, 65_535);
    let count = 70_000_001;
    let table = View { storage: Storage::Variable(0), ..view(0, DType::I32, &[1]) };
    let instrs =
        [Instr::Load(table.clone()), Instr::Apply(Elementwise::Binary(Binary::Add), vec![0, 0])];
    let values = instrs.map(|instr| Value { dtype: DType::I32, instr }).into();
    let kernel = Fused {
        shape: vec![count],
        kind: FusionKind::Map,
        values,
        stores: vec![Store { value: 1, view: table }],
    };
    let variables = vec![slot("table", 4 * count)];
    let program = Program {
        steps: vec![Step::Kernel(Kernel::Fused(kernel))],
        variables,
        ..Program::default()
    };
    let numbers = Vec::from_iter(0..count as i32);
    let mut fill = |bytes: &mut [u8]| bytes.copy_from_slice(bytemuck::cast_slice(&numbers));
    gpu.variable(&program.variables[0], Access::Replace, &mut fill).unwrap();
    run(&mut gpu, &program, &[]);
    let mut doubled_thrice = Vec::<i32>::new();
    gpu.variable(&program.variables[0], Access::Read, &mut |bytes| {
        doubled_thrice = bytemuck::pod_collect_to_vec(bytes)
    })
    .unwrap();
    assert!(doubled_thrice.into_iter().eq(numbers.iter().map(|x| 8 * x)));
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_kernel_may_use_more_variables_than_a_shader_has_bindings() {
    let (mut gpu, count) = (gpu(), 45);
    let own = |at| View { storage: Storage::Variable(at), ..view(0, DType::U8, &[1]) };
    // Each gets the value of the next.
    let values = (0..count)
        .map(|at| Value { dtype: DType::U8, instr: Instr::Load(own((at + 1) % count)) })
        .collect();
    let stores = (0..count).map(|at| Store { value: at, view: own(at) }).collect();
    let kernel = Kernel::Fused(Fused { shape: vec![3], kind: FusionKind::Map, values, stores });
    let variables = Vec::from_iter((0..count).map(|at| slot(at, 3)));
    for (at, slot) in variables.iter().enumerate() {
        gpu.variable(slot, Access::Replace, &mut |bytes| bytes.fill(at as u8)).unwrap();
    }
    let program = Program { steps: vec![Step::Kernel(kernel)], variables, ..Program::default() };
    run(&mut gpu, &program, &[]);
    for (at, slot) in program.variables.iter().enumerate() {
        gpu.variable(slot, Access::Read, &mut |bytes| {
            assert_eq!(bytes, [((at + 3) % count) as u8; 3])
        })
        .unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn every_tile_gives_the_same_bits_and_the_measured_one_is_among_them() {
    let (side, bytes) = (150, 4 * 150 * 150);
    let views = [0, 0, bytes].map(|offset| view(offset, DType::F32, &[side, 1]));
    let program = Program {
        steps: vec![Step::Kernel(matmul(&[], [side; 3], views))],
        arena_bytes: 2 * bytes,
        inputs: [0..bytes; 1].into(),
        results: [bytes..2 * bytes; 1].into(),
        ..Program::default()
    };
    let input = Vec::from_iter((0..side * side).map(|at| (at as f32).sin()));
    let [measured, others @ ..] = [None, Some([1, 1]), Some([2, 1]), Some([2, 2])].map(|tile| {
        let mut gpu = gpu();
        gpu.backend.tile = tile;
        (run(&mut gpu, &program, bytemuck::cast_slice(&input)).0, gpu.backend.tile)
    });
    assert!(others.contains(&measured) && others.iter().all(|other| other.0 == measured.0));
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn the_first_bad_index_of_the_first_check_that_fails_is_reported() {
    let mut indices = vec![0i64; 5000];
    (indices[2100], indices[4999]) = (-1, 9);
    let check =
        |(check, count)| Step::Kernel(check_index(&view(0, DType::I64, &[1]), count, 6, check));
    for (counts, expected) in [([2100, 5000, 5000], Some((1, -1))), ([2100, 0, 10], None)] {
        let (steps, inputs) =
            (counts.into_iter().enumerate().map(check).collect(), [0..40_000; 1].into());
        let program = Program { steps, arena_bytes: 40_000, inputs, ..Program::default() };
        let (_, bad) = run(&mut gpu(), &program, bytemuck::cast_slice(&indices));
        assert_eq!(bad.map(|bad| (bad.check, bad.index)), expected);
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn what_is_past_a_limit_is_refused_and_changes_nothing() {
    let (mut gpu, program) = (gpu(), copying(1));
    weaken(&mut gpu, 1 << 20);
    run(&mut gpu, &program, &[0; 4]);
    let fill = |count: usize| {
        let kernel = Fused::writing(
            &[count],
            Instr::Constant(hetr_graph::Scalar::Int(1)),
            &view(0, DType::U8, &[1]),
        );
        Program {
            steps: vec![Step::Kernel(Kernel::Fused(kernel))],
            arena_bytes: count,
            ..Program::default()
        }
    };
    gpu.backend.context.target.max_groups = 65_535;
    let refused = [
        (Program { arena_bytes: 1 << 50, ..Program::default() }, "out of GPU memory: 1.0 PiB"),
        (
            Program { variables: vec![slot("a", 4), slot("b", 1 << 50)], ..Program::default() },
            "out of GPU memory",
        ),
        (fill(1 << 31), "tensors of 2^31 elements"),
        (fill(40 << 20), "bindings of 1 MiB"),
    ];
    for (mark, (other, cause)) in (1..).zip(refused) {
        let error = gpu.load(1, &other).unwrap_err().to_string();
        assert!(error.contains(cause) && gpu.variables.is_empty(), "{error}");
        assert_eq!(crate::cpu::tests::run(&mut gpu, 0, &[mark; 4]).0, [mark; 4]);
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_loop_that_the_driver_would_cut_short_is_refused() {
    let (mut gpu, len) = (gpu(), 1 << 16);
    gpu.backend.context.target.max_rounds = 65_535;
    let row = view(0, DType::F64, &[1]);
    let instrs = [
        Instr::Load(row.clone()),
        Instr::Apply(Elementwise::Unary(hetr_graph::Unary::Exp), vec![0]),
        Instr::Reduce(hetr_graph::Reduction::Sum, 1),
        Instr::Apply(Elementwise::Binary(Binary::Sub), vec![0, 2]),
    ];
    let (values, stores) = (
        instrs.map(|instr| Value { dtype: DType::F64, instr }).into(),
        vec![Store { value: 3, view: row }],
    );
    let kernel = Kernel::Fused(Fused {
        shape: vec![len],
        kind: FusionKind::Rows { first: 0 },
        values,
        stores,
    });
    let program =
        Program { steps: vec![Step::Kernel(kernel)], arena_bytes: 8 * len, ..Program::default() };
    assert!(
        matches!(gpu.load(0, &program), Err(Error::Lacks(what)) if what.contains("65535 rounds"))
    );
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_lost_device_fails_every_request_with_that_cause() {
    let (mut gpu, kept) = (gpu(), slot("kept", 8));
    let program = Program { inputs: Vec::new(), ..copying(300) };
    gpu.variable(&kept, Access::Replace, &mut |bytes| bytes.fill(1)).unwrap();
    run(&mut gpu, &program, &[]);
    gpu.backend.context.device.destroy();
    let outcomes = [
        gpu.run(0, &mut Nobody).map(drop),
        gpu.run(0, &mut Nobody).map(drop),
        gpu.load(1, &copying(2)).map(drop),
        gpu.variable(&kept, Access::Read, &mut |_| {}),
        gpu.variable(&kept, Access::Replace, &mut |_| {}),
        gpu.variable(&slot("new", 8), Access::Read, &mut |_| {}),
    ];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Lost(_)))), "{outcomes:?}");
}
