//! `--trace`.

use std::path::Path;
use std::process::Command;

use hetr::{Device, Error, Graph, Launcher};
use serde_json::Value;

use crate::common::*;

pub struct Event {
    pub name: String,
    pub category: String,
    pub is_beside: bool,
    time: [f64; 2],
}

/// Those of one device, or of the caller, in the order in which they begin.
pub fn events(path: &Path, process: &str) -> Vec<Event> {
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let all = trace["traceEvents"].as_array().unwrap();
    let named = all
        .iter()
        .find(|event| event["name"] == "process_name" && event["args"]["name"] == process);
    let own =
        all.iter().filter(|event| event["ph"] == "X" && event["pid"] == named.unwrap()["pid"]);
    let event = |event: &Value| {
        let [name, category] = ["name", "cat"].map(|key| event[key].as_str().unwrap().into());
        let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        Event { name, category, is_beside: event["tid"] == 1, time: [start, start + length] }
    };
    let mut events: Vec<_> = own.map(event).collect();
    events.sort_by(|a, b| a.time[0].total_cmp(&b.time[0]));
    events
}

on_both_launchers!(every_device_is_in_one_trace_on_one_clock);
fn every_device_is_in_one_trace_on_one_clock(launcher: Launcher) {
    let (g, folder, name) = (Graph::new(), tempfile::tempdir().unwrap(), "a \"quoted\" \\ <name>");
    let (path, axis) = (folder.path().join("trace.json"), g.axis("element", 3));
    let sent = g.on(Device::cpu(0), || variable(&g, name, &[axis], [1.0, 2.0, 3.0]));
    let doubled = g.on(Device::cpu(1), || sent + sent);
    let hetr = builder(launcher).trace(&path).build().unwrap();
    let computation = hetr.computation([doubled]).unwrap();
    for _ in 0..3 {
        assert_eq!(values(&computation.run([]).unwrap(), doubled), [2.0, 4.0, 6.0]);
    }
    // The file is whole while the transformer is still open.
    let calls = events(&path, "caller");
    for device in ["cpu:0", "cpu:1"] {
        let events = events(&path, device);
        for call in &calls[calls.len() - 3..] {
            let is_inside = |event: &&Event| {
                call.time[0] - 0.01 <= event.time[0] && event.time[1] <= call.time[1] + 0.01
            };
            let inside: Vec<_> = events.iter().filter(is_inside).collect();
            assert!(inside.iter().any(|event| event.category == "compute"));
            assert!(
                inside.iter().any(|event| event.name.ends_with(&format!("the transfer of {name}")))
            );
        }
    }
}

#[test]
fn a_file_that_cannot_be_made_stops_the_first_call() {
    let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let hetr =
        builder(Launcher::Threads).trace(folder.path().join("no/trace.json")).build().unwrap();
    let x = variable(&g, "x", &[], [1.0]);
    let outcome = hetr.computation([x + x]).unwrap().run([]);
    assert!(matches!(outcome, Err(Error::File { .. })));
}

#[test]
fn ranks_of_the_command_write_one_trace_and_one_summary() {
    let (g, folder, hetr) =
        (Graph::new(), tempfile::tempdir().unwrap(), env!("CARGO_BIN_EXE_hetr"));
    let x = g.input::<f32>("x", g.axis("batch", 4));
    (x * x).sum(x.axes()[0]).named("energy");
    std::fs::write(folder.path().join("model.json"), g.to_json().unwrap()).unwrap();
    let inputs = hetr::data::Arrays::new().with("x", &counting(&[4]));
    inputs.write(folder.path().join("x.npz")).unwrap();
    let run = "run model.json --inputs x.npz --result energy --split data --output y.npz --trace trace.json";
    let mut command = Command::new(hetr);
    command.args(["launch", "-n", "2", "--", hetr]).args(run.split(' ')).current_dir(&folder);
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && said.matches("bottleneck: ").count() == 1, "{said}");
    for device in ["cpu:0", "cpu:1"] {
        assert!(
            events(&folder.path().join("trace.json"), device)
                .iter()
                .any(|event| event.category == "compute")
        );
    }
}
