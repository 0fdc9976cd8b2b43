//! Transfers that run beside kernels, and transfers that are very large.

use hetr::optim::{AdamW, Optimizer};
use hetr::{Device, Graph, Launcher, Transformer};

use crate::common::*;
use crate::gpt::{SMALL, Size, gpt};
use crate::strategies::{batch, plan, split, train};

on_both_launchers!(every_strategy_trains_as_one_device_does);
fn every_strategy_trains_as_one_device_does(launcher: Launcher) {
    let expected = train(&Transformer::new());
    for builder in [
        split(launcher, 3, "data"),
        split(launcher, 3, "fsdp"),
        split(launcher, 8, "data=2,tensor=2,pipeline=2"),
        split(launcher, 2, "zero1").micro_batches(2),
    ] {
        let actual = train(&builder.clone().overlap(true).build().unwrap());
        assert!(is_close(&actual, &expected, 1e-5), "{builder:?}: {:?}", &actual[..4]);
    }
}

#[test]
fn a_pair_gets_the_same_bits_either_way() {
    let [apart, beside] = [false, true]
        .map(|on| train(&split(Launcher::Threads, 2, "data").overlap(on).build().unwrap()));
    assert_eq!(apart, beside);
}

#[test]
fn gradients_leave_in_a_few_buckets_while_the_backward_pass_goes_on() {
    let (g, folder, size) =
        (Graph::new(), tempfile::tempdir().unwrap(), Size { context: 4, ..SMALL });
    let (model, path, x) = (gpt(&g, size), folder.path().join("trace.json"), batch(2, size, 1));
    let hetr = split(Launcher::Threads, 2, "data").overlap(true).trace(&path).build().unwrap();
    let step = hetr.computation([AdamW::new(0.01).minimize(model.loss())]).unwrap();
    step.run([model.tokens.feed(&x), model.targets.feed(&x)]).unwrap();
    let kernels = step.profile([model.tokens.feed(&x), model.targets.feed(&x)], 1).unwrap().kernels;
    let count = |name: &str| {
        let own = kernels.iter().filter(|time| time.device == Device::cpu(0));
        own.filter(|time| time.kernel.starts_with(name)).map(|time| time.count).sum::<usize>()
    };
    // There are 69 gradients, of 13 MB together.
    assert!((8..=18).contains(&count("all-reduce")), "{kernels:?}");

    // Until the last product of the backward pass, no kernel has waited for a transfer.
    let events = crate::trace::events(&path, "cpu:0");
    let call = events.rsplit(|event| event.name.contains("index check")).next().unwrap();
    let last = call.iter().rposition(|event| event.name.starts_with("matmul")).unwrap();
    assert!(call[..last].iter().all(|event| event.is_beside || event.category == "compute"));
    assert!(call.iter().any(|event| event.is_beside));
}

#[test]
fn sharded_state_pays_for_overlap_with_only_a_few_tensors() {
    let size = Size { layers: 12, ..SMALL };
    let largest = 4 * size.width * size.width * size_of::<f32>();
    for way in ["fsdp", "zero2"] {
        let [apart, beside] = [false, true].map(|on| {
            plan(split(Launcher::Threads, 4, way).overlap(on), size).unwrap().devices()[0]
                .peak_bytes
        });
        assert!(beside <= apart + 5 * largest, "{way}: {beside} against {apart}");
    }
}

/// With `HETR_SHARED_MEMORY=0` it goes through MPI.
#[test]
#[ignore = "needs --features mpi, and 9 GiB of memory"]
fn a_tensor_of_more_than_two_gibibytes_travels() {
    let (g, len) = (Graph::new(), (1 << 28) + 4099);
    let axis = g.axis("element", len);
    let counted = g.on(Device::cpu(0), || g.iota(axis) + g.variable_from("zero", g.scalar(0i64)));
    let [sum, strays] =
        g.on(Device::cpu(1), || [counted.sum(axis), (counted - g.iota(axis)).abs().max(axis)]);
    let hetr = transformer(Launcher::Mpi);
    let computation = hetr.computation([sum, strays]).unwrap();
    assert!(
        computation.plan().unwrap().transfers().iter().any(|transfer| transfer.bytes > 2 << 30)
    );
    let results = computation.run([]).unwrap();
    assert_eq!(results.scalar::<i64>(sum).unwrap(), (len * (len - 1) / 2) as i64);
    assert_eq!(results.scalar::<i64>(strays).unwrap(), 0);
}
