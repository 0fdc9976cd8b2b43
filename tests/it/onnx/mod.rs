//! Imported models, against the same models from the builder. What each op means is tested by
//! `scripts/onnx/conformance.py`.

pub mod detectors;
pub mod files;
mod fuzz;
pub mod loops;
mod masks;
mod placement;
mod quantized;
mod recognition;
pub mod tools;
mod training;
pub mod trees;
pub mod writer;
mod writing;

use hetr::ndarray::{ArrayD, arr0, arr1, array as literal};
use hetr::onnx::{Import, Model};
use hetr::optim::{Optimizer, Sgd};
use hetr::{Axis, Devices, Feed, Graph, Launcher, Reference, Tensor, Transformer, Window};
use tempfile::{TempDir, tempdir};
use writer::*;

use crate::common::*;

fn import<'g>(g: &'g Graph, model: &Onnx) -> (Model<'g>, TempDir) {
    let folder = tempdir().unwrap();
    (Import::new(model.save(&folder)).into_graph(g).unwrap(), folder)
}

fn names(tensors: &[Tensor]) -> Vec<String> {
    tensors.iter().map(|tensor| tensor.name()).collect()
}

fn weight<'g>(g: &'g Graph, name: &str, axes: &[Axis<'g>]) -> Tensor<'g> {
    variable(g, name, axes, weights_of(name, shape(axes).iter().product()))
}

fn pixels(shape: &[usize]) -> ArrayD<f32> {
    noise(shape, 1).mapv(|x| x as f32)
}

fn tokens(shape: &[usize], seed: u64, count: i64) -> ArrayD<i64> {
    noise(shape, seed).mapv(|x| ((x + 1.0) / 2.0 * count as f64) as i64)
}

/// The first output of a model, on one device.
fn run<'a>(model: &Onnx, feeds: impl IntoIterator<Item = Feed<'a>>) -> hetr::Result<Vec<f64>> {
    let (g, hetr, folder) = (Graph::new(), Transformer::new(), tempdir().unwrap());
    let output = Import::new(model.save(&folder)).into_graph(&g)?.outputs()[0].1;
    Ok(values(&hetr.computation([output])?.run(feeds)?, output))
}

fn built_cnn(g: &Graph) -> Tensor<'_> {
    let [batch, height, width] = ["batch", "height", "width"].map(|name| g.open_axis(name));
    let lengths = [("in", 2), ("a", 4), ("b", 6), ("class", 3)];
    let [input, a, b, class] = lengths.map(|(name, len)| g.axis(name, len));
    let x = g.input::<f32>("x", [batch, input, height, width]);
    let window = Window::new(height, 3).stride(2).and(Window::new(width, 3)).padding(1);
    let filter = weight(g, "conv.weight", &[&[a, input], &window.axes()[..]].concat());
    let c = x.convolve(filter, &window, input) + weight(g, "conv.bias", &[a]);
    let deviation = (constant(g, &[a], [0.5f32, 1.0, 2.0, 4.0]) + 1e-5).sqrt();
    let normal = (c - weight(g, "norm.running_mean", &[a]).freeze()) / deviation;
    let r = (normal * weight(g, "norm.weight", &[a]) + weight(g, "norm.bias", &[a])).relu();
    let m = r.max_pool(&Window::new([height, width], 2)).dot(weight(g, "mix.weight", &[b, a]));
    m.mean([height, width]).dot(weight(g, "head.weight", &[class, b]))
        + weight(g, "head.bias", &[class])
}

