//! Matches trees of ops, in a module or in the file of a front end.

use std::ops::Index;

/// A tree of ops, as [`pattern!`](crate::pattern!) writes it.
pub enum Pattern {
    /// `(Op operands..)`: this op with these first operands, in either order if it commutes.
    Op(&'static str, Vec<Pattern>),
    /// `name`: any value; the same one wherever the name appears.
    Any(&'static str),
    /// `(const name)`: the same, if it is one constant number.
    Constant(&'static str),
    /// `(name = pattern)`: the same, if it also matches the pattern.
    Named(&'static str, Box<Pattern>),
    /// `0.5`: a constant that is this number, to the precision of f32.
    Number(f64),
    /// `[this | that]`: any of these; matches of the earlier come first.
    Either(Vec<Pattern>),
}

/// Makes a [`Pattern`], whose variants show the syntax. `{expression}` inserts another.
#[macro_export]
macro_rules! pattern {
    ($number:literal) => { $crate::Pattern::Number($number) };
    ($name:ident) => { $crate::Pattern::Any(stringify!($name)) };
    ((const $name:ident)) => { $crate::Pattern::Constant(stringify!($name)) };
    (($name:ident = $inner:tt)) => {
        $crate::Pattern::Named(stringify!($name), Box::new($crate::pattern!($inner)))
    };
    (($op:ident $($operand:tt)*)) => {
        $crate::Pattern::Op(stringify!($op), vec![$($crate::pattern!($operand)),*])
    };
    ([$($choice:tt)|*]) => { $crate::Pattern::Either(vec![$($crate::pattern!($choice)),*]) };
    ({$made:expr}) => { $made };
}

/// A value that a [`Pattern`] can be matched against.
pub trait Matchable: Clone {
    /// The operands of the op that computes it, if that is called `op`.
    fn operands_of(&self, op: &str) -> Option<Vec<Self>>;

    /// The number that it is, if it is one constant.
    fn number(&self) -> Option<f64>;

    /// Whether one name can stand for both.
    fn is_same(&self, other: &Self) -> bool;
}

/// The value that each name of a pattern stands for.
#[derive(Clone)]
pub struct Match<V>(Vec<(&'static str, V)>);

impl<V> Match<V> {
    /// `None` if the name is only in a choice that was not taken.
    pub fn get(&self, name: &str) -> Option<&V> {
        self.0.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }
}

impl<V> Index<&str> for Match<V> {
    type Output = V;

    fn index(&self, name: &str) -> &V {
        self.get(name).expect("every choice of the pattern has the name")
    }
}

impl Pattern {
    /// Every way in which `value` matches.
    pub fn matches<V: Matchable>(&self, value: &V) -> Vec<Match<V>> {
        self.extend(value, Match(Vec::new()))
    }

    fn extend<V: Matchable>(&self, value: &V, mut found: Match<V>) -> Vec<Match<V>> {
        match self {
            Self::Number(wanted) => {
                let is_close =
                    |number: f64| number == *wanted || (number / wanted - 1.0).abs() <= 1e-6;
                Vec::from_iter(value.number().is_some_and(is_close).then_some(found))
            }
            Self::Constant(_) if value.number().is_none() => Vec::new(),
            Self::Any(name) | Self::Constant(name) | Self::Named(name, _) => {
                if found.get(name).is_some_and(|earlier| !earlier.is_same(value)) {
                    return Vec::new();
                }
                found.0.push((name, value.clone()));
                if let Self::Named(_, inner) = self {
                    inner.extend(value, found)
                } else {
                    vec![found]
                }
            }
            Self::Either(choices) => {
                choices.iter().flat_map(|choice| choice.extend(value, found.clone())).collect()
            }
            Self::Op(op, patterns) => {
                let operands = value.operands_of(op).filter(|all| all.len() >= patterns.len());
                let Some(operands) = operands else { return Vec::new() };
                let starting_at = |first: usize| {
                    (0..patterns.len()).fold(vec![found.clone()], |ways, at| {
                        let operand = &operands[(first + at) % patterns.len()];
                        ways.into_iter().flat_map(|way| patterns[at].extend(operand, way)).collect()
                    })
                };
                let orders = if matches!(*op, "Add" | "Mul" | "Dot") { 2 } else { 1 };
                (0..orders).flat_map(starting_at).collect()
            }
        }
    }
}
