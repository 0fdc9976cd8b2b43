//! Every kernel against a naive oracle, on each instruction set of the host and each emulated one,
//! with 1 and 3 threads.

mod attention;
mod device;
mod epilogue;
mod fused;
mod indexed;
mod matmul;
mod paged;
mod quantized;
mod sort;
mod weights;
mod windows;

use std::ops::{ControlFlow, Range};
use std::time::Instant;

use hetr_graph::op::{CheckIndex, Dot};
use hetr_graph::program::{BadIndex, Call, Kernel, Operand, Program, Step, Storage, View};
use hetr_graph::{DType, Dim, Element, Kind, Op, Scalar, random, with_element};

use super::caches::Caches;
use super::{Cpu, InstructionSet};
use crate::{Client, Host};

/// The cases that GPUs never leave out.
const FIRST_SEEDS: u64 = 6;

/// The arena after a program, if tests are to use such a device and it has the kernels.
type Outcome = fn(u64, &Program, &[u8]) -> Option<Vec<u8>>;

const GPUS: &[(&str, Outcome)] = &[
    #[cfg(feature = "cuda")]
    ("gpu:0", crate::cuda::tests::outcome),
    #[cfg(feature = "wgpu")]
    ("wgpu:0", crate::wgpu::tests::outcome),
];

/// `program` with the whole `arena` as its input and its result, if a device with these capabilities
/// can run it. To save time, `HETR_TEST_EVERY=N` leaves only every Nth of the later seeds.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub fn for_gpus(
    seed: u64,
    program: &Program,
    arena: &[u8],
    capabilities: &hetr_graph::program::Capabilities,
) -> Option<Program> {
    let every = std::env::var("HETR_TEST_EVERY").map_or(1, |every| every.parse().unwrap());
    let whole = Vec::from([0..arena.len(); 1]);
    (crate::check::program(program, capabilities).is_ok()
        && (seed < FIRST_SEEDS || seed.is_multiple_of(every)))
    .then(|| Program { inputs: whole.clone(), results: whole, ..program.clone() })
}

/// The host of a program with at most one input, and no communication.
struct Alone<'a> {
    input: &'a [u8],
    results: Vec<u8>,
}

#[allow(unsafe_code)]
impl Host for Alone<'_> {
    fn input(&self, _: usize) -> &[u8] {
        self.input
    }

    fn result(&mut self, bytes: &[u8]) {
        self.results.extend(bytes);
    }

    unsafe fn communicate(&mut self, _: usize, _: *mut [u8], _: bool) -> ControlFlow<()> {
        unreachable!("there is no other device")
    }

    fn is_aborted(&mut self) -> bool {
        false
    }

    fn kernel_times(&mut self) -> Option<&mut Vec<Range<Instant>>> {
        None
    }
}

