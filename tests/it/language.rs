//! Tiny language models against what `fixtures/language/write.py` got from Transformers.

mod settings;

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use hetr::language::{End, Generator, LanguageModel, Request, Sampling};
use hetr::nn::Quantize;
use hetr::{Builder, Devices, Launcher, Precision, Transformer};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::common::*;

const TWELVE: usize = 12;

#[derive(Deserialize)]
struct Answers {
    prompts: Vec<String>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    model: String,
    changes: Value,
    tokens: Vec<Vec<u32>>,
    texts: Vec<String>,
    perplexity: f64,
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/fixtures/language")
}

fn answers() -> Answers {
    serde_json::from_slice(&fs::read(fixtures().join("answers.json")).unwrap()).unwrap()
}

/// A copy of a model, with `changes` to its configuration.
pub fn copy(model: &str, changes: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let files = fs::read_dir(fixtures().join(model)).unwrap().map(|entry| entry.unwrap().path());
    for file in files.chain([fixtures().join("llama/tokenizer.json")]) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    fs::write(path, format!("\u{feff}{}\r\n", json!(config))).unwrap();
    folder
}

/// A prompt, and what the unchanged Llama makes of it in twelve tokens.
pub fn llama_example() -> (String, String) {
    let Answers { mut prompts, mut cases } = answers();
    (prompts.remove(0), cases[1].texts.remove(0))
}

fn open(model: &str) -> (LanguageModel, TempDir) {
    let folder = copy(model, &json!({}));
    (LanguageModel::open(&folder).unwrap(), folder)
}

fn tokens(generator: &mut Generator, prompts: &[String], sampling: &Sampling) -> Vec<Vec<u32>> {
    let generation = generator.generate(prompts, sampling).unwrap();
    generation.continuations.into_iter().map(|continuation| continuation.tokens).collect()
}

fn check(case: &Case, prompts: &[String], batch: usize, settings: Builder) {
    let (folder, what) =
        (copy(&case.model, &case.changes), format!("{} {} {settings:?}", case.model, case.changes));
    let mut generator = LanguageModel::open(&folder).unwrap().batch(batch).start(settings).unwrap();
    let mut texts = vec![String::new(); prompts.len()];
    let generation = generator.stream(prompts, &Sampling::new(TWELVE), |number, text| {
        texts[number] += text;
        ControlFlow::Continue(())
    });
    let made = generation.unwrap().continuations;
    assert_eq!(
        Vec::from_iter(made.iter().map(|continuation| continuation.tokens.clone())),
        case.tokens,
        "{what}"
    );
    assert_eq!(texts, case.texts, "{what}");
    assert!(made.iter().map(|continuation| &continuation.text).eq(&texts));
    let perplexity = generator.perplexity(&prompts[2]).unwrap();
    assert!((perplexity / case.perplexity - 1.0).abs() < 1e-5, "{perplexity} for {what}");
}

#[test]
fn every_configuration_gives_the_tokens_of_transformers() {
    let Answers { prompts, cases } = answers();
    for (case, batch) in cases.iter().zip([1, 1, 2, 3, 4].into_iter().cycle()) {
        let device = if gpus() > 0 { gpu(0) } else { hetr::Device::cpu(0) };
        check(case, &prompts, batch, Transformer::builder().default_device(device));
    }
}

fn placed(launcher: Launcher, split: &str, devices: u32) -> Builder {
    builder(launcher).devices(Devices::cpu(0..devices)).split(split.parse().unwrap())
}

on_both_launchers!(every_split_gives_the_tokens_of_transformers);
fn every_split_gives_the_tokens_of_transformers(launcher: Launcher) {
    let Answers { prompts, cases } = answers();
    for (split, devices, batch) in
        [("tensor", 2, 3), ("pipeline", 3, 3), ("data", 2, 3), ("pipeline=2,tensor=2", 4, 2)]
    {
        cases[..2]
            .iter()
            .for_each(|case| check(case, &prompts, batch, placed(launcher, split, devices)));
    }
    check(&cases[1], &prompts, 3, placed(launcher, "pipeline", 2).micro_batches(2).overlap(true));
}

on_both_launchers!(an_engine_gives_them_to_requests_that_overlap);
fn an_engine_gives_them_to_requests_that_overlap(launcher: Launcher) {
    let Answers { prompts, cases } = answers();
    for case in &cases[..2] {
        let folder = copy(&case.model, &case.changes);
        let model = LanguageModel::open(folder.path()).unwrap().batch(4);
        let engine = model.engine(placed(launcher, "pipeline", 2)).unwrap();
        let request = |prompt: &String| Request::text(prompt).sampling(Sampling::new(TWELVE));
        let start = |prompt| engine.stream(&request(prompt).replies(2)).unwrap();
        drop(start(&prompts[0]));
        let streams = Vec::from_iter(prompts.iter().map(start));
        for (stream, expected) in streams.into_iter().zip(&case.tokens) {
            let replies = stream.finish().unwrap();
            assert_eq!([&replies[0].tokens, &replies[1].tokens], [expected; 2]);
        }
        let status = engine.status();
        assert_eq!((status.running, status.waiting, status.cache_usage), (0, 0, 0.0));
    }
}

