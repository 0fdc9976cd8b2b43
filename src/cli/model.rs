//! The model that a command works on, and the transformer that places it.

use std::path::{Path, PathBuf};

use hetr_io::{Archive, huggingface};
use hetr_runtime::internal::checkpoint::Source;
use hetr_runtime::internal::{Task, at, errors};

use super::remark;
use crate::{Axis, Error, Flags, Graph, Result, Split, Tensor, Transformer};

const MAX_JSON_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// An .onnx file, a graph in hetr's JSON, or hf:OWNER/REPO[@REVISION][/FILE]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    pub model: PathBuf,
    /// Take this output, or this value from inside the model [default: all outputs]
    #[arg(long, value_name = "NAME")]
    result: Vec<String>,
    /// Let an ONNX model read weights from outside its folder
    #[arg(long)]
    allow_outside_data: bool,
    /// Split one tensor over all the devices, along an axis given by position or name
    #[arg(long, value_name = "TENSOR:AXIS", value_parser = shard, requires = "devices", help_heading = "Placement")]
    shard: Vec<(String, String)>,
    #[command(flatten)]
    pub placement: Flags,
}

fn shard(text: &str) -> Result<(String, String), &'static str> {
    // The names of tensors may have colons too.
    let (tensor, axis) = text.rsplit_once(':').ok_or("write TENSOR:AXIS, such as fc.weight:0")?;
    Ok((tensor.into(), axis.trim().into()))
}

pub struct Model<'g> {
    pub inputs: Vec<(String, Tensor<'g>)>,
    pub outputs: Vec<(String, Tensor<'g>)>,
    /// Names that show that an exporter has folded or merged parameters.
    pub rewritten: Vec<String>,
}

impl ModelArgs {
    /// Reads the model into `graph`, which must be empty.
    pub fn read<'g>(&self, graph: &'g mut Graph) -> Result<Model<'g>> {
        #[cfg(feature = "onnx")]
        let data_files = hetr_onnx::data_files;
        #[cfg(not(feature = "onnx"))]
        let data_files = |_: &Path| Default::default();
        let path = huggingface::find_onnx(&self.model, data_files)?;
        let _task = Task::start("reading the model");
        let is_json = path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("json"));
        if is_json {
            *graph = read_json(&path)?;
        }
        let g = &*graph;
        let mut model = if is_json {
            let named = |tensors: Vec<Tensor<'g>>| {
                tensors.into_iter().map(|tensor| (tensor.name(), tensor)).collect()
            };
            Model { inputs: named(g.inputs()), outputs: named(g.outputs()), rewritten: Vec::new() }
        } else {
            self.read_onnx(&path, g)?
        };

        if !self.result.is_empty() {
            let find = |name: &String| Ok((name.clone(), model.tensor(g, name)?));
            model.outputs = self.result.iter().map(find).collect::<Result<_>>()?;
        }
        model.check_outputs()?;
        if self.placement.has_file() && !model.rewritten.is_empty() {
            remark(format!(
                "warning: the exporter seems to have renamed weights ({}), which their layers' \
                 patterns then miss. Export with optimize=False",
                some_of(&model.rewritten)
            ));
        }
        for (name, axis) in &self.shard {
            let tensor = model.tensor(g, name)?;
            let devices = self.placement.devices().expect("--shard requires --devices");
            tensor.shard(devices.clone(), position(tensor, name, axis)?);
        }
        Ok(model)
    }

    #[cfg(feature = "onnx")]
    fn read_onnx<'g>(&self, path: &Path, g: &'g Graph) -> Result<Model<'g>> {
        let import = crate::onnx::Import::new(path).results(&self.result);
        let import = if self.allow_outside_data { import.allow_outside_data() } else { import };
        let hetr_onnx::Imported { inputs, outputs, rewritten, .. } = import.into_graph(g)?.0;
        Ok(Model { inputs, outputs, rewritten })
    }

    #[cfg(not(feature = "onnx"))]
    fn read_onnx<'g>(&self, _: &Path, _: &'g Graph) -> Result<Model<'g>> {
        super::needs_feature("reading an ONNX model", "onnx")
    }

    /// With `--shard` alone, the splits of all other ops follow from those.
    pub fn transformer(&self, g: &Graph) -> Result<Transformer> {
        match self.placement.devices().filter(|_| !self.placement.has_split()) {
            Some(devices) if !self.shard.is_empty() => {
                g.place_unhinted(devices);
                self.placement.builder().split(Split::data())
            }
            _ => self.placement.builder(),
        }
        .build()
    }
}

fn read_json(path: &Path) -> Result<Graph> {
    let text = hetr_io::read_text(path, "a graph in JSON", MAX_JSON_BYTES)?;
    at(path, |_| Graph::from_json(&text).map_err(std::io::Error::other))
}

/// `axis` is a name, or a position that counts from the end if it is negative.
pub fn position(tensor: Tensor<'_>, name: &str, axis: &str) -> Result<usize> {
    let axes = tensor.axes();
    let numbered =
        |at: isize| if at < 0 { axes.len().checked_add_signed(at) } else { Some(at as usize) };
    let named = axes.iter().position(|own: &Axis<'_>| own.name() == axis);
    named.or_else(|| numbered(axis.parse().ok()?)).filter(|&at| at < axes.len()).ok_or_else(|| {
        errors::tensor(name.into(), format!("is {tensor}, which has no axis {axis}"))
    })
}

impl<'g> Model<'g> {
    pub fn results(&self) -> impl Iterator<Item = Tensor<'g>> {
        self.outputs.iter().map(|&(_, tensor)| tensor)
    }

    fn tensor(&self, g: &'g Graph, name: &str) -> Result<Tensor<'g>> {
        let output = self.outputs.iter().find(|(own, _)| own == name).map(|&(_, tensor)| tensor);
        output.or_else(|| g.tensor(name)).ok_or_else(|| {
            let variables = g.variables().into_iter().map(|variable| variable.name());
            let known = self.inputs.iter().chain(&self.outputs).map(|(name, _)| name.clone());
            let known: Vec<_> = known.chain(variables).take(12).collect();
            Error::Setting(format!(
                "the model has no tensor {name:?}; some that it has are {known:?}"
            ))
        })
    }

    fn check_outputs(&mut self) -> Result<()> {
        if self.outputs.is_empty() {
            return Err(Error::Setting(
                "the model has no output; name a value with --result".into(),
            ));
        }
        // Ops that were never named share the name of their method.
        let mut seen = std::collections::HashSet::new();
        for (name, _) in &mut self.outputs {
            let mut numbered = (2..).map(|number| format!("{name}_{number}"));
            let mut unique = name.clone();
            while !seen.insert(unique.clone()) {
                unique = numbered.next().expect("there are numbers enough");
            }
            *name = unique;
        }
        Ok(())
    }
}

/// Says which arrays of a file of weights from elsewhere the model has no variable for.
pub fn note_unused(path: &Path, g: &Graph) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let (source, mut unused) = (Source::open(path)?, at(path, Archive::open)?.names());
    unused.retain(|name| !g.tensor(name).is_some_and(Tensor::is_variable));
    if source.metadata.is_none() && !unused.is_empty() {
        remark(format!(
            "warning: the model has no variable for {} in {}",
            some_of(&unused),
            path.display()
        ));
    }
    Ok(())
}

/// The first few of `names`.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 6;
    match names.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
