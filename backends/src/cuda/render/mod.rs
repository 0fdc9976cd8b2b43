//! Turns kernels into CUDA C++ and calls of cuBLAS. Nothing here needs a GPU.
//!
//! Lengths and strides are literals in the source, and addresses are arguments, so equal layers
//! share their code. How work is divided depends on shapes alone, and nothing is added atomically:
//! that is why bits repeat.

mod attention;
mod function;
mod fused;
mod indexed;
mod matmul;
mod scalar;

use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::op::OpKind;
use hetr_graph::program::{Call, Claim, Fused, Instr, Kernel, Layout, Storage, View};
use indexmap::IndexSet;

use self::function::Function;
pub use self::fused::MAX_ROW;
pub use self::matmul::Gemm;
#[cfg(test)]
pub use self::matmul::Operand;
use crate::backend::{INDICES, NUMBERS, kernel_for};

const PRELUDE: &str = include_str!("prelude.cuh");

/// Modules are compiled side by side, and each pays for the prelude.
const FUNCTIONS_PER_MODULE: usize = 24;

/// The threads of a block, where the work does not ask for another number.
const THREADS: usize = 256;

/// What cuBLAS likes its matrices to be aligned to.
const SCRATCH_ALIGNMENT: usize = 256;

type Render = fn(&mut Renderer, &Call);

/// The ops that have kernels of their own.
pub const KERNELS: &[(Claim, Render)] = {
    use DType::{BF16, F16, F32, F64};
    use Layout::*;
    use OpKind::*;
    &[
        (Claim::new(Dot, &[F32]).low_precision(&[&[F16, F16], &[BF16, BF16]]), Renderer::matmul),
        (Claim::new(Dot, NUMBERS), Renderer::matmul),
        (Claim::new(Gather, DType::ALL), Renderer::gather),
        (Claim::new(Scatter, DType::ALL).layout(InPlace), Renderer::scatter),
        (Claim::new(ScatterAdd, NUMBERS), Renderer::scatter_add),
        (Claim::new(CheckIndex, INDICES), Renderer::check_index),
        (Claim::new(Attention, &[F32, F64]).layout(LikeOperands), Renderer::attention),
        (Claim::new(AttentionGrad, &[F32, F64]).layout(LikeOperands), Renderer::attention_grad),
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
pub enum Command {
    Launch {
        /// Counted through all modules.
        function: usize,
        /// The number of blocks, and of threads in each.
        grid: [usize; 2],
        arguments: Vec<Argument>,
    },
    Gemm(Gemm),
}

/// The source of one module, and the names of its functions.
pub struct Source {
    pub text: String,
    pub names: Vec<String>,
}

/// Renders the kernels of one program, in order.
pub struct Renderer {
    /// The text of each function, around its name.
    functions: IndexSet<[String; 2]>,
    pub commands: Vec<Command>,
    /// What the present kernel has taken of the end of the arena.
    scratch: Range<usize>,
    /// The size of the arena, with the scratch of any kernel so far.
    pub arena_bytes: usize,
    /// Two i64 in the arena: the first check that failed, or -1, and the index that it refused.
    pub status: Range<usize>,
    /// Whether a kernel so far writes the status.
    pub has_checks: bool,
}

impl Renderer {
    /// For a program that uses this much of the arena itself.
    pub fn new(arena_bytes: usize) -> Self {
        let start = arena_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        let end = start + SCRATCH_ALIGNMENT;
        Self {
            functions: IndexSet::new(),
            commands: Vec::new(),
            scratch: end..end,
            arena_bytes: end,
            status: start..start + 2 * size_of::<i64>(),
            has_checks: false,
        }
    }

    /// Adds the commands of a kernel that has passed [`crate::check`].
    pub fn kernel(&mut self, kernel: &Kernel) {
        self.scratch.end = self.scratch.start;
        match kernel {
            Kernel::Fused(kernel) => self.fused(kernel),
            Kernel::Call(call) => kernel_for(KERNELS, call)(self, call),
        }
    }

    pub fn sources(&self) -> Vec<Source> {
        modules(&self.functions.iter().collect::<Vec<_>>())
    }

    /// Runs `function` on at least `count` threads, in blocks of `threads`.
    fn launch(&mut self, function: Function, count: usize, threads: usize) {
        let (text, arguments) = function.finish(count, threads);
        let (function, _) = self.functions.insert_full(text);
        let grid = [count.div_ceil(threads), threads];
        self.commands.push(Command::Launch { function, grid, arguments });
    }

    /// A row-major tensor that lasts until the end of the present kernel.
    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let offset = self.scratch.end;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        self.scratch.end += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        self.arena_bytes = self.arena_bytes.max(self.scratch.end);
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        View { storage: Storage::Arena, offset, dtype, strides }
    }

    /// Writes a load or a constant to all of `to`.
    fn write(&mut self, shape: &[usize], instr: Instr, to: &View) {
        self.fused(&Fused::writing(shape, instr, to));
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
