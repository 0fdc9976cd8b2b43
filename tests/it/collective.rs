//! `hetr::collective` on threads. `cluster::collective` runs the same [`SCENARIOS`] in processes.

use std::net::TcpListener;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use hetr::collective::{Group, GroupBuilder, Reduce};
use hetr::ndarray::{Array1, Array2, ArrayD, arr0, array, s};
use hetr::{Codec, Graph, Init, Number, Transformer, bf16, f16};

use crate::common::{array, assert_fails_with, noise};

/// Each holds for any number of workers, and leaves the group fit for the next.
pub const SCENARIOS: [fn(&Group); 10] = [
    acceptance,
    strided_views,
    narrow_and_integer_means,
    one_name_and_new_buffers,
    any_order_gives_the_same_bits,
    rows_are_gathered_scattered_and_swapped,
    joining,
    mistakes,
    codecs,
    crate::distributed_optimizer::uneven_batches,
];
const SHAPES: [&[usize]; 3] = [&[17], &[17, 17], &[17, 17, 17]];
const SECRET: &str = "not a secret at all";

#[test]
fn scenarios_hold_on_threads() {
    for (workers, servers) in [(1, 0), (2, 0), (3, 0), (4, 0), (1, 1), (2, 3), (4, 2)] {
        for partition in [1000, 1 << 20] {
            let builder = Group::builder().servers(servers).partition_bytes(partition);
            let places = builder.on_threads(workers, |group| {
                SCENARIOS.iter().for_each(|scenario| scenario(group));
                [group.rank(), group.size(), group.local_rank(), group.local_size()]
            });
            let expected = (0..workers).map(|rank| [rank, workers, rank, workers]);
            assert_eq!(places.unwrap(), Vec::from_iter(expected));
        }
    }
}

fn acceptance(group: &Group) {
    fn check<T: Number + std::fmt::Debug>(group: &Group, from: fn(f64) -> T, to: fn(T) -> f64) {
        for (shape, size) in SHAPES.map(|shape| (shape, group.size())) {
            let name = &format!("{}{shape:?}", T::DTYPE);
            let input = noise(shape, 1).mapv(|value| from(100.0 * value));
            let sum = group.push_pull(name, &input, Reduce::Sum).unwrap();
            assert_eq!(sum, input.mapv(|value| from(to(value) * size as f64)), "{name}");
            for root in 0..size {
                let filled = |rank: usize| ArrayD::from_elem(shape, from(rank as f64));
                let own = filled(group.rank());
                assert_eq!(group.broadcast(name, &own, root).unwrap(), filled(root));
            }
        }
    }
    check(group, |value| value as i32, f64::from);
    check(group, |value| value as i64, |value| value as f64);
    check(group, f16::from_f64, f64::from);
    check(group, bf16::from_f64, f64::from);
    check(group, |value| value as f32, f64::from);
    check(group, |value| value, |value| value);

    let (g, hetr, root) = (Graph::new(), Transformer::new(), group.size() - 1);
    let own = Init::Constant(if group.rank() == root { 7.0 } else { f64::NAN });
    let [a, b] = ["a", "b"].map(|name| g.variable::<f32>(name, g.axis("i", 3), own));
    group
        .broadcast_parameters(&hetr, if group.rank() == 0 { [a, b] } else { [b, a] }, root)
        .unwrap();
    assert!([a, b].iter().all(|&variable| hetr.get::<f32>(variable).unwrap().iter().eq(&[7.0; 3])));
}

/// 1 + 2 + .. + the number of workers.
fn triangle(group: &Group) -> f32 {
    (group.size() * (group.size() + 1) / 2) as f32
}

fn strided_views(group: &Group) {
    let (first, factor) = (array![[0f32, 1., 2.], [3., 4., 5.]], (group.rank() + 1) as f32);
    let mut own = &first * factor;
    let expected = array![[0f32, 3.], [1., 4.], [2., 5.]] * triangle(group);
    assert_eq!(group.push_pull("t", own.t(), Reduce::Sum).unwrap(), expected);
    let mut turned = own.clone();
    group.push_pull_in_place("t", turned.view_mut().reversed_axes(), Reduce::Sum).unwrap();
    assert_eq!(turned.t(), expected);
    group.broadcast_in_place("column", own.column_mut(1), 0).unwrap();
    assert_eq!(own, array![[0., 1., 2. * factor], [3. * factor, 4., 5. * factor]]);
}

