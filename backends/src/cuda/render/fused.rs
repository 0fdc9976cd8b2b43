//! Fused kernels. A map gives each thread one element or a pack of four. A row stays in the
//! registers of a group of threads. A long reduction is cut into parts, which a second one
//! combines.

use std::cmp::Reverse;

use hetr_graph::program::{Fused, FusionKind, Instr, Store, Value, View};

use super::function::{Axis, Function, emit, merged, stored};
use super::scalar::{apply, literal};
use super::{Address, Renderer, THREADS};

/// The longest row: 16 elements for each of the most threads that share one.
pub const MAX_ROW: usize = 16 * MAX_ROW_THREADS;
const MAX_ROW_THREADS: usize = 512;
/// A smaller map is over sooner with a thread for each element.
const MIN_PACKED: usize = 1024;
/// Enough blocks to fill a large GPU several times over.
const ENOUGH_BLOCKS: usize = 1024;
/// The terms that one thread of a reduction combines: enough to be worth starting it, and few
/// enough that rounding errors stay small.
const TERMS: [usize; 2] = [16, 1024];

/// A kernel being written. Its axes are in two groups, each in the order of memory: `k` counts
/// through those that are kept, and `r` through those that are reduced.
struct Writer<'a> {
    kernel: &'a Fused,
    kept: Vec<usize>,
    reduced: Vec<usize>,
    /// Whether neighbours in memory lie along a kept axis.
    keeps_innermost: bool,
    /// For each value, whether it is an array with one entry per element of the thread.
    is_array: Vec<bool>,
    function: Function,
}

