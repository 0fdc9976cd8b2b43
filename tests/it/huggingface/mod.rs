//! Models by their names on Hugging Face, from a server on loopback.

mod mock;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use hetr::data::Arrays;
use hetr::ndarray::array as literal;
use serde_json::json;
use tempfile::TempDir;

use self::mock::{Fault, Files, Mock, etag};
use crate::common::*;
use crate::language;
use crate::onnx::files::{data, with_data};

const REPOSITORY: &str = "home/hub/models--a--b";
/// What the model gives if its first weight is 1, and if it is 2.
const ONE: &str = "[41, 52, 63]";
const TWO: &str = "[42, 52, 63]";

fn onnx_files(first: f32) -> Files {
    let model = with_data("the weights.bin").to_bytes();
    Files::from([("onnx/model.onnx".into(), model), ("onnx/the weights.bin".into(), data(first))])
}

/// A user's machine, and a server whose main branch has an ONNX model.
struct Setup {
    mock: Mock,
    folder: TempDir,
    commit: String,
}

impl Setup {
    fn new() -> Self {
        let (mock, folder) = (Mock::start(), TempDir::new().unwrap());
        let arrays = Arrays::new().with("x", &literal![[1f32, 10.0]]);
        let arrays = arrays.with("label", &literal![[0f32, 0.0, 0.0]]);
        arrays.write(folder.path().join("in.npz")).unwrap();
        Self { commit: mock.push("main", onnx_files(1.0)), mock, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn command(&self, line: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hetr"));
        command.args(line.split(' ')).current_dir(&self.folder).env_clear();
        command.env("HOME", self.folder.path()).env("HF_HOME", self.path("home"));
        command.env("HF_ENDPOINT", self.mock.endpoint()).envs(variables.iter().copied());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, model: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        outcome(self.command(&format!("run {model} --inputs in.npz"), variables).output().unwrap())
    }

    #[track_caller]
    fn gives(&self, model: &str, variables: &[(&str, &str)], expected: &str) {
        let printed = self.run(model, variables).unwrap();
        assert!(printed.contains(expected), "{model} {variables:?}: {printed}");
    }

    /// Where each download since the last call started.
    fn starts(&self) -> Vec<usize> {
        self.mock.take_requests()[1].iter().map(|request| request.start).collect()
    }

    fn forget(&self) {
        _ = fs::remove_dir_all(self.path("home/hub"));
        self.mock.take_requests();
    }
}

fn outcome(output: Output) -> Result<String, String> {
    let [printed, said] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(printed) } else { Err(said) }
}

#[test]
fn every_command_takes_a_name_and_the_files_are_downloaded_once() {
    let setup = Setup::new();
    for name in ["hf:a/b/onnx/model.onnx", "hf://a/b/onnx/model.onnx", "a/b/onnx/model.onnx", "a/b"]
    {
        setup.gives(name, &[], ONE);
    }
    for line in [
        "plan a/b",
        "check hf:a/b --inputs in.npz --devices cpu:0,cpu:1",
        "bench a/b --inputs in.npz",
        "train a/b --data in.npz --label label --loss mse --lr 0 --steps 1 --batch 1 -o out.npz",
    ] {
        outcome(setup.command(line, &[]).output().unwrap()).unwrap();
    }
    assert_eq!(setup.starts(), [0, 0]);

    assert_fails_with(setup.run("hf:a/b/typo.onnx", &[]), &["hf:a/b/typo.onnx", "no such file"]);
    assert_fails_with(setup.run("a/c", &[]), &["a/c", "does not exist", "HF_TOKEN"]);
    assert_fails_with(setup.run("hf:a/../b", &[]), &["write hf:OWNER/REPO"]);
    setup.mock.take_requests();
    for typo in ["model.onnx", "model", "models/model.onnx", "home/x/model.onnx"] {
        assert_fails_with(setup.run(typo, &[]), &[typo, "No such file"]);
    }
    assert!(setup.mock.take_requests()[0].is_empty());

    setup
        .mock
        .push("main", Files::from([("model.onnx".into(), with_data("../../../x").to_bytes())]));
    assert_fails_with(setup.run("hf:a/b/model.onnx", &[]), &["outside the model's folder"]);
    setup.mock.push("main", Files::new());
    assert_fails_with(setup.run("a/b", &[]), &["neither model.onnx nor onnx/model.onnx"]);
}

#[test]
#[cfg(unix)]
fn the_cache_is_where_and_as_the_python_client_keeps_it() {
    let setup = Setup::new();
    let (blob, file) =
        (etag(&data(1.0)), format!("snapshots/{}/onnx/the weights.bin", setup.commit));
    for (variables, cache) in [
        (&[][..], "home/hub"),
        (&[("HUGGINGFACE_HUB_CACHE", "older")], "older"),
        (
            &[("HUGGINGFACE_HUB_CACHE", "older"), ("HF_HUB_CACHE", "~/$PART"), ("PART", "new")],
            "new",
        ),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "caches")], "caches/huggingface/hub"),
        (&[("HF_HOME", "")], ".cache/huggingface/hub"),
    ] {
        setup.gives("a/b", variables, ONE);
        let repository = setup.path(cache).join("models--a--b");
        assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), setup.commit);
        assert_eq!(
            repository.join(&file).read_link().unwrap(),
            Path::new("../../../blobs").join(&blob)
        );
        assert_eq!(fs::read_dir(repository.join("blobs")).unwrap().count(), 2);
    }
    // A link whose blob was deleted is fetched again.
    fs::remove_file(setup.path(REPOSITORY).join("blobs").join(blob)).unwrap();
    setup.gives("a/b", &[], ONE);
    setup.forget();
    setup.gives("a/b", &[("HF_HUB_DISABLE_SYMLINKS", "1")], ONE);
    assert!(setup.path(REPOSITORY).join(file).symlink_metadata().unwrap().is_file());
}

