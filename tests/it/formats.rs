//! Text, DOT and JSON.

use hetr::optim::{AdamW, Optimizer};
use hetr::{
    DType, Devices, Graph, GraphError, Init, Reference, Shard, Tensor, Transformer, Window,
};
use serde_json::Value;

use crate::common::*;

/// A graph with every kind of axis and hint that the format has, and most kinds of op.
fn everything() -> Graph {
    let g = Graph::with_seed(11);
    let (batch, width) = (g.open_axis("batch"), g.axis("width", 2));
    let (x, labels) = (g.input::<f32>("x", [batch, width]), g.input::<i32>("labels", batch));
    let devices = Devices::cpu(0..4)
        .mesh([("x", 2), ("y", 2)])
        .shares([3, 1])
        .split(batch, "x")
        .shard(Shard::State);
    let loss = g.on(devices, || {
        g.micro_batches(batch, [2, 1], || {
            let w = g.variable::<f32>("w", width, Init::Xavier);
            let h = g.recompute(|| {
                (x * w + g.uniform::<f32>([batch, width])).layer_norm(width, 0.1).softmax(width)
            });
            let h = h.causal_attention(h, x, batch, width).scatter_add(
                width,
                labels,
                h.gather(width, labels).detach(),
            );
            let flat = g.concat([h, h.slice(batch, 0..1)], batch).flatten([batch, width], "flat");
            let limit =
                constant(&g, &[g.axis("odd", 4)], [f32::NEG_INFINITY, 0.1, f32::NAN, f32::MAX]);
            let odd = limit
                .eq(limit)
                .select(limit.tanh(), g.scalar(true).cast(DType::F32))
                .sum(limit.axes());
            let window = Window::new(batch, 2).stride(1).padding(1);
            let filter = [window.axes(), vec![width, g.axis("feature", 3)]].concat();
            let filter = g.variable::<hetr::bf16>("filter", filter, Init::Normal(1.0)).freeze();
            let seen = g.variable::<u64>("seen", [], Init::Zeros);
            let image = h.dropout(0.25).convolve(filter.cast(DType::F32), &window, width);
            let image =
                image.max_pool(&window).cumulative_sum(batch).with_update(seen.assign(seen + 1));
            h.cross_entropy(labels, width).mean(batch) * odd
                + flat.dot(flat)
                + image.mean(image.axes())
        })
    });
    AdamW::new(0.1).minimize(loss.named("loss")).named("update");
    g
}

fn two_losses(g: &Graph, rows: usize) -> hetr::Result<[f32; 2]> {
    let find = |name| g.tensor(name).ok_or(hetr::Error::Closed);
    let (hetr, loss) = (Transformer::new(), find("loss")?);
    let step = hetr.computation([loss, find("update")?])?;
    let (x, labels) = (counting(&[rows, 2]), array(&[rows], (0..2).cycle()));
    let run = || step.run([find("x")?.feed(&x), find("labels")?.feed(&labels)])?.scalar(loss);
    Ok([run()?, run()?])
}

#[test]
fn json_round_trips_with_the_same_text_and_the_same_bits() {
    let g = everything();
    let json = g.to_json().unwrap();
    let loaded = Graph::from_json(&json).unwrap();
    assert_eq!((loaded.to_json().unwrap(), loaded.to_string()), (json.clone(), g.to_string()));
    assert_eq!(two_losses(&loaded, 5).unwrap(), two_losses(&g, 5).unwrap());

    let pretty =
        serde_json::to_string_pretty(&serde_json::from_str::<Value>(&json).unwrap()).unwrap();
    assert_eq!(
        Graph::from_json(&format!("\u{feff}{}\r\n", pretty.replace('\n', "\r\n")))
            .unwrap()
            .to_json()
            .unwrap(),
        json
    );
}

#[test]
fn the_stored_graph_of_version_1_opens_and_means_the_same() {
    let stored = Graph::from_json(include_str!("fixtures/graph-v1.json")).unwrap();
    let g = everything();
    let outputs = ["loss", "update"].map(|name| g.tensor(name).unwrap());
    let (mut reference, x, labels) = (Reference::new(), counting(&[3, 2]), array(&[3], [0, 1, 0]));
    let mut step = || {
        values(
            &reference
                .run(outputs, [hetr::Feed::new("x", &x), hetr::Feed::new("labels", &labels)])
                .unwrap(),
            outputs[0],
        )[0]
    };
    assert_close(&two_losses(&stored, 3).unwrap().map(f64::from), &[step(), step()]);
}

/// The ops that [`everything`] lacks, under names of their own.
fn other_ops(g: &Graph) -> Vec<Tensor<'_>> {
    let (row, key, depth) = (g.axis("row", 2), g.axis("key", 2), g.axis("depth", 3));
    let x = constant(g, &[row, depth], [0.5f32, -1.5, 2.25, 0.75, 3.0, -0.25]);
    let (y, keys) = (x.abs() + 1, x.rename(row, key));
    let (n, at) = (constant(g, &[row], [6, -3]), constant(g, &[key], [1i64, 0]));
    let window = Window::new(depth, 2).dilation(2).uneven_padding(1, 0);
    let all = [
        vec![-x, x.sign(), x.floor(), x.round(), y.sqrt(), x.exp(), x.exp_m1(), y.log()],
        vec![y.log_1p(), x.sin(), x.cos(), x.atan(), x.sigmoid(), x.gelu(), x.erf()],
        vec![x - y, x / y, x % y, y.pow(x), x.maximum(0.6), x.minimum(0.6), n & 5, n | 5, n ^ 5],
        vec![!x.ne(0.75), x.lt(0.75), x.le(0.75), x.gt(0.75), x.ge(0.75)],
        vec![x.max(depth), x.min(depth), x.argmax(depth), g.iota(depth), g.length(depth)],
        vec![x.pad(depth, 1, 2), x.transpose([depth, row]), x.average_pool(&window)],
        vec![x.scatter(row, at, keys), x.attention(y, y, row, depth)],
        vec![x.attention_at(g.iota(row), y, y, row, depth), g.normal::<f64>(row)],
        [DType::I8, DType::I16, DType::U8, DType::U16].map(|to| y.cast(to)).into(),
        [DType::U32, DType::F16].map(|to| y.cast(to)).into(),
    ];
    all.concat().into_iter().enumerate().map(|(at, op)| op.named(&format!("op{at}"))).collect()
}

