use std::collections::HashMap;

use hetr_graph::DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use hetr_graph::program::{Fused, FusionKind, Instr, Kernel, Store, Value, View};
use hetr_graph::{Binary, Compare, DType, Element, Elementwise, Kind, Reduction, Scalar, Unary};

use super::{Case, positions};

const DTYPES: [DType; 6] = [Bool, I32, I64, U64, F32, F64];
const LOW_PRECISION: [DType; 7] = [I8, I16, U8, U16, U32, F16, BF16];
const UNARY: [Unary; 18] = {
    use Unary::*;
    [
        Not, Neg, Abs, Sign, Floor, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh,
        Sigmoid, Gelu, Erf,
    ]
};
const BINARY: [Binary; 11] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Rem, Pow, Max, Min, BitAnd, BitOr, BitXor]
};
const COMPARE: [Compare; 4] = [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le];

/// A kernel being written, with the oracle's answer for each value at each position.
struct Builder {
    case: Case,
    kernel: Fused,
    reduced: Vec<usize>,
    answers: Vec<Vec<Scalar>>,
}

impl Builder {
    fn new(case: Case, shape: &[usize], kind: FusionKind) -> Self {
        let reduced = match &kind {
            FusionKind::Map => Vec::new(),
            FusionKind::Rows { first } => (*first..shape.len()).collect(),
            FusionKind::Reduce { axes } => axes.clone(),
        };
        let kernel = Fused { shape: shape.to_vec(), kind, values: Vec::new(), stores: Vec::new() };
        Self { case, kernel, reduced, answers: Vec::new() }
    }

    /// `index` with `filler` on the reduced axes.
    fn collapsed(&self, index: &[usize], filler: usize) -> Vec<usize> {
        let mut index = index.to_vec();
        self.reduced.iter().for_each(|&axis| index[axis] = filler);
        index
    }

    fn push(&mut self, dtype: DType, instr: Instr) -> usize {
        let indices = positions(&self.kernel.shape);
        let answers = match &instr {
            Instr::Load(view) => indices.map(|index| self.case.memory.get(view, &index)).collect(),
            Instr::Constant(scalar) => indices.map(|_| *scalar).collect(),
            Instr::Index { axis, start } => {
                indices.map(|index| Scalar::Int((index[*axis] + start) as i128)).collect()
            }
            Instr::Apply(function, operands) => (0..self.answers[operands[0]].len())
                .map(|at| {
                    let operands: Vec<_> = operands.iter().map(|&o| self.answers[o][at]).collect();
                    function.eval(&operands, dtype)
                })
                .collect(),
            Instr::Reduce(reduction, operand) => {
                let groups: Vec<_> = indices.map(|index| self.collapsed(&index, 0)).collect();
                let mut totals = HashMap::new();
                for (group, &x) in groups.iter().zip(&self.answers[*operand]) {
                    let total = totals.entry(group).or_insert(reduction.identity(dtype));
                    *total = reduction.binary().eval(*total, x);
                }
                groups.iter().map(|group| dtype.cast(totals[group])).collect()
            }
        };
        self.answers.push(answers);
        self.kernel.values.push(Value { dtype, instr });
        self.answers.len() - 1
    }

    fn load(&mut self, view: &View) -> usize {
        self.push(view.dtype, Instr::Load(view.clone()))
    }

    fn load_dense(&mut self, dtype: DType) -> usize {
        let view = self.case.dense(dtype, &self.kernel.shape);
        self.load(&view)
    }

    /// Loads a vector that holds `values`.
    fn load_values(&mut self, dtype: DType, values: impl Iterator<Item = f64>) -> usize {
        let view = self.case.dense(dtype, &self.kernel.shape);
        values.enumerate().for_each(|(at, x)| self.case.memory.set(&view, &[at], Scalar::Float(x)));
        self.load(&view)
    }

    fn apply(&mut self, function: Elementwise, operands: &[usize], dtype: DType) -> usize {
        self.push(dtype, Instr::Apply(function, operands.to_vec()))
    }

