//! Adds a model to a graph.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use hetr_graph::{Axis, DType, Emitter, Graph, Head, ImportedOp, Mode, Tensor, Val};

use crate::call::{self, Scope};
use crate::data::{Content, Data, Files, dtype};
use crate::program::{Body, Node};
use crate::pytorch::Exporter;
use crate::reader;
use crate::recognise::recognise;
use crate::roles::{Role, Roles};
use crate::{Result, copies, ensure, modes, needed, proto};

/// What a model has added to a graph.
#[derive(Clone, Debug)]
pub struct Imported<'g> {
    /// In the file's order, under its names.
    pub inputs: Vec<(String, Tensor<'g>)>,
    /// In the file's order, under its names.
    pub outputs: Vec<(String, Tensor<'g>)>,
    /// The variables to train.
    pub weights: Vec<Tensor<'g>>,
    /// All its variables, frozen ones too, under the file's names.
    pub variables: Vec<(String, Tensor<'g>)>,
    /// Names that show that the exporter has folded or merged the module's parameters.
    pub rewritten: Vec<String>,
}

/// One node of the main graph. Its operands are the values that it reads, and then a random number
/// if it draws any.
struct ImportedNode {
    node: Node,
    file: Arc<Path>,
}

impl ImportedOp for ImportedNode {
    fn lower<'e>(
        &'e self,
        emitter: &'e Emitter,
        operands: &[Val<'e>],
        mode: Mode,
    ) -> Result<Vec<Val<'e>>> {
        let trains = mode == Mode::Train;
        if !trains && self.node.modes.in_evaluation.is_some() {
            return Ok(operands.into());
        }
        let names = self.node.reads().map(|name| &**name).chain([call::RANDOM]);
        let scope: Scope<'_> = names.zip(operands.iter().copied()).collect();
        // While the model is being imported, the caller names the file.
        let in_file = |problem| match emitter.is_probe() {
            true => problem,
            false => format!("{problem} (in {})", self.file.display()),
        };
        let values = call::lower(emitter, &self.node, &scope, trains).map_err(in_file)?;
        let is_detached = self.node.modes.is_detached && trains;
        Ok(if is_detached { values.into_iter().map(Val::detach).collect() } else { values })
    }

    fn head(&self) -> Option<Head> {
        match self.node.operator.name {
            _ if self.node.logits.is_some() => Some(Head::Softmax),
            "Softmax" => Some(Head::Softmax),
            "Sigmoid" => Some(Head::Sigmoid),
            "Identity" | "Cast" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" => {
                Some(Head::Rearrange)
            }
            "Gather" | "Slice" | "Split" | "Clip" | "ReduceMean" | "Dropout" => Some(Head::Select),
            "Add" | "Sum" | "Mean" | "Mul" | "Div" => Some(Head::Mix),
            "Constant" => Some(Head::Constant),
            _ => None,
        }
    }
}

impl fmt::Display for ImportedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.node.operator.name)
    }
}

