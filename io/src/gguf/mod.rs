//! GGUF, the files of llama.cpp. Only headers are read here.

mod header;

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use hetr_graph::{BlockFormat, DType};
use indexmap::IndexMap;
use serde_json::Value;

pub use self::header::{Metadata, Texts};
use crate::format::Format;
use crate::{Result, at, refuse};

/// The most files of one model.
const MAX_PARTS: usize = 1024;

/// How the elements of a tensor are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// One by one.
    Plain(DType),
    /// In blocks along the last axis.
    Blocks(BlockFormat),
}

impl Encoding {
    fn of(code: u32) -> io::Result<Self> {
        use BlockFormat::*;
        #[rustfmt::skip]
        const OTHERS: [(u32, &str); 19] = [
            (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"),
            (19, "IQ1_S"), (21, "IQ3_S"), (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"),
            (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"),
            (40, "NVFP4"), (41, "Q1_0"),
        ];
        Ok(Self::Blocks(match code {
            0 => return Ok(Self::Plain(DType::F32)),
            1 => return Ok(Self::Plain(DType::F16)),
            30 => return Ok(Self::Plain(DType::BF16)),
            2 => Q4_0,
            3 => Q4_1,
            6 => Q5_0,
            7 => Q5_1,
            8 => Q8_0,
            10 => Q2_K,
            11 => Q3_K,
            12 => Q4_K,
            13 => Q5_K,
            14 => Q6_K,
            20 => IQ4_NL,
            23 => IQ4_XS,
            _ => {
                let name = OTHERS.iter().find(|(other, _)| *other == code);
                let name = name.map_or(code.to_string(), |(_, name)| (*name).into());
                let known = BlockFormat::ALL.into_iter().filter(|own| !own.layout().is_factor_f32);
                let known = Vec::from_iter(known.map(|format| format.to_string())).join(", ");
                return refuse(format!(
                    "its type {name} is not supported, only F32, F16, BF16, {known}"
                ));
            }
        }))
    }
}

/// A tensor that lies whole in its file.
#[derive(Debug)]
pub struct Tensor {
    /// Its elements, with the outermost axis first.
    pub shape: Vec<usize>,
    /// How they are stored.
    pub encoding: Encoding,
    /// Which of the files has it.
    pub file: usize,
    /// Bytes from the start of that.
    pub offset: u64,
}

impl Tensor {
    fn bytes(&self) -> Option<usize> {
        let (&row, rows) = self.shape.split_last().unwrap_or((&1, &[]));
        let row = match self.encoding {
            Encoding::Plain(dtype) => row * dtype.size(),
            Encoding::Blocks(format) => format.bytes_of(row)?,
        };
        Some(rows.iter().product::<usize>() * row)
    }
}

/// A model in one file, or in several.
#[derive(Debug, Default)]
pub struct Model {
    /// In order.
    pub files: Vec<(PathBuf, File)>,
    /// That of the first.
    pub metadata: Metadata,
    /// Those of all.
    pub tensors: IndexMap<String, Tensor>,
}

/// Whether a name is that of a GGUF file.
pub fn has_suffix(name: impl AsRef<Path>) -> bool {
    name.as_ref().extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("gguf"))
}

/// Whether a file starts as GGUF does, whatever it is called.
pub fn is_gguf(path: &Path) -> bool {
    path.is_file() && matches!(File::open(path).and_then(Format::of), Ok((Format::Gguf, _)))
}

/// The names of all parts of a model, given any that is called like `NAME-00001-of-00003.gguf`.
/// Any other name stands alone.
pub fn parts(name: &str) -> Vec<String> {
    let all = || {
        let (stem, suffix) = name.rsplit_once('.')?;
        let (rest, count) = stem.rsplit_once("-of-")?;
        let (prefix, own) = rest.rsplit_once('-')?;
        let number = |text: &str| text.parse::<usize>().ok().filter(|_| text.len() == 5);
        let parts = 1..=number(count).filter(|&count| count <= MAX_PARTS)?;
        let part = |part: usize| format!("{prefix}-{part:05}-of-{count}.{suffix}");
        parts.contains(&number(own)?).then(|| parts.map(part).collect())
    };
    all().unwrap_or_else(|| vec![name.into()])
}

impl Model {
    /// Opens a file, and the other parts if it is one of several.
    pub fn open(path: &Path) -> Result<Self> {
        let paths = match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => parts(name).iter().map(|name| path.with_file_name(name)).collect(),
            None => vec![path.to_owned()],
        };
        let mut model = Self::default();
        for own in &paths {
            at(own, |own| match own.exists() || own == path {
                true => model.add(own, paths.len()),
                false => refuse("this part of the model is missing"),
            })?;
        }
        Ok(model)
    }

    fn add(&mut self, path: &Path, parts: usize) -> io::Result<()> {
        let file = File::open(path)?;
        let (metadata, tensors) = match Format::of(BufReader::new(&file))? {
            (Format::Gguf, reader) => header::read(reader, file.metadata()?.len())?,
            (other, _) => return other.refuse("a GGUF file"),
        };
        let number = |key| metadata.values.get(key).and_then(Value::as_u64).unwrap_or(0);
        let (own, count) = (number("split.no").saturating_add(1), number("split.count").max(1));
        if count > MAX_PARTS as u64 {
            return refuse(format!("its {count} parts are over the limit of {MAX_PARTS}"));
        }
        if (own, count) != (self.files.len() as u64 + 1, parts as u64) {
            return refuse(format!(
                "it is part {own} of {count}, so its name must end in -{own:05}-of-{count:05}.gguf"
            ));
        }
        for (name, tensor) in tensors {
            if self.tensors.contains_key(&name) {
                return refuse(format!("{name:?} is in another part too"));
            }
            self.tensors.insert(name, Tensor { file: self.files.len(), ..tensor });
        }
        if self.files.is_empty() {
            self.metadata = metadata;
        }
        self.files.push((path.into(), file));
        Ok(())
    }
}