fn built_block(g: &Graph, is_causal: bool) -> Tensor<'_> {
    let (batch, position) = (g.open_axis("batch"), g.open_axis("position"));
    let lengths = [("word", 11), ("width", 12), ("head", 3), ("depth", 4), ("hidden", 18)];
    let [word, width, head, depth, hidden] = lengths.map(|(name, len)| g.axis(name, len));
    let key = position.renamed("key");
    let x = weight(g, "embedding.weight", &[word, width])
        .gather(word, g.input::<i64>("ids", [batch, position]));
    let padding = g.input::<f32>("padding", [batch, position]).rename(position, key);
    let normal = x.layer_norm(width, 1e-5);
    let [q, k, v] = ["q", "k", "v"]
        .map(|name| normal.dot(weight(g, &format!("{name}.weight"), &[width, head, depth])));
    let scores = (q * k.rename(position, key)).sum(depth) / 2;
    let masked = if is_causal {
        g.iota(key).le(g.iota(position)).select(scores, -1e30)
    } else {
        scores + padding
    };
    let mixed = (masked.softmax(key) * v.rename(position, key)).sum(key);
    let y = x + mixed.dot(weight(g, "out.weight", &[head, depth, width]));
    let h = y.dot(weight(g, "up.weight", &[width, hidden])) + weight(g, "up.bias", &[hidden]);
    h.gelu().dot(weight(g, "down.weight", &[hidden, word]))
}

/// The mean cross-entropy against a new input `labels`, and a step of descent.
fn training(logits: Tensor<'_>) -> [Tensor<'_>; 3] {
    let axes = logits.axes();
    let (&class, rows) = axes.split_last().unwrap();
    let loss = logits.cross_entropy(logits.graph().input::<i64>("labels", rows), class).mean(rows);
    [logits, loss, Sgd::new(0.05).minimize(loss)]
}

/// Takes a step on each set of feeds under each strategy, beside the reference on `built`.
fn assert_trains_alike<'a>(
    launcher: Launcher,
    model: &Onnx,
    built: Tensor,
    feeds: impl Fn(usize) -> Vec<Feed<'a>>,
) {
    let (g, built, mut reference) = (Graph::new(), training(built), Reference::new());
    let (model, _folder) = import(&g, model);
    let imported = training(model.outputs()[0].1);
    let expected = [0, 1, 0].map(|set| reference.run(built, feeds(set)).unwrap());
    for split in ["data", "tensor", "pipeline", "fsdp"] {
        let settings = builder(launcher).devices(Devices::cpu(0..3)).split(split.parse().unwrap());
        let hetr = settings.build().unwrap();
        let step = hetr.computation(imported).unwrap();
        for (set, expected) in [0, 1, 0].into_iter().zip(&expected) {
            let actual = step.run(feeds(set)).unwrap();
            for (actual, expected) in
                (0..2).map(|at| (values(&actual, imported[at]), values(expected, built[at])))
            {
                assert!(
                    is_close(&actual, &expected, 1e-4),
                    "{split}: {actual:?} is not {expected:?}"
                );
            }
        }
    }
}

on_both_launchers!(a_cnn_trains_like_the_built_one_under_every_strategy);
fn a_cnn_trains_like_the_built_one_under_every_strategy(launcher: Launcher) {
    let sets =
        [[5, 2, 8, 6], [1, 2, 5, 9]].map(|shape| (pixels(&shape), tokens(&shape[..1], 2, 3)));
    let feeds = |set: usize| vec![Feed::new("x", &sets[set].0), Feed::new("labels", &sets[set].1)];
    assert_trains_alike(launcher, &cnn(), built_cnn(&Graph::new()), feeds);
}

on_both_launchers!(a_transformer_trains_like_the_built_one_under_every_strategy);
fn a_transformer_trains_like_the_built_one_under_every_strategy(launcher: Launcher) {
    let hidden = |shape: &[usize]| pixels(shape).mapv(|x| if x > 0.4 { f32::MIN } else { x });
    let sets = [[5, 4], [1, 7]]
        .map(|shape| (tokens(&shape, 1, 11), hidden(&shape), tokens(&shape, 2, 11)));
    let feeds = |set: usize| {
        let (ids, padding, labels) = &sets[set];
        vec![Feed::new("ids", ids), Feed::new("padding", padding), Feed::new("labels", labels)]
    };
    assert_trains_alike(launcher, &block(padding_mask), built_block(&Graph::new(), false), feeds);
    assert_trains_alike(launcher, &block(causal_mask), built_block(&Graph::new(), true), feeds);
}

