//! Turns nodes into steps, in order. Every buffer gets addresses of its own in a boundless arena,
//! which [`memory`](super::memory) then folds onto a real one.

use std::ops::Range;

use hetr_graph::op::{Message, Parameter};
use hetr_graph::program::{
    ALIGNMENT, Capabilities, Collective, Fused, Instr, Kernel, Operand, Program, Step, Storage,
    VariableSlot, View, dense_strides,
};
use hetr_graph::{Array, Module, Node, NodeId, Op, Phase, Region, Type};

use super::fuse::{Fusion, is_view};
use super::layout::{Source, advanced, is_dense};

/// A program before its memory is planned.
#[derive(Default)]
pub struct ProgramBuilder {
    pub program: Program,
    /// The addresses of each buffer, ascending.
    pub buffers: Vec<Range<usize>>,
    /// Each variable that is written, and the whole buffer that holds its new value.
    pub writes: Vec<(usize, View)>,
}

impl ProgramBuilder {
    /// The buffer that `address` lies in.
    pub fn buffer_at(&self, address: usize) -> usize {
        self.buffers.partition_point(|buffer| buffer.start <= address) - 1
    }

    /// How often each buffer is read or written.
    pub fn uses(&mut self) -> Vec<usize> {
        let mut steps = std::mem::take(&mut self.program.steps);
        let mut uses = vec![0; self.buffers.len()];
        let mut count = |address: usize| uses[self.buffer_at(address)] += 1;
        self.program.results.iter().for_each(|result| count(result.start));
        self.writes.iter().for_each(|(_, value)| count(value.offset));
        for step in &mut steps {
            step.visit(&mut |place, _| place.address().into_iter().for_each(&mut count));
        }
        self.program.steps = steps;
        uses
    }
}

pub(super) struct Lowering<'a> {
    pub module: &'a Module,
    pub capabilities: &'a Capabilities,
    pub builder: ProgramBuilder,
    /// `None` for a view that nothing has read yet, and for a value that stays inside its kernel.
    pub sources: Vec<Option<Source>>,
}

/// The steps of `module`, and which box of which array each input is.
pub fn build(
    module: &Module,
    parameters: &[Operand],
    fusion: &Fusion,
    capabilities: &Capabilities,
) -> (ProgramBuilder, Vec<(String, Region)>) {
    let mut lowering = Lowering {
        module,
        capabilities,
        builder: ProgramBuilder::default(),
        sources: vec![None; module.nodes.len()],
    };
    let slot = |Operand { shape, view }: &Operand| VariableSlot {
        name: String::new(),
        bytes: view.span(shape).len(),
    };
    lowering.builder.program.variables.extend(parameters.iter().map(slot));
    let mut inputs = Vec::new();
    for (id, node) in module.iter() {
        let siblings = &fusion.siblings[id.index()];
        match &node.op {
            Op::Input(input) => {
                let range = lowering.arrival(id);
                lowering.builder.program.inputs.push(range);
                inputs.push((input.name.clone(), input.region(&node.ty)));
            }
            Op::Variable(variable) => lowering.variable(id, &variable.name),
            &Op::Parameter(Parameter { position }) => {
                let (storage, own) =
                    (Storage::Variable(position), parameters[position].view.clone());
                lowering.define(id, &View { storage, offset: 0, ..own })
            }
            Op::Constant(constant) => lowering.constant(id, &constant.value),
            Op::Iota(iota) => {
                lowering.sources[id.index()] = Some(Source::Index { axis: 0, start: iota.start })
            }
            Op::Broadcast(_) | Op::Slice(_) | Op::Reshape(_) => {}
            Op::Elementwise(_) | Op::Reduce(_) => {
                fusion.groups[id.index()].iter().for_each(|group| lowering.fused(group, fusion));
            }
            Op::Dot(dot) => lowering.dot(id, dot),
            Op::Concat(concat) => lowering.concat(id, concat.axis),
            Op::Assign(_) => lowering.assign(node),
            Op::Message(Message::Commit { group }) => {
                lowering.communicate(Step::Commit { group: group.clone() }, id)
            }
            Op::Message(Message::Collective(collective)) => lowering.collective(id, collective),
            // It ran with the first of its siblings.
            _ if siblings.is_empty() => {}
            Op::Message(_) => lowering.exchange(siblings),
            Op::Loop(op) => lowering.repeat(op, siblings),
            _ => lowering.call(siblings),
        }
    }
    lowering.builder.program.results =
        module.results.iter().map(|&id| lowering.range(id)).collect();
    (lowering.builder, inputs)
}

