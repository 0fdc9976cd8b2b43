//! From the values of a fused kernel to its [`Steps`].
//!
//! A value takes room and work only along the tile axes on which it varies: its other strides are
//! zero. Within a tile, no store overwrites memory that a later step still reads.

use hetr_graph::program::{Fused, FusionKind, Instr, View};
use hetr_graph::{Binary, DType, Element, Elementwise, Reduction, Scalar, with_element};

use super::multiply_add::{absorbed_products, with_product};
use super::routine::{Function, Library, Routine};
use super::steps::{Base, Count, Operand, Step, Steps};
use super::tiling::Tiling;

/// A kernel as steps over tiles.
pub struct Lowered {
    pub tiling: Tiling,
    /// For each access its view, or `None` if it is an index.
    pub views: Vec<Option<View>>,
    pub steps: Steps,
    pub literals: Vec<u64>,
    pub register_bytes: usize,
    /// Present for a `FusionKind::Reduce`.
    pub accumulator: Option<Accumulator>,
}

impl Lowered {
    /// The accesses that move straight through memory, each with the bytes of a tile.
    fn streams(&self) -> Vec<(usize, usize)> {
        let elements = Count::Elements.of(self.tiling.full);
        (self.views.iter().enumerate())
            .filter(|&(access, view)| {
                self.tiling.is_stream(access) && !self.views[..access].contains(view)
            })
            .filter_map(|(access, view)| Some((access, elements * view.as_ref()?.dtype.size())))
            .collect()
    }
}

/// The running results of the tiles that reduce together.
pub struct Accumulator {
    pub dtype: DType,
    pub len: usize,
    /// Folds other accumulators, as rows, into one.
    pub merge: Routine,
}

/// The tile axes along which something varies.
#[derive(Clone, Copy, PartialEq)]
struct Varies {
    rows: bool,
    columns: bool,
}

impl Varies {
    const NOT: Self = Self { rows: false, columns: false };

    fn counts(self) -> (Count, Count) {
        let count = |varies, count| if varies { count } else { Count::Fixed(1) };
        (count(self.rows, Count::Rows), count(self.columns, Count::Columns))
    }
}

/// A value of the kernel, or one that lowering has made up.
#[derive(Clone, Copy)]
struct Held {
    operand: Operand,
    dtype: DType,
    /// Whether it is the same in every tile.
    invariant: bool,
}

impl Held {
    fn varies(&self) -> Varies {
        Varies { rows: self.operand.row_stride != 0, columns: self.operand.column_stride != 0 }
    }
}

/// `kernel` has passed the check, and its index space is not empty.
pub fn lower(kernel: &Fused, library: &Library) -> Lowered {
    // Accesses are numbered in this order: loads and indices, then stores.
    let along = |axis| (0..kernel.shape.len()).map(|other| usize::from(other == axis)).collect();
    let reads = kernel.values.iter().filter_map(|value| match &value.instr {
        Instr::Load(view) => Some((Some(view.clone()), view.strides.clone())),
        Instr::Index { axis, .. } => Some((None, along(*axis))),
        _ => None,
    });
    let writes = kernel.stores.iter().map(|s| (Some(s.view.clone()), s.view.strides.clone()));
    let (views, strides): (Vec<_>, Vec<_>) = reads.chain(writes).unzip();

    let lowered = Lowered {
        tiling: Tiling::new(kernel, &strides),
        views,
        steps: Steps::default(),
        literals: Vec::new(),
        register_bytes: 0,
        accumulator: None,
    };
    let mut lowering = Lowering { kernel, library, lowered, registers: Vec::new() };
    let values = lowering.values();
    lowering.stores(&values);

    let Lowering { mut lowered, registers, .. } = lowering;
    lowered.register_bytes = lowered.steps.allocate(&registers);
    let Tiling { full, ref columns, .. } = lowered.tiling;
    let row_len = columns.len.is_multiple_of(full.columns).then_some(full.columns);
    lowered.steps.iter_mut().for_each(|step| step.straighten(row_len));
    lowered.steps.prefetch(&lowered.streams());
    lowered
}

struct Lowering<'a> {
    kernel: &'a Fused,
    library: &'a Library,
    lowered: Lowered,
    /// The bytes of each register.
    registers: Vec<usize>,
}

