//! Mixed precision: rounds the operands of matmul, convolution and attention to 16 bits.
//!
//! It rewrites a module after differentiation, with plain casts, so the reference interpreter and
//! every back end give it the same meaning. Lowering then drops the casts that a kernel makes itself.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;

use crate::op::Reduce;
use crate::{DType, Elementwise, Module, Node, NodeId, Op, Origin, Phase, Reduction};

/// What matmul, convolution and attention compute in, where the graph says `f32`.
///
/// ```
/// use hetr::{Precision, UnknownPrecision};
///
/// assert_eq!("bf16".parse(), Ok(Precision::Bf16));
/// assert!(matches!("fp8".parse::<Precision>(), Err(UnknownPrecision { .. })));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// In `f32`.
    #[default]
    F32,
    /// Operands are rounded to `bf16` and products are summed in `f32`, forward and backward. The
    /// sums are rounded too, except for the gradients of weights. All else stays in `f32`.
    Bf16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::F32 { "f32" } else { "bf16" })
    }
}

impl FromStr for Precision {
    type Err = UnknownPrecision;

    fn from_str(text: &str) -> Result<Self, UnknownPrecision> {
        match &*text.trim().to_lowercase() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            _ => Err(UnknownPrecision(text.into())),
        }
    }
}

/// A text that names no [`Precision`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no precision {0:?}; use f32 or bf16")]
pub struct UnknownPrecision(String);

/// `f16_forms` are the f32 nodes that stand for f16 values. The forward pass of such a model
/// multiplies in f16 at any precision, and a model in bf16 does so in both passes.
pub(crate) fn autocast(
    module: Module,
    precision: Precision,
    f16_forms: &HashSet<NodeId>,
) -> Module {
    let has_bf16 = module.nodes.iter().any(|node| node.ty.dtype == DType::BF16);
    if precision == Precision::F32 && f16_forms.is_empty() && !has_bf16 {
        return module;
    }
    let choose = |node| operand_dtype(&module, node, precision, f16_forms);
    let dtypes: Vec<_> = module.nodes.iter().map(choose).collect();
    // Whether a product of the backward pass depends on each value, and the dtypes it is wanted in.
    let mut is_passed_on = vec![false; dtypes.len()];
    let mut wanted: HashMap<NodeId, Vec<DType>> = HashMap::new();
    for (id, node) in module.iter().rev() {
        let multiplies = node.op.rules().multiplicands() > 0;
        if node.origin.phase == Phase::Backward && (multiplies || is_passed_on[id.index()]) {
            node.inputs.iter().for_each(|input| is_passed_on[input.index()] = true);
        }
        for &input in multiplicands(node) {
            wanted.entry(base(&module, input)).or_default().extend(dtypes[id.index()]);
        }
    }

    let mut caster =
        Caster { old: &module, new: module.blank(), moved: Vec::new(), rounded: HashMap::new() };
    for (id, node) in module.iter() {
        let rounds = match (&node.op, dtypes[id.index()]) {
            (Op::Attention(attention), _) if attention.log_sum_exp => false,
            // No GPU library gives the sums of a convolution in f32.
            (op, Some(DType::F16)) => matches!(op, Op::Convolution(_)),
            (_, Some(DType::BF16)) if precision == Precision::F32 => false,
            _ => node.origin.phase == Phase::Forward || is_passed_on[id.index()],
        };
        caster.push(node, dtypes[id.index()], rounds);
        // Right behind a computed value, its cast joins the kernel that computes it.
        for &dtype in wanted.get(&id).into_iter().flatten().filter(|_| !node.inputs.is_empty()) {
            caster.rounded(id, dtype, node.origin);
        }
    }
    let results = module.results.iter().map(|result| caster.moved[result.index()]).collect();
    Module { results, ..caster.new }.pruned()
}

fn multiplicands(node: &Node) -> &[NodeId] {
    &node.inputs[..node.op.rules().multiplicands()]
}

/// The value that `id` is a view of. Of a variable, only the slice that is read is rounded.
fn base(module: &Module, mut id: NodeId) -> NodeId {
    loop {
        match (&module[id].op, module[id].inputs.first()) {
            (Op::Broadcast(_) | Op::Reshape(_), Some(&input)) => id = input,
            (Op::Slice(_), Some(&input)) if !module[input].inputs.is_empty() => id = input,
            _ => return id,
        }
    }
}

/// The dtype that `id` was widened from, if it was.
fn stored_dtype(module: &Module, id: NodeId) -> Option<DType> {
    let node = &module[id];
    let from = node.inputs.first().map(|&input| module[input].ty.dtype);
    from.filter(|from| node.op == Elementwise::Cast.into() && from.is_low_precision())
}

