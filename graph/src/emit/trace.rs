//! Makes a [`Loop`] of the ops that were emitted for one round.
//!
//! The round is emitted like any other ops, on placeholders. What depends on those is then copied
//! into the body, and the originals are dead. So whatever is the same in every round stays outside.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Emitter, Val};
use crate::op::{Body, Broadcast, CheckIndex, Constant, Loop, Output, Parameter, Rounds};
use crate::{Array, DType, Dim, Kind, Module, Node, NodeId, Op, Scalar, Type, ensure};

/// A round that is being emitted.
pub struct Trace<'e> {
    pub emitter: &'e Emitter,
    first: usize,
    /// Each placeholder with its first value, or with what it is a slice of.
    state: Vec<[Val<'e>; 2]>,
    sliced: HashMap<NodeId, Val<'e>>,
    /// For the nodes from `first` on, as far as they have been looked at.
    varies: Vec<bool>,
}

/// What a round gives, or a whole loop.
pub struct Round<'e> {
    /// The state after it.
    pub state: Vec<Val<'e>>,
    /// Those of a loop are stacked along a new first axis.
    pub outputs: Vec<Val<'e>>,
}

impl Emitter {
    /// A loop for an imported op. `step` gets the state and the round's slice of each of `sliced`.
    pub fn repeat<'e>(
        &'e self,
        rounds: Rounds,
        first: &[Val<'e>],
        sliced: &[Val<'e>],
        step: impl FnOnce(&[Val<'e>], &[Val<'e>]) -> Result<Round<'e>, String>,
    ) -> Result<Round<'e>, String> {
        if rounds.axis.len == 1 {
            let Round { state, outputs } =
                step(first, &Vec::from_iter(sliced.iter().map(|x| x.at(0, 0))))?;
            return Ok(Round {
                state,
                outputs: outputs.into_iter().map(|x| x.unsqueeze(0)).collect(),
            });
        }
        let mut trace = Trace::new(self);
        let Round { state: next, outputs } = trace.round(first, sliced, step)?;
        outputs
            .iter()
            .try_for_each(|x| Type::check_shape(rounds.stacking(&x.ty()).shape().into_iter()))?;
        let [last, stacked] =
            trace.repeat(rounds, &next, &Vec::from_iter(outputs.iter().map(unrounded)));
        let rounded = |all: Vec<Val<'e>>, like: &[Val<'e>]| {
            all.into_iter().zip(like).map(|(x, like)| x.cast(like.dtype())).collect()
        };
        Ok(Round { state: rounded(last, first), outputs: rounded(stacked, &outputs) })
    }
}

/// An f16 passes between rounds in its f32 form, as it does between ops.
fn unrounded<'e>(x: &Val<'e>) -> Val<'e> {
    if x.dtype() == DType::F16 { x.widened() } else { *x }
}

/// The results of a loop.
pub struct Looped<'e> {
    /// The parts of the last state that were asked for.
    pub last: Vec<Option<Val<'e>>>,
    rounds: Rounds,
    stacks: HashMap<NodeId, Val<'e>>,
}

impl<'e> Trace<'e> {
    pub fn new(emitter: &'e Emitter) -> Self {
        let (first, (state, sliced, varies)) = (emitter.module().nodes.len(), Default::default());
        Self { emitter, first, state, sliced, varies }
    }

