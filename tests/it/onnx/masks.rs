//! Attention masks that a model spells out, and that plans hold as descriptions.

use super::*;

const HEAD_DIM: usize = 4;

/// `lines` make `mask` from the positions `row` and `column`, and from `real`, which is false for
/// padding. `Bool` and `Float` are casts.
fn attention(lines: &str) -> Onnx {
    let inputs = ["q", "k", "v"]
        .iter()
        .fold(Onnx::new(18), |model, name| model.input(name, F32, "batch 2 length 4"));
    let numbers = [
        ("zero", 0.0),
        ("one", 1.0),
        ("least", f32::MIN),
        ("low", -1e4),
        ("never", f32::NEG_INFINITY),
    ];
    let model = numbers.iter().fold(inputs, |model, (name, value)| model.scalar(name, *value));
    let integers = [("first", 0), ("step", 1), ("two", 2), ("five", 5)];
    let model = integers
        .iter()
        .fold(model, |model, (name, value)| model.initializer(ints(name, &[], &[*value])));
    let model = (model.input("flags", I64, "batch length").ints("down", &[1]).ints("across", &[0]).ints("middle", &[1, 2]))
        .nodes("shape = Shape q; length = Gather shape two; positions = Range first length step")
        .nodes("row = Unsqueeze positions down; column = Unsqueeze positions across; spread = Unsqueeze flags middle")
        .node("real = Cast spread", &[int("to", 9)]);
    let add = |model: Onnx, line: &str| match line.split_once("Float") {
        Some((name, operand)) => model.node(&format!("{name}Cast{operand}"), &[int("to", F32)]),
        None if line.contains("Concat") => model.node(line, &[int("axis", 0)]),
        None => model.node(line, &[]),
    };
    (lines.split(';').map(str::trim).fold(model, add))
        .node("keys = Transpose k", &[list("perm", &[0, 1, 3, 2])])
        .nodes("products = MatMul q keys; scores = Add products mask; weights = Softmax scores; y = MatMul weights v")
        .output("y", F32, "batch 2 length 4")
}

/// Each mask, and whether it has a description.
const MASKS: [(&str, bool); 15] = [
    ("past = LessOrEqual column row; mask = Where past zero least", true),
    ("past = LessOrEqual column row; seen = And past real; mask = Where seen zero least", true),
    ("past = LessOrEqual column row; seen = And past real; mask = Where seen zero never", true),
    (
        "future = Greater column row; padding = Not real; hidden = Or future padding; mask = Where hidden least zero",
        true,
    ),
    (
        "past = LessOrEqual column row; start = Sub row five; near = Greater column start; window = And past near; \
         seen = And window real; mask = Where seen zero least",
        true,
    ),
    (
        "behind = Sub row column; ahead = Sub column row; a = Less behind five; b = Less ahead two; near = And a b; \
         band = Where near zero never; padding = Where real zero low; mask = Add band padding",
        true,
    ),
    (
        "past = LessOrEqual column row; seen = And past real; ones = Float seen; hidden = Sub one ones; mask = Mul hidden least",
        true,
    ),
    ("any = GreaterOrEqual row first; seen = And any real; mask = Where seen zero low", true),
    (
        "past = LessOrEqual column row; padding = Where real zero least; mask = Where past padding least",
        true,
    ),
    (
        "behind = Sub row column; far = Abs behind; near = Less far five; seen = And near real; mask = Where seen zero least",
        true,
    ),
    (
        "side = Unsqueeze length across; square = Concat side side; ones = Expand one square; upper = Trilu ones; \
         hidden = Equal upper zero; padding = Where real zero never; mask = Where hidden never padding",
        true,
    ),
    // A query that sees only padding would weigh the keys that are hidden just once.
    (
        "past = LessOrEqual column row; a = Where past zero least; b = Where real zero least; mask = Add a b",
        false,
    ),
    // A query that sees only padding still tells the scores of all keys apart.
    ("past = LessOrEqual column row; seen = And past real; mask = Where seen zero low", false),
    (
        "a = Div row five; b = Div column five; same = Equal a b; mask = Where same zero least",
        false,
    ),
    ("behind = Sub row column; far = Abs behind; distance = Float far; mask = Neg distance", false),
];

#[test]
fn a_described_mask_gives_what_the_whole_one_does_even_to_queries_that_see_nothing() {
    const LENGTH: usize = 70;
    let shape = [3, 2, LENGTH, HEAD_DIM];
    let arrays = [1, 2, 3].map(|seed| noise(&shape, seed).mapv(|x| x as f32));
    // Padding at the end, at the start, and in the middle.
    let padded = [50..LENGTH, 0..9, 20..30];
    let flags =
        ArrayD::from_shape_fn(&[3, LENGTH][..], |at| i64::from(!padded[at[0]].contains(&at[1])));
    let feeds = || {
        ["q", "k", "v"]
            .iter()
            .zip(&arrays)
            .map(|(name, array)| Feed::new(name, array))
            .chain([Feed::new("flags", &flags)])
    };
    for (lines, _) in MASKS {
        let g = Graph::new();
        let (model, _folder) = import(&g, &attention(lines));
        let (y, scores) = (model.outputs()[0].1, g.tensor("scores").unwrap());
        let scores =
            values(&one_device().computation([scores]).unwrap().run(feeds()).unwrap(), scores);
        let v = arrays[2].as_slice().unwrap();
        let expected = scores.chunks(LENGTH).enumerate().flat_map(|(row, scores)| {
            let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let powers = Vec::from_iter(scores.iter().map(|score| (score - most).exp()));
            let value =
                |key: usize, at: usize| f64::from(v[(row / LENGTH * LENGTH + key) * HEAD_DIM + at]);
            let mean = |at| {
                (0..LENGTH).map(|key| powers[key] * value(key, at)).sum::<f64>()
                    / powers.iter().sum::<f64>()
            };
            Vec::from_iter((0..HEAD_DIM).map(mean))
        });
        let expected = Vec::from_iter(expected);
        let split = |count, way: &str| {
            builder(Launcher::Threads)
                .devices(Devices::cpu(0..count))
                .split(way.parse().unwrap())
                .build()
                .unwrap()
        };
        // Two devices divide the heads, and four do not divide the heads or the batch.
        for hetr in [one_device(), split(2, "data"), split(2, "sequence"), split(4, "sequence")] {
            let actual = values(&hetr.computation([y]).unwrap().run(feeds()).unwrap(), y);
            let agrees = |(a, b): (&f64, &f64)| (a - b).abs() < 2e-3 || a.is_nan() && b.is_nan();
            assert!(
                actual.len() == expected.len() && actual.iter().zip(&expected).all(agrees),
                "{lines}"
            );
        }
    }
}

#[test]
fn with_a_description_memory_is_linear_in_the_length() {
    const LENGTH: usize = 4000;
    for (lines, is_described) in MASKS {
        let g = Graph::new();
        let (model, _folder) = import(&g, &attention(lines));
        let y = model.outputs()[0].1;
        let gradient = (y * y).sum(y.axes()).gradient(g.tensor("k").unwrap());
        let hetr = Transformer::new();
        let step = hetr.computation([y, gradient]).unwrap();
        let plan = step.plan_for(&[("batch", 2), ("length", LENGTH)]).unwrap();
        assert_eq!(
            plan.devices()[0].peak_bytes < LENGTH * LENGTH / 4,
            is_described,
            "{lines}: {plan}"
        );
    }
}
