//! Reads a model's nodes: functions are inlined, unknown ops are refused, and each node comes after
//! those that it reads.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::data::{Data, Files};
use crate::ops::{self};
use crate::program::{Attribute, Body, Node};
use crate::pytorch::AtenCall;
use crate::tensors::Tensors;
use crate::{Result, ensure, proto};

const OPSETS: RangeInclusive<i64> = 7..=29;
/// The ops that mean the same in earlier opsets. Exporters of scikit-learn name the earliest that will do.
const UNCHANGED: &[&str] = &[
    "ArgMax",
    "ArgMin",
    "Constant",
    "Flatten",
    "Gather",
    "Identity",
    "MatMul",
    "Neg",
    "Not",
    "Relu",
    "Shape",
    "Sigmoid",
    "Softmax",
    "Transpose",
];
/// The most nodes, once functions are inlined.
const MAX_NODES: usize = 1 << 18;
/// How deep functions and subgraphs may nest.
pub const MAX_DEPTH: usize = 32;
const MAX_NAMED_CLASSES: i64 = 1 << 16;

/// What the names in a function's body stand for at one call. The main graph has the default.
#[derive(Default)]
struct Frame<'m> {
    prefix: String,
    /// Tells apart calls that have one name.
    call: usize,
    values: HashMap<&'m str, String>,
    attributes: BTreeMap<String, Attribute>,
    opset: Option<i64>,
    aten: AtenCall,
}

impl Frame<'_> {
    fn value(&self, name: &str) -> String {
        match self.values.get(name) {
            Some(actual) => actual.clone(),
            None if name.is_empty() => String::new(),
            None if self.call == 0 => name.into(),
            None => format!("{}{name}@{}", self.prefix, self.call),
        }
    }
}

