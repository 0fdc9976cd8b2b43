//! The graph after each pass, for each kind of transfer.

use hetr::optim::{Optimizer, Sgd};
use hetr::passes::{AxesUpdate, Bound, Communication, DeviceAssign, Distributed};
use hetr::{Device, DeviceKind, Devices, Graph, Init, Shard, Tensor, Transformer};

fn after_each_pass(outputs: &[Tensor]) -> String {
    let assigned =
        DeviceAssign.run(&Bound::new(&Transformer::new(), outputs.to_vec(), &[]).unwrap());
    let connected = Communication.run(&assigned);
    let cloned = Distributed.run(&connected);
    let local = AxesUpdate.run(&cloned);
    let programs: String = local
        .split()
        .iter()
        .map(|program| format!("== program of {}\n{program}", program.device()))
        .collect();
    format!(
        "== DeviceAssign\n{assigned}== Communication\n{connected}\
         == Distributed\n{cloned}== AxesUpdate\n{local}{programs}"
    )
}

/// Snapshots `exp` on `from`, summed over the rows if asked, and then `neg` on `to`.
macro_rules! transfers {
    ($($name:ident: $kind:literal, $from:expr, $sums:literal, $to:expr;)*) => {$(
        #[test]
        fn $name() {
            let g = Graph::new();
            let (row, column) = (g.axis("row", 3), g.axis("column", 2));
            let x = g.input::<f32>("x", [row, column]);
            let made = g.on($from, || if $sums { x.sum(row) } else { x.exp() });
            let text = after_each_pass(&[g.on($to, || -made)]);
            assert!(text.contains(concat!("= ", $kind, " %")), "{text}");
            insta::assert_snapshot!(text);
        }
    )*};
}

fn pair(parallel: &str) -> Devices {
    Devices::cpu([1, 2]).parallel(parallel)
}

transfers! {
    send: "send", Devices::cpu([1]), false, Devices::cpu([0]);
    scatter: "scatter", Devices::cpu([0]), false, pair("row");
    scatter_with_an_empty_shard: "scatter", Devices::cpu([0]), false,
        Devices::cpu(0..3).parallel("column");
    gather: "gather", pair("row"), false, Devices::cpu([0]);
    broadcast: "broadcast", Devices::cpu([0]), false, Devices::cpu([1, 2]);
    all_reduce: "all-reduce", pair("row"), true, Devices::cpu([1, 2]);
    reduce: "reduce", pair("row"), true, Devices::cpu([0]);
    reduce_scatter: "reduce-scatter", pair("row"), true, pair("column");
    all_to_all: "all-to-all", pair("row"), false, pair("column");
    between_groups: "reshard", pair("row"), false,
        Devices::cpu([2, 3]).parallel("row").shares([1, 2]);
}

#[test]
fn all_gather_where_an_op_has_no_rule() {
    let g = Graph::new();
    let row = g.axis("row", 3);
    let x = g.input::<f32>("x", row);
    let y = g.on(pair("row"), || x.exp().softmax(row));
    insta::assert_snapshot!(after_each_pass(&[y]));
    let plan = Transformer::new().computation([y]).unwrap().plan().unwrap().to_string();
    assert!(
        plan.contains("gathered: 12 B for softmax at tests/it/passes.rs")
            && plan.contains("\"row\""),
        "{plan}"
    );
}

/// The scheduled training step of one linear layer.
fn linear_step(devices: Devices, micro_batches: usize) -> String {
    let g = Graph::new();
    let (batch, feature) = (g.axis("batch", 4), g.axis("feature", 2));
    let x = g.input::<f32>("x", [batch, feature]);
    let loss = g.on(devices.parallel(batch), || {
        g.micro_batches(batch, vec![1; micro_batches], || {
            x.dot(g.variable::<f32>("w", feature, Init::Zeros)).exp().sum(batch)
        })
    });
    Transformer::new()
        .computation([Sgd::new(0.5).momentum(0.5).minimize(loss)])
        .unwrap()
        .plan()
        .unwrap()
        .to_text()
}

#[test]
fn gradients_and_updates_follow_their_ops() {
    insta::assert_snapshot!(linear_step(Devices::cpu([1, 2]), 1));
}

#[test]
fn sharded_parameters_are_gathered_for_each_micro_batch() {
    insta::assert_snapshot!(linear_step(Devices::cpu([1, 2]).shard(Shard::Parameters), 2));
}

