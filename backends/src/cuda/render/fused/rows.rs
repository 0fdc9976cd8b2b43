//! Kernels that reduce rows and go on with the results, as norms, softmax and cross-entropy do. A
//! short row stays in the registers of a group of threads. A long one has a block, which reads it
//! once for each reduction, from the cache.

use hetr_graph::program::{Fused, Instr, Value};

use super::{ENOUGH_BLOCKS, Writer};
use crate::cuda::render::function::emit;
use crate::cuda::render::scalar::literal;

/// The longest row, which is that of the largest vocabularies.
pub const MAX_ROW: usize = 1 << 18;
/// The longest in registers: 16 elements for each of the most threads that share one.
pub const MAX_SHORT_ROW: usize = 16 * MAX_ROW_THREADS;
const MAX_ROW_THREADS: usize = 512;
/// With so large a block, the rows that are under way fit the L2 cache.
const LONG_ROW_THREADS: usize = 1024;

impl Writer<'_> {
    pub(super) fn rows(&mut self) -> [usize; 2] {
        if self.count(&self.reduced) > MAX_SHORT_ROW {
            self.in_passes()
        } else {
            self.in_registers()
        }
    }

    /// Other threads of the row may not yet have loaded what this one overwrites.
    fn wait_for_loads(&mut self) {
        if self.is_in_place() {
            emit!(self.function, "__syncthreads();");
        }
    }

    /// Threads beyond the last row or the end of theirs repeat its work, so that all of them reach
    /// every barrier, but they neither count nor store.
    fn in_registers(&mut self) -> [usize; 2] {
        let Fused { values, stores, .. } = self.kernel;
        let (rows, len) = (self.count(&self.kept), self.count(&self.reduced));
        // Where there are rows enough to fill the GPU, fewer threads for each save barriers.
        let lanes = |each: usize| len.div_ceil(each).next_power_of_two().min(MAX_ROW_THREADS);
        let lanes = if rows >= ENOUGH_BLOCKS { lanes(16).max(lanes(4).min(32)) } else { lanes(4) };
        let (each, threads) = (len.div_ceil(lanes), lanes.max(128));
        let is_inside = format!("lane + e * {lanes} < {len}");
        let with_r = |statement: String| {
            let r = format!("smaller<Index>(lane + e * {lanes}, {})", len - 1);
            format!("EACH(e, {each}) {{ const Index r = {r}; {statement} }}")
        };
        emit!(self.function, "const Index row = THREAD / {lanes};");
        emit!(self.function, "const Index lane = threadIdx.x % {lanes};");
        emit!(self.function, "const Index k = smaller<Index>(row, {});", rows - 1);
        for (at, value @ Value { dtype, instr }) in values.iter().enumerate() {
            self.is_array[at] = self.varies(instr, &self.is_array);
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
        self.wait_for_loads();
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

    fn in_passes(&mut self) -> [usize; 2] {
        let (Fused { values, stores, .. }, threads) = (self.kernel, LONG_ROW_THREADS);
        emit!(self.function, "const Index k = block;");
        let mut varies = Vec::new();
        for (at, Value { dtype, instr }) in values.iter().enumerate() {
            varies.push(self.varies(instr, &varies));
            if let Instr::Reduce(by, operand) = *instr {
                emit!(self.function, "{dtype} v{at} = {};", literal(*dtype, by.identity(*dtype)));
                self.start_pass(&[operand], &varies);
                emit!(self.function, "v{at} = {by:?}::of(v{at}, v{operand});");
                emit!(self.function, "}}");
                emit!(self.function, "v{at} = combine<{by:?}, {threads}, 1, {threads}>(v{at});");
            } else if !varies[at] {
                self.define(at);
            }
        }
        self.wait_for_loads();
        let (whole, single): (Vec<_>, Vec<_>) =
            stores.iter().partition(|store| self.moves(&store.view));
        self.start_pass(&Vec::from_iter(whole.iter().map(|store| store.value)), &varies);
        whole.into_iter().for_each(|store| emit!(self.function, "{}", self.store(store)));
        emit!(self.function, "}}");
        for store in single {
            emit!(self.function, "if (threadIdx.x == 0) {}", self.store(store));
        }
        [self.count(&self.kept) * threads, threads]
    }

    /// Opens a loop over the row that computes the values that are `wanted`.
    fn start_pass(&mut self, wanted: &[usize], varies: &[bool]) {
        let len = self.count(&self.reduced);
        emit!(self.function, "#pragma unroll 8");
        emit!(self.function, "for (Index r = threadIdx.x; r < {len}; r += {LONG_ROW_THREADS}) {{");
        self.needed(wanted, varies).into_iter().for_each(|at| self.define(at));
    }
}
