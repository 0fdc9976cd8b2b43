//! Turns kernels into CUDA C++ and calls of NVIDIA's libraries. Nothing here needs a GPU.
//!
//! Lengths and strides are literals in the source, and addresses are arguments, so equal layers
//! share their code. How work is divided depends on shapes alone, and nothing is added atomically:
//! that is why bits repeat.

mod attention;
mod batch;
mod convolution;
mod epilogue;
mod function;
mod fused;
mod indexed;
mod matmul;
mod matvec;
mod pool;
mod problem;
mod quantized;
mod scalar;
mod scratch;
mod tiled;

use hetr_graph::op::OpKind;
use hetr_graph::program::{Call, Claim, Fused, Instr, Kernel, Layout, Repeat, Storage, View};
use hetr_graph::{DType, Op, Scalar, Unary};
use indexmap::{IndexMap, IndexSet};

pub use self::batch::Rendered;
use self::batch::{Class, Work};
use self::function::Function;
pub use self::fused::MAX_ROW;
pub use self::problem::{Activation, Convolution, Gemm, Libraries, Matrices, Problem};
use crate::backend::{INDICES, NUMBERS, kernel_for};
use crate::codegen::THREADS;
use crate::codegen::footprint::Footprint;
use crate::codegen::scratch::Scratch;

const PRELUDE: &str = concat!(
    include_str!("prelude.cuh"),
    include_str!("matmul.cuh"),
    include_str!("attention/scores.cuh"),
    include_str!("quantized/blocks.cuh"),
    include_str!("tensor_cores.cuh"),
    include_str!("attention/flash.cuh"),
);

/// Modules are compiled side by side, and each pays for the prelude.
const FUNCTIONS_PER_MODULE: usize = 24;

/// The first architecture whose tensor cores take bf16.
const AMPERE: u32 = 80;

type Render = fn(&mut Renderer, &Call);

/// The ops that have kernels of their own.
pub const KERNELS: &[(Claim, Render)] = {
    use DType::{BF16, F16, F32, F64, U8};
    use Layout::*;
    use OpKind::{
        Attention, AttentionAt, AttentionGrad, CheckIndex, Dequantize, Dot, Experts, Gather,
        PagedAttention, Pool, PoolGrad, QuantizedMatmul, Scatter, ScatterAdd,
    };
    const fn attention(op: OpKind, halves: &'static [&'static [DType]]) -> Claim {
        Claim::new(op, &[F32]).low_precision(halves).rounds().layout(LikeOperands)
    }
    let halves: &[&[DType]] = &[&[F16, F16], &[BF16, BF16]];
    let triples: &[&[DType]] = &[&[F16; 3], &[BF16; 3]];
    let matmul = Claim::new(Dot, &[F32]).low_precision(crate::codegen::MULTIPLICANDS).rounds();
    let convolution = Claim::new(OpKind::Convolution, &[F32]).low_precision(halves).rounds();
    &[
        (matmul.epilogue(&[Unary::Gelu]), |to, call| to.matmul(call)),
        (Claim::new(Dot, NUMBERS), |to, call| to.matmul(call)),
        (convolution.max_rank(6).epilogue(&[]), |to, call| to.convolution(call)),
        (Claim::new(Pool, &[F32]).layout(Strided).max_rank(5), |to, call| to.pool(call)),
        (Claim::new(PoolGrad, &[F32]).layout(Strided).max_rank(5), |to, call| to.pool(call)),
        (Claim::new(Gather, DType::ALL), |to, call| to.gather(call)),
        (Claim::new(Scatter, DType::ALL).layout(InPlace), |to, call| to.scatter(call)),
        (Claim::new(ScatterAdd, NUMBERS), |to, call| to.scatter_add(call)),
        (Claim::new(CheckIndex, INDICES), |to, call| to.check_index(call)),
        (attention(Attention, triples), |to, call| to.attention(call)),
        (attention(AttentionAt, triples), |to, call| to.attention(call)),
        (attention(AttentionGrad, &[&[BF16; 5]]), |to, call| to.attention(call)),
        (Claim::new(Attention, &[F64]).layout(LikeOperands), |to, call| to.attention(call)),
        (Claim::new(AttentionGrad, &[F64]).layout(LikeOperands), |to, call| to.attention(call)),
        (Claim::new(PagedAttention, &[F32]).layout(Dense), |to, call| to.paged_attention(call)),
        (Claim::new(Dequantize, &[U8]).layout(Dense), |to, call| to.dequantize(call)),
        (Claim::new(QuantizedMatmul, &[F32]).layout(Dense), |to, call| to.quantized_matmul(call)),
        (Claim::new(Experts, &[F32]).layout(Dense), |to, call| to.experts(call)),
    ]
};

