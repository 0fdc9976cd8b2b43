//! One `__global__` function being written.

use hetr_graph::DType;
use hetr_graph::program::View;

use super::Argument;
use crate::codegen::index::{self, Axis};

/// Adds a line to a [`Function`].
macro_rules! emit {
    ($function:expr, $($text:tt)*) => {{
        let text = format!($($text)*);
        $function.push_line(&text)
    }};
}
pub(super) use emit;

/// The C++ type of an element in memory, where any byte but zero is true.
pub fn stored(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype }
}

/// A finished [`Function`], with what it is launched on.
pub struct Launch {
    /// The C++ type of each argument.
    pub types: Vec<String>,
    /// It reads `block`, and the arguments as `p0`, `p1` and so on.
    pub body: String,
    pub arguments: Vec<Argument>,
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Default)]
pub struct Function {
    /// With their types.
    parameters: Vec<(Argument, String)>,
    body: String,
    depth: usize,
    /// No position or offset exceeds it.
    largest: usize,
}

impl Function {
    pub fn push_line(&mut self, text: &str) {
        self.depth -= usize::from(text.starts_with('}'));
        self.body += &format!("{}{text}\n", "  ".repeat(self.depth + 1));
        self.depth += usize::from(text.ends_with('{'));
    }

    /// Makes it do nothing if `condition` holds.
    pub fn guard(&mut self, condition: &str) {
        self.body.insert_str(0, &format!("  if ({condition}) return;\n"));
    }

    /// The name of the pointer to `view`. Views that start at one address share it, and any others
    /// are read-only or apart, which is what `__restrict__` promises.
    pub fn pointer(&mut self, view: &View) -> String {
        let parameter =
            (Argument::Address(view.into()), format!("{}* __restrict__", stored(view.dtype)));
        match self.parameters.iter().position(|known| *known == parameter) {
            Some(position) => format!("p{position}"),
            None => self.parameter(parameter),
        }
    }

    /// The name of a number that is given at the launch, so that one function serves for any.
    pub fn number(&mut self, value: usize) -> String {
        self.parameter((Argument::Number(value), "u64".into()))
    }

    fn parameter(&mut self, parameter: (Argument, String)) -> String {
        self.parameters.push(parameter);
        format!("p{}", self.parameters.len() - 1)
    }

    /// Makes sure that an `Index` can hold `count`.
    pub fn counts_to(&mut self, count: usize) {
        self.largest = self.largest.max(count);
    }

    /// The offset of an element. Each part has the name of a row-major position among some axes.
    pub fn offset<'a>(&mut self, parts: impl IntoIterator<Item = (&'a str, Vec<Axis>)>) -> String {
        let (offset, largest) = index::offset(parts);
        self.counts_to(largest);
        offset
    }

    /// The element of `view` whose position along each axis has one of these names.
    pub fn element(&mut self, view: &View, axes: &[(&str, usize)]) -> String {
        let parts = axes.iter().zip(&view.strides);
        let offset = self.offset(parts.map(|(&(name, len), &stride)| (name, vec![(len, stride)])));
        format!("{}[{offset}]", self.pointer(view))
    }

    /// Gives each thread one position of these axes, the last of them the fastest, and ends the
    /// other threads. Returns how many positions there are.
    pub fn spread_over(&mut self, axes: &[(&str, usize)]) -> usize {
        let count = index::count(axes);
        emit!(self, "const Index i = THREAD;");
        emit!(self, "if (i >= {count}) return;");
        self.unravel("i", axes);
        count
    }

    /// Defines the position along each of these axes, of which `flat` is the row-major position.
    pub fn unravel(&mut self, flat: &str, axes: &[(&str, usize)]) {
        let mut inner = index::count(axes);
        self.counts_to(inner);
        for (name, len) in axes {
            inner /= len;
            emit!(self, "const Index {name} = {flat} / {inner} % {len};");
        }
    }

    /// The address in `view` of the row-major position `name` among its leading axes, `lengths`.
    pub fn start(&mut self, view: &View, name: &str, lengths: &[usize]) -> String {
        let axes = lengths.iter().copied().zip(view.strides.iter().copied()).collect();
        format!("{} + {}", self.pointer(view), self.offset([(name, axes)]))
    }

    /// It runs on `count` threads, in blocks of `threads`.
    pub fn finish(self, count: usize, threads: usize) -> Launch {
        // Dividing 64-bit numbers is several times slower. The spare bit is for the last steps of
        // loops, and for the threads that fill the last block.
        let index = if self.largest.max(count) < 1 << 31 { "u32" } else { "u64" };
        let (arguments, types) = self.parameters.into_iter().unzip();
        let body = format!("  typedef {index} Index;\n{}", self.body);
        Launch { types, body, arguments, blocks: count.div_ceil(threads), threads }
    }
}
