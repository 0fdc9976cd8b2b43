//! The axes of a model, whose lengths may be open or worked out from others.

use serde::{Deserialize, Serialize};

use crate::op::WindowAxis;
use crate::{AxisId, Binding, Dim, MAX_ELEMENTS, SourceOpId};

/// The length of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Length {
    Fixed(usize),
    /// Given by the inputs of each call.
    Open,
    Product(Vec<AxisId>),
    Sum(Vec<AxisId>),
    /// The number of places that a window of this size takes as it slides along an axis.
    Windows {
        along: AxisId,
        size: usize,
        #[serde(rename = "slide")]
        window_axis: WindowAxis,
    },
    /// The reverse: the length that so many windows cover, less their padding.
    Covered {
        windows: AxisId,
        size: usize,
        #[serde(rename = "slide")]
        window_axis: WindowAxis,
    },
    /// That of an axis of an imported value, which is known once the value is bound.
    #[serde(skip)]
    Of {
        op: SourceOpId,
        position: usize,
    },
}

impl Length {
    /// The axes that it is worked out from.
    pub fn parts(&self) -> &[AxisId] {
        match self {
            Self::Fixed(_) | Self::Open | Self::Of { .. } => &[],
            Self::Product(parts) | Self::Sum(parts) => parts,
            Self::Windows { along: axis, .. } | Self::Covered { windows: axis, .. } => {
                std::slice::from_ref(axis)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AxisDef {
    pub name: String,
    pub length: Length,
}

impl AxisDef {
    /// Its length, given those of the axes before it; [`Dim::OPEN`] if `binding` does not tell.
    pub fn resolve(&self, earlier: &[usize], binding: &Binding) -> usize {
        let fold = |parts: &[AxisId], first, combine: fn(usize, usize) -> usize| {
            let mut lengths = parts.iter().map(|part| earlier[part.index()]);
            let known =
                |all, len| (len != Dim::OPEN).then(|| combine(all, len).min(MAX_ELEMENTS + 1));
            lengths.try_fold(first, known).unwrap_or(Dim::OPEN)
        };
        match &self.length {
            Length::Fixed(len) => (*len).min(MAX_ELEMENTS + 1),
            Length::Open => binding
                .lengths
                .get(&self.name)
                .map_or(Dim::OPEN, |len| (*len).min(MAX_ELEMENTS + 1)),
            Length::Of { .. } => Dim::OPEN,
            Length::Product(parts) => fold(parts, 1, usize::saturating_mul),
            Length::Sum(parts) => fold(parts, 0, usize::saturating_add),
            Length::Windows { along, size, window_axis } => match earlier[along.index()] {
                Dim::OPEN => Dim::OPEN,
                len => window_axis.count(len, *size).unwrap_or(0).min(MAX_ELEMENTS + 1),
            },
            Length::Covered { windows, size, window_axis } => match earlier[windows.index()] {
                Dim::OPEN => Dim::OPEN,
                count => window_axis.covered(count, *size).min(MAX_ELEMENTS + 1),
            },
        }
    }
}
