//! The kernel of a loop. Its round is lowered like a call of its own, in which the operands are
//! variables: the state is updated in place, and what is stacked is assigned to its slice. The kernels
//! are then moved into the memory of the enclosing program.

use std::collections::HashMap;
use std::ops::Range;

use hetr_graph::op::{Assign, Loop, Output, Parameter};
use hetr_graph::program::{Cursor, Kernel, Operand, Program, Repeat, Step, Storage, View};
use hetr_graph::{DType, Dim, Module, Node, NodeId, Op, Type, apportion};

use super::layout::advanced;
use super::steps::Lowering;
use crate::simplify::absorb_casts;

/// Each lane reads all weights in each round, so they must fit a core's cache.
const MAX_SHARED_BYTES: usize = 512 << 10;
/// So many rows keep a core's multipliers busy.
const LANE_ROWS: usize = 6;
/// The addresses of so many cursors fill the cache lines that a core takes for itself.
const CURSORS_APART: usize = 16;

/// What a parameter of the round stands for.
enum Binding {
    Fixed(View),
    Moving(Cursor),
}

/// One lane's round, with only what some results need.
struct Round {
    module: Module,
    bindings: Vec<Binding>,
    /// As the round sees them.
    parameters: Vec<Operand>,
}

impl Round {
    fn parameter(&mut self, binding: Binding, like: &Node) -> NodeId {
        let view = match &binding {
            Binding::Fixed(view) => view.clone(),
            Binding::Moving(Cursor { slices: Operand { view, .. }, .. }) => {
                View { strides: view.strides[1..].into(), ..view.clone() }
            }
        };
        let op = Parameter { position: self.bindings.len() }.into();
        self.bindings.push(binding);
        self.parameters.push(Operand { shape: like.ty.shape(), view });
        self.module.push(Node { op, inputs: Vec::new(), ..like.clone() })
    }

    fn assign(&mut self, to: NodeId, value: NodeId) {
        let (op, origin) = (Assign {}.into(), self.module[value].origin);
        self.module.push(Node { op, inputs: vec![to, value], ty: Type::unit(), origin });
    }
}

/// A loop with the results that are read.
struct Looped<'a> {
    op: &'a Loop,
    operands: &'a [NodeId],
    results: Vec<(NodeId, Output)>,
    /// The nodes of the body that those need.
    needed: Vec<bool>,
    /// The memory of each part of the state and each stack that the lanes share.
    shared: HashMap<Output, View>,
}

/// A part of one factor, which has this length.
#[derive(Clone)]
struct Lane {
    factor: Option<usize>,
    part: Range<usize>,
    len: usize,
}

impl Lane {
    /// Which axis it cuts of a tensor with these `factors`, and to what.
    fn cut(&self, factors: &[Option<usize>], ty: &Type) -> Option<(usize, Range<usize>)> {
        let axis = factors.iter().position(|own| own.is_some() && *own == self.factor)?;
        let scale = ty.dims[axis].len / self.len;
        Some((axis, self.part.start * scale..self.part.end * scale))
    }

    fn of(&self, view: View, factors: &[Option<usize>], ty: &Type) -> Operand {
        match self.cut(factors, ty) {
            Some((axis, part)) => Operand {
                shape: ty.with_len(axis, part.len()).shape(),
                view: advanced(view, axis, part.start),
            },
            None => Operand { shape: ty.shape(), view },
        }
    }
}