impl Lowering<'_> {
    /// Lowers every value but the products that become part of a multiply-add.
    fn values(&mut self) -> Vec<Option<Held>> {
        let kernel = self.kernel;
        let absorbed = absorbed_products(kernel);
        let mut held: Vec<Option<Held>> = Vec::with_capacity(kernel.values.len());
        let mut accesses = 0;
        for (position, value) in kernel.values.iter().enumerate() {
            let get = |&operand: &usize| held[operand].expect("only a sum uses its product");
            let lowered = match &value.instr {
                Instr::Load(view) => Some(self.load(position, view, accesses)),
                Instr::Constant(scalar) => Some(self.constant(*scalar, value.dtype)),
                Instr::Index { axis, start } => Some(self.index(*axis, *start, accesses)),
                Instr::Apply(..) if absorbed[position] => None,
                Instr::Apply(function, operands) => {
                    let (function, operands) = with_product(kernel, &absorbed, *function, operands);
                    Some(self.apply(function, operands.iter().map(get).collect(), value.dtype))
                }
                Instr::Reduce(reduction, operand) => Some(match kernel.kind {
                    FusionKind::Reduce { .. } => self.accumulate(*reduction, get(operand)),
                    _ => self.reduce_rows(*reduction, get(operand)),
                }),
            };
            held.push(lowered);
            accesses += usize::from(matches!(value.instr, Instr::Load(_) | Instr::Index { .. }));
        }
        held
    }

    fn load(&mut self, position: usize, view: &View, access: usize) -> Held {
        let invariant =
            view.strides.iter().zip(&self.kernel.shape).all(|(&s, &n)| s == 0 || n == 1);
        let memory = Held { operand: self.memory(access), dtype: view.dtype, invariant };
        // Stores come last, so they must not read what another store overwrites.
        let stores = &self.kernel.stores;
        let at_risk = stores.iter().any(|store| store.value == position)
            && stores.iter().any(|store| same_start(&store.view, view));
        if self.is_usable_in_place(access) && !at_risk {
            return memory;
        }
        let mut varies = memory.varies();
        varies.columns |= self.lowered.tiling.patterns[access].runs.len() > 1;
        let gathered = self.register(view.dtype, varies, invariant);
        for mut step in self.copies_to(access, gathered, varies) {
            std::mem::swap(&mut step.out, &mut step.inputs[0]);
            self.emit(step, invariant);
        }
        gathered
    }

    fn constant(&mut self, scalar: Scalar, dtype: DType) -> Held {
        let mut word = [0u64];
        with_element!(dtype, T => {
            let bytes = bytemuck::cast_slice_mut::<u64, u8>(&mut word);
            bytes[..dtype.size()].copy_from_slice(bytemuck::bytes_of(&T::from_scalar(scalar)));
        });
        self.literals(word, dtype, Varies::NOT)
    }

    /// An index is the origin of its tile plus a table that is the same for all tiles.
    fn index(&mut self, axis: usize, start: usize, access: usize) -> Held {
        let Tiling { full, patterns, .. } = &self.lowered.tiling;
        let pattern = &patterns[access];
        let columns = pattern.column_stride != 0 || pattern.runs.len() > 1;
        let varies = Varies { rows: pattern.row_stride != 0, columns };
        let (rows, columns) = varies.counts();
        let (rows, columns, run) =
            (rows.of(*full), columns.of(*full), full.columns / pattern.runs.len());
        let table: Vec<_> = (0..rows * columns)
            .map(|at| {
                let (row, column) = (at / columns, at % columns);
                let within = pattern.runs[column / run] + column % run * pattern.column_stride;
                (start as u64).wrapping_add((row * pattern.row_stride + within) as u64)
            })
            .collect();
        let table = self.literals(table, DType::I64, varies);
        let whole_rows = matches!(self.kernel.kind, FusionKind::Rows { first } if axis >= first);
        if whole_rows {
            return table;
        }
        let operand = Operand { base: Base::Origin(access), ..Operand::default() };
        let origin = Held { operand, dtype: DType::I64, invariant: false };
        self.apply(
            Function::Plain(Elementwise::Binary(Binary::Add)),
            vec![origin, table],
            DType::I64,
        )
    }

    fn apply(&mut self, function: Function, mut inputs: Vec<Held>, dtype: DType) -> Held {
        let varies = Varies {
            rows: inputs.iter().any(|input| input.varies().rows),
            columns: inputs.iter().any(|input| input.varies().columns),
        };
        if let Some(routine) = (self.library.vector)(function, dtype) {
            return self.compute(routine, &inputs, dtype, varies, true);
        }
        // The other routines want every input contiguous along the axis that they run on.
        for input in &mut inputs {
            let rows = if varies.columns { input.varies().rows } else { varies.rows };
            *input = self.expand(*input, Varies { rows, ..varies });
        }
        let Function::Plain(function) = function else { unreachable!("f32 has multiply-adds") };
        let routine = (self.library.elementwise)(function, inputs[0].dtype, dtype);
        self.compute(routine, &inputs, dtype, varies, false)
    }

    /// `value`, repeated so that it varies along these axes.
    fn expand(&mut self, value: Held, varies: Varies) -> Held {
        if value.varies() == varies {
            return value;
        }
        self.compute((self.library.copy)(value.dtype), &[value], value.dtype, varies, false)
    }

    fn compute(
        &mut self,
        routine: Routine,
        inputs: &[Held],
        dtype: DType,
        varies: Varies,
        in_place: bool,
    ) -> Held {
        let invariant = inputs.iter().all(|input| input.invariant);
        let out = self.register(dtype, varies, invariant);
        let step = step(routine, varies.counts(), out.operand, inputs);
        self.emit(Step { in_place, ..step }, invariant);
        out
    }

    fn reduce_rows(&mut self, reduction: Reduction, value: Held) -> Held {
        let Held { dtype, invariant, .. } = value;
        let varies = Varies { columns: true, ..value.varies() };
        let inputs = [self.expand(value, varies), self.constant(reduction.identity(dtype), dtype)];
        let out = self.register(dtype, Varies { columns: false, ..varies }, invariant);
        let routine = (self.library.fold_rows)(reduction, dtype);
        self.emit(fold(routine, varies.counts(), out.operand, &inputs), invariant);
        out
    }

    /// Lowers the reduction of a `FusionKind::Reduce`. Its result exists only in [`Steps::finish`].
    fn accumulate(&mut self, reduction: Reduction, value: Held) -> Held {
        let dtype = value.dtype;
        let value = self.expand(value, Varies { columns: true, ..value.varies() });
        let identity = self.constant(reduction.identity(dtype), dtype);
        let fold_rows = (self.library.fold_rows)(reduction, dtype);
        let merge = (self.library.fold_columns)(reduction, dtype);

        let Tiling { full, rows, columns, .. } = &self.lowered.tiling;
        // Either each row is folded to a result of its own, or all rows are folded into one, which
        // is folded once more at the end if the columns are reduced too.
        let by_row = columns.reduced && !rows.reduced && rows.len > 1;
        let fold_again = columns.reduced && !by_row;
        let len = if by_row { full.rows } else { full.columns };
        let row = Operand { base: Base::Accumulator, column_stride: 1, ..Operand::default() };
        let operand = if by_row { Operand { row_stride: 1, column_stride: 0, ..row } } else { row };
        let total = Held { operand, dtype, invariant: false };

        let whole = (Count::Fixed(1), Count::Fixed(len));
        let routine = if by_row { fold_rows } else { merge };
        let steps = &mut self.lowered.steps;
        steps.begin.push(step((self.library.copy)(dtype), whole, row, &[identity]));
        steps.body.push(fold(routine, (Count::Rows, Count::Columns), operand, &[value, total]));
        self.lowered.accumulator = Some(Accumulator { dtype, len, merge });
        if !fold_again {
            return total;
        }
        let out = self.register(dtype, Varies::NOT, false);
        self.lowered.steps.finish.push(fold(fold_rows, whole, out.operand, &[total, identity]));
        out
    }

    fn stores(&mut self, values: &[Option<Held>]) {
        let kernel = self.kernel;
        let first_access = self.lowered.views.len() - kernel.stores.len();
        let mut values = values.to_vec();
        let mut copies = Vec::new();
        for (access, store) in (first_access..).zip(&kernel.stores) {
            let value = values[store.value].as_mut().expect("a stored product is not absorbed");
            let pattern = &self.lowered.tiling.patterns[access];
            let varies =
                Varies { rows: pattern.row_stride != 0, columns: pattern.column_stride != 0 };
            let accumulated =
                self.lowered.accumulator.is_some() && store.value + 1 == kernel.values.len();
            if !accumulated && value.varies() == varies && self.redirect(*value, access) {
                value.operand = self.memory(access);
            } else {
                copies.push((access, store.value, varies, accumulated));
            }
        }
        for (access, value, varies, accumulated) in copies {
            let value = values[value].expect("a stored product is not absorbed");
            let copies = self.copies_to(access, value, varies);
            let steps = &mut self.lowered.steps;
            if accumulated { &mut steps.finish } else { &mut steps.body }.extend(copies);
        }
    }

    /// Makes the step that computes `value` write it straight to a store's memory, if it may.
    fn redirect(&mut self, value: Held, access: usize) -> bool {
        let register = value.operand.base;
        let Lowered { steps, views, .. } = &self.lowered;
        let producer = steps.body.iter().position(|step| step.out.base == register);
        let (Base::Register(_), Some(producer)) = (register, producer) else { return false };

        let overwritten = |operand: &Operand| match operand.base {
            Base::Memory(other) => {
                views[other].iter().zip(&views[access]).any(|(a, b)| same_start(a, b))
            }
            _ => false,
        };
        let read_later = steps.body[producer + 1..].iter().flat_map(|s| &s.inputs).any(overwritten);
        if read_later || !self.is_usable_in_place(access) {
            return false;
        }
        let memory = self.memory(access);
        for operand in self.lowered.steps.body.iter_mut().flat_map(Step::operands) {
            if operand.base == register {
                *operand = Operand { offset: operand.offset, ..memory };
            }
        }
        true
    }

    /// The steps that copy `value` to the memory of `access`, one for each run.
    fn copies_to(&self, access: usize, value: Held, varies: Varies) -> Vec<Step> {
        let runs = &self.lowered.tiling.patterns[access].runs;
        let (len, size) = (self.lowered.tiling.full.columns / runs.len(), value.dtype.size());
        let (rows, columns) = varies.counts();
        let counts = (rows, if runs.len() > 1 { Count::Fixed(len) } else { columns });
        let copy = |(number, start): (usize, &usize)| {
            let mut part = value;
            part.operand.offset += number * len * value.operand.column_stride * size;
            let memory = Operand { offset: start * size, ..self.memory(access) };
            step((self.library.copy)(value.dtype), counts, memory, &[part])
        };
        runs.iter().enumerate().map(copy).collect()
    }

    fn memory(&self, access: usize) -> Operand {
        let pattern = &self.lowered.tiling.patterns[access];
        let (row_stride, column_stride) = (pattern.row_stride, pattern.column_stride);
        Operand { base: Base::Memory(access), offset: 0, row_stride, column_stride }
    }

    /// Whether the access is as contiguous as a register that varies along the same axes.
    fn is_usable_in_place(&self, access: usize) -> bool {
        let pattern = &self.lowered.tiling.patterns[access];
        let strides = (pattern.row_stride, pattern.column_stride);
        pattern.runs.len() == 1 && matches!(strides, (_, 1) | (0 | 1, 0))
    }

    fn register(&mut self, dtype: DType, varies: Varies, invariant: bool) -> Held {
        let (rows, columns) = varies.counts();
        let full = self.lowered.tiling.full;
        let operand = self.dense(Base::Register(self.registers.len()), varies);
        self.registers.push(rows.of(full) * columns.of(full) * dtype.size());
        Held { operand, dtype, invariant }
    }

    fn literals(
        &mut self,
        words: impl IntoIterator<Item = u64>,
        dtype: DType,
        varies: Varies,
    ) -> Held {
        let offset = size_of_val(self.lowered.literals.as_slice());
        self.lowered.literals.extend(words);
        let operand = Operand { offset, ..self.dense(Base::Literals, varies) };
        Held { operand, dtype, invariant: true }
    }

    fn dense(&self, base: Base, varies: Varies) -> Operand {
        let row_len = varies.counts().1.of(self.lowered.tiling.full);
        let row_stride = if varies.rows { row_len } else { 0 };
        Operand { base, offset: 0, row_stride, column_stride: varies.columns.into() }
    }

    fn emit(&mut self, step: Step, invariant: bool) {
        let steps = &mut self.lowered.steps;
        if invariant { &mut steps.setup } else { &mut steps.body }.push(step);
    }
}

fn step(routine: Routine, (rows, columns): (Count, Count), out: Operand, inputs: &[Held]) -> Step {
    let inputs = inputs.iter().map(|input| input.operand).collect();
    Step {
        routine,
        rows,
        columns,
        elementwise: true,
        in_place: false,
        out,
        inputs,
        prefetches: Vec::new(),
    }
}

fn fold(routine: Routine, counts: (Count, Count), out: Operand, inputs: &[Held]) -> Step {
    Step { elementwise: false, ..step(routine, counts, out, inputs) }
}

/// A store overlaps a load only if it has the very view, and then both start together.
fn same_start(a: &View, b: &View) -> bool {
    (a.storage, a.offset) == (b.storage, b.offset)
}