#[test]
fn the_token_is_found_as_in_python_and_goes_to_the_endpoint_alone() {
    let setup = Setup::new();
    setup.write("home/token", "saved\r\n");
    setup.write("elsewhere", " moved\n");
    for (variables, token) in [
        (&[][..], Some("saved")),
        (&[("HF_TOKEN_PATH", "~/elsewhere")], Some("moved")),
        (&[("HF_TOKEN_PATH", "nowhere")], None),
        (&[("HUGGING_FACE_HUB_TOKEN", "older"), ("HF_TOKEN", "")], Some("older")),
        (&[("HUGGING_FACE_HUB_TOKEN", "older"), ("HF_TOKEN", "given")], Some("given")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "Yes"), ("HF_TOKEN", "given")], None),
    ] {
        setup.forget();
        // This name leads through a redirect within the endpoint, and then one to the storage.
        setup.gives("hf:old", variables, ONE);
        let [requests, downloads] = setup.mock.take_requests();
        assert!(requests.iter().all(|request| request.token.as_deref() == token), "{requests:?}");
        assert!(downloads.len() == 2 && downloads.iter().all(|request| request.token.is_none()));
    }
    let said = setup.run("a/b", &[("HF_TOKEN", "two words")]).unwrap_err();
    assert!(said.contains("HF_TOKEN does not hold") && !said.contains("words"), "{said}");
}

#[test]
fn a_branch_is_followed_and_other_revisions_can_be_named() {
    let setup = Setup::new();
    setup.gives("a/b", &[], ONE);
    setup.starts();
    setup.mock.push("main", onnx_files(2.0));
    // An update that fails leaves the older commit in use offline.
    setup.mock.state().faults.push_back(Fault::Status(403));
    assert_fails_with(setup.run("a/b", &[]), &["the weights.bin", "403"]);
    setup.gives("a/b", &[("HF_HUB_OFFLINE", "1")], ONE);
    setup.gives("a/b", &[], TWO);
    assert_eq!(setup.starts(), [0, 0], "only the file that has changed is asked for");

    setup.gives(&format!("a/b@{}", setup.commit), &[], ONE);
    assert!(setup.mock.take_requests()[0].is_empty(), "a commit cannot change");
    setup.mock.push("refs/pr/1", onnx_files(1.0));
    for offline in ["0", "1"] {
        setup.gives("hf:a/b@refs/pr/1/onnx/model.onnx", &[("HF_HUB_OFFLINE", offline)], ONE);
        setup.gives("a/b", &[("HF_HUB_OFFLINE", offline)], TWO);
    }
    assert_fails_with(setup.run("a/b@v9", &[]), &["a/b@v9", "no such revision"]);
}

#[test]
fn the_cache_serves_offline_and_when_the_server_is_down() {
    let mut setup = Setup::new();
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert_fails_with(setup.run("a/b", &[(variable, "true")]), &["not in the cache", variable]);
    }
    assert!(setup.mock.take_requests()[0].is_empty());
    setup.gives("a/b", &[], ONE);
    setup.mock.take_requests();
    setup.gives("a/b", &[("HF_HUB_OFFLINE", "1")], ONE);
    assert!(setup.mock.take_requests()[0].is_empty());
    for status in [503, 401] {
        setup.mock.state().outage = (1, status);
        setup.gives("a/b", &[], ONE);
        assert_eq!(setup.mock.take_requests()[0].len(), 1);
    }
    setup.mock.stop();
    setup.gives("a/b", &[], ONE);
    assert_fails_with(setup.run("a/c", &[]), &["a/c", "cannot reach http://127.0.0.1"]);
}

