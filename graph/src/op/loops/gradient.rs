//! The backward pass of a loop: another loop, which runs the other way and reads what the first kept.

use std::collections::{BTreeSet, HashMap};

use super::{Loop, Output, Rounds};
use crate::autodiff::gradients_of;
use crate::emit::{Looped, Trace};
use crate::op::{Convolution, Dot, Identity, Reduce, Role, ScatterAdd};
use crate::{Binary, Elementwise, NodeId, Op, Origin, Phase, Reduction, Unary, Val};

impl Loop {
    /// The gradient of each operand that is `wanted`, from those of some results; `None` for zero.
    pub(crate) fn gradients<'e>(
        &self,
        operands: &[Val<'e>],
        grads: &[(Output, Val<'e>)],
        wanted: &[bool],
    ) -> Vec<Option<Val<'e>>> {
        debug_assert!(!self.rounds.is_conditional, "it only counts");
        let (body, emitter) = (&self.body, operands[0].emitter);
        let (carried, needed) = (body.carried(), body.needed(grads.iter().map(|grad| grad.0)));
        let mut trace = Trace::new(emitter);

        // The forward round again, to be differentiated. What the backward round reads of it is kept.
        let mut forward: Vec<Val<'e>> = Vec::new();
        for (id, node) in body.module.iter() {
            let at = id.index();
            forward.push(if at >= body.parameters {
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| forward[input.index()]));
                emitter.push(node.op.clone(), &inputs, node.ty.clone())
            } else if at < carried {
                trace.placeholder(node.ty.clone())
            } else if body.is_sliced(at) {
                trace.slice_of(operands[at])
            } else {
                emitter.push(Identity::Copy, &[operands[at]], node.ty.clone())
            });
        }

        let parts = Vec::from_iter((0..carried).filter(|&at| needed[at] && forward[at].is_float()));
        let mut seeds = Vec::new();
        for &part in &parts {
            let given = grads.iter().filter(|grad| grad.0 == Output::Last(part));
            let last = given.map(|grad| grad.1).reduce(|a, b| a + b);
            let state = trace.state(last.unwrap_or_else(|| operands[part].fill(0)));
            seeds.push((forward[body.module.results[part].index()], state));
        }
        for &(output, grad) in grads {
            if let Output::Stacked(id) = output {
                seeds.push((forward[id.index()], trace.slice_of(grad)));
            }
        }
        let others = (carried..body.parameters).filter(|&at| wanted[at]);
        let targets = Vec::from_iter(parts.iter().copied().chain(others));
        let first_backward = NodeId::new(emitter.module().nodes.len());
        let terms = gradients_of(&seeds, &Vec::from_iter(targets.iter().map(|&at| forward[at])));

        let (mut next, mut stacked, mut summed) = (Vec::new(), Vec::new(), Vec::new());
        for (&at, &term) in targets.iter().zip(&terms) {
            match at {
                _ if at < carried => next.push(term.unwrap_or_else(|| forward[at].fill(0))),
                _ if body.is_sliced(at) => stacked.extend(term),
                _ => summed.extend(term),
            }
        }
        let sums = Sums::plan(&mut trace, &summed, first_backward, [&mut next, &mut stacked]);
        let wanted_parts =
            (0..next.len()).filter(|&at| parts.get(at).is_none_or(|&part| wanted[part]));
        let kept = |value: Val<'e>| {
            let id = NodeId::new(value.id.index().checked_sub(forward[0].id.index())?);
            (id.index() < forward.len()).then(|| self.kept(id, operands))
        };
        let rounds = Rounds { reverse: !self.rounds.reverse, ..self.rounds };
        let looped = trace.repeat_with(rounds, &next, wanted_parts.collect(), &stacked, kept);

        let totals = sums.totals(&looped);
        let mut gradients = vec![None; operands.len()];
        for (number, (&at, term)) in targets.iter().zip(terms).enumerate() {
            gradients[at] = match term {
                _ if at < carried => looped.last[number],
                Some(term) if body.is_sliced(at) => Some(looped.stacked(term)),
                term => term.map(|term| totals[&term.id]),
            };
        }
        gradients
    }

    /// A node's values in all rounds. They belong to the forward pass, which makes them in its one run.
    fn kept<'e>(&self, id: NodeId, operands: &[Val<'e>]) -> Val<'e> {
        let emitter = operands[0].emitter;
        let origin = emitter.origin();
        emitter.set_origin(Origin { phase: Phase::Forward, ..origin });
        let kept = self.emit(Output::Stacked(id), operands);
        emitter.set_origin(origin);
        kept
    }
}

