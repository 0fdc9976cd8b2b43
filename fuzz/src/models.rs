//! ONNX files and graphs in JSON.

use std::fs;

use hetr::onnx::Import;
use hetr::{Devices, Feed, Graph, Tensor, Transformer};
use hetr_graph::Array;

use crate::{file, fixture, fixtures, is_accepted};

/// A file may rightly ask for more, which would only look like a fault.
const MOST_BYTES: u64 = 1 << 22;
const MOST_FLOPS: u64 = 1 << 24;

/// Compiles these outputs for two devices, and if they are cheap runs them on zeros.
fn run(g: &Graph, outputs: Vec<Tensor<'_>>) -> hetr::Result<()> {
    let settings = Transformer::builder().memory(MOST_BYTES).threads(1);
    let hetr = settings.devices(Devices::cpu(0..2)).split("data".parse()?).build()?;
    let (computation, inputs) = (hetr.computation(outputs)?, g.inputs());
    let axes = inputs.iter().flat_map(|input| input.axes());
    let open = Vec::from_iter(axes.filter(|axis| axis.len().is_none()).map(|axis| axis.name()));
    let plan = computation.plan_for(&Vec::from_iter(open.iter().map(|name| (&**name, 3))))?;
    let is_cheap =
        |cost: hetr::DeviceCost| cost.flops < MOST_FLOPS && !cost.device.is_accelerator();
    let zeros = |input: &Tensor<'_>| {
        let shape = Vec::from_iter(input.axes().iter().map(|axis| axis.len().unwrap_or(3)));
        let count = shape.iter().try_fold(1, |count: usize, &len| count.checked_mul(len))?;
        (count < 1 << 16).then(|| (input.name(), Array::zeros(input.dtype(), shape)))
    };
    match inputs.iter().map(zeros).collect::<Option<Vec<_>>>() {
        Some(arrays) if plan.devices().into_iter().all(is_cheap) => computation
            .run(arrays.iter().map(|(name, array)| Feed::of_array(name, array)))
            .map(drop),
        _ => Ok(()),
    }
}

pub fn onnx(bytes: &[u8]) -> bool {
    let ((folder, path), g) = (file("model.onnx", bytes), Graph::new());
    let Ok(model) = Import::new(path).into_graph(&g) else { return false };
    is_accepted(run(&g, model.outputs().iter().map(|output| output.1).collect()));
    let hetr = Transformer::builder().memory(MOST_BYTES).threads(1).build().unwrap();
    is_accepted(model.write(&hetr, folder.path().join("written.onnx")));
    true
}

/// `HETR_ONNX_CASES` may name the folder of the standard's node tests, to add the small ones.
pub fn onnx_seeds() -> Vec<Vec<u8>> {
    let names = ["batch_norm_new", "dropout_old", "instance_norm_old", "merged_new", "padding_new"];
    let own = names.map(|name| fixture(&format!("training/{name}.onnx")));
    let cases = std::env::var_os("HETR_ONNX_CASES").map(|folder| fs::read_dir(folder).unwrap());
    let cases = cases.into_iter().flatten().map(|case| case.unwrap().path().join("model.onnx"));
    let all = own.into_iter().chain(cases).filter_map(|path| fs::read(path).ok());
    all.filter(|bytes| bytes.len() < 4096).collect()
}

pub fn graph_json(bytes: &[u8]) -> bool {
    let Ok(g) = Graph::from_json(&String::from_utf8_lossy(bytes)) else { return false };
    Graph::from_json(&g.to_json().unwrap()).unwrap();
    _ = (g.to_string(), g.to_dot(), is_accepted(run(&g, g.outputs())));
    true
}

pub fn graph_json_seeds() -> Vec<Vec<u8>> {
    let small = crate::settings::mlp(&Graph::new()).graph().to_json().unwrap().into_bytes();
    [fixtures(["graph-v1.json", "graph-v1-ops.json"]), vec![small]].concat()
}
