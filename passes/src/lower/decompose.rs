//! Rewrites each op into what the back end has kernels for.

use hetr_graph::op::{Canonical, Gather, Meaning, Scatter, ScatterAdd, Signature};
use hetr_graph::program::{Capabilities, Claim};
use hetr_graph::{
    DType, Dim, Elementwise, Emitter, Module, Node, NodeId, Op, Origin, Scalar, Type, Val,
};

use crate::simplify::simplify;

/// Afterwards every composite is one that the back end claims, every op is in its canonical form,
/// tables start at entry zero, and no op computes an empty value or reduces one.
pub fn decompose(mut module: Module, capabilities: &Capabilities) -> Module {
    // A decomposition may hold composites of its own.
    loop {
        let emitter = Emitter::new(module.blank());
        let mut rewriter = Rewriter { emitter: &emitter, capabilities, has_decomposed: false };
        let mut values: Vec<Val<'_>> = Vec::new();
        for (node, rounded) in module.nodes.iter().zip(roundings(&module)) {
            let operands = node.inputs.iter().map(|input| values[input.index()]).collect();
            emitter.set_origin(node.origin);
            values.push(rewriter.node(node, &module.signature(node), operands, rounded));
        }
        let results = module.results.iter().map(|result| values[result.index()].id).collect();
        let again = rewriter.has_decomposed;
        module = emitter.finish(results);
        if !again {
            return simplify(&module, |_| 0);
        }
    }
}

/// For each value that is read only to be rounded, the dtype that it is rounded to.
fn roundings(module: &Module) -> Vec<Option<DType>> {
    let mut read_as = vec![None; module.nodes.len()];
    let mut read = |id: &NodeId, dtype: Option<DType>| {
        let known = read_as[id.index()].get_or_insert(dtype);
        *known = known.filter(|_| *known == dtype);
    };
    module.results.iter().for_each(|result| read(result, None));
    for node in &module.nodes {
        let rounds = node.op == Elementwise::Cast.into() && node.ty.dtype.is_low_precision();
        node.inputs.iter().for_each(|input| read(input, rounds.then_some(node.ty.dtype)));
    }
    read_as.into_iter().map(Option::flatten).collect()
}

struct Rewriter<'e> {
    emitter: &'e Emitter,
    capabilities: &'e Capabilities,
    has_decomposed: bool,
}

/// The axes of `ty` if it has this shape, and otherwise ones whose labels mean nothing.
fn dims(ty: &Type, shape: &[usize]) -> Vec<Dim> {
    match ty.shape() == shape {
        true => ty.dims.clone(),
        false => shape.iter().map(|&len| Dim::unlabelled(len)).collect(),
    }
}

