//! No file makes the importer panic. `HETR_MUTATIONS=100000` runs more, and `HETR_ONNX_CASES` may
//! name the folder of the standard's node tests, to mutate those too.

use std::fs;

use fastrand::Rng;
use hetr::data::Arrays;
use hetr::{DType, Error};

use super::*;

/// Imports a model and runs it on `given` inputs, or else on small numbers. Says whether it ran.
fn runs(bytes: &[u8], given: Option<&Arrays>, random: &mut Rng) -> bool {
    let (g, folder) = (Graph::new(), tempdir().unwrap());
    let path = folder.path().join("model.onnx");
    fs::write(&path, bytes).unwrap();
    let Ok(model) = Import::new(path).into_graph(&g) else { return false };
    let (mut inputs, open) = (Arrays::new(), random.usize(..6));
    for (name, input) in model.inputs().iter().filter(|_| given.is_none()) {
        let shape: Vec<_> = input.axes().iter().map(|axis| axis.len().unwrap_or(open)).collect();
        if shape.iter().product::<usize>() > 1 << 16 {
            return false;
        }
        let ints = ArrayD::from_shape_simple_fn(shape, || random.i64(-1..3));
        inputs = match input.dtype() {
            DType::Bool => inputs.with(name, &ints.mapv(|int| int > 0)),
            DType::I64 => inputs.with(name, &ints),
            _ => inputs.with(name, &ints.mapv(|int| int as f32)),
        };
    }
    let settings = Transformer::builder().memory(1 << 22).threads(1).split("data".parse().unwrap());
    let hetr = settings.devices(Devices::cpu(0..random.u32(1..3))).build().unwrap();
    let computation = hetr.computation(model.outputs().iter().map(|output| output.1));
    let outcome =
        computation.and_then(|computation| computation.run(given.unwrap_or(&inputs).feeds()));
    assert!(!matches!(outcome, Err(Error::Internal(_) | Error::Launch(_))), "{outcome:?}");
    outcome.is_ok()
}

/// The same, naming the bytes that cause a panic.
fn survives(bytes: &[u8], given: Option<&Arrays>, random: &mut Rng) -> bool {
    let attempt = std::panic::AssertUnwindSafe(|| runs(bytes, given, random));
    std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("b\"{}\"", bytes.escape_ascii()))
}

#[test]
fn no_mutation_causes_a_panic() {
    let mut samples = Vec::from([cnn(), block(causal_mask)].map(|model| (model.to_bytes(), None)));
    for case in
        std::env::var("HETR_ONNX_CASES").iter().flat_map(|folder| fs::read_dir(folder).unwrap())
    {
        let path = |name| case.as_ref().unwrap().path().join(name);
        samples
            .push((fs::read(path("model.onnx")).unwrap(), Arrays::read(path("inputs.npz")).ok()));
    }
    let (mut random, mut outcomes) = (Rng::with_seed(0), [0; 2]);
    for (bytes, inputs) in samples.iter().cycle().take(mutations()) {
        let bytes = mutated(bytes, &[0, 1, 2, 3, 4, 127, 255], &mut random);
        outcomes[usize::from(survives(&bytes, inputs.as_ref(), &mut random))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > mutations() / 100), "{outcomes:?}");
}

/// The ops in the manual's tables, as `domain:Op`. The head of a table names its domain.
fn documented_ops() -> Vec<String> {
    let manual = include_str!("../../../docs/reference/onnx-ops.md");
    let tables = manual.split("\n| Family | Ops").skip(1);
    let ops = tables.flat_map(|table| {
        let domain = table.lines().next().unwrap().split('`').nth(1).unwrap_or("");
        let rows = table.lines().skip(2).take_while(|line| line.starts_with('|'));
        let names = rows.flat_map(|row| row.split('|').nth(2).unwrap().split(','));
        names.map(move |name| format!("{domain}:{}", name.trim()))
    });
    ops.collect()
}

const NUMBERS: &str = "axis keepdims group blocksize k size to transA transB start end ceil_mode \
    count_include_pad num_groups batch_dims q_num_heads kv_num_heads num_heads is_causal layout p \
    rotary_embedding_dim interleaved antialias inverse onesided exclusive reverse block_size \
    training_mode dilation new_axis ignore_index num_scan_inputs left_window_size storage_order \
    K N bits groups channels_last n_targets targets n_supports hidden_size output_height do_rotary";
