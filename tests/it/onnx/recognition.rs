//! Composites that a model spells out.

use super::*;

/// Nodes with semicolons between them, on the inputs `x`, `k`, `v` and `mask`. `Op@1` works along
/// axis 1, and `Transpose` swaps the last two axes. All axes are equally long, so that a match along
/// the wrong one has the right shape.
fn spelled(dtype: i64, lines: &str) -> Onnx {
    let inputs = INPUTS.iter().fold(Onnx::new(18), |model, name| model.input(name, dtype, "3 3 3"));
    let numbers = [("zero", 0.0), ("half", 0.5), ("one", 1.0), ("two", 2.0), ("epsilon", 1e-5)];
    let numbers = numbers.into_iter().chain([("cubic", 0.044_715), ("linear", 0.797_884_6)]);
    let model = numbers.fold(inputs, |model, (name, value)| model.scalar(name, value));
    let model = model.ints("first", &[0]).ints("middle", &[1]).ints("last", &[-1]);
    let add = |model: Onnx, line: &str| match line.split_once('@') {
        Some((op, rest)) => {
            let axis = int("axis", rest[..1].parse().unwrap());
            model.node(&format!("{op}{}", &rest[1..]), &[axis])
        }
        None if line.contains("Transpose") => model.node(line, &[list("perm", &[0, 2, 1])]),
        None => model.node(line, &[]),
    };
    lines.split(';').map(str::trim).fold(model, add).output("y", dtype, "3 3 3")
}

const INPUTS: [&str; 4] = ["x", "k", "v", "mask"];

/// Checks that the plan of `y` has the op `composite` if and only if `is_found`, and that `y` and
/// its gradient are what they are if `inner` is a gradient's target, which keeps it spelled out.
#[track_caller]
fn assert_recognised(lines: &str, composite: &str, is_found: bool) {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (model, _folder) = import(&g, &spelled(F32, lines));
    let (y, arrays) = (model.outputs()[0].1, [1, 2, 3, 4].map(|seed| noise(&[3; 3], seed)));
    let arrays = arrays.map(|array| array.mapv(|element| element as f32));
    let loss = (y * y.tanh()).sum(y.axes());
    let [by_x, by_inner] = ["x", "inner"].map(|name| loss.gradient(g.tensor(name).unwrap()));
    let run = |outputs: &[Tensor]| {
        let step = hetr.computation(outputs.iter().copied()).unwrap();
        let feeds = INPUTS.iter().zip(&arrays).map(|(name, array)| Feed::new(name, array));
        let results = step.run(feeds).unwrap();
        let text = step.plan().unwrap().to_text();
        (Vec::from_iter(outputs.iter().map(|&output| values(&results, output))), text)
    };
    let ((actual, text), (expected, literal)) = (run(&[y, by_x]), run(&[y, by_x, by_inner]));
    let has_composite = |text: &str| text.contains(&format!("= {composite}"));
    assert_eq!((has_composite(&text), has_composite(&literal)), (is_found, false), "{text}");
    for (actual, expected) in actual.iter().zip(&expected) {
        assert!(is_close(actual, expected, 1e-4), "{actual:?} is not {expected:?}");
    }
    assert!(expected[2].iter().any(|&element| element != 0.0), "inner has no gradient");
}

#[test]
fn a_layer_norm_needs_one_axis_and_one_value() {
    let norm = |centre: &str, mean: &str, variance: &str| {
        format!(
            "t = Transpose x; mean = ReduceMean {centre} {mean}; inner = Sub x mean;
             square = Pow inner two; variance = ReduceMean square {variance};
             sum = Add epsilon variance; deviation = Sqrt sum; y = Div inner deviation"
        )
    };
    assert_recognised(&norm("x", "last", "last"), "layer_norm", true);
    assert_recognised(&norm("x", "middle", "middle"), "layer_norm", true);
    assert_recognised(&norm("x", "last", "middle"), "layer_norm", false);
    assert_recognised(&norm("t", "last", "last"), "layer_norm", false);
}

#[test]
fn a_gelu_needs_its_constants_and_one_value() {
    let gelu = |factor: &str, gated: &str| {
        format!(
            "t = Transpose x; a = Mul x {factor}; b = Mul a x; c = Mul x b; d = Add c x;
             e = Mul d linear; inner = Tanh e; f = Add inner one; h = Mul {gated} f; y = Mul h half"
        )
    };
    assert_recognised(&gelu("cubic", "x"), "gelu", true);
    assert_recognised(&gelu("half", "x"), "gelu", false);
    assert_recognised(&gelu("cubic", "t"), "gelu", false);
}

#[test]
fn a_softmax_divides_by_its_own_sum() {
    let sum = "inner = Exp x; sum = ReduceSum inner middle; moved = Transpose sum";
    assert_recognised(&format!("{sum}; y = Div inner sum"), "softmax", true);
    assert_recognised(&format!("{sum}; y = Div inner moved"), "softmax", false);
    assert_recognised("inner = LogSoftmax@0 x; y = Exp inner", "softmax", true);
}

#[test]
fn attention_sums_over_the_axis_of_its_softmax() {
    let scores = "t = Transpose k; q = Mul x half; inner = MatMul q t; scores = Div inner two";
    let per_key = "bias = ReduceMax mask middle; masked = Add bias scores; w = Softmax masked";
    for (rest, is_found) in [
        ("w = Softmax scores; y = MatMul w v", true),
        ("w = Softmax@1 scores; y = MatMul w v", false),
        ("w = Softmax@0 scores; y = MatMul w v", false),
        ("w = Softmax scores; u = Transpose w; y = MatMul u v", false),
        ("w = Softmax@1 scores; y = MatMul v w", true),
        (&format!("{per_key}; y = MatMul w v"), true),
        (&format!("{per_key}; nan = IsNaN w; safe = Where nan zero w; y = MatMul safe v"), true),
        ("masked = Add scores mask; w = Softmax masked; y = MatMul w v", true),
    ] {
        assert_recognised(&format!("{scores}; {rest}"), "attention", is_found);
    }
}

#[test]
fn the_casts_around_ops_on_16_bit_floats_hide_nothing() {
    let lines = "powers = Exp x; sum = ReduceSum powers last; q = Div powers sum;
                 scores = MatMul q k; bias = ReduceMax mask middle; masked = Add scores bias;
                 w = Softmax masked; y = MatMul w v";
    let (f16, bf16) = (10, 16);
    for dtype in [f16, bf16] {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let (model, _folder) = import(&g, &spelled(dtype, lines));
        let text = hetr.computation([model.outputs()[0].1]).unwrap().plan().unwrap().to_text();
        assert!(text.contains("= attention") && !text.contains("= exp"), "{text}");
    }
}
