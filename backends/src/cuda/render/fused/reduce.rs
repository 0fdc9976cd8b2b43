//! Reductions along any axes. A long one is cut into parts, which a second one combines.

use hetr_graph::program::{Fused, Instr, Value, View};

use super::Writer;
use crate::cuda::render::THREADS;
use crate::cuda::render::function::emit;
use crate::cuda::render::scalar::literal;

impl Writer<'_> {
    /// With `parts`, a view of shape `[parts, results]`, the totals of the parts go there.
    pub(super) fn reduce(&mut self, parts: Option<&View>) -> [usize; 2] {
        let Fused { values, stores, .. } = self.kernel;
        let last = values.len() - 1;
        let Value { dtype, instr: Instr::Reduce(by, operand) } = values[last] else {
            unreachable!("the last value was checked to be a reduction")
        };
        let (results, terms) = (self.count(&self.kept), self.count(&self.reduced));
        let [each, lanes, cuts] = self.division();
        let width = THREADS / lanes;
        let (blocks, apart) =
            (results.div_ceil(width * each), if self.keeps_innermost { width } else { 1 });
        let slot = if self.keeps_innermost { format!("% {width}") } else { format!("/ {lanes}") };
        let (totals, whole): (Vec<_>, Vec<_>) =
            stores.iter().partition(|store| store.value == last);

        let function = &mut self.function;
        function.counts_to(terms.max(results * cuts));
        emit!(function, "const Index part = block / {blocks};");
        emit!(
            function,
            "const Index own = ((Index)block % {blocks} * {width} + threadIdx.x {slot}) * {each};"
        );
        emit!(function, "const Index lane = threadIdx.x / {apart} % {lanes};");
        emit!(function, "{dtype} totals[{each}];");
        emit!(function, "EACH(e, {each}) totals[e] = {};", literal(dtype, by.identity(dtype)));
        emit!(function, "if (const Index k = own; k < {results}) {{");
        emit!(function, "#pragma unroll 4");
        emit!(
            function,
            "for (Index r = part * {lanes} + lane; r < {terms}; r += {}) {{",
            cuts * lanes
        );
        let add = |e: &str| format!("totals[{e}] = {by:?}::of(totals[{e}], v{operand});");
        if each > 1 {
            self.in_packs(0..last, &whole, Some(&add("e")));
        } else {
            (0..last).for_each(|at| self.define(at));
            whole.into_iter().for_each(|store| emit!(self.function, "{}", self.store(store)));
            self.function.push_line(&add("0"));
        }
        let function = &mut self.function;
        emit!(function, "}}");
        emit!(function, "}}");
        emit!(function, "EACH(e, {each}) {{");
        emit!(
            function,
            "const {dtype} v{last} = combine<{by:?}, {lanes}, {apart}, {THREADS}>(totals[e]);"
        );
        emit!(function, "const Index k = own + e;");
        emit!(function, "if (k >= {results} || lane > 0) continue;");
        match parts {
            Some(parts) => {
                emit!(function, "{}[part * {results} + k] = v{last};", function.pointer(parts))
            }
            None => {
                totals.into_iter().for_each(|store| emit!(self.function, "{}", self.store(store)))
            }
        }
        emit!(self.function, "}}");
        [blocks * cuts * THREADS, THREADS]
    }
}
