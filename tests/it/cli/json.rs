//! `--json`, and progress on a terminal.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use serde_json::json;

use super::*;

/// All of stdout, which must be lines of JSON.
fn lines(command: &mut Command, input: &str) -> Vec<Value> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    printed.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn results_and_errors_come_as_json() {
    let folder = Folder::new();
    let all = |line: &str| lines(&mut folder.command(&format!("--json {line}")), "");
    let y = json!({ "dtype": "f32", "shape": [3, 2], "values": Y.concat() });
    assert_eq!(all("run model.json --inputs in.npz"), [json!({ "outputs": { "y": y } })]);
    let written = json!({ "outputs": { "y": { "dtype": "f32", "shape": [3, 2] } } });
    assert_eq!(all("run model.json --inputs in.npz -o out.npz"), [written]);
    folder.write(
        "odd.npz",
        Arrays::new().with("x", &literal![[f32::NAN, 0., 0.], [3e38, 3e38, 3e38]]),
    );
    let odd = &all("run model.json --inputs odd.npz")[0]["outputs"]["y"]["values"];
    assert_eq!(*odd, json!(["NaN", "NaN", "inf", "inf"]));

    assert_eq!(all("check model.json --inputs in.npz"), [json!({ "tolerance": 1e-4 })]);
    let listing = &all("plan model.json --axis batch=2 --after simplify")[0]["text"];
    assert!(listing.as_str().unwrap().contains("f32[batch=2"));
    assert!(all("run absent.json")[0]["error"].as_str().unwrap().starts_with("absent.json: "));
    assert!(all("completions zsh")[0]["script"].as_str().unwrap().starts_with("#compdef hetr"));
    assert_eq!(all("launch -n 2 -- true"), [json!({ "ranks": 2, "servers": 0 })]);

    // At a rate of zero, the loss is the mean square of the outputs.
    let data = Arrays::read(folder.path("in.npz")).unwrap();
    folder.write("data.npz", data.with("t", &hetr::ndarray::Array2::<f32>::zeros((3, 2))));
    let trained =
        &all("train model.json --data data.npz --label t --loss mse --lr 0 --epochs 2 -o w.npz")[0];
    let loss = Y.concat().iter().map(|&y| f64::from(y * y) / 6.0).sum::<f64>();
    assert_close(&[trained["epochs"][1]["metrics"]["loss"].as_f64().unwrap()], &[loss]);
    assert_eq!(trained["trained"], json!(["w", "b"]));

    let devices = all("devices --test scatter --devices cpu:0");
    assert_eq!(devices[0]["devices"][0]["device"], "cpu:0");
    assert!(devices.len() > 1 && devices[1..].iter().all(|row| row["passed"] == true));
}

#[test]
fn a_chat_prints_a_line_for_each_reply() {
    let (model, (prompt, text)) =
        (crate::language::copy("llama", &json!({})), crate::language::llama_example());
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    let mut chat = Folder::new().command("chat --json --max-tokens 12");
    let replies =
        lines(chat.arg(model.path()).current_dir(&model), &format!("{prompt}\n{prompt}\n"));
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| &reply["text"])), [&*text; 2]);
    assert_eq!(replies[0]["end"], "max_tokens");
}

/// Runs a line of a shell on a terminal, where `$HETR` is the command.
fn on_a_terminal(line: &str, folder: &std::path::Path) -> Command {
    let mut terminal = Command::new("script");
    terminal.args(["-qec", line, "/dev/null"]).current_dir(folder);
    terminal.env("HETR", env!("CARGO_BIN_EXE_hetr")).env("TERM", "xterm").stdin(Stdio::null());
    terminal
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs util-linux's script")]
fn a_chat_keeps_its_prompt_out_of_a_redirected_stdout() {
    let model = crate::language::copy("llama", &json!({}));
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    let mut chat = on_a_terminal("\"$HETR\" chat . --json --max-tokens 2 >out", model.path());
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut shown, mut keys) =
        (BufReader::new(chat.stdout.take().unwrap()), chat.stdin.take().unwrap());
    // Each line is typed at its prompt. The first prompt follows the help.
    for (before, line) in [("leaves.", "Hi\r"), ("tokens/s", "/exit\r")] {
        let mut lines = shown.by_ref().lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains(before)));
        keys.write_all(line.as_bytes()).unwrap();
    }
    assert!(chat.wait().unwrap().success());
    let reply: Value =
        serde_json::from_slice(&fs::read(model.path().join("out")).unwrap()).unwrap();
    assert_eq!(reply["end"], "max_tokens");
}

#[test]
fn servers_say_where_they_listen() {
    let (folder, model) = (Folder::new(), crate::language::copy("llama", &json!({})));
    for line in ["node", "parameter-server", &format!("serve {}", model.path().display())] {
        let mut command = folder.command(&format!("{line} --json --listen 127.0.0.1:0"));
        command
            .env("HETR_JOB_SECRET", "sixteen or more letters")
            .env("HETR_CACHE", folder.path(""));
        let mut server = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let first = BufReader::new(server.stdout.take().unwrap()).lines().next();
        let said = first.and_then(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
        let said = said.unwrap_or_default();
        let connection = said["listen"].as_str().map(std::net::TcpStream::connect);
        _ = (server.kill(), server.wait());
        assert!(connection.is_some_and(|socket| socket.is_ok()), "{line}: {said}");
        assert_eq!(said["key"].is_string(), line == "node");
    }
}

/// Without `--calls`, `bench` takes two seconds on any machine.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs util-linux's script")]
fn long_work_shows_progress_on_a_terminal_alone() {
    let (folder, bench) = (Folder::new(), "bench model.json --inputs in.npz --threads 1");
    let shown =
        outcome(&mut on_a_terminal(&format!("\"$HETR\" {bench}"), folder.0.path())).unwrap();
    assert!(shown.contains("timing calls, 1s") && shown.contains("later calls"), "{shown}");
    assert_eq!(folder.remarks(bench), "");
}
