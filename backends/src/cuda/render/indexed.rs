//! Gathers, scatters and the checks of their indices.

use hetr_graph::program::{Call, View};
use hetr_graph::{DType, Scalar};

use super::batch::Class;
use super::function::{Function, emit};
use super::scalar::literal;
use super::{Renderer, THREADS};
use crate::problem::{CheckIndex, Indexed};

/// Up to this many picks, each entry looks through them all. More are sorted first.
const MAX_UNSORTED: usize = 32;
/// How many sorted runs one pass merges.
const WAYS: usize = 8;
const CHECKING_THREADS: usize = 1024;

impl Renderer<'_> {
    pub(super) fn gather(&mut self, call: &Call) {
        let kernel = &Indexed::of(call);
        let &Indexed { batch, entries, picks, width, ref table, ref indices, ref rows } = kernel;
        let (b, p, c) = (("b", batch), ("p", picks), ("c", width));
        if batch * picks * width == 0 {
            return;
        }
        let (mut function, zero) = (Function::default(), literal(rows.dtype, Scalar::Int(0)));
        let count = function.spread_over(&[b, p, c]);
        let row = function.element(rows, &[b, p, c]);
        if entries == 0 {
            emit!(function, "{row} = {zero};");
        } else {
            emit!(function, "const u64 index = {};", function.element(indices, &[b, p]));
            emit!(function, "const Index entry = index;");
            let entry = function.element(table, &[b, ("entry", entries), c]);
            emit!(function, "{row} = index < {entries} ? {entry} : {zero};");
        }
        self.launch_as(Some(Class::Map), function, count, THREADS);
    }

    /// Each column has a thread, which writes its rows in order.
    pub(super) fn scatter(&mut self, call: &Call) {
        let kernel = &Indexed::of(call);
        let &Indexed { batch, entries, picks, width, ref table, ref indices, ref rows } = kernel;
        let (b, p, c) = (("b", batch), ("p", picks), ("c", width));
        if batch * entries * picks * width == 0 {
            return;
        }
        let mut function = Function::default();
        let count = function.spread_over(&[b, c]);
        function.counts_to(picks);
        emit!(function, "for (Index p = 0; p < {picks}; ++p) {{");
        emit!(function, "const u64 index = {};", function.element(indices, &[b, p]));
        emit!(function, "const Index entry = index;");
        let (entry, row) = (
            function.element(table, &[b, ("entry", entries), c]),
            function.element(rows, &[b, p, c]),
        );
        emit!(function, "if (index < {entries}) {entry} = {row};");
        emit!(function, "}}");
        self.launch_as(Some(Class::Map), function, count, THREADS);
    }

    /// Each element of the table has a thread, which adds its rows in order.
    pub(super) fn scatter_add(&mut self, call: &Call) {
        let kernel = &Indexed::of(call);
        let &Indexed { batch, entries, picks, width, ref table, ref indices, ref rows } = kernel;
        let (b, entry, p, c) = (("b", batch), ("entry", entries), ("p", picks), ("c", width));
        if batch * entries * width == 0 {
            return;
        }
        let mut function = Function::default();
        let count = function.spread_over(&[b, entry, c]);
        emit!(function, "{} total = 0;", table.dtype);
        if picks > MAX_UNSORTED {
            let [keys, starts] = self.sort_picks(kernel);
            let start = function.element(&starts, &[b, ("entry", entries + 1)]);
            emit!(function, "const u64* start = &{start};");
            let key = function.element(&keys, &[b, ("at", picks)]);
            emit!(function, "for (Index at = start[0]; at < start[1]; ++at) {{");
            emit!(function, "const Index p = {key} - (u64)entry * {picks};");
        } else if picks > 0 {
            emit!(function, "for (Index p = 0; p < {picks}; ++p) {{");
            emit!(function, "if ((u64){} != entry) continue;", function.element(indices, &[b, p]));
        }
        if picks > 0 {
            emit!(function, "total = Sum::of(total, {});", function.element(rows, &[b, p, c]));
            emit!(function, "}}");
        }
        emit!(function, "{} = total;", function.element(table, &[b, entry, c]));
        self.launch(function, count, THREADS);
    }

    /// For each table, the keys `entry * picks + pick` in ascending order, and where among them
    /// each entry starts. Indices outside the table count as one more entry.
    fn sort_picks(
        &mut self,
        &Indexed { batch, entries, picks, ref indices, .. }: &Indexed,
    ) -> [View; 2] {
        let lists = if indices.strides[0] == 0 { 1 } else { batch };
        let (b, p, entry) = (("b", lists), ("p", picks), ("entry", entries + 1));
        let [mut keys, mut spare] = [(); 2].map(|()| self.scratch(DType::U64, &[lists, picks]));
        let starts = self.scratch(DType::U64, &[lists, entries + 1]);

        let mut function = Function::default();
        let count = function.spread_over(&[b, p]);
        let (key, index) = (function.element(&keys, &[b, p]), function.element(indices, &[b, p]));
        emit!(function, "{key} = smaller<u64>({index}, {entries}) * {picks} + p;");
        self.launch(function, count, THREADS);

        for run in
            std::iter::successors(Some(1), |run| Some(run * WAYS)).take_while(|&run| run < picks)
        {
            let mut function = Function::default();
            let pointers = [&keys, &spare].map(|view| function.pointer(view)).join(", ");
            let sizes = [count, picks, run].map(|size| function.number(size)).join(", ");
            emit!(function, "merge_runs(THREAD, {pointers}, {sizes}, {WAYS});");
            self.launch(function, count, THREADS);
            (keys, spare) = (spare, keys);
        }

        let mut function = Function::default();
        let count = function.spread_over(&[b, entry]);
        let (start, list) = (function.element(&starts, &[b, entry]), function.element(&keys, &[b]));
        emit!(function, "{start} = count_below(&{list}, {picks}, (u64)entry * {picks});");
        self.launch(function, count, THREADS);
        [keys, starts].map(|mut view| {
            view.strides[0] *= usize::from(lists > 1);
            view
        })
    }

    /// The first check of a program sets the status, and later ones change it only from good to
    /// bad.
    pub(super) fn check_index(&mut self, call: &Call) {
        let CheckIndex { count, ref indices, bound, check } = CheckIndex::of(call);
        if count == 0 {
            return;
        }
        let mut function = Function::default();
        let status = function.pointer(&self.room.status_view());
        let [bound, check, is_first] =
            [bound, check, usize::from(!self.has_checks)].map(|number| function.number(number));
        let index = function.element(indices, &[("at", count)]);
        function.counts_to(count);
        emit!(function, "Index at = threadIdx.x;");
        emit!(function, "while (at < {count} && (u64){index} < {bound}) at += blockDim.x;");
        emit!(function, "at = combine<Min, {CHECKING_THREADS}, 1, {CHECKING_THREADS}>(at);");
        emit!(function, "if (threadIdx.x > 0 || (!{is_first} && {status}[0] >= 0)) return;");
        emit!(function, "{status}[0] = at < {count} ? (i64){check} : -1;");
        emit!(function, "{status}[1] = at < {count} ? (i64){index} : 0;");
        self.launch(function, CHECKING_THREADS, CHECKING_THREADS);
        self.has_checks = true;
    }
}