/// The results of a loaded program, laid end to end, and the index that it refused.
pub fn run(device: &mut dyn Client, id: u64, input: &[u8]) -> (Vec<u8>, Option<BadIndex>) {
    let mut host = Alone { input, results: Vec::new() };
    let bad_index = device.run(id, &mut host).unwrap();
    (host.results, bad_index)
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub fn view(offset: usize, dtype: DType, strides: &[usize]) -> View {
    View { storage: Storage::Arena, offset, dtype, strides: strides.to_vec() }
}

fn operand(view: &View, shape: &[usize]) -> Operand {
    Operand { shape: shape.into(), view: view.clone() }
}

/// The call of an op whose one result is the last of `tensors`.
fn call(op: impl Into<Op>, mut tensors: Vec<Operand>) -> Call {
    let output = tensors.pop();
    Call::new(op, tensors, vec![output])
}

pub fn matmul(batch: &[usize], [m, k, n]: [usize; 3], views: [View; 3]) -> Kernel {
    let shapes = [[m, k], [k, n], [m, n]].map(|matrix| [batch, &matrix].concat());
    let tensors = views.iter().zip(shapes).map(|(view, shape)| operand(view, &shape));
    call(Dot::matmul(batch.len()), tensors.collect()).into()
}

pub fn check_index(indices: &View, count: usize, bound: usize, source: usize) -> Kernel {
    let op = CheckIndex { axis: Dim::unlabelled(bound) };
    Call { source, ..Call::new(op, vec![operand(indices, &[count])], Vec::new()) }.into()
}

struct Rng {
    seed: u64,
    draws: u64,
}

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.draws += 1;
        (random::threefry(self.seed, self.draws) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// The bytes of an arena.
#[derive(Clone, Default)]
struct Memory(Vec<u8>);

impl Memory {
    fn start(view: &View, index: &[usize]) -> usize {
        let element: usize = index.iter().zip(&view.strides).map(|(i, stride)| i * stride).sum();
        view.offset + element * view.dtype.size()
    }

    fn get(&self, view: &View, index: &[usize]) -> Scalar {
        let bytes = &self.0[Self::start(view, index)..][..view.dtype.size()];
        with_element!(view.dtype, T => {
            bytemuck::checked::pod_read_unaligned::<T>(bytes).to_scalar()
        })
    }

    fn float(&self, view: &View, index: &[usize]) -> f64 {
        f64::from_scalar(self.get(view, index))
    }

    fn set(&mut self, view: &View, index: &[usize], value: Scalar) {
        let bytes = &mut self.0[Self::start(view, index)..][..view.dtype.size()];
        with_element!(view.dtype, T => {
            bytes.copy_from_slice(bytemuck::bytes_of(&T::from_scalar(value)));
        });
    }
}

/// An arena being filled with operands, and the results that a kernel should leave in it.
struct Case {
    rng: Rng,
    memory: Memory,
    expected: Vec<(View, Vec<usize>, Vec<Scalar>)>,
    /// What the kernel may write or not.
    unspecified: Vec<(View, Vec<usize>)>,
    /// Whether only GPUs claim the kernel.
    is_for_gpus: bool,
    is_for_cpus: bool,
    /// Small ones cut small matmuls as real ones cut large ones.
    caches: Caches,
    /// Whether tensors are dense and aligned, as a GPU's tuned kernels want them.
    is_tidy: bool,
}

impl Case {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng { seed, draws: 0 },
            memory: Memory::default(),
            expected: Vec::new(),
            unspecified: Vec::new(),
            is_for_gpus: false,
            is_for_cpus: false,
            caches: Caches { l1: 32 << 10, l2: 512 << 10 },
            is_tidy: false,
        }
    }

    /// For a kernel that only CPUs claim, on caches of any size.
    fn on_cpus(seed: u64) -> Self {
        let bytes = [1 << 10, 4 << 10, 32 << 10][seed as usize % 3];
        Self { is_for_cpus: true, caches: Caches { l1: bytes, l2: 16 * bytes }, ..Self::new(seed) }
    }

    /// The dtypes of two multiplicands and of their result, in a low precision.
    fn narrow_dtypes(&mut self) -> [DType; 3] {
        use DType::{BF16, F32, I8, I32, U8};
        let floats = [[BF16, BF16, F32], [BF16; 3], [BF16, F32, F32], [BF16, F32, BF16]];
        let bytes = [[U8, I8, I32], [U8, U8, I32], [I8, I8, I32], [I8, U8, I32]];
        self.rng.pick([floats, bytes].as_flattened())
    }

    /// Often, for bytes, a zero point for each, and in any case their values.
    fn zero_points(&mut self, dtypes: [DType; 2]) -> (Vec<Operand>, [f64; 2]) {
        if dtypes[0].kind() == Kind::Float || self.rng.below(4) == 0 {
            return (Vec::new(), [0.0; 2]);
        }
        let zeros =
            dtypes.map(|dtype| dtype.cast(Scalar::Int(self.rng.pick(&[0, 0, 3, 127, 128, 255]))));
        let scalars = zeros.map(|zero| {
            let view = self.dense(DType::I32, &[]);
            self.memory.set(&view, &[], zero);
            operand(&view, &[])
        });
        (scalars.into(), zeros.map(f64::from_scalar))
    }

    /// A new tensor of random numbers. Floats are multiples of 1/64 within ±2, so that short sums
    /// and products are exact.
    fn strided(&mut self, dtype: DType, shape: &[usize], strides: Vec<usize>) -> View {
        if shape.contains(&0) {
            return View { storage: Storage::Arena, offset: usize::MAX - 2, dtype, strides };
        }
        let len = 1 + shape.iter().zip(&strides).map(|(n, stride)| (n - 1) * stride).sum::<usize>();
        let offset = self.memory.0.len().next_multiple_of(8) + self.rng.below(3) * dtype.size();
        let offset = if self.is_tidy { offset.next_multiple_of(64) } else { offset };
        self.memory.0.resize(offset + len * dtype.size(), 0);
        let flat = View { storage: Storage::Arena, offset, dtype, strides: vec![1] };
        for at in 0..len {
            let draw = self.rng.below(257) as i64 - 128;
            let value = match dtype.kind() {
                Kind::Bool => Scalar::Bool(draw > 0),
                Kind::Int => Scalar::Int(draw.into()),
                Kind::Float => Scalar::Float(draw as f64 / 64.0),
            };
            self.memory.set(&flat, &[at], value);
        }
        View { strides, ..flat }
    }

    fn dense(&mut self, dtype: DType, shape: &[usize]) -> View {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        self.strided(dtype, shape, strides)
    }

    /// A tensor with a random layout, which has zero strides on the axes that are `repeated`.
    fn tensor(&mut self, dtype: DType, shape: &[usize], repeated: &[usize]) -> View {
        let mut order: Vec<_> = (0..shape.len()).rev().filter(|a| !repeated.contains(a)).collect();
        if order.len() > 1 && self.rng.below(3) == 0 {
            let other = 1 + self.rng.below(order.len() - 1);
            order.swap(0, other);
        }
        let (mut strides, gaps) = (vec![0; shape.len()], self.rng.below(3) == 0 && !self.is_tidy);
        let mut stride = 1;
        for axis in order {
            stride += if gaps { self.rng.below(2) } else { 0 };
            strides[axis] = if shape[axis] == 1 { self.rng.pick(&[0, 1, 1 << 60]) } else { stride };
            stride *= shape[axis];
        }
        self.strided(dtype, shape, strides)
    }

    /// A tensor with a random layout, which may repeat along any axis.
    fn operand(&mut self, dtype: DType, shape: &[usize]) -> View {
        let repeated: Vec<_> = (0..shape.len()).filter(|_| self.rng.below(6) == 0).collect();
        self.tensor(dtype, shape, &repeated)
    }

    fn expect(
        &mut self,
        view: &View,
        shape: &[usize],
        value: impl Fn(&Memory, &[usize]) -> Scalar,
    ) {
        let values = positions(shape).map(|index| value(&self.memory, &index)).collect();
        self.expected.push((view.clone(), shape.to_vec(), values));
    }

    fn program(&self, kernel: Kernel) -> Program {
        let arena_bytes = self.memory.0.len();
        Program { steps: vec![Step::Kernel(kernel)], arena_bytes, ..Program::default() }
    }

    /// The arena after `kernel` on each instruction set, and on a GPU if tests are to use one. Its
    /// bits must not depend on the threads.
    fn outcomes(&self, kernel: &Kernel) -> Vec<(String, Memory)> {
        let program = self.program(kernel.clone());
        let outcome = |instructions: InstructionSet| {
            let [one, three] = [1, 3].map(|threads| {
                let mut cpu = Cpu::open(instructions, threads).unwrap();
                cpu.backend.target.caches = self.caches;
                cpu.load(0, &program).unwrap();
                // NaNs, which spread to any result that relies on what scratch holds.
                cpu.backend.scratch.bytes_mut().fill(0xff);
                cpu.backend.arena.bytes_mut().copy_from_slice(&self.memory.0);
                assert_eq!(run(&mut cpu, 0, &[]).1, None);
                cpu.backend.arena.bytes_mut().to_vec()
            });
            assert!(one == three, "threads change the bits on {instructions:?}: {kernel:?}");
            (format!("{instructions:?}"), Memory(one))
        };
        let seed = self.rng.seed;
        let gpus = GPUS.iter().filter(|_| !self.is_for_cpus);
        let gpus = gpus.filter_map(|(name, outcome)| {
            Some((name.to_string(), Memory(outcome(seed, &program, &self.memory.0)?)))
        });
        let gpus = Vec::from_iter(gpus);
        let must_run = self.is_for_gpus && seed < FIRST_SEEDS;
        assert!(!gpus.is_empty() || !must_run, "no GPU ran {kernel:?}");
        // Those that differ only in how they multiply low precisions would repeat each other.
        let is_narrow = |input: &Operand| input.view.dtype.is_low_precision();
        let multiplies_narrow = matches!(kernel, Kernel::Call(call)
            if call.op.rules().multiplicands() > 0 && is_narrow(&call.inputs[0])
                || matches!(call.op, Op::QuantizedMatmul(_) | Op::Experts(_)));
        InstructionSet::all()
            .filter(|set| !self.is_for_gpus && (multiplies_narrow || set.is_basic()))
            .map(outcome)
            .chain(gpus)
            .collect()
    }

    /// Asserts that `kernel` gives the expected results, floats to within `tolerance` times one
    /// more than their size, and that it writes nothing else.
    fn check(&self, kernel: &Kernel, tolerance: f64) {
        for (instructions, mut memory) in self.outcomes(kernel) {
            // The functions of GPUs are within 4 ulp, in f64 too.
            let tolerance =
                if instructions.contains("gpu") { 2.0 * tolerance + 1e-15 } else { tolerance };
            for (view, shape, values) in &self.expected {
                for (index, &expected) in positions(shape).zip(values) {
                    let actual = memory.get(view, &index);
                    let close = match (actual, expected) {
                        (Scalar::Float(a), Scalar::Float(e)) if e.is_nan() => a.is_nan(),
                        (Scalar::Float(a), Scalar::Float(e)) if e.is_finite() => {
                            (a - e).abs() <= tolerance * (1.0 + e.abs())
                        }
                        _ => actual == expected,
                    };
                    assert!(
                        close,
                        "{actual}, not {expected}, at {index:?} of {view:?} on {instructions:?}: \
                         {kernel:?}"
                    );
                    memory.set(view, &index, self.memory.get(view, &index));
                }
            }
            for (view, shape) in &self.unspecified {
                positions(shape).for_each(|at| memory.set(view, &at, self.memory.get(view, &at)));
            }
            assert!(memory.0 == self.memory.0, "stray writes on {instructions:?}: {kernel:?}");
        }
    }
}

/// All indices of `shape`, in row-major order.
fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = vec![0; shape.len()];
        for (position, length) in index.iter_mut().zip(shape).rev() {
            (*position, flat) = (flat % length, flat / length);
        }
        index
    })
}