/// Adds the model at `path` to `graph`. A damaged or unsupported file is refused before the graph
/// is touched. The error does not name the file. If `results` are named, one that is refused is
/// tried again with only what those need.
#[track_caller]
pub fn import<'g>(
    path: &Path,
    allow_outside: bool,
    results: &[String],
    graph: &'g Graph,
) -> Result<Imported<'g>> {
    let (mut files, mut model) = Files::open(path, allow_outside)?;
    let is_readable = |input: &proto::ValueInfo| declaration(input).is_ok();
    let mut body = reader::read(&model, &mut files);
    let is_whole =
        body.is_ok() && model.graph.iter().flat_map(|graph| &graph.input).all(is_readable);
    if let Some(whole) = model.graph.as_mut().filter(|_| !is_whole && !results.is_empty()) {
        needed::keep_for(whole, results, is_readable);
        body = reader::read(&model, &mut files);
    }
    let mut body = body?;
    let exporter = Exporter::of(&model);
    let file = model.graph.unwrap_or_default();
    ensure!(!body.outputs.is_empty(), "it has no outputs");
    let declared: HashMap<_, _> = file.input.iter().map(|input| (&input.name, input)).collect();
    let types = body.inputs.iter().map(|name| {
        declaration(declared[name]).map_err(|problem| format!("input {name:?}: {problem}"))
    });
    let types = types.collect::<Result<Vec<_>>>()?;
    let separated = analyse(&mut body, &exporter);
    let roles = Roles::of(&body, &exporter);

    let mut builder =
        Builder { graph, values: HashMap::new(), named: HashMap::new(), rows: Vec::new() };
    for (name, (dtype, dims)) in body.inputs.iter().zip(types) {
        let axes = builder.input_axes(name, dims);
        builder.values.insert(name, graph.input_of(dtype, name, &axes, roles.decides(name)));
    }
    let mut weights = Vec::new();
    for (name, data) in &body.initializers {
        let role = roles.role(name, data);
        let tensor = builder.initializer(name, data, role)?;
        weights.extend((role == Role::Weight).then_some((&**name, tensor)));
        builder.values.insert(name, tensor);
    }
    for (copy, original) in &separated {
        if let [Some(&copy), Some(&original)] =
            [copy, original].map(|name| builder.values.get(&**name))
        {
            graph.note_separated(copy, original);
        }
    }
    let made = builder.nodes(&body.nodes, &path.into());
    file.output.iter().for_each(|output| builder.declare(output));
    let named = |names: &[String]| -> Vec<_> {
        names.iter().map(|name| (name.clone(), builder.values[&**name])).collect()
    };
    graph.infer_shapes(&made).map_err(|error| error.to_string())?;
    let (names, weights): (Vec<_>, _) = weights.into_iter().unzip();
    let rewritten = exporter.rewritten(&names);
    let mut variables = named(&Vec::from_iter(body.initializers.iter().map(|pair| pair.0.clone())));
    variables.retain(|(_, tensor)| tensor.is_variable());
    let (inputs, outputs) = (named(&body.inputs), named(&body.outputs));
    Ok(Imported { inputs, outputs, weights, variables, rewritten })
}

/// Restores what the exporter has left out of `body`. Returns the weights that it had stored only once,
/// each with its original.
pub fn analyse(body: &mut Body, exporter: &Exporter) -> BTreeMap<String, String> {
    recognise(body, exporter);
    let separated = copies::separate(body, exporter);
    modes::mark(body, exporter);
    separated
}

fn declaration(value: &proto::ValueInfo) -> Result<(DType, &[proto::Dimension])> {
    // An optional input must be fed like any other.
    let held = value.ty.as_ref().and_then(|ty| ty.optional_type.as_ref()?.elem_type.as_ref());
    let tensor = held.or(value.ty.as_ref()).and_then(|ty| ty.tensor_type.as_ref());
    let tensor = tensor.ok_or("it is not a tensor")?;
    let dims = &tensor.shape.as_ref().ok_or("it does not say how many axes it has")?.dim;
    let lengths = dims.iter().map(|dim| fixed(dim).unwrap_or(1));
    hetr_graph::Type::check_shape(lengths)?;
    Ok((dtype(tensor.elem_type.into())?, dims))
}

/// Some exporters write -1 for an open axis.
fn fixed(dim: &proto::Dimension) -> Option<usize> {
    usize::try_from(dim.dim_value?).ok()
}

/// Whether a `dim_param` only says that the axis is open, so that two such axes may differ.
fn is_placeholder(name: &str) -> bool {
    let words = ["none", "null", "unk", "unknown", "dynamic", "any"];
    !name.contains(char::is_alphabetic) || words.iter().any(|word| name.eq_ignore_ascii_case(word))
}

struct Builder<'g, 'b> {
    graph: &'g Graph,
    values: HashMap<&'b str, Tensor<'g>>,
    /// The open axes that have a `dim_param`.
    named: HashMap<&'b str, Axis<'g>>,
    /// The leading axes of inputs, where they are fixed.
    rows: Vec<Axis<'g>>,
}

