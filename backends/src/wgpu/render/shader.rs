//! One compute shader being written.

use std::fmt::Display;

use hetr_graph::program::{Epilogue, Instr, Value, View};
use hetr_graph::{DType, Reduction};
use indexmap::IndexSet;

use super::scalar::{apply, binary, cast, literal, ty};
use super::tensors::{Access, Tensors};
use crate::codegen::index::{self, Axis};
use crate::codegen::{THREADS, rewrite};

/// Adds a line to a [`Shader`].
macro_rules! emit {
    ($shader:expr, $($text:tt)*) => {{
        let text = format!($($text)*);
        $shader.push_line(&text)
    }};
}
pub(super) use emit;

/// The name of a row-major position among some consecutive axes of a view, and their lengths.
pub type Group<'a> = (&'a str, Vec<usize>);

/// Each of `axes` as a group of its own.
pub fn groups<'a>(axes: &[(&'a str, usize)]) -> Vec<Group<'a>> {
    axes.iter().map(|&(name, len)| (name, vec![len])).collect()
}

fn parts<'a>(view: &View, groups: &[Group<'a>]) -> Vec<(&'a str, Vec<Axis>)> {
    let mut strides = view.strides.iter().copied();
    let part =
        |(name, lengths): &Group<'a>| (*name, lengths.iter().copied().zip(&mut strides).collect());
    groups.iter().map(part).collect()
}

/// Whether each four positions along the last axis, from a multiple of four, are an aligned pack.
fn packs(view: &View, groups: &[Group]) -> bool {
    let mut axes = parts(view, groups).into_iter().flat_map(|(_, axes)| axes).rev();
    axes.next().is_some_and(|(len, stride)| stride == 1 && len.is_multiple_of(4))
        && axes.all(|(len, stride)| len == 1 || stride.is_multiple_of(4))
        && view.alignment() >= 4 * view.dtype.size()
}

/// Its `main` runs on workgroups of [`THREADS`], and reads `group` and `thread`.
pub struct Shader {
    pub text: String,
    depth: usize,
    /// Declarations that were asked for in the middle of another.
    pub helpers: IndexSet<String>,
    pub tensors: Tensors,
    /// No position or offset exceeds it.
    pub largest: usize,
    /// About how often one thread goes round its loops.
    pub rounds: usize,
    /// The products that all its threads add up, where those outnumber its elements.
    pub products: usize,
    /// How many threads can shuffle.
    subgroup: usize,
}

impl Shader {
    pub fn new(subgroup: usize) -> Self {
        let (text, helpers, tensors) = Default::default();
        Self { text, depth: 0, helpers, tensors, largest: 0, rounds: 0, products: 0, subgroup }
    }

    pub fn push_line(&mut self, text: &str) {
        self.depth -= usize::from(text.starts_with('}'));
        self.text += &format!("{}{text}\n", "  ".repeat(self.depth));
        self.depth += usize::from(text.ends_with('{'));
    }

    pub fn constants<const N: usize>(&mut self, constants: [(&str, usize); N]) {
        for (name, value) in constants {
            self.counts_to(value);
            self.helpers.insert(format!("const {name} = {value}u;\n"));
        }
    }

    pub fn flags<const N: usize>(&mut self, flags: [(&str, bool); N]) {
        self.constants(flags.map(|(name, flag)| (name, flag.into())));
    }

    /// Declares a function that returns one expression.
    pub fn function(&mut self, head: &str, value: impl Display) {
        emit!(self, "fn {head} {{ return {value}; }}");
    }

    pub fn counts_to(&mut self, count: usize) {
        self.largest = self.largest.max(count);
    }

