//! The files around a model's weights, against what `fixtures/language/settings.py` got from
//! Transformers.

use std::collections::BTreeMap;

use super::*;

#[derive(Deserialize)]
struct Variant {
    model: Option<String>,
    tokenizer: Option<String>,
    changes: Option<Value>,
    #[serde(default)]
    files: Map<String, Value>,
    answers: Vec<Answer>,
}

#[derive(Deserialize)]
struct Answer {
    prompt: String,
    ids: Option<Vec<u32>>,
    /// The first of the ids that the model lacks.
    unknown: Option<u32>,
    rendered: Option<String>,
    tokens: Option<Vec<u32>>,
    text: Option<String>,
    probabilities: Option<BTreeMap<u32, f64>>,
}

fn group(name: &str) -> Vec<Variant> {
    let text = fs::read(fixtures().join("settings.json")).unwrap();
    let mut groups: BTreeMap<String, Vec<Variant>> = serde_json::from_slice(&text).unwrap();
    groups.remove(name).filter(|variants| !variants.is_empty()).unwrap()
}

/// Writes each file as text or as JSON, or removes it if it is null.
fn write_files(folder: &TempDir, files: &Map<String, Value>) {
    for (name, content) in files {
        let path = folder.path().join(name);
        match content {
            Value::Null => fs::remove_file(path),
            Value::String(text) => fs::write(path, text),
            other => fs::write(path, other.to_string()),
        }
        .unwrap();
    }
}

fn llama_with(files: Value) -> TempDir {
    let folder = copy("llama", &json!({}));
    write_files(&folder, files.as_object().unwrap());
    folder
}

impl Variant {
    fn folder(&self) -> TempDir {
        let changes = self.changes.clone().unwrap_or(json!({}));
        let folder = copy(self.model.as_deref().unwrap_or("llama"), &changes);
        if let Some(name) = self.tokenizer.as_ref().filter(|&name| name != "bytes") {
            let tokenizer = fixtures().join(format!("{name}.json"));
            fs::copy(tokenizer, folder.path().join("tokenizer.json")).unwrap();
        }
        write_files(&folder, &self.files);
        folder
    }

    fn check(&self, folder: &TempDir, sampling: Sampling, settings: Builder) {
        let model = LanguageModel::open(folder).unwrap();
        let mut generator = model.start(settings).unwrap();
        for answer in &self.answers {
            let what = format!("{:?} with {} {:?}", answer.prompt, json!(self.files), self.changes);
            let ids = model.tokens(&answer.prompt);
            if let Some(token) = answer.unknown {
                assert_fails_with(ids, &[&format!("the token {token},")]);
            } else if let Some(expected) = &answer.ids {
                assert_eq!(ids.map_err(|error| error.to_string()).as_ref(), Ok(expected), "{what}");
            } else if let Some(text) = &answer.rendered {
                assert_eq!(ids.unwrap(), model.clone().raw().tokens(text).unwrap(), "{what}");
            }
            if let (Some(tokens), Some(text)) = (&answer.tokens, &answer.text) {
                let made = generator.generate(&[&answer.prompt], &sampling).unwrap();
                let made = &made.continuations[0];
                assert_eq!((&made.tokens, &made.text), (tokens, text), "{what}");
            }
        }
    }
}

fn check_group(name: &str, sampling: Sampling) {
    for variant in group(name) {
        variant.check(&variant.folder(), sampling.clone(), Transformer::builder());
    }
}

#[test]
fn tokens_are_those_of_auto_tokenizer() {
    check_group("tokenizers", Sampling::new(TWELVE));
}

#[test]
fn a_prompt_gets_the_chat_template_and_the_start_token_once() {
    check_group("chats", Sampling::new(TWELVE));
    let variant = group("chats").remove(0);
    let (folder, [message, _, rendered, ..]) = (variant.folder(), &variant.answers[..]) else {
        panic!("the fixture has too few answers");
    };
    variant.check(&folder, Sampling::new(TWELVE), placed(Launcher::Threads, "tensor", 3));
    // Without the template, the start token comes from the tokenizer unless it is written.
    let raw = LanguageModel::open(&folder).unwrap().raw();
    assert_eq!(rendered.prompt, "<s>a cab");
    assert_eq!(raw.tokens(&rendered.prompt).ok(), message.ids);
}

#[test]
fn templates_render_as_in_python() {
    check_group("jinja", Sampling::new(0));
}

#[test]
fn the_generation_config_decides_what_the_caller_leaves_open() {
    check_group("generation", Sampling::default());
}

#[test]
fn configurations_with_other_names_and_keys_load() {
    check_group("configs", Sampling::new(TWELVE));
}

#[test]
fn draws_have_the_probabilities_that_transformers_gives() {
    const DRAWS: usize = 1000;
    for variant in group("sampled") {
        let (folder, answer) = (variant.folder(), &variant.answers[0]);
        let model = LanguageModel::open(&folder).unwrap().batch(100).context(2);
        let mut generator = model.start(Transformer::builder()).unwrap();
        let mut counts = BTreeMap::new();
        for made in tokens(&mut generator, &vec![answer.prompt.clone(); DRAWS], &Sampling::new(1)) {
            *counts.entry(made[0]).or_insert(0.0) += 1.0;
        }
        let (expected, what) = (answer.probabilities.as_ref().unwrap(), json!(variant.files));
        assert!(counts.keys().eq(expected.keys()), "{what}: {counts:?}");
        for (count, share) in counts.values().zip(expected.values()) {
            let mean = share * DRAWS as f64;
            assert!((count - mean).abs() < 4.0 * mean.sqrt(), "{what}: {counts:?}");
        }
    }
}