#[test]
fn the_stored_ops_of_version_1_mean_the_same() {
    let g = Graph::new();
    let ops = other_ops(&g);
    let stored = Graph::from_json(include_str!("fixtures/graph-v1-ops.json")).unwrap();
    let read: Vec<_> = ops.iter().map(|op| stored.tensor(&op.name()).unwrap()).collect();
    let expected = Reference::new().run(ops.clone(), []).unwrap();
    let hetr = Transformer::new();
    let actual = hetr.computation(read.clone()).unwrap().run([]).unwrap();
    for (read, op) in read.into_iter().zip(ops) {
        assert_eq!(read.dtype(), op.dtype());
        assert_close(&values(&actual, read), &values(&expected, op));
    }
}

#[test]
fn damaged_json_is_refused_by_cause() {
    let json = everything().to_json().unwrap();
    let damaged = |from, to| Graph::from_json(&json.replacen(from, to, 1));
    assert_fails_with(
        Graph::from_json(&json[..json.len() / 2]),
        &["damaged graph JSON", "EOF", "line 1"],
    );
    assert_fails_with(Graph::from_json("[1, 2]"), &["damaged graph JSON"]);
    assert_fails_with(damaged("hetr-graph", "other"), &["its format is \"other\""]);
    assert_eq!(
        damaged("\"version\":1", "\"version\":2,\"new\":0").unwrap_err(),
        GraphError::Version { found: 2, supported: 1 }
    );
    assert_fails_with(damaged("\"softmax\":", "\"softmix\":"), &["unknown variant `softmix`"]);
    assert_fails_with(
        damaged("\"operands\":[]", "\"operands\":[7]"),
        &["op number 0", "does not come before"],
    );
    assert_fails_with(
        damaged("\"shape\":[4]", "\"shape\":[4000000000]"),
        &["4 values do not fill"],
    );
    assert_fails_with(damaged("\"axis\":\"batch", "\"axis\":\"Batch"), &["no axis \"Batch\""]);
    assert_fails_with(damaged("[\"batch\",", "[\"bach\","), &["devices number 0", "no axis"]);
    assert_fails_with(damaged("\"cpu:1\"", "\"cpu:0\""), &["does not fit 3 devices"]);
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Number(_) => vec![value],
        Value::Array(all) => all.iter_mut().flat_map(numbers).collect(),
        Value::Object(all) => all.values_mut().flat_map(numbers).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn no_wrong_number_in_json_causes_a_panic() {
    let json: Value = serde_json::from_str(&everything().to_json().unwrap()).unwrap();
    let places = 0..numbers(&mut json.clone()).len();
    let all = places.flat_map(|at| [0, 1, 2, 3, 9, u64::MAX].map(|with| (at, with)));
    // HETR_MUTATIONS=10000 tries them all.
    let cases = fastrand::Rng::with_seed(0).choose_multiple(all, mutations());
    let mut outcomes = [0; 2];
    for &(at, with) in &cases {
        let mut damaged = json.clone();
        *numbers(&mut damaged)[at] = with.into();
        let works = Graph::from_json(&damaged.to_string()).is_ok_and(|g| two_losses(&g, 3).is_ok());
        outcomes[usize::from(works)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > cases.len() / 10), "{outcomes:?}");
}

#[test]
fn no_mutation_of_json_causes_a_panic() {
    let (json, mut random) = (everything().to_json().unwrap(), fastrand::Rng::with_seed(0));
    let mut outcomes = [0; 2];
    for _ in 0..mutations() {
        let damaged = mutated(json.as_bytes(), b"0129-[]{}\",:@", &mut random);
        let graph = Graph::from_json(&String::from_utf8_lossy(&damaged));
        outcomes[usize::from(graph.is_ok_and(|g| two_losses(&g, 3).is_ok()))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}

#[test]
fn text_and_dot_show_names_as_text() {
    let g = Graph::new();
    let (batch, class) = (g.open_axis("batch"), g.axis("<b>class", 3));
    let x = g.input::<f32>("x\"]; evil [label=\"\\N &amp;", [batch, class]);
    g.on(Devices::cpu(0..2).parallel(batch), || {
        g.scope("head", || x.softmax(class) * g.variable::<f32>("w", class, Init::Zeros))
    });
    insta::assert_snapshot!(format!("{g}\n{}", g.to_dot()));
}

#[test]
fn a_program_whose_loops_nest_too_deeply_is_not_read() {
    use hetr_graph::program::{Kernel, Repeat};
    let is_read = |depth| {
        let wrap = |kernels, _| {
            let (rounds, reverse, condition, first_cursor, cursors) = Default::default();
            let repeat = Repeat { rounds, reverse, condition, first_cursor, cursors, kernels };
            vec![Kernel::Repeat(vec![repeat])]
        };
        let bytes = postcard::to_stdvec(&(0..depth).fold(Vec::new(), wrap)).unwrap();
        postcard::from_bytes::<Vec<Kernel>>(&bytes).is_ok()
    };
    assert_eq!([64, 65, 64].map(is_read), [true, false, true]);
}
