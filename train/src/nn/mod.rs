//! Layers: ops together with the variables that they learn.
//!
//! A layer makes its variables when it is first applied, named after it and the enclosing
//! [scopes](hetr_runtime::Graph::scope) and placed like any op there. Applying it again shares them.
//!
//! ```
//! use hetr::nn::{LayerNorm, Linear};
//!
//! let g = hetr::Graph::new();
//! let (batch, width, hidden) = (g.open_axis("batch"), g.axis("width", 8), g.axis("hidden", 32));
//! let x = g.input::<f32>("x", [batch, width]);
//! let y = g.scope("block", || {
//!     let up = Linear::new("up", width, hidden).apply(LayerNorm::new("norm", width).apply(x));
//!     x + Linear::new("down", hidden, width).no_bias().apply(up.gelu().dropout(0.1))
//! });
//! assert_eq!(y.parameters()[2].name(), "block.up.weight");
//! ```
//!
//! A layer computes in the dtype of its input. For f16 and bf16 inputs its variables are f32 and
//! are cast as they are read, unless it is told a `dtype` for them. A layer that is given [`Weights`]
//! starts from those, in the dtype that they have.

mod attention;
mod cache;
mod experts;
mod linear;
mod norm;
mod quantize;
mod weights;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

pub use attention::Attention;
pub use cache::Cache;
pub use experts::Experts;
pub use linear::{Convolution, Embedding, Linear};
pub use norm::{BatchNorm, LayerNorm, RmsNorm};
pub use quantize::Quantize;
pub use weights::Weights;

use self::weights::{QUANTIZED, Sides};

/// The variables of one layer.
#[derive(Debug)]
struct Variables<'g> {
    layer: String,
    /// For the weight, in place of the layer's default.
    init: Option<Init>,
    dtype: Option<DType>,
    weights: Option<Weights>,
    /// By layer and name, for this layer and its parts.
    made: Rc<RefCell<HashMap<[String; 2], Tensor<'g>>>>,
}

impl<'g> Variables<'g> {
    fn new(layer: &str) -> Self {
        Self { layer: layer.into(), init: None, dtype: None, weights: None, made: Rc::default() }
    }

    /// Those of a layer inside this one.
    fn part(&self, layer: &str) -> Self {
        Self {
            layer: layer.into(),
            made: self.made.clone(),
            weights: self.weights.clone(),
            ..*self
        }
    }

    /// The variable called `name`, which `make` makes the first time.
    fn once(&self, name: &str, make: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        *self.made.borrow_mut().entry([self.layer.clone(), name.into()]).or_insert_with(make)
    }

    /// The variable called `name`, for inputs of dtype `input`.
    fn variable(
        &self,
        g: &'g Graph,
        name: &str,
        axes: &[Axis<'g>],
        init: Init,
        input: DType,
    ) -> Tensor<'g> {
        let init = self.init.filter(|_| name == "weight").unwrap_or(init);
        self.once(name, || self.make(g, name, axes, init, self.dtype.unwrap_or(input.widened())))
    }

    /// A new variable, from the weights if there are any.
    fn make(
        &self,
        g: &'g Graph,
        name: &str,
        axes: &[Axis<'g>],
        init: Init,
        dtype: DType,
    ) -> Tensor<'g> {
        match &self.weights {
            Some(weights) => weights.variable(g, name, axes),
            None => g.variable_of(dtype, name, axes, init),
        }
    }

    /// A [`variable`](Self::variable) in the dtype of the input `x`.
    fn read(&self, name: &str, axes: &[Axis<'g>], init: Init, x: Tensor<'g>) -> Tensor<'g> {
        converted(self.variable(x.graph(), name, axes, init, x.dtype()), x.dtype())
    }
}

/// The `weight` of a matmul. If it is quantised, it is to be multiplied by its factors.
#[derive(Clone, Copy)]
struct Matrix<'g> {
    weight: Tensor<'g>,
    /// That of its blocks, if it has any.
    format: Option<BlockFormat>,
    output_factors: Option<Tensor<'g>>,
    input_factors: Option<Tensor<'g>>,
}

impl<'g> Variables<'g> {
    fn matrix(&self, g: &'g Graph, sides: Sides<'_, 'g>, init: Init, input: DType) -> Matrix<'g> {
        let whole =
            |weight, format| Matrix { weight, format, output_factors: None, input_factors: None };
        if let Some(weights) = &self.weights
            && let Some(format) = weights.format(g)
        {
            return whole(self.once("weight", || weights.blocks(g, sides, format)), Some(format));
        }
        let Some(weights) = self.weights.as_ref().filter(|weights| weights.is_quantized()) else {
            return whole(self.variable(g, "weight", &sides.axes(), init, input), None);
        };
        let mut made = None;
        let mut part = |at: usize| {
            self.once(QUANTIZED[at], || made.get_or_insert_with(|| weights.quantized(g, sides))[at])
        };
        Matrix {
            weight: part(0),
            format: None,
            output_factors: Some(part(1)),
            input_factors: sides.is_table.then(|| part(2)),
        }
    }
}

/// A cast that adds no op where none is needed.
pub(crate) fn converted(x: Tensor<'_>, dtype: DType) -> Tensor<'_> {
    if x.dtype() == dtype { x } else { x.cast(dtype) }
}

/// Gives layers the options of their [`Variables`].
macro_rules! variable_options {
    ($($layer:ident),*) => {$(
        impl $layer<'_> {
            /// Sets how the weight starts.
            pub fn init(mut self, init: hetr_runtime::Init) -> Self {
                self.variables.init = Some(init);
                self
            }

            /// Stores the parameters in this dtype.
            pub fn dtype(mut self, dtype: hetr_runtime::DType) -> Self {
                self.variables.dtype = Some(dtype);
                self
            }

            /// Starts each parameter from the tensor that has its whole name, and keeps it in that
            /// tensor's dtype.
            pub fn weights(mut self, weights: &$crate::nn::Weights) -> Self {
                self.variables.weights = Some(weights.clone());
                self
            }
        }
    )*};
}
use hetr_graph::BlockFormat;
use hetr_runtime::{Axis, DType, Graph, Init, Tensor};
use variable_options;