impl Lowering<'_> {
    /// `results` are nodes of the loop `op` on the same operands.
    pub fn repeat(&mut self, op: &Loop, results: &[NodeId]) {
        let module = self.module;
        let output = |&id: &NodeId| match &module[id].op {
            Op::Loop(own) => (id, own.output),
            _ => unreachable!("the results are of one op"),
        };
        let (operands, results) =
            (&module[results[0]].inputs, Vec::from_iter(results.iter().map(output)));
        let condition = op.rounds.is_conditional.then_some(Output::Last(0));
        let needed = op.body.needed(results.iter().map(|result| result.1).chain(condition));
        let mut looped = Looped { op, operands, results, needed, shared: HashMap::new() };
        let mut lanes: Vec<Repeat> = Vec::new();
        for lane in self.lanes(&looped) {
            let round = self.round(&mut looped, &lane);
            let taken = lanes.last().map_or(0, |last| last.cursor_count() + CURSORS_APART);
            lanes.push(self.lane(op, round, taken));
        }
        self.run(Kernel::Repeat(lanes));
    }

    /// Divides the rows of the state, if that is likely to pay. It goes by shapes alone, so that bits
    /// do not depend on threads.
    fn lanes(&self, Looped { op, operands, results, needed, .. }: &Looped<'_>) -> Vec<Lane> {
        let (body, types) = (&op.body, self.module.signature(&self.module[results[0].0]));
        let state = (0..body.carried()).filter(|&part| needed[part]).map(NodeId::new);
        let stacked = results.iter().filter_map(|result| match result.1 {
            Output::Stacked(id) => Some(id),
            Output::Last(_) => None,
        });
        // What a lane writes must be one piece of memory.
        let written = Vec::from_iter(state.chain(stacked).map(|id| body.factors(id, false)));
        let is_outermost = |factor: &usize| {
            written.iter().all(|axes| !axes.iter().skip(1).any(|own| *own == Some(*factor)))
        };
        let factor = written.iter().filter_map(|axes| *axes.first()?).find(is_outermost);
        let is_shared = |&at: &usize| {
            needed[at]
                && !body.is_sliced(at)
                && !body.factors(NodeId::new(at), false).contains(&factor)
        };
        let shared: usize =
            (0..operands.len()).filter(is_shared).map(|at| types.operands[at].bytes()).sum();
        let is_plain = !op.rounds.is_conditional && !body.has_loops() && shared <= MAX_SHARED_BYTES;
        let len = factor.map_or(0, |factor| body.length(factor, &types.operands));
        let count = (2 * len.div_ceil(2 * LANE_ROWS)).min(len).min(self.capabilities.max_lanes);
        if !is_plain || count < 2 {
            return vec![Lane { factor: None, part: 0..1, len: 1 }];
        }
        apportion(len, &vec![1; count])
            .windows(2)
            .map(|ends| Lane { factor, part: ends[0]..ends[1], len })
            .collect()
    }

    /// Also gives the results their memory.
    fn round(&mut self, looped: &mut Looped<'_>, lane: &Lane) -> Round {
        let (outer, body) = (self.module, &looped.op.body);
        let factors = |at: usize| body.factors(NodeId::new(at), body.is_sliced(at));
        let part = |(at, &id): (usize, &NodeId)| match lane.cut(&factors(at), &outer[id].ty) {
            Some((axis, part)) => outer[id].ty.with_len(axis, part.len()),
            None => outer[id].ty.clone(),
        };
        let types = Vec::from_iter(looped.operands.iter().enumerate().map(part));
        let module = body.resized(&Vec::from_iter(&types));

        let mut round =
            Round { module: module.blank(), bindings: Vec::new(), parameters: Vec::new() };
        let mut moved = vec![NodeId::new(0); module.nodes.len()];
        for (id, node) in module.iter().filter(|(id, _)| looped.needed[id.index()]) {
            // Lanes share what they divide. Of anything else each has a copy, and all are equal.
            let mut memory = |this: &mut Self, output, like: NodeId, factors: &[Option<usize>]| {
                let is_divided = lane.cut(factors, &outer[like].ty).is_some();
                let view =
                    looped.shared.get(&output).filter(|_| is_divided).cloned().unwrap_or_else(
                        || match output {
                            Output::Last(_) => {
                                let first = this.source(like);
                                this.copied(like, first)
                            }
                            Output::Stacked(_) => this.allocate(&outer[like].ty),
                        },
                    );
                looped
                    .results
                    .iter()
                    .filter(|result| result.1 == output)
                    .for_each(|result| this.define(result.0, &view));
                looped.shared.insert(output, view.clone());
                lane.of(view, factors, &outer[like].ty)
            };
            let at = id.index();
            moved[at] = match looped.operands.get(at) {
                Some(&first) if at < body.carried() => round.parameter(
                    Binding::Fixed(memory(self, Output::Last(at), first, &factors(at)).view),
                    node,
                ),
                Some(&all) if body.is_sliced(at) => {
                    let slices =
                        lane.of(self.with_contiguous_rows(all), &factors(at), &outer[all].ty);
                    round.parameter(Binding::Moving(Cursor { slices, writes: false }), node)
                }
                Some(&whole) => round.parameter(
                    Binding::Fixed(lane.of(self.view(whole), &factors(at), &outer[whole].ty).view),
                    node,
                ),
                None => {
                    let inputs = node.inputs.iter().map(|input| moved[input.index()]).collect();
                    round.module.push(Node { inputs, ..node.clone() })
                }
            };
            if let Some(&(result, output)) =
                looped.results.iter().find(|result| result.1 == Output::Stacked(id))
            {
                let slices = memory(self, output, result, &body.factors(id, true));
                let slice = round.parameter(Binding::Moving(Cursor { slices, writes: true }), node);
                round.assign(slice, moved[at]);
            }
        }
        for (part, next) in
            module.results.iter().enumerate().filter(|(part, _)| looped.needed[*part])
        {
            round.assign(moved[part], moved[next.index()]);
        }
        round
    }

    /// The kernels of a round. Cursors with a number below `taken` are those of other lanes.
    fn lane(
        &mut self,
        op: &Loop,
        Round { module, bindings, parameters }: Round,
        taken: usize,
    ) -> Repeat {
        let Program { steps, arena_bytes, constants, .. } =
            super::program(absorb_casts(module), &parameters, self.capabilities, false).0;
        let mut kernels = Vec::from_iter(steps.into_iter().map(|step| match step {
            Step::Kernel(kernel) => kernel,
            _ => unreachable!("a round has no transfers"),
        }));

        let first_cursor = kernels.iter().map(Kernel::cursor_count).fold(taken, usize::max);
        let (mut cursors, mut places) = (Vec::new(), Vec::new());
        for binding in bindings {
            places.push(match binding {
                Binding::Fixed(view) => (view.storage, view.offset),
                Binding::Moving(cursor) => {
                    cursors.push(cursor);
                    (Storage::Cursor(first_cursor + cursors.len() - 1), 0)
                }
            });
        }
        let arena =
            self.allocate(&Type { dtype: DType::U8, dims: vec![Dim::unlabelled(arena_bytes)] });
        let first_constant = self.builder.program.constants.len();
        self.builder.program.constants.extend(constants);
        for kernel in &mut kernels {
            kernel.visit(&mut |view, _, _| {
                let (storage, start) = match view.storage {
                    Storage::Arena => (Storage::Arena, arena.offset),
                    Storage::Constant(index) => (Storage::Constant(first_constant + index), 0),
                    Storage::Variable(position) => places[position],
                    Storage::Cursor(_) => unreachable!("a loop shows no cursor of its own"),
                };
                (view.storage, view.offset) = (storage, start + view.offset);
            });
        }
        let (rounds, reverse) = (op.rounds.axis.len, op.rounds.reverse);
        let condition = op.rounds.is_conditional.then(|| parameters[0].view.clone());
        Repeat { rounds, reverse, condition, first_cursor, cursors, kernels }
    }
}
