//! The CPU back end.
//!
//! `load` does all checking, planning and allocating; `run` only follows the plan. A result
//! depends on the kernel and the instruction set, never on the number of threads or their timing.

mod attention;
mod buffer;
mod caches;
mod convert;
mod convolution;
mod element;
mod epilogue;
mod experts_gradient;
mod float_mode;
mod forest;
mod fused;
mod grid;
mod indexed;
mod kernel;
mod loops;
mod matmul;
mod matrix;
mod memory;
mod packed;
pub mod peak;
mod pool;
mod pooling;
mod quantized;
mod simd;
mod sort;
mod suppress;
#[cfg(test)]
pub mod tests;
mod weights;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::time::Instant;

use hetr_graph::op::OpKind;
use hetr_graph::program::{BadIndex, Call, Capabilities, Claim, Kernel, Layout, Program, Step};
use hetr_graph::{DType, DeviceKind};

use self::buffer::Buffer;
use self::float_mode::FlushDenormals;
use self::kernel::{Context, Prepared, Scratch, Target, Weighted};
use self::memory::Block;
use self::pool::Pool;
use self::simd::InstructionSet;
use self::weights::{Uses, Weights};
use crate::backend::{Backend, Buffers, Driver, INDICES, NUMBERS, claims, kernel_for};
use crate::client::Open;
use crate::{Access, Error, Host, HostStep, Loan};

pub const DRIVER: Driver = Driver {
    kind: DeviceKind::Cpu,
    capabilities,
    probe: || {
        Ok(vec![crate::Found::offered(format!(
            "{} cores with {}",
            cores(),
            InstructionSet::chosen()?.describe()
        ))])
    },
    libraries: Vec::new,
    open: |_, settings, _| Ok(Box::new(Cpu::open(InstructionSet::chosen()?, settings.threads)?)),
};

type Prepare = fn(&Call, Target) -> Box<dyn Prepared>;

/// The ops that have a kernel of their own.
const KERNELS: &[(Claim, Prepare)] = {
    use DType::{BF16, F16, F32, F64, I8, I32, U8};
    use Layout::*;
    use OpKind::*;
    let weights: &[&[DType]] =
        &[&[F32, F16], &[F32, BF16], &[F32, I8], &[F16, F32], &[BF16, F32], &[I8, F32]];
    let bytes: &[&[DType]] = &[&[U8, I8], &[U8, U8], &[I8, I8], &[I8, U8]];
    let pairs: &[&[DType]] = &[&[BF16; 2]];
    let attention = Claim::new(Attention, &[F32]).layout(LikeOperands).bands().rounds();
    let convolution = Claim::new(Convolution, &[F32]).layout(Strided).max_rank(6).maps();
    let narrow_convolution = convolution.min_group(convolution::MIN_GROUP);
    &[
        (Claim::new(Dot, &[F32]).low_precision(weights).maps(), matmul::prepare),
        (
            Claim::new(Dot, &[F32]).low_precision(pairs).rounds().rounds_weights().maps(),
            matmul::prepare,
        ),
        (Claim::new(Dot, &[I32]).bytes(bytes).maps(), matmul::prepare),
        (Claim::new(Dot, NUMBERS), matmul::prepare),
        (Claim::new(Gather, DType::ALL), indexed::gather),
        (Claim::new(Scatter, DType::ALL).layout(InPlace), indexed::scatter),
        (Claim::new(ScatterAdd, NUMBERS), indexed::scatter_add),
        (Claim::new(CheckIndex, INDICES), indexed::check),
        (Claim { op: Attention, low_precision: &[&[BF16; 3]], ..attention }, attention::forward),
        (Claim::new(AttentionAt, &[F32]).layout(LikeOperands), attention::positioned),
        (
            Claim { op: AttentionGrad, low_precision: &[&[BF16; 5]], ..attention },
            attention::backward,
        ),
        (convolution, convolution::prepare),
        (narrow_convolution.low_precision(pairs).rounds().rounds_weights(), convolution::prepare),
        (Claim { dtypes: &[I32], ..narrow_convolution.bytes(bytes) }, convolution::prepare),
        (Claim::new(Pool, &[F32]).layout(ContiguousRows).max_rank(5), pooling::prepare),
        (Claim::new(PoolGrad, &[F32]).layout(ContiguousRows).max_rank(5), pooling::prepare),
        (Claim::new(TopK, NUMBERS), sort::prepare),
        (Claim::new(Suppress, &[F32]).layout(Dense), suppress::prepare),
        (Claim::new(Forest, &[F32, F64]).layout(Dense), forest::prepare),
        (Claim::new(Dequantize, &[U8]).layout(Dense), quantized::dequantize),
        (Claim::new(QuantizedMatmul, &[F32]).layout(Dense), quantized::matmul),
        (Claim::new(Experts, &[F32]).layout(Dense), quantized::experts),
        (Claim::new(ExpertsGrad, &[F32]).layout(Dense), experts_gradient::prepare),
        (Claim::new(PagedAttention, &[F32]).layout(Dense), attention::paged),
    ]
};

fn prepare(kernel: &Kernel, target: Target) -> Result<Box<dyn Prepared>, Error> {
    match kernel {
        Kernel::Fused(fused) => Ok(fused::prepare(fused, target)),
        Kernel::Call(call) => Ok(kernel_for(KERNELS, call)(call, target)),
        Kernel::Repeat(lanes) => loops::prepare(lanes, target),
    }
}

fn capabilities() -> Capabilities {
    Capabilities {
        claims: claims(KERNELS),
        dtypes: DType::ALL,
        emulates: None,
        max_buffer: isize::MAX as usize,
        collectives: None,
        max_row: 4096,
        overlaps: true,
        batches: false,
        max_lanes: 16,
        row_alignment: 1,
    }
}