    fn binary(&mut self, op: Binary, a: usize, b: usize) -> usize {
        self.apply(Elementwise::Binary(op), &[a, b], self.dtype(a))
    }

    fn dtype(&self, value: usize) -> DType {
        self.kernel.values[value].dtype
    }

    fn store_to(&mut self, value: usize, view: View) {
        let shape = self.kernel.shape.clone();
        self.case.expected.push((view.clone(), shape, self.answers[value].clone()));
        self.kernel.stores.push(Store { value, view });
    }

    fn store(&mut self, value: usize) -> View {
        let view = self.case.tensor(self.dtype(value), &self.kernel.shape, &[]);
        self.store_to(value, view.clone());
        view
    }

    /// Stores a value that does not vary along the reduced axes, once.
    fn store_collapsed(&mut self, value: usize) {
        let (dtype, shape) = (self.dtype(value), self.collapsed(&self.kernel.shape, 1));
        let view = self.case.tensor(dtype, &shape, &self.reduced);
        let answers = match self.kernel.values[value].instr {
            Instr::Reduce(reduction, _) if self.answers[value].is_empty() => {
                vec![reduction.identity(dtype); shape.iter().product()]
            }
            _ => (positions(&self.kernel.shape).zip(&self.answers[value]))
                .filter(|(index, _)| self.reduced.iter().all(|&axis| index[axis] == 0))
                .map(|(_, &answer)| answer)
                .collect(),
        };
        self.case.expected.push((view.clone(), shape, answers));
        self.kernel.stores.push(Store { value, view });
    }

    fn check(self, tolerance: f64) {
        self.case.check(&Kernel::Fused(self.kernel), tolerance);
    }

    /// A random earlier value of `dtype`, often a recent one, or a new source.
    fn some(&mut self, dtype: DType) -> usize {
        let earlier: Vec<_> = (0..self.answers.len()).filter(|&v| self.dtype(v) == dtype).collect();
        let shape = self.kernel.shape.clone();
        match self.case.rng.below(9) {
            0..3 if !earlier.is_empty() => earlier[earlier.len() - 1],
            3..5 if !earlier.is_empty() => self.case.rng.pick(&earlier),
            5 => {
                let scalar = dtype.cast(Scalar::Int(self.case.rng.below(7) as i128 - 3));
                self.push(dtype, Instr::Constant(scalar))
            }
            6 if !shape.is_empty() => {
                let (axis, start) = (self.case.rng.below(shape.len()), self.case.rng.below(5));
                let index = self.push(I64, Instr::Index { axis, start });
                self.apply(Elementwise::Cast, &[index], dtype)
            }
            7 => self.load_dense(dtype),
            _ => {
                let view = self.case.operand(dtype, &shape);
                self.load(&view)
            }
        }
    }

    fn random_dtype(&mut self) -> DType {
        self.case.rng.pick(&[F32, F32, F32, F32, F32, F64, I32, I64, U64, Bool])
    }

    fn random_function(&mut self) {
        let dtype = self.random_dtype();
        let (a, b) = (self.some(dtype), self.some(dtype));
        match self.case.rng.below(8) {
            0 => {
                let op = Elementwise::Compare(self.case.rng.pick(&COMPARE));
                let condition = self.apply(op, &[a, b], Bool);
                let other = self.some(dtype);
                self.apply(Elementwise::Select, &[condition, a, other], dtype)
            }
            1 => {
                let result = self.random_dtype();
                self.apply(Elementwise::Cast, &[a], result)
            }
            7 => {
                let narrow = self.case.rng.pick(&LOW_PRECISION);
                let source = if self.case.rng.below(2) == 0 { a } else { self.some(narrow) };
                let stored = self.apply(Elementwise::Cast, &[source], narrow);
                self.apply(Elementwise::Cast, &[stored], dtype)
            }
            _ if dtype == Bool => self.binary(Binary::Max, a, b),
            2 => self.apply(Elementwise::Unary(Unary::Neg), &[a], dtype),
            3 | 4 => {
                let (term, op) =
                    (self.some(dtype), self.case.rng.pick(&[Binary::Add, Binary::Sub]));
                let product = self.binary(Binary::Mul, a, b);
                let (a, b) = self.case.rng.pick(&[(product, term), (term, product)]);
                self.binary(op, a, b)
            }
            _ => {
                let op = self.case.rng.pick(&[Binary::Add, Binary::Sub, Binary::Max, Binary::Min]);
                self.binary(op, a, b)
            }
        };
    }

