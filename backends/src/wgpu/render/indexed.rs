//! Gathers, scatters and the checks of their indices.

use hetr_graph::program::{Call, View};
use hetr_graph::{Binary, DType, Op, Reduction, Scalar};

use super::Renderer;
use super::scalar::{binary, cast, literal};
use super::shader::{Shader, emit, groups};
use crate::codegen::THREADS;
use crate::codegen::scratch::advanced;
use crate::problem::{CheckIndex, Indexed};

/// Up to this many picks, each looks through the others. More are sorted first.
const MAX_UNSORTED: usize = if cfg!(test) { 16 } else { 256 };
/// How many sorted runs one pass merges.
const WAYS: usize = 8;
/// The picks of one dispatch, all of which one thread may have to add.
const MAX_PICKS: usize = if cfg!(test) { 100 } else { 1 << 14 };
/// The indices that one workgroup checks.
const MAX_CHECKED: usize = if cfg!(test) { 2000 } else { 1 << 20 };

impl Shader {
    fn define_entries(&mut self, &Indexed { batch, entries, picks, ref indices, .. }: &Indexed) {
        let index = self.load(indices, &groups(&[("list", batch), ("pick", picks)]));
        let entry = format!("u32(min({}, {entries}lu))", cast(indices.dtype, &index, DType::U64));
        self.constants([("ENTRIES", entries), ("PICKS", picks)]);
        self.function("entry_of(list: u32, pick: u32) -> u32", entry);
    }

    /// Without sorted `keys`, the picks stay in their order.
    fn define_keys(&mut self, kernel: &Indexed, keys: Option<&View>) {
        let at = groups(&[("list", kernel.batch), ("at", kernel.picks)]);
        let key = keys.map(|keys| self.load(keys, &at)).unwrap_or_else(|| {
            self.define_entries(kernel);
            "key_of(list, at)".into()
        });
        self.constants([("ENTRIES", kernel.entries), ("PICKS", kernel.picks)]);
        self.flags([("IS_SORTED", keys.is_some())]);
        self.function("key(list: u32, at: u32) -> u64", key);
    }
}

impl Renderer {
    pub(super) fn gather(&mut self, call: &Call) {
        let kernel @ &Indexed { batch, entries, picks, width, ref table, ref rows, .. } =
            &Indexed::of(call);
        if [batch, entries, picks, width].contains(&0) {
            return self.fill(&[batch, picks, width], 0.0, rows);
        }
        let (mut shader, [list, pick, column]) =
            (self.shader(), [("list", batch), ("pick", picks), ("column", width)]);
        shader.define_entries(kernel);
        let count = shader.spread_over(&[list, pick, column]);
        emit!(shader, "let wanted = entry_of(list, pick);");
        emit!(shader, "let entry = min(wanted, ENTRIES - 1u);");
        let x = shader.load(table, &groups(&[list, ("entry", entries), column]));
        let x = format!("select({}, {x}, wanted == entry)", literal(rows.dtype, Scalar::Int(0)));
        shader.store(rows, &groups(&[list, pick, column]), &x);
        emit!(shader, "}}");
        self.dispatch(shader, "run", count);
    }

