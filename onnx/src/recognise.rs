//! Finds what an exporter has spelled out and only the file's nodes can tell: dropout, fake
//! quantization, and which value holds a classifier's logits. Composites are found later, among the
//! graph's own ops.

use std::collections::HashMap;

use hetr_graph::{Element, Match, Matchable, Pattern, pattern};

use crate::data::Data;
use crate::ops::FAKE_QUANTIZE;
use crate::program::{Attribute, Body, Node};
use crate::pytorch::Exporter;
use crate::roles::{Role, Roles};

/// What the last node of a match becomes, if the match holds. The others go if nothing reads them.
type Rewrite = fn(&Match<Value<'_>>, &Node) -> Option<Node>;

fn rules() -> [(Pattern, Rewrite); 3] {
    let draw = || pattern!([(RandomUniformLike) | (RandomUniform)]);
    let kept = || {
        pattern! {
            [(Less {draw()} keep) | (LessOrEqual {draw()} keep)
                | (Greater {draw()} drop) | (GreaterOrEqual {draw()} drop)]
        }
    };
    let mask = || pattern!([(Cast {kept()}) | (CastLike {kept()}) | (Floor (Add {draw()} keep))]);
    let masked = pattern! {
        [(Mul x (Div {mask()} divisor)) | (Mul (Div x divisor) {mask()})
            | (Div (Mul x {mask()}) divisor)
            | (Mul x (Mul {mask()} factor)) | (Mul (Mul x {mask()}) factor)
            | (Add (Mul x (Mul (mask = {mask()}) gain)) (Add (Mul (Add mask one) alpha) shift))]
    };

    let quantized = || pattern!((quantized = (QuantizeLinear x scale zero)));
    let restored = pattern! {
        (DequantizeLinear [{quantized()} | (Clip {quantized()} low high)] scale zero)
    };

    let probabilities = pattern! {
        [(Div (powers = (Exp x)) (ReduceSum powers)) | (Exp (LogSoftmax x))
            | (Where (IsNaN weights) 0.0 (weights = (Softmax x)))]
    };

    [(masked, dropout), (restored, fake_quantize), (probabilities, softmax)]
}

/// Dropout of channels or of whole paths, or alpha dropout, is passed over in evaluation. A mask
/// that no scale makes up for may be anything, such as a sample, so it is left alone.
fn dropout(found: &Match<Value<'_>>, node: &Node) -> Option<Node> {
    let number =
        |name| std::iter::successors(found.get(name).copied(), Value::before_cast).last()?.number();
    let keep = number("keep").or_else(|| Some(1.0 - number("drop")?));
    let scale = number("factor").or_else(|| Some(1.0 / number("divisor")?));
    // The numbers may have been rounded to bf16.
    let is_balanced = |(keep, scale): (f64, f64)| (keep * scale - 1.0).abs() < 0.01;
    let mut node = node.clone();
    node.modes.in_evaluation = Some(found["x"].name.into());
    (found.get("alpha").is_some() || keep.zip(scale).is_some_and(is_balanced)).then_some(node)
}

/// Both nodes must have the same axis and blocks.
fn fake_quantize(found: &Match<Value<'_>>, node: &Node) -> Option<Node> {
    let quantize = found["quantized"].producer()?;
    let layout = |node: &Node| [node.int("axis").unwrap_or(1), node.int("block_size").unwrap_or(0)];
    let input = |name| found.get(name).map_or("", |value| value.name).into();
    let is_undone = node.int("output_dtype").unwrap_or(0) == 0 && layout(quantize) == layout(node);
    is_undone.then(|| Node {
        operator: FAKE_QUANTIZE,
        inputs: ["x", "scale", "zero", "low", "high"].map(input).into(),
        opset: quantize.opset,
        attributes: quantize.attributes.clone(),
        ..node.clone()
    })
}

/// A loss asks for the logits before any shape is known.
fn softmax(found: &Match<Value<'_>>, node: &Node) -> Option<Node> {
    Some(Node { logits: Some(found["x"].name.into()), ..node.clone() })
}

pub fn recognise(body: &mut Body, exporter: &Exporter) {
    let roles = Roles::of(body, exporter);
    let initializers = body.initializers.iter().map(|(name, data)| (&**name, data));
    let constants =
        initializers.filter(|(name, data)| roles.role(name, data) == Role::Constant).collect();
    let (graph, rules) = (Graph { body, producers: body.producers(), constants }, rules());
    let replacement = |node: &Node| {
        let value = Value { graph: &graph, name: node.outputs.first()? };
        rules.iter().find_map(|(pattern, rewrite)| {
            let ways = pattern.matches(&value);
            ways.iter().filter(|way| !way["x"].name.is_empty()).find_map(|way| rewrite(way, node))
        })
    };
    let replacements: Vec<_> = body.nodes.iter().map(replacement).collect();
    for (node, replacement) in body.nodes.iter_mut().zip(replacements) {
        if let Some(replacement) = replacement {
            *node = replacement;
        }
    }
}

struct Graph<'b> {
    body: &'b Body,
    producers: HashMap<&'b str, usize>,
    constants: HashMap<&'b str, &'b Data>,
}

/// An input that is left out has an empty name.
#[derive(Clone, Copy)]
struct Value<'b> {
    graph: &'b Graph<'b>,
    name: &'b str,
}

impl<'b> Value<'b> {
    fn producer(self) -> Option<&'b Node> {
        let at = self.graph.producers.get(self.name).filter(|_| !self.name.is_empty())?;
        Some(&self.graph.body.nodes[*at])
    }

    fn before_cast(&self) -> Option<Self> {
        Some(self.operands_of("Cast").or_else(|| self.operands_of("CastLike"))?[0])
    }
}

impl Matchable for Value<'_> {
    fn operands_of(&self, op: &str) -> Option<Vec<Self>> {
        let node = self.producer().filter(|node| node.operator.name == op)?;
        let is_plain = match op {
            "ReduceSum" => node.int("keepdims") != Some(0),
            // Old files give its bounds as attributes.
            "Clip" => node.attributes.is_empty(),
            _ => true,
        };
        // No pattern has more than three.
        let input = |at: usize| Self { name: node.inputs.get(at).map_or("", |name| name), ..*self };
        is_plain.then(|| (0..3).map(input).collect())
    }

    fn number(&self) -> Option<f64> {
        let constant = self.producer().filter(|node| node.operator.name == "Constant");
        let attribute = |name| constant?.attributes.get(name);
        let data = match (attribute("value"), attribute("value_float")) {
            (_, Some(Attribute::Floats(one))) => return one.first().map(|&number| number.into()),
            (Some(Attribute::Tensor(data)), _) => data,
            _ => self.graph.constants.get(self.name)?,
        };
        // With more axes, it would add some to what it is combined with.
        let value = (data.elements() == 1 && data.shape.len() < 2).then(|| data.read().ok())??;
        value.scalars().next().map(f64::from_scalar)
    }

    fn is_same(&self, other: &Self) -> bool {
        self.name == other.name
    }
}