    fn random_reduction(&mut self) -> usize {
        let dtype = self.random_dtype();
        let operand = self.some(dtype);
        let choices = [Reduction::Max, Reduction::Min, Reduction::Sum, Reduction::Sum];
        let reduction = self.case.rng.pick(&choices[..if dtype == Bool { 2 } else { 4 }]);
        self.push(dtype, Instr::Reduce(reduction, operand))
    }

    /// Stores some values, in place of a load where there is one that may be overwritten.
    fn random_stores(&mut self) {
        let shape = self.kernel.shape.clone();
        let whole = |view: &View| view.strides.iter().zip(&shape).all(|(&s, &n)| s > 0 || n == 1);
        let mut loads: Vec<_> = (self.kernel.values.iter())
            .filter_map(|value| match &value.instr {
                Instr::Load(view) if whole(view) => Some(view.clone()),
                _ => None,
            })
            .collect();
        let last = self.answers.len() - 1;
        for value in [last, self.case.rng.below(last + 1), self.case.rng.below(last + 1)] {
            match loads.iter().position(|view| view.dtype == self.dtype(value)) {
                Some(load) if self.case.rng.below(2) == 0 => {
                    self.store_to(value, loads.remove(load))
                }
                _ => drop(self.store(value)),
            }
        }
    }

    /// Whether no order of summing and no fused multiply-add can change an answer, so that a
    /// comparison or a cast cannot turn rounding into a large difference.
    fn is_exact(&self) -> bool {
        let short = |x: f64| (x * 4096.0).fract() == 0.0 && x.abs() < 2048.0;
        let whole = |x: f64| (x * 64.0).fract() == 0.0 && x.abs() < 65536.0;
        (self.kernel.values.iter().zip(&self.answers)).all(|(value, answers)| {
            let all =
                |test: &dyn Fn(f64) -> bool| answers.iter().all(|&x| test(f64::from_scalar(x)));
            value.dtype.kind() != Kind::Float || all(&short) || all(&whole)
        })
    }
}

#[test]
fn random_kernels() {
    let mut checked = 0;
    for seed in 0..900 {
        let mut case = Case::new(seed);
        let rng = &mut case.rng;
        let mut shape = Vec::new();
        for _ in 0..rng.below(5) {
            let length = rng.pick(&[1, 1, 2, 2, 3, 3, 5, 10, 16, 37, 70, 300, 1100, 0]);
            let fits = shape.iter().map(|&n: &usize| n.max(1)).product::<usize>() * length < 4000;
            shape.push(if fits { length } else { 1 });
        }
        let first = rng.below(shape.len() + 1);
        let kind = match seed % 3 {
            0 => FusionKind::Reduce {
                axes: (0..shape.len()).filter(|_| rng.below(2) == 0).collect(),
            },
            1 if !shape[first..].contains(&0) => FusionKind::Rows { first },
            _ => FusionKind::Map,
        };

        let mut builder = Builder::new(case, &shape, kind.clone());
        for _ in 0..builder.case.rng.below(5) {
            builder.random_function();
            if matches!(kind, FusionKind::Rows { .. }) && builder.case.rng.below(2) == 0 {
                let total = builder.random_reduction();
                let per_row = builder.binary(Binary::Max, total, total);
                let stored = builder.case.rng.pick(&[total, per_row]);
                builder.store_collapsed(stored);
            }
        }
        builder.some(F32);
        builder.random_stores();
        if matches!(kind, FusionKind::Reduce { .. }) {
            let total = builder.random_reduction();
            builder.store_collapsed(total);
        }
        if builder.is_exact() {
            builder.check(1e-6);
            checked += 1;
        }
    }
    assert!(checked > 700, "only {checked} kernels were exact");
}