impl<'g, 'b> Builder<'g, 'b> {
    fn input_axes(&mut self, input: &str, dims: &'b [proto::Dimension]) -> Vec<Axis<'g>> {
        let (g, mut axes) = (self.graph, Vec::new());
        for (position, dim) in dims.iter().enumerate() {
            let own = format!("{input}.{position}");
            let axis = match (fixed(dim), &*dim.dim_param) {
                // One name lets one hint split the batch of all inputs.
                (Some(len), _) if position == 0 => {
                    let shared = self.rows.iter().copied().find(|axis| axis.len() == Some(len));
                    let axis = shared.unwrap_or_else(|| g.axis(&own, len));
                    self.rows.extend(shared.is_none().then_some(axis));
                    axis
                }
                (Some(len), _) => g.axis(&own, len),
                (None, name) if is_placeholder(name) => g.open_axis(&own),
                (None, name) => *self.named.entry(name).or_insert_with(|| g.open_axis(name)),
            };
            axes.push(if axes.contains(&axis) { axis.renamed(&own) } else { axis });
        }
        axes
    }

    #[track_caller]
    fn initializer(&self, name: &str, data: &Data, role: Role) -> Result<Tensor<'g>> {
        let g = self.graph;
        let axis = |(position, &len)| g.axis(&format!("{name}.{position}"), len);
        let axes: Vec<_> = data.shape.iter().enumerate().map(axis).collect();
        let value = match &data.content {
            Content::Stored(stored) if role != Role::Constant => {
                g.stored(name, stored.clone(), data.dtype, &axes)
            }
            _ => g.constant_of(name, data.read()?, &axes),
        };
        Ok(match role {
            Role::Weight => g.variable_from(name, value),
            Role::Frozen => g.variable_from(name, value).freeze(),
            Role::Constant => value,
        })
    }

    fn nodes(&mut self, nodes: &'b [Node], file: &Arc<Path>) -> Vec<Tensor<'g>> {
        let (g, mut made) = (self.graph, Vec::new());
        for node in nodes {
            let mut operands: Vec<_> = node.reads().map(|name| self.values[&**name]).collect();
            let in_both_modes = match node.modes.in_evaluation {
                Some(_) => 1,
                None => operands.len() + usize::from(call::draws(node) && !node.modes.follows_mode),
            };
            if call::draws(node) {
                operands.push(g.scope(&node.name, || g.uniform::<f64>([])));
            }
            for (buffer, value) in &node.modes.updates {
                let (buffer, value) = (self.values[&**buffer], self.values[&**value]);
                value.declare(buffer.dtype(), &Vec::from_iter(buffer.axes().into_iter().map(Some)));
                operands.push(g.following(buffer, || g.scope(&node.name, || buffer.assign(value))));
            }
            let operands = operands.split_at(in_both_modes).into();
            let op: Arc<dyn ImportedOp> =
                Arc::new(ImportedNode { node: node.clone(), file: file.clone() });
            for (position, name) in
                node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty())
            {
                made.push(g.imported(&node.name, &op, operands, (position, name)));
                self.values.insert(name, made[made.len() - 1]);
            }
        }
        made
    }

    /// The declared type stands only where no trial finds a better one.
    fn declare(&self, output: &proto::ValueInfo) {
        let Some(tensor) = output.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()) else {
            return;
        };
        let dims = declaration(output).map_or(&[][..], |(_, dims)| dims);
        let axis = |(position, dim): (usize, &proto::Dimension)| match fixed(dim) {
            Some(len) => Some(self.graph.axis(&format!("{}.{position}", output.name), len)),
            None => self.named.get(&*dim.dim_param).copied(),
        };
        // The items of a sequence have taken its place.
        if let (Ok(dtype), Some(value)) =
            (dtype(tensor.elem_type.into()), self.values.get(&*output.name))
        {
            let axes: Vec<_> = dims.iter().enumerate().map(axis).collect();
            value.declare(dtype, &axes);
        }
    }
}
