//! Copies the messages of `onnx.proto` that can hold a tensor or a node, and changes those.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use super::Piece;
use super::edits::{Edits, Evaluation};
use super::wire::{Field, Output, damaged, fields};
use crate::data::{Files, dtype};
use crate::{Result, ensure, proto};

/// As deep as Protocol Buffers let messages nest.
const MAX_DEPTH: usize = 100;
/// Smaller variables stay in the model's own file, as they do when the `onnx` package saves it.
const MIN_MOVED_BYTES: usize = 1024;
/// The first version in which an initializer need not be an input too.
const OWN_INITIALIZERS: i64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Training,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
}

impl Kind {
    /// The kind of message in a field of this one, if a tensor or a node can be inside.
    fn of_field(self, tag: u32) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Training, 1 | 2) | (Self::Attribute, 6 | 11) => Self::Graph,
            (Self::Function, 7) | (Self::Graph, graph::NODE) => Self::Node,
            (Self::Function, 11) | (Self::Node, node::ATTRIBUTE) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22 | 23) => Self::Sparse,
            (Self::Graph, graph::INITIALIZER)
            | (Self::Attribute, 5 | 10)
            | (Self::Sparse, 1 | 2) => Self::Tensor,
            _ => return None,
        })
    }
}

mod model {
    pub const IR_VERSION: u32 = 1;
    pub const GRAPH: u32 = 7;
    pub const TRAINING_INFO: u32 = 20;
    pub const FUNCTION: u32 = 25;
}

mod graph {
    pub const NODE: u32 = 1;
    pub const INITIALIZER: u32 = 5;
    pub const INPUT: u32 = 11;
}

mod node {
    pub const INPUT: u32 = 1;
    pub const OUTPUT: u32 = 2;
    pub const OP_TYPE: u32 = 4;
    pub const ATTRIBUTE: u32 = 5;
}

mod tensor {
    pub const NAME: u32 = 8;
    pub const RAW_DATA: u32 = 9;
    pub const EXTERNAL_DATA: u32 = 13;
    pub const DATA_LOCATION: u32 = 14;
    /// The fields that hold its elements, or say where those are.
    pub const ELEMENTS: [u32; 9] = [4, 5, 6, 7, RAW_DATA, 10, 11, EXTERNAL_DATA, DATA_LOCATION];
    pub const EXTERNAL: u64 = 1;
}

/// Where a message lies.
#[derive(Clone, Copy, Default)]
struct Place {
    /// The position of its function, if it is in one.
    function: Option<usize>,
    /// Whether it is among the steps of training that a file may have, which hetr does not read.
    is_training: bool,
    depth: usize,
}

pub struct Writer<'w> {
    pub files: &'w Files,
    /// Where the names of the model's data files start.
    pub folder: &'w Path,
    pub edits: &'w Edits,
    /// With the bytes that each takes.
    pub variables: HashMap<&'w str, usize>,
    pub data_name: &'w str,
    /// Whether variables go to the data file even if they lay in the model's own.
    pub moves_variables: bool,
    pub data: Output,
}

fn decode<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    M::decode(bytes.clone()).map_err(damaged)
}

/// The last text under `tag`.
fn text(fields: &[Field], tag: u32) -> String {
    let field = fields.iter().rfind(|field| field.tag == tag);
    field.map(|field| String::from_utf8_lossy(&field.contents).into()).unwrap_or_default()
}