#[test]
fn every_function_on_every_pair_of_awkward_values() {
    let sizes = [0.0, 1e-10, 0.3, 1.0, 2.5, 7.0, 88.0, 120.0, 3e9, 1e19, 3e38, f64::INFINITY];
    let values: Vec<_> = sizes.iter().flat_map(|&x| [x, -x]).chain([f64::NAN]).collect();
    let count = values.len();
    for dtype in DTYPES {
        let mut builder = Builder::new(Case::new(0), &[count * count], FusionKind::Map);
        let a = builder.load_values(dtype, (0..count * count).map(|at| values[at / count]));
        let b = builder.load_values(dtype, (0..count * count).map(|at| values[at % count]));
        let condition = builder.load_dense(Bool);
        for op in UNARY.into_iter().filter(|op| op.accepts(dtype.kind())) {
            builder.apply(Elementwise::Unary(op), &[a], dtype);
        }
        for op in BINARY.into_iter().filter(|op| op.accepts(dtype.kind())) {
            builder.binary(op, a, b);
        }
        for op in COMPARE {
            builder.apply(Elementwise::Compare(op), &[a, b], Bool);
        }
        for result in DTYPES.into_iter().chain(LOW_PRECISION) {
            builder.apply(Elementwise::Cast, &[a], result);
            if dtype == I64 && matches!(result, F32 | F64) {
                builder.apply(Elementwise::Random, &[a, b], result);
            }
        }
        let last = builder.apply(Elementwise::Select, &[condition, a, b], dtype);
        (a..=last).for_each(|value| drop(builder.store(value)));
        builder.check(if dtype == F32 { 3e-7 } else { 0.0 });
    }
}

#[test]
fn every_low_precision_value_widens_and_its_neighbours_round_exactly() {
    for dtype in [F16, BF16, U8, I8] {
        let count = 1 << (8 * dtype.size());
        let mut builder = Builder::new(Case::new(0), &[count], FusionKind::Map);
        let all = builder.case.dense(dtype, &[count]);
        let bytes = (0..count).flat_map(|bits| {
            let both =
                if dtype.size() == 2 { (bits as u16).to_ne_bytes() } else { [bits as u8; 2] };
            both.into_iter().take(dtype.size())
        });
        builder.case.memory.0[all.offset..].iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte);
        let narrow = builder.load(&all);
        for result in [F32, I32].into_iter().take(3 - dtype.size()) {
            let wide = builder.apply(Elementwise::Cast, &[narrow], result);
            builder.store(wide);
        }

        // Each tie between two values, and the f32 on either side of it.
        let values: Vec<_> = builder.answers[narrow].iter().map(|&x| f64::from_scalar(x)).collect();
        let tie = |at: usize| match (values[at], values[(at + 1) % count]) {
            (last, next) if next.is_infinite() => (last + (last - values[at - 1]) / 2.0) as f32,
            (value, next) => value.midpoint(next) as f32,
        };
        for nudge in [f32::next_down, std::convert::identity, f32::next_up] {
            let x = builder.load_values(F32, (0..count).map(|at| nudge(tie(at)).into()));
            let rounded = builder.apply(Elementwise::Cast, &[x], dtype);
            builder.store(rounded);
        }
        builder.check(0.0);
    }
}