/// A place in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub Storage, pub usize);

impl From<&View> for Address {
    fn from(view: &View) -> Self {
        Self(view.storage, view.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    Address(Address),
    Number(usize),
}

/// What is put on a stream.
#[derive(Debug)]
pub struct Command {
    pub action: Action,
    /// The kernels of the program that it works for, each with its part of the work.
    pub kernels: Vec<(usize, f32)>,
}

impl Command {
    /// Whether the host must look at the GPU's memory to carry it out.
    pub fn is_conditional(&self) -> bool {
        let Action::Repeat(repeat, commands) = &self.action else { return false };
        repeat.condition.is_some() || commands.iter().any(Self::is_conditional)
    }

    /// How many launches it makes at most.
    pub fn launches(&self) -> usize {
        let Action::Repeat(repeat, commands) = &self.action else { return 1 };
        commands
            .iter()
            .map(Self::launches)
            .fold(0, usize::saturating_add)
            .saturating_mul(repeat.rounds)
    }
}

#[derive(Debug)]
pub enum Action {
    Launch {
        /// Counted through all modules.
        function: usize,
        /// The number of blocks, and of threads in each.
        grid: [usize; 2],
        arguments: Vec<Argument>,
    },
    Library(LibraryCall),
    /// A loop without its kernels, and their commands.
    Repeat(Box<Repeat>, Vec<Command>),
}

/// A [`Problem`] for one of NVIDIA's libraries, on these tensors.
#[derive(Debug)]
pub struct LibraryCall {
    /// As [`Libraries::plan`] gave it.
    pub plan: usize,
    pub tensors: Vec<Address>,
    pub workspace: Address,
}

/// The source of one module, and the names of its functions.
pub struct Source {
    pub text: String,
    pub names: Vec<String>,
}

/// Renders the kernels of one program, in order.
pub struct Renderer<'a> {
    /// Such as 90 for `sm_90`.
    architecture: u32,
    libraries: &'a mut dyn Libraries,
    /// What the libraries have answered.
    plans: IndexMap<Problem, Option<[usize; 2]>>,
    /// The text of each function, around its name.
    functions: IndexSet<[String; 2]>,
    /// Of the present kernel.
    work: Vec<Work>,
    pub room: Scratch,
    /// Whether the present kernel must do nothing after a bad index.
    is_guarded: bool,
    /// Whether a kernel so far writes the status.
    pub has_checks: bool,
    /// Whether kernels that write variables look at the status first.
    pub guards: bool,
}

impl<'a> Renderer<'a> {
    /// For a program that uses this much of the arena itself.
    pub fn new(arena_bytes: usize, architecture: u32, libraries: &'a mut dyn Libraries) -> Self {
        Self {
            architecture,
            libraries,
            plans: IndexMap::new(),
            functions: IndexSet::new(),
            work: Vec::new(),
            room: Scratch::after(arena_bytes),
            is_guarded: false,
            has_checks: false,
            guards: false,
        }
    }

    /// Whether `kernel` can be made to skip its writes to variables. A library's cannot, nor a loop.
    pub fn can_guard(kernel: &Kernel) -> bool {
        let is_plain = match kernel {
            Kernel::Fused(_) => true,
            Kernel::Call(call) => call.op.rules().multiplicands() == 0,
            Kernel::Repeat(_) => false,
        };
        is_plain || !Footprint::of(kernel).writes_variables()
    }

