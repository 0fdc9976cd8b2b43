use std::collections::HashMap;

use hetr_graph::DType::F32;
use hetr_graph::op::{self, Role, WindowAxis};
use hetr_graph::program::{Call, Epilogue, Kernel, Operand, View};
use hetr_graph::{DType, Reduction, Scalar};

use super::device::assert_allocates_nothing;
use super::epilogue::follow;
use super::{Case, Cpu, InstructionSet, Rng, call, operand, positions};
use crate::Client;
use crate::cpu::convolution::MIN_GROUP;
use crate::window::{Convolution, Pool, SPACE_AXES, Space};

const ROLES: [Role; 3] = [Role::Input, Role::Filter, Role::Output];
const REDUCTIONS: [Reduction; 3] = [Reduction::Sum, Reduction::Max, Reduction::Min];

type Position = [usize; SPACE_AXES];

fn convolution_call(kernel: &Convolution) -> Call {
    let tensors = kernel.views.iter().zip(kernel.shapes());
    let mut tensors: Vec<_> = tensors.map(|(view, shape)| operand(view, &shape)).collect();
    tensors[kernel.result as usize..].rotate_left(1);
    let op = op::Convolution {
        result: kernel.result,
        window_axes: kernel.space.map(|axis| axis.window_axis).into(),
    };
    Call { epilogue: kernel.epilogue.clone(), ..call(op, tensors) }
}

fn pool_call(pool: &Pool, input_grad: Option<&View>) -> Kernel {
    let (windows, [input, pooled]) =
        (pool.space.map(|axis| (axis.size, axis.window_axis)), pool.shapes());
    let forward = op::Pool { reduction: pool.reduction, windows: windows.into() };
    let mut tensors = vec![operand(&pool.input, &input), operand(&pool.pooled, &pooled)];
    tensors.extend(input_grad.map(|view| operand(view, &input)));
    if input_grad.is_some() {
        call(op::PoolGrad { forward }, tensors)
    } else {
        call(forward, tensors)
    }
    .into()
}

fn axis(len: usize, size: usize, stride: usize, dilation: usize, padding: [usize; 2]) -> Space {
    let window_axis = WindowAxis { stride, dilation, padding };
    Space { len, size, window_axis, windows: window_axis.count(len, size).unwrap() }
}

fn plane(len: usize, size: usize, stride: usize, padding: usize) -> [Space; SPACE_AXES] {
    let side = |len| axis(len, size, stride, 1, [padding; 2]);
    [Space::POINT, side(len), side(len + 1)]
}

fn random_space(rng: &mut Rng) -> [Space; SPACE_AXES] {
    let (mut space, axes) = ([Space::POINT; SPACE_AXES], rng.pick(&[1, 2, 2, 3]));
    for side in &mut space[SPACE_AXES - axes..] {
        let len = rng.below([0, 20, 9, 5][axes]) + usize::from(rng.below(4) > 0);
        let (size, stride) = (1 + rng.below(3), rng.pick(&[1, 1, 1, 2, 2, 3, 4]));
        let (dilation, before) = (rng.pick(&[1, 1, 1, 2, 3, 6]), rng.pick(&[0, 0, 1, 1, 2, 4]));
        let after = ((size - 1) * dilation + 1).saturating_sub(len + before) + rng.below(2);
        *side = axis(len, size, stride, dilation, [before, after]);
    }
    space
}

/// Each window, tap and element of the input that meet, in row-major order of window and tap.
fn overlaps(space: &[Space; SPACE_AXES]) -> Vec<[Position; 3]> {
    let shape = [space.map(|axis| axis.windows), space.map(|axis| axis.size)].concat();
    let overlap = |index: Vec<usize>| {
        let mut overlap = [[0; SPACE_AXES]; 3];
        for (at, Space { len, window_axis, .. }) in space.iter().enumerate() {
            let (window, tap) = (index[at], index[SPACE_AXES + at]);
            let element = (window * window_axis.stride + tap * window_axis.dilation)
                .checked_sub(window_axis.padding[0])
                .filter(|element| element < len)?;
            (overlap[0][at], overlap[1][at], overlap[2][at]) = (window, tap, element);
        }
        Some(overlap)
    };
    positions(&shape).filter_map(overlap).collect()
}