#[test]
fn hints_can_be_read_back_and_inner_scopes_win() {
    let g = Graph::new();
    let n = g.axis("n", 4);
    let x = g.input::<f32>("x", n);
    let (outer, inner) =
        g.on(Devices::cpu([1, 2]).parallel(n), || (x.exp(), g.on(Devices::gpu([10]), || x.sin())));
    let plain = outer + inner;
    let assigned = |hetr| DeviceAssign.run(&Bound::new(&hetr, [plain], &[]).unwrap());

    let graph = assigned(Transformer::new());
    let read = |op| {
        (
            graph.assignment(op).unwrap().device(),
            graph.assignment(op).unwrap().device_id(),
            graph.assignment(op).unwrap().transformer().join(" "),
        )
    };
    assert_eq!(read(plain), (DeviceKind::Cpu, vec![0], "cpu0".into()));
    assert_eq!(read(outer), (DeviceKind::Cpu, vec![1, 2], "cpu1 cpu2".into()));
    assert_eq!(read(inner), (DeviceKind::Gpu, vec![10], "gpu10".into()));
    assert_eq!(graph.transformers(), ["cpu0", "cpu1", "cpu2", "gpu10"]);

    let graph = assigned(Transformer::builder().default_device(Device::cpu(2)).build().unwrap());
    assert_eq!(graph.assignment(plain).unwrap().transformer(), ["cpu2"]);
    assert_eq!(graph.transformers(), ["cpu1", "cpu2", "gpu10"]);
}

#[test]
fn a_value_goes_to_each_destination_once_and_a_constant_never() {
    let g = Graph::new();
    let (x, two) = g.on(Devices::cpu([1]), || (g.input::<f32>("x", []), g.scalar(2f32)));
    let plan = Transformer::new().computation([x * two, x + x, x.exp()]).unwrap().plan().unwrap();
    assert_eq!(plan.transfers().len(), 1);
    assert_eq!(plan.devices()[1].sent, [(Device::cpu(0), 4)].into());
}

#[test]
fn one_hinted_weight_splits_its_whole_layer_through_a_reshape() {
    let g = Graph::new();
    let (n, head, depth) = (g.axis("n", 5), g.axis("head", 4), g.axis("depth", 3));
    let x = g.input::<f32>("x", n);
    let y = g.on(Devices::cpu(0..2), || {
        let up = g.on(Devices::cpu(0..2).parallel(head), || {
            g.variable::<f32>("up", [n, head, depth], Init::Xavier)
        });
        let flat = x.dot(up).flatten([head, depth], "flat");
        let hidden = (flat + g.variable::<f32>("bias", flat.axes(), Init::Zeros)).relu();
        hidden.dot(g.variable::<f32>("down", [flat.axes()[0], n], Init::Xavier))
    });
    let plan = Transformer::new().computation([y]).unwrap().plan().unwrap();
    assert_eq!(
        plan.transfers().iter().map(|transfer| transfer.kind).collect::<Vec<_>>(),
        ["all-reduce"]
    );
    assert_eq!(plan.devices()[0].variable_bytes, 4 * (60 + 12 + 60) / 2);
}

#[test]
fn one_members_program_is_the_same_when_made_alone() {
    let g = Graph::new();
    let n = g.axis("n", 7);
    let x = g.input::<f32>("x", n);
    let y = g.on(Devices::cpu(0..3).parallel(n), || x - x.mean(n)).exp();
    let connected =
        Communication.run(&DeviceAssign.run(&Bound::new(&Transformer::new(), [y], &[]).unwrap()));
    let alone = AxesUpdate.run(&Distributed.run_for(&connected, Device::cpu(1))).split();
    assert_eq!(alone.len(), 1);
    assert_eq!(
        alone[0].to_string(),
        AxesUpdate.run(&Distributed.run(&connected)).split()[1].to_string()
    );
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let compute = || {
        let g = Graph::new();
        let (a, b) = (g.axis("a", 2), g.axis("b", 1));
        let x = g.variable::<f64>("x", [a, b], Init::Constant(1.0));
        let end = g.on(Devices::cpu(0..2).parallel(a), || {
            g.recompute(|| {
                (0..2000)
                    .fold((0..2000).fold(x, |x, _| x.reshape([a, b])), |x, _| x * x)
                    .sum([a, b])
            })
        });
        crate::common::evaluate(&Transformer::new(), [end, end.gradient(x).min([a, b]).gt(0)])
    };
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    assert_eq!(small_stack.spawn(compute).unwrap().join().unwrap(), [[2.0], [1.0]]);
}

#[test]
fn an_update_is_read_back_where_its_variables_are_and_an_unused_op_nowhere() {
    let g = Graph::new();
    let [v, w] = [1, 3].map(|id| {
        g.on(Devices::cpu([id]), || g.variable::<f32>(&format!("w{id}"), [], Init::Zeros))
    });
    let (update, unused) = (Sgd::new(0.1).minimize(g.on(Devices::cpu([2]), || v * w)), -v);
    let plan = Transformer::new().computation([update]).unwrap().plan().unwrap();
    assert_eq!(plan.assignment(update).unwrap().device_id(), [1, 3]);
    assert_eq!(plan.assignment(unused), None);
}