#[test]
fn every_low_precision_dtype_casts_to_every_other() {
    let values =
        [0.0, 1.0, -1.0, 0.75, 127.0, -128.0, 200.5, 4e4, -7e4, 3e9, f64::INFINITY, f64::NAN];
    for dtype in LOW_PRECISION {
        let mut builder = Builder::new(Case::new(0), &[3 * values.len()], FusionKind::Map);
        let x = builder.load_values(dtype, values.repeat(3).into_iter());
        for result in DTYPES.into_iter().chain(LOW_PRECISION) {
            let cast = builder.apply(Elementwise::Cast, &[x], result);
            builder.store(cast);
        }
        builder.check(0.0);
    }
}

#[test]
fn transcendental_functions_are_within_a_few_ulp_at_any_position() {
    const COUNT: usize = 20_001;
    let linear = |low: f64, high: f64| move |t: f64| low + t * (high - low);
    type Argument<'a> = &'a dyn Fn(f64) -> f64;
    let cases: [(Unary, Argument, f64); 19] = [
        (Unary::Exp, &linear(-87.0, 88.7), 2.0),
        (Unary::Log, &|t| linear(-87.0, 88.0)(t).exp(), 2.0),
        (Unary::Log, &linear(0.5, 2.0), 2.0),
        (Unary::Expm1, &linear(-20.0, 88.0), 2.0),
        (Unary::Expm1, &linear(-1.0, 1.0), 3.0),
        (Unary::Log1p, &linear(-0.9999, 2.0), 2.0),
        (Unary::Log1p, &|t| linear(-80.0, 88.0)(t).exp(), 2.0),
        (Unary::Erf, &linear(-6.0, 6.0), 2.0),
        (Unary::Erf, &|t| linear(-80.0, 88.0)(t).exp(), 2.0),
        (Unary::Sin, &linear(-7.0, 7.0), 2.0),
        (Unary::Cos, &linear(-7.0, 7.0), 2.0),
        (Unary::Sin, &linear(-9000.0, 9000.0), 2.0),
        (Unary::Cos, &|t| linear(-80.0, 88.0)(t).exp(), 2.0),
        (Unary::Round, &linear(-2500.25, 2500.0), 0.0),
        (Unary::Tanh, &linear(-10.0, 10.0), 3.0),
        (Unary::Tanh, &|t| linear(-80.0, 0.0)(t).exp(), 3.0),
        (Unary::Sigmoid, &linear(-87.0, 20.0), 3.0),
        (Unary::Gelu, &linear(-1.0, 10.0), 4.0),
        // Here the exponential magnifies the rounding of its argument.
        (Unary::Gelu, &linear(-5.0, -1.0), 32.0),
    ];
    for (op, argument, ulps) in cases {
        let mut builder = Builder::new(Case::new(0), &[2 * COUNT], FusionKind::Map);
        let arguments = (0..2 * COUNT).map(|at| argument((at % COUNT) as f64 / COUNT as f64));
        let x = builder.load_values(F32, arguments);
        let y = builder.apply(Elementwise::Unary(op), &[x], F32);
        let out = builder.store(y);
        for (instructions, memory) in builder.case.outcomes(&Kernel::Fused(builder.kernel)) {
            for at in 0..COUNT {
                let x = builder.answers[x][at];
                let (actual, exact) = (memory.float(&out, &[at]), f64::from_scalar(op.eval(x)));
                let close = (actual - exact).abs() <= ulps * f64::from(f32::EPSILON) * exact.abs();
                assert!(close, "{op:?}({x}) is {exact}, not {actual}, on {instructions:?}");
                assert_eq!(actual, memory.float(&out, &[at + COUNT]));
            }
        }
    }
}

#[test]
fn the_exponential_of_minus_infinity_is_exactly_zero() {
    let mut builder = Builder::new(Case::new(0), &[3], FusionKind::Map);
    let x = builder.load_values(F32, [f64::NEG_INFINITY, -1e30, 0.0].into_iter());
    let y = builder.apply(Elementwise::Unary(Unary::Exp), &[x], F32);
    builder.store(y);
    builder.check(0.0);
}