#[test]
fn weights_keep_their_size_and_a_cache_is_split_and_never_copied() {
    let (model, _folder) = open("llama");
    // Three layers of keys and values, for three heads of 16.
    let cache = |context: usize| 3 * 2 * 3 * 16 * 4 * context.next_multiple_of(32);
    let costs = |model: &LanguageModel, context, settings| {
        model.clone().context(context).start(settings).unwrap().plan().unwrap().devices()
    };
    let parameters = 2 * 257 * 18 + 18 + 3 * ((96 + 48 + 48) * 19 + 97 * 18 + 3 * 36 * 18 + 2 * 18);
    let alone = costs(&model, 10, Transformer::builder()).remove(0);
    assert_eq!(alone.variable_bytes, 2 * parameters + cache(10));
    assert!(alone.peak_bytes - alone.variable_bytes < 4 * 96 * 18, "a matrix is widened whole");
    let int8 = costs(&model.clone().quantize(Quantize::Int8), 10, Transformer::builder()).remove(0);
    assert!(int8.variable_bytes - cache(10) < parameters * 5 / 4);

    for split in ["tensor", "pipeline"] {
        let [short, long] =
            [10, 150].map(|context| costs(&model, context, placed(Launcher::Threads, split, 3)));
        let held = |costs: &[hetr::DeviceCost]| {
            costs.iter().map(|cost| cost.variable_bytes).sum::<usize>()
        };
        assert_eq!(held(&long) - held(&short), cache(150) - cache(10), "{split}");
        // A copy of a head's keys would take an eighteenth.
        assert!(
            long.iter().all(|cost| cost.peak_bytes - cost.variable_bytes < cache(150) / 18),
            "{long:?}"
        );
        assert!(long.iter().all(|cost| cost.variable_bytes < held(&long) / 2), "{long:?}");
    }
}

on_both_launchers!(int8_is_near_and_the_same_under_every_split);
fn int8_is_near_and_the_same_under_every_split(launcher: Launcher) {
    let Answers { prompts, cases } = answers();
    for case in &cases[..2] {
        let (model, _folder) = open(&case.model);
        let model = model.quantize(Quantize::Int8);
        let [alone, tensor, pipeline] = [
            Transformer::builder(),
            placed(launcher, "tensor", 2),
            placed(launcher, "pipeline", 2),
        ]
        .map(|settings| {
            model.start(settings).unwrap().perplexity(&prompts[2]).unwrap() / case.perplexity
        });
        assert!((1e-5..0.03).contains(&(alone - 1.0).abs()), "{alone}");
        assert_close(&[tensor, pipeline], &[alone; 2]);
    }
}

#[test]
fn bf16_is_near_under_every_split() {
    let Answers { prompts, cases } = answers();
    for case in &cases[..2] {
        let (model, _folder) = open(&case.model);
        for (split, devices) in [("data", 1), ("tensor", 2), ("pipeline", 2)] {
            let settings = placed(Launcher::Threads, split, devices).precision(Precision::Bf16);
            let perplexity = model.start(settings).unwrap().perplexity(&prompts[2]).unwrap();
            let gap = (perplexity / case.perplexity - 1.0).abs();
            assert!((1e-5..0.03).contains(&gap), "{} under {split}: {gap}", case.model);
        }
    }
}

#[test]
fn a_tight_budget_makes_chunks_shorter() {
    let (Answers { prompts, cases }, (model, _folder)) = (answers(), open("gpt2"));
    let step = model.start(Transformer::builder()).unwrap().devices().unwrap()[0].peak_bytes;
    check(&cases[0], &prompts, 1, Transformer::builder().memory(step as u64 + 8000));
}

#[test]
fn other_spellings_of_a_configuration_mean_the_same() {
    let Answers { prompts, mut cases } = answers();
    for (at, key, value) in [
        (0, "num_attention_heads", json!(3)),
        (1, "tie_word_embeddings", json!(true)),
        (6, "rope_scaling", json!({})),
    ] {
        cases[at].changes["n_head"] = if at == 0 { json!(1) } else { Value::Null };
        cases[at].changes[key] = value;
        check(&cases[at], &prompts, 1, Transformer::builder());
    }
}

