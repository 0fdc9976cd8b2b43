//! One node at the moment it is lowered: its operands and its attributes.
//!
//! An attribute of the wrong type is noted in the [`Emitter`] and reads as its default.

use std::collections::HashMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use hetr_graph::{Array, DType, Element, Emitter, Kind, MAX_ELEMENTS, Val};

use crate::data::dtype;
use crate::ops::{self, Lowering, Operator};
use crate::program::{Attribute, Body, Node};
use crate::sequence::{self, is_sequence};
use crate::{Result, ensure};

/// The name in a scope of the number from which a node's random draws stem. No value can have it.
pub const RANDOM: &str = "";
/// The most that a count in an attribute may be, so that its product with a length fits.
const MAX_COUNT: i64 = 1 << 19;

/// Values by name.
pub type Scope<'a> = HashMap<&'a str, Val<'a>>;

pub struct Call<'a> {
    pub emitter: &'a Emitter,
    pub node: &'a Node,
    /// Whether the computation is in training mode.
    pub trains: bool,
    pub operands: Vec<Option<Val<'a>>>,
    /// What its subgraphs read from outside.
    captured: Scope<'a>,
}

/// Whether the node may draw random numbers.
pub fn draws(node: &Node) -> bool {
    let name = node.operator.name;
    name.starts_with("Random") || name == "Dropout" && (node.inputs.len() > 2 || node.opset < 12)
}

/// The values of `node`, whose operands are in `scope`.
pub fn lower<'a>(
    emitter: &'a Emitter,
    node: &'a Node,
    scope: &Scope<'a>,
    trains: bool,
) -> Result<Vec<Val<'a>>> {
    if let Some(problem) = node.modes.refusal.as_ref().filter(|_| trains) {
        return Err(format!("it cannot be trained: {problem}"));
    }
    let find = |name: &'a str| scope.get(name).map(|&value| (name, value));
    let operand =
        |name: &'a String| find(name).filter(|_| !name.is_empty()).map(|(_, value)| value);
    let operands: Vec<_> = node.inputs.iter().map(operand).collect();
    let captured =
        node.captures.iter().map(|name| &**name).chain([RANDOM]).filter_map(find).collect();
    let (mut call, operator) = (Call { emitter, node, trains, operands, captured }, node.operator);
    let has_sequence = call.operands.iter().flatten().any(is_sequence);
    ensure!(!has_sequence || operator.takes_sequences(), "{} takes no sequence", operator.name);

    // A formula rounds once, like any single op.
    let is_half = |dtype: &DType| dtype.kind() == Kind::Float && dtype.is_low_precision();
    let half =
        call.optional(0).map(Val::dtype).filter(|dtype| operator.is_formula && is_half(dtype));
    for operand in call.operands.iter_mut().flatten().filter(|_| half.is_some()) {
        *operand = if is_half(&operand.dtype()) { operand.widened() } else { *operand };
    }
    let values = call.lower(operator);
    let rounded = |value: Val<'a>| match half {
        Some(half) if value.dtype() == DType::F32 => value.cast(half),
        _ => value,
    };
    let values = values.map(|values| values.into_iter().map(rounded).collect());
    emitter.check().and(values).map_err(|problem| format!("{}: {problem}", operator.name))
}

/// The position that `axis` stands for, which may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&position), "there is no axis {axis} among {rank}");
    Ok(position as usize)
}

/// The positions of `axes`, which must differ.
pub fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(axes.len() <= rank, "it names {} axes of {rank}", axes.len());
    let found = axes.iter().map(|&given| axis(given, rank)).collect::<Result<Vec<_>>>()?;
    let differ = (0..found.len()).all(|at| !found[..at].contains(&found[at]));
    ensure!(differ, "the axes {axes:?} repeat");
    Ok(found)
}

pub fn length(len: i64) -> Result<usize> {
    let valid = usize::try_from(len).ok().filter(|&len| len <= MAX_ELEMENTS);
    valid.ok_or_else(|| format!("{len} is not a length"))
}

