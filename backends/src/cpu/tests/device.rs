use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use hetr_graph::op::{CheckIndex, Dot, Gather};
use hetr_graph::program::{
    ALIGNMENT, Call, Capabilities, Fused, FusionKind, Instr, Kernel, Program, Step, Storage, Store,
    Value, VariableSlot, View,
};
use hetr_graph::{Binary, DType, Dim, Elementwise, Op, Reduction};

use super::{Case, Cpu, InstructionSet, call, matmul, operand, run};
use crate::client::Open;
use crate::cpu::pool::Pool;
use crate::{Access, Client, Error};

fn cpu() -> Open<Cpu> {
    Cpu::open(InstructionSet::chosen().unwrap(), 3).unwrap()
}

fn slot(name: &str, bytes: usize) -> VariableSlot {
    VariableSlot { name: name.into(), bytes }
}

/// `total += terms`, where `total` is a variable and `terms` a constant.
fn accumulate(terms: &[f32]) -> Program {
    let view = |storage| View { storage, offset: 0, dtype: DType::F32, strides: vec![1] };
    let values = [
        Instr::Load(view(Storage::Variable(0))),
        Instr::Load(view(Storage::Constant(0))),
        Instr::Apply(Elementwise::Binary(Binary::Add), vec![0, 1]),
    ];
    let kernel = Fused {
        shape: vec![terms.len()],
        kind: FusionKind::Map,
        values: values.map(|instr| Value { dtype: DType::F32, instr }).into(),
        stores: vec![Store { value: 2, view: view(Storage::Variable(0)) }],
    };
    Program {
        steps: vec![Step::Kernel(Kernel::Fused(kernel))],
        constants: vec![bytemuck::cast_slice::<f32, u8>(terms).to_vec().into()],
        variables: vec![slot("total", size_of_val(terms))],
        ..Program::default()
    }
}

fn total(cpu: &mut Open<Cpu>, len: usize) -> Vec<f32> {
    let mut total = Vec::new();
    let mut read = |bytes: &mut [u8]| total = bytemuck::pod_collect_to_vec(bytes);
    cpu.variable(&slot("total", 4 * len), Access::Read, &mut read).unwrap();
    total
}

#[test]
fn a_program_is_refused_by_a_device_without_its_dtype_or_its_room() {
    let limited = |limit: fn(&mut Capabilities)| {
        let mut capabilities = crate::cpu::capabilities();
        limit(&mut capabilities);
        let loaded = Open::new(cpu().backend, capabilities).load(0, &accumulate(&[1.0, 2.0]));
        loaded.unwrap_err().to_string()
    };
    assert_eq!(limited(|device| device.dtypes = &[DType::I32]), "the device has no f32");
    assert!(limited(|device| device.max_buffer = 7).starts_with("out of memory: 8 bytes"));
}

#[test]
fn programs_share_variables_which_outlive_them() {
    let mut cpu = cpu();
    cpu.load(1, &accumulate(&[1.0, 2.0])).unwrap();
    assert_eq!(run(&mut cpu, 1, &[]).1, None);
    cpu.load(2, &Program { arena_bytes: 3 << 20, ..accumulate(&[10.0, 20.0]) }).unwrap();
    assert_eq!(run(&mut cpu, 1, &[]).1, None);
    cpu.unload(1);
    assert_eq!(run(&mut cpu, 2, &[]).1, None);
    cpu.unload(2);
    assert_eq!(total(&mut cpu, 2), [12.0, 24.0]);
    assert!(cpu.backend.arena.bytes_mut().as_ptr().addr().is_multiple_of(ALIGNMENT));
    assert!(cpu.backend.arena.bytes_mut().iter().all(|&byte| byte == 0));
}

#[test]
fn a_refused_load_changes_nothing() {
    let mut cpu = cpu();
    cpu.load(1, &Program { arena_bytes: 8, ..accumulate(&[1.0]) }).unwrap();
    for bytes in [usize::MAX / 4, usize::MAX] {
        let variables = vec![slot("new", 4), slot("huge", bytes)];
        let program = Program { arena_bytes: 64, variables, ..Program::default() };
        assert!(matches!(cpu.load(1, &program), Err(Error::OutOfMemory(b)) if b == bytes));
    }
    assert!(matches!(cpu.load(1, &accumulate(&[1.0, 2.0])), Err(Error::InvalidProgram(_))));
    assert_eq!((cpu.backend.arena.bytes_mut().len(), cpu.variables.len()), (8, 1));
    assert_eq!(run(&mut cpu, 1, &[]).1, None);
    assert_eq!(total(&mut cpu, 1), [1.0]);
}