const LISTS: &str = "axes perm pads strides dilations kernel_shape split starts ends shape \
    output_shape output_padding value_ints scan_input_axes scan_output_axes qkv_hidden_sizes nodes_treeids \
    nodes_nodeids nodes_featureids classlabels_ints cats_int64s keys_int64s values_int64s \
    inputdimensions vectors_per_class";
const FLOAT_LISTS: &str = "coefficients intercepts offset support_vectors rho prob_a prob_b";
const TEXTS: &str = "mode=reflect mode=wrap mode=linear mode=cubic mode=CRD auto_pad=SAME_LOWER \
    reduction=mul reduction=max reduction=mean direction=bidirectional equation=ij,jk \
    equation=ii->i equation=...i,i... equation=ab,ab,b->ba \
    coordinate_transformation_mode=tf_crop_and_resize";

/// One node whose operands and attributes are drawn with no regard for its op.
fn random_model(op: &str, random: &mut Rng) -> Onnx {
    let number = |random: &mut Rng| match random.u8(..16) {
        0 => random.choice([i64::MIN, i64::MAX, 1 << 44, 1 << 19, -1 << 33, 17]).unwrap(),
        1..4 => random.i64(-3..6),
        _ => random.i64(0..3),
    };
    let (rank, usual, mut line) = (random.usize(..6), random.i64(1..4), format!(" = {op}"));
    let numbers = |random: &mut Rng| {
        let count = random.choice([0, 1, 1, rank, rank.max(2) - 2, 2 * rank.max(2) - 4, 2 * rank]);
        Vec::from_iter((0..count.unwrap()).map(|_| number(random)))
    };
    let mut model = Onnx::new(random.choice([7, 10, 12, 18, 29]).unwrap());
    for position in 0..random.choice([1, 1, 2, 2, 2, 3, 3, 4, 5, 9]).unwrap() {
        let (name, rank) =
            (format!("x{position}"), if random.bool() { rank } else { random.usize(..5) });
        let length = |_| if random.u8(..5) == 0 { random.i64(0..5) } else { usual }.to_string();
        let shape = (0..rank).map(length).collect::<Vec<_>>().join(" ");
        line += &format!(" {name}");
        model = match random.u8(..if position == 0 { 6 } else { 12 }) {
            0..4 => model.input(&name, F32, &shape),
            4 | 6 => model.input(&name, I64, &shape),
            5 => model.input(&name, BOOL, &shape),
            7 => model.initializer(ints(&name, &[], &[number(random)])),
            8 => model.nodes(&format!("{name} = SequenceConstruct x0 x0")),
            _ => model.ints(&name, &numbers(random)),
        };
    }
    let body = Onnx::new(18).input("a", F32, "").nodes("b = Neg a").output("b", F32, "");
    let mut attributes =
        Vec::from(["body", "then_branch", "else_branch"].map(|name| subgraph(name, body.clone())));
    let mut some =
        |all: &'static str| Vec::from_iter(all.split(' ').filter(|_| random.u8(..4) == 0));
    let [single, lists, reals, texts] = [NUMBERS, LISTS, FLOAT_LISTS, TEXTS].map(&mut some);
    let real = |name, all: Vec<i64>| writer::numbers(name, all.into_iter().map(|it| it as f32));
    attributes.extend(reals.iter().map(|name| real(name, numbers(random))));
    attributes.extend(single.iter().map(|name| int(name, number(random))));
    attributes.extend(lists.iter().map(|name| list(name, &numbers(random))));
    attributes.extend(
        texts.iter().filter_map(|pair| pair.split_once('=')).map(|(name, value)| text(name, value)),
    );
    let outputs = &["y", "y2", "y3", "y4"][..random.choice([1, 1, 1, 2, 4]).unwrap()];
    model.node(&(outputs.join(" ") + &line), &attributes).output("y", F32, "")
}

#[test]
fn no_node_causes_a_panic() {
    let (ops, mut random, mut outcomes) = (documented_ops(), Rng::with_seed(0), [0; 2]);
    for op in ops.iter().cycle().take(4 * mutations()) {
        let bytes = random_model(op, &mut random).to_bytes();
        outcomes[usize::from(survives(&bytes, None, &mut random))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > mutations() / 4), "{outcomes:?}");
}

#[test]
fn every_op_in_the_manual_is_known() {
    let add = |model: Onnx, op: String| model.nodes(&format!("{op}_ = {op} x"));
    let model = documented_ops().into_iter().chain(["Absent".into()]).fold(Onnx::new(21), add);
    let message = run(&model, []).unwrap_err().to_string();
    assert!(message.ends_with("not supported: Absent (node \"node_Absent_\")"), "{message}");
}