fn narrow_and_integer_means(group: &Group) {
    let (rank, size) = (group.rank() as i64, group.size() as i64);
    let own = array![4 + 4 * rank, (1 << 53) + 1, -3 - rank, i64::MAX];
    let expected = array![2 + 2 * size, (1 << 53) + 1, (-5 - size) / 2, i64::MAX];
    assert_eq!(group.push_pull("i64", &own, Reduce::Mean).unwrap(), expected);
    let own = array![f16::from_f32(40000.0), f16::from_bits(1)];
    assert_eq!(group.push_pull("f16", &own, Reduce::Mean).unwrap(), own);
    assert_eq!(group.push_pull("scalar", &arr0(3u8), Reduce::Mean).unwrap(), arr0(3));
    assert!(group.push_pull("empty", &Array1::<f64>::zeros(0), Reduce::Mean).unwrap().is_empty());
}

fn one_name_and_new_buffers(group: &Group) {
    let (start, size) = (2.0 * group.rank() as f32, group.size() as f32);
    let handles = [1.0, 10.0].map(|scale| {
        group.start_push_pull("key", &(array![start + 1.0, start + 2.0] * scale), Reduce::Sum)
    });
    let [first, second] = handles;
    let (expected, mut room) = (array![size * size, size * size + size], array![0.0, 0.0]);
    second.wait_into(&mut room).unwrap();
    assert_eq!(room, &expected * 10.0);
    assert_eq!(first.wait().unwrap(), expected);
    let longer = group.push_pull("key", &array![1f32, 2., 3.], Reduce::Sum);
    assert_fails_with(longer, &["\"key\"", "f32[3]", "f32[2]"]);
}

fn any_order_gives_the_same_bits(group: &Group) {
    let lengths = [1, 70_001, 3, 0, 255, 9000, 12];
    let term = |at: usize, rank: usize| {
        noise(&[lengths[at]], (at * 9 + rank) as u64).mapv(|value| value.powi(9) as f32)
    };
    let mut order = Vec::from_iter(0..lengths.len());
    fastrand::Rng::with_seed(group.rank() as u64).shuffle(&mut order);
    let start = |&at: &usize| {
        group.declare(&at.to_string(), at as i32 % 3, Codec::None).unwrap();
        (at, group.start_push_pull(&at.to_string(), &term(at, group.rank()), Reduce::Sum))
    };
    let handles = Vec::from_iter(order.iter().map(start));
    drop(group.start_push_pull("unwanted", &array![1], Reduce::Sum));
    // They finish while no one waits.
    while group.rank().is_multiple_of(2) && !handles.iter().all(|(_, handle)| handle.is_done()) {
        thread::sleep(Duration::from_millis(1));
    }
    for (at, handle) in handles {
        let in_order = (0..group.size()).map(|rank| term(at, rank)).reduce(|a, b| a + b);
        assert!(handle.wait().unwrap() == in_order.unwrap());
    }
    let large = |rank: usize| term(1, rank);
    assert!(group.broadcast("large", &large(group.rank()), 0).unwrap() == large(0));
}

fn rows_are_gathered_scattered_and_swapped(group: &Group) {
    let (rank, size) = (group.rank(), group.size());
    let block = |rows: usize, first: usize| array(&[rows, 3], (first as i32..).step_by(7));
    let flat = |blocks: Vec<ArrayD<i32>>| Vec::from_iter(blocks.into_iter().flatten());

    let gathered = group.all_gather("rows", &block(rank, 100 * rank)).unwrap();
    assert_eq!(gathered.shape(), [size * (size - 1) / 2, 3]);
    assert_eq!(flat(vec![gathered]), flat((0..size).map(|rank| block(rank, 100 * rank)).collect()));

    let terms = Array2::from_shape_fn((3, 2), |(row, column)| (2 * row + column) as f32);
    let own = group.reduce_scatter("rows", &(&terms * (rank + 1) as f32), Reduce::Sum).unwrap();
    let bounds = [&[0, 3][..], &[0, 2, 3], &[0, 1, 2, 3], &[0, 1, 2, 3, 3]][size - 1];
    assert_eq!(own, &terms.slice(s![bounds[rank]..bounds[rank + 1], ..]) * triangle(group));

    // Worker 1 gets nothing.
    let count = |from: usize, to: usize| if to == 1 { 0 } else { from + to + 1 };
    let part = |from: usize, to: usize| block(count(from, to), 1000 * from + 100 * to);
    let rows = Vec::from_iter((0..size).map(|to| count(rank, to)));
    let own = array(&[rows.iter().sum(), 3], (0..size).flat_map(|to| part(rank, to)));
    let (came, rows) = group.all_to_all("rows", &own, &rows).unwrap();
    assert_eq!(rows, Vec::from_iter((0..size).map(|from| count(from, rank))));
    assert_eq!(came.shape(), [rows.iter().sum(), 3]);
    assert_eq!(flat(vec![came]), flat((0..size).map(|from| part(from, rank)).collect()));
    group.barrier().unwrap();
}