    pub(crate) fn placeholder(&mut self, ty: Type) -> Val<'e> {
        self.emitter.push(Parameter { position: 0 }, &[], ty)
    }

    /// One more part of the state, as a round finds it.
    pub(crate) fn state(&mut self, first: Val<'e>) -> Val<'e> {
        let placeholder = self.placeholder(first.ty());
        self.state.push([placeholder, first]);
        placeholder
    }

    /// The round's slice of `x`, along its first axis.
    pub(crate) fn slice_of(&mut self, x: Val<'e>) -> Val<'e> {
        let placeholder = self.placeholder(x.ty_with(&x.dims()[1..]));
        self.sliced.insert(placeholder.id, x);
        placeholder
    }

    /// Emits `step` for a state that starts as `first`, and whose types it must keep.
    pub fn round(
        &mut self,
        first: &[Val<'e>],
        sliced: &[Val<'e>],
        step: impl FnOnce(&[Val<'e>], &[Val<'e>]) -> Result<Round<'e>, String>,
    ) -> Result<Round<'e>, String> {
        let state = Vec::from_iter(first.iter().map(|x| self.state(unrounded(x)).cast(x.dtype())));
        let slices =
            Vec::from_iter(sliced.iter().map(|x| self.slice_of(unrounded(x)).cast(x.dtype())));
        let Round { state: next, outputs } = step(&state, &slices)?;
        let form = |x: &Val<'e>| (x.dtype(), x.shape());
        ensure!(next.iter().map(form).eq(first.iter().map(form)), "the types of its state change");
        let state = next.iter().map(unrounded).collect();
        self.emitter.check().map(|()| Round { state, outputs })
    }

    /// Whether `x` can differ from round to round.
    pub fn varies(&mut self, x: Val<'e>) -> bool {
        let module = self.emitter.module();
        let known = |varies: &[bool], id: NodeId| {
            id.index().checked_sub(self.first).is_some_and(|at| varies[at])
        };
        for node in &module.nodes[self.first + self.varies.len()..] {
            let varies = node.inputs.iter().any(|&input| known(&self.varies, input));
            self.varies.push(varies || matches!(node.op, Op::Parameter(_)));
        }
        known(&self.varies, x.id)
    }

    /// Removes the checks of indices that have been emitted, and returns the indices with their axes.
    pub fn take_checks(&self) -> Vec<(Val<'e>, Dim)> {
        let mut module = self.emitter.module.borrow_mut();
        let take = |node: &mut Node| {
            let Op::CheckIndex(CheckIndex { axis }) = node.op else { return None };
            node.op =
                Constant { value: Arc::new(Array::scalar(DType::Bool, Scalar::Int(0))) }.into();
            Some((self.emitter.val(node.inputs.pop()?), axis))
        };
        module.nodes[self.first..].iter_mut().filter_map(take).collect()
    }

    /// The last state and the stacked `outputs`, where `next` is the state after a round. Indices are
    /// checked after the last round, since kernels tolerate a bad one.
    fn repeat(self, rounds: Rounds, next: &[Val<'e>], outputs: &[Val<'e>]) -> [Vec<Val<'e>>; 2] {
        let checks = self.take_checks();
        let stacked =
            Vec::from_iter(outputs.iter().copied().chain(checks.iter().map(|check| check.0)));
        let looped = self.repeat_with(rounds, next, (0..next.len()).collect(), &stacked, |_| None);
        checks.into_iter().for_each(|(indices, axis)| _ = looped.stacked(indices).checked_on(axis));
        let outputs = outputs.iter().map(|&output| looped.stacked(output)).collect();
        [looped.last.into_iter().flatten().collect(), outputs]
    }

    /// The second part of the state, once the first, a bool, is false or `most` rounds have run.
    pub fn count(self, most: usize, next: &[Val<'e>]) -> Val<'e> {
        let rounds = Rounds { axis: self.emitter.dim(most), reverse: false, is_conditional: true };
        self.repeat_with(rounds, next, vec![0, 1], &[], |_| None).last[1].expect("it was asked for")
    }

    /// Whether the body has its own copy of a node that could stay outside, because kernels do better
    /// to read through it.
    fn is_free(&self, x: Val<'e>) -> bool {
        let module = self.emitter.module();
        match &module[x.id] {
            Node { op: Op::Broadcast(_), .. } => true,
            Node { op: Op::Constant(_), ty, .. } => ty.rank() == 0,
            node => module.is_widening(node) && node.ty.dtype.kind() == Kind::Int,
        }
    }

    /// Whether the values of `x` in all rounds are there before the loop, as it is sliced or `kept`.
    fn has_stack(&mut self, x: Val<'e>, kept: impl Fn(Val<'e>) -> Option<Val<'e>>) -> bool {
        if !self.sliced.contains_key(&x.id) && !self.is_free(x) {
            self.sliced.extend(kept(x).map(|all| (x.id, all)));
        }
        self.sliced.contains_key(&x.id)
    }

    /// The loop for the `wanted` parts of the state, and for stacks of `outputs`. `kept` may give the
    /// values of a node in all rounds, and the body then does not compute it.
    pub(crate) fn repeat_with(
        mut self,
        rounds: Rounds,
        next: &[Val<'e>],
        wanted: Vec<usize>,
        outputs: &[Val<'e>],
        kept: impl Fn(Val<'e>) -> Option<Val<'e>>,
    ) -> Looped<'e> {
        let emitter = self.emitter;
        let base = |x: &Val<'e>| emitter.module().broadcast_base(x.id).0;
        let outputs = BTreeSet::from_iter(outputs.iter().map(base));
        let parts: HashMap<_, _> =
            self.state.iter().zip(0..).map(|([own, _], at)| (own.id, at)).collect();
        let mut waiting = Vec::from_iter(wanted.iter().map(|&part| self.state[part][0].id));
        for x in outputs.iter().map(|&id| emitter.val(id)) {
            // What is stacked already would be an operand that no op ties to the others' splits.
            if self.varies(x) && !self.has_stack(x, &kept) {
                waiting.push(x.id);
            }
        }

        // The nodes of the body, in the order of these kinds.
        let [mut state, mut sliced, mut whole, mut computed] = [const { BTreeSet::new() }; 4];
        let mut seen = BTreeSet::new();
        while let Some(id) = waiting.pop() {
            let x = emitter.val(id);
            if !seen.insert(id) {
            } else if let Some(&part) = parts.get(&id) {
                state.insert(id);
                waiting.push(next[part].id);
            } else if !self.is_free(x) && !self.varies(x) {
                whole.insert(id);
            } else if self.has_stack(x, &kept) {
                sliced.insert(id);
            } else {
                computed.insert(id);
                waiting.extend(x.operands().iter().map(|operand| operand.id));
            }
        }

        let first_values = state.iter().map(|id| self.state[parts[id]][1]);
        let operands = first_values.chain(sliced.iter().map(|id| self.sliced[id]));
        let operands = Vec::from_iter(operands.chain(whole.iter().map(|&id| emitter.val(id))));
        let order = state.iter().chain(&sliced).chain(&whole).chain(&computed);
        let (mut module, moved) = copied(&emitter.module(), order.copied(), operands.len());
        module.results = state.iter().map(|id| moved[&next[parts[id]].id]).collect();
        let is_made = |id: &NodeId| moved.contains_key(id) && self.varies(emitter.val(*id));
        let made = Vec::from_iter(outputs.iter().copied().filter(is_made));
        let made = Vec::from_iter(made.into_iter().filter(|id| !sliced.contains(id)));
        let declared = made.iter().map(|id| moved[id]).collect();
        let body = Arc::new(Body::new(module, operands.len(), sliced.len(), declared));
        let op = Loop { body, rounds, output: Output::Last(0) };

        let mut last = vec![None; self.state.len()];
        for part in wanted {
            let [own, first] = self.state[part];
            let output = Output::Last(moved[&own.id].index());
            last[part] =
                Some(if rounds.axis.len == 0 { first } else { op.emit(output, &operands) });
        }
        let mut stacks = self.sliced;
        for id in made {
            let ty = rounds.stacking(&emitter.val(id).ty());
            let is_empty = rounds.axis.len == 0;
            stacks.insert(
                id,
                if is_empty {
                    emitter.full(&ty, 0)
                } else {
                    op.emit(Output::Stacked(moved[&id]), &operands)
                },
            );
        }
        Looped { last, rounds, stacks }
    }
}

/// A module of the nodes in `order`, of which the first become `parameters`, and where each has gone.
fn copied(
    from: &Module,
    order: impl Iterator<Item = NodeId>,
    parameters: usize,
) -> (Module, HashMap<NodeId, NodeId>) {
    let (mut module, mut moved) = (from.blank(), HashMap::new());
    for (position, id) in order.enumerate() {
        let node = from[id].clone();
        let node = match position < parameters {
            true => Node { op: Parameter { position }.into(), inputs: Vec::new(), ..node },
            false => {
                Node { inputs: node.inputs.iter().map(|input| moved[input]).collect(), ..node }
            }
        };
        moved.insert(id, module.push(node));
    }
    (module, moved)
}

impl<'e> Looped<'e> {
    /// The values in all rounds of one of the outputs that were asked for.
    pub fn stacked(&self, x: Val<'e>) -> Val<'e> {
        let (base, axes) = x.emitter.module().broadcast_base(x.id);
        let axes = axes.into_iter().map(|axis| axis + 1);
        let (all, axes): (_, Vec<_>) = match self.stacks.get(&base) {
            Some(&stack) => (stack, [0].into_iter().chain(axes).collect()),
            None => (x.emitter.val(base), axes.collect()),
        };
        let ty = self.rounds.stacking(&x.ty());
        match axes.is_sorted() && axes.len() == ty.rank() {
            true => all,
            false => all.apply(Broadcast { axes }, &[], ty),
        }
    }
}
