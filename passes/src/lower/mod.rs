//! Lowering: from one device's module to its program. It knows a back end only by its
//! [`Capabilities`].

mod arena;
mod call;
mod cheap;
mod decompose;
mod epilogue;
mod fuse;
mod fused;
mod layout;
mod loops;
mod matmul;
mod memory;
mod nest;
mod pad;
mod rounding;
mod steps;
mod unpool;
mod waits;

use hetr_graph::program::{Capabilities, Operand, Program};
use hetr_graph::{Device, Module, Region};

use crate::split::Local;

/// One device's part of a plan.
#[derive(Clone, Debug)]
pub struct Part {
    /// The device.
    pub device: Device,
    /// What it runs. Its results are those that [`results_on`](crate::Placed::results_on) lists.
    pub program: Program,
    /// How much of the arena is in use at each step.
    pub live_bytes: Vec<usize>,
    /// For each input of the program, the name of the fed array and the box of it.
    pub inputs: Vec<(String, Region)>,
    /// The number of ops before fusion.
    pub ops: usize,
    /// Roughly how many arithmetic operations they take.
    pub flops: u64,
}

/// Fuses ops into kernels and gives every value its place in memory. With `overlaps`, transfers
/// run beside kernels if the back end allows it.
pub fn lower(local: Local, capabilities: &Capabilities, overlaps: bool) -> Part {
    let Local { device, module } = local;
    let ops = module.nodes.len();
    let flops = module.nodes.iter().map(|node| node.op.rules().flops(&module.signature(node)));
    let flops = flops.fold(0, u64::saturating_add);
    let (program, live_bytes, inputs) = program(module, &[], capabilities, overlaps);
    Part { device, program, live_bytes, inputs, ops, flops }
}

/// The program, and the live bytes and inputs of its [`Part`]. The round of a loop has `parameters`,
/// which are its variables.
fn program(
    module: Module,
    parameters: &[Operand],
    capabilities: &Capabilities,
    overlaps: bool,
) -> (Program, Vec<usize>, Vec<(String, Region)>) {
    let module = decompose::decompose(unpool::hoist(module), capabilities);
    let (mut builder, inputs) =
        steps::build(&module, parameters, &fuse::fuse(&module, capabilities), capabilities);
    rounding::absorb(&mut builder, capabilities);
    epilogue::absorb(&mut builder, capabilities);
    nest::nest(&mut builder);
    pad::pad(&mut builder, capabilities);
    let (program, live_bytes) =
        memory::plan(builder, overlaps && capabilities.overlaps, capabilities.batches);
    (program, live_bytes, inputs)
}
