//! Times one training step, as the scripts in `peers/` do, and prints the same JSON lines.

#[path = "../examples/models/classifiers.rs"]
mod classifiers;
#[path = "../examples/models/gpt.rs"]
mod gpt;
#[path = "models/resnet.rs"]
mod resnet;

use std::time::Instant;

use clap::{Parser, ValueEnum};
use classifiers::{CLASSES, Model, SIDE};
use hetr::ndarray::{Array1, Array2, Array3, Array4};
use hetr::optim::{AdamW, Optimizer};
use hetr::{DType, Feed, Flags, Graph, Tensor};
use serde_json::{Value, json};

const WARM_UP: usize = 5;
const GPT2: gpt::Size = gpt::Size { layers: 12, width: 768, heads: 12, context: 1024 };

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    Mlp,
    Cnn,
    Gpt,
    /// GPT-2 small, on 8 by 1,024 tokens
    Gpt2,
    /// On 128 images, which are fed as bytes
    Resnet50,
}

/// Times one training step: forward, backward and AdamW, with the loss read back.
#[derive(Parser)]
struct Args {
    #[arg(default_values = ["mlp", "cnn", "gpt"])]
    workloads: Vec<Workload>,
    /// Multiply the batch by this.
    #[arg(long, default_value_t = 1)]
    scale: usize,
    /// Use this batch instead.
    #[arg(long, conflicts_with = "scale")]
    batch: Option<usize>,
    /// Show the time of each kind of kernel on stderr.
    #[arg(long)]
    profile: bool,
    /// Time this many steps.
    #[arg(long)]
    steps: Option<usize>,
    /// Only print the strategy, its predicted time and its peak memory.
    #[arg(long)]
    plan: bool,
    /// What `cargo bench` adds.
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    placement: Flags,
}

fn main() -> hetr::Result<()> {
    hetr::init_logging();
    let (args, mut random) = (Args::parse(), fastrand::Rng::with_seed(0));
    for &workload in &args.workloads {
        let (g, size) = (Graph::new(), |usual| args.batch.unwrap_or(args.scale * usual));
        let mut line = match workload {
            Workload::Mlp | Workload::Cnn => {
                let (model, steps) = match workload {
                    Workload::Mlp => (Model::Mlp, 200),
                    _ => (Model::Cnn, 60),
                };
                let batch = g.open_axis("batch");
                let images =
                    g.input::<f32>("images", [batch, g.axis("y", SIDE), g.axis("x", SIDE)]);
                let (labels, logits) = (g.input::<i64>("labels", batch), model.logits(images));
                let loss = logits.cross_entropy(labels, logits.axes()[1]).mean(batch);
                let x = Array3::from_shape_simple_fn((size(model.batch()), SIDE, SIDE), || {
                    2.0 * random.f32() - 1.0
                });
                let y = Array1::from_shape_simple_fn(size(model.batch()), || {
                    random.i64(0..CLASSES as i64)
                });
                measure(&args, loss, || [images.feed(&x), labels.feed(&y)], [y.len(), steps])?
            }
            Workload::Resnet50 => {
                let (batch, side) = (g.open_axis("batch"), resnet::SIDE);
                let axes = [batch, g.axis("y", side), g.axis("x", side), g.axis("channel", 3)];
                let (images, labels) =
                    (g.input::<u8>("images", axes), g.input::<i64>("labels", batch));
                let logits = resnet::logits(images.cast(DType::F32) / 255.0);
                let loss = logits.cross_entropy(labels, logits.axes()[1]).mean(batch);
                let x = Array4::from_shape_simple_fn((size(128), side, side, 3), || random.u8(..));
                let y = Array1::from_shape_simple_fn(size(128), || {
                    random.i64(0..resnet::CLASSES as i64)
                });
                measure(&args, loss, || [images.feed(&x), labels.feed(&y)], [y.len(), 15])?
            }
            Workload::Gpt | Workload::Gpt2 => {
                let (model, context, tokens) = match workload {
                    Workload::Gpt => (gpt::gpt(&g, gpt::SMALL), gpt::SMALL.context, gpt::TOKENS),
                    _ => (gpt::with_vocabulary(&g, GPT2, 50_257, true), GPT2.context, 50_257),
                };
                let shape = (size(gpt::BATCH), context);
                let [x, y] = [(); 2]
                    .map(|()| Array2::from_shape_simple_fn(shape, || random.i64(0..tokens as i64)));
                measure(
                    &args,
                    model.loss(),
                    || [model.tokens.feed(&x), model.targets.feed(&y)],
                    [shape.0, 15],
                )?
            }
        };
        line["workload"] = format!("{workload:?}").to_lowercase().into();
        line["peer"] = "hetr".into();
        println!("{line}");
    }
    Ok(())
}

/// The first step, with compiling, starting and initialising, and the median of the later ones.
fn measure<'a>(
    args: &Args,
    loss: Tensor,
    feeds: impl Fn() -> [Feed<'a>; 2],
    [batch, steps]: [usize; 2],
) -> hetr::Result<Value> {
    let (mut since, steps) =
        (Instant::now(), args.steps.unwrap_or(steps.div_ceil(args.scale.max(1))).max(5));
    let hetr = args.placement.builder().build()?;
    let step = hetr.computation([loss, AdamW::new(1e-5).minimize(loss)])?;
    if args.plan {
        let plan = step.plan_for(&[("batch", batch)])?;
        let devices = Vec::from_iter(
            plan.devices().iter().map(|cost| json!({"peak_bytes": cost.peak_bytes})),
        );
        let prediction = plan.predict()?;
        let ms = 1e3 * prediction.time().as_secs_f64();
        return Ok(
            json!({"strategy": prediction.strategy(), "predicted_ms": ms, "devices": devices}),
        );
    }
    let (mut times, mut losses) = (Vec::new(), Vec::new());
    for _ in 0..1 + WARM_UP + steps {
        losses.push(step.run(feeds())?.scalar::<f32>(loss)?);
        times.push(1e3 * std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64());
    }
    if args.profile {
        eprintln!("{}", step.profile(feeds(), steps)?);
    }
    times[1 + WARM_UP..].sort_by(f64::total_cmp);
    let (step_ms, losses) = (times[1 + WARM_UP + steps / 2], [losses[0], losses[losses.len() - 1]]);
    Ok(json!({"first_ms": times[0], "step_ms": step_ms, "losses": losses}))
}