#[test]
fn only_weights_are_trained() {
    let g = Graph::new();
    let (model, _folder) = import(&g, &cnn());
    let layers = ["conv.weight", "conv.bias", "norm.weight", "norm.bias", "mix.weight"];
    assert_eq!(names(model.weights()), [&layers[..], &["head.weight", "head.bias"]].concat());
    assert_eq!(names(&model.outputs()[0].1.parameters()), names(model.weights()));
    assert!(g.tensor("norm.running_var").unwrap().is_variable());

    let model = Onnx::new(17)
        .input("x", F32, "1 2")
        .weight("onnx::MatMul_7", &[2, 2])
        .weight("onnx::Add_8", &[2]);
    let model = model.weight("token", &[2]).weight("out.bias", &[1]).weight("scale", &[1]);
    let copy =
        message().bytes(1, "token").bytes(2, "twin").bytes(3, "Identity_0").bytes(4, "Identity");
    let model = model.with(1, copy);
    let model =
        model.nodes("a = MatMul x onnx::MatMul_7; y = Sum a onnx::Add_8 token twin out.bias scale");
    let weights =
        |model: Onnx| names(import(&Graph::new(), &model.output("y", F32, "1 2")).0.weights());
    assert_eq!(weights(model.clone()), ["onnx::MatMul_7", "token", "out.bias", "twin"]);
    let mut from_pytorch = model.clone();
    from_pytorch.producer = "pytorch";
    assert_eq!(weights(from_pytorch), ["onnx::MatMul_7", "token", "out.bias", "scale", "twin"]);
    let signature =
        "b_token: BUFFER target='token' persistent=True\np_scale: PARAMETER target='scale'";
    let declared = model.metadata("pkg.torch.export.ExportedProgram.graph_signature", signature);
    assert_eq!(weights(declared.clone()), ["onnx::MatMul_7", "out.bias", "scale"]);
    let g = Graph::new();
    import(&g, &declared.output("y", F32, "1 2"));
    assert!(g.tensor("token").unwrap().is_variable(), "a buffer can be loaded");
}

/// The command trains the model on zeros with labels of class 0, and returns its status and stderr.
fn train(model: &Onnx, shape: &[usize], flags: &str) -> (bool, String) {
    let folder = tempfile::TempDir::new().unwrap();
    let (x, y) = (ArrayD::<f32>::zeros(shape), ArrayD::<i64>::zeros(&shape[..shape.len() - 1]));
    hetr::data::Arrays::new()
        .with("x", &x)
        .with("t", &y)
        .write(folder.path().join("d.npz"))
        .unwrap();
    let line =
        format!("--data d.npz --label t --loss cross-entropy --lr 0.1 --steps 1 -o w.npz {flags}");
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_hetr"));
    command.arg("train").arg(model.save(&folder)).args(line.split_whitespace());
    let output = command.current_dir(&folder).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn train_warns_of_folded_weights_and_does_not_guess_between_class_axes() {
    let model = |shape: &str, weight: &str| {
        let mut model = Onnx::new(17).input("x", F32, shape).weight(weight, &[3, 3]);
        model.producer = "pytorch";
        model.nodes(&format!("y = MatMul x {weight}")).output("y", F32, shape)
    };
    let (is_done, said) = train(&model("batch position 3", "onnx::MatMul_7"), &[2, 3, 3], "");
    assert!(is_done && said.contains("folded or merged weights (onnx::MatMul_7)"), "{said}");
    let file = tempfile::NamedTempFile::new().unwrap();
    let placed = format!("--placement {}", file.path().display());
    let (_, said_placed) = train(&model("batch 3", "val_7"), &[2, 3], &placed);
    assert!(said_placed.contains("renamed weights (val_7)") && !said.contains("renamed"));

    let square = model("batch 3 3", "fc.weight");
    let (is_done, said) = train(&square, &[2, 3, 3], "");
    assert!(!is_done && said.contains("--class-axis 1 or --class-axis -1"), "{said}");
    let (is_done, said) = train(&square, &[2, 3, 3], "--class-axis -1");
    assert!(is_done && said.contains("training fc.weight") && !said.contains("warning"), "{said}");
}

#[test]
fn a_value_from_inside_can_be_built_on_and_differentiated() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (model, _folder) = import(&g, &cnn());
    let (features, pooled) = (g.tensor("features").unwrap(), g.tensor("p").unwrap());
    assert_eq!(features.to_string(), "f32[batch=?, mix.weight.0=6]");
    assert_eq!(pooled.to_string(), "f32[batch=?, conv.weight.0=4, height=?, x.3=?]");

    // Each feature's gradient is the sum of the head's column.
    let logits = model.outputs()[0].1;
    let gradient = logits.sum(logits.axes()).gradient(features);
    let results =
        hetr.computation([gradient]).unwrap().run([Feed::new("x", &pixels(&[1, 2, 4, 4]))]);
    let head = weights_of("head.weight", 18);
    let sums: Vec<_> =
        (0..6).map(|at| f64::from(head[at] + head[6 + at] + head[12 + at])).collect();
    assert_close(&values(&results.unwrap(), gradient), &sums);

    let error = pooled - g.input::<f32>("target", pooled.axes());
    let (step, x) = (hetr.computation([error]).unwrap(), pixels(&[1, 2, 8, 6]));
    let run = |shape| step.run([Feed::new("x", &x), Feed::new("target", &pixels(shape))]);
    assert_eq!(run(&[1, 4, 2, 3]).unwrap().get::<f32>(error).unwrap().shape(), [1, 4, 2, 3]);
    assert_fails_with(run(&[1, 4, 2, 2]), &["target", "height=2, x.3=3]", "[1, 4, 2, 2]"]);
}

