//! Attention over a cache whose pages belong to many sequences.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::op::{Applied, Composite, Factors, Real, Rules, Signature, ensure};
use crate::{DType, Op, Tensor, Type, Val, autodiff, contract};

/// The keys that a query is taken to see when its cost is judged.
const USUAL_KEYS: usize = 512;

/// `(q[token, head, group, head_dim], keys, values, positions[token], sequences[token], pages)` to
/// the shape of `q`. Each token attends to its own sequence, up to its own position.
///
/// Keys and values are `[head, slot, head_dim]`, in any float of up to 32 bits. The i32
/// `pages[sequence, page]` say where among the slots each page of a sequence is. A token that sees
/// no key gets zeros. It sees none whose slot is not there, which is what lets a device hold only
/// some. As in a [`Gather`](crate::op::Gather), any other index outside its table reads zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PagedAttention {
    /// The slots of a page.
    pub page: usize,
    /// The factor on the scores.
    pub scale: Real,
    /// How many of the latest keys a token sees, with its own, if not all.
    pub window: Option<usize>,
    /// With it, a score becomes `cap * tanh(score / cap)`.
    pub cap: Option<Real>,
    /// The number of the first slot.
    #[serde(default)]
    pub start: usize,
    /// Whether this is the second result, as in [`Attention`](super::Attention).
    #[serde(skip)]
    pub log_sum_exp: bool,
}

impl PagedAttention {
    /// Twice what any model has. A GPU's shared memory sets it.
    pub const MAX_HEAD_DIM: usize = 1024;

    /// On a whole cache.
    pub fn new(page: usize, scale: f64, window: Option<usize>, cap: Option<f64>) -> Self {
        Self { page, scale: Real(scale), window, cap: cap.map(Real), start: 0, log_sum_exp: false }
    }

    fn usual_keys(&self, types: &Signature<'_>) -> usize {
        (types.operands[5].dims[1].len * self.page).min(USUAL_KEYS)
    }
}

impl Rules for PagedAttention {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [q, keys, values, positions, sequences, pages] = types.exactly()?;
        let ranks = [q, keys, values, positions, sequences, pages].map(Type::rank);
        ensure!(ranks == [4, 3, 3, 1, 1, 2], "the ranks do not fit");
        let (head_dim, kept) = (q.dims[3].len, 4 - usize::from(self.log_sum_exp));
        let is_alike = (keys.dtype, keys.shape()) == (values.dtype, values.shape());
        let fits = keys.dims[2].len == head_dim && types.result.shape() == q.shape()[..kept];
        ensure!(is_alike && fits, "the lengths do not fit");
        ensure!(head_dim <= Self::MAX_HEAD_DIM, "a head is longer than {}", Self::MAX_HEAD_DIM);
        let is_float = [DType::F32, DType::F16, DType::BF16].contains(&keys.dtype);
        ensure!(is_float && q.dtype == DType::F32, "it takes f32 queries and a cache of floats");
        let are_i32 = [positions, sequences, pages].iter().all(|ty| ty.dtype == DType::I32);
        ensure!(are_i32, "positions, sequences and pages must be i32");
        let counts = |count: usize| (1..1 << 30).contains(&count);
        let context = pages.dims[1].len.saturating_mul(self.page);
        let are_valid = counts(context) && self.window.is_none_or(counts);
        let end = keys.dims[1].len.saturating_add(self.start);
        ensure!(are_valid && end < 1 << 30, "a page, window or cache is out of range");
        let is_positive = |Real(x): Real| x.is_finite() && x > 0.0;
        ensure!(is_positive(self.scale) && self.cap.is_none_or(is_positive), "bad scale or cap");
        types.same_dtype(&[q])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let (q, cache) = (vec![Some(0), Some(1), Some(2), None], vec![Some(1), None, None]);
        let indices = [vec![Some(0)], vec![Some(0)], vec![None, None]];
        Factors::new(
            [[q.clone(), cache.clone(), cache], indices].concat(),
            q[..types.result.rank()].into(),
        )
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors(types);
        factors.exchanged.merged = Some(factors.add(None, &[(1, 1), (2, 1)], &[]));
        factors
    }

    fn results(&self) -> Vec<Op> {
        [false, true].map(|log_sum_exp| Self { log_sum_exp, ..*self }.into()).into()
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        4 * u64::from(!self.log_sum_exp)
            * types.result.elements() as u64
            * self.usual_keys(types) as u64
    }

    fn share_read(&self, types: &Signature<'_>, operand: usize) -> f64 {
        let (sequences, slots) = (types.operands[5].dims[0].len, types.operands[1].dims[1].len);
        let share = (sequences * self.usual_keys(types)) as f64 / slots as f64;
        if matches!(operand, 1 | 2) { share.min(1.0) } else { 1.0 }
    }
}

impl Composite for PagedAttention {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let pages = operands[5].gather(0, operands[4]).cast(DType::I64).repeated(2, self.page);
        let slots = (pages * self.page + pages.positions(2)).merge(1..3) - self.start;
        let age = operands[3].cast(DType::I64).unsqueeze(1) - slots.positions(1);
        let is_seen = self.window.iter().fold(age.ge(0), |seen, &window| seen & age.lt(window));
        let is_seen = (is_seen & slots.ge(0) & slots.lt(operands[1].len(1))).trailing(4);
        // Slots that are not seen may hold anything.
        let [keys, values] = [1, 2].map(|at| {
            operands[at].permute(&[1, 0, 2]).gather(0, slots).cast(DType::F32).masked(is_seen)
        });
        let mut scores =
            contract([(operands[0], b"thgd"), (keys, b"tkhd")], b"tkhg") * self.scale.0;
        if let Some(Real(cap)) = self.cap {
            scores = (scores / cap).tanh() * cap;
        }
        let scores = is_seen.select(scores, f64::NEG_INFINITY);
        if self.log_sum_exp {
            return scores.log_sum_exp(&[1]).reshape_to(&result.dims);
        }
        let weights = scores.safe_softmax(1);
        contract([(weights, b"tkhg"), (values, b"tkhd")], b"thgd").reshape_to(&result.dims)
    }
}

impl fmt::Display for PagedAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "paged_attention scale {:?}", self.scale.0)?;
        self.window.iter().try_for_each(|window| write!(f, " window {window}"))?;
        self.cap.iter().try_for_each(|cap| write!(f, " cap {:?}", cap.0))
    }
}

impl Tensor<'_> {
    /// [`PagedAttention`] of these queries, on operands whose axes are in its order.
    #[doc(hidden)]
    #[track_caller]
    pub fn paged_attention(self, op: PagedAttention, cache: [Self; 2], indices: [Self; 3]) -> Self {
        let operands = [&[self][..], &cache, &indices].concat();
        self.graph()
            .build("attention", |builder| builder.op(op, &operands, DType::F32, &self.axes()))
    }
}
