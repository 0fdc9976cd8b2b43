//! Quantized matmuls and convolutions, which run on their bytes.

use super::*;

const U8: i64 = 2;
const I8: i64 = 3;
const CHANNELS: i64 = 18;

fn bytes(name: &str, dtype: i64, shape: &[i64], byte: impl Fn(i64) -> i64) -> Message {
    header(name, dtype, shape)
        .bytes(9, Vec::from_iter((0..shape.iter().product()).map(|at| byte(at) as u8)))
}

/// A layer with weights of this shape, dtype and zero points, on an input that it quantizes.
fn layer(shape: &[i64], dtype: i64, zero: Option<i64>, input: &str) -> Onnx {
    let scales = Vec::from_iter((0..CHANNELS).map(|at| 1.0 / (64 << (at % 3)) as f32));
    (Onnx::new(18)
        .input("x", F32, input)
        .scalar("x_scale", 1.0 / 128.0)
        .scalar("y_scale", 1.0 / 16.0))
    .initializer(bytes("x_zero", U8, &[], |_| 131))
    .initializer(bytes("w", dtype, shape, |at| at * at * 37 + at))
    .initializer(bytes("w_zero", dtype, &[CHANNELS], |at| zero.unwrap_or(at * 15)))
    .initializer(floats("w_scale", &[CHANNELS], &scales))
    .nodes("levels = QuantizeLinear x x_scale x_zero; a = DequantizeLinear levels x_scale x_zero")
    .node("b = DequantizeLinear w w_scale w_zero", &[int("axis", i64::from(shape.len() == 2))])
}

/// The scales are powers of two and the sums small, so that floats give the exact answer too.
#[test]
fn every_form_runs_on_bytes_and_gives_the_sums_of_floats() {
    let padded = || vec![list("pads", &[1, 1, 1, 1])];
    let layers = [
        ("MatMul", vec![20, CHANNELS], "batch 7 20", Vec::new()),
        ("Conv", vec![CHANNELS, 6, 3, 3], "batch 6 5 7", padded()),
        (
            "Conv",
            vec![CHANNELS, 3, 3, 3],
            "batch 6 5 7",
            [padded(), vec![int("group", 2)]].concat(),
        ),
        (
            "Conv",
            vec![CHANNELS, 1, 3, 3],
            "batch 18 5 7",
            [padded(), vec![int("group", CHANNELS)]].concat(),
        ),
    ];
    let weights = [(I8, Some(0)), (U8, Some(128)), (U8, Some(77)), (U8, None), (I8, None)];
    for ((op, shape, input, attributes), (dtype, zero)) in
        layers.iter().flat_map(|layer| weights.map(|it| (layer, it)))
    {
        let x = pixels(&Vec::from_iter(input.split(' ').map(|len| len.parse().unwrap_or(3))));
        let answer = |line: &str, rest: &str, is_on_bytes: bool| {
            let model = layer(shape, dtype, zero, input).nodes("minus = Neg a; plain = Neg minus");
            let model = model
                .node(&line.replace("OP", op), attributes)
                .nodes(rest)
                .with(12, message().bytes(1, "y"));
            let g = Graph::new();
            let (model, _folder) = import(&g, &model);
            let (y, feeds) = (model.outputs()[0].1, || vec![Feed::new("x", &x)]);
            let hetr = Transformer::new();
            let step = hetr.computation([y]).unwrap();
            let profile = step.profile(feeds(), 1).unwrap();
            assert_eq!(profile.to_string().contains(" in u8"), is_on_bytes, "{line}: {profile}");
            for split in ["data", "tensor"] {
                let settings = builder(Launcher::Threads)
                    .devices(Devices::cpu(0..2))
                    .split(split.parse().unwrap());
                assert_same_as_reference(&settings.build().unwrap(), &[y], &[], 1, feeds);
            }
            values(&step.run(feeds()).unwrap(), y)
        };
        let quantize = "y = QuantizeLinear sums y_scale x_zero";
        let expected = answer("sums = OP plain b", "y = Identity sums", false);
        assert_eq!(answer("sums = OP a b", "y = Identity sums", true), expected);
        let levels = answer("sums = OP plain b", quantize, false);
        assert_eq!(answer("sums = OP a b", quantize, true), levels);
        let linear = "sums = QLinearOP levels x_scale x_zero w w_scale w_zero y_scale x_zero";
        assert_eq!(answer(linear, "y = Identity sums", true), levels);

        let integers = answer("sums = OPInteger levels w x_zero w_zero", "y = Identity sums", true);
        let per_channel = if *op == "Conv" { 5 * 7 } else { 1 };
        let scaled = |(at, sum): (usize, &f64)| {
            sum / f64::from(128 * (64 << (at / per_channel % CHANNELS as usize % 3)))
        };
        assert_eq!(Vec::from_iter(integers.iter().enumerate().map(scaled)), expected);
    }
}
