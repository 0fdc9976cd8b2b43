//! Fused kernels. A thread has one position or a pack of four. A row is read once for each of its
//! reductions, from the cache.

use hetr_graph::program::{Fused, FusionKind, Instr, Store, Value, View};

use super::Renderer;
use super::scalar::{apply, binary, literal, rounds, ty};
use super::shader::{Shader, emit};
use super::tensors::Access;
use crate::codegen::THREADS;
use crate::codegen::nest::{ENOUGH_BLOCKS, MIN_PACKED, Nest, as_reduction, loads};

/// The longest row, which is that of the largest vocabularies.
pub const MAX_ROW: usize = 1 << 18;
/// A longer one that is only reduced gets several workgroups.
const MAX_SHORT_ROW: usize = 1 << 13;

/// A kernel being written.
struct Writer<'a> {
    nest: Nest<'a>,
    shader: Shader,
    /// How often a thread runs the lines that are being written.
    repeats: usize,
}

impl Writer<'_> {
    fn access(&mut self, access: Access, view: &View) -> String {
        self.shader.access(access, view, &self.nest.parts(&view.strides))
    }

    /// Any value but a reduction.
    fn define(&mut self, at: usize) {
        let values = &self.nest.kernel.values;
        let expression = match &values[at].instr {
            Instr::Load(view) => self.access(Access::Load, view) + ")",
            Instr::Constant(value) => literal(values[at].dtype, *value),
            Instr::Index { axis, start } => {
                format!(
                    "bitcast<i64>(u32_to_u64({})) + {start}li",
                    self.shader.offset(self.nest.parts(&self.nest.unit(*axis)))
                )
            }
            Instr::Apply(function, operands) => {
                self.shader.rounds += self.repeats * rounds(*function, values[at].dtype);
                let names = Vec::from_iter(operands.iter().map(|operand| format!("v{operand}")));
                apply(*function, values[operands[0]].dtype, &names, values[at].dtype)
            }
            Instr::Reduce(..) => unreachable!("each kind writes its own reductions"),
        };
        emit!(self.shader, "let v{at} = {expression};");
    }

    fn store(&mut self, Store { value, view }: &Store) {
        emit!(self.shader, "{}, v{value});", self.access(Access::Store, view));
    }

    /// Whether `view` has packs along `k` or `r`.
    fn packs(&self, along: &str, view: &View) -> bool {
        let Nest { kept, reduced, .. } = &self.nest;
        self.nest.packs_along(if along == "k" { [kept, reduced] } else { [reduced, kept] }, view)
    }

    /// Defines `values` and makes `stores`, and `then` goes on. With a position to go `along`, that
    /// is done for the four from it on, which `e` counts.
    fn compute(&mut self, values: &[usize], stores: &[&Store], along: Option<&str>, then: &str) {
        let Some(along) = along else {
            values.iter().for_each(|&at| self.define(at));
            stores.iter().for_each(|store| self.store(store));
            return emit!(self.shader, "{{ const e = 0u; {then} }}");
        };
        let all = loads(&self.nest.kernel.values);
        let packed =
            Vec::from_iter(all.filter(|(at, view)| values.contains(at) && self.packs(along, view)));
        for &(at, view) in &packed {
            emit!(self.shader, "let x{at} = {});", self.access(Access::LoadPack, view));
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.shader, "var y{at}: vec4<{}>;", ty(store.view.dtype));
        }
        emit!(self.shader, "let first = {along};");
        emit!(self.shader, "each e < 4 {{");
        emit!(self.shader, "let {along} = first + e;");
        for &at in values {
            match packed.iter().any(|&(load, _)| load == at) {
                true => emit!(self.shader, "let v{at} = x{at}[e];"),
                false => self.define(at),
            }
        }
        for (at, store) in stores.iter().enumerate() {
            emit!(self.shader, "y{at}[e] = v{};", store.value);
        }
        emit!(self.shader, "{then}");
        emit!(self.shader, "}}");
        for (at, store) in stores.iter().enumerate() {
            emit!(self.shader, "{}, y{at});", self.access(Access::StorePack, &store.view));
        }
    }

    /// Each kind of kernel returns how many workgroups it needs.
    fn map(&mut self) -> usize {
        let (Fused { values, stores, .. }, count) =
            (self.nest.kernel, self.nest.count(&self.nest.kept));
        let packs = count >= MIN_PACKED && stores.iter().all(|store| self.nest.packs(&store.view));
        let each = if packs { 4 } else { 1 };
        self.repeats = each;
        emit!(self.shader, "let k = (group * THREADS + thread) * {each}u;");
        emit!(self.shader, "if k >= {count}u {{ return; }}");
        self.compute(
            &Vec::from_iter(0..values.len()),
            &Vec::from_iter(stores),
            packs.then_some("k"),
            "",
        );
        count.div_ceil(each * THREADS)
    }

    /// With `parts`, a view of shape `[parts, results]`, the totals of the parts go there.
    fn reduce(&mut self, parts: Option<&View>) -> usize {
        let Nest { kernel: Fused { values, stores, .. }, keeps_innermost, .. } = self.nest;
        let last = values.len() - 1;
        let Value { dtype, instr: Instr::Reduce(by, operand) } = values[last] else {
            unreachable!("the last value was checked to be a reduction")
        };
        let [results, terms] =
            [&self.nest.kept, &self.nest.reduced].map(|axes| self.nest.count(axes));
        let [each, lanes, cuts] = self.nest.division();
        let width = THREADS / lanes;
        self.repeats = each * terms.div_ceil(cuts * lanes);
        let (groups, apart) =
            (results.div_ceil(width * each), if keeps_innermost { width } else { 1 });
        let slot = if keeps_innermost { format!("% {width}u") } else { format!("/ {lanes}u") };
        let (totals, whole): (Vec<_>, Vec<_>) =
            stores.iter().partition(|store| store.value == last);

        let (shader, identity) = (&mut self.shader, literal(dtype, by.identity(dtype)));
        shader.counts_to(terms.max(results * cuts));
        shader.products = (results * terms).saturating_mul(values.len());
        shader.combiner("combined", by, Some(dtype), [lanes, apart]);
        emit!(shader, "let cut = group / {groups}u;");
        emit!(shader, "let own = (group % {groups}u * {width}u + thread {slot}) * {each}u;");
        emit!(shader, "let lane = thread / {apart}u % {lanes}u;");
        emit!(shader, "var totals = vec4({identity});");
        emit!(shader, "if own < {results}u {{");
        emit!(shader, "let k = own;");
        emit!(
            shader,
            "for (var r = cut * {lanes}u + lane; r < {terms}u; r += {}u) {{",
            cuts * lanes
        );
        let add = format!(
            "totals[e] = {};",
            binary(by.binary(), dtype, "totals[e]", &format!("v{operand}"))
        );
        self.compute(&Vec::from_iter(0..last), &whole, (each > 1).then_some("k"), &add);
        emit!(self.shader, "}}");
        emit!(self.shader, "}}");
        emit!(self.shader, "each e < {each} {{");
        emit!(self.shader, "let v{last} = combined(totals[e]);");
        emit!(self.shader, "let k = own + e;");
        emit!(self.shader, "if (k < {results}u) & (lane == 0u) {{");
        match parts {
            Some(parts) => self.shader.store(
                parts,
                &[("cut", vec![cuts]), ("k", vec![results])],
                &format!("v{last}"),
            ),
            None => totals.into_iter().for_each(|store| self.store(store)),
        }
        emit!(self.shader, "}}");
        emit!(self.shader, "}}");
        groups * cuts
    }

    /// Threads beyond the last row repeat its work, so that all of them reach every barrier.
    fn rows(&mut self) -> usize {
        let Fused { values, stores, .. } = self.nest.kernel;
        let [rows, len] = [&self.nest.kept, &self.nest.reduced].map(|axes| self.nest.count(axes));
        let (whole, single): (Vec<_>, Vec<_>) =
            stores.iter().partition(|store| self.nest.moves(&store.view));
        let packs = rows * len >= MIN_PACKED
            && loads(values).any(|(_, view)| self.packs("r", view))
            && whole.iter().all(|store| self.packs("r", &store.view));
        let (along, each) = if packs { (Some("r"), 4) } else { (None, 1) };
        // Where there are rows enough to fill the GPU, fewer threads for each save barriers.
        let lanes = |steps: usize| len.div_ceil(each * steps).next_power_of_two().min(THREADS);
        let lanes = if rows >= ENOUGH_BLOCKS { lanes(8).max(lanes(1).min(32)) } else { lanes(1) };
        let pass = format!(
            "for (var r = thread % {lanes}u * {each}u; r < {len}u; r += {}u) {{",
            lanes * each
        );

        self.repeats = len.next_multiple_of(lanes * each) / lanes;
        self.shader.counts_to(rows.saturating_mul(lanes));
        emit!(self.shader, "let row = (group * THREADS + thread) / {lanes}u;");
        emit!(self.shader, "let k = min(row, {}u);", rows - 1);
        let mut varies = Vec::new();
        for (at, Value { dtype, instr }) in values.iter().enumerate() {
            varies.push(self.nest.varies(instr, &varies));
            if let Instr::Reduce(by, operand) = *instr {
                let total = format!("total{at}");
                self.shader.combiner(&format!("combined{at}"), by, Some(*dtype), [lanes, 1]);
                self.shader.rounds += len / lanes;
                emit!(self.shader, "var {total} = {};", literal(*dtype, by.identity(*dtype)));
                emit!(self.shader, "{pass}");
                let add = format!(
                    "{total} = {};",
                    binary(by.binary(), *dtype, &total, &format!("v{operand}"))
                );
                self.compute(&self.nest.needed(&[operand], &varies), &[], along, &add);
                emit!(self.shader, "}}");
                emit!(self.shader, "let v{at} = combined{at}({total});");
            } else if !varies[at] {
                self.define(at);
            }
        }
        if self.nest.is_in_place() {
            // Other threads of the row may not yet have loaded what this one overwrites.
            emit!(self.shader, "storageBarrier();");
        }
        emit!(self.shader, "if row >= {rows}u {{ return; }}");
        emit!(self.shader, "{pass}");
        let stored = Vec::from_iter(whole.iter().map(|store| store.value));
        self.compute(&self.nest.needed(&stored, &varies), &whole, along, "");
        emit!(self.shader, "}}");
        emit!(self.shader, "if thread % {lanes}u > 0u {{ return; }}");
        single.into_iter().for_each(|store| self.store(store));
        (rows * lanes).div_ceil(THREADS)
    }
}

