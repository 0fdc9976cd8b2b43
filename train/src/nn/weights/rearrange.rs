//! Tensors under other names, in parts or stacked, so that one model fits many kinds of file.

use std::sync::Arc;

use hetr_graph::{BlockFormat, Contents, InFile, Stored};
use hetr_io::gguf;
use hetr_runtime::{Axis, DType, Graph, Result, Tensor};

use super::{Entry, Weights, files};
use crate::internal::WeightsExt;
use crate::nn::quantize;

/// Pieces of `len` bytes, one after another. Each of `sources` gives `count` of them, from `start`
/// on and `stride` apart.
struct Pieces {
    sources: Vec<Stored>,
    count: usize,
    start: usize,
    stride: usize,
    len: usize,
}

impl Contents for Pieces {
    fn read(&self, mut offset: usize, mut bytes: &mut [u8]) -> Result<(), String> {
        while !bytes.is_empty() {
            let (piece, within) = (offset / self.len, offset % self.len);
            let (own, rest) = bytes.split_at_mut(bytes.len().min(self.len - within));
            let from = self.start + piece % self.count * self.stride + within;
            self.sources[piece / self.count].contents.read(from, own)?;
            (offset, bytes) = (offset + own.len(), rest);
        }
        Ok(())
    }
}

/// `name` with a run of its dotted parts replaced.
fn replaced(name: &str, from: &str, to: &str) -> String {
    let dotted = format!(".{name}.").replacen(&format!(".{from}."), &format!(".{to}."), 1);
    dotted[1..dotted.len() - 1].into()
}

impl Weights {
    pub(super) fn as_in_file(&self, name: &str) -> String {
        self.renamed.iter().rev().fold(name.into(), |name, [from, to]| replaced(&name, to, from))
    }

    fn insert(&mut self, name: String, entry: Entry) -> Result<(), String> {
        let origin = entry.origin.clone();
        match Arc::make_mut(&mut self.tensors).insert(name, entry) {
            Some(other) => Err(format!("it has both {:?} and {origin:?}", other.origin)),
            None => Ok(()),
        }
    }

    fn remove(&mut self, name: &str) -> Option<Entry> {
        Arc::make_mut(&mut self.tensors).swap_remove(name)
    }
}

impl WeightsExt for Weights {
    fn of_gguf(model: &gguf::Model) -> Result<Self> {
        Ok(Self::new(&model.files[0].0, files::of_gguf(model)?))
    }

    fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Option<(&str, &[usize])> {
        self.tensors.get(name).map(|entry| (&*entry.origin, &*entry.shape))
    }

    fn afresh(&self) -> Self {
        Self { used: Arc::default(), ..self.clone() }
    }

    fn rename(&mut self, from: &str, to: &str) -> Result<(), String> {
        let mut names =
            Vec::from_iter(self.tensors.keys().filter(|name| name.contains(from)).cloned());
        names.retain(|name| replaced(name, from, to) != *name);
        self.renamed.extend((!names.is_empty()).then(|| [from, to].map(String::from)));
        for name in names {
            let entry = self.remove(&name);
            entry
                .into_iter()
                .try_for_each(|entry| self.insert(replaced(&name, from, to), entry))?;
        }
        Ok(())
    }

    fn alias(&mut self, name: &str, others: &[String]) -> Result<(), String> {
        let Some(entry) = self.remove(name) else { return Ok(()) };
        others.iter().try_for_each(|other| self.insert(other.clone(), entry.clone()))
    }

    fn split(&mut self, name: &str, axis: usize, parts: &[(String, usize)]) -> Result<(), String> {
        let Some(whole) = self.remove(name) else { return Ok(()) };
        let (Entry { origin, shape, stored, .. }, total) =
            (&whole, parts.iter().map(|part| part.1).sum::<usize>());
        let inner = shape.get(axis + 1..).and_then(|inner| whole.bytes_of(inner.iter().product()));
        let Some(inner) = inner.filter(|_| shape[axis] == total) else {
            return Err(format!(
                "{origin:?} has the shape {shape:?}, in which axis {axis} is not {total} long"
            ));
        };
        let (count, mut start) = (shape[..axis].iter().product(), 0);
        for (name, len) in parts {
            let file = stored.file.clone().filter(|_| count == 1);
            let file = file.map(|file| InFile { offset: file.offset + start as u64, ..file });
            let (sources, stride) = (vec![stored.clone()], total * inner);
            let contents = Arc::new(Pieces { sources, count, start, stride, len: len * inner });
            let mut part = Entry { stored: Stored { file, contents }, ..whole.clone() };
            (part.shape[axis], start) = (*len, start + len * inner);
            self.insert(name.clone(), part)?;
        }
        Ok(())
    }

