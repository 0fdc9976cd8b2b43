//! The tests of the public API, as one binary so that they link once.

#[macro_use]
mod common;
#[path = "../../examples/models/classifiers.rs"]
mod classifiers;
#[path = "../../examples/models/decoder.rs"]
mod decoder;
#[path = "../../examples/models/gpt.rs"]
mod gpt;
#[path = "../../examples/models/task.rs"]
mod task;
#[path = "../../examples/models/unet.rs"]
mod unet;

mod acceptance;
mod array_files;
mod auto;
mod autocast;
mod cases;
mod checkpoints;
mod cli;
mod cluster;
mod collective;
mod compression;
mod convolution;
mod cuda_libraries;
mod data;
mod distributed_optimizer;
mod errors;
mod federated;
mod fine_tuning;
mod fit;
mod formats;
mod gpus;
mod gradients;
mod huggingface;
mod kvstore;
mod language;
mod layers;
mod long_axes;
mod manual;
mod onnx;
mod ops;
mod overlap;
mod page;
mod passes;
mod placement_file;
mod precision;
mod pytorch;
mod random_graphs;
mod release;
mod statistics;
mod strategies;
mod trace;
mod transformer;
#[cfg(feature = "wgpu")]
mod wgpu;