impl Renderer {
    pub(super) fn fused(&mut self, kernel: &Fused) {
        if let Some(reduction) = as_reduction(kernel, MAX_SHORT_ROW) {
            return self.fused(&reduction);
        }
        let (nest, mut rest) = (Nest::new(kernel), None);
        let results = nest.count(&nest.kept);
        if results == 0 || kernel.stores.is_empty() {
            return;
        } else if nest.count(&nest.reduced) == 0 {
            return self.fused(&nest.totals(None));
        } else if self.staged(kernel) {
            return;
        }
        let mut writer = Writer { nest, shader: self.shader(), repeats: 1 };
        writer.shader.counts_to(results);
        emit!(writer.shader, "fn run() {{");
        let groups = match kernel.kind {
            FusionKind::Map => writer.map(),
            FusionKind::Rows { .. } => writer.rows(),
            FusionKind::Reduce { .. } => match writer.nest.division() {
                [.., 1] => writer.reduce(None),
                [.., cuts] => {
                    let parts = self
                        .room
                        .take(kernel.values[kernel.values.len() - 1].dtype, &[cuts, results]);
                    rest = Some(writer.nest.totals(Some((cuts, &parts))));
                    writer.reduce(Some(&parts))
                }
            },
        };
        emit!(writer.shader, "}}");
        self.dispatch(writer.shader, "run", groups);
        rest.iter().for_each(|rest| self.fused(rest));
    }
}
