//! Factors: the one rule from which every way of splitting an op follows.

use super::Signature;
use crate::{Dim, Reduction, Type};

/// Labels on the axes of an op's operands and result, like the letters of an einsum.
///
/// Splitting a factor splits every axis that carries it alike, and each part of the result then
/// depends only on the matching parts of the operands. If the result does not carry the factor, the
/// parts are partial results, to be combined by `reduction`. An axis without a factor must be whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Factors {
    /// The factor of each axis of each operand.
    pub operands: Vec<Vec<Option<usize>>>,
    /// The factor of each axis of the result.
    pub result: Vec<Option<usize>>,
    /// How partials combine.
    pub reduction: Reduction,
    /// What only [devices](super::Rules::mesh_factors) can split.
    pub exchanged: Exchanged,
}

/// The factors whose parts need something of each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exchanged {
    /// Those that the op has only on a mesh.
    pub added: Vec<usize>,
    /// Each operand and axis of which a part reads its [reach](super::Rules::reach). Their lengths
    /// are not their factors'.
    pub windows: Vec<(usize, usize)>,
    /// A factor that may be split along the same mesh axes as one that is on none of its tensors.
    /// Each part of the one must then meet each part of the other.
    pub crossing: Option<usize>,
    /// A factor whose partials the op merges itself.
    pub merged: Option<usize>,
}

impl Factors {
    pub(super) fn new(operands: Vec<Vec<Option<usize>>>, result: Vec<Option<usize>>) -> Self {
        Self { operands, result, reduction: Reduction::Sum, exchanged: Exchanged::default() }
    }

    /// Adds a factor to an axis of the `result`, if to any, to the `exact` axes of operands, and to
    /// those that are read through `windows`.
    pub(super) fn add(
        &mut self,
        result: Option<usize>,
        exact: &[(usize, usize)],
        windows: &[(usize, usize)],
    ) -> usize {
        let all = self.operands.iter().chain([&self.result]).flatten().flatten();
        let factor = all.max().map_or(0, |last| last + 1);
        result.into_iter().for_each(|axis| self.result[axis] = Some(factor));
        for &(operand, axis) in exact.iter().chain(windows) {
            self.operands[operand][axis] = Some(factor);
        }
        self.exchanged.added.push(factor);
        self.exchanged.windows.extend(windows);
        factor
    }

    /// Whether an axis of an operand is read through windows.
    pub fn is_window(&self, operand: usize, axis: usize) -> bool {
        self.exchanged.windows.contains(&(operand, axis))
    }

    /// Whether two factors may be split along one mesh axis.
    pub fn may_cross(&self, pair: [usize; 2]) -> bool {
        let has_both = |axes: &Vec<_>| pair.iter().all(|&factor| axes.contains(&Some(factor)));
        self.exchanged.crossing.is_some_and(|factor| pair.contains(&factor))
            && !self.operands.iter().chain([&self.result]).any(has_both)
    }

    /// Those of an op whose operands after the first two are scalars.
    pub(super) fn of_product(
        types: &Signature<'_>,
        operands: [Vec<Option<usize>>; 2],
        result: Vec<Option<usize>>,
    ) -> Self {
        let mut operands = Vec::from(operands);
        operands.resize(types.operands.len(), Vec::new());
        Self::new(operands, result)
    }

    /// Axis `i` of every tensor is factor `i`, except that axis `whole` has none.
    pub(super) fn aligned(types: &Signature<'_>, whole: Option<usize>) -> Self {
        let axes =
            |rank| (0..rank).map(|axis| Some(axis).filter(|_| Some(axis) != whole)).collect();
        Self::new(
            types.operands.iter().map(|ty| axes(ty.rank())).collect(),
            axes(types.result.rank()),
        )
    }

    /// Every axis that has a factor, with it: the result's first, then the operands'. Windows are
    /// left out.
    pub fn carriers<'a>(
        &'a self,
        types: &'a Signature<'_>,
    ) -> impl Iterator<Item = (usize, Dim)> + 'a {
        let axes = move |operand: Option<usize>, factors: &'a [Option<usize>], ty: &'a Type| {
            let all = factors.iter().zip(&ty.dims).enumerate();
            all.filter(move |(axis, _)| operand.is_none_or(|own| !self.is_window(own, *axis)))
                .filter_map(|(_, (factor, dim))| Some(((*factor)?, *dim)))
        };
        let operands = self.operands.iter().zip(&types.operands).enumerate();
        axes(None, &self.result, types.result)
            .chain(operands.flat_map(move |(at, (factors, ty))| axes(Some(at), factors, ty)))
    }

    /// The length of each factor: the greatest that divides those of all its axes. A number that no
    /// axis carries has length zero.
    pub fn lengths(&self, types: &Signature<'_>) -> Vec<usize> {
        let mut lengths = Vec::new();
        for (factor, dim) in self.carriers(types) {
            lengths.resize(lengths.len().max(factor + 1), 0);
            lengths[factor] = gcd(lengths[factor], dim.len);
        }
        lengths
    }

    /// The factor of the first axis called `name`.
    pub fn named(&self, types: &Signature<'_>, name: &str, axis_names: &[String]) -> Option<usize> {
        self.carriers(types)
            .find(|(_, dim)| axis_names[dim.label.index()] == name)
            .map(|(factor, _)| factor)
    }

    /// Whether splitting `factor` leaves the result partial.
    pub fn is_reduced(&self, factor: usize) -> bool {
        !self.result.contains(&Some(factor)) && self.is_carried(factor)
    }

    /// Whether any axis carries `factor`. The numbers may have gaps.
    pub fn is_carried(&self, factor: usize) -> bool {
        self.operands.iter().chain([&self.result]).any(|axes| axes.contains(&Some(factor)))
    }

    pub(super) fn check_lengths(
        &self,
        types: &Signature<'_>,
        names: &[String],
    ) -> Result<(), String> {
        let mut seen: Vec<Option<Dim>> = Vec::new();
        for (factor, dim) in self.carriers(types) {
            seen.resize(seen.len().max(factor + 1), None);
            let first = *seen[factor].get_or_insert(dim);
            if !first.agrees(dim) {
                let (a, b) = (&names[first.label.index()], &names[dim.label.index()]);
                return Err(format!("axes {a}={} and {b}={} differ in length", first.len, dim.len));
            }
        }
        Ok(())
    }
}

/// These factors on consecutive axes.
pub(super) fn carrying(factors: impl IntoIterator<Item = usize>) -> Vec<Option<usize>> {
    factors.into_iter().map(Some).collect()
}

/// The greatest common divisor.
pub fn gcd(mut a: usize, mut b: usize) -> usize {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
