//! Reading, replacing and adding rows by index.
//!
//! The ops relate three tensors: a table `[batch.., entry, row..]`, indices `[batch.., pick..]`
//! and rows `[batch.., pick.., row..]`. An index outside the table reads zeros and writes nothing,
//! which is what lets a device work on its own entries alone. Refusing such an index is a separate
//! op.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::factors::carrying;
use super::{Applied, Canonical, Factors, Op, Primitive, Rules, Signature, ensure};
use crate::{
    Array, Binary, Compare, DType, Dim, Element, Kind, Reduction, Scalar, Type, Val, for_each_index,
};

fn check(batch: usize, table: &Type, indices: &Type, rows: &Type) -> Result<(), String> {
    ensure!(indices.dtype.kind() == Kind::Int, "indices must be integers, not {}", indices.dtype);
    let fits = batch < table.rank() && batch <= indices.rank();
    ensure!(
        fits && rows.rank() == indices.rank() + table.rank() - batch - 1,
        "the ranks do not fit"
    );
    Ok(())
}

/// The factors of the table, the indices and the rows. The entry axis is factor 0.
fn factors(batch: usize, indices: &Type, rows: &Type) -> [Vec<Option<usize>>; 3] {
    let (picks, all) = (indices.rank(), rows.rank());
    let table = (1..=batch).chain([0]).chain(picks + 1..=all);
    [carrying(table), carrying(1..=picks), carrying(1..=all)]
}

/// The shapes that kernels get: a table `[batch, entry, row]`, indices `[batch, pick]` and rows
/// `[batch, pick, row]`.
fn canonical_shapes(batch: usize, table: &Type, indices: &Type) -> [Vec<usize>; 3] {
    let (table, indices) = (table.shape(), indices.shape());
    let [tables, picks, width] =
        [&table[..batch], &indices[batch..], &table[batch + 1..]].map(|axes| axes.iter().product());
    [vec![tables, table[batch], width], vec![tables, picks], vec![tables, picks, width]]
}

/// `(table, indices)` to rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gather {
    /// The number of leading axes that all three tensors share.
    pub batch: usize,
    /// The index of the table's first entry.
    #[serde(skip)]
    pub start: usize,
}

impl Rules for Gather {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [table, indices] = types.exactly()?;
        check(self.batch, table, indices, types.result)?;
        types.same_dtype(&[table])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let [table, indices, result] = factors(self.batch, types.operands[1], types.result);
        let is_bool = types.result.dtype == DType::Bool;
        let reduction = if is_bool { Reduction::Max } else { Reduction::Sum };
        Factors { reduction, ..Factors::new(vec![table, indices], result) }
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let scatter = ScatterAdd { batch: self.batch, start: self.start };
        Some(applied.grad.apply(scatter, &applied.operands[1..], applied.operands[0].ty()))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[0], ..*self }.into())
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((1, types.operands[0].dims[self.batch]))
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        let [table, indices, rows] =
            canonical_shapes(self.batch, types.operands[0], types.operands[1]);
        Some(Canonical {
            op: Self { batch: 1, ..*self }.into(),
            shapes: vec![table, indices, rows],
        })
    }
}

impl Primitive for Gather {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let (table, indices) = (operands[0], operands[1]);
        Array::from_fn(result.dtype, result.shape(), |at| {
            let (pick, row) = at.split_at(indices.shape().len());
            let entry = i64::from_scalar(indices.get(pick)).saturating_sub(self.start as i64);
            match usize::try_from(entry).ok().filter(|&entry| entry < table.shape()[self.batch]) {
                Some(entry) => table.get(&[&at[..self.batch], &[entry], row].concat()),
                None => Scalar::Int(0),
            }
        })
    }
}

impl fmt::Display for Gather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "take[{}] from {}", self.batch, self.start)
    }
}

/// `(table, rows, indices)` to the table with each entry replaced by the last row that names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scatter {
    /// The number of leading axes that all three tensors share.
    pub batch: usize,
    /// The index of the table's first entry.
    #[serde(skip)]
    pub start: usize,
}