    /// The work of a kernel that has passed [`crate::check`], which has this number in the program.
    pub fn kernel(&mut self, kernel: &Kernel, number: Option<usize>) -> Rendered {
        let mut footprint = Footprint::of(kernel);
        self.room.reset();
        self.is_guarded = self.guards && self.has_checks && footprint.writes_variables();
        let checks = matches!(kernel, Kernel::Call(call) if matches!(call.op, Op::CheckIndex(_)));
        if checks || self.is_guarded {
            footprint.add(Storage::Arena, self.room.status.clone(), checks);
        }
        match kernel {
            Kernel::Fused(kernel) => self.fused(kernel),
            Kernel::Call(call) => kernel_for(KERNELS, call)(self, call),
            Kernel::Repeat(lanes) => {
                let mut lane = |lane: &Repeat| {
                    let kernels =
                        lane.kernels.iter().map(|kernel| self.kernel(kernel, None)).collect();
                    let repeat = Box::new(Repeat { kernels: Vec::new(), ..lane.clone() });
                    Work::Other(Action::Repeat(repeat, self.commands(kernels)))
                };
                self.work = lanes.iter().map(&mut lane).collect();
            }
        }
        let (work, uses_scratch) = (std::mem::take(&mut self.work), !self.room.taken.is_empty());
        Rendered { work, footprint, uses_scratch, number }
    }

    pub fn sources(&self) -> Vec<Source> {
        modules(&self.functions.iter().collect::<Vec<_>>())
    }

    /// Runs `function` on at least `count` threads, in blocks of `threads`.
    fn launch(&mut self, function: Function, count: usize, threads: usize) {
        self.launch_as(None, function, count, threads);
    }

    /// The same, maybe in one launch with others of its `class`.
    fn launch_as(
        &mut self,
        class: Option<Class>,
        mut function: Function,
        count: usize,
        threads: usize,
    ) {
        if self.is_guarded {
            let status = function.pointer(&self.room.status_view());
            function.guard(&format!("{status}[0] >= 0"));
        }
        self.work.push(Work::Launch(function.finish(count, threads), class));
    }

    /// The library's plan for `problem` and the bytes of its workspace, if it has one.
    fn plan(&mut self, problem: Problem) -> Option<[usize; 2]> {
        *self.plans.entry(problem).or_insert_with_key(|problem| self.libraries.plan(problem))
    }

    fn call_library(&mut self, [plan, workspace_bytes]: [usize; 2], tensors: Vec<Address>) {
        // The next call may have the same workspace.
        let workspace = Address(Storage::Arena, self.room.taken.end);
        self.room.arena_bytes = self.room.arena_bytes.max(self.room.taken.end + workspace_bytes);
        self.work.push(Work::Other(Action::Library(LibraryCall { plan, tensors, workspace })));
    }

    /// Writes a load or a constant to all of `to`.
    fn write(&mut self, shape: &[usize], instr: Instr, to: &View) {
        self.fused(&Fused::writing(shape, instr, to));
    }

    fn clear(&mut self, shape: &[usize], view: &View) {
        self.write(shape, Instr::Constant(Scalar::Int(0)), view);
    }
}

/// Each function is the text around its name.
pub fn modules(functions: &[&[String; 2]]) -> Vec<Source> {
    let module = |functions: &[&[String; 2]]| {
        let names: Vec<_> = (0..functions.len()).map(|at| format!("hetr_{at}")).collect();
        let texts = functions.iter().zip(&names).map(|(around, name)| around.join(name));
        Source { text: texts.fold(PRELUDE.to_owned(), |all, text| all + &text), names }
    };
    functions.chunks(FUNCTIONS_PER_MODULE).map(module).collect()
}

/// The reverse of [`modules`], for one of them.
#[cfg(test)]
pub fn functions_in(source: &str) -> impl Iterator<Item = [String; 2]> {
    let (_, functions) = source.split_once(PRELUDE).expect("the cache is of this version");
    functions.split("\nextern").skip(1).map(|function| {
        let (head, rest) = function.split_once("hetr_").expect("a function has a name");
        [format!("\nextern{head}"), rest.trim_start_matches(char::is_numeric).into()]
    })
}
