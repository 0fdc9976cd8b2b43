//! The CPU back end.
//!
//! `load` does all checking, planning and allocating; `advance` only follows the plan. A result
//! depends on the kernel and the instruction set, never on the number of threads or their timing.

mod attention;
mod convolution;
mod element;
mod float_mode;
mod fused;
mod indexed;
mod kernel;
mod matmul;
mod matrix;
mod memory;
pub mod peak;
mod pool;
mod pooling;
mod simd;
mod sort;
#[cfg(test)]
pub mod tests;
mod window;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hetr_graph::DType;
use hetr_graph::op::OpKind;
use hetr_graph::program::{
    BadIndex, Call, Capabilities, Claim, Kernel, Layout, Program, Step, VariableSlot,
};

use self::float_mode::FlushDenormals;
use self::kernel::{Context, Prepared, Scratch, Target};
use self::memory::Block;
use self::pool::Pool;
pub use self::simd::InstructionSet;
use crate::{Access, Backend, Error, INDICES, Itinerary, NUMBERS, Pause, check, kernel_for};

type Prepare = fn(&Call, Target) -> Box<dyn Prepared>;

/// The ops that have a kernel of their own.
const KERNELS: &[(Claim, Prepare)] = {
    use DType::{BF16, F16, F32, I8};
    use Layout::*;
    use OpKind::*;
    let weights: &[&[DType]] =
        &[&[F32, F16], &[F32, BF16], &[F32, I8], &[F16, F32], &[BF16, F32], &[I8, F32]];
    &[
        (Claim::new(Dot, &[F32]).low_precision(weights), matmul::prepare),
        (Claim::new(Dot, NUMBERS), matmul::prepare),
        (Claim::new(Gather, DType::ALL), indexed::gather),
        (Claim::new(Scatter, DType::ALL).layout(InPlace), indexed::scatter),
        (Claim::new(ScatterAdd, NUMBERS), indexed::scatter_add),
        (Claim::new(CheckIndex, INDICES), indexed::check),
        (Claim::new(Attention, &[F32]).layout(LikeOperands), attention::forward),
        (Claim::new(AttentionAt, &[F32]).layout(LikeOperands), attention::forward),
        (Claim::new(AttentionGrad, &[F32]).layout(LikeOperands), attention::backward),
        (
            Claim::new(Convolution, &[F32]).layout(Strided).max_rank(6).epilogue(),
            convolution::prepare,
        ),
        (Claim::new(Pool, &[F32]).layout(ContiguousRows).max_rank(5), pooling::prepare),
        (Claim::new(PoolGrad, &[F32]).layout(ContiguousRows).max_rank(5), pooling::prepare),
        (Claim::new(TopK, NUMBERS), sort::prepare),
    ]
};

/// What the CPU back end can do, on any machine.
pub fn capabilities() -> Capabilities {
    let claims = KERNELS.iter().map(|(claim, _)| *claim).collect();
    Capabilities { claims, max_row: 4096, overlaps: true }
}

/// One CPU device: a share of the host's cores, with memory of its own.
pub struct Cpu {
    target: Target,
    pool: Pool,
    arena: Block,
    /// Enough for any kernel that has been loaded.
    scratch: Block,
    variables: HashMap<String, Arc<Block>>,
    programs: HashMap<u64, Loaded>,
    /// The first of the present call.
    bad_index: Option<BadIndex>,
    /// The time of each kernel that has run since timing began.
    times: Option<Vec<Range<Instant>>>,
}

struct Loaded {
    /// One for each step; `None` where the step is not a kernel.
    kernels: Vec<Option<(Box<dyn Prepared>, Scratch)>>,
    /// For each stop, the steps between the previous one and it.
    legs: Vec<Range<usize>>,
    constants: Vec<Block>,
    variables: Vec<Arc<Block>>,
}

impl Cpu {
    /// Starts a device whose `threads` include the calling one.
    pub fn new(instructions: InstructionSet, threads: usize) -> Result<Self, Error> {
        let threads = threads.max(1);
        Ok(Self {
            target: Target { instructions, threads },
            pool: Pool::new(threads).map_err(Error::Thread)?,
            arena: Block::zeroed(0)?,
            scratch: Block::zeroed(0)?,
            variables: HashMap::new(),
            programs: HashMap::new(),
            bad_index: None,
            times: None,
        })
    }

    /// Runs the kernels at these `steps` of a loaded program, and returns the first bad index.
    #[allow(unsafe_code)]
    fn run(&mut self, id: u64, steps: Range<usize>) -> Option<BadIndex> {
        let program = self.programs.get(&id).expect("the program is loaded");
        let (_mode, mut bad_index) = (FlushDenormals::enter(), None);
        for (kernel, layout) in program.kernels[steps].iter().flatten() {
            let context = Context {
                pool: &self.pool,
                arena: &self.arena,
                constants: &program.constants,
                variables: &program.variables,
                scratch: &self.scratch,
                layout: *layout,
            };
            let since = self.times.is_some().then(Instant::now);
            // SAFETY: `load` checked the kernel against these blocks and sized the scratch for it.
            // Blocks never shrink, `&mut self` keeps other kernels away, and `load` checked that no
            // transfer that is under way uses the same bytes.
            bad_index = bad_index.or(unsafe { kernel.run(&context) }.err());
            self.times
                .iter_mut()
                .for_each(|times| times.extend(since.map(|it| it..Instant::now())));
        }
        bad_index
    }