impl<'a> Writer<'a> {
    fn new(kernel: &'a Fused) -> Self {
        let Fused { shape, kind, values, stores } = kernel;
        let is_reduced = |axis: &usize| match kind {
            FusionKind::Map => false,
            FusionKind::Rows { first } => axis >= first,
            FusionKind::Reduce { axes } => axes.contains(axis),
        };
        let mut order: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] != 1).collect();
        // The first of the largest views decides, because scattered writes cost most.
        let views = stores.iter().map(|store| &store.view).chain(loads(values).map(|load| load.1));
        let size = |view: &&View| -> usize {
            order.iter().filter(|&&axis| view.strides[axis] > 0).map(|&axis| shape[axis]).product()
        };
        if let Some(leader) = views.min_by_key(|view| Reverse(size(view))) {
            order.sort_by_key(|&axis| Reverse(leader.strides[axis].wrapping_sub(1)));
        }
        let keeps_innermost = !order.last().is_some_and(is_reduced);
        let (reduced, kept) = order.into_iter().partition(is_reduced);
        let (is_array, function) = (vec![false; values.len()], Function::default());
        Self { kernel, kept, reduced, keeps_innermost, is_array, function }
    }

    fn count(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.kernel.shape[axis]).product()
    }

    fn axes(&self, axes: &[usize], strides: &[usize]) -> Vec<Axis> {
        axes.iter().map(|&axis| (self.kernel.shape[axis], strides[axis])).collect()
    }

    fn offset(&mut self, strides: &[usize]) -> String {
        let parts =
            [("k", self.axes(&self.kept, strides)), ("r", self.axes(&self.reduced, strides))];
        self.function.offset(parts)
    }

    fn element(&mut self, view: &View) -> String {
        format!("{}[{}]", self.function.pointer(view), self.offset(&view.strides))
    }

    /// Whether the view differs from one reduced position to another.
    fn moves(&self, view: &View) -> bool {
        self.reduced.iter().any(|&axis| view.strides[axis] > 0)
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
                let strides = (0..self.kernel.shape.len()).map(|other| usize::from(other == *axis));
                format!("(i64)({}) + {start}", self.offset(&strides.collect::<Vec<_>>()))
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

    /// Whether each four positions, from a multiple of four, are an aligned pack of the view.
    fn packs(&self, view: &View) -> bool {
        let is_whole = |number: usize| number.is_multiple_of(4);
        matches!(
            merged(self.axes(&self.kept, &view.strides))[..],
            [ref outer @ .., (len, 1)]
                if is_whole(len) && outer.iter().all(|&(_, stride)| is_whole(stride))
        ) && is_whole(view.offset / view.dtype.size())
    }

    /// Each of these forms returns how many threads it needs, and how many make a block.
    fn map(&mut self) -> [usize; 2] {
        let (Fused { values, stores, .. }, count) = (self.kernel, self.count(&self.kept));
        self.function.counts_to(count);
        let packs = count >= MIN_PACKED && stores.iter().all(|store| self.packs(&store.view));
        if !packs {
            emit!(self.function, "const Index k = thread_number();");
            emit!(self.function, "if (k >= {count}) return;");
            (0..values.len()).for_each(|at| self.define(at));
            stores.iter().for_each(|store| emit!(self.function, "{}", self.store(store)));
            return [count, THREADS];
        }
        let pack = |view: &View| format!("Pack<{}>", stored(view.dtype));
        emit!(self.function, "Index k = thread_number() * 4;");
        emit!(self.function, "if (k >= {count}) return;");
        let packed: Vec<_> = loads(values).filter(|(_, view)| self.packs(view)).collect();
        for &(at, view) in &packed {
            emit!(self.function, "const {0} x{at} = ({0}&){1};", pack(view), self.element(view));
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.function, "{} y{at};", pack(&store.view));
        }
        emit!(self.function, "EACH(e, 4) {{");
        for (at, value) in values.iter().enumerate() {
            match packed.iter().any(|&(load, _)| load == at) {
                true => emit!(self.function, "const {} v{at} = x{at}.at[e];", value.dtype),
                false => self.define(at),
            }
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.function, "y{at}.at[e] = v{};", store.value);
        }
        emit!(self.function, "k += 1;");
        emit!(self.function, "}}");
        emit!(self.function, "k -= 4;");
        for (at, Store { view, .. }) in stores.iter().enumerate() {
            emit!(self.function, "({}&){} = y{at};", pack(view), self.element(view));
        }
        [count / 4, THREADS]
    }

    /// Threads beyond the last row or the end of theirs repeat its work, so that all of them reach
    /// every barrier, but they neither count nor store.
    fn rows(&mut self) -> [usize; 2] {
        let Fused { values, stores, .. } = self.kernel;
        let (rows, len) = (self.count(&self.kept), self.count(&self.reduced));
        let lanes = len.div_ceil(4).next_power_of_two().min(MAX_ROW_THREADS);
        let (each, threads) = (len.div_ceil(lanes), lanes.max(128));
        let is_inside = format!("lane + e * {lanes} < {len}");
        let with_r = |statement: String| {
            let r = format!("smaller<Index>(lane + e * {lanes}, {})", len - 1);
            format!("EACH(e, {each}) {{ const Index r = {r}; {statement} }}")
        };
        emit!(self.function, "const Index row = thread_number() / {lanes};");
        emit!(self.function, "const Index lane = threadIdx.x % {lanes};");
        emit!(self.function, "const Index k = smaller<Index>(row, {});", rows - 1);
        for (at, value @ Value { dtype, instr }) in values.iter().enumerate() {
            self.is_array[at] = match instr {
                Instr::Load(view) => self.moves(view),
                Instr::Index { axis, .. } => self.reduced.contains(axis),
                Instr::Apply(_, operands) => operands.iter().any(|&operand| self.is_array[operand]),
                Instr::Constant(_) | Instr::Reduce(..) => false,
            };
            if let Instr::Reduce(by, operand) = *instr {
                let (term, identity) = (self.name(operand), literal(*dtype, by.identity(*dtype)));
                let function = &mut self.function;
                emit!(function, "{dtype} v{at} = {identity};");
                emit!(
                    function,
                    "EACH(e, {each}) if ({is_inside}) v{at} = {by:?}::of(v{at}, {term});"
                );
                emit!(function, "v{at} = combine<{by:?}, {lanes}, 1, {threads}>(v{at});");
            } else if self.is_array[at] {
                let statement = format!("v{at}[e] = {};", self.expression(value));
                emit!(self.function, "{dtype} v{at}[{each}];");
                match instr {
                    Instr::Apply(..) => emit!(self.function, "EACH(e, {each}) {statement}"),
                    _ => emit!(self.function, "{}", with_r(statement)),
                }
            } else {
                self.define(at);
            }
        }
        // Other threads of the row may not yet have loaded what this one overwrites.
        let is_loaded = |to: Address| loads(values).any(|(_, from)| to == from.into());
        if stores.iter().any(|store| is_loaded((&store.view).into())) {
            emit!(self.function, "__syncthreads();");
        }
        emit!(self.function, "if (row >= {rows}) return;");
        for store in stores {
            let statement = self.store(store);
            match self.moves(&store.view) {
                true => emit!(self.function, "{}", with_r(format!("if ({is_inside}) {statement}"))),
                false => emit!(self.function, "if (lane == 0) {statement}"),
            }
        }
        [rows * lanes, threads]
    }

    /// How many threads of a block share one result, and how many blocks do.
    fn division(&self) -> [usize; 2] {
        let (results, terms) = (self.count(&self.kept), self.count(&self.reduced));
        let wanted = terms.div_ceil(4).next_power_of_two();
        // Neighbouring threads must read neighbouring elements.
        let side_by_side =
            if self.keeps_innermost { results.min(32).next_power_of_two() } else { 1 };
        let lanes = wanted.min(THREADS / side_by_side);
        let blocks = results.div_ceil(THREADS / lanes);
        let [most, fewest] = TERMS.map(|each| terms.div_ceil(lanes * each));
        [lanes, ENOUGH_BLOCKS.div_ceil(blocks).clamp(fewest, most)]
    }

    /// With `parts`, a view of shape `[parts, results]`, the totals of the parts go there.
    fn reduce(&mut self, parts: Option<&View>) -> [usize; 2] {
        let Fused { values, stores, .. } = self.kernel;
        let last = values.len() - 1;
        let Value { dtype, instr: Instr::Reduce(by, operand) } = values[last] else {
            unreachable!("the last value was checked to be a reduction")
        };
        let (results, terms) = (self.count(&self.kept), self.count(&self.reduced));
        let [lanes, cuts] = self.division();
        let width = THREADS / lanes;
        let (blocks, apart) =
            (results.div_ceil(width), if self.keeps_innermost { width } else { 1 });
        let slot = if self.keeps_innermost { format!("% {width}") } else { format!("/ {lanes}") };
        let (totals, whole): (Vec<_>, Vec<_>) =
            stores.iter().partition(|store| store.value == last);

        let function = &mut self.function;
        function.counts_to(terms.max(results * cuts));
        emit!(function, "const Index part = blockIdx.x / {blocks};");
        emit!(
            function,
            "const Index k = (Index)blockIdx.x % {blocks} * {width} + threadIdx.x {slot};"
        );
        emit!(function, "const Index lane = threadIdx.x / {apart} % {lanes};");
        emit!(function, "{dtype} v{last} = {};", literal(dtype, by.identity(dtype)));
        emit!(function, "if (k < {results}) {{");
        emit!(function, "#pragma unroll 4");
        emit!(
            function,
            "for (Index r = part * {lanes} + lane; r < {terms}; r += {}) {{",
            cuts * lanes
        );
        (0..last).for_each(|at| self.define(at));
        whole.into_iter().for_each(|store| emit!(self.function, "{}", self.store(store)));
        let function = &mut self.function;
        emit!(function, "v{last} = {by:?}::of(v{last}, v{operand});");
        emit!(function, "}}");
        emit!(function, "}}");
        emit!(function, "v{last} = combine<{by:?}, {lanes}, {apart}, {THREADS}>(v{last});");
        emit!(function, "if (k >= {results} || lane > 0) return;");
        match parts {
            Some(parts) => {
                emit!(function, "{}[part * {results} + k] = v{last};", function.pointer(parts))
            }
            None => {
                totals.into_iter().for_each(|store| emit!(self.function, "{}", self.store(store)))
            }
        }
        [blocks * cuts * THREADS, THREADS]
    }

    /// The kernel that stores the totals of `parts`. Without parts there are no terms.
    fn totals(&self, parts: Option<(usize, &View)>) -> Fused {
        let Fused { shape, values, stores, .. } = self.kernel;
        let last = values.len() - 1;
        let Value { dtype, instr: Instr::Reduce(by, _) } = values[last] else {
            unreachable!("the last value was checked to be a reduction")
        };
        let lengths: Vec<_> = self.kept.iter().map(|&axis| shape[axis]).collect();
        let (cuts, term) =
            parts.map_or((1, Instr::Constant(by.identity(dtype))), |(cuts, view)| {
                let strides = (0..=lengths.len()).map(|axis| lengths[axis..].iter().product());
                (cuts, Instr::Load(View { strides: strides.collect(), ..view.clone() }))
            });
        let store = |Store { view, .. }: &Store| {
            let strides = [0].into_iter().chain(self.kept.iter().map(|&axis| view.strides[axis]));
            Store { value: 1, view: View { strides: strides.collect(), ..view.clone() } }
        };
        Fused {
            shape: [&[cuts], &lengths[..]].concat(),
            kind: FusionKind::Reduce { axes: vec![0] },
            values: [term, Instr::Reduce(by, 0)].map(|instr| Value { dtype, instr }).into(),
            stores: stores.iter().filter(|store| store.value == last).map(store).collect(),
        }
    }
}

fn loads(values: &[Value]) -> impl Iterator<Item = (usize, &View)> {
    values.iter().enumerate().filter_map(|(at, value)| match &value.instr {
        Instr::Load(view) => Some((at, view)),
        _ => None,
    })
}

impl Renderer {
    pub(super) fn fused(&mut self, kernel: &Fused) {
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
                [_, 1] => writer.reduce(None),
                [_, cuts] => {
                    let dtype = kernel.values[kernel.values.len() - 1].dtype;
                    let parts = self.scratch(dtype, &[cuts, results]);
                    rest = Some(writer.totals(Some((cuts, &parts))));
                    writer.reduce(Some(&parts))
                }
            },
        };
        self.launch(writer.function, count, threads);
        rest.iter().for_each(|rest| self.fused(rest));
    }
}
