//! Writes ONNX files, with none of the importer's code.

use std::path::{Path, PathBuf};

use crate::common::noise;

pub const F32: i64 = 1;
pub const I64: i64 = 7;
pub const BOOL: i64 = 9;
pub const F16: i64 = 10;

/// A message in Protocol Buffers' wire format.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 128 {
            self.0.push(value as u8 | 128);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub fn float(self, field: u64, value: f32) -> Self {
        let mut message = self.varint(field << 3 | 5);
        message.0.extend(value.to_le_bytes());
        message
    }

    pub fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    pub fn each<T: AsRef<[u8]>>(self, field: u64, values: impl IntoIterator<Item = T>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }
}

pub fn message() -> Message {
    Message::default()
}

/// A tensor without its elements.
pub fn header(name: &str, dtype: i64, shape: &[i64]) -> Message {
    shape.iter().fold(message(), |message, &len| message.int(1, len)).int(2, dtype).bytes(8, name)
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    header(name, F32, shape).bytes(9, Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())))
}

pub fn ints(name: &str, shape: &[i64], values: &[i64]) -> Message {
    values.iter().fold(header(name, I64, shape), |message, &value| message.int(7, value))
}

/// Values that depend on the name and the count alone.
pub fn weights_of(name: &str, count: usize) -> Vec<f32> {
    noise(&[count], name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(31) ^ u64::from(byte)))
        .iter()
        .map(|&x| x as f32)
        .collect()
}

pub fn external(name: &str, shape: &[i64], location: &str, offset: usize) -> Message {
    let pair = |key: &str, value: &str| message().bytes(1, key).bytes(2, value);
    let place = [pair("location", location), pair("offset", &offset.to_string())];
    header(name, F32, shape).each(13, place).int(14, 1)
}

pub fn int(name: &str, value: i64) -> Message {
    message().bytes(1, name).int(3, value).int(20, 2)
}

pub fn list(name: &str, values: &[i64]) -> Message {
    values.iter().fold(message().bytes(1, name).int(20, 7), |message, &value| message.int(8, value))
}

pub fn float(name: &str, value: f32) -> Message {
    message().bytes(1, name).float(2, value).int(20, 1)
}

pub fn numbers(name: &str, values: impl Iterator<Item = f32>) -> Message {
    values.fold(message().bytes(1, name).int(20, 6), |message, value| message.float(7, value))
}

pub fn text(name: &str, value: &str) -> Message {
    message().bytes(1, name).bytes(4, value).int(20, 3)
}

pub fn subgraph(name: &str, graph: Onnx) -> Message {
    message().bytes(1, name).bytes(6, graph.graph).int(20, 5)
}

/// From `outputs = domain:Op inputs`. The node is called `node_` and its first output.
pub fn node(line: &str, attributes: &[Message]) -> Message {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let mut words = call.split(' ').map(|word| word.trim_matches('-'));
    let op = words.next().unwrap();
    let (domain, op) = op.split_once(':').unwrap_or(("", op));
    let name = format!("node_{}", outputs.split(' ').next().unwrap());
    let node = message().each(1, words).each(2, outputs.split(' ')).bytes(3, name);
    node.bytes(4, op).each(5, attributes).bytes(7, domain)
}

/// `shape` has lengths and names, and `?` for an axis that has neither.
fn value(name: &str, dtype: i64, shape: &str) -> Message {
    let dim = |word: &str| match word.parse() {
        Ok(len) => message().int(1, len),
        Err(_) if word == "?" => message(),
        Err(_) => message().bytes(2, word),
    };
    let shape = message().each(1, shape.split_whitespace().map(dim));
    let tensor = message().int(1, dtype).bytes(2, shape);
    message().bytes(1, name).bytes(2, message().bytes(1, tensor))
}

/// A model under construction.
#[derive(Clone)]
pub struct Onnx {
    graph: Message,
    functions: Vec<Message>,
    opset: i64,
    pub producer: &'static str,
}

impl Onnx {
    pub fn new(opset: i64) -> Self {
        Self { graph: message(), functions: Vec::new(), opset, producer: "" }
    }

    pub fn with(self, field: u64, part: Message) -> Self {
        Self { graph: self.graph.bytes(field, part), ..self }
    }

    pub fn input(self, name: &str, dtype: i64, shape: &str) -> Self {
        self.with(11, value(name, dtype, shape))
    }

    pub fn output(self, name: &str, dtype: i64, shape: &str) -> Self {
        self.with(12, value(name, dtype, shape))
    }

    pub fn initializer(self, tensor: Message) -> Self {
        self.with(5, tensor)
    }

    pub fn weight(self, name: &str, shape: &[i64]) -> Self {
        let values = weights_of(name, shape.iter().product::<i64>() as usize);
        self.initializer(floats(name, shape, &values))
    }

    pub fn scalar(self, name: &str, value: f32) -> Self {
        self.initializer(floats(name, &[], &[value]))
    }

    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.initializer(ints(name, &[values.len() as i64], values))
    }

    pub fn metadata(self, key: &str, value: &str) -> Self {
        self.with(16, message().bytes(1, key).bytes(2, value))
    }

    pub fn node(self, line: &str, attributes: &[Message]) -> Self {
        self.with(1, node(line, attributes))
    }

    /// Nodes without attributes, with semicolons between them.
    pub fn nodes(self, lines: &str) -> Self {
        lines.split(';').fold(self, |model, line| model.node(line.trim(), &[]))
    }

    /// A function of the domain `local` from `x` to `y`.
    pub fn function(mut self, name: &str, nodes: &[Message]) -> Self {
        let function = message().bytes(1, name).bytes(4, "x").bytes(5, "y").each(7, nodes);
        self.functions.push(function.bytes(10, "local"));
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let model = message().int(1, 10).bytes(2, self.producer).bytes(7, &self.graph);
        model.bytes(8, message().int(2, self.opset)).each(25, &self.functions).0
    }

    pub fn save(&self, folder: impl AsRef<Path>) -> PathBuf {
        let path = folder.as_ref().join("model.onnx");
        // A file that is mapped may be removed, but not rewritten.
        _ = std::fs::remove_file(&path);
        std::fs::write(&path, self.to_bytes()).unwrap();
        path
    }
}