    #[cfg(test)]
    fn arena(&mut self) -> &mut [u8] {
        self.arena.bytes_mut()
    }

    #[allow(unsafe_code)]
    fn variable(&mut self, slot: &VariableSlot) -> Result<&mut [u8], Error> {
        let block = variable(&mut self.variables, slot)?;
        // SAFETY: the block's other owners are programs of this device, which the slice borrows.
        Ok(unsafe { std::slice::from_raw_parts_mut(block.start(), slot.bytes) })
    }
}

impl Backend for Cpu {
    fn load(&mut self, id: u64, program: &Program) -> Result<Itinerary, Error> {
        check::program(program, &capabilities())?;
        let kernels: Vec<_> = (program.steps.iter())
            .map(|step| match step {
                Step::Kernel(kernel) => {
                    let kernel = prepare(kernel, self.target);
                    let scratch = kernel.scratch();
                    Some((kernel, scratch))
                }
                _ => None,
            })
            .collect();
        let scratch = kernels.iter().flatten().map(|(_, it)| it.total(self.target.threads));

        // Everything that can fail comes before the first change.
        let scratch = self.scratch.grown(scratch.max().unwrap_or(0))?;
        let arena = self.arena.grown(program.arena_bytes)?;
        let constants = program.constants.iter().map(|data| Block::copy_of(data));
        let constants = constants.collect::<Result<_, _>>()?;
        let mut known = self.variables.clone();
        let variables = program.variables.iter().map(|slot| variable(&mut known, slot).cloned());
        let variables = variables.collect::<Result<_, _>>()?;

        for (block, grown) in [(&mut self.scratch, scratch), (&mut self.arena, arena)] {
            if let Some(grown) = grown {
                *block = grown;
            }
        }
        self.variables = known;
        let (mut legs, mut meetings, mut start) = (Vec::from([Range::default()]), Vec::new(), 0);
        for (at, step) in program.steps.iter().enumerate().filter(|(at, _)| kernels[*at].is_none())
        {
            legs.push(std::mem::replace(&mut start, at + 1)..at);
            meetings.push(step.clone());
        }
        legs.push(start..kernels.len());
        self.programs.insert(id, Loaded { kernels, legs, constants, variables });
        let (inputs, results) = (program.inputs.clone(), program.results.clone());
        let labels = meetings.iter().scan(0, |next, step| {
            Some(std::mem::replace(next, *next + usize::from(!matches!(step, Step::Wait { .. }))))
        });
        Ok(Itinerary { inputs, labels: labels.collect(), meetings, results })
    }

    fn unload(&mut self, id: u64) {
        self.programs.remove(&id);
    }

    fn time_kernels(&mut self, on: bool) -> Vec<Range<Instant>> {
        std::mem::replace(&mut self.times, on.then(Vec::new)).unwrap_or_default()
    }

    /// The host works in the arena itself.
    fn advance(&mut self, id: u64, stop: usize) -> Result<Pause<'_>, Error> {
        self.advance_beside(id, stop)?;
        Ok(Pause { memory: self.arena.bytes_mut(), bad_index: self.bad_index })
    }

    fn advance_beside(&mut self, id: u64, stop: usize) -> Result<*mut [u8], Error> {
        let found = self.run(id, self.programs[&id].legs[stop].clone());
        self.bad_index = self.bad_index.filter(|_| stop > 0).or(found);
        Ok(std::ptr::slice_from_raw_parts_mut(self.arena.start(), self.arena.len()))
    }

    fn variable(
        &mut self,
        slot: &VariableSlot,
        _: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        self.variable(slot).map(work)
    }
}

/// The block of `slot`, which is added to `known` if it is new.
fn variable<'a>(
    known: &'a mut HashMap<String, Arc<Block>>,
    VariableSlot { name, bytes }: &VariableSlot,
) -> Result<&'a Arc<Block>, Error> {
    if !known.contains_key(name) {
        known.insert(name.clone(), Arc::new(Block::zeroed(*bytes)?));
    }
    let block = &known[name];
    if block.len() != *bytes {
        return Err(Error::variable_size(name, block.len(), *bytes));
    }
    Ok(block)
}

fn prepare(kernel: &Kernel, target: Target) -> Box<dyn Prepared> {
    match kernel {
        Kernel::Fused(kernel) => fused::prepare(kernel, target),
        Kernel::Call(call) => kernel_for(KERNELS, call)(call, target),
    }
}