#[test]
fn a_seed_decides_the_draws_in_any_batch_and_placement() {
    let ((model, _folder), prompts) = (open("gpt2"), vec![String::from("Once"); 2]);
    let warm = Sampling::new(TWELVE).temperature(1.2).top_p(0.9).seed(7);
    let mut alone = model.start(Transformer::builder()).unwrap();
    let drawn = tokens(&mut alone, &prompts, &warm);
    assert!(drawn[0] != drawn[1] && drawn != tokens(&mut alone, &prompts, &warm.seed(8)));
    let mut split = model.batch(2).start(placed(Launcher::Threads, "tensor", 3)).unwrap();
    assert_eq!(tokens(&mut split, &prompts, &warm), drawn);
    assert_fails_with(alone.generate(&prompts, &warm.top_p(0.0)), &["top-p"]);
}

#[test]
fn a_stop_string_ends_the_text_and_is_never_streamed() {
    let (Answers { prompts, cases }, (model, _folder)) = (answers(), open("llama"));
    let letters = Vec::from_iter(cases[1].texts[0].chars());
    let (whole, stop) = (&cases[1].texts[0], String::from_iter(&letters[4..7]));
    let mut generator = model.start(Transformer::builder()).unwrap();
    // The second starts alike, so text is held back and then let go.
    for (stop, expected) in
        [(stop.clone(), &whole[..whole.find(&stop).unwrap()]), (stop + "never", whole)]
    {
        let mut streamed = String::new();
        let made =
            generator.stream(&prompts[..1], &Sampling::new(TWELVE).stop(&stop), |_, text| {
                streamed += text;
                ControlFlow::Continue(())
            });
        assert_eq!([&made.unwrap().continuations[0].text, &streamed], [expected; 2]);
    }
}

#[test]
fn penalties_and_min_p_act_on_the_logits() {
    let ((model, _folder), prompts) = (open("gpt2"), [String::from("Once")]);
    let mut generator = model.start(Transformer::builder()).unwrap();
    let greedy = tokens(&mut generator, &prompts, &Sampling::new(30));
    assert_eq!(
        tokens(&mut generator, &prompts, &Sampling::new(30).temperature(5.0).min_p(1.0)),
        greedy
    );

    let sampling = Sampling::new(30).presence_penalty(-0.5).frequency_penalty(0.75);
    let (prompt, made) =
        (model.tokens("Once").unwrap(), tokens(&mut generator, &prompts, &sampling).remove(0));
    let logits = generator.logits(&[&prompt[..], &made].concat()).unwrap();
    for (at, &token) in made.iter().enumerate() {
        let score = |token: u32| {
            let count = made[..at].iter().filter(|&&own| own == token).count() as f32;
            logits[[prompt.len() + at - 1, token as usize]] + 0.5 * count.min(1.0) - 0.75 * count
        };
        assert_eq!((0..257).max_by(|&a, &b| score(a).total_cmp(&score(b))), Some(token));
    }
    assert_ne!(made, greedy[0]);
}

#[test]
fn more_prompts_than_the_batch_reuse_its_pages() {
    let (Answers { prompts, cases }, (model, _folder)) = (answers(), open("llama"));
    let order = [2, 1, 0, 2, 2, 1, 0];
    let mut generator = model.batch(2).start(placed(Launcher::Threads, "pipeline", 3)).unwrap();
    let made = tokens(&mut generator, &order.map(|at| prompts[at].clone()), &Sampling::new(TWELVE));
    assert_eq!(made, order.map(|at| cases[1].tokens[at].clone()));
}

#[test]
fn a_continuation_says_why_it_ended() {
    let (Answers { prompts, cases }, folder) = (answers(), copy("gpt2", &json!({})));
    let (ends, first) = (&cases[0].tokens[0], &prompts[..1]);
    let ending = |generator: &mut Generator, most| {
        let made = generator.generate(first, &Sampling::new(most)).unwrap().continuations.remove(0);
        (made.end, made.tokens.len())
    };
    let start = |context| {
        LanguageModel::open(&folder).unwrap().context(context).start(Transformer::builder())
    };
    // The prompt has 14 bytes.
    let mut generator = start(17).unwrap();
    assert_eq!(
        [0, 2, 9].map(|most| ending(&mut generator, most)),
        [(End::MaxTokens, 0), (End::MaxTokens, 2), (End::Context, 3)]
    );
    assert_fails_with(
        generator.generate(&["x".repeat(17)], &Sampling::new(1)),
        &["17 tokens", "allows 160"],
    );
    assert_eq!(
        tokens(&mut generator, &["".into()], &Sampling::new(3)),
        tokens(&mut generator, &["<end>".into()], &Sampling::new(3))
    );
    assert_fails_with(start(161), &["from 1 to 160"]);
    let stopped =
        start(160).unwrap().stream(first, &Sampling::new(99), |_, _| ControlFlow::Break(()));
    assert_eq!(stopped.unwrap().continuations[0].end, End::Stopped);

    fs::write(
        folder.path().join("generation_config.json"),
        json!({ "eos_token_id": [999, ends[0]] }).to_string(),
    )
    .unwrap();
    assert_eq!(ending(&mut start(160).unwrap(), 9), (End::Text, 1));
}