/// The lengths of a tensor that is within the limits.
pub fn shape(lengths: &[i64]) -> Result<Vec<usize>> {
    let shape = lengths.iter().map(|&len| length(len)).collect::<Result<Vec<_>>>()?;
    hetr_graph::Type::check_shape(shape.iter().copied())?;
    Ok(shape)
}

impl<'a> Call<'a> {
    fn lower(&self, operator: &Operator) -> Result<Vec<Val<'a>>> {
        match operator.lowering {
            Lowering::Map(lower) => self.input(0).map(|x| vec![lower(self, x)]),
            Lowering::One(lower) => lower(self).map(|value| vec![value]),
            Lowering::Many(lower) => lower(self),
        }
    }

    /// What another `op` gives for these `operands` and its attributes.
    pub fn lower_as(&self, op: &str, operands: Vec<Option<Val<'a>>>) -> Result<Vec<Val<'a>>> {
        Self { operands, captured: Scope::new(), ..*self }
            .lower(ops::find(op).expect("it is in the table"))
    }

    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    /// Whether evaluation overrides the training mode that the file gives it.
    pub fn is_evaluated(&self) -> bool {
        self.node.modes.follows_mode && !self.trains
    }

    /// Whether the output at `position` has a name.
    pub fn wants(&self, position: usize) -> bool {
        self.node.outputs.get(position).is_some_and(|name| !name.is_empty())
    }

    pub fn optional(&self, position: usize) -> Option<Val<'a>> {
        self.operands.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Result<Val<'a>> {
        self.optional(position).ok_or_else(|| format!("it lacks input {position}"))
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[Val<'a>; N]> {
        let inputs = (0..N).map(|position| self.input(position)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|position| inputs[position]))
    }

    /// All its inputs; at least one.
    pub fn all(&self) -> Result<Vec<Val<'a>>> {
        (0..self.operands.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// An input whose number of axes is among `ranks`.
    pub fn ranked(&self, position: usize, ranks: impl RangeBounds<usize>) -> Result<Val<'a>> {
        let x = self.input(position)?;
        ensure!(
            ranks.contains(&x.rank()),
            "input {position} cannot have the shape {:?}",
            x.shape()
        );
        Ok(x)
    }

    /// The value of an input that decides a shape.
    pub fn known(&self, position: usize) -> Result<Arc<Array>> {
        debug_assert!(self.node.operator.known.contains(&position), "the table does not list it");
        sequence::known(self.input(position)?)
    }

    pub fn known_as<T: Element>(&self, position: usize) -> Result<Vec<T>> {
        Ok(self.known(position)?.scalars().map(T::from_scalar).collect())
    }

    pub fn known_scalar<T: Element>(&self, position: usize) -> Result<T> {
        let values = self.known_as(position)?;
        ensure!(values.len() == 1, "input {position} has {} elements, not one", values.len());
        Ok(values[0])
    }

    /// Integers that older opsets give as an attribute, and newer ones as an input.
    pub fn ints_or_input(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.optional(position) {
            Some(_) => self.known_as(position).map(Some),
            None => Ok(self.ints(name).map(Vec::from)),
        }
    }

    fn attribute<T>(&self, name: &str, read: fn(&'a Attribute) -> Option<T>) -> Option<T> {
        let value = read(self.node.attributes.get(name)?);
        value.or_else(|| self.emitter.fail(format!("attribute {name} has the wrong type"), None))
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(
            name,
            |found| if let Attribute::Ints(ints) = found { Some(&ints[..]) } else { None },
        )
    }

    pub fn floats(&self, name: &str) -> Option<&'a [f32]> {
        self.attribute(
            name,
            |found| if let Attribute::Floats(all) = found { Some(&all[..]) } else { None },
        )
    }

    pub fn texts(&self, name: &str) -> Option<&'a [String]> {
        self.attribute(
            name,
            |found| if let Attribute::Texts(all) = found { Some(&all[..]) } else { None },
        )
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Arc<Array>>> {
        let data = self.attribute(name, |found| {
            if let Attribute::Tensor(data) = found { Some(data) } else { None }
        });
        data.map(|data| data.read()).transpose()
    }

    pub fn body(&self, name: &str) -> Result<&'a Body> {
        let body = self.attribute(name, |found| {
            if let Attribute::Graph(body) = found { Some(body) } else { None }
        });
        body.ok_or_else(|| format!("it lacks {name}"))
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.ints(name).and_then(<[_]>::first).map_or(default, |int| *int)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f64 {
        self.floats(name).and_then(<[_]>::first).map_or(default, |float| *float).into()
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.texts(name).and_then(<[_]>::first).map_or(choices[0], |text| text);
        let found = choices.iter().find(|choice| **choice == given);
        found.copied().ok_or_else(|| format!("{name} {given:?} is not among {choices:?}"))
    }

    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        Some(self.int(name, 0)).filter(|&number| number != 0).map_or(Ok(default), dtype)
    }

    /// The attribute `axis`, of a tensor of this rank.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis", default), rank)
    }

    /// `len` small numbers, each at least `least`, which is also their default.
    pub fn counts(&self, name: &str, len: usize, least: i64) -> Result<Vec<usize>> {
        let counts = self.ints(name).map_or(vec![least; len], Vec::from);
        let valid =
            counts.len() == len && counts.iter().all(|count| (least..=MAX_COUNT).contains(count));
        ensure!(valid, "{name} must be {len} of {least} to {MAX_COUNT}, not {counts:?}");
        Ok(counts.into_iter().map(|count| count as usize).collect())
    }

    /// One small number, which is at least one and by default one.
    pub fn count(&self, name: &str) -> Result<usize> {
        Ok(self.counts(name, 1, 1)?[0])
    }

    /// A number drawn anew in each call, from `[0, 1)`.
    pub fn random(&self) -> Result<Val<'a>> {
        let drawn = self.captured.get(RANDOM).copied();
        drawn.ok_or_else(|| "random draws in a subgraph are not supported".into())
    }

    /// The same call, whose subgraphs read `change` of each value from outside.
    pub fn with_captures(&self, change: impl Fn(Val<'a>) -> Val<'a>) -> Self {
        let mut captured = self.captured.clone();
        for name in &self.node.captures {
            captured.entry(name).and_modify(|value| *value = change(*value));
        }
        Self { operands: self.operands.clone(), captured, ..*self }
    }

    /// The outputs of a subgraph.
    pub fn run(&self, body: &'a Body, inputs: &[Val<'a>]) -> Result<Vec<Val<'a>>> {
        let (takes, given) = (body.inputs.len(), inputs.len());
        ensure!(takes == given, "its subgraph takes {takes} inputs, not {given}");
        self.emitter.count_unrolled(self.captured.len() + body.nodes.len() + 1)?;
        let mut scope = self.captured.clone();
        let define = |scope: &mut Scope<'a>, names: &'a [String], values: &[Val<'a>]| {
            let named = names.iter().map(|name| &**name).zip(values.iter().copied());
            scope.extend(named.filter(|(name, _)| !name.is_empty()));
        };
        define(&mut scope, &body.inputs, inputs);
        for (name, data) in &body.initializers {
            define(&mut scope, std::slice::from_ref(name), &[self.emitter.constant(data.read()?)]);
        }
        for node in &body.nodes {
            let values = lower(self.emitter, node, &scope, self.trains)
                .map_err(|problem| format!("{}: {problem}", node.name))?;
            define(&mut scope, &node.outputs, &values);
        }
        let output =
            |name: &String| scope.get(&**name).copied().ok_or(format!("{name:?} is not made"));
        body.outputs.iter().map(output).collect()
    }
}