/// Convolution, batch norm, pooling and a dense layer, on images of any size.
pub fn cnn() -> Onnx {
    Onnx::new(17)
        .input("x", F32, "batch 2 height ?")
        .weight("conv.weight", &[4, 2, 3, 3])
        .weight("conv.bias", &[4])
        .weight("norm.weight", &[4])
        .weight("norm.bias", &[4])
        .weight("norm.running_mean", &[4])
        .initializer(floats("norm.running_var", &[4], &[0.5, 1.0, 2.0, 4.0]))
        .weight("mix.weight", &[6, 4, 1, 1])
        .weight("head.weight", &[3, 6])
        .weight("head.bias", &[3])
        .node(
            "c = Conv x conv.weight conv.bias",
            &[list("pads", &[1; 4]), list("strides", &[2, 1])],
        )
        .nodes("n = BatchNormalization c norm.weight norm.bias norm.running_mean norm.running_var")
        .nodes("r = Relu n")
        .node("p = MaxPool r", &[list("kernel_shape", &[2, 2]), list("strides", &[2, 2])])
        .nodes("m = Conv p mix.weight; pooled = GlobalAveragePool m; features = Flatten pooled")
        .node("logits = Gemm features head.weight head.bias", &[int("transB", 1)])
        .output("logits", F32, "batch 3")
}

/// A block of a transformer, all spelled out as PyTorch's exporters do. `mask` makes `mask` from
/// `padding[batch, position]` or `length`.
pub fn block(mask: impl FnOnce(Onnx) -> Onnx) -> Onnx {
    let last = [list("axes", &[-1])];
    let model = Onnx::new(17)
        .input("ids", I64, "batch position")
        .input("padding", F32, "batch position")
        .weight("embedding.weight", &[11, 12])
        .weight("up.weight", &[12, 18])
        .weight("up.bias", &[18])
        .weight("down.weight", &[18, 11])
        .ints("heads", &[3, 4])
        .ints("rows", &[-1, 12])
        .ints("rest", &[-1])
        .initializer(ints("1", &[], &[1]))
        .nodes("x = Gather embedding.weight ids; size = Shape ids; length = Gather size 1");
    let numbers = [("two", 2.0), ("three", 3.0), ("half", 0.5), ("one", 1.0), ("epsilon", 1e-5)];
    let numbers = numbers.into_iter().chain([("cubic", 0.044715), ("linear", 0.797_884_6)]);
    let model = numbers.fold(model, |model, (name, value)| model.scalar(name, value));
    let model = mask(model)
        .node("mean = ReduceMean x", &last)
        .nodes("centred = Sub x mean; square = Pow centred two")
        .node("variance = ReduceMean square", &last)
        .nodes("sum = Add variance epsilon; deviation = Sqrt sum; normal = Div centred deviation")
        .node("by_head = Concat size heads", &[int("axis", 0)])
        .node("by_row = Concat size rest", &[int("axis", 0)]);
    let project = |model: Onnx, (name, order): (&str, [i64; 4])| {
        let lines =
            format!("{name}1 = MatMul normal {name}.weight; {name}2 = Reshape {name}1 by_head");
        let model = model.weight(&format!("{name}.weight"), &[12, 12]).nodes(&lines);
        model.node(&format!("{name} = Transpose {name}2"), &[list("perm", &order)])
    };
    [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
        .into_iter()
        .fold(model, project)
        .weight("out.weight", &[12, 12])
        .nodes("scores = MatMul q k; scaled = Div scores two; masked = Add scaled mask")
        .nodes("shares = Softmax masked; mixed = MatMul shares v")
        .node("joined = Transpose mixed", &[list("perm", &[0, 2, 1, 3])])
        .nodes(
            "flat = Reshape joined rows; out = Gemm flat out.weight; back = Reshape out by_row;
             y = Add back x; y2 = Reshape y rows; up = Gemm y2 up.weight up.bias;
             h = Reshape up by_row; h3 = Pow h three; g1 = Mul h3 cubic; g2 = Add h g1;
             g3 = Mul g2 linear; g4 = Tanh g3; g5 = Add g4 one; g6 = Mul h half;
             hidden = Mul g6 g5; logits = MatMul hidden down.weight",
        )
        .output("logits", F32, "batch position 11")
}

pub fn padding_mask(model: Onnx) -> Onnx {
    model.ints("middle", &[1, 2]).nodes("mask = Unsqueeze padding middle")
}

pub fn causal_mask(model: Onnx) -> Onnx {
    let model = model.initializer(ints("0", &[], &[0])).ints("last", &[1]);
    model.scalar("zero", 0.0).scalar("hidden_key", f32::MIN).nodes(
        "keys = Range 0 length 1; queries = Unsqueeze keys last; sees = LessOrEqual keys queries;
         mask = Where sees zero hidden_key",
    )
}