impl Rules for Scatter {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [table, rows, indices] = types.exactly()?;
        check(self.batch, table, indices, rows)?;
        ensure!(table.rank() == types.result.rank(), "the ranks do not fit");
        let agree = indices.dims.iter().zip(&rows.dims).all(|(a, b)| a.agrees(*b));
        ensure!(agree, "the rows and the indices differ in length");
        types.same_dtype(&[table, rows])
    }

    /// Which row wins depends on all picks, so those stay whole.
    fn factors(&self, types: &Signature<'_>) -> Factors {
        let [table, mut indices, mut rows] =
            factors(self.batch, types.operands[2], types.operands[1]);
        rows[self.batch..indices.len()].fill(None);
        indices[self.batch..].fill(None);
        Factors::new(vec![table.clone(), rows, indices], table)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let &Applied { operands: &[table, rows, indices], grad, .. } = applied else { return None };
        let put = |table: Val<'e>, rows| table.apply(self.clone(), &[rows, indices], table.ty());
        if operand == 0 {
            return Some(put(grad, rows.fill(0.0)));
        }
        let gather = Gather { batch: self.batch, start: self.start };
        let take = |table: Val<'e>| {
            table.apply(gather.clone(), &[indices], rows.ty().with_dtype(table.dtype()))
        };
        // A row has won if its own position is what it finds in its entry.
        let has_won = |axis| {
            let own = rows.positions(axis);
            take(put(table.fill(0.0).cast(DType::I64), own)).compare(Compare::Eq, own)
        };
        Some((self.batch..indices.ty().rank()).map(has_won).fold(take(grad), Val::masked))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[0], ..*self }.into())
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((2, types.result.dims[self.batch]))
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        let [table, indices, rows] = canonical_shapes(self.batch, types.result, types.operands[2]);
        Some(Canonical {
            op: Self { batch: 1, ..*self }.into(),
            shapes: vec![table.clone(), rows, indices, table],
        })
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        types.operands[1].elements() as u64
    }
}

impl Primitive for Scatter {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let (table, rows, indices) = (operands[0], operands[1], operands[2]);
        Array::from_fn(result.dtype, result.shape(), |at| {
            let (batch, entry, row) = (&at[..self.batch], at[self.batch], &at[self.batch + 1..]);
            let mut value = table.get(at);
            for_each_index(&indices.shape()[self.batch..], |pick| {
                if indices.get(&[batch, pick].concat()) == Scalar::Int((self.start + entry) as i128)
                {
                    value = rows.get(&[batch, pick, row].concat());
                }
            });
            value
        })
    }
}

impl fmt::Display for Scatter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scatter[{}] from {}", self.batch, self.start)
    }
}

/// `(rows, indices)` to a table: each entry is the sum of the rows that name it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScatterAdd {
    /// The number of leading axes that all three tensors share.
    pub batch: usize,
    /// The index of the table's first entry.
    #[serde(skip)]
    pub start: usize,
}

impl Rules for ScatterAdd {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [rows, indices] = types.exactly()?;
        check(self.batch, types.result, indices, rows)?;
        types.same_dtype(&[rows])?;
        types.of_kind(&[Kind::Int, Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let [table, indices, rows] = factors(self.batch, types.operands[1], types.operands[0]);
        Factors::new(vec![rows, indices], table)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let gather = Gather { batch: self.batch, start: self.start };
        Some(applied.grad.apply(gather, &applied.operands[1..], applied.operands[0].ty()))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[0], ..*self }.into())
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((1, types.result.dims[self.batch]))
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        let [table, indices, rows] = canonical_shapes(self.batch, types.result, types.operands[1]);
        Some(Canonical {
            op: Self { batch: 1, ..*self }.into(),
            shapes: vec![rows, indices, table],
        })
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        types.operands[0].elements() as u64
    }
}

impl Primitive for ScatterAdd {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        let (rows, indices) = (operands[0], operands[1]);
        Array::from_fn(result.dtype, result.shape(), |at| {
            let (batch, entry, row) = (&at[..self.batch], at[self.batch], &at[self.batch + 1..]);
            let mut total = Reduction::Sum.identity(result.dtype);
            for_each_index(&indices.shape()[self.batch..], |pick| {
                if indices.get(&[batch, pick].concat()) == Scalar::Int((self.start + entry) as i128)
                {
                    total = Binary::Add.eval(total, rows.get(&[batch, pick, row].concat()));
                }
            });
            total
        })
    }
}

impl fmt::Display for ScatterAdd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scatter_add[{}] from {}", self.batch, self.start)
    }
}