#[test]
fn an_input_may_decide_a_shape_and_declared_shapes_are_hints() {
    let model = Onnx::new(21).input("x", F32, "6").input("shape", I64, "2");
    let model = model.nodes("y = Reshape x shape; t = Transpose y").weight("w", &[2]);
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (model, _folder) = import(&g, &model.output("t", F32, "9 9").output("w", F32, "2"));
    let (t, w, x) = (model.outputs()[0].1, model.outputs()[1].1, counting(&[6]));
    let both = hetr.computation([t, w]).unwrap();
    let run = |shape| both.run([Feed::new("x", &x), Feed::new("shape", &arr1(shape))]);
    assert_eq!(
        run(&[2i64, 3]).unwrap().get::<f32>(t).unwrap(),
        literal![[0., 3.], [1., 4.], [2., 5.]].into_dyn()
    );
    assert_eq!(
        run(&[-1, 2]).unwrap().get::<f32>(t).unwrap(),
        literal![[0., 2., 4.], [1., 3., 5.]].into_dyn()
    );
    assert_fails_with(run(&[4, 2]), &["node_y", "[6] cannot become [4, 2]"]);
    assert!(both.plan().unwrap().to_string().contains("incomplete"));
    assert_close(
        &evaluate(&hetr, [w])[0],
        &Vec::from_iter(weights_of("w", 2).into_iter().map(f64::from)),
    );
    let built_on = hetr
        .computation([t + 1])
        .unwrap()
        .run([Feed::new("x", &x), Feed::new("shape", &arr1(&[2i64, 3]))]);
    assert_fails_with(built_on, &["\"t\" was taken to be", "f32[3, 2]"]);
    assert_fails_with(g.to_json(), &["imported"]);
}