#[test]
fn extremes_propagate_nan_from_any_position() {
    for (reduction, dtype) in [(Reduction::Max, F32), (Reduction::Min, F32), (Reduction::Max, F64)]
    {
        for axis in 0..2 {
            let mut builder =
                Builder::new(Case::new(0), &[83, 83], FusionKind::Reduce { axes: vec![axis] });
            let view = builder.case.dense(dtype, &[83, 83]);
            (1..83)
                .for_each(|at| builder.case.memory.set(&view, &[at, at], Scalar::Float(f64::NAN)));
            let x = builder.load(&view);
            let extreme = builder.push(dtype, Instr::Reduce(reduction, x));
            builder.store_collapsed(extreme);
            builder.check(0.0);
        }
    }
}

#[test]
fn long_reductions_are_cut_into_chunks() {
    let cases: [(&[usize], &[usize]); 5] = [
        (&[70_001], &[0]),
        (&[70, 1030], &[0]),
        (&[2, 35_000], &[1]),
        (&[40, 3, 600], &[0, 2]),
        (&[7000, 10], &[0]),
    ];
    for (seed, (shape, axes)) in (0..).zip(cases) {
        let mut builder =
            Builder::new(Case::new(seed), shape, FusionKind::Reduce { axes: axes.to_vec() });
        let x = builder.load_dense(if seed == 3 { I64 } else { F32 });
        let square = builder.binary(Binary::Mul, x, x);
        builder.store(square);
        let sum = builder.push(builder.dtype(x), Instr::Reduce(Reduction::Sum, square));
        builder.store_collapsed(sum);
        builder.check(1e-6);
    }
}

#[test]
fn a_sum_of_millions_stays_accurate() {
    let mut case = Case::new(0);
    let (x, out) =
        (case.strided(F32, &[5000, 3001], vec![1, 1]), case.tensor(F32, &[1, 1], &[0, 1]));
    let values = vec![
        Value { dtype: F32, instr: Instr::Load(x.clone()) },
        Value { dtype: F32, instr: Instr::Apply(Elementwise::Unary(Unary::Abs), vec![0]) },
        Value { dtype: F32, instr: Instr::Reduce(Reduction::Sum, 1) },
    ];
    case.expect(&out, &[1, 1], |memory, _| {
        let sizes: Vec<_> = (0..8000).map(|at| memory.float(&x, &[at, 0]).abs()).collect();
        Scalar::Float(sizes.windows(3001).flatten().sum())
    });
    let (kind, stores) =
        (FusionKind::Reduce { axes: vec![0, 1] }, vec![Store { value: 2, view: out }]);
    case.check(&Kernel::Fused(Fused { shape: vec![5000, 3001], kind, values, stores }), 3e-7);
}

#[test]
fn stores_may_swap_and_update_what_was_loaded() {
    let mut builder = Builder::new(Case::new(0), &[50, 1000], FusionKind::Map);
    let views = [(); 4].map(|()| builder.case.dense(F32, &[50, 1000]));
    let [a, b, c, d] = views.each_ref().map(|view| builder.load(view));
    let sum = builder.binary(Binary::Add, c, d);
    let difference = builder.binary(Binary::Sub, c, d);
    for (value, view) in [b, a, sum, difference].into_iter().zip(views) {
        builder.store_to(value, view);
    }
    builder.check(0.0);
}

#[test]
fn any_byte_but_zero_is_true() {
    let mut builder = Builder::new(Case::new(0), &[256], FusionKind::Map);
    let flags = builder.case.dense(Bool, &[256]);
    let flag = builder.load(&flags);
    let number = builder.apply(Elementwise::Cast, &[flag], I32);
    let out = builder.store(number);
    (0..=255).for_each(|byte| builder.case.memory.0[flags.offset + usize::from(byte)] = byte);
    for (_, memory) in builder.case.outcomes(&Kernel::Fused(builder.kernel)) {
        assert!((0..256).all(|at| memory.get(&out, &[at]) == Scalar::Int((at > 0).into())));
    }
}
