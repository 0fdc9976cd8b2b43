//! A residual block as ONNX Runtime's tools save it, against the plain one. Each of their ops is
//! compared with ONNX Runtime by `scripts/onnx/extensions.py`.

use hetr::Builder;

use super::*;

const WIDTH: i64 = 64;

fn start(opset: i64) -> Onnx {
    let model = Onnx::new(opset).input("x", F32, "batch 5 64").output("y", F32, "batch 5 64");
    ["norm.weight", "norm.bias", "up.bias"].iter().fold(model, |it, name| it.weight(name, &[WIDTH]))
}

/// Weights `[output, input]` of four bits, with their scales for blocks of 32.
fn levels() -> (Vec<u8>, Vec<f32>) {
    let count = WIDTH * WIDTH;
    let levels = tokens(&[count as usize], 5, 16).iter().map(|&level| level as u8).collect();
    (levels, weights_of("scales", count as usize / 32).iter().map(|scale| scale / 16.0).collect())
}

fn with_floats(model: Onnx) -> Onnx {
    let (levels, scales) = levels();
    let weight = |at: usize| (f32::from(levels[at]) - 8.0) * scales[at / 32];
    let transposed = Vec::from_iter((0..levels.len()).map(|at| weight(at % 64 * 64 + at / 64)));
    model.initializer(floats("up.weight", &[WIDTH; 2], &transposed))
}

pub fn assert_saved_blocks_equal_the_plain_one(settings: impl Fn() -> Builder) {
    let normalise = "n = LayerNormalization x norm.weight norm.bias";
    let rest = "b = Add u up.bias; h = Gelu b; s = Add h x; y = LayerNormalization s norm.weight norm.bias";
    let plain = with_floats(start(21)).nodes(normalise).nodes("u = MatMul n up.weight").nodes(rest);
    let fused = with_floats(start(14))
        .nodes(normalise)
        .nodes("u = com.microsoft:FusedMatMul n up.weight; h = com.microsoft:BiasGelu u up.bias");
    let skip = "y = com.microsoft:SkipLayerNormalization h x norm.weight norm.bias";
    let fused = fused.node(skip, &[float("epsilon", 1e-5)]);
    let (levels, scales) = levels();
    let bytes = Vec::from_iter(levels.chunks(2).map(|pair| pair[0] | pair[1] << 4));
    let sizes = [int("K", WIDTH), int("N", WIDTH), int("bits", 4), int("block_size", 32)];
    let quantized = (start(21).initializer(header("q", 2, &[WIDTH, 2, 16]).bytes(9, bytes)))
        .initializer(floats("scales", &[2 * WIDTH], &scales))
        .nodes(normalise)
        .node("u = com.microsoft:MatMulNBits n q scales", &sizes)
        .nodes(rest);

    for rows in [1, 7, 30] {
        let x = pixels(&[rows, 5, 64]);
        let expected = run(&plain, [Feed::new("x", &x)]).unwrap();
        for model in [&fused, &quantized] {
            let (g, hetr) = (Graph::new(), settings().build().unwrap());
            let (model, _folder) = import(&g, model);
            let y = model.outputs()[0].1;
            let results = hetr.computation([y]).unwrap().run([Feed::new("x", &x)]).unwrap();
            assert!(is_close(&values(&results, y), &expected, 1e-4));
        }
    }
}

#[test]
fn optimised_and_quantised_files_equal_the_plain_one_under_any_split() {
    for split in ["data", "tensor", "pipeline"] {
        let three = || Transformer::builder().devices(Devices::cpu(0..3));
        assert_saved_blocks_equal_the_plain_one(|| three().split(split.parse().unwrap()));
    }
}