impl Writer<'_> {
    pub fn model(&mut self, ir_version: i64) -> Result<Output> {
        let (_, bytes) = self.files.contents().next().expect("the model's own file is the first");
        let (all, mut output, mut functions) = (fields(bytes.clone())?, Output::default(), 0..);
        let graphs = all.iter().filter(|field| field.tag == model::GRAPH);
        ensure!(graphs.count() == 1, "its graph is stored in several parts; save it again");
        let is_too_old = ir_version < OWN_INITIALIZERS && !self.edits.copies.is_empty();
        for field in &all {
            match field.tag {
                model::IR_VERSION if is_too_old => output.int(field.tag, OWN_INITIALIZERS as u64),
                model::GRAPH => output.message(field.tag, self.main_graph(field)?),
                model::TRAINING_INFO => {
                    let place = Place { is_training: true, ..Place::default() };
                    self.field(&mut output, field, Some(Kind::Training), place)?;
                }
                model::FUNCTION => {
                    let place = Place { function: functions.next(), ..Place::default() };
                    self.field(&mut output, field, Some(Kind::Function), place)?;
                }
                _ => output.copy(field),
            }
        }
        Ok(output)
    }

    fn main_graph(&mut self, graph: &Field) -> Result<Output> {
        let (all, edits) = (fields(graph.contents.clone())?, self.edits);
        let (mut output, mut nodes, place) = (Output::default(), 0, Place::default());
        let mut inputs = HashSet::new();
        for input in all.iter().filter(|field| field.tag == graph::INPUT) {
            inputs.insert(decode::<proto::ValueInfo>(&input.contents)?.name);
        }
        let mut copies = HashMap::<_, Vec<_>>::new();
        edits
            .copies
            .iter()
            .for_each(|(copy, original)| copies.entry(original).or_default().push(copy));
        for field in &all {
            match field.tag {
                graph::NODE => {
                    if !edits.dropped.contains(&nodes) {
                        self.node(&mut output, field, place, edits.inputs.get(&nodes))?;
                    }
                    nodes += 1;
                }
                graph::INITIALIZER => {
                    let own = text(&fields(field.contents.clone())?, tensor::NAME);
                    let stays = !edits.unread.contains(&own) || inputs.contains(&own);
                    let copies = copies.get(&own).into_iter().flatten().copied();
                    for name in stays.then_some(&own).into_iter().chain(copies) {
                        output.message(field.tag, self.tensor(field, Some(name))?);
                    }
                }
                tag => self.field(&mut output, field, Kind::Graph.of_field(tag), place)?,
            }
        }
        Ok(output)
    }

    /// Adds `field`, which is a message of this `kind` or else is copied.
    fn field(
        &mut self,
        to: &mut Output,
        field: &Field,
        kind: Option<Kind>,
        at: Place,
    ) -> Result<()> {
        ensure!(at.depth < MAX_DEPTH, "its messages nest too deep");
        let place = Place { depth: at.depth + 1, ..at };
        match kind {
            None => to.copy(field),
            Some(Kind::Tensor) => to.message(field.tag, self.tensor(field, None)?),
            Some(Kind::Node) => self.node(to, field, place, None)?,
            Some(kind) => {
                let mut inner = Output::default();
                for field in fields(field.contents.clone())? {
                    self.field(&mut inner, &field, kind.of_field(field.tag), place)?;
                }
                to.message(field.tag, inner);
            }
        }
        Ok(())
    }

    /// Adds the node in `field`, with these other `inputs`, and any that must follow it.
    fn node(
        &mut self,
        to: &mut Output,
        field: &Field,
        place: Place,
        inputs: Option<&BTreeMap<usize, String>>,
    ) -> Result<()> {
        let (edits, all) = (self.edits, fields(field.contents.clone())?);
        let names = |tag| {
            let names = all.iter().filter(|field| field.tag == tag);
            Vec::from_iter(names.map(|field| String::from_utf8_lossy(&field.contents).into_owned()))
        };
        let (mut reads, mut makes) = (names(node::INPUT), names(node::OUTPUT));
        inputs.into_iter().flatten().for_each(|(&at, copy)| reads[at].clone_from(copy));
        let key = (place.function, makes.first().cloned().unwrap_or_default());
        let evaluation = edits.evaluations.get(&key).filter(|_| !place.is_training);

        let (mut op, mut added) = (text(&all, node::OP_TYPE), Vec::new());
        let mut statistics = Vec::new();
        let mut keeps: fn(&str) -> bool = |_| true;
        match evaluation.and_then(Option::as_ref) {
            None => {}
            Some(Evaluation::Identity(value)) => {
                (op, reads) = ("Identity".into(), vec![value.clone()]);
                keeps = |_| false;
            }
            Some(Evaluation::NoDropout) => reads.truncate(2),
            Some(Evaluation::RunningStatistics) => {
                keeps = |name| name != "training_mode";
                // Its further outputs are means and variances in turn.
                let stored = reads.iter().skip(3).take(2).cloned().cycle();
                statistics.extend(stored.zip(makes.split_off(1)));
            }
            Some(&Evaluation::Slope(slope)) => {
                keeps = |name| !["low", "high"].contains(&name);
                added.extend(["low", "high"].map(|name| float_attribute(name, slope)));
            }
        }

        let mut inner = signature(&reads, &makes);
        for field in &all {
            match field.tag {
                node::INPUT | node::OUTPUT => {}
                node::OP_TYPE => inner.bytes(field.tag, &*op),
                node::ATTRIBUTE if !keeps(&text(&fields(field.contents.clone())?, 1)) => {}
                tag => self.field(&mut inner, field, Kind::Node.of_field(tag), place)?,
            }
        }
        added.into_iter().for_each(|attribute| inner.bytes(node::ATTRIBUTE, attribute));
        to.message(field.tag, inner);

        let may_be_read = |name: &String| place.function.is_some() || edits.read.contains(name);
        for (stored, name) in statistics.into_iter().filter(|(_, name)| !name.is_empty()) {
            if may_be_read(&name) {
                let mut identity = signature(&[stored], &[name]);
                identity.bytes(node::OP_TYPE, "Identity");
                to.message(field.tag, identity);
            }
        }
        Ok(())
    }

    /// The tensor in `field`. One of the main graph gets this `name`, and may be a variable.
    fn tensor(&mut self, field: &Field, name: Option<&String>) -> Result<Output> {
        let all = fields(field.contents.clone())?;
        let header: proto::Tensor = decode(&field.contents)?;
        let is_external = header.data_location == tensor::EXTERNAL as i32;
        let variable = name.and_then(|name| Some((name, *self.variables.get(&**name)?)));
        let elements = match variable.filter(|_| is_plain(&header)) {
            Some((name, len)) => Some(Piece::Variable { name: name.clone(), len }),
            None if is_external => {
                let named = |problem| format!("tensor {:?}: {problem}", header.name);
                Some(Piece::Bytes(self.external(&header).map_err(named)?))
            }
            None => None,
        };

        let mut output = Output::default();
        for field in &all {
            match (field.tag, name) {
                (tensor::NAME, Some(name)) => output.bytes(field.tag, &**name),
                (tag, _) if elements.is_some() && tensor::ELEMENTS.contains(&tag) => {}
                _ => output.copy(field),
            }
        }
        let Some(elements) = elements else { return Ok(output) };
        let len = elements.len();
        if len == 0 || !(is_external || self.moves_variables && len >= MIN_MOVED_BYTES) {
            output.piece(tensor::RAW_DATA, elements);
            return Ok(output);
        }
        // Runtimes map large tensors, which must then start at a page on every system.
        let offset = self.data.len.next_multiple_of(if len >= 1 << 20 { 1 << 16 } else { 64 });
        self.data.push(Piece::Bytes(vec![0; offset - self.data.len].into()));
        self.data.push(elements);
        let numbers = [("offset", offset), ("length", len)].map(|(key, n)| (key, n.to_string()));
        for (key, value) in [("location", self.data_name.into())].into_iter().chain(numbers) {
            let pair = proto::Pair { key: key.into(), value: value.into() };
            output.bytes(tensor::EXTERNAL_DATA, pair.encode_to_vec());
        }
        output.int(tensor::DATA_LOCATION, tensor::EXTERNAL);
        Ok(output)
    }

    /// The bytes of a tensor that lies in a data file, whatever its dtype.
    fn external(&self, tensor: &proto::Tensor) -> Result<Bytes> {
        let value = |key: &str| {
            let pair = tensor.external_data.iter().rfind(|pair| pair.key == key)?;
            Some(String::from_utf8_lossy(&pair.value))
        };
        let number = |key| value(key).and_then(|text| text.trim().parse::<usize>().ok());
        let location = value("location").unwrap_or_default();
        let path = self.folder.join(&*location).canonicalize().ok();
        let file = self.files.contents().find(|(own, _)| Some(*own) == path.as_deref());
        let (_, bytes) = file.ok_or(format!("no node reads its data file {location:?}"))?;
        let size = || {
            let size = dtype(tensor.data_type.into()).ok().filter(|_| is_plain(tensor))?.size();
            tensor.dims.iter().try_fold(size, |size, &len| size.checked_mul(len.try_into().ok()?))
        };
        let start = number("offset").unwrap_or(0);
        let end =
            number("length").or_else(size).map_or(bytes.len(), |len| start.saturating_add(len));
        ensure!(start <= end && end <= bytes.len(), "its data file {location:?} is truncated");
        Ok(bytes.slice(start..end))
    }
}

/// Whether its elements lie in the file as they do in a variable. Any others, such as packed ones, are
/// never trained, and keep their bytes.
fn is_plain(tensor: &proto::Tensor) -> bool {
    matches!(tensor.data_type, 1..=7 | 9..=13 | 16)
}

/// The start of a node.
fn signature(inputs: &[String], outputs: &[String]) -> Output {
    let mut output = Output::default();
    inputs.iter().for_each(|name| output.bytes(node::INPUT, &**name));
    outputs.iter().for_each(|name| output.bytes(node::OUTPUT, &**name));
    output
}

fn float_attribute(name: &str, value: f32) -> Vec<u8> {
    const FLOAT: i32 = 1;
    let (name, f) = (name.into(), Some(value));
    proto::Attribute { name, f, kind: FLOAT, ..Default::default() }.encode_to_vec()
}
