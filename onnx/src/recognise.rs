//! Finds the composites that an exporter has spelled out.
//!
//! The last node of a match is replaced, and the others go if nothing else reads them. Spelled-out
//! dropout stays, and is marked to be passed over in evaluation.

use std::collections::HashMap;

use hetr_graph::Element;

use crate::data::Data;
use crate::ops::{self, Operator};
use crate::program::{Attribute, Body, Node};
use crate::pytorch::Origin;
use crate::roles::{Role, Roles};

/// A tree of nodes.
enum Pattern {
    /// A node of this op with these first inputs, in either order for `Add` and `Mul`.
    Op(&'static str, Vec<Pattern>),
    /// Any value; the same one wherever the name appears.
    Any(&'static str),
    /// The same, if it is a constant with one element.
    Scalar(&'static str),
    /// A constant with one element and no more than one axis, which is about this.
    Number(f64),
    /// The same value as the name has elsewhere, which also matches the pattern.
    Named(&'static str, Box<Pattern>),
    /// As `Any`, but the input may be left out.
    Optional(&'static str),
    /// The first of these that leads to a match.
    Either(Vec<Pattern>),
}

/// `(Op inputs..)`, `[this | that]`, `(const name)`, `(name = pattern)`, `{rust}` and so on.
macro_rules! pattern {
    ($number:literal) => { Pattern::Number($number) };
    ($name:ident) => { Pattern::Any(stringify!($name)) };
    ((const $name:ident)) => { Pattern::Scalar(stringify!($name)) };
    ((?$name:ident)) => { Pattern::Optional(stringify!($name)) };
    (($name:ident = $inner:tt)) => {
        Pattern::Named(stringify!($name), Box::new(pattern!($inner)))
    };
    (($op:ident $($input:tt)*)) => { Pattern::Op(stringify!($op), vec![$(pattern!($input)),*]) };
    ([$($choice:tt)|*]) => { Pattern::Either(vec![$(pattern!($choice)),*]) };
    ({$made:expr}) => { $made };
}

/// What a match becomes: a node whose inputs are these names, and whose attributes and opset are
/// those of the node that makes `like`.
struct Rule {
    pattern: Pattern,
    operator: &'static Operator,
    inputs: &'static [&'static str],
    like: Option<&'static str>,
}

fn rules() -> [Rule; 7] {
    let layer_norm = pattern! {
        (Div (centred = (Sub x (ReduceMean x)))
            (Sqrt (Add (ReduceMean [(Pow centred 2.0) | (Mul centred centred)]) (const epsilon))))
    };

    let cube = || pattern!([(Pow x 3.0) | (Mul x (Mul x x))]);
    let cubic = || pattern!([(Mul 0.044_715 {cube()}) | (Mul x (Mul x (Mul x 0.044_715)))]);
    let gate = || pattern!((Add 1.0 (Tanh (Mul 0.797_884_56 (Add x {cubic()})))));
    let gelu = pattern! {
        [(Mul (Mul x 0.5) {gate()}) | (Mul 0.5 (Mul x {gate()})) | (Mul x (Mul 0.5 {gate()}))]
    };

    let product = || pattern!((MatMul [(Mul q (const q_scale)) | q] [(Mul k (const k_scale)) | k]));
    let scaled = || pattern!([(Div {product()} (const divisor)) | (Mul {product()} (const scale))]);
    let scores = || pattern!([{ scaled() } | { product() }]);
    let softmax = || pattern!((weights = (Softmax [(Add {scores()} mask) | {scores()}])));
    let attention = pattern! {
        (MatMul [{softmax()} | (Where (guard = (IsNaN weights)) 0.0 {softmax()})] v)
    };
    let guarded = pattern!((Where (guard = (IsNaN weights)) 0.0 (weights = (Softmax x))));
    let quotient = pattern!((Div (powers = (Exp x)) (sum = (ReduceSum powers (?axes)))));

    let quantized = || pattern!((quantized = (QuantizeLinear x scale (?zero))));
    let fake_quantized = pattern! {
        (DequantizeLinear [{quantized()} | (Clip {quantized()} (?low) (?high))] scale (?zero))
    };

    let attention_inputs = &["q", "k", "v", "mask", "divisor", "scale", "q_scale", "k_scale"];
    [
        Rule {
            pattern: layer_norm,
            operator: ops::SPELLED_OUT_LAYER_NORM,
            inputs: &["x", "epsilon"],
            like: None,
        },
        Rule { pattern: gelu, operator: ops::SPELLED_OUT_GELU, inputs: &["x"], like: None },
        Rule {
            pattern: attention,
            operator: ops::SPELLED_OUT_ATTENTION,
            inputs: attention_inputs,
            like: Some("weights"),
        },
        Rule {
            pattern: guarded,
            operator: ops::GUARDED_SOFTMAX,
            inputs: &["x"],
            like: Some("weights"),
        },
        Rule {
            pattern: pattern!((Exp (logs = (LogSoftmax x)))),
            operator: ops::GUARDED_SOFTMAX,
            inputs: &["x"],
            like: Some("logs"),
        },
        Rule {
            pattern: quotient,
            operator: ops::SPELLED_OUT_SOFTMAX,
            inputs: &["x", "axes"],
            like: Some("sum"),
        },
        Rule {
            pattern: fake_quantized,
            operator: ops::FAKE_QUANTIZE,
            inputs: &["x", "scale", "zero", "low", "high"],
            like: Some("quantized"),
        },
    ]
}

/// Dropout of `x` by a mask of its own: of channels, of whole paths, or alpha dropout. A mask that
/// nothing makes up for may be anything, such as a sample, so it is left alone.
fn dropout() -> Pattern {
    let draw = || pattern!([(RandomUniformLike) | (RandomUniform)]);
    let kept = || {
        pattern! {
            [(Less {draw()} keep) | (LessOrEqual {draw()} keep)
                | (Greater {draw()} drop) | (GreaterOrEqual {draw()} drop)]
        }
    };
    let mask = || pattern!([(Cast {kept()}) | (CastLike {kept()}) | (Floor (Add {draw()} keep))]);
    pattern! {
        [(Mul x (Div {mask()} divisor)) | (Mul (Div x divisor) {mask()})
            | (Div (Mul x {mask()}) divisor)
            | (Mul x (Mul {mask()} factor)) | (Mul (Mul x {mask()}) factor)
            | (Add (Mul x (Mul (mask = {mask()}) gain)) (Add (Mul (Add mask one) alpha) shift))]
    }
}

/// The value that each name of a pattern stands for.
type Found<'b> = Vec<(&'static str, &'b str)>;

struct Matcher<'b> {
    body: &'b Body,
    makers: HashMap<&'b str, usize>,
    initializers: HashMap<&'b str, &'b Data>,
}

pub fn recognise(body: &mut Body, origin: &Origin) {
    // A scale that is learnt is no part of a composite.
    let roles = Roles::of(body, origin);
    let initializers = body.initializers.iter().map(|(name, data)| (&**name, data));
    let initializers =
        initializers.filter(|(name, data)| roles.role(name, data) == Role::Constant).collect();
    let matcher = Matcher { body, makers: body.makers(), initializers };
    let (rules, dropout) = (rules(), dropout());
    let replacement = |node| {
        let composite = rules.iter().find_map(|rule| matcher.apply(rule, node));
        composite.or_else(|| matcher.only_in_training(&dropout, node))
    };
    let replacements: Vec<_> = body.nodes.iter().map(replacement).collect();
    for (node, replacement) in body.nodes.iter_mut().zip(replacements) {
        if let Some(replacement) = replacement {
            *node = replacement;
        }
    }
}

impl<'b> Matcher<'b> {
    /// Each way in which `node` ends the pattern.
    fn find(&self, pattern: &Pattern, node: &'b Node) -> Vec<HashMap<&'static str, &'b str>> {
        let ways = node.outputs.first().map(|value| self.matches(pattern, value, Found::new()));
        ways.into_iter().flatten().map(HashMap::from_iter).collect()
    }

    fn only_in_training(&self, pattern: &Pattern, node: &'b Node) -> Option<Node> {
        let found = self.find(pattern, node).into_iter().find(|way| self.keeps_mean(way))?;
        let mut node = node.clone();
        node.modes.in_evaluation = Some(found["x"].into());
        Some(node)
    }

    /// Whether the scale of a dropout makes up for what its mask drops.
    fn keeps_mean(&self, found: &HashMap<&str, &'b str>) -> bool {
        let number = |name| {
            let operand = |&value: &&'b str| {
                let is_cast = |node: &&Node| matches!(node.operator.name, "Cast" | "CastLike");
                Some(&**self.maker(value).filter(is_cast)?.inputs.first()?)
            };
            self.number(std::iter::successors(found.get(name).copied(), operand).last()?)
        };
        let keep = number("keep").or_else(|| Some(1.0 - number("drop")?));
        let scale = number("factor").or_else(|| Some(1.0 / number("divisor")?));
        // The numbers may have been rounded to bf16.
        let is_balanced = |(keep, scale): (f64, f64)| (keep * scale - 1.0).abs() < 0.01;
        found.contains_key("alpha") || keep.zip(scale).is_some_and(is_balanced)
    }

    fn apply(&self, rule: &Rule, node: &'b Node) -> Option<Node> {
        let found = self.find(&rule.pattern, node).into_iter().next()?;
        let value = |name: &str| found.get(name).copied();
        let like = rule.like.and_then(|name| self.maker(value(name)?));
        let mut attributes = like.map(|like| like.attributes.clone()).unwrap_or_default();
        attributes.extend(value("guard").map(|_| ("zero_nans".into(), Attribute::Ints(vec![1]))));
        Some(Node {
            operator: rule.operator,
            inputs: rule.inputs.iter().map(|name| value(name).unwrap_or_default().into()).collect(),
            opset: like.unwrap_or(node).opset,
            attributes,
            ..node.clone()
        })
    }

    fn maker(&self, value: &str) -> Option<&'b Node> {
        self.makers.get(value).map(|&at| &self.body.nodes[at])
    }

    /// The one element of a constant that adds no axes to what it is combined with.
    fn number(&self, value: &str) -> Option<f64> {
        let constant = self.maker(value).filter(|node| node.operator.name == "Constant");
        if let Some(Attribute::Floats(one)) =
            constant.and_then(|it| it.attributes.get("value_float"))
        {
            return one.first().map(|&number| number.into());
        }
        let data = match constant.and_then(|node| node.attributes.get("value")) {
            Some(Attribute::Tensor(data)) => data,
            _ => self.initializers.get(value)?,
        };
        let value = (data.elements() == 1 && data.shape.len() < 2).then(|| data.read().ok())??;
        value.scalars().next().map(f64::from_scalar)
    }

    /// A sum or a mean matches only if it keeps its axes, and a mean only along the last one.
    fn is_plain(&self, node: &Node) -> bool {
        let is_last = || match node.attributes.get("axes") {
            Some(Attribute::Ints(axes)) => axes == &[-1],
            _ => node.inputs.get(1).and_then(|axes| self.number(axes)) == Some(-1.0),
        };
        match node.operator.name {
            "ReduceMean" => node.int("keepdims") != Some(0) && is_last(),
            "ReduceSum" => node.int("keepdims") != Some(0),
            // Old files give its bounds as attributes.
            "Clip" => node.attributes.is_empty(),
            "DequantizeLinear" => self.undoes_its_input(node),
            _ => true,
        }
    }

    /// Whether a `DequantizeLinear` has the axis and blocks of the `QuantizeLinear` before it.
    fn undoes_its_input(&self, node: &Node) -> bool {
        let before = |node: &Node| self.maker(node.inputs.first()?);
        let mut earlier = std::iter::successors(before(node), |node| before(node)).take(2);
        let layout =
            |node: &Node| [node.int("axis").unwrap_or(1), node.int("block_size").unwrap_or(0)];
        let quantize = earlier.find(|node| node.operator.name == "QuantizeLinear");
        node.int("output_dtype").unwrap_or(0) == 0 && quantize.map(layout) == Some(layout(node))
    }

    /// Every way in which `value` matches, given what was `found` so far.
    fn matches(&self, pattern: &Pattern, value: &'b str, mut found: Found<'b>) -> Vec<Found<'b>> {
        let is_match = match pattern {
            Pattern::Number(number) => {
                self.number(value).is_some_and(|it| (it - number).abs() <= 1e-6 * number)
            }
            Pattern::Scalar(_) if self.number(value).is_none() => false,
            Pattern::Any(name)
            | Pattern::Optional(name)
            | Pattern::Scalar(name)
            | Pattern::Named(name, _) => {
                found.push((name, value));
                (!value.is_empty() || matches!(pattern, Pattern::Optional(_)))
                    && found.iter().all(|earlier| earlier.0 != *name || earlier.1 == value)
            }
            Pattern::Either(choices) => {
                return choices
                    .iter()
                    .flat_map(|it| self.matches(it, value, found.clone()))
                    .collect();
            }
            Pattern::Op(name, inputs) => {
                let fits = |node: &&Node| node.operator.name == *name && self.is_plain(node);
                let Some(node) = self.maker(value).filter(fits) else { return Vec::new() };
                let in_order = |first: usize| {
                    (0..inputs.len()).fold(vec![found.clone()], |ways, at| {
                        let input = node.inputs.get((first + at) % inputs.len());
                        let input = input.map_or("", |name| name);
                        ways.into_iter()
                            .flat_map(|way| self.matches(&inputs[at], input, way))
                            .collect()
                    })
                };
                return (0..if matches!(*name, "Add" | "Mul") { 2 } else { 1 })
                    .flat_map(in_order)
                    .collect();
            }
        };
        match pattern {
            Pattern::Named(_, inner) if is_match => self.matches(inner, value, found),
            _ => Vec::from_iter(is_match.then_some(found)),
        }
    }
}
