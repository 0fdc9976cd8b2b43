use hetr_graph::DType::{BF16, F32, I8, I32, U8};
use hetr_graph::program::{Call, Fused, FusionKind, Instr, Kernel, Store, Value, View};
use hetr_graph::{Binary, Compare, DType, Elementwise, Scalar, Unary};

use super::{Case, Cpu, InstructionSet, matmul, positions};
use crate::Client;
use crate::cpu::epilogue::Epilogue;
use crate::cpu::kernel::Target;

/// A map being written, with the oracle's answer for each value at each position.
struct Builder<'a> {
    case: &'a mut Case,
    map: Fused,
    answers: Vec<Vec<Scalar>>,
}

impl Builder<'_> {
    fn push(&mut self, dtype: DType, instr: Instr) -> usize {
        let answer = |(at, index): (usize, Vec<usize>)| match &instr {
            Instr::Load(view) => self.case.memory.get(view, &index),
            Instr::Constant(scalar) => *scalar,
            Instr::Apply(function, operands) => function
                .eval(&Vec::from_iter(operands.iter().map(|&it| self.answers[it][at])), dtype),
            _ => unreachable!(),
        };
        let answers = positions(&self.map.shape).enumerate().map(answer).collect();
        self.answers.push(answers);
        self.map.values.push(Value { dtype, instr });
        self.answers.len() - 1
    }

    fn view(&mut self, dtype: DType, strides: [usize; 2]) -> View {
        self.case.strided(dtype, &self.map.shape, strides.into())
    }

    fn cast(&mut self, x: usize, dtype: DType) -> usize {
        self.push(dtype, Instr::Apply(Elementwise::Cast, vec![x]))
    }

    fn unary(&mut self, op: Unary, x: usize) -> usize {
        self.push(F32, Instr::Apply(Elementwise::Unary(op), vec![x]))
    }

    fn binary(&mut self, op: Binary, a: usize, b: usize) -> usize {
        self.push(self.map.values[a].dtype, Instr::Apply(Elementwise::Binary(op), vec![a, b]))
    }

    fn with(&mut self, op: Binary, x: usize, number: f64) -> usize {
        let constant = self.push(F32, Instr::Constant(Scalar::Float(number)));
        self.binary(op, x, constant)
    }

    /// A scalar, a row or a whole tensor.
    fn operand(&mut self, dtype: DType) -> usize {
        let strides = self.case.rng.pick(&[[0, 0], [0, 1], [self.map.shape[1], 1]]);
        let view = self.view(dtype, strides);
        self.push(dtype, Instr::Load(view))
    }

    fn store(&mut self, value: usize, view: Option<View>) {
        let view =
            view.unwrap_or_else(|| self.view(self.map.values[value].dtype, [self.map.shape[1], 1]));
        self.case.expected.push((
            view.clone(),
            self.map.shape.clone(),
            self.answers[value].clone(),
        ));
        self.map.stores.push(Store { value, view });
    }

    /// A step whose result is exact, so that a later rounding cannot go the other way.
    fn exact_step(&mut self, x: usize, sums: usize) -> usize {
        match self.case.rng.below(7) {
            0 => {
                let dtype = self.case.rng.pick(&[F32, F32, BF16, U8, I8]);
                let term = self.operand(dtype);
                let term = if dtype == F32 { term } else { self.cast(term, F32) };
                let (op, swaps) =
                    (self.case.rng.pick(&[Binary::Add, Binary::Sub]), self.case.rng.below(2) == 0);
                if swaps { self.binary(op, term, x) } else { self.binary(op, x, term) }
            }
            1 => self.with(Binary::Max, x, 0.0),
            2 => {
                let x = self.with(Binary::Min, x, 6.0);
                self.with(Binary::Max, x, -1.5)
            }
            3 => {
                let steps = self.with(Binary::Div, x, 0.375);
                let steps = self.unary(Unary::Round, steps);
                let steps = self.with(Binary::Add, steps, 3.0);
                let dtype = self.case.rng.pick(&[U8, I8]);
                let levels = self.cast(steps, dtype);
                if self.case.rng.below(2) == 0 {
                    self.store(levels, None);
                }
                self.cast(levels, F32)
            }
            4 => {
                let dtype = self.case.rng.pick(&[BF16, U8]);
                let rounded = self.cast(x, dtype);
                self.store(rounded, None);
                self.cast(rounded, F32)
            }
            5 => self.binary(Binary::Sub, sums, x),
            // The machine has no such instruction.
            _ if self.case.rng.below(3) == 0 => {
                let is_less = Instr::Apply(Elementwise::Compare(Compare::Lt), vec![x, sums]);
                let is_less = self.push(DType::Bool, is_less);
                self.push(F32, Instr::Apply(Elementwise::Select, vec![is_less, x, sums]))
            }
            _ => self.unary(Unary::Abs, x),
        }
    }
}

