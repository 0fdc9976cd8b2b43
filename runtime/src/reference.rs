//! The reference interpreter, for users.

use std::sync::Arc;

use hetr_graph::op::Variable;
use hetr_graph::reference::{Variables, run};
use hetr_graph::{Array, Function, Module, Op};
use ndarray::{AsArray, Dimension};

use crate::compile::check_variable;
use crate::results::variable_value;
use crate::{Element, Feed, Precision, Result, Results, Tensor};

/// A plain interpreter that defines what a graph means. It ignores hints, uses no pass and no
/// kernel, and is thousands of times slower than a [`Transformer`](crate::Transformer).
///
/// ```
/// use hetr::{Graph, Init, Precision, Reference};
///
/// let g = Graph::new();
/// let n = g.axis("n", 2);
/// let (x, w) = (g.input::<f32>("x", n), g.variable::<f32>("w", n, Init::Zeros));
/// let y = x.dot(w);
///
/// let mut reference = Reference::new().precision(Precision::F32);
/// reference.set(w, &[10f32, 1.])?;
/// assert_eq!(reference.run([y], [x.feed(&[4f32, 2.])])?.scalar::<f32>(y)?, 42.0);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Reference {
    variables: Variables,
    precision: Precision,
}

impl Reference {
    /// An interpreter that holds no variable yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Computes as a transformer of this [precision](crate::Builder::precision) does.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Computes the values and applies the updates among `outputs`.
    #[track_caller]
    pub fn run<'g, 'a>(
        &mut self,
        outputs: impl IntoIterator<Item = Tensor<'g>>,
        feeds: impl IntoIterator<Item = Feed<'a>>,
    ) -> Result<Results> {
        let function = Function::of(&outputs.into_iter().collect::<Vec<_>>())?;
        let feeds: Vec<_> = feeds.into_iter().collect();
        let mut binding = function.binding(&feeds)?;
        loop {
            let module = function.bind(&binding, self.precision)?;
            // It keeps every value until the call ends.
            let sizes = module.nodes.iter().map(|node| node.ty.bytes() as u64);
            crate::memory::check(
                &module,
                &[],
                sizes.fold(0, u64::saturating_add),
                crate::memory::limit(),
            )?;
            self.initialise(&function, &module)?;
            let values = run(&module, &feeds, &mut self.variables)?;
            let Some(prefix) = &module.prefix else {
                return Ok(Results::new(Arc::new(function), values, Default::default()));
            };
            binding.advance(prefix, values);
            binding.forget_handed();
        }
    }

    fn initialise(&mut self, function: &Function, module: &Module) -> Result<()> {
        for node in &module.nodes {
            let Op::Variable(Variable { name }) = &node.op else { continue };
            if !self.variables.contains_key(name) {
                let mut first =
                    run(&function.first_value(node.origin.source_op)?, &[], &mut self.variables)?;
                self.variables.insert(name.clone(), first.remove(0));
            }
            let held = &self.variables[name];
            check_variable(name, (held.dtype(), held.shape()), (node.ty.dtype, &node.ty.shape()))?;
        }
        Ok(())
    }

    /// Gives `variable` a new value. To read one, [`run`](Self::run) it.
    pub fn set<'a, T: Element, D: Dimension>(
        &mut self,
        variable: Tensor<'_>,
        value: impl AsArray<'a, T, D>,
    ) -> Result<()> {
        self.variables.insert(variable.name(), variable_value(variable, Array::from_view(value))?);
        Ok(())
    }
}
