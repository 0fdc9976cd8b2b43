//! What a step is, in a few words and two numbers, for profiles.

use super::{Call, Fused, FusionKind, Instr, Kernel, Operand, Step, View};
use crate::Op;
use crate::op::Signature;

/// The work of one step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Summary {
    /// Its kind and sizes, such as `matmul 128×784, 784×512ᵀ → 128×512`.
    pub what: String,
    /// The arithmetic operations of its definition.
    pub flops: u64,
    /// What it reads and writes, counting each element once.
    pub bytes: u64,
}

fn product(lengths: &[usize]) -> u64 {
    lengths.iter().fold(1, |all: u64, &len| all.saturating_mul(len as u64))
}

pub fn bytes(view: &View, shape: &[usize]) -> u64 {
    let moving = shape.iter().zip(&view.strides).filter(|(_, stride)| **stride != 0);
    moving.fold(view.dtype.size() as u64, |all, (&len, _)| all.saturating_mul(len as u64))
}

/// Such as `8×128×256`.
fn sizes(lengths: impl IntoIterator<Item = usize>) -> String {
    let sizes: Vec<_> = lengths.into_iter().map(|len| len.to_string()).collect();
    if sizes.is_empty() { "1".into() } else { sizes.join("×") }
}

impl Step {
    /// Its work.
    pub fn summary(&self) -> Summary {
        let (what, flops, bytes) = match self {
            Self::Kernel(kernel) => kernel.summary(),
            Self::Exchange { sends, receives, .. } => (
                "exchange".into(),
                0,
                sends.iter().chain(receives).map(|(_, message)| message.len() as u64).sum(),
            ),
            Self::Collective { collective, .. } => {
                (collective.to_string(), 0, collective.total_bytes() as u64)
            }
            Self::Commit { .. } => ("commit".into(), 0, 0),
            Self::Wait { .. } => ("wait for transfers".into(), 0, 0),
        };
        Summary { what, flops, bytes }
    }
}

impl Kernel {
    fn summary(&self) -> (String, u64, u64) {
        match self {
            Self::Fused(fused) => fused.summary(),
            Self::Call(call) => call.summary(),
            Self::Repeat(lanes) => {
                let all =
                    Vec::from_iter(lanes.iter().flat_map(|lane| &lane.kernels).map(Self::summary));
                let [rounds, kernels] =
                    lanes.first().map_or([0; 2], |lane| [lane.rounds, lane.kernels.len()]);
                let total = |of: fn(&(String, u64, u64)) -> u64| {
                    all.iter().map(of).fold(0, u64::saturating_add).saturating_mul(rounds as u64)
                };
                let largest = all.iter().max_by_key(|own| own.1).map_or("", |own| &own.0);
                let what = format!("loop of {rounds} × {kernels} kernels, with {largest}");
                (what, total(|own| own.1), total(|own| own.2))
            }
        }
    }
}

impl Operand {
    /// Its sizes, marked if the last axis is not the innermost in memory.
    fn describe(&self) -> String {
        let axes = || self.shape.iter().zip(&self.view.strides).filter(|(len, _)| **len != 1);
        let is_transposed = axes().next_back().is_some_and(|(_, stride)| *stride > 1);
        sizes(axes().map(|(len, _)| *len)) + if is_transposed { "ᵀ" } else { "" }
    }
}

impl Call {
    fn summary(&self) -> (String, u64, u64) {
        let zero_points = self.op.zero_points(&self.inputs).map_or(0, |both| both.len());
        let inputs = self.inputs[..self.inputs.len() - zero_points].iter();
        let outputs = self.outputs.iter().flatten();
        let [read, written] = [Vec::from_iter(inputs.clone()), outputs.clone().collect()]
            .map(|all| Vec::from_iter(all.into_iter().map(Operand::describe)).join(", "));
        let mut what = format!("{} {read} → {written}", self.op.name());
        if let Some(narrow) = self.inputs.first().filter(|_| self.op.rules().multiplicands() > 0)
            && narrow.view.dtype.is_low_precision()
        {
            what += &format!(" in {}", narrow.view.dtype);
        }
        if let Op::QuantizedMatmul(op) = &self.op {
            what += &format!(" in {}", op.format);
        }
        if let Some(map) = &self.then {
            what += &format!(", {}", map.functions());
        }
        let size = |operand: &Operand| bytes(&operand.view, &operand.shape);
        // Of a table, only the rows that are picked count.
        let moved = match self.op {
            Op::Gather(_) => 2 * size(self.output()),
            Op::Scatter(_) => 2 * size(&self.inputs[1]),
            _ => {
                let shares = |op: &Op, types: &Signature<'_>| {
                    Vec::from_iter(
                        (0..types.operands.len()).map(|at| op.rules().share_read(types, at)),
                    )
                };
                let read = inputs.zip(self.for_results(shares).into_iter().flatten());
                let read = read.map(|(input, share)| (size(input) as f64 * share) as u64);
                read.chain(outputs.map(size)).sum()
            }
        };
        let flops = self.for_results(|op, types| op.rules().flops(types));
        (
            what.trim_end_matches([' ', '→']).into(),
            flops.into_iter().fold(0, u64::saturating_add),
            moved,
        )
    }
}

impl Fused {
    /// The name of each that it applies, once.
    fn functions(&self) -> String {
        let names = self.values.iter().filter_map(|value| match &value.instr {
            Instr::Apply(function, _) => Some(function.to_string()),
            Instr::Reduce(reduction, _) => Some(format!("reduce_{reduction}")),
            _ => None,
        });
        Vec::from_iter(indexmap::IndexSet::<_>::from_iter(names)).join(" ")
    }

    fn summary(&self) -> (String, u64, u64) {
        let mut total: u64 = self.stores.iter().map(|store| bytes(&store.view, &self.shape)).sum();
        let mut ops = 0;
        for value in &self.values {
            match &value.instr {
                Instr::Apply(..) | Instr::Reduce(..) => ops += 1,
                Instr::Load(view) => total += bytes(view, &self.shape),
                Instr::Constant(_) | Instr::Index { .. } => {}
            }
        }
        let kind = match self.kind {
            FusionKind::Map if ops == 0 => "copy",
            FusionKind::Map => "map",
            FusionKind::Rows { .. } => "rows",
            FusionKind::Reduce { .. } => "reduce",
        };
        let what = format!("{kind} {} {}", sizes(self.shape.clone()), self.functions());
        (what.trim_end().into(), ops * product(&self.shape), total)
    }
}
