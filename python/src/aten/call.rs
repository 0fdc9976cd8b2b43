//! The arguments of one op, by the names that its schema gives them.
//!
//! PyTorch has checked them while it was traced, and filled in the defaults.

use hetr_graph::{DType, Dim, Element, Emitter, Kind, Scalar, Val};

use super::Node;

pub enum Argument {
    /// Which operand it is.
    Tensor(usize),
    Number(Scalar),
    Text(String),
    List(Vec<Argument>),
    None,
}

pub struct Call<'a> {
    pub emitter: &'a Emitter,
    pub node: &'a Node,
    pub operands: Vec<Val<'a>>,
    /// Whether it may be differentiated.
    pub trains: bool,
}

impl<'a> Call<'a> {
    fn get(&self, name: &str) -> &'a Argument {
        self.node.arguments.get(name).unwrap_or(&Argument::None)
    }

    fn lacks<T>(&self, name: &str, placeholder: T) -> T {
        self.emitter.fail(format!("its argument {name} is not what hetr knows"), placeholder)
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Argument::None)
    }

    /// The dtype of its first result.
    pub fn dtype(&self) -> DType {
        self.node.results[0].0
    }

    /// The shape of its first result.
    pub fn shape(&self) -> &'a [usize] {
        &self.node.results[0].1
    }

    pub fn dims(&self) -> Vec<Dim> {
        self.emitter.dims(self.shape())
    }

    /// A tensor in its own dtype.
    pub fn tensor(&self, name: &str) -> Val<'a> {
        self.optional(name).unwrap_or_else(|| self.lacks(name, self.emitter.scalar(DType::F32, 0)))
    }

    pub fn optional(&self, name: &str) -> Option<Val<'a>> {
        self.operand(self.get(name))
    }

    fn operand(&self, argument: &Argument) -> Option<Val<'a>> {
        if let Argument::Tensor(at) = argument { Some(self.operands[*at]) } else { None }
    }

    fn list(&self, name: &str) -> &'a [Argument] {
        match self.get(name) {
            Argument::List(items) => items,
            Argument::None => &[],
            only => std::slice::from_ref(only),
        }
    }

    pub fn tensors(&self, name: &str) -> Vec<Option<Val<'a>>> {
        self.list(name).iter().map(|item| self.operand(item)).collect()
    }

    /// A tensor or a number, in `dtype`.
    pub fn value_as(&self, name: &str, dtype: DType) -> Val<'a> {
        match self.get(name) {
            Argument::Number(number) => self.emitter.scalar(dtype, *number),
            _ => self.tensor(name).cast(dtype),
        }
    }

    /// A tensor or a number, in the dtype that the first result is computed in.
    pub fn value(&self, name: &str) -> Val<'a> {
        self.value_as(name, self.dtype().widened())
    }

    pub fn optional_value(&self, name: &str) -> Option<Val<'a>> {
        self.has(name).then(|| self.value(name))
    }

    /// `self` and `other` in one dtype. As in PyTorch, a float wins over an integer, and then a
    /// tensor with axes over one without, and that over a number.
    pub fn promoted(&self) -> [Val<'a>; 2] {
        let [a, b] = ["self", "other"].map(|name| {
            let (dtype, priority) = match self.get(name) {
                Argument::Number(Scalar::Bool(_)) => (DType::Bool, 0),
                Argument::Number(Scalar::Int(_)) => (DType::I64, 0),
                Argument::Number(Scalar::Float(_)) => (DType::F32, 0),
                _ => (self.tensor(name).dtype(), 1 + self.tensor(name).rank().min(1)),
            };
            let kind = [Kind::Int, Kind::Float].iter().position(|&kind| kind == dtype.kind());
            ((kind, priority), dtype)
        });
        let dtype = match a.0.cmp(&b.0) {
            std::cmp::Ordering::Less => b.1,
            std::cmp::Ordering::Greater => a.1,
            _ => std::cmp::max_by_key(a.1.widened(), b.1.widened(), |dtype| dtype.size()),
        };
        // An integer that does not fit a short dtype compares as it is.
        let dtype = if dtype.kind() == Kind::Int { dtype.widened() } else { dtype };
        ["self", "other"].map(|name| self.value_as(name, dtype))
    }

    fn number<T: Element>(&self, name: &str, argument: &Argument) -> T {
        T::from_scalar(match argument {
            Argument::Number(number) => *number,
            _ => self.lacks(name, Scalar::Int(1)),
        })
    }

    pub fn float(&self, name: &str) -> f64 {
        self.number(name, self.get(name))
    }

    pub fn int(&self, name: &str) -> i64 {
        self.number(name, self.get(name))
    }

    /// False if the overload has no such argument.
    pub fn flag(&self, name: &str) -> bool {
        self.has(name) && self.number(name, self.get(name))
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.list(name).iter().map(|item| self.number(name, item)).collect()
    }

    /// One for each of `count` axes, where a single one stands for all.
    pub fn counts(&self, name: &str, count: usize) -> Vec<usize> {
        self.ints(name).into_iter().map(|item| item as usize).cycle().take(count).collect()
    }

    pub fn text(&self, name: &str) -> &'a str {
        if let Argument::Text(text) = self.get(name) { text } else { "" }
    }

    pub fn axis(&self, name: &str, x: Val<'_>) -> usize {
        wrapped(self.int(name), x.rank())
    }

    /// Ascending. None stands for all.
    pub fn axes(&self, name: &str, x: Val<'_>) -> Vec<usize> {
        let given = Vec::from_iter(self.ints(name).into_iter().map(|axis| wrapped(axis, x.rank())));
        (0..x.rank()).filter(|axis| given.is_empty() || given.contains(axis)).collect()
    }

    /// `x` with at least one axis, and the one that `dim` names. Without a `dim`, it is flattened.
    pub fn along(&self, x: Val<'a>) -> (Val<'a>, usize) {
        match self.has("dim") {
            true => (x.trailing(1), self.axis("dim", x)),
            false => (x.reshape(&[x.elements()]), 0),
        }
    }

    /// The key of one of its two streams of draws.
    pub fn key(&self, stream: usize) -> Val<'a> {
        self.operands[self.operands.len() - 1] + (2 * self.node.number + stream)
    }
}

/// A position that may count from the end. A tensor without axes accepts 0 and -1.
pub fn wrapped(position: i64, len: usize) -> usize {
    position.rem_euclid(len.max(1) as i64) as usize
}