    pub fn offset<'a>(&mut self, parts: impl IntoIterator<Item = (&'a str, Vec<Axis>)>) -> String {
        let (offset, largest) = index::offset(parts);
        self.counts_to(largest);
        offset
    }

    /// The call of an accessor, without its end.
    pub fn access(&mut self, access: Access, view: &View, parts: &[(&str, Vec<Axis>)]) -> String {
        let axes = parts.iter().flat_map(|(_, axes)| axes);
        let last = axes.map(|(len, stride)| (len - 1) * stride).sum();
        let name = self.tensors.accessor(access, view, last);
        format!("{name}({}", self.offset(parts.iter().cloned()))
    }

    pub fn load(&mut self, view: &View, at: &[Group]) -> String {
        self.access(Access::Load, view, &parts(view, at)) + ")"
    }

    /// The same as an f32.
    pub fn float(&mut self, view: &View, at: &[Group]) -> String {
        cast(view.dtype, &self.load(view, at), DType::F32)
    }

    pub fn store(&mut self, view: &View, at: &[Group], value: &str) {
        emit!(self, "{}, {value});", self.access(Access::Store, view, &parts(view, at)));
    }

    /// Defines the position along each of these axes, of which `flat` is the row-major position.
    pub fn unravel(&mut self, flat: &str, axes: &[(&str, usize)]) {
        let mut inner = index::count(axes);
        self.counts_to(inner);
        for (name, len) in axes {
            inner /= len;
            emit!(self, "let {name} = {flat} / {inner}u % {len}u;");
        }
    }

    /// Opens a `run` that gives each thread one position of these axes, the last of them the fastest.
    /// Returns how many workgroups that takes.
    pub fn spread_over(&mut self, axes: &[(&str, usize)]) -> usize {
        let count = index::count(axes);
        emit!(self, "fn run() {{");
        emit!(self, "let own = group * THREADS + thread;");
        emit!(self, "if own >= {count}u {{ return; }}");
        self.unravel("own", axes);
        count.div_ceil(THREADS)
    }

    /// Declares `name(matrix, row, column)`, which reads four elements of a row as f32, from a
    /// multiple of four on. Outside the matrix they are zero.
    pub fn reader(
        &mut self,
        name: &str,
        view: &View,
        batch: &[usize],
        [rows, columns]: [usize; 2],
    ) {
        let at = [("matrix", batch.into()), ("row", vec![rows]), ("column", vec![columns])];
        emit!(self, "fn {name}(matrix: u32, wanted: u32, first: u32) -> vec4<f32> {{");
        emit!(self, "let row = min(wanted, {}u);", rows - 1);
        let is_packed = packs(view, &at);
        if is_packed {
            emit!(self, "let column = min(first, {}u);", columns - 4);
            emit!(self, "let pack = {});", self.access(Access::LoadPack, view, &parts(view, &at)));
        }
        emit!(self, "var all: vec4<f32>;");
        emit!(self, "each e < 4 {{");
        emit!(self, "let column = min(first + e, {}u);", columns - 1);
        let x =
            if is_packed { cast(view.dtype, "pack[e]", DType::F32) } else { self.float(view, &at) };
        let own = if is_packed { "first" } else { "first + e" };
        emit!(self, "all[e] = select(0.0, {x}, (wanted < {rows}u) & ({own} < {columns}u));");
        emit!(self, "}}");
        emit!(self, "return all;");
        emit!(self, "}}");
    }

    /// Stores the first `width` of `sums` along the last group of `to`, from `first` on, with the
    /// epilogue applied. What lies past the end is left out.
    pub fn store_sums(&mut self, to: &View, at: &[Group], epilogue: &Epilogue, width: usize) {
        let (name, lengths) = at.last().expect("a result has an axis");
        let is_packed = width == 4 && packs(to, at);
        let values = rewrite::epilogue(&View { dtype: DType::F32, ..to.clone() }, epilogue, to);
        emit!(self, "if first >= {}u {{ return; }}", lengths[0]);
        emit!(self, "var pack: vec4<{}>;", ty(to.dtype));
        emit!(self, "each e < {width} {{");
        emit!(self, "let {name} = first + e;");
        emit!(
            self,
            "if {} {{",
            if is_packed { "true".into() } else { format!("{name} < {}u", lengths[0]) }
        );
        for (number, Value { dtype, instr }) in values.iter().enumerate() {
            let expression = match instr {
                _ if number == 0 => "sums[e]".into(),
                Instr::Load(view) => self.load(view, at),
                Instr::Constant(value) => literal(*dtype, *value),
                Instr::Apply(function, operands) => {
                    let names =
                        Vec::from_iter(operands.iter().map(|operand| format!("v{operand}")));
                    apply(*function, values[operands[0]].dtype, &names, *dtype)
                }
                other => unreachable!("no epilogue has {other:?}"),
            };
            emit!(self, "let v{number} = {expression};");
        }
        match is_packed {
            true => emit!(self, "pack[e] = v{};", values.len() - 1),
            false => self.store(to, at, &format!("v{}", values.len() - 1)),
        }
        emit!(self, "}}");
        emit!(self, "}}");
        if is_packed {
            emit!(self, "let {name} = first;");
            emit!(self, "{}, pack);", self.access(Access::StorePack, to, &parts(to, at)));
        }
    }

    /// Declares `put(matrix, row, first, sums)`, which stores up to `width` elements of a row.
    pub fn writer(
        &mut self,
        to: &View,
        batch: &[usize],
        [rows, columns]: [usize; 2],
        epilogue: &Epilogue,
        width: usize,
    ) {
        emit!(self, "fn put(matrix: u32, row: u32, first: u32, sums: vec4<f32>) {{");
        emit!(self, "if row >= {rows}u {{ return; }}");
        let at = [("matrix", batch.into()), ("row", vec![rows]), ("column", vec![columns])];
        self.store_sums(to, &at, epilogue, width);
        emit!(self, "}}");
    }

    /// Declares `name(x)`, which combines `x` in a fixed order among `lanes` threads that lie `apart`
    /// from each other, and gives all of them the result. The whole workgroup calls it. Both numbers
    /// are powers of two. Without a dtype, `x` is four f32 whose maximum need not keep a NaN.
    pub fn combiner(
        &mut self,
        name: &str,
        by: Reduction,
        dtype: Option<DType>,
        [lanes, apart]: [usize; 2],
    ) {
        if dtype == Some(DType::Bool) {
            // NVIDIA's driver got such a reduction wrong with `bool` in workgroup memory.
            self.combiner(&format!("{name}_words"), by, Some(DType::U32), [lanes, apart]);
            let body = format!("return {name}_words(u32(own)) != 0u;");
            self.helpers.insert(format!("fn {name}(own: bool) -> bool {{ {body} }}\n"));
            return;
        }
        let own = dtype.map_or("vec4<f32>", ty);
        let of = |other: String| match dtype {
            Some(dtype) => binary(by.binary(), dtype, "x", &other),
            None if by == Reduction::Sum => format!("x + {other}"),
            None => format!("max(x, {other})"),
        };
        let mut text = format!("fn {name}(own: {own}) -> {own} {{\n  var x = own;\n");
        let (mut step, end) = (apart, lanes * apart);
        let can_shuffle = dtype.is_none_or(|dtype| dtype.size() == 4);
        while can_shuffle && step < end.min(self.subgroup) {
            text += &format!("  x = {};\n", of(format!("subgroupShuffleXor(x, {step}u)")));
            step *= 2;
        }
        let parts = format!("parts_{}", own.replace(['<', '>'], ""));
        while step < end {
            let ways = (end / step).min(16);
            self.helpers.insert(format!("var<workgroup> {parts}: array<{own}, THREADS>;\n"));
            let first = format!("thread / {0}u * {0}u + thread % {step}u", step * ways);
            text += &format!(
                "  {parts}[thread] = x;\n  workgroupBarrier();\n  x = {parts}[{first}];\n  \
                 for (var at = 1u; at < {ways}u; at++) {{ x = {}; }}\n  workgroupBarrier();\n",
                of(format!("{parts}[{first} + at * {step}u]"))
            );
            step *= ways;
        }
        self.helpers.insert(text + "  return x;\n}\n");
    }
}
