//! `hetr serve` with a pipeline over two nodes, while clients keep asking.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::super::nodes::{Node, client, list};
use super::*;

/// The status and the body.
fn ask(prompt: &str) -> (u64, Value) {
    let body = json!({ "prompt": prompt, "max_tokens": 12, "temperature": 0 }).to_string();
    let (mut socket, mut answer) = (TcpStream::connect("127.0.0.1:8000").unwrap(), String::new());
    let head = "POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length";
    socket.set_read_timeout(Some(3 * PROMPTLY)).unwrap();
    write!(socket, "{head}: {}\r\n\r\n{body}", body.len()).unwrap();
    socket.read_to_string(&mut answer).expect("no request hangs");
    let body = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
    (numbers_after(&answer, " ")[0], body)
}

#[test]
#[ignore = "needs network namespaces"]
fn a_server_answers_rightly_or_with_503_and_comes_back() {
    if !is_among_hosts() {
        return;
    }
    let (model, (prompt, text)) =
        (crate::language::copy("llama", &json!({})), crate::language::llama_example());
    let (mut nodes, mut random) = ([1, 2].map(|host| Node::on(host, "")), Rng::with_seed(3));
    let serve = format!("hetr serve {} --split pipeline --batch 2", model.path().display());
    let mut server = client().run(&format!("{serve} --nodes {}", list(&nodes)));
    server.await_text("serving", 1);

    let [served, refused] = [0, 0].map(AtomicUsize::new);
    let grows = |count: &AtomicUsize| {
        let before = count.load(Ordering::SeqCst);
        let has_grown =
            within(EVENTUALLY, || (count.load(Ordering::SeqCst) > before + 2).then_some(()));
        assert!(has_grown.is_some(), "{}", server.log());
    };
    thread::scope(|scope| {
        let mut clients = Vec::new();
        for _ in 0..2 {
            let (client, is_wanted) = std::sync::mpsc::channel::<()>();
            let (served, refused, prompt, text) = (&served, &refused, &prompt, &text);
            clients.push(client);
            scope.spawn(move || {
                while is_wanted
                    .recv_timeout(Duration::from_millis(10))
                    .is_err_and(|error| error == std::sync::mpsc::RecvTimeoutError::Timeout)
                {
                    let count = match ask(prompt) {
                        (200, body) if body["choices"][0]["text"] == **text => served,
                        (503, _) => refused,
                        other => panic!("{other:?}"),
                    };
                    count.fetch_add(1, Ordering::SeqCst);
                }
            });
        }
        grows(&served);
        for (_, fault) in faults() {
            let victim = random.usize(..2);
            let (process, host) = (nodes[victim].id(), format!("host{}", victim + 1));
            fault.strike(process, &host, &mut random);
            grows(&refused);
            fault.mend(process, &host);
            if fault == Fault::Kill {
                nodes[victim] = Node::on(victim + 1, "");
            }
            grows(&served);
        }
    });
    assert!(signal(server.starter(), "TERM") && server.ends(PROMPTLY), "{}", server.log());
    nodes.iter().for_each(Node::becomes_idle);
}
