//! The reference interpreter: one op at a time, one element at a time, on one device.
//!
//! It is the oracle for the passes and the kernels, so it uses none of them and ignores hints. It
//! does share binding, gradient rules and decompositions, which the tests check against PyTorch.

use std::collections::HashMap;

use crate::op::{Meaning, Parameter};
use crate::{Array, Emitter, Feed, InputError, Module, Node, NodeId, Op, Scalar};

/// The values of variables, by name.
pub type Variables = HashMap<String, Array>;

/// Runs a bound module and returns its results. `variables` must hold those that it reads, and
/// `feeds` its inputs. On an error no variable has changed.
pub fn run(
    module: &Module,
    feeds: &[Feed<'_>],
    variables: &mut Variables,
) -> Result<Vec<Array>, InputError> {
    let mut values: Vec<Array> = Vec::with_capacity(module.nodes.len());
    let mut assigned = Vec::new();
    for node in &module.nodes {
        let operands: Vec<_> = node.inputs.iter().map(|input| &values[input.index()]).collect();
        let nothing = || Array::zeros(node.ty.dtype, Vec::new());
        values.push(match &node.op {
            Op::Input(input) => {
                let feed = feeds.iter().find(|feed| feed.name() == input.name);
                feed.expect("the feeds were checked").to_array(&input.region(&node.ty), &node.ty)?
            }
            Op::Variable(variable) => variables[&variable.name].clone(),
            Op::Assign(_) => {
                if let Op::Variable(variable) = &module[node.inputs[0]].op {
                    assigned.push((variable.name.clone(), operands[1].clone()));
                }
                nothing()
            }
            Op::CheckIndex(check) => {
                let valid = Scalar::Int(0)..Scalar::Int(check.axis.len as i128);
                match operands[0].scalars().find(|index| !valid.contains(index)) {
                    Some(Scalar::Int(index)) => {
                        return Err(check.error(module, node, index as i64));
                    }
                    _ => nothing(),
                }
            }
            _ => evaluate(module, node, &operands),
        });
    }
    variables.extend(assigned);
    Ok(module.results.iter().map(|result| values[result.index()].clone()).collect())
}

pub(crate) fn evaluate(module: &Module, node: &Node, operands: &[&Array]) -> Array {
    let composite = match node.op.meaning() {
        Meaning::Primitive(primitive) => return primitive.evaluate(operands, &node.ty),
        Meaning::Composite(composite) => composite,
        Meaning::External => unreachable!("a bound module has no {}", node.op),
    };
    // The first nodes of the decomposition stand for the operands.
    let emitter = Emitter::new(module.blank());
    let stand_in = |(position, &id): (usize, &NodeId)| {
        emitter.push(Parameter { position }, &[], module[id].ty.clone())
    };
    let stand_ins = node.inputs.iter().enumerate().map(stand_in);
    let result = composite.decompose(&stand_ins.collect::<Vec<_>>(), &node.ty).id;
    let parts = emitter.finish(vec![result]).pruned();
    let mut values: Vec<Array> = Vec::new();
    for part in &parts.nodes {
        let inputs: Vec<_> = part.inputs.iter().map(|input| &values[input.index()]).collect();
        values.push(match part.op {
            Op::Parameter(Parameter { position }) => operands[position].clone(),
            _ => evaluate(&parts, part, &inputs),
        });
    }
    values.swap_remove(parts.results[0].index())
}