/// Those that this process may use.
fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// One CPU device: a share of the host's cores, with memory of its own.
struct Cpu {
    target: Target,
    pool: Pool,
    /// The host reads and writes messages in it directly.
    arena: Block,
    /// Enough for any kernel that has been loaded.
    scratch: Block,
}

struct Executable {
    /// The kernels before each host step, and those after the last.
    segments: Vec<Vec<(Box<dyn Prepared>, Scratch)>>,
    buffers: Buffers<Buffer>,
    cursors: Vec<AtomicPtr<u8>>,
    weights: RefCell<Weights>,
    inputs: Vec<Range<usize>>,
    results: Vec<Range<usize>>,
}

impl Cpu {
    /// Starts a device whose `threads` include the calling one.
    fn open(instructions: InstructionSet, threads: usize) -> Result<Open<Self>, Error> {
        let threads = threads.max(1);
        let target = Target::new(instructions, threads);
        let pool = Pool::new(threads).map_err(Error::Thread)?;
        let cpu = Self { target, pool, arena: Block::zeroed(0)?, scratch: Block::zeroed(0)? };
        Ok(Open::new(cpu, capabilities()))
    }
}

#[allow(unsafe_code)]
impl Backend for Cpu {
    type Buffer = Buffer;
    type Executable = Executable;

    fn allocate(&mut self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::zeroed(bytes)
    }

    fn map(
        &mut self,
        buffer: &Buffer,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        // SAFETY: the buffer's other owners are programs of this device, which is borrowed.
        work(unsafe { &mut *buffer.bytes(&self.pool, access)? });
        Ok(())
    }

    fn lend(&mut self, buffer: &Buffer, loan: Option<Loan>) -> Result<bool, Error> {
        buffer.lend(&self.pool, loan)
    }

    fn load(
        &mut self,
        program: &Program,
        buffers: Buffers<Buffer>,
    ) -> Result<(Executable, Vec<HostStep>), Error> {
        let (mut segments, mut host_steps) = (vec![Vec::new()], Vec::new());
        let uses = Uses::of(program);
        for (origin, step) in program.steps.iter().enumerate() {
            let Step::Kernel(kernel) = step else {
                host_steps.push(HostStep { step: step.clone(), origin });
                segments.push(Vec::new());
                continue;
            };
            let has_weights =
                matches!(kernel, Kernel::Call(call) if uses.has_weights(call, &buffers));
            let weights = if has_weights { Weighted::Stored } else { Weighted::No };
            let kernel = prepare(kernel, Target { weights, ..self.target })?;
            let scratch = kernel.scratch();
            segments[host_steps.len()].push((kernel, scratch));
        }
        let needs =
            segments.iter().flatten().map(|(_, scratch)| scratch.total(self.target.threads));
        let grown =
            [self.scratch.grown(needs.max().unwrap_or(0))?, self.arena.grown(program.arena_bytes)?];
        for (block, grown) in [&mut self.scratch, &mut self.arena].into_iter().zip(grown) {
            if let Some(grown) = grown {
                *block = grown;
            }
        }
        let (inputs, results) = (program.inputs.clone(), program.results.clone());
        let packings = segments.iter().flatten().map(|(kernel, _)| kernel.packing().cloned());
        let weights = RefCell::new(Weights::new(uses, packings.collect()));
        let cursors = 0..program.kernels().map(Kernel::cursor_count).max().unwrap_or(0);
        let cursors = cursors.map(|_| AtomicPtr::default()).collect();
        Ok((Executable { segments, buffers, cursors, weights, inputs, results }, host_steps))
    }

    fn run(
        &mut self,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        let mut weights = program.weights.borrow_mut();
        // SAFETY: the program was checked against its buffers.
        let packed = unsafe { weights.provide(&self.pool, &program.buffers) }?;
        let mut packed = packed.iter();
        for (index, input) in program.inputs.iter().enumerate() {
            self.arena.bytes_mut()[input.clone()].copy_from_slice(host.input(index));
        }
        let (Self { pool, arena, scratch, .. }, mut bad_index) = (&*self, None);
        let memory = std::ptr::slice_from_raw_parts_mut(arena.start(), arena.len());
        for (segment, kernels) in program.segments.iter().enumerate() {
            // SAFETY: the arena stays until the next `load`, and the check has proved that kernels
            // keep off a transfer's bytes until it is waited for.
            let communicate = |step| unsafe { host.communicate(step, memory, bad_index.is_some()) };
            if segment.checked_sub(1).map(communicate).is_some_and(|flow| flow.is_break()) {
                return Ok(bad_index);
            }
            let _mode = FlushDenormals::enter();
            for ((kernel, layout), packed) in kernels.iter().zip(&mut packed) {
                if host.is_interrupted() {
                    continue;
                }
                let mut times = host.kernel_times();
                let (buffers, packed) = (&program.buffers, packed.upgrade());
                let context = Context {
                    pool,
                    arena,
                    buffers,
                    cursors: &program.cursors,
                    scratch: &AtomicPtr::new(scratch.start()),
                    layout: *layout,
                    packed: packed.as_deref(),
                };
                let since = times.is_some().then(Instant::now);
                // SAFETY: the kernel was checked against these blocks, and the scratch sized for
                // it. Blocks never shrink, and `&mut self` keeps other kernels away.
                bad_index = bad_index.or(unsafe { kernel.run(&context) }.err());
                times
                    .iter_mut()
                    .for_each(|times| times.extend(since.map(|since| since..Instant::now())));
            }
        }
        program
            .results
            .iter()
            .for_each(|result| host.result(&self.arena.bytes_mut()[result.clone()]));
        Ok(bad_index)
    }
}