    fn stack(&mut self, name: &str, parts: impl Iterator<Item = String>) -> Result<(), String> {
        let mut parts = parts.peekable();
        let Some(mut whole) = parts.peek().and_then(|first| self.tensors.get(first)).cloned()
        else {
            return Ok(());
        };
        let take = |part: String| match self.remove(&part) {
            Some(own)
                if (&own.dtype, own.format, &own.shape)
                    == (&whole.dtype, whole.format, &whole.shape) =>
            {
                Ok(own.stored)
            }
            Some(own) => Err(format!("{:?} is unlike {:?}", own.origin, whole.origin)),
            None => Err(format!("it has no tensor {:?}", self.as_in_file(&part))),
        };
        let (sources, len) = (parts.map(take).collect::<Result<Vec<_>, _>>()?, whole.bytes());
        whole.shape.insert(0, sources.len());
        let contents = Arc::new(Pieces { sources, count: 1, start: 0, stride: 0, len });
        self.insert(name.into(), Entry { stored: Stored { file: None, contents }, ..whole })
    }

    fn take_floats(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>, String> {
        let Some(Entry { dtype, shape, stored, .. }) = self.remove(name) else { return Ok(None) };
        if (dtype, shape) != (Ok(DType::F32), vec![len]) {
            return Err(format!("{name:?} is not {len} f32"));
        }
        let mut floats = vec![0.0; len];
        stored.contents.read(0, bytemuck::cast_slice_mut(&mut floats)).map(|()| Some(floats))
    }

    fn matrices<'g>(
        &self,
        g: &'g Graph,
        name: &str,
        [each, outputs, inputs]: [Axis<'g>; 3],
    ) -> (Tensor<'g>, Option<BlockFormat>) {
        let entry = match self.find(&g.qualified(name), &[each, outputs, inputs]) {
            Ok(entry) => entry,
            Err(problem) => return (g.refuse(name, problem), None),
        };
        let bytes = |format: BlockFormat| format.bytes_of(inputs.len()?);
        let rounded = entry.dtype.as_ref().ok().filter(|_| self.is_quantized());
        let rounded = rounded.and_then(|&dtype| quantize::to_blocks(entry.stored.clone(), dtype));
        let blocks = entry.format.map(|format| (entry.stored.clone(), format)).or(rounded);
        match blocks.and_then(|(stored, format)| Some((stored, format, bytes(format)?))) {
            Some((stored, format, bytes)) => {
                let first =
                    g.stored(name, stored, DType::U8, &[each, outputs, g.axis("byte", bytes)]);
                (g.variable_from(name, first).freeze(), Some(format))
            }
            None => (self.variable(g, name, &[each, outputs, inputs]), None),
        }
    }

    fn or_from(mut self, name: &str, other: &str) -> Self {
        if let Some(entry) = self.tensors.get(other).cloned() {
            Arc::make_mut(&mut self.tensors).entry(name.into()).or_insert(entry);
        }
        self
    }

    fn differ(&self, names: [&str; 2]) -> bool {
        const CHUNK: usize = 1 << 20;
        let [Some(a), Some(b)] = names.map(|name| self.tensors.get(name)) else { return false };
        let read = |entry: &Entry, start: usize| {
            let mut bytes = vec![0; CHUNK.min(a.bytes() - start)];
            entry.stored.contents.read(start, &mut bytes).map(|()| bytes)
        };
        (&a.dtype, a.format, &a.shape) != (&b.dtype, b.format, &b.shape)
            || (0..a.bytes()).step_by(CHUNK).any(|at| read(a, at) != read(b, at))
    }
}