fn flat(shape: &[usize], index: &[usize]) -> usize {
    shape.iter().zip(index).fold(0, |flat, (len, at)| flat * len + at)
}

fn tensor(case: &mut Case, shape: &[usize], is_dense: bool, is_result: bool) -> View {
    typed(case, F32, shape, is_dense, is_result)
}

fn typed(case: &mut Case, dtype: DType, shape: &[usize], is_dense: bool, is_result: bool) -> View {
    match (is_dense, is_result) {
        (true, _) => case.dense(dtype, shape),
        (false, true) => case.tensor(dtype, shape, &[]),
        (false, false) => case.operand(dtype, shape),
    }
}

/// `sizes` are the batch, the groups, and a group's input and output channels.
fn convolution(
    case: &mut Case,
    result: Role,
    space: [Space; SPACE_AXES],
    [batch, groups, inputs, outputs]: [usize; 4],
    is_dense: bool,
) -> Convolution {
    let views = [(); 3].map(|()| case.dense(F32, &[]));
    let mut epilogue = Epilogue::default();
    let kernel = Convolution {
        result,
        batch,
        space,
        groups,
        inputs,
        outputs,
        views,
        epilogue: Epilogue::default(),
    };
    let shapes = kernel.shapes();
    let views = ROLES.map(|role| tensor(case, &shapes[role as usize], is_dense, role == result));
    if result == Role::Output && case.is_for_gpus {
        let [bias, residual, floor, ceiling] = [(); 4].map(|()| case.rng.below(3) == 0);
        epilogue = Epilogue {
            activation: None,
            bias: bias.then(|| {
                operand(&tensor(case, &[groups, outputs], is_dense, false), &[groups, outputs])
            }),
            residual: residual.then(|| {
                operand(&case.strided(F32, &shapes[2], views[2].strides.clone()), &shapes[2])
            }),
            floor: floor.then_some(-0.5),
            ceiling: ceiling.then_some(6.0),
        };
    }
    Convolution { views, epilogue, ..kernel }
}

