//! The ONNX ops. Each file has a table of them, and the lowerings that are too long for a row.

mod attention;
mod control;
mod convolution;
mod detect;
mod elementwise;
mod indexed;
mod integer;
mod linear;
mod microsoft;
mod ml;
mod normalise;
mod packed;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod scatter;
mod select;
mod sequences;
mod shape;
mod source;

use hetr_graph::Val;

use crate::Result;
use crate::call::Call;
use crate::program::Node;
use crate::tensors::Tensors;
pub use microsoft::fuse_dequantize;
pub use normalise::{RUNNING_STATISTICS, batch_norm_trains};
pub use quantize::FAKE_QUANTIZE;

const TABLES: &[&[Operator]] = &[
    attention::TABLE,
    control::TABLE,
    convolution::TABLE,
    detect::TABLE,
    elementwise::TABLE,
    indexed::TABLE,
    linear::TABLE,
    normalise::TABLE,
    packed::TABLE,
    quantize::TABLE,
    recurrent::TABLE,
    reduce::TABLE,
    resize::TABLE,
    sample::TABLE,
    scatter::TABLE,
    select::TABLE,
    sequences::TABLE,
    shape::TABLE,
    source::TABLE,
];

type Values<'a> = Vec<Val<'a>>;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// From its first input to its one output, with no error of its own.
    Map(for<'a> fn(&Call<'a>, Val<'a>) -> Val<'a>),
    One(for<'a> fn(&Call<'a>) -> Result<Val<'a>>),
    Many(for<'a> fn(&Call<'a>) -> Result<Values<'a>>),
}

/// All that is known about an op. The lists are positions among its inputs.
pub struct Operator {
    /// With its domain, unless that is the standard's.
    pub name: &'static str,
    pub lowering: Lowering,
    /// Whether 16-bit floats are widened before it and rounded after it.
    pub is_formula: bool,
    /// Those whose values must be known at compile time.
    pub known: &'static [usize],
    /// Those in which a float initializer is a weight.
    pub weights: &'static [usize],
    /// Those in which it is a running statistic.
    pub statistics: &'static [usize],
    /// Those in which it is neither.
    pub settings: &'static [usize],
    /// Changes a node once, as it is read.
    pub prepare: Option<Prepare>,
}

type Prepare = fn(&mut Node, &mut Tensors) -> Result<()>;

pub fn find(name: &str) -> Option<&'static Operator> {
    let name = name
        .strip_prefix("com.microsoft.")
        .filter(|own| microsoft::STANDARD.contains(own))
        .unwrap_or(name);
    let tables = [TABLES, microsoft::TABLES, ml::TABLES].into_iter().flatten();
    tables.copied().flatten().find(|operator| operator.name == name)
}

const fn map(name: &'static str, lower: for<'a> fn(&Call<'a>, Val<'a>) -> Val<'a>) -> Operator {
    Operator::new(name, Lowering::Map(lower)).formula()
}

const fn one(name: &'static str, lower: for<'a> fn(&Call<'a>) -> Result<Val<'a>>) -> Operator {
    Operator::new(name, Lowering::One(lower))
}

const fn many(name: &'static str, lower: for<'a> fn(&Call<'a>) -> Result<Values<'a>>) -> Operator {
    Operator::new(name, Lowering::Many(lower))
}

impl Operator {
    const fn new(name: &'static str, lowering: Lowering) -> Self {
        Self {
            name,
            lowering,
            is_formula: false,
            known: &[],
            weights: &[],
            statistics: &[],
            settings: &[],
            prepare: None,
        }
    }

    const fn formula(self) -> Self {
        Self { is_formula: true, ..self }
    }

    const fn known(self, known: &'static [usize]) -> Self {
        Self { known, ..self }
    }

    const fn weights(self, weights: &'static [usize]) -> Self {
        Self { weights, ..self }
    }

    const fn statistics(self, statistics: &'static [usize]) -> Self {
        Self { statistics, ..self }
    }

    const fn settings(self, settings: &'static [usize]) -> Self {
        Self { settings, ..self }
    }

    const fn prepared(self, prepare: Prepare) -> Self {
        Self { prepare: Some(prepare), ..self }
    }

    /// Whether its results depend on more than the types of its inputs.
    pub fn reads_values(&self) -> bool {
        !matches!(self.name, "Shape" | "Size" | "EyeLike" | "SequenceLength")
    }

    pub fn takes_sequences(&self) -> bool {
        self.name.starts_with("Sequence")
            || matches!(self.name, "ConcatFromSequence" | "Identity" | "Loop")
    }
}