/// What the multiplicands of `node` are rounded to, if anything.
fn operand_dtype(
    module: &Module,
    node: &Node,
    precision: Precision,
    f16_forms: &HashSet<NodeId>,
) -> Option<DType> {
    let bases = || multiplicands(node).iter().map(|&input| base(module, input));
    let sums = || {
        let types = module.signature(node);
        let factors = node.op.rules().factors(&types);
        let mut lengths = factors.lengths(&types).into_iter().enumerate();
        lengths.any(|(factor, len)| len > 1 && factors.is_reduced(factor))
    };
    let is_exempt = match node.op {
        _ if multiplicands(node).is_empty() || node.ty.dtype != DType::F32 => true,
        _ if node.origin.phase == Phase::Update => true,
        // An outer product gains nothing, and is how rotary angles are made.
        Op::Dot(_) => !sums(),
        // A cache is read in its own dtype, since rounding it would cost more than the op.
        Op::AttentionAt(_) => bases().any(|id| matches!(module[id].op, Op::Scatter(_))),
        _ => false,
    };
    let is_stored_f16 = |id| stored_dtype(module, id) == Some(DType::F16);
    let is_f16 = |id| is_stored_f16(id) || f16_forms.contains(&id);
    let is_bf16 = |id| stored_dtype(module, id) == Some(DType::BF16);
    match (node.origin.phase, precision) {
        _ if is_exempt => None,
        // It also reads the result of the forward pass, from before that was rounded.
        _ if matches!(node.op, Op::AttentionGrad(_)) && bases().take(3).all(is_bf16) => {
            Some(DType::BF16)
        }
        (Phase::Forward, _) if bases().all(is_f16) => Some(DType::F16),
        (_, Precision::F32) => None,
        (Phase::Forward, _) if bases().any(is_stored_f16) => Some(DType::F16),
        _ => Some(DType::BF16),
    }
}

struct Caster<'a> {
    old: &'a Module,
    new: Module,
    moved: Vec<NodeId>,
    /// The new nodes that hold an old one in a low precision.
    rounded: HashMap<(NodeId, DType), NodeId>,
}

impl Caster<'_> {
    fn push(&mut self, node: &Node, dtype: Option<DType>, rounds_result: bool) {
        let id = NodeId::new(self.moved.len());
        let mut inputs: Vec<_> =
            node.inputs.iter().map(|input| self.moved[input.index()]).collect();
        for (at, (&input, dtype)) in
            multiplicands(node).iter().zip(dtype.iter().cycle()).enumerate()
        {
            // Integers are widened as they are read, and a byte is less to read.
            let stored = stored_dtype(self.old, base(self.old, input));
            if stored.is_none_or(|stored| stored.size() > 1) {
                let rounded = self.rounded(input, *dtype, node.origin);
                inputs[at] = self.cast(rounded, DType::F32, node.origin);
            }
        }
        // The gradient of a bias sums what its layer's products read, so only that need be stored.
        if let (Op::Reduce(Reduce { reduction: Reduction::Sum, .. }), Phase::Backward) =
            (&node.op, node.origin.phase)
            && let Some(&rounded) = self.rounded.get(&(node.inputs[0], DType::BF16))
        {
            inputs[0] = self.cast(rounded, node.ty.dtype, node.origin);
        }
        let is_view = matches!(node.op, Op::Broadcast(_) | Op::Reshape(_) | Op::Slice(_));
        let rounded = if is_view && stored_dtype(&self.new, inputs[0]) == Some(DType::BF16) {
            // Widened behind its views, a value can stay narrow until a kernel reads it.
            self.view(node, self.new[inputs[0]].inputs[0])
        } else {
            let value = self.new.push(Node { inputs, ..node.clone() });
            let Some(dtype) = dtype.filter(|_| rounds_result) else {
                return self.moved.push(value);
            };
            self.cast(value, dtype, node.origin)
        };
        self.rounded.insert((id, self.new[rounded].ty.dtype), rounded);
        let widened = self.cast(rounded, node.ty.dtype, node.origin);
        self.moved.push(widened);
    }

    /// The old node `id` in `dtype`.
    fn rounded(&mut self, id: NodeId, dtype: DType, reader: Origin) -> NodeId {
        let (old, base) = (self.old, base(self.old, id));
        let views = std::iter::successors(Some(id), |&at| (at != base).then(|| old[at].inputs[0]));
        let mut value = self.moved[base.index()];
        for at in Vec::from_iter(views).into_iter().rev() {
            value = match self.rounded.get(&(at, dtype)) {
                Some(&known) => known,
                None if at != base => self.view(&old[at], value),
                None if stored_dtype(&self.new, value) == Some(dtype) => self.new[value].inputs[0],
                // Inputs and constants have no device of their own.
                None if old[at].inputs.is_empty() && !matches!(old[at].op, Op::Variable(_)) => {
                    self.cast(value, dtype, reader)
                }
                None => self.cast(value, dtype, old[at].origin),
            };
            self.rounded.insert((at, dtype), value);
        }
        value
    }

    /// What the old `node` would give for `input`.
    fn view(&mut self, node: &Node, input: NodeId) -> NodeId {
        let ty = node.ty.with_dtype(self.new[input].ty.dtype);
        self.new.push(Node { inputs: vec![input], ty, ..node.clone() })
    }

    fn cast(&mut self, input: NodeId, dtype: DType, origin: Origin) -> NodeId {
        let ty = self.new[input].ty.with_dtype(dtype);
        self.new.push(Node { op: Elementwise::Cast.into(), inputs: vec![input], ty, origin })
    }
}