fn check_convolution(mut case: Case, kernel: Convolution) {
    let Convolution { batch, groups, inputs, outputs, ref views, .. } = kernel;
    let (shapes, result) = (kernel.shapes(), kernel.result as usize);
    let mut call = convolution_call(&kernel);
    let dtypes = [0, 1].map(|at| call.inputs[at].view.dtype);
    let (scalars, zeros) = case.zero_points(dtypes);
    call.inputs.extend(scalars);
    call.rounds_weights = dtypes == [DType::BF16, F32];
    let mut values = [0, 1, 2].map(|role| -> Vec<f64> {
        let zero = zeros[(role - usize::from(role > result)).min(1)];
        let value = |index: Vec<usize>| case.memory.float(&views[role], &index) - zero;
        positions(&shapes[role])
            .map(|index| if role == result { 0.0 } else { value(index) })
            .collect()
    });
    let (first, second) = ((result + 1) % 3, (result + 2) % 3);
    for [window, tap, element] in overlaps(&kernel.space) {
        for (image, group) in (0..batch * groups).map(|at| (at / groups, at % groups)) {
            for (input, output) in (0..inputs * outputs).map(|at| (at / outputs, at % outputs)) {
                let at = [
                    flat(&shapes[0], &[image, element[0], element[1], element[2], group, input]),
                    flat(&shapes[1], &[tap[0], tap[1], tap[2], input, group, output]),
                    flat(&shapes[2], &[image, window[0], window[1], window[2], group, output]),
                ];
                values[result][at[result]] += values[first][at[first]] * values[second][at[second]];
            }
        }
    }
    let (view, shape) = (&views[result], &shapes[result]);
    let Epilogue { bias, residual, floor, ceiling, .. } = &kernel.epilogue;
    case.expect(view, shape, |memory, index| {
        let sum = values[result][flat(shape, index)]
            + bias.as_ref().map_or(0.0, |bias| memory.float(&bias.view, &index[SPACE_AXES + 1..]))
            + residual.as_ref().map_or(0.0, |residual| memory.float(&residual.view, index));
        view.dtype
            .cast(Scalar::Float(sum.clamp(floor.unwrap_or(f64::MIN), ceiling.unwrap_or(f64::MAX))))
    });
    if !case.is_for_gpus && call.map_shape().is_some() && case.rng.below(2) == 0 {
        follow(&mut case, &mut call);
    }
    case.check(&call.into(), 1e-5);
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn epilogues_on_a_gpu() {
    for seed in 0..40 {
        let mut case = Case { is_for_gpus: true, ..Case::new(seed) };
        let (space, groups) = (random_space(&mut case.rng), case.rng.pick(&[1, 1, 3]));
        let sizes = [2, groups, case.rng.pick(&[0, 1, 5, 16]), case.rng.pick(&[1, 7, 32])];
        let kernel = convolution(&mut case, Role::Output, space, sizes, seed % 2 == 0);
        check_convolution(case, kernel);
    }
}

#[test]
fn random_convolutions_of_bf16_and_of_bytes() {
    let large = [
        (plane(30, 7, 2, 3), [1, 1, 3, 22]),
        (plane(20, 3, 1, 1), [2, 70, 1, 1]),
        (plane(9, 1, 1, 0), [2, 1, 64, 40]),
        (plane(9, 3, 1, 1), [2, 1, 27, 35]),
    ];
    for seed in 0..210 {
        let mut case = Case::on_cpus(seed);
        let (rng, mut role) = (&mut case.rng, ROLES[seed as usize / 3 % 3]);
        let (groups, inputs, outputs) = rng.pick(&[
            (1, 1, 3),
            (1, 3, 23),
            (1, 65, 1),
            (1, 34, 33),
            (2, 8, 9),
            (3, 2, 1),
            (21, 1, 1),
        ]);
        let random = (random_space(rng), [rng.pick(&[1, 1, 2]), groups, inputs, outputs]);
        let (space, sizes @ [_, groups, inputs, outputs]) =
            if seed % 7 == 0 { rng.pick(&large) } else { random };
        let is_small = inputs * outputs < MIN_GROUP;
        if is_small || space.iter().any(|axis| axis.len == 0) {
            role = Role::Output;
        }
        let (mut kernel, mut dtypes) =
            (convolution(&mut case, role, space, sizes, true), case.narrow_dtypes());
        if is_small && groups == 1 {
            dtypes = [DType::U8, DType::I8, DType::I32];
        } else if role != Role::Output && dtypes[1] == F32 {
            dtypes[1] = DType::BF16;
        }
        dtypes[role as usize..].rotate_right(1);
        for (at, shape) in kernel.shapes().iter().enumerate() {
            let is_dense = case.rng.below(3) > 0;
            kernel.views[at] = typed(&mut case, dtypes[at], shape, is_dense, at == role as usize);
        }
        check_convolution(case, kernel);
    }
}

#[test]
fn random_convolutions() {
    for seed in 0..450 {
        let mut case = Case::new(seed);
        let rng = &mut case.rng;
        let (space, batch) = (random_space(rng), rng.pick(&[0, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3]));
        let groups = rng.pick(&[1, 1, 1, 2, 3, 9, 16, 70]);
        let channels: &[usize] = match groups {
            1 => &[0, 1, 2, 3, 5, 8, 16, 17, 32, 40, 67],
            2 | 3 => &[1, 4, 7, 16],
            _ => &[1, 1, 1, 2, 3],
        };
        let sizes = [batch, groups, rng.pick(channels), rng.pick(channels)];
        // No op makes an input without space.
        let roles = &ROLES[usize::from(space.iter().any(|axis| axis.len == 0))..];
        let role = roles[seed as usize % roles.len()];
        let kernel = convolution(&mut case, role, space, sizes, seed % 2 == 0);
        check_convolution(case, kernel);
    }
}

#[test]
fn wide_convolutions_of_three_by_three() {
    for seed in 0..24 {
        let mut case = Case::new(seed);
        let rng = &mut case.rng;
        let mut side = || axis(9 + rng.below(8), 3, 1, 1, [rng.below(4), rng.below(3)]);
        let space = [Space::POINT, side(), side()];
        let [inputs, outputs] = [(); 2].map(|()| rng.pick(&[24, 29, 32, 67]));
        let sizes = [rng.pick(&[2, 2, 9]), rng.pick(&[1, 1, 2]), inputs, outputs];
        let mut kernel = convolution(&mut case, ROLES[seed as usize % 3], space, sizes, true);
        kernel.views[1] = case.tensor(F32, &kernel.shapes()[1], &[]);
        check_convolution(case, kernel);
    }
}

#[test]
fn sums_that_round_stay_accurate() {
    for (role, size) in ROLES.into_iter().flat_map(|role| [(role, 2), (role, 3)]) {
        let mut case = Case::new(0);
        let kernel = convolution(&mut case, role, plane(14, size, 1, 1), [2, 1, 128, 32], true);
        // Images that are all positive, as after a ReLU, and sums of about one.
        let scales = [1.0, 0.02, 0.05];
        for ((view, shape), scale) in kernel.views.iter().zip(kernel.shapes()).zip(scales) {
            for index in positions(&shape) {
                let x = case.rng.below(1 << 24) as f64 / f64::from(1 << 23);
                case.memory.set(
                    view,
                    &index,
                    Scalar::Float(scale * x - scale * f64::from(scale < 1.0)),
                );
            }
        }
        check_convolution(case, kernel);
    }
}

#[test]
fn convolutions_beyond_one_block() {
    let far = axis(9, 3, 1 << 40, 1 << 40, [1 << 40, 1 << 41]);
    let cases = [
        (plane(33, 3, 1, 1), [2, 1, 3, 20]),
        (plane(70, 5, 2, 2), [1, 1, 2, 3]),
        (plane(4, 3, 1, 1), [1, 1, 128, 130]),
        (plane(17, 1, 1, 0), [2, 1, 128, 64]),
        (plane(9, 1, 2, 0), [3, 2, 64, 16]),
        (plane(24, 3, 1, 1), [2, 80, 1, 1]),
        (plane(37, 5, 2, 3), [1, 16, 1, 1]),
        ([axis(4, 2, 1, 3, [2, 1]); 3], [2, 32, 1, 1]),
        (plane(24, 3, 2, 1), [4, 20, 2, 2]),
        (plane(3, 2, 1, 0), [400, 40, 5, 5]),
        ([Space::POINT, Space::POINT, axis(40_000, 3, 1, 2, [2, 0])], [1, 1, 1, 2]),
        ([Space::POINT, far, far], [2, 1, 3, 4]),
    ];
    for (seed, (space, sizes)) in (0..).zip(cases) {
        for role in ROLES {
            for is_dense in [true, false] {
                let mut case = Case::new(seed);
                let kernel = convolution(&mut case, role, space, sizes, is_dense);
                check_convolution(case, kernel);
            }
        }
    }
}

fn pool(case: &mut Case, seed: usize, is_gradient: bool) -> Pool {
    let rng = &mut case.rng;
    let (space, batch) = (random_space(rng), rng.pick(&[0, 1, 1, 1, 2, 2, 5]));
    let channels = rng.pick(&[0, 1, 2, 3, 8, 16, 21, 32, 150]);
    let [input, pooled] = [(); 2].map(|()| case.dense(F32, &[]));
    let pool = Pool { reduction: REDUCTIONS[seed % 3], batch, space, channels, input, pooled };
    let ([input, pooled], is_dense) = (pool.shapes(), seed.is_multiple_of(2));
    let pool = Pool {
        input: tensor(case, &input, is_dense, false),
        pooled: tensor(case, &pooled, is_dense, !is_gradient),
        ..pool
    };
    // Ties, and values that a comparison could get wrong.
    let odd = [0.0, 0.0, 0.0, 2.0, 2.0, -2.0, -2.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    for index in positions(&input) {
        if let Some(&value) = odd.get(case.rng.below(3 * odd.len())) {
            case.memory.set(&pool.input, &index, Scalar::Float(value));
        }
    }
    pool
}

/// The indices of the input's elements in each window, by its index.
fn members(pool: &Pool) -> HashMap<Vec<usize>, Vec<Vec<usize>>> {
    let mut members: HashMap<_, _> =
        positions(&pool.shapes()[1]).map(|at| (at, Vec::new())).collect();
    for [window, _, element] in overlaps(&pool.space) {
        for outer in positions(&[pool.batch, pool.channels]) {
            let index = |position: Position| [&outer[..1], &position, &outer[1..]].concat();
            members.get_mut(&index(window)).unwrap().push(index(element));
        }
    }
    members
}

#[test]
fn random_pools() {
    for seed in 0..150 {
        let mut case = Case::new(seed as u64);
        let pool = pool(&mut case, seed, false);
        let (members, reduction) = (members(&pool), pool.reduction);
        case.expect(&pool.pooled, &pool.shapes()[1], |memory, index| {
            let elements = members[index].iter().map(|index| memory.get(&pool.input, index));
            elements.fold(reduction.identity(F32), |total, x| reduction.binary().eval(total, x))
        });
        case.check(&pool_call(&pool, None), 0.0);
    }
}

#[test]
fn the_first_extreme_of_a_window_gets_its_gradient() {
    for seed in 0..150 {
        let mut case = Case::new(seed as u64);
        let pool = pool(&mut case, seed, true);
        let [shape, _] = pool.shapes();
        let input_grad = tensor(&mut case, &shape, seed.is_multiple_of(2), true);
        let mut sums = vec![0.0; shape.iter().product()];
        for (window, mut members) in members(&pool) {
            if pool.reduction != Reduction::Sum {
                let sign = if pool.reduction == Reduction::Max { -1.0 } else { 1.0 };
                let rank = |index: &[usize]| {
                    let x = sign * case.memory.float(&pool.input, index);
                    if x.is_nan() { (0, 0.0) } else { (1, x) }
                };
                members.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap());
                members.truncate(1);
            }
            let grad = case.memory.float(&pool.pooled, &window);
            members.iter().for_each(|index| sums[flat(&shape, index)] += grad);
        }
        case.expect(&input_grad, &shape, |_, index| Scalar::Float(sums[flat(&shape, index)]));
        case.check(&pool_call(&pool, Some(&input_grad)), 0.0);
    }
}

#[test]
fn running_allocates_nothing() {
    let mut case = Case::new(0);
    let convolve = |role| convolution(&mut case, role, plane(30, 3, 2, 1), [9, 2, 5, 20], true);
    let mut kernels = Vec::from(ROLES.map(convolve).map(|kernel| convolution_call(&kernel).into()));
    for seed in 0..10 {
        let pool = pool(&mut case, seed, false);
        let input_grad = case.dense(F32, &pool.shapes()[0]);
        kernels.push(pool_call(&pool, None));
        kernels.push(pool_call(&pool, Some(&input_grad)));
    }
    kernels.into_iter().for_each(|kernel| assert_allocates_nothing(&case.program(kernel)));
}

#[test]
fn ill_formed_convolutions_are_refused() {
    type Damage = fn(&mut Convolution);
    fn filter(kernel: &Convolution) -> Operand {
        operand(&kernel.views[1], &kernel.shapes()[1])
    }
    let damages: [(&str, Damage); 11] = [
        ("unlike the output", |k| k.epilogue.residual = Some(filter(k))),
        ("unlike the channels", |k| k.epilogue.bias = Some(filter(k))),
        ("cannot have an epilogue", |k| (k.result, k.epilogue.floor) = (Role::Input, Some(0.0))),
        ("windows, not", |k| k.space[2].windows -= 1),
        ("cannot be zero", |k| k.space[2].window_axis.stride = 0),
        ("cannot be zero", |k| k.space[0].window_axis.dilation = 0),
        ("its steps at most", |k| k.space[0].window_axis.stride = usize::MAX),
        ("do not mix", |k| k.views[0].dtype = DType::I32),
        ("no kernel takes", |k| k.views[0].dtype = DType::BF16),
        ("leaves its", |k| k.batch += 100),
        ("more than once", |k| k.views[2].strides[3] = 0),
    ];
    for (reason, damage) in damages {
        let mut case = Case::new(0);
        let mut kernel = convolution(&mut case, Role::Output, plane(4, 3, 1, 1), [2; 4], true);
        kernel.epilogue = Epilogue::default();
        damage(&mut kernel);
        let program = case.program(convolution_call(&kernel).into());
        let error =
            Cpu::open(InstructionSet::chosen().unwrap(), 1).unwrap().load(0, &program).unwrap_err();
        assert!(error.to_string().contains(reason), "{error} does not say {reason:?}");
    }
}