fn joining(group: &Group) {
    let gradients: &[f32] = [&[2.0, 6.0][..], &[4.0], &[], &[]][group.rank()];
    let means = if group.size() > 1 { [3.0, 6.0] } else { [2.0, 6.0] };
    for len in [1, 20_000] {
        for (&gradient, mean) in gradients.iter().zip(means) {
            let own = Array1::from_elem(len, gradient);
            let result = group.push_pull(&format!("join {len}"), &own, Reduce::Mean).unwrap();
            assert!(result == Array1::from_elem(len, mean));
        }
        if group.rank() == 0 && group.size() > 1 {
            assert_eq!(group.all_gather("alone", &array![5]).unwrap(), array![5]);
            assert_fails_with(group.broadcast("alone", &array![5], 1), &["the root has joined"]);
        }
        assert_eq!(group.join().unwrap(), 0);
    }
}

fn mistakes(group: &Group) {
    fn sum<T: Number + Default>(group: &Group, name: &str, shape: &[usize]) -> hetr::Result<()> {
        group.push_pull(name, &ArrayD::<T>::default(shape), Reduce::Sum).map(drop)
    }
    assert_fails_with(group.broadcast("x", &array![1], 9), &["\"x\"", "(from 9)", "workers"]);
    assert_fails_with(group.all_gather("x", &arr0(1)), &["a scalar has no rows"]);
    assert_fails_with(group.all_to_all("x", &array![1], &[2]), &["divide all its rows"]);
    if group.size() == 1 {
        return;
    }
    let is_odd = group.rank() == 1;
    let either = |odd: &[usize], usual| sum::<f32>(group, "x", if is_odd { odd } else { usual });
    assert_fails_with(either(&[5], &[4]), &["\"x\"", "rank 0", "f32[4]", "rank 1", "f32[5]"]);
    assert_fails_with(either(&[3, 2], &[2, 3]), &["f32[2, 3]", "f32[3, 2]"]);
    let outcome = if is_odd { sum::<i32>(group, "x", &[4]) } else { either(&[], &[4]) };
    assert_fails_with(outcome, &["f32[4]", "i32[4]"]);
    for name in ["x", "y"] {
        let broadcast = || group.broadcast(name, &Array1::<f32>::zeros(4), 0).map(drop);
        let outcome = if is_odd { broadcast() } else { either(&[], &[4]) };
        assert_fails_with(outcome, &["push_pull (sum)", "broadcast (from 0)", "\"x\"", name]);
    }
    either(&[4], &[4]).unwrap();
}

fn codecs(group: &Group) {
    let codec = Codec::TwoBit { threshold: 0.5 };
    group.declare("two-bit", 0, codec).unwrap();
    for (pushed, pulled) in [(0.4f32, 0.0), (0.1, 1.0), (0.2, 0.0), (0.3, 1.0)] {
        let sum = group.push_pull("two-bit", &Array1::from_elem(601, pushed), Reduce::Sum);
        assert_eq!(sum.unwrap(), Array1::from_elem(601, pulled * 0.5 * group.size() as f32));
    }
    assert_fails_with(group.push_pull("two-bit", &array![1], Reduce::Sum), &["only f32"]);

    // What is left out arrives later, and all workers get the same bits.
    let term = |rank: usize| noise(&[300], rank as u64).mapv(|value| value as f32);
    let mean = (0..group.size()).map(term).reduce(|a, b| a + b).unwrap() / group.size() as f32;
    for name in ["fp16", "bf16", "one-bit", "two-bit:1", "topk:0.3", "randomk:0.5", "dither:4"] {
        group.declare(name, 0, name.parse().unwrap()).unwrap();
        let own = term(group.rank());
        let pulls = (0..150).map(|_| group.push_pull(name, &own, Reduce::Mean).unwrap());
        let total = pulls.reduce(|a, b| a + b).unwrap();
        assert_eq!(group.broadcast(name, &total, 0).unwrap(), total);
        let error = (total / 150.0 - &mean).abs().sum() / 300.0;
        assert!(error < 0.02, "{name}: {error}");
    }
}

