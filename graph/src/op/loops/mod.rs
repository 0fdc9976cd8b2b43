//! A loop: one body, run for many rounds. Its size does not depend on how many.
//!
//! The operands are the first state, then the tensors that each round reads one slice of, then those
//! that every round reads whole. Only what the rounds compute row by row can be split, so a round
//! needs no transfer, and a device that stops early holds up no other.

mod body;
mod gradient;

use std::fmt;
use std::sync::Arc;

pub use self::body::Body;
use super::{Applied, Factors, Op, Primitive, Rules, Signature, Terminal, ensure};
use crate::{Array, DType, Dim, Element, NodeId, Reduction, Type, Val, reference};

/// In the body of a loop, what a round has of the operand at this position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Parameter {
    pub position: usize,
}

impl Terminal for Parameter {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        types.exactly::<0>().map(drop)
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "parameter {}", self.position)
    }
}

/// One result of a loop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// One round.
    pub body: Arc<Body>,
    /// How it is repeated.
    pub rounds: Rounds,
    /// Which result this is.
    pub output: Output,
}

/// How often a [`Loop`] runs, and in which order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rounds {
    /// The first axis of what is sliced and of what is stacked.
    pub axis: Dim,
    /// Whether it starts at the end of that axis.
    pub reverse: bool,
    /// Whether it stops once the first part of its state, a bool, is false. Such a loop stacks
    /// nothing and has no gradient.
    pub is_conditional: bool,
}

/// What a [`Loop`] can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// This part of the state, after the last round.
    Last(usize),
    /// The values of a node of the body in all rounds. It may be any, so that the backward pass
    /// gets what it needs from the same run.
    Stacked(NodeId),
}

impl Rounds {
    /// One for each element of `axis`.
    pub fn along(axis: Dim, reverse: bool) -> Self {
        Self { axis, reverse, is_conditional: false }
    }

    /// The type of the values of all rounds.
    pub(crate) fn stacking(self, ty: &Type) -> Type {
        Type { dtype: ty.dtype, dims: [&[self.axis], &ty.dims[..]].concat() }
    }
}

impl Loop {
    /// The node of the body that the result is like, and whether it is stacked.
    fn source(&self) -> (NodeId, bool) {
        match self.output {
            Output::Last(part) => (NodeId::new(part), false),
            Output::Stacked(id) => (id, true),
        }
    }

    /// Appends the node for `output` of this loop, which has not been split.
    pub(crate) fn emit<'e>(&self, output: Output, operands: &[Val<'e>]) -> Val<'e> {
        let op = Self { output, ..self.clone() };
        let (id, is_stacked) = op.source();
        let ty = &self.body.module[id].ty;
        let ty = if is_stacked { self.rounds.stacking(ty) } else { ty.clone() };
        operands[0].emitter.push(op, operands, ty)
    }
}

impl Rules for Loop {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let body = &self.body;
        ensure!(types.operands.len() == body.parameters, "it takes {} operands", body.parameters);
        let fits = |(id, is_stacked): (NodeId, bool), ty: &Type| {
            let own = &body.module[id].ty;
            let own = if is_stacked { &self.rounds.stacking(own) } else { own };
            let mut axes = own.dims.iter().zip(&ty.dims).zip(body.factors(id, is_stacked));
            (own.dtype, own.rank()) == (ty.dtype, ty.rank())
                && axes.all(|((own, dim), factor)| factor.is_some() || own.len == dim.len)
        };
        let mut operands = types.operands.iter().enumerate();
        let all_fit = operands.all(|(at, ty)| fits((NodeId::new(at), body.is_sliced(at)), ty));
        ensure!(all_fit && fits(self.source(), types.result), "the types are not its body's");
        Ok(())
    }

    /// Nothing is summed over a factor. So a result that lacks one is the same in all its parts, and
    /// their maximum is that value.
    fn factors(&self, types: &Signature<'_>) -> Factors {
        let body = &self.body;
        let operands =
            (0..body.parameters).map(|at| body.factors(NodeId::new(at), body.is_sliced(at)));
        let (id, is_stacked) = self.source();
        let mut factors = Factors::new(operands.collect(), body.factors(id, is_stacked));
        let dtype = types.result.dtype;
        if dtype.is_low_precision() || dtype == DType::Bool {
            for factor in factors.operands.iter_mut().flatten() {
                factor.take_if(|factor| !factors.result.contains(&Some(*factor)));
            }
        }
        Factors { reduction: Reduction::Max, ..factors }
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let wanted = Vec::from_iter((0..applied.operands.len()).map(|at| at == operand));
        self.gradients(applied.operands, &[(self.output, applied.grad)], &wanted)[operand]
    }

    /// What is kept only for the backward pass costs nothing more.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        let is_kept =
            matches!(self.output, Output::Stacked(id) if !self.body.outputs.contains(&id));
        let round = self.body.resized(&types.operands);
        let flops = round.nodes.iter().map(|node| node.op.rules().flops(&round.signature(node)));
        let rounds = if is_kept { 0 } else { self.rounds.axis.len as u64 };
        flops.fold(round.nodes.len() as u64, u64::saturating_add).saturating_mul(rounds)
    }

    fn results(&self) -> Vec<Op> {
        let last = (0..self.body.carried()).map(Output::Last);
        let stacked = self.body.module.iter().map(|(id, _)| Output::Stacked(id));
        last.chain(stacked).map(|output| Self { output, ..self.clone() }.into()).collect()
    }
}

impl Primitive for Loop {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let (body, Rounds { axis, reverse, is_conditional }) = (&self.body, self.rounds);
        let mut values = Vec::from_iter(operands.iter().map(|&operand| operand.clone()));
        let mut stacked = Array::zeros(result.dtype, result.shape());
        let at_round = |all: &Array, round: usize| {
            let mut region = all.whole();
            region[0] = round..round + 1;
            region
        };
        for turn in 0..axis.len {
            if is_conditional && !bool::from_scalar(values[0].get(&[])) {
                break;
            }
            let round = if reverse { axis.len - 1 - turn } else { turn };
            for at in (0..body.parameters).filter(|&at| body.is_sliced(at)) {
                let slice = operands[at].region(&at_round(operands[at], round));
                values[at] =
                    slice.reshaped(operands[at].shape()[1..].into()).expect("it is one slice");
            }
            for node in &body.module.nodes[body.parameters..] {
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| &values[input.index()]));
                values.push(reference::evaluate(&body.module, node, &inputs));
            }
            if let Output::Stacked(id) = self.output {
                stacked.write_region(&at_round(&stacked, round), values[id.index()].bytes());
            }
            let next =
                Vec::from_iter(body.module.results.iter().map(|id| values[id.index()].clone()));
            values.truncate(body.parameters);
            values.splice(..next.len(), next);
        }
        match self.output {
            Output::Last(part) => values.swap_remove(part),
            Output::Stacked(_) => stacked,
        }
    }
}

impl fmt::Display for Loop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rounds { axis, reverse, is_conditional } = self.rounds;
        let ops = self.body.module.nodes.len() - self.body.parameters;
        write!(
            f,
            "loop of {ops} ops, {}{} rounds",
            if is_conditional { "up to " } else { "" },
            axis.len
        )?;
        f.write_str(if reverse { " reversed" } else { "" })?;
        match self.output {
            Output::Last(part) => write!(f, ", state {part}"),
            Output::Stacked(id) => write!(f, ", each {id}"),
        }
    }
}
