//! The acceptance values of nGraph's HeTr. Where HeTr differs from one device, one device is right.

use hetr::ndarray::Ix2;
use hetr::optim::{Optimizer, Sgd};
use hetr::passes::{AxesUpdate, Bound, Communication, DeviceAssign, Distributed};
use hetr::{DeviceKind, Devices, Graph, Init, Launcher, Tensor, Transformer};

use crate::common::*;

fn programs(hetr: &Transformer, output: Tensor) -> Vec<String> {
    let connected = Communication.run(&DeviceAssign.run(&Bound::new(hetr, [output], &[]).unwrap()));
    AxesUpdate.run(&Distributed.run(&connected)).split().iter().map(ToString::to_string).collect()
}

on_both_launchers!(a_value_from_another_device_costs_one_send);
fn a_value_from_another_device_costs_one_send(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (x, y) = (g.on(Devices::cpu([1]), || g.input::<f32>("x", [])), g.input::<f32>("y", []));
    let sum = x + y;
    let computation = hetr.computation([sum]).unwrap();
    let plan = computation.plan().unwrap();
    assert_eq!(
        [x, y, sum].map(|op| plan.assignment(op).unwrap().transformer()),
        [["cpu1"], ["cpu0"], ["cpu0"]]
    );
    assert_eq!(
        (plan.assignment(sum).unwrap().device(), plan.assignment(sum).unwrap().device_id()),
        (DeviceKind::Cpu, vec![0])
    );
    assert_eq!(plan.transfers().iter().map(|transfer| transfer.kind).collect::<Vec<_>>(), ["send"]);
    assert_eq!(hetr.transformers(), ["cpu0", "cpu1"]);
    let results =
        computation.run([x.feed(&array(&[], [10f32])), y.feed(&array(&[], [20f32]))]).unwrap();
    assert_eq!(results.scalar::<f32>(sum).unwrap(), 30.0);
}

on_both_launchers!(scalars_on_a_group_are_added_once);
fn scalars_on_a_group_are_added_once(launcher: Launcher) {
    for members in [2, 4] {
        let g = Graph::new();
        let sum = g.on(Devices::cpu(0..members), || g.scalar(1f32) + g.scalar(2f32));
        assert_eq!(evaluate(&transformer(launcher), [sum]), [[3.0]]);
    }
}

on_both_launchers!(a_chain_over_three_devices_gives_each_link);
fn a_chain_over_three_devices_gives_each_link(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let x = g.input::<f32>("x", g.axis("n", 3));
    let first = g.on(Devices::cpu([1]), || x + 1);
    let second = g.on(Devices::cpu([2]), || first + 1);
    let third = g.on(Devices::cpu([3]), || second * 2);
    let results =
        hetr.computation([first, second, third]).unwrap().run([x.feed(&counting(&[3]))]).unwrap();
    assert_eq!(
        [first, second, third].map(|op| values(&results, op)),
        [[1., 2., 3.], [2., 3., 4.], [4., 6., 8.]]
    );
    assert_eq!(hetr.transformers(), ["cpu1", "cpu2", "cpu3"]);
}

on_both_launchers!(members_own_contiguous_blocks);
fn members_own_contiguous_blocks(launcher: Launcher) {
    let by_rows = [
        "[a=16, b=128]",
        "from [16, 0] : f32[a=16, b=128]",
        "from [32, 0] : f32[a=16",
        "from [48, 0] : f32[a=16",
    ];
    let by_last = ["f32[a=64, b=128, c=128]", "from [0, 0, 128] : f32[a=64, b=128, c=128]"];
    for (shape, parallel, blocks) in
        [(&[64, 128][..], "a", &by_rows[..]), (&[64, 128, 256], "c", &by_last)]
    {
        let (g, hetr) = (Graph::new(), transformer(launcher));
        let x = g.input::<f32>(
            "x",
            ["a", "b", "c"]
                .iter()
                .zip(shape)
                .map(|(name, &len)| g.axis(name, len))
                .collect::<Vec<_>>(),
        );
        let split = g.on(Devices::cpu(0..blocks.len() as u32).parallel(parallel), || x + 1);
        for (program, block) in programs(&hetr, split).iter().zip(blocks) {
            assert!(program.contains(block), "{block} is not in {program}");
        }
        let (gathered, fed) = (split - 2, counting(shape));
        let results = hetr.computation([gathered]).unwrap().run([x.feed(&fed)]).unwrap();
        assert!(results.get::<f32>(gathered).unwrap() == fed - 1.0);
    }
}

