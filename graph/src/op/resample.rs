//! Picking by indices that are known and stay near each other, as in upsampling, reflected padding
//! and strided slices.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Applied, Composite, Factors, Gather, Op, Part, Rules, ScatterAdd, Signature};
use crate::{Type, Val, autodiff};

/// A [`Gather`] or a [`ScatterAdd`] whose entries and first axis of picks are a window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resample {
    /// The number of leading axes that all three tensors share.
    pub batch: usize,
    /// Whether it adds rather than gathers.
    pub adds: bool,
    /// For each position on the first axis of picks, from the least entry that it names to the
    /// greatest.
    pub spans: Arc<[Range<usize>]>,
}

impl Resample {
    /// On a table whose first entry has this index.
    fn plain(&self, start: usize) -> Op {
        let batch = self.batch;
        if self.adds { ScatterAdd { batch, start }.into() } else { Gather { batch, start }.into() }
    }
}

impl Rules for Resample {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        self.plain(0).rules().check(types)
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.plain(0).rules().factors(types);
        let tensors = factors.operands.iter_mut().chain([&mut factors.result]);
        tensors.for_each(|axes| axes[self.batch] = None);
        factors
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let (mut factors, [first, indices]) =
            (self.factors(types), [0, 1].map(|at| (at, self.batch)));
        match self.adds {
            true => factors.add(Some(self.batch), &[], &[first, indices]),
            false => factors.add(Some(self.batch), &[indices], &[first]),
        };
        factors
    }

    fn reach(&self, _: &Signature<'_>, _: (usize, usize), part: Range<usize>) -> Range<usize> {
        let hull = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        let meets = |span: &Range<usize>| span.start < part.end && part.start < span.end;
        let picks = (0..self.spans.len()).filter(|&pick| meets(&self.spans[pick]));
        match self.adds {
            true => picks.map(|pick| pick..pick + 1).reduce(hull),
            false => self.spans[part.clone()].iter().cloned().reduce(hull),
        }
        .unwrap_or(0..0)
    }

    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        let table = if self.adds { part.wanted } else { &part.held[0] };
        part.operands[0].emitter.push(self.plain(table[self.batch].start), part.operands, part.ty())
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        self.plain(0).rules().flops(types)
    }
}

impl Composite for Resample {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        operands[0].emitter.push(self.plain(0), operands, result.clone())
    }
}

impl fmt::Display for Resample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "resample{}[{}]", if self.adds { "_add" } else { "" }, self.batch)
    }
}