    /// Of the picks of one entry, the first adds them all in order, or the last is stored.
    pub(super) fn scatter(&mut self, call: &Call) {
        let (all, adds) = (Indexed::of(call), matches!(call.op, Op::ScatterAdd(_)));
        let Indexed { batch, entries, width, ref table, .. } = all;
        if adds {
            self.fill(&[batch, entries, width], 0.0, table);
        }
        for first in (0..all.picks).step_by(MAX_PICKS).filter(|_| batch * entries * width > 0) {
            let [indices, rows] = [&all.indices, &all.rows].map(|view| advanced(view, 1, first));
            let kernel =
                Indexed { picks: MAX_PICKS.min(all.picks - first), indices, rows, ..all.clone() };
            self.room.reset();
            let keys = (kernel.picks > MAX_UNSORTED).then(|| self.sort_picks(&kernel));
            let (mut shader, list, column) = (self.shader(), ("list", batch), ("column", width));
            shader.define_keys(&kernel, keys.as_ref());
            let count = shader.spread_over(&[list, ("at", kernel.picks), column]);
            let place = groups(&[list, ("entry", entries), column]);
            let row = shader.load(&kernel.rows, &groups(&[list, ("pick", kernel.picks), column]));
            emit!(shader, "let entry = halved(key(list, at)).y;");
            if adds {
                emit!(shader, "if entry == ENTRIES || !is_first_alike(list, at) {{ return; }}");
                emit!(shader, "var total = {};", shader.load(table, &place));
                emit!(
                    shader,
                    "for (var next = at; next < PICKS; next = next_alike(list, next)) {{"
                );
                emit!(shader, "let pick = halved(key(list, next)).x;");
                emit!(shader, "total = {};", binary(Binary::Add, table.dtype, "total", &row));
                emit!(shader, "}}");
                shader.store(table, &place, "total");
            } else {
                emit!(shader, "if entry == ENTRIES || next_alike(list, at) < PICKS {{ return; }}");
                emit!(shader, "let pick = halved(key(list, at)).x;");
                shader.store(table, &place, &row);
            }
            emit!(shader, "}}");
            self.dispatch(shader, "run", count);
        }
    }

    /// The keys of each table in ascending order.
    fn sort_picks(&mut self, kernel: &Indexed) -> View {
        let lists = if kernel.indices.strides[0] == 0 { 1 } else { kernel.batch };
        let (kernel, axes) =
            (Indexed { batch: lists, ..kernel.clone() }, [("list", lists), ("at", kernel.picks)]);
        let buffers = [(); 2].map(|()| self.room.take(DType::U64, &[lists, kernel.picks]));
        let runs = std::iter::successors(Some(1), |run| Some(run * WAYS))
            .take_while(|&run| run < kernel.picks);
        let mut sorted = None;
        for (run, to) in runs.zip(buffers.iter().cycle()) {
            let mut shader = self.shader();
            shader.define_keys(&kernel, sorted);
            shader.constants([("WAYS", WAYS)]);
            emit!(shader, "fn put_key(list: u32, at: u32, own: u64) {{");
            shader.store(to, &groups(&axes), "own");
            emit!(shader, "}}");
            let count = shader.spread_over(&axes);
            emit!(shader, "merge_runs(list, at, arguments.a0);");
            emit!(shader, "}}");
            self.dispatch_with(shader, "run", count, &[run]);
            sorted = Some(to);
        }
        let mut sorted = sorted.expect("there are several picks").clone();
        sorted.strides[0] *= usize::from(lists > 1);
        sorted
    }

    /// The first check of a program sets the status, and later ones change it only from good to bad.
    pub(super) fn check_index(&mut self, call: &Call) {
        let CheckIndex { count: all, indices, bound, check } = CheckIndex::of(call);
        for first in (0..all).step_by(MAX_CHECKED) {
            let (mut shader, count, status) =
                (self.shader(), MAX_CHECKED.min(all - first), self.room.status_view());
            let index = shader.load(&advanced(&indices, 0, first), &groups(&[("at", count)]));
            shader.function("index(at: u32) -> i64", cast(indices.dtype, &index, DType::I64));
            shader.combiner("earliest", Reduction::Min, Some(DType::U32), [THREADS, 1]);
            let field = groups(&[("field", 2)]);
            emit!(shader, "fn run() {{");
            emit!(shader, "var at = thread;");
            emit!(
                shader,
                "while at < {count}u && bitcast<u64>(index(at)) < {bound}lu {{ at += THREADS; }}"
            );
            emit!(shader, "at = earliest(at);");
            emit!(shader, "var field = 0u;");
            emit!(
                shader,
                "if thread > 0u || (arguments.a1 == 1u && {} >= 0li) {{ return; }}",
                shader.load(&status, &field)
            );
            shader.store(
                &status,
                &field,
                &format!("select(-1li, i64(arguments.a0), at < {count}u)"),
            );
            emit!(shader, "field = 1u;");
            shader.store(&status, &field, &format!("index(min(at, {}u))", count - 1));
            emit!(shader, "}}");
            self.dispatch_with(shader, "run", 1, &[check, self.has_checks.into()]);
            self.has_checks = true;
        }
    }
}