#[test]
fn servers_and_codecs_lessen_what_a_worker_sends() {
    let pushed = |servers, codec| {
        let push = |group: &Group| {
            group.declare("x", 0, codec).unwrap();
            group.push_pull("x", &Array1::<f32>::ones(64_000), Reduce::Mean).unwrap();
            group.bytes_pushed()
        };
        Group::builder().servers(servers).on_threads(4, push).unwrap()
    };
    assert_eq!(pushed(0, Codec::None), [192_000; 4]);
    assert_eq!(pushed(2, Codec::None), [256_000; 4]);
    assert_eq!(pushed(2, Codec::TwoBit { threshold: 1.0 }), [16_000; 4]);
}

#[test]
fn a_worker_that_leaves_or_panics_is_named() {
    for (panics, saying) in [(false, "rank 1 has left"), (true, "rank 1 failed: it panicked")] {
        let errors = Mutex::new(Vec::new());
        let work = |group: &Group| {
            // It is open when rank 1 goes.
            let handle = group.start_push_pull("early", &array![1], Reduce::Sum);
            if group.rank() == 1 {
                return assert!(!panics);
            }
            assert!(handle.wait().is_ok_and(|sum| sum[0] == 3) || panics);
            let outcome = group.barrier();
            errors.lock().unwrap().push(outcome);
        };
        assert_eq!(catch_unwind(|| Group::builder().on_threads(3, work)).is_err(), panics);
        let errors = errors.into_inner().unwrap();
        assert_eq!(errors.len(), 2);
        errors.into_iter().for_each(|error| assert_fails_with(error, &["\"barrier\"", saying]));
    }
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn workers_suspend_and_resume_with_more_and_then_fewer() {
    let addresses = &[(); 3].map(|()| free_address());
    let worker = |ranks: [Option<usize>; 3]| {
        let mut builder = Group::builder().secret(SECRET);
        let mut is_new = true;
        for ((rank, size), address) in ranks.into_iter().zip([2, 3, 1]).zip(addresses) {
            let Some(rank) = rank else { continue };
            let group = builder.resume(address, rank, size).unwrap().unwrap();
            if std::mem::take(&mut is_new) {
                group.declare("x", 0, Codec::Bf16).unwrap();
            }
            let sum = group.push_pull("x", &array![257f32], Reduce::Sum).unwrap();
            assert_eq!(sum[0], 256.0 * size as f32);
            builder = group.suspend();
            assert_fails_with(builder.clone().resume(address, 0, 1), &["use another port"]);
        }
    };
    thread::scope(|scope| {
        for ranks in [[Some(0), Some(2), None], [Some(1), Some(0), Some(0)], [None, Some(1), None]]
        {
            scope.spawn(move || worker(ranks));
        }
    });
}

#[test]
fn ranks_that_cannot_form_a_group_say_why() {
    let meet = |address: &str, rank: usize, builder: GroupBuilder| builder.resume(address, rank, 2);
    let (address, builder) = (&free_address(), || Group::builder().secret(SECRET));
    thread::scope(|scope| {
        let first = scope.spawn(|| meet(address, 0, builder()).map(drop));
        let stranger = meet(address, 1, Group::builder().secret("another sixteen letters"));
        assert_fails_with(stranger, &["rank 1", "different secrets"]);
        let parts = ["rank 0 wants 0 servers", "rank 1 1 servers"];
        assert_fails_with(meet(address, 1, builder().servers(1)), &parts);
        assert_fails_with(first.join().unwrap(), &parts);
    });
    assert_fails_with(meet(address, 2, builder()), &["2 of 2 is no rank"]);
    assert_fails_with(meet(address, 0, Group::builder().secret("short")), &["16 characters"]);
    assert_fails_with(Group::builder().servers(1).init(), &["leave no worker"]);
    assert_fails_with(Group::builder().on_threads(0, |_| ()), &["has a worker"]);
    assert_fails_with(Group::builder().on_threads(1025, |_| ()), &["at most 1024"]);
    assert_fails_with(builder().resume("127.0.0.1:1", 1, 1025), &["at most 1024"]);
}