/// Has a random map follow `call`, whose result is the last that `case` expects.
pub fn follow(case: &mut Case, call: &mut Call) {
    let shape @ [_, channels] = call.map_shape().unwrap();
    if shape.contains(&0) {
        return;
    }
    let ((result, _, sums), kind) = (case.expected.pop().unwrap(), FusionKind::Map);
    let result = View { strides: vec![channels, 1], ..result };
    let values = vec![Value { dtype: result.dtype, instr: Instr::Load(result.clone()) }];
    case.is_for_cpus = true;
    let mut map = Builder {
        case,
        map: Fused { shape: shape.into(), kind, values, stores: Vec::new() },
        answers: vec![sums],
    };
    let mut x = 0;
    if result.dtype == I32 {
        let (bias, op) = (map.operand(I32), map.case.rng.pick(&[Binary::Add, Binary::Sub]));
        x = map.binary(op, x, bias);
        x = map.cast(x, F32);
        x = map.with(Binary::Mul, x, 1.0 / 1024.0);
    }
    if result.dtype == BF16 {
        x = map.cast(x, F32);
    }
    let sums = x;
    for _ in 0..1 + map.case.rng.below(4) {
        x = map.exact_step(x, sums);
    }
    if map.case.rng.below(2) == 0 {
        let (factor, function) =
            (map.operand(F32), map.case.rng.pick(&[Unary::Erf, Unary::Gelu, Unary::Sigmoid]));
        let gate = map.unary(function, x);
        x = map.binary(Binary::Mul, factor, gate);
    }
    let in_place = result.dtype == F32 && map.case.rng.below(2) == 0;
    map.store(x, in_place.then(|| result.clone()));
    call.then = Some(map.map);
    if !in_place {
        case.unspecified.push((result, shape.into()));
    }
}

fn followed_matmul(case: &mut Case) -> Call {
    let dtypes = if case.rng.below(4) == 0 { [F32; 3] } else { case.narrow_dtypes() };
    let sizes @ [m, k, n] =
        [[1, 6, 11, 40], [1, 4, 9, 20], [3, 16, 56, 100]].map(|all| case.rng.pick(&all));
    let views @ [lhs, rhs, out] =
        &[(0, [m, k]), (1, [k, n]), (2, [m, n])].map(|(at, shape)| case.dense(dtypes[at], &shape));
    if dtypes[0] == BF16 && case.rng.below(3) == 0 {
        case.memory.set(lhs, &[0, 0], Scalar::Float(f64::NAN));
    }
    case.expect(out, &[m, n], |memory, at| {
        let products = (0..k)
            .map(|step| memory.float(lhs, &[at[0], step]) * memory.float(rhs, &[step, at[1]]));
        out.dtype.cast(Scalar::Float(products.sum()))
    });
    let Kernel::Call(mut call) = matmul(&[], sizes, views.clone()) else { unreachable!() };
    call.rounds_weights = dtypes[..2] == [BF16, F32];
    follow(case, &mut call);
    *call
}

#[test]
fn random_maps_follow_a_matmul() {
    let (target, mut compiled) = (Target::new(InstructionSet::chosen().unwrap(), 1), 0);
    for seed in 0..200 {
        let mut case = Case::on_cpus(seed);
        let call = followed_matmul(&mut case);
        compiled +=
            usize::from(Epilogue::of(&call, call.output().view.dtype.widened(), target).is_some());
        case.check(&call.into(), 2e-6);
    }
    assert!((120..190).contains(&compiled), "the machine ran {compiled} of the maps");
}

#[test]
fn a_map_that_is_unlike_the_result_is_refused() {
    let damages: [fn(&mut Fused); 3] = [
        |map| map.shape[0] += 1,
        |map| map.stores[0].view.strides[1] = 2,
        |map| map.kind = FusionKind::Rows { first: 1 },
    ];
    for damage in damages {
        let followed = |seed| {
            let mut case = Case::on_cpus(seed);
            Some((followed_matmul(&mut case), case)).filter(|(call, _)| call.then.is_some())
        };
        let (mut call, case) = (0..).find_map(followed).unwrap();
        damage(call.then.as_mut().unwrap());
        let mut cpu = Cpu::open(InstructionSet::chosen().unwrap(), 1).unwrap();
        let error = cpu.load(0, &case.program(call.into())).unwrap_err();
        assert!(error.to_string().contains("the map is unlike the output"), "{error}");
    }
}
