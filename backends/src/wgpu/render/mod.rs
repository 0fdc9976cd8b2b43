//! Turns kernels into WGSL. Nothing here needs a device.
//!
//! Lengths and strides are literals in the source. How a sum is divided depends on shapes alone, and
//! nothing is added atomically: that is why bits repeat.

mod attention;
mod experts;
mod fused;
mod indexed;
mod matmul;
mod matvec;
mod quantized;
mod scalar;
mod shader;
mod staging;
mod tensors;
mod text;
mod windows;

use hetr_graph::op::OpKind;
use hetr_graph::program::{
    Call, Claim, Epilogue, Fused, Instr, Kernel, Layout, Repeat, Storage, View,
};
use hetr_graph::{DType, Scalar, Unary};
use indexmap::IndexSet;

pub use self::fused::MAX_ROW;
pub use self::scalar::NOT_IN_F64;
use self::shader::{Shader, emit};
pub use self::tensors::{Page, Start};
use crate::Error;
use crate::backend::{INDICES, NUMBERS, kernel_for};
use crate::codegen::rewrite;
use crate::codegen::scratch::Scratch;

/// Positions have 32 bits. The spare one is for the last steps of loops, and for where a tensor starts.
const MAX_POSITION: usize = 1 << 31;

/// The most products of a dispatch or a submission. A driver resets a device whose submission takes
/// seconds, and a small GPU needs half a second for these.
pub const MAX_PRODUCTS: usize = if cfg!(test) { 1 << 18 } else { 1 << 36 };

type Render = fn(&mut Renderer, &Call);

/// The ops that have kernels of their own.
pub const KERNELS: &[(Claim, Render)] = {
    use DType::{BF16, F16, F32, I32, I64, U8, U64};
    use Layout::*;
    use OpKind::*;
    const fn attention(op: OpKind, halves: &'static [&'static [DType]]) -> Claim {
        Claim::new(op, &[F32]).low_precision(halves).rounds().bands().layout(LikeOperands)
    }
    let halves: &[&[DType]] = &[&[F16, F16], &[BF16, BF16]];
    let triples: &[&[DType]] = &[&[F16; 3], &[BF16; 3]];
    let matmul = Claim::new(Dot, &[F32]).low_precision(crate::codegen::MULTIPLICANDS).rounds();
    let convolution = Claim::new(Convolution, &[F32]).low_precision(halves).rounds().max_rank(6);
    &[
        (matmul.epilogue(&[Unary::Gelu]), Renderer::matmul),
        (Claim::new(Dot, &[I32, I64, U64]), Renderer::matmul),
        (convolution.epilogue(&[]), Renderer::convolution),
        (Claim::new(Pool, &[F32]).layout(Strided).max_rank(5), Renderer::pool),
        (Claim::new(PoolGrad, &[F32]).layout(Strided).max_rank(5), Renderer::pool),
        (Claim::new(Gather, DType::ALL), Renderer::gather),
        (Claim::new(Scatter, DType::ALL).layout(InPlace), Renderer::scatter),
        (Claim::new(ScatterAdd, NUMBERS), Renderer::scatter),
        (Claim::new(CheckIndex, INDICES), Renderer::check_index),
        (attention(Attention, triples), Renderer::attention),
        (attention(AttentionAt, triples), Renderer::attention),
        (attention(AttentionGrad, &[&[BF16; 5]]), Renderer::attention),
        (Claim::new(PagedAttention, &[F32]).layout(Dense), Renderer::paged_attention),
        (Claim::new(Dequantize, &[U8]).layout(Dense), Renderer::dequantize),
        (Claim::new(QuantizedMatmul, &[F32]).layout(Dense), Renderer::quantized_matmul),
        (Claim::new(Experts, &[F32]).layout(Dense), Renderer::experts),
    ]
};