/// Renames tensors in the headers of all shards.
fn rename(folder: &TempDir, names: &[(&str, &str)]) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() != "safetensors" {
            continue;
        }
        let bytes = fs::read(&path).unwrap();
        let (len, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let header = String::from_utf8(header.into()).unwrap();
        let header = names.iter().fold(header, |header, (old, new)| header.replace(old, new));
        fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())
            .unwrap();
    }
}

#[test]
fn a_tied_weight_may_be_saved_as_the_head() {
    for variant in group("tied") {
        let folder = variant.folder();
        // Llama's own table becomes a buffer, of the kind that Transformers ignores.
        let buffer = ("model.embed_tokens.weight", "model.layers.0.self_attn.rotary_emb.inv_freq");
        rename(&folder, &[("transformer.wte.weight", "lm_head.weight"), buffer]);
        for settings in [Transformer::builder(), placed(Launcher::Threads, "pipeline", 3)] {
            variant.check(&folder, Sampling::new(TWELVE), settings);
        }
    }
}

#[test]
fn the_caller_overrides_the_generation_config_and_what_hetr_lacks_is_refused() {
    let (prompt, greedy) = llama_example();
    let run = |config: Value, flags: &[&str]| {
        let folder = llama_with(json!({ "generation_config.json": config }));
        generate(&[&[folder.path().to_str().unwrap(), "--prompt", &prompt], flags].concat())
    };
    let hot =
        json!({ "do_sample": true, "temperature": 3, "repetition_penalty": 2, "max_length": 5 });
    assert_ne!(run(hot.clone(), &["--repetition-penalty", "1"]).1, greedy);
    for flags in [["--temperature", "0"], ["--top-k", "1"], ["--top-p", "1e-9"]] {
        assert_eq!(
            run(hot.clone(), &[&flags[..], &["--repetition-penalty", "1"]].concat()).1,
            greedy
        );
    }
    for (config, saying) in [
        (json!({ "num_beams": 4 }), "num_beams = 4 is not supported"),
        (json!({ "penalty_alpha": 0.6, "top_k": 4 }), "penalty_alpha = 0.6 is not supported"),
        (json!({ "watermarking_config": {} }), "watermarking_config is not supported"),
        (json!({ "do_sample": true, "top_p": 7 }), "top_p must be from 0 to 1, not 7"),
        (json!({ "top_k": "many" }), "top_k: invalid type"),
        (json!({ "suppress_tokens": Vec::from_iter(0..257) }), "rule out every token"),
    ] {
        let (status, _, said) = run(config.clone(), &[]);
        assert!(status == Some(1) && said.contains("generation_config.json: "), "{said}");
        assert!(said.contains(saying), "{said}");
        assert_eq!(run(config, &["--ignore-generation-config"]).1, greedy);
    }
    let folder = llama_with(json!({ "generation_config.json": hot }));
    let mut generator =
        LanguageModel::open(&folder).unwrap().start(Transformer::builder()).unwrap();
    assert_fails_with(generator.generate(&[prompt], &Sampling::default()), &["max_length = 5"]);
}

#[test]
fn a_bad_template_is_named_and_a_raw_prompt_does_without_it() {
    let (prompt, greedy) = llama_example();
    let endless = "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}";
    for (template, saying) in [
        ("{{ raise_exception('Start with a system message') }}", "Start with a system message"),
        ("\n{% if %}", "line 2"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        (endless, "too many steps"),
    ] {
        let folder = llama_with(json!({ "chat_template.jinja": template }));
        let call = [folder.path().to_str().unwrap(), "--prompt", &prompt, "--raw"];
        let (status, _, said) = generate(&call[..3]);
        let parts = ["chat_template.jinja", saying, "--raw"];
        assert!(status == Some(1) && parts.iter().all(|part| said.contains(part)), "{said}");
        assert_eq!(generate(&call).1, greedy);
    }
    let folder =
        llama_with(json!({ "tokenizer_config.json": { "added_tokens_decoder": { "x": 1 } } }));
    assert_fails_with(
        LanguageModel::open(&folder),
        &["tokenizer_config.json", "added_tokens_decoder"],
    );
}

#[test]
fn perplexity_is_of_the_text_and_not_of_a_chat() {
    let Answers { prompts, cases } = answers();
    let folder = llama_with(json!({ "chat_template.jinja": "Q: {{ messages[0].content }} A:" }));
    let mut generator =
        LanguageModel::open(&folder).unwrap().start(Transformer::builder()).unwrap();
    assert_close(&[generator.perplexity(&prompts[2]).unwrap()], &[cases[1].perplexity]);
}

#[test]
fn the_command_says_why_it_prints_nothing() {
    const END: u32 = 256;
    for (ends, saying) in [(END, "ended the text at once"), (0, "only special tokens")] {
        let config = json!({ "eos_token_id": ends, "sequence_bias": [[[END], 99.0]] });
        let folder = llama_with(json!({ "generation_config.json": config }));
        let (status, text, said) = generate(&[folder.path().to_str().unwrap(), "--prompt", "a"]);
        assert!(status == Some(0) && text.is_empty() && said.contains(saying), "{said}");
    }
}