#[test]
fn what_cannot_be_run_is_named() {
    let start = |folder: &TempDir| LanguageModel::open(folder)?.start(Transformer::builder());
    let rope = |parameters| json!({ "rope_parameters": parameters });
    for (model, changes, saying) in [
        ("gpt2", json!({ "model_type": "mamba" }), "architecture \"mamba\" is not supported"),
        ("gpt2", json!({ "architectures": ["GPT2ForTokenClassification"] }), "architectures = "),
        ("gpt2", json!({ "scale_attn_by_inverse_layer_idx": true }), "layer_idx = true is not"),
        (
            "gpt2",
            json!({ "activation_function": "mish" }),
            "activation_function: unknown variant `mish`",
        ),
        ("gpt2", json!({ "n_head": 5 }), "n_embd = 24 is no multiple of n_head = 5"),
        ("gpt2", json!({ "n_head": 0 }), "n_head must be from 1"),
        ("gpt2", json!({ "n_layer": 4 }), "has no tensor \"h.3.ln_1.weight\""),
        ("gpt2", json!({ "n_layer": 2 }), "no place for the tensor \"transformer.h.2."),
        ("gpt2", json!({ "n_inner": 41 }), "has the shape [24, 40], not [width=24, hidden=41]"),
        ("llama", json!({ "attention_bias": false }), "no place for the tensor"),
        ("llama", json!({ "hidden_size": "20" }), "hidden_size: invalid type"),
        ("llama", json!({ "head_dim": 1026 }), "head_dim must be from 1 to 1024"),
        ("llama", json!({ "quantization_config": {} }), "quantization_config is not supported"),
        ("llama", json!({ "sliding_window": 4 }), "sliding_window is not supported"),
        ("llama", rope(json!({ "rope_type": "spiral", "factor": 2 })), "\"spiral\" is not"),
        ("llama", rope(json!({ "rope_type": "longrope" })), "short_factor must be 8 numbers"),
        ("llama", rope(json!({ "partial_rotary_factor": 0.5 })), "partial_rotary_factor = 0.5"),
        ("llama", rope(json!({ "full_attention": { "rope_theta": 5 } })), "full_attention is not"),
        ("llama", json!({ "num_hidden_layers": 1 }), "and 25 more of the weights"),
        ("gpt2", json!({ "tie_word_embeddings": false }), "has no tensor \"lm_head.weight\""),
    ] {
        let outcome = start(&copy(model, &changes));
        assert!(!format!("{outcome:?}").contains(".rs:"), "{outcome:?}");
        assert_fails_with(outcome, &["config.json", saying]);
    }

    let (folder, shard) = (copy("llama", &json!({})), "model-00002-of-00002.safetensors");
    let bytes = fs::read(folder.path().join(shard)).unwrap();
    fs::write(folder.path().join(shard), &bytes[..bytes.len() - 1]).unwrap();
    assert_fails_with(start(&folder), &[shard, "cut short"]);
    fs::remove_file(folder.path().join(shard)).unwrap();
    assert_fails_with(start(&folder), &[shard, "this shard is missing"]);
    let index = json!({ "weight_map": { "w": "../w.safetensors" } });
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_fails_with(start(&folder), &["outside the model's folder"]);
    assert_fails_with(LanguageModel::open("./nowhere"), &["neither a folder nor"]);
}

fn generate(arguments: &[&str]) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hetr"));
    command.arg("generate").args(arguments).args(["--max-tokens", "12"]);
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn the_command_prints_the_continuation_alone() {
    let (Answers { prompts, cases }, folder) = (answers(), copy("gpt2", &json!({ "top_k": 5 })));
    let call = [folder.path().to_str().unwrap(), "--prompt", &prompts[0]];
    let (status, text, said) =
        generate(&[&call[..], &["--devices", "cpu:0,cpu:1", "--split", "tensor"]].concat());
    assert_eq!((status, &text), (Some(0), &cases[0].texts[0]), "{said}");
    assert!(
        said.contains("tokens/s")
            && said.contains("cpu:1: ")
            && !said.to_lowercase().contains("warn"),
        "{said}"
    );
    let (_, text, _) = generate(&[&call[..], &["--prompt", &prompts[1], "--json"]].concat());
    assert_eq!(
        serde_json::from_str::<Value>(&text).unwrap()["continuations"][1]["tokens"],
        json!(cases[0].tokens[1])
    );
    let (status, _, said) = generate(&[call[0], "--prompt", &"x".repeat(160)]);
    assert!(
        status == Some(1) && said.contains("160 tokens leaves no room in the context of 160"),
        "{said}"
    );
}