/// What the source depends on besides the program.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The size of a binding, a power of two.
    pub page_bytes: usize,
    pub max_bindings: usize,
    /// The most workgroups along one axis of a dispatch.
    pub max_groups: usize,
    /// How often a thread may go round its loops.
    pub max_rounds: usize,
    /// How many threads can shuffle, which may be one.
    pub subgroup: usize,
    pub has_f16: bool,
    /// The rows and the columns of a large matmul's tiles, in units of 64.
    pub tile: [usize; 2],
}

/// All that makes a pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    text: String,
    /// Whether each binding is written.
    pub writes: Vec<bool>,
    /// How many words its arguments are. The first is zero.
    pub arguments: usize,
}

impl Source {
    pub fn wgsl(&self) -> String {
        text::complete(&self.text)
    }
}

#[derive(Debug)]
pub struct Dispatch {
    /// Its position in [`Renderer::bind_groups`].
    pub bind_group: usize,
    pub groups: [u32; 2],
    /// Those after the zero.
    pub arguments: Vec<Start>,
    /// The products that it adds up, if it is a matmul or the like.
    pub products: usize,
    /// The kernel of the program that it works for.
    pub kernel: Option<usize>,
}

#[derive(Debug)]
pub enum Command {
    Dispatch(Dispatch),
    /// A loop without its kernels, where its condition is, and its commands.
    Repeat(Box<Repeat>, Option<(Storage, Start)>, Vec<Command>),
}

/// Renders the kernels of one program, in order.
pub struct Renderer {
    target: Target,
    pub sources: IndexSet<Source>,
    /// The position of a source, and a page for each of its bindings.
    pub bind_groups: IndexSet<(usize, Vec<Page>)>,
    pub room: Scratch,
    /// Whether a kernel so far writes the status.
    pub has_checks: bool,
    /// Whether a kernel so far depends on [`Target::tile`].
    pub uses_tile: bool,
    /// The loops around the present kernel, without their kernels.
    loops: Vec<Repeat>,
    /// Of the present kernel.
    number: Option<usize>,
    commands: Vec<Command>,
    /// What the device lacks for it.
    lack: Option<String>,
}

impl Renderer {
    /// For a program that uses this much of the arena itself.
    pub fn new(arena_bytes: usize, target: Target) -> Self {
        let (sources, bind_groups, loops, number, commands, lack) = Default::default();
        let (room, has_checks, uses_tile) = (Scratch::after(arena_bytes), false, false);
        Self {
            target,
            sources,
            bind_groups,
            room,
            has_checks,
            uses_tile,
            loops,
            number,
            commands,
            lack,
        }
    }

    /// The commands of a kernel that has passed [`crate::check`], and has this number in the program.
    pub fn kernel(
        &mut self,
        kernel: &Kernel,
        number: Option<usize>,
    ) -> Result<Vec<Command>, Error> {
        self.number = number;
        self.render(kernel);
        let commands = std::mem::take(&mut self.commands);
        self.lack.take().map_or(Ok(commands), |what| Err(Error::Lacks(what)))
    }

    fn render(&mut self, kernel: &Kernel) {
        match kernel {
            Kernel::Fused(kernel) => self.fused(kernel),
            Kernel::Call(call) => kernel_for(KERNELS, call)(self, call),
            Kernel::Repeat(lanes) => {
                lanes.iter().filter(|lane| lane.rounds > 0).for_each(|lane| self.repeat(lane))
            }
        }
        self.room.reset();
    }

    fn repeat(&mut self, lane: &Repeat) {
        let condition =
            lane.condition.as_ref().map(|view| Start::of(view.storage, view.offset, &self.loops));
        let before = self.commands.len();
        self.loops.push(Repeat { kernels: Vec::new(), ..lane.clone() });
        lane.kernels.iter().for_each(|kernel| self.render(kernel));
        let (repeat, commands) =
            (self.loops.pop().expect("it was pushed"), self.commands.split_off(before));
        let condition = condition.map(|(storage, start, _)| (storage, start));
        self.commands.push(Command::Repeat(repeat.into(), condition, commands));
    }

    fn shader(&self) -> Shader {
        Shader::new(self.target.subgroup)
    }

