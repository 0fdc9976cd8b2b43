//! From the trace of a module to a graph. `hetr/_graph.py` has the types that are read here.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::{Array, Axis, DType, Graph, ImportedOp, Init, Scalar, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyList, PyString};

use crate::aten::{self, Argument};
use crate::tensor::{Dtype, Shared};
use crate::update::Training;

/// The input that random ops draw from.
pub const SEED: &str = "random.seed";

#[derive(FromPyObject)]
pub struct Value {
    pub number: usize,
    dtype: Dtype,
    shape: Vec<usize>,
}

#[derive(FromPyObject)]
struct Node<'py> {
    name: String,
    op: String,
    arguments: HashMap<String, Bound<'py, PyAny>>,
    results: Vec<Value>,
    is_detached: bool,
    draws: bool,
}

#[derive(FromPyObject)]
pub struct Trace<'py> {
    inputs: Vec<(String, Value)>,
    variables: Vec<(String, Value)>,
    constants: Vec<(Shared, Value)>,
    nodes: Vec<Node<'py>>,
    outputs: Vec<Value>,
    /// Each variable that it changes, with its next value.
    writes: Vec<(Value, Value)>,
}

/// What a call computes and changes, and the numbers that it takes after its tensors.
pub struct Built<'g> {
    pub inputs: Vec<String>,
    pub settings: Vec<String>,
    pub outputs: Vec<Tensor<'g>>,
}

pub struct Builder<'g> {
    pub graph: &'g Graph,
    pub values: HashMap<usize, Tensor<'g>>,
    /// The next value of each variable that the trace changes.
    pub writes: HashMap<usize, Tensor<'g>>,
}

impl Trace<'_> {
    pub fn build<'g>(&self, g: &'g Graph, training: Option<&Training>) -> PyResult<Built<'g>> {
        let mut builder = Builder { graph: g, values: HashMap::new(), writes: HashMap::new() };
        // Inputs come first, so that their axes give values their labels.
        let rows = self.inputs.iter().find_map(|(_, value)| value.shape.first());
        for (name, value) in &self.inputs {
            let mut axes = builder.axes(name, value);
            if let Some(&len) = value.shape.first().filter(|&len| Some(len) == rows) {
                axes[0] = g.axis("batch", len);
            }
            builder.values.insert(value.number, g.input_of(value.dtype.0, name, &axes, false));
        }
        for (name, value) in &self.variables {
            let variable =
                g.variable_of(value.dtype.0, name, builder.axes(name, value), Init::Zeros);
            builder.values.insert(value.number, variable);
        }
        for (tensor, value) in &self.constants {
            let (name, array): (_, Arc<Array>) =
                (format!("constant{}", value.number), tensor.to_array()?.into());
            builder
                .values
                .insert(value.number, g.constant_of(&name, array, &builder.axes(&name, value)));
        }
        let seed = g.input_of(DType::I64, SEED, &[], false);
        for (number, node) in self.nodes.iter().enumerate() {
            builder.add(node, number, seed)?;
        }

        let mut outputs = Vec::from_iter(self.outputs.iter().map(|x| builder.values[&x.number]));
        for (variable, next) in &self.writes {
            let (stored, next) = (builder.values[&variable.number], builder.values[&next.number]);
            next.declare(stored.dtype(), &Vec::from_iter(stored.axes().into_iter().map(Some)));
            builder.writes.insert(variable.number, next);
        }
        let mut settings = Vec::new();
        if let Some(training) = training {
            outputs.extend(training.updates(&mut builder, outputs[0], &mut settings));
        }
        for (variable, _) in &self.writes {
            let (stored, next) =
                (builder.values[&variable.number], builder.writes.get(&variable.number));
            outputs.extend(next.map(|&next| g.following(stored, || stored.assign(next))));
        }
        let inputs = self.inputs.iter().map(|(name, _)| name.clone()).collect();
        Ok(Built { inputs, settings, outputs })
    }
}

impl<'g> Builder<'g> {
    fn axes(&self, name: &str, value: &Value) -> Vec<Axis<'g>> {
        let axis = |(position, &len)| self.graph.axis(&format!("{name}.{position}"), len);
        value.shape.iter().enumerate().map(axis).collect()
    }

    fn add(&mut self, node: &Node<'_>, number: usize, seed: Tensor<'g>) -> PyResult<()> {
        let (mut operands, mut arguments) = (Vec::new(), HashMap::new());
        // In a fixed order, so that all ranks build the same graph.
        for (name, argument) in std::collections::BTreeMap::from_iter(&node.arguments) {
            arguments.insert(name.clone(), self.argument(argument, &mut operands)?);
        }
        operands.extend(node.draws.then_some(seed));
        let results =
            node.results.iter().map(|value| (value.dtype.0, value.shape.clone())).collect();
        let (op, is_detached) = (node.op.clone(), node.is_detached);
        let op: Arc<dyn ImportedOp> =
            Arc::new(aten::Node { op, arguments, results, is_detached, number });
        for (position, value) in node.results.iter().enumerate() {
            let result =
                self.graph.imported(&node.name, &op, [&operands, &[]], (position, &node.name));
            result.declare(value.dtype.0, &[]);
            self.values.insert(value.number, result);
        }
        Ok(())
    }

    fn argument(
        &self,
        given: &Bound<'_, PyAny>,
        operands: &mut Vec<Tensor<'g>>,
    ) -> PyResult<Argument> {
        Ok(if given.is_none() {
            Argument::None
        } else if given.is_instance_of::<PyBool>() {
            Argument::Number(Scalar::Bool(given.extract()?))
        } else if given.is_instance_of::<PyInt>() {
            Argument::Number(Scalar::Int(given.extract()?))
        } else if given.is_instance_of::<PyString>() {
            Argument::Text(given.extract()?)
        } else if let Ok(items) = given.cast::<PyList>() {
            Argument::List(
                items.iter().map(|item| self.argument(&item, operands)).collect::<PyResult<_>>()?,
            )
        } else if given.hasattr("number")? {
            operands.push(self.values[&given.extract::<Value>()?.number]);
            Argument::Tensor(operands.len() - 1)
        } else {
            // A dtype or a device shows in the results' types.
            given.extract().map_or(Argument::None, |float| Argument::Number(Scalar::Float(float)))
        })
    }
}