/// How a term of the backward round is summed over all rounds.
#[derive(Clone, Copy)]
enum Sum {
    /// It is the same in each.
    Repeated,
    /// Its op is linear, and is applied to the sums of its operands.
    Linear,
    /// Its op is itself a sum, and takes the rounds as one more axis. So the gradient of a weight is
    /// one large matmul, and the loop does not sum over the batch.
    Merged,
    /// In this part of the state.
    Carried(usize),
}

/// The terms that are summed, in order.
struct Sums<'e>(Vec<(Val<'e>, Sum)>);

impl<'e> Sums<'e> {
    /// Adds what the sums of `terms` need to the next state and to what is stacked.
    fn plan(
        trace: &mut Trace<'e>,
        terms: &[Val<'e>],
        first_backward: NodeId,
        [next, stacked]: [&mut Vec<Val<'e>>; 2],
    ) -> Self {
        let (mut sums, mut waiting) =
            (Vec::new(), BTreeSet::from_iter(terms.iter().map(|term| term.id)));
        while let Some(term) = waiting.pop_last().map(|id| trace.emitter.val(id)) {
            let sum = match term.with_node(|node| node.op.clone()) {
                _ if !trace.varies(term) => Sum::Repeated,
                op if term.id >= first_backward && is_linear(&op, term) => {
                    waiting.extend(term.operands().iter().map(|operand| operand.id));
                    Sum::Linear
                }
                op if term.id >= first_backward && over_rounds(&op, term.rank()).is_some() => {
                    stacked.extend(term.operands());
                    Sum::Merged
                }
                _ => {
                    let wide = term.widened();
                    next.push(trace.state(wide.fill(0)) + wide);
                    Sum::Carried(next.len() - 1)
                }
            };
            sums.push((term, sum));
        }
        sums.reverse();
        Self(sums)
    }

    fn totals(&self, looped: &Looped<'e>) -> HashMap<NodeId, Val<'e>> {
        let mut totals = HashMap::new();
        for &(term, sum) in &self.0 {
            let (op, operands) =
                (term.with_node(|node| node.op.clone()), term.operands().into_iter());
            let total = match sum {
                Sum::Repeated => looped.stacked(term).reduce(Reduction::Sum, &[0]),
                Sum::Carried(part) => {
                    looped.last[part].expect("it was asked for").cast(term.dtype())
                }
                Sum::Linear => term.emitter.apply(
                    op,
                    &Vec::from_iter(operands.map(|x| totals[&x.id])),
                    term.ty(),
                ),
                Sum::Merged => {
                    let (op, axis) = over_rounds(&op, term.rank()).expect("it was planned so");
                    let operands = operands.map(|x| looped.stacked(x).move_axis(0, axis));
                    term.emitter.apply(op, &Vec::from_iter(operands), term.ty())
                }
            };
            totals.insert(term.id, total);
        }

        totals
    }
}

fn is_linear(op: &Op, value: Val<'_>) -> bool {
    match op {
        Op::Elementwise(Elementwise::Binary(Binary::Add) | Elementwise::Unary(Unary::Neg)) => true,
        Op::Elementwise(Elementwise::Cast) => value.operands()[0].is_float(),
        op => matches!(op, Op::Broadcast(_) | Op::Reshape(_) | Op::Concat(_) | Op::Identity(_)),
    }
}

/// The op that also sums over a new axis of its operands, and where that axis is.
fn over_rounds(op: &Op, rank: usize) -> Option<(Op, usize)> {
    Some(match op {
        Op::Dot(Dot { lhs, rhs }) => {
            let [lhs, rhs] = [lhs, rhs].map(|factors| [&[usize::MAX], &factors[..]].concat());
            (Dot::new(&lhs, &rhs, &Vec::from_iter(0..rank)).into(), 0)
        }
        Op::Reduce(Reduce { reduction: Reduction::Sum, axes }) => {
            let axes = [0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect();
            (Reduce { reduction: Reduction::Sum, axes }.into(), 0)
        }
        Op::ScatterAdd(ScatterAdd { batch, .. }) => (op.clone(), *batch),
        Op::Convolution(Convolution { result: Role::Filter, .. }) => (op.clone(), 0),
        _ => return None,
    })
}