    /// Has so many workgroups call the function `entry`.
    fn dispatch(&mut self, shader: Shader, entry: &str, groups: usize) {
        self.dispatch_with(shader, entry, groups, &[]);
    }

    /// The same with some `numbers`, which it reads as `arguments.a0` and so on.
    fn dispatch_with(&mut self, mut shader: Shader, entry: &str, groups: usize, numbers: &[usize]) {
        let Target { page_bytes, max_bindings, max_groups, max_rounds, has_f16, .. } = self.target;
        let pieces = shader.products.div_ceil(MAX_PRODUCTS).clamp(1, groups);
        let (each, piece) = (groups.div_ceil(pieces), (pieces > 1).then_some(numbers.len()));
        let mut arguments = Vec::from_iter(numbers.iter().copied().chain(piece).map(Start::fixed));
        let bound = shader.tensors.bind(page_bytes, &self.loops, &mut arguments);
        let (down, megabytes) = (each.div_ceil(max_groups), page_bytes >> 20);
        let lack = if shader.largest.max(bound.largest).max(groups) >= MAX_POSITION
            || down > max_groups
        {
            Some("kernel for tensors of 2^31 elements or more".into())
        } else if bound.bindings.len() > max_bindings {
            Some(format!(
                "room for one kernel's tensors in its {max_bindings} bindings of {megabytes} MiB"
            ))
        } else {
            (shader.rounds > max_rounds)
                .then(|| format!("loops of more than {max_rounds} rounds, which a kernel needs"))
        };
        if lack.is_some() {
            self.lack = lack;
            return;
        }

        let (across, count) = (each.div_ceil(down), 1 + arguments.len());
        let members = String::from_iter((0..arguments.len()).map(|at| format!(", a{at}: u32")));
        shader.flags([("HAS_F16", has_f16)]);
        emit!(shader, "struct Arguments {{ zero: u32{members} }}");
        emit!(shader, "var<immediate> arguments: Arguments;");
        emit!(
            shader,
            "@compute @workgroup_size(THREADS) fn main(@builtin(workgroup_id) place: vec3<u32>, \
             @builtin(local_invocation_index) own: u32) {{"
        );
        emit!(
            shader,
            "group = place.x{};",
            if down > 1 { format!(" + place.y * {across}u") } else { String::new() }
        );
        emit!(shader, "thread = own;");
        if across * down > each {
            emit!(shader, "if group >= {each}u {{ return; }}");
        }
        if let Some(at) = piece {
            emit!(shader, "group += arguments.a{at};");
            emit!(shader, "if group >= {groups}u {{ return; }}");
        }
        emit!(shader, "{entry}();");
        emit!(shader, "}}");
        let (pages, writes) = bound.bindings.into_iter().unzip();
        let text = shader.text + &String::from_iter(shader.helpers) + &bound.text;
        let (source, _) = self.sources.insert_full(Source { text, writes, arguments: count });
        let (bind_group, _) = self.bind_groups.insert_full((source, pages));
        for first in (0..groups).step_by(each) {
            piece.into_iter().for_each(|at| arguments[at] = Start::fixed(first));
            self.commands.push(Command::Dispatch(Dispatch {
                bind_group,
                groups: [across as u32, down as u32],
                arguments: arguments.clone(),
                products: shader.products / pieces,
                kernel: self.number,
            }));
        }
    }

    fn fill(&mut self, shape: &[usize], value: f64, to: &View) {
        self.fused(&Fused::writing(shape, Instr::Constant(Scalar::Float(value)), to));
    }

    /// Writes `from` to `to`, which may be the same, with the epilogue applied.
    fn finish(&mut self, shape: &[usize], from: &View, epilogue: &Epilogue, to: &View) {
        rewrite::finishing(shape, from, epilogue, to).iter().for_each(|map| self.fused(map));
    }

    fn copy(&mut self, shape: &[usize], from: &View, to: &View) {
        self.finish(shape, from, &Epilogue::default(), to);
    }
}