impl<'e> Rewriter<'e> {
    /// The value may already be `rounded`, if its kernel does that.
    fn node(
        &mut self,
        node: &Node,
        types: &Signature<'_>,
        mut operands: Vec<Val<'e>>,
        rounded: Option<DType>,
    ) -> Val<'e> {
        let (emitter, mut op) = (self.emitter, node.op.clone());
        match &mut op {
            Op::Message(_) | Op::Variable(_) => {}
            _ if node.ty.elements() == 0 => return emitter.full(&node.ty, Scalar::Int(0)),
            Op::Elementwise(Elementwise::Cast)
                if operands[0].dtype() != types.operands[0].dtype =>
            {
                return operands[0];
            }
            Op::Reduce(reduce) if types.operands[0].elements() == 0 => {
                return emitter.full(&node.ty, reduce.reduction.identity(node.ty.dtype));
            }
            Op::CheckIndex(_) if types.operands[0].rank() != 1 => operands[0] = operands[0].flat(),
            Op::Gather(Gather { start, .. })
            | Op::Scatter(Scatter { start, .. })
            | Op::ScatterAdd(ScatterAdd { start, .. })
                if *start > 0 =>
            {
                let last = operands.len() - 1;
                let indices = operands[last].cast(DType::I64);
                let start = Scalar::Int(std::mem::take(start) as i128);
                operands[last] = indices - emitter.full(&indices.ty(), start);
            }
            _ => {}
        }
        let Some(Canonical { op, shapes }) = op.rules().canonical(types) else {
            return self.op(op, operands, &node.ty, node.origin, rounded);
        };
        let reshaped =
            operands.iter().zip(&shapes).map(|(x, shape)| x.reshape_to(&dims(&x.ty(), shape)));
        let ty = Type { dtype: node.ty.dtype, dims: dims(&node.ty, &shapes[operands.len()]) };
        self.op(op, reshaped.collect(), &ty, node.origin, rounded).reshape_to(&node.ty.dims)
    }

    fn op(
        &mut self,
        op: Op,
        mut operands: Vec<Val<'e>>,
        ty: &Type,
        origin: Origin,
        rounded: Option<DType>,
    ) -> Val<'e> {
        let takes_band = |claim: &Claim| claim.op == op.kind() && claim.bands;
        let is_taken = op.has_band() && self.capabilities.claims.iter().any(takes_band)
            || op.zero_points(&operands).is_some()
                && self.is_claimed(&op, operands.iter().map(|x| x.ty()), ty);
        if !is_taken && let Some((op, operands)) = op.rules().plainer(&operands) {
            return self.op(op, operands, ty, origin, rounded);
        }
        if let Some(dtype) = rounded.filter(|&dtype| op.widens(dtype, ty.dtype))
            && self.is_claimed(&op, operands.iter().map(|x| x.ty()), &ty.with_dtype(dtype))
        {
            return self.emitter.push(op, &operands, ty.with_dtype(dtype));
        } else if operands.iter().any(|x| op.widens(x.dtype(), ty.dtype)) {
            operands = self.widened(&op, &operands, ty, origin);
        }
        match op.meaning() {
            Meaning::Composite(composite)
                if !self.is_claimed(&op, operands.iter().map(|x| x.ty()), ty) =>
            {
                self.has_decomposed = true;
                composite.decompose(&operands, ty)
            }
            _ => self.emitter.push(op, &operands, ty.clone()),
        }
    }

    fn is_claimed(&self, op: &Op, operands: impl Iterator<Item = Type>, result: &Type) -> bool {
        let operands: Vec<_> = operands.collect();
        self.capabilities
            .claim(op, &Signature { operands: operands.iter().collect(), result })
            .is_some()
    }

    /// Casts the low-precision operands that no kernel takes as they are. If only one can stay, it
    /// is a weight, which is where the memory traffic is.
    fn widened(
        &self,
        op: &Op,
        operands: &[Val<'e>],
        result: &Type,
        origin: Origin,
    ) -> Vec<Val<'e>> {
        let stored: Vec<_> = operands.iter().map(|x| x.dtype()).collect();
        let read =
            |&dtype: &DType| if op.widens(dtype, result.dtype) { result.dtype } else { dtype };
        let wide: Vec<_> = stored.iter().map(read).collect();
        let is_weight =
            |&at: &usize| matches!(self.emitter.module()[operands[at].id].op, Op::Variable(_));
        let keeping = |at: usize| [&wide[..at], &stored[at..=at], &wide[at + 1..]].concat();
        let is_claimed = |dtypes: &Vec<DType>| {
            let types = operands.iter().zip(dtypes).map(|(x, &dtype)| x.ty().with_dtype(dtype));
            self.is_claimed(op, types, result)
        };
        let one_weight = (0..operands.len()).rev().filter(is_weight).map(keeping);
        let dtypes = (!stored[..op.rules().multiplicands()].contains(&result.dtype))
            .then(|| stored.clone())
            .into_iter()
            .chain(one_weight)
            .find(is_claimed);
        let cast = |(x, &dtype): (&Val<'e>, _)| {
            // One cast of a weight serves all micro-batches.
            let micro_batch = x.with_node(|node| node.origin.micro_batch);
            self.emitter.set_origin(Origin { micro_batch, ..origin });
            x.cast(dtype)
        };
        let operands = operands.iter().zip(dtypes.as_ref().unwrap_or(&wide)).map(cast).collect();
        self.emitter.set_origin(origin);
        operands
    }
}