on_both_launchers!(a_computed_value_may_decide_a_shape);
/// The sum of the positive elements of `x * w`, each repeated as often as there are such elements.
fn a_computed_value_may_decide_a_shape(launcher: Launcher) {
    let model = Onnx::new(21).input("x", F32, "batch").scalar("zero", 0.0).ints("first", &[0]);
    let model = model.initializer(floats("scale.weight", &[1], &[2.0])).nodes(
        "y = Mul x scale.weight; is_kept = Greater y zero; kept = Compress y is_kept;
         count = Shape kept; column = Unsqueeze kept first; twice = Concat count count;
         square = Expand column twice",
    );
    let model = model.node("total = ReduceSum square", &[int("keepdims", 0)]);
    let g = Graph::new();
    let (model, _folder) = import(&g, &model.output("total", F32, "").output("kept", F32, "?"));
    let (total, kept) = (model.outputs()[0].1, model.outputs()[1].1);
    let hetr = data_parallel(launcher).build().unwrap();
    let step = hetr.computation([total, kept, Sgd::new(0.5).minimize(total)]).unwrap();
    // The gradient is 2 * (1 + 3), which turns the weight from 2 to -2.
    let x = arr1(&[1f32, -5.0, 3.0]);
    for (sum, elements) in [(16.0, &[2.0, 6.0][..]), (10.0, &[10.0])] {
        assert_eq!(step.check([Feed::new("x", &x)], 1e-5), Ok(None));
        let results = step.run([Feed::new("x", &x)]).unwrap();
        assert_eq!((values(&results, total), &values(&results, kept)[..]), (vec![sum], elements));
    }
    let first = Reference::new().run([kept], [Feed::new("x", &x)]).unwrap();
    assert_eq!(values(&first, kept), [2.0, 6.0]);
}

#[test]
fn each_opset_has_its_own_meaning() {
    let x = ArrayD::<f32>::zeros(vec![1, 2, 2]);
    let softmax =
        |opset| Onnx::new(opset).input("x", F32, "1 2 2").node("y = Softmax x", &[int("axis", 1)]);
    for (opset, share) in [(11, 0.25), (13, 0.5)] {
        assert_close(
            &run(&softmax(opset).output("y", F32, ""), [Feed::new("x", &x)]).unwrap(),
            &[share; 4],
        );
    }
    let slice = [list("starts", &[1]), list("ends", &[9]), list("axes", &[0])];
    let old = Onnx::new(7).input("x", F32, "4").node("s = Slice x", &slice);
    let old = old
        .node("c = Clip s", &[float("max", 2.5)])
        .node("y = Pad c", &[list("pads", &[1, 0]), float("value", 7.0)]);
    assert_close(
        &run(&old.output("y", F32, ""), [Feed::new("x", &counting(&[4]))]).unwrap(),
        &[7.0, 1.0, 2.0, 2.5],
    );
}

#[test]
fn functions_branches_loops_and_sequences_work_together() {
    let by_reference = message().bytes(1, "alpha").int(20, 1).bytes(21, "slope");
    let branch = |name, line| subgraph(name, Onnx::new(21).nodes(line).output("z", F32, ""));
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("sum", F32, "2");
    let body = body.nodes("part = SequenceAt parts i; next = Add sum part");
    let model = Onnx::new(21)
        .function("Leak", &[node("t = Neg x", &[]), node("y = LeakyRelu t", &[by_reference])])
        .input("x", F32, "rows 2")
        .input("negate", BOOL, "")
        .initializer(floats("zeros", &[2], &[0.0; 2]))
        .node("b = local:Leak a", &[float("slope", 3.0)])
        .node("a = local:Leak x", &[float("slope", 0.5)])
        .node("parts = SplitToSequence a", &[int("keepdims", 0)])
        .nodes("count = SequenceLength parts")
        .node(
            "total = Loop count - zeros",
            &[subgraph("body", body.output("go", BOOL, "").output("next", F32, "2"))],
        )
        .node(
            "y = If negate",
            &[branch("then_branch", "z = Neg total"), branch("else_branch", "z = Identity b")],
        )
        .output("y", F32, "");
    let x = literal![[2f32, -1.0], [4.0, -2.0], [0.0, 8.0]];
    let run =
        |negate| run(&model, [Feed::new("x", &x), Feed::new("negate", &arr0(negate))]).unwrap();
    assert_close(&run(true), &[3.0, 1.0]);
    assert_close(&run(false), &[1.0, -3.0, 2.0, -6.0, 0.0, 4.0]);
}

