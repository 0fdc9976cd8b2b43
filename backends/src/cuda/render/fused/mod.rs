//! Fused kernels. A map gives each thread one element or a pack of four. `rows.rs` and `reduce.rs`
//! have the kernels that reduce.

mod reduce;
mod rows;

use std::ops::{Deref, Range};

use hetr_graph::program::{Fused, FusionKind, Instr, Store, Value, View};

pub use self::rows::MAX_ROW;
use super::batch::Class;
use super::function::{Function, emit, stored};
use super::scalar::{apply, literal};
use super::{Renderer, THREADS};
use crate::codegen::nest::{ENOUGH_BLOCKS, MIN_PACKED, Nest, as_reduction, loads};

/// A kernel being written.
struct Writer<'a> {
    nest: Nest<'a>,
    /// For each value, whether it is an array with one entry per element of the thread.
    is_array: Vec<bool>,
    function: Function,
}

impl<'a> Deref for Writer<'a> {
    type Target = Nest<'a>;

    fn deref(&self) -> &Nest<'a> {
        &self.nest
    }
}

impl<'a> Writer<'a> {
    fn new(kernel: &'a Fused) -> Self {
        let is_array = vec![false; kernel.values.len()];
        Self { nest: Nest::new(kernel), is_array, function: Function::default() }
    }

    fn offset(&mut self, strides: &[usize]) -> String {
        self.function.offset(self.nest.parts(strides))
    }

    fn element(&mut self, view: &View) -> String {
        format!("{}[{}]", self.function.pointer(view), self.offset(&view.strides))
    }

    fn name(&self, value: usize) -> String {
        format!("v{value}{}", if self.is_array[value] { "[e]" } else { "" })
    }

    /// Any value but a reduction.
    fn expression(&mut self, Value { dtype, instr }: &Value) -> String {
        match instr {
            Instr::Load(view) => self.element(view),
            Instr::Constant(value) => literal(*dtype, *value),
            Instr::Index { axis, start } => {
                format!("(i64)({}) + {start}", self.offset(&self.unit(*axis)))
            }
            Instr::Apply(function, operands) => {
                let names: Vec<_> = operands.iter().map(|&operand| self.name(operand)).collect();
                apply(*function, self.kernel.values[operands[0]].dtype, &names, *dtype)
            }
            Instr::Reduce(..) => unreachable!("each kind writes its own reductions"),
        }
    }

    fn define(&mut self, at: usize) {
        let value = &self.kernel.values[at];
        emit!(self.function, "const {} v{at} = {};", value.dtype, self.expression(value));
    }

    fn store(&mut self, Store { value, view }: &Store) -> String {
        format!("{} = {};", self.element(view), self.name(*value))
    }

    /// Defines `values` and makes `stores` for the four positions from `k` on, with `then` after each.
    fn in_packs(&mut self, values: Range<usize>, stores: &[&Store], then: Option<&str>) {
        let (all, pack) =
            (&self.kernel.values, |view: &View| format!("Pack<{}>", stored(view.dtype)));
        let packed: Vec<_> = loads(all).filter(|(_, view)| self.packs(view)).collect();
        for &(at, view) in &packed {
            emit!(self.function, "const {0} x{at} = ({0}&){1};", pack(view), self.element(view));
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.function, "{} y{at};", pack(&store.view));
        }
        emit!(self.function, "const Index first = k;");
        emit!(self.function, "EACH(e, 4) {{");
        emit!(self.function, "const Index k = first + e;");
        for at in values {
            match packed.iter().any(|&(load, _)| load == at) {
                true => emit!(self.function, "const {} v{at} = x{at}.at[e];", all[at].dtype),
                false => self.define(at),
            }
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.function, "y{at}.at[e] = v{};", store.value);
        }
        then.iter().for_each(|line| self.function.push_line(line));
        emit!(self.function, "}}");
        for (at, Store { view, .. }) in stores.iter().enumerate() {
            emit!(self.function, "({}&){} = y{at};", pack(view), self.element(view));
        }
    }

    /// Each kind of kernel returns how many threads it needs, and how many make a block.
    fn map(&mut self) -> [usize; 2] {
        let (Fused { values, stores, .. }, count) = (self.kernel, self.count(&self.kept));
        self.function.counts_to(count);
        let packs = count >= MIN_PACKED && stores.iter().all(|store| self.packs(&store.view));
        let each = if packs { 4 } else { 1 };
        emit!(self.function, "const Index k = THREAD * {each};");
        emit!(self.function, "if (k >= {count}) return;");
        if packs {
            self.in_packs(0..values.len(), &Vec::from_iter(stores), None);
        } else {
            (0..values.len()).for_each(|at| self.define(at));
            stores.iter().for_each(|store| emit!(self.function, "{}", self.store(store)));
        }
        [count / each, THREADS]
    }
}

impl Renderer<'_> {
    pub(super) fn fused(&mut self, kernel: &Fused) {
        if let Some(reduction) = as_reduction(kernel, rows::MAX_SHORT_ROW) {
            return self.fused(&reduction);
        }
        let mut writer = Writer::new(kernel);
        let (results, mut rest) = (writer.count(&writer.kept), None);
        if results == 0 || kernel.stores.is_empty() {
            return;
        } else if writer.count(&writer.reduced) == 0 {
            return self.fused(&writer.totals(None));
        }
        let [count, threads] = match kernel.kind {
            FusionKind::Map => writer.map(),
            FusionKind::Rows { .. } => writer.rows(),
            FusionKind::Reduce { .. } => match writer.division() {
                [.., 1] => writer.reduce(None),
                [.., cuts] => {
                    let dtype = kernel.values[kernel.values.len() - 1].dtype;
                    let parts = self.scratch(dtype, &[cuts, results]);
                    rest = Some(writer.totals(Some((cuts, &parts))));
                    writer.reduce(Some(&parts))
                }
            },
        };
        let class = (kernel.kind == FusionKind::Map).then_some(Class::Map);
        self.launch_as(class, writer.function, count, threads);
        rest.iter().for_each(|rest| self.fused(rest));
    }
}