struct Reader<'m> {
    functions: HashMap<[&'m str; 3], &'m proto::Function>,
    files: &'m mut Files,
    /// How many nodes each has, and the first of them.
    unsupported: BTreeMap<String, (usize, String)>,
    /// It is reported only if all ops are supported, which matters more.
    bad_tensor: Option<String>,
    nodes: usize,
    tensors: Tensors,
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn opset(imports: &[proto::Opset]) -> Option<i64> {
    imports.iter().find(|import| is_standard(&import.domain)).map(|import| import.version)
}

/// The main graph. No tensor is read.
pub fn read(model: &proto::Model, files: &mut Files) -> Result<Body> {
    let graph = model.graph.as_ref().ok_or("it has no graph: it is truncated or not ONNX")?;
    ensure!(!model.opset_import.is_empty(), "it names no opset: it is truncated or too old");
    let functions = model
        .functions
        .iter()
        .map(|function| ([&*function.domain, &function.name, &function.overload], function));
    let (functions, unsupported) = (functions.collect(), BTreeMap::new());
    let tensors = Tensors::default();
    let mut reader = Reader { functions, files, unsupported, bad_tensor: None, nodes: 0, tensors };
    let body =
        reader.body(graph, &Frame { opset: opset(&model.opset_import), ..Frame::default() }, 0);
    let list = reader.unsupported.iter().map(|(op, (count, first))| match count {
        1 => format!("{op} (node {first:?})"),
        _ => format!("{op} ({count} nodes, the first {first:?})"),
    });
    let list = list.collect::<Vec<_>>().join(", ");
    ensure!(list.is_empty(), "it has ops that are not supported: {list}");
    let mut body = reader.bad_tensor.map_or(body, Err)?;
    body.initializers.extend(reader.tensors.added);
    body.outputs = tensor_outputs(&body)?;
    body.sort()?;
    match body.free().first() {
        Some(name) => Err(format!("the value {name:?} is read, but nothing makes it")),
        None => Ok(body),
    }
}

/// The outputs of the main graph, with the items of a sequence in its place.
fn tensor_outputs(body: &Body) -> Result<Vec<String>> {
    let makers: HashMap<_, _> =
        body.nodes.iter().filter_map(|node| Some((node.outputs.first()?, node))).collect();
    let mut outputs = Vec::new();
    for name in &body.outputs {
        match makers.get(name).map(|node| (node.operator.name, node)) {
            Some(("SequenceConstruct", node)) => outputs.extend(node.inputs.iter().cloned()),
            Some(("SequenceEmpty" | "SequenceErase" | "SequenceInsert" | "SplitToSequence", _)) => {
                return Err(format!("the output {name:?} is a sequence, which is not supported"));
            }
            _ => outputs.push(name.clone()),
        }
    }
    Ok(outputs)
}

/// The positions of a list of strings, if `graph` only picks from it as from the names of classes.
fn class_positions(tensor: &proto::Tensor, graph: &proto::Graph) -> Result<Option<proto::Tensor>> {
    const STRING: i32 = 8;
    const I64: i32 = 7;
    let (STRING, &[count @ (0..)]) = (tensor.data_type, &tensor.dims[..]) else { return Ok(None) };
    let mut readers = graph.node.iter().filter(|node| node.input.contains(&tensor.name));
    let picks = |node: &proto::Node| node.op_type == "ArrayFeatureExtractor";
    if !(readers.next().is_some_and(picks) && readers.all(picks)) {
        return Ok(None);
    }
    ensure!(
        count <= MAX_NAMED_CLASSES,
        "{:?} names more than {MAX_NAMED_CLASSES} classes",
        tensor.name
    );
    Ok(Some(proto::Tensor { data_type: I64, int64_data: (0..count).collect(), ..tensor.clone() }))
}

impl<'m> Reader<'m> {
    fn body(&mut self, graph: &proto::Graph, frame: &Frame<'_>, depth: usize) -> Result<Body> {
        ensure!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported");
        // Old files list their initializers among the inputs.
        let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let inputs = graph.input.iter().filter(|input| !stored.contains(&input.name));
        let mut body = Body {
            inputs: inputs.map(|input| frame.value(&input.name)).collect(),
            outputs: graph.output.iter().map(|output| frame.value(&output.name)).collect(),
            ..Body::default()
        };
        for tensor in &graph.initializer {
            let name = frame.value(&tensor.name);
            let positions = class_positions(tensor, graph)?;
            let tensor = positions.as_ref().unwrap_or(tensor);
            body.initializers.extend(self.data(tensor, &name).map(|data| (name, data)));
        }
        self.tensors.visible.extend(body.initializers.iter().cloned());
        self.nodes(&graph.node, frame, depth, &mut body.nodes)?;
        self.fuse(&mut body)?;
        let made = body.nodes.iter().flat_map(|node| &node.outputs);
        for name in body.initializers.iter().map(|(name, _)| name).chain(made) {
            self.tensors.visible.remove(name);
        }
        let given = body.initializers.iter().map(|(name, _)| name).chain(&body.inputs);
        let is_named = given.chain(&body.outputs).all(|name| !name.is_empty());
        ensure!(is_named, "an input, an initializer or an output has no name");
        body.sort()?;
        Ok(body)
    }

    /// Has each matmul of dequantized weights read them as they are stored, where that is faster.
    fn fuse(&mut self, body: &mut Body) -> Result<()> {
        let dequantized = body.nodes.iter().filter(|node| node.operator.name == "DequantizeLinear");
        let producers: HashMap<_, _> = dequantized
            .filter_map(|node| Some((node.outputs.first()?.clone(), node.clone())))
            .collect();
        for node in body.nodes.iter_mut().filter(|node| node.operator.name == "MatMul") {
            if let Some(producer) = node.inputs.get(1).and_then(|name| producers.get(name)) {
                ops::fuse_dequantize(node, producer, &mut self.tensors)?;
            }
        }
        Ok(())
    }

    fn data(&mut self, tensor: &proto::Tensor, name: &str) -> Option<Data> {
        let note =
            |problem| _ = self.bad_tensor.get_or_insert(format!("tensor {name:?}: {problem}"));
        self.files.data(tensor).map_err(note).ok()
    }

    fn nodes(
        &mut self,
        nodes: &[proto::Node],
        frame: &Frame<'_>,
        depth: usize,
        into: &mut Vec<Node>,
    ) -> Result<()> {
        for node in nodes {
            self.nodes += 1;
            ensure!(self.nodes <= MAX_NODES, "a model may have at most {MAX_NODES} nodes");
            let own = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
            let name = format!("{}{}", frame.prefix, own.unwrap_or(&node.op_type));
            ensure!(
                depth <= MAX_DEPTH,
                "{:?} is cyclic, or nests more than {MAX_DEPTH} functions and subgraphs",
                frame
                    .prefix
                    .split('.')
                    .next()
                    .filter(|outermost| !outermost.is_empty())
                    .unwrap_or(&name)
            );
            let values = |names: &[String]| names.iter().map(|name| frame.value(name)).collect();
            let (inputs, outputs): (Vec<_>, Vec<_>) = (values(&node.input), values(&node.output));
            let attributes = self.attributes(&node.attribute, &name, frame, depth)?;
            let aten = AtenCall::of(node).unwrap_or_else(|| frame.aten.clone());
            let is_standard = is_standard(&node.domain);
            let op = if is_standard {
                node.op_type.clone()
            } else {
                format!("{}.{}", node.domain, node.op_type)
            };

            if let Some(&function) =
                self.functions.get(&[&*node.domain, &node.op_type, &node.overload])
            {
                let given = inputs.into_iter().chain(std::iter::repeat(String::new()));
                let inputs = function.input.iter().map(|name| &**name).zip(given);
                let outputs = function.output.iter().map(|name| &**name).zip(outputs);
                let mut inner = Frame {
                    prefix: format!("{name}."),
                    call: self.nodes,
                    values: inputs.chain(outputs.filter(|(_, name)| !name.is_empty())).collect(),
                    attributes: self.attributes(&function.attribute_proto, &name, frame, depth)?,
                    opset: opset(&function.opset_import).or(frame.opset),
                    aten,
                };
                inner.attributes.extend(attributes);
                self.nodes(&function.node, &inner, depth + 1, into)?;
            } else if let Some(operator) = ops::find(&op) {
                let (opset, (first, last)) = (frame.opset.unwrap_or(0), OPSETS.into_inner());
                let is_old = (1..first).contains(&opset) && UNCHANGED.contains(&operator.name);
                ensure!(
                    OPSETS.contains(&opset) || is_old || !is_standard,
                    "it has opset {opset}; hetr reads {first} to {last}"
                );
                let (captures, modes, logits) = Default::default();
                let mut node = Node {
                    name,
                    operator,
                    opset,
                    inputs,
                    outputs,
                    attributes,
                    captures,
                    aten,
                    modes,
                    logits,
                };
                let free: BTreeSet<_> = node.bodies().flat_map(Body::free).cloned().collect();
                node.captures.extend(free);
                if let Some(prepare) = operator.prepare.filter(|_| self.bad_tensor.is_none()) {
                    let prepared = prepare(&mut node, &mut self.tensors);
                    self.bad_tensor =
                        prepared.err().map(|problem| format!("{}: {op}: {problem}", node.name));
                }
                if let ("Constant", [name], Some(Attribute::Tensor(data))) =
                    (operator.name, &node.outputs[..], node.attributes.get("value"))
                {
                    self.tensors.visible.insert(name.clone(), data.clone());
                }
                into.push(node);
            } else {
                self.unsupported.entry(op.escape_debug().to_string()).or_insert((0, name)).0 += 1;
            }
        }
        Ok(())
    }

    fn attributes(
        &mut self,
        attributes: &[proto::Attribute],
        node: &str,
        frame: &Frame<'_>,
        depth: usize,
    ) -> Result<BTreeMap<String, Attribute>> {
        // The numbers of `AttributeType`. A field that holds its default may have been left out.
        const FLOAT: i32 = 1;
        const INT: i32 = 2;
        const STRING: i32 = 3;
        const FLOATS: i32 = 6;
        const STRINGS: i32 = 8;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut found = BTreeMap::new();
        for given in attributes {
            let attribute = match (given.kind, &given.t, &given.g) {
                _ if !given.ref_attr_name.is_empty() => {
                    frame.attributes.get(&given.ref_attr_name).cloned()
                }
                (_, Some(tensor), _) => self.data(tensor, node).map(Attribute::Tensor),
                (_, _, Some(graph)) => {
                    Some(Attribute::Graph(self.body(graph, frame, depth + 1)?))
                }
                (FLOAT, ..) => Some(Attribute::Floats(vec![given.f.unwrap_or(0.0)])),
                (INT, ..) => Some(Attribute::Ints(vec![given.i.unwrap_or(0)])),
                (STRING, ..) => {
                    Some(Attribute::Texts(vec![text(given.s.as_deref().unwrap_or(b""))]))
                }
                (FLOATS, ..) => Some(Attribute::Floats(given.floats.clone())),
                (STRINGS, ..) => {
                    Some(Attribute::Texts(given.strings.iter().map(|s| text(s)).collect()))
                }
                _ => Some(Attribute::Ints(given.ints.clone())),
            };
            found.extend(attribute.map(|attribute| (given.name.clone(), attribute)));
        }
        Ok(found)
    }
}