#[test]
fn draws_are_new_in_each_call_and_the_same_under_any_placement() {
    let model = Onnx::new(21).input("x", F32, "batch").scalar("ratio", 0.25);
    let model =
        model.initializer(header("yes", BOOL, &[]).bytes(9, [1])).nodes("y = Dropout x ratio yes");
    let (g, ones) = (Graph::new(), ArrayD::<f32>::ones(vec![4000]));
    let drawing = || g.in_mode(hetr::Mode::Train, || import(&g, &model.output("y", F32, "batch")));
    let (model, _folder) = g.on(Devices::cpu(0..3).parallel("batch"), drawing);
    let (y, hetr) = (model.outputs()[0].1, Transformer::new());
    assert_same_as_reference(&hetr, &[y], &[], 2, || vec![Feed::new("x", &ones)]);
    let step = hetr.computation([y]).unwrap();
    let [first, second] = [(); 2].map(|()| values(&step.run([Feed::new("x", &ones)]).unwrap(), y));
    let dropped = first.iter().filter(|&&x| x == 0.0).count();
    assert!(first != second && (900..1100).contains(&dropped), "{dropped}");
    assert!((first.iter().sum::<f64>() * 0.75 - (4000 - dropped) as f64).abs() < 0.01);
}

#[test]
fn axes_with_a_placeholder_for_a_name_need_not_be_equal() {
    for name in ["-1", "*", "?", "None"] {
        let model = Onnx::new(21).input("x", F32, &format!("{name} {name}")).nodes("y = Neg x");
        let (model, x) = (model.output("y", F32, &format!("{name} {name}")), counting(&[2, 3]));
        assert_eq!(run(&model, [Feed::new("x", &x)]).unwrap(), [0., -1., -2., -3., -4., -5.]);
    }
}

#[test]
fn an_index_out_of_range_names_its_node() {
    let (ids, padding) = (literal![[3i64, -11, 11]], literal![[0f32, 0.0, 0.0]]);
    let refused =
        run(&block(padding_mask), [Feed::new("ids", &ids), Feed::new("padding", &padding)]);
    assert_fails_with(refused, &["node_x", "index 11", "embedding.weight.0"]);
}

#[test]
fn trained_weights_are_saved_under_their_names_and_the_file_stays_as_it_was() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (model, folder) = import(&g, &cnn());
    let (x, labels, bias) =
        (pixels(&[2, 2, 4, 4]), tokens(&[2], 1, 3), g.tensor("head.bias").unwrap());
    assert_eq!(hetr.get::<f32>(bias).unwrap().as_slice().unwrap(), weights_of("head.bias", 3));
    let step = hetr.computation(training(model.outputs()[0].1)).unwrap();
    step.run([Feed::new("x", &x), Feed::new("labels", &labels)]).unwrap();
    let path = folder.path().join("weights.safetensors");
    hetr.save(model.weights().iter().copied(), &path).unwrap();
    let saved = hetr::data::Arrays::read(path).unwrap();
    assert_eq!(saved.get::<f32>("head.bias").unwrap(), hetr.get::<f32>(bias).unwrap());
    assert_ne!(
        saved.get::<f32>("head.bias").unwrap().as_slice().unwrap(),
        weights_of("head.bias", 3)
    );
    assert_eq!(std::fs::read(folder.path().join("model.onnx")).unwrap(), cnn().to_bytes());
}

#[test]
fn a_negative_real_bin_has_the_phase_pi_under_an_exporters_atan2() {
    let model = Onnx::new(17).input("x", F32, "1 4 1").scalar("zero", 0.0);
    let model = model.node("z = DFT x", &[int("onesided", 1)]).nodes("is_up = Greater z zero");
    let model = model.node("y = Cast is_up", &[int("to", F32)]).output("y", F32, "");
    // The bins are -10, 2 + 2i and -2.
    let x = literal![[[-2f32], [-3.0], [-4.0], [-1.0]]];
    assert_eq!(run(&model, [Feed::new("x", &x)]).unwrap(), [0.0, 1.0, 1.0, 1.0, 0.0, 1.0]);
}