#[test]
fn ill_formed_kernels_are_refused() {
    type Damage = fn(&mut Fused);
    let damages: [(&str, Damage); 14] = [
        ("leaves its", |k| k.shape[0] += 1),
        ("leaves its", |k| k.stores[0].view.offset = 4),
        ("leaves its", |k| k.stores[0].view.strides[0] = 1 << 63),
        ("too large", |k| k.shape[0] = usize::MAX),
        ("misaligned", |k| k.stores[0].view.offset = 1),
        ("rank", |k| k.shape.push(1)),
        ("there is no", |k| k.stores[0].view.storage = Storage::Variable(1)),
        ("writes a constant", |k| k.stores[0].view.storage = Storage::Constant(0)),
        ("more than once", |k| k.stores[0].view.strides[0] = 0),
        ("names no value", |k| k.stores[0].value = 3),
        ("not before it", |k| k.values.swap(1, 2)),
        ("ill-formed", |k| k.values[2].dtype = DType::I32),
        ("ill-formed", |k| k.values[2].instr = Instr::Reduce(Reduction::Sum, 0)),
        ("not a reduction", |k| k.kind = FusionKind::Reduce { axes: vec![0] }),
    ];
    for (reason, damage) in damages {
        let mut program = accumulate(&[1.0, 2.0, 3.0]);
        let Step::Kernel(Kernel::Fused(kernel)) = &mut program.steps[0] else { unreachable!() };
        damage(kernel);
        let error = cpu().load(0, &program).unwrap_err().to_string();
        assert!(error.contains(reason), "{error:?} does not say {reason:?}");
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn denormals_are_flushed_inside_kernels_only() {
    let mut cpu = cpu();
    cpu.load(0, &accumulate(&vec![1e-40; 200_000])).unwrap();
    assert_eq!(run(&mut cpu, 0, &[]).1, None);
    assert!(total(&mut cpu, 200_000).iter().all(|x| x.to_bits() == 0));
    assert_ne!((black_box(f32::MIN_POSITIVE) / 2.0).to_bits(), 0);
}

#[test]
fn a_call_that_is_not_canonical_is_refused() {
    let (floats, ints) = (DType::F32, DType::I64);
    let transposed = Dot::new(b"km", b"kn", b"mn");
    type Tensors<'a> = &'a [(DType, &'a [usize])];
    let calls: [(Op, Tensors<'_>); 3] = [
        (transposed.into(), &[(floats, &[2, 3]), (floats, &[2, 4]), (floats, &[3, 4])]),
        (
            Gather { batch: 0, start: 0 }.into(),
            &[(floats, &[5, 3]), (ints, &[2]), (floats, &[2, 3])],
        ),
        (CheckIndex { axis: Dim::unlabelled(5) }.into(), &[(ints, &[2, 2])]),
    ];
    for (op, tensors) in calls {
        let mut case = Case::new(0);
        let operands =
            tensors.iter().map(|&(dtype, shape)| operand(&case.dense(dtype, shape), shape));
        let call = match op.has_value() {
            true => call(op, operands.collect()),
            false => Call::new(op, operands.collect(), Vec::new()),
        };
        let error = cpu().load(0, &case.program(call.into())).unwrap_err().to_string();
        assert!(error.contains("canonical form"), "{error}");
    }
}

#[test]
fn the_pool_runs_each_task_once() {
    let pool = Pool::new(4).unwrap();
    for tasks in (0..2000).map(|job| job % 23) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, true, &|_, tasks| {
            for task in tasks {
                runs[task].fetch_add(1, Ordering::Relaxed);
            }
        });
        assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
    }
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller_and_spares_the_pool() {
    let (pool, all_inside) = (Pool::new(3).unwrap(), Barrier::new(3));
    for culprit in 0..3 {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pool.run(3, true, &|thread, _| {
                all_inside.wait();
                assert_ne!(thread, culprit);
            });
        }));
        assert!(outcome.is_err());
    }
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Counts each thread's allocations.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: `System` does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn running_allocates_nothing() {
    let mut case = Case::new(0);
    let views = [(); 3].map(|()| case.dense(DType::F32, &[150, 150]));
    assert_allocates_nothing(&case.program(matmul(&[], [150; 3], views)));
    assert_allocates_nothing(&accumulate(&vec![1.0; 200_000]));
}

pub fn assert_allocates_nothing(program: &Program) {
    let mut cpu = cpu();
    cpu.load(0, program).unwrap();
    let before = ALLOCATIONS.get();
    assert_eq!(run(&mut cpu, 0, &[]).1, None);
    assert_eq!(ALLOCATIONS.get(), before);
}