fn dense(storage: Storage, offset: usize, ty: &Type) -> View {
    View { storage, offset, dtype: ty.dtype, strides: dense_strides(&ty.shape(), 0..ty.rank()) }
}

/// The kernel that writes `from` to `to`.
pub fn copy(shape: &[usize], from: Source, to: &View) -> Step {
    Step::Kernel(Kernel::Fused(Fused::writing(shape, from.into(), to)))
}

impl From<Source> for Instr {
    fn from(source: Source) -> Self {
        match source {
            Source::Memory(view) => Self::Load(view),
            Source::Constant(value) => Self::Constant(value),
            Source::Index { axis, start } => Self::Index { axis, start },
        }
    }
}

impl Lowering<'_> {
    pub fn run(&mut self, kernel: Kernel) {
        self.builder.program.steps.push(Step::Kernel(kernel));
    }

    pub fn define(&mut self, id: NodeId, view: &View) {
        self.sources[id.index()] = Some(Source::Memory(view.clone()));
    }

    fn variable(&mut self, id: NodeId, name: &str) {
        let (ty, slots) = (&self.module[id].ty, &mut self.builder.program.variables);
        slots.push(VariableSlot { name: name.to_owned(), bytes: ty.bytes() });
        let view = dense(Storage::Variable(slots.len() - 1), 0, ty);
        self.define(id, &view);
    }

    fn constant(&mut self, id: NodeId, value: &Array) {
        self.sources[id.index()] = Some(match value.scalars().next() {
            Some(only) if value.elements() == 1 => Source::Constant(only),
            _ => Source::Memory(dense(self.store_constant(value), 0, &self.module[id].ty)),
        });
    }

    fn store_constant(&mut self, value: &Array) -> Storage {
        self.builder.program.constants.push(value.bytes().to_vec().into());
        Storage::Constant(self.builder.program.constants.len() - 1)
    }

    fn allocate_range(&mut self, ty: &Type) -> (View, Range<usize>) {
        let buffers = &mut self.builder.buffers;
        // The gap keeps an empty buffer's address from being its neighbour's.
        let start = buffers.last().map_or(0, |last| (last.end + 1).next_multiple_of(ALIGNMENT));
        buffers.push(start..start + ty.bytes());
        (dense(Storage::Arena, start, ty), start..start + ty.bytes())
    }

    /// A new row-major buffer.
    pub fn allocate(&mut self, ty: &Type) -> View {
        self.allocate_range(ty).0
    }

    /// A new buffer whose axes lie in memory in `order`, outermost first.
    pub fn allocate_in_order(&mut self, ty: &Type, order: Vec<usize>) -> View {
        View { strides: dense_strides(&ty.shape(), order.into_iter()), ..self.allocate(ty) }
    }

    /// Writes `from`, the value of `id`, to `to`.
    pub fn copy(&mut self, id: NodeId, from: Source, to: &View) {
        let ty = &self.module[id].ty;
        if ty.elements() > 0 {
            self.builder.program.steps.push(copy(&ty.shape(), from, to));
        }
    }

    pub fn copied(&mut self, id: NodeId, from: Source) -> View {
        let to = self.allocate(&self.module[id].ty);
        self.copy(id, from, &to);
        to
    }

    /// How to get at `id`. Views are worked out when first read, since only then is the value under
    /// them sure to be in memory.
    pub fn source(&mut self, id: NodeId) -> Source {
        let (mut views, mut base) = (Vec::new(), id);
        while self.sources[base.index()].is_none() && is_view(&self.module[base].op) {
            views.push(base);
            base = self.module[base].inputs[0];
        }
        let mut source = self.sources[base.index()].clone().expect("operands are lowered first");
        for view in views.into_iter().rev() {
            let (node, from) = (&self.module[view], self.module[base].ty.shape());
            let viewed = source.viewed(node, &from);
            let viewed =
                viewed.or_else(|| Source::Memory(self.copied(base, source)).viewed(node, &from));
            (source, base) = (viewed.expect("a dense buffer takes any view"), view);
            self.sources[view.index()] = Some(source.clone());
        }
        source
    }

    /// `id` in memory, with any strides.
    pub fn view(&mut self, id: NodeId) -> View {
        let ty = &self.module[id].ty;
        match self.source(id) {
            Source::Memory(view) => view,
            Source::Constant(value) => {
                let storage = self.store_constant(&Array::scalar(ty.dtype, value));
                View { storage, offset: 0, dtype: ty.dtype, strides: vec![0; ty.rank()] }
            }
            index => self.copied(id, index),
        }
    }

    /// `id` in the arena, row-major, and if `whole` as all of one buffer.
    fn in_arena(&mut self, id: NodeId, whole: bool) -> View {
        let ty = &self.module[id].ty;
        match self.source(id) {
            Source::Memory(view)
                if view.storage == Storage::Arena
                    && is_dense(&ty.shape(), &view.strides)
                    && (!whole
                        || self.builder.buffers[self.builder.buffer_at(view.offset)].len()
                            == ty.bytes()) =>
            {
                view
            }
            source => self.copied(id, source),
        }
    }

    fn range(&mut self, id: NodeId) -> Range<usize> {
        let start = self.in_arena(id, false).offset;
        start..start + self.module[id].ty.bytes()
    }

    fn concat(&mut self, id: NodeId, axis: usize) {
        let node = &self.module[id];
        let (out, mut start) = (self.allocate(&node.ty), 0);
        for &part in &node.inputs {
            let source = self.source(part);
            self.copy(part, source, &advanced(out.clone(), axis, start));
            start += self.module[part].ty.dims[axis].len;
        }
        self.define(id, &out);
    }

    fn assign(&mut self, node: &Node) {
        if let Source::Memory(View { storage: Storage::Variable(slot), .. }) =
            self.source(node.inputs[0])
            && self.module[node.inputs[1]].ty.elements() > 0
        {
            let value = self.in_arena(node.inputs[1], true);
            self.builder.writes.push((slot, value));
        }
    }

    fn collective(&mut self, id: NodeId, collective: &Collective) {
        let (input, output) = (self.range(self.module[id].inputs[0]), self.arrival(id));
        self.communicate(Step::Collective { collective: collective.clone(), input, output }, id);
    }

    /// All the messages of one transfer.
    fn exchange(&mut self, messages: &[NodeId]) {
        let (mut sends, mut receives, mut sparse) = (Vec::new(), Vec::new(), None);
        for &id in messages {
            let node = &self.module[id];
            match &node.op {
                Op::Message(Message::Send { to, sparse: own, .. }) => {
                    sparse = *own;
                    sends.push((to.clone(), self.range(node.inputs[0])))
                }
                Op::Message(Message::Receive { from, sparse: own, .. }) => {
                    sparse = *own;
                    receives.push((from.clone(), self.arrival(id)))
                }
                _ => {}
            }
        }
        self.communicate(Step::Exchange { sends, receives, sparse }, messages[0]);
    }

    /// Adds a step that involves other devices, for the sake of `id`.
    fn communicate(&mut self, step: Step, id: NodeId) {
        let node = &self.module[id];
        let kind = match &step {
            Step::Collective { collective, .. } => collective.kind.name(),
            Step::Commit { .. } => "index check",
            _ => "transfer",
        };
        let pass = if node.origin.phase == Phase::Backward { " (backward)" } else { "" };
        let name = &self.module.source_op(node).name;
        self.builder.program.labels.push(format!("the {kind} of {name}{pass}"));
        self.builder.program.steps.push(step);
    }

    /// A buffer for a value that comes from outside.
    fn arrival(&mut self, id: NodeId) -> Range<usize> {
        let (view, range) = self.allocate_range(&self.module[id].ty);
        self.define(id, &view);
        range
    }
}