#[test]
fn downloads_are_retried_resumed_and_checked() {
    let (setup, name) = (Setup::new(), "a/b/onnx/model.onnx");
    let model = onnx_files(1.0).remove("onnx/model.onnx").unwrap();
    let blob = format!("{REPOSITORY}/blobs/{}", etag(&model));
    let with_faults = |faults: &[Fault]| {
        setup.forget();
        setup.mock.state().faults = faults.iter().copied().collect();
    };
    setup.mock.state().outage = (5, 429);
    setup.gives(name, &[], ONE);
    with_faults(&[Fault::Status(503), Fault::Cut(9), Fault::Cut(5), Fault::IgnoreRange]);
    setup.gives(name, &[], ONE);
    assert_eq!(setup.starts(), [0, 0, 9, 14, 0]);
    // Breaks do not count while the download gets further.
    with_faults(&[Fault::Cut(1); 7]);
    setup.gives(name, &[], ONE);

    with_faults(&[Fault::Status(500); 9]);
    assert_fails_with(setup.run(name, &[]), &["hf:a/b/onnx/model.onnx", "500"]);
    assert_eq!(setup.starts().len(), 6);
    with_faults(&[Fault::Short]);
    assert_fails_with(setup.run(name, &[]), &[&format!("should have {}", model.len())]);
    assert_eq!(fs::read_dir(setup.path(REPOSITORY).join("blobs")).unwrap().count(), 0);

    // The next process goes on from what this one leaves, unless that is spoilt.
    with_faults(&[Fault::Cut(9), Fault::Status(403)]);
    assert_fails_with(setup.run(name, &[]), &["403"]);
    setup.gives(name, &[], ONE);
    assert_eq!(setup.starts(), [0, 9, 9, 0]);
    for (file, len, starts) in
        [(".incomplete", 4, &[4, 0, 0][..]), (".incomplete", 999, &[0, 0]), ("", 4, &[0, 0])]
    {
        setup.forget();
        setup.write(&format!("{blob}{file}"), vec![7; len]);
        setup.gives(name, &[], ONE);
        assert_eq!(setup.starts(), starts);
    }
}

#[test]
fn processes_wait_for_the_lock_and_download_a_file_once() {
    let setup = Setup::new();
    let lock =
        format!("home/hub/.locks/models--a--b/{}.lock", etag(&onnx_files(1.0)["onnx/model.onnx"]));
    setup.write(&lock, "");
    let lock = File::open(setup.path(&lock)).unwrap();
    lock.lock().unwrap();
    let start = |()| setup.command("run a/b/onnx/model.onnx --inputs in.npz", &[]).spawn().unwrap();
    let (children, deadline) = ([(); 3].map(start), Instant::now() + Duration::from_secs(60));
    // Each asks for the branch and then for the file, before it takes the lock.
    while setup.mock.state().requests.len() < 6 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    std::thread::sleep(Duration::from_millis(200));
    let [requests, early] = setup.mock.take_requests();
    lock.unlock().unwrap();
    let outcomes = children.map(|child| outcome(child.wait_with_output().unwrap()));
    assert!(early.is_empty() && requests.iter().all(|request| request.method == "HEAD"));
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().contains(ONE)));
    assert_eq!(setup.starts(), [0, 0]);
}

#[test]
fn a_language_model_comes_with_its_shards_and_settings() {
    let (setup, (prompt, text)) = (Setup::new(), language::llama_example());
    let files_of = |changes, subfolder: &str| {
        let folder = language::copy("llama", &changes);
        let file = |entry: fs::DirEntry| {
            (format!("{subfolder}{}", entry.file_name().display()), fs::read(entry.path()).unwrap())
        };
        Files::from_iter(fs::read_dir(&folder).unwrap().map(Result::unwrap).map(file))
    };
    let generate = |name: &str, prompt: &str, variables: &[(&str, &str)]| {
        let mut command =
            setup.command(&format!("generate {name} --max-tokens 12 --prompt"), variables);
        outcome(command.arg(prompt).output().unwrap())
    };
    setup.mock.push("main", files_of(json!({ "model_type": "mamba" }), ""));
    assert_fails_with(generate("a/b", &prompt, &[]), &["\"mamba\" is not supported"]);
    assert_eq!(setup.starts(), [0], "the weights are not fetched");

    let commit = setup.mock.push("main", files_of(json!({}), ""));
    assert_eq!(generate("a/b", &prompt, &[]).unwrap(), text);
    assert!(setup.path(&format!("{REPOSITORY}/.no_exist/{commit}/chat_template.jinja")).is_file());
    setup.mock.take_requests();
    assert_eq!(generate("hf:a/b", &prompt, &[]).unwrap(), text);
    assert_eq!(generate("a/b", &prompt, &[("HF_HUB_OFFLINE", "1")]).unwrap(), text);
    assert_eq!(setup.mock.take_requests()[0].len(), 1);
    assert_eq!(generate("old", &prompt, &[]).unwrap(), text);

    let mut files = files_of(json!({}), "chat/");
    files.insert("chat/chat_template.jinja".into(), prompt.into());
    setup.mock.push("v2", files);
    assert_eq!(generate("a/b@v2/chat", "anything", &[]).unwrap(), text);
}