on_both_launchers!(products_are_the_undistributed_ones);
fn products_are_the_undistributed_ones(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (h, w, n, m) = (g.axis("h", 2), g.axis("w", 6), g.axis("n", 8), g.axis("m", 4));
    let [w1, x, w2] = [[2, 6], [6, 8], [4, 2]]
        .map(|shape| counting(&shape).into_dimensionality::<Ix2>().unwrap());
    let [first, input, second] = [("w1", &w1, [h, w]), ("x", &x, [w, n]), ("w2", &w2, [m, h])]
        .map(|(name, array, axes)| g.variable_from(name, g.constant(array, axes)));
    let inner = g.on(Devices::cpu(0..2).parallel(n), || first.dot(input));
    let outer = g.on(Devices::cpu(0..2).parallel(n), || second.dot(inner));
    let results = hetr.computation([inner, outer]).unwrap().run([]).unwrap();
    assert_eq!(results.get::<f32>(inner).unwrap(), w1.dot(&x).into_dyn());
    assert_eq!(results.get::<f32>(outer).unwrap(), w2.dot(&w1.dot(&x)).into_dyn());
}

on_both_launchers!(an_all_reduce_gives_the_mean);
fn an_all_reduce_gives_the_mean(launcher: Launcher) {
    for (members, value, expected) in [(2, 36.0, -35.0), (4, 25.0, -24.0)] {
        let g = Graph::new();
        let n = g.axis("n", members);
        let result = g.on(Devices::cpu(0..members as u32).parallel(n), || {
            1 - g.variable::<f32>("v", n, Init::Constant(value)).sum(n) / members as f64
        });
        assert_eq!(evaluate(&transformer(launcher), [result]), [[expected]]);
    }
}

on_both_launchers!(a_sum_is_the_true_sum_and_not_half);
fn a_sum_is_the_true_sum_and_not_half(launcher: Launcher) {
    let g = Graph::new();
    let n = g.axis("n", 8);
    let x = variable(&g, "x", &[n], (1..).map(|i| i as f32));
    let sum = g.on(Devices::cpu(0..2).parallel(n), || x.sum(n));
    assert_eq!(evaluate(&transformer(launcher), [sum + 0]), [[36.0]]);
}

on_both_launchers!(a_mean_of_squares_is_the_undistributed_one);
fn a_mean_of_squares_is_the_undistributed_one(launcher: Launcher) {
    let g = Graph::new();
    let axes = [g.axis("h", 4), g.axis("n", 8)];
    let x = variable(&g, "x", &axes, (0..).map(|i| i as f32));
    let mean = g.on(Devices::cpu(0..2).parallel("n"), || (x * x).mean(axes));
    let expected = 7.0 - (0..32).map(|i| f64::from(i * i)).sum::<f64>() / 32.0;
    assert_eq!(evaluate(&transformer(launcher), [g.scalar(7f32) - mean]), [[expected]]);
}

on_both_launchers!(an_mlp_has_the_one_device_losses);
fn an_mlp_has_the_one_device_losses(launcher: Launcher) {
    let losses = |members| {
        let g = Graph::new();
        let (batch, pixel, hidden, class) = (
            g.axis("batch", 128),
            g.axis("pixel", 784),
            g.axis("hidden", 100),
            g.axis("class", 10),
        );
        let (x, y) = (g.input::<f32>("x", [batch, pixel]), g.input::<i32>("y", batch));
        let loss = g.on(Devices::cpu(0..members).parallel(batch), || {
            let inner = x.dot(g.variable::<f32>("w1", [pixel, hidden], Init::Xavier)).relu();
            inner
                .dot(g.variable::<f32>("w2", [hidden, class], Init::Xavier))
                .cross_entropy(y, class)
                .mean(batch)
        });
        let hetr = transformer(launcher);
        let step = hetr.computation([loss, Sgd::new(0.1).momentum(0.9).minimize(loss)]).unwrap();
        let (images, labels) =
            (noise(&[128, 784], 1).mapv(|x| x as f32), array(&[128], (0..10).cycle()));
        (0..10)
            .map(|_| values(&step.run([x.feed(&images), y.feed(&labels)]).unwrap(), loss)[0])
            .collect::<Vec<_>>()
    };
    let (one, two) = (losses(1), losses(2));
    assert_close(&two, &one);
    assert!(one[9] < 0.5 * one[0], "{one:?}");
}
