//! One Chrome trace of all devices, and a summary of it.

mod summary;
mod timeline;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hetr_graph::program::Step;
use hetr_launcher::Timings;
use indexmap::IndexMap;
use serde_json::{Value, json};

use self::summary::Summary;
use self::timeline::{Run, Span, micros};
use crate::compile::Compiled;
use crate::error::at;
use crate::{Device, Result};

/// Calls that begin after the file has reached this size count only in the summary.
const MAX_BYTES: u64 = 64 << 20;
const END: &str = "\n]}\n";

/// A trace that is being made. Of several ranks, the first writes it.
#[derive(Debug)]
pub struct Trace {
    path: PathBuf,
    /// Made by the first call. It is whole after each, in case the program is killed.
    file: Option<File>,
    origin: SystemTime,
    /// How many microseconds each device's clock is behind.
    lags: IndexMap<Device, f64>,
    summary: Summary,
    /// The calls that are in the file, and its size.
    written: (usize, u64),
    error: Option<io::Error>,
}

impl Trace {
    pub fn new(path: PathBuf) -> Self {
        let (file, lags, summary, written, error) = Default::default();
        Self { path, file, origin: SystemTime::now(), lags, summary, written, error }
    }

    /// Comes before each call, so that a file that cannot be made stops the first.
    pub fn open(&mut self) -> Result<()> {
        if self.file.is_none() && crate::rank() == 0 {
            let (path, mut file) = at(&self.path, claim)?;
            self.path = path;
            self.file = Some(at(&self.path, |_| {
                write!(file, "{{\"traceEvents\":[\n{}{END}", name("process", 0, 0, "caller"))?;
                Ok(file)
            })?);
        }
        Ok(())
    }

    fn since_origin(&self, time: SystemTime) -> f64 {
        time.duration_since(self.origin).map_or_else(|early| -micros(early.duration()), micros)
    }

    /// Adds a `call` of a plan, with the timings of each of its devices.
    pub fn record(&mut self, compiled: &Compiled, call: Range<SystemTime>, timings: &[Timings]) {
        if self.file.is_none() {
            return;
        }
        let call = self.since_origin(call.start)..self.since_origin(call.end);
        let kernel = |step: &Step| matches!(step, Step::Kernel(_)).then(|| step.summary().what);
        let kernels = compiled
            .all_parts()
            .iter()
            .map(|part| part.program.steps.iter().filter_map(kernel).collect());
        let kernels: Vec<Vec<_>> = kernels.collect();
        let (mut events, mut runs) = (Vec::new(), Vec::new());
        for ((device, timings), kernels) in compiled.devices.iter().zip(timings).zip(&kernels) {
            if !self.lags.contains_key(device) {
                let process = self.lags.len() + 1;
                events.push(name("process", process, 0, &device.to_string()));
                events.extend(
                    [(0, "kernels"), (1, "beside the kernels")]
                        .map(|(lane, text)| name("thread", process, lane, text)),
                );
            }
            let began = self.since_origin(timings.began);
            let lag = self.lags.entry(device.clone()).or_default();
            *lag = align(*lag, began..began + micros(timings.total), &call);
            runs.push(Run { timings, began: began + *lag, kernels });
        }
        let has_room = self.written.1 < MAX_BYTES && self.error.is_none();
        events.push(event("call", "call", 0, 0, &call));
        for (device, spans) in compiled.devices.iter().zip(timeline::spans(&runs)) {
            self.summary.add(device, &spans);
            let process = self.lags.get_index_of(device).map_or(0, |at| at + 1);
            events.extend(spans.iter().filter(|_| has_room).map(
                |Span { activity, name, time, is_beside }| {
                    event(
                        name,
                        &format!("{activity:?}").to_lowercase(),
                        process,
                        usize::from(*is_beside),
                        time,
                    )
                },
            ));
        }
        self.summary.calls += 1;
        self.summary.time += call.end - call.start;
        if has_room {
            // The call has taken effect, so a full disk must not fail it.
            self.error = self.append(&events).err();
        }
    }

    fn append(&mut self, events: &[Value]) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let text: String =
            events.iter().map(|event| format!(",\n{event}")).chain([END.into()]).collect();
        let start = file.seek(io::SeekFrom::End(-(END.len() as i64)))?;
        file.write_all(text.as_bytes()).inspect_err(|_| {
            let back = file.set_len(start).and_then(|()| file.seek(io::SeekFrom::Start(start)));
            _ = back.and_then(|_| file.write_all(END.as_bytes()));
        })?;
        self.written = (self.written.0 + 1, start + text.len() as u64);
        Ok(())
    }

    /// Prints the summary, if there has been a call.
    pub fn finish(self) {
        let Self { path, summary, written: (written, _), error, .. } = self;
        if summary.calls > 0 {
            let why = error.map(|error| format!(" ({error})")).unwrap_or_default();
            let heading = format!(
                "trace: {written} of {} calls are in {}{why}",
                summary.calls,
                path.display()
            );
            let _ = writeln!(io::stderr(), "{heading}\n{summary}");
        }
    }
}

/// An empty file at `path`, or at `NAME.1.json` and so on while other transformers write there.
fn claim(path: &Path) -> io::Result<(PathBuf, File)> {
    let (mut own, mut number) = (path.to_owned(), 0);
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(&own)?;
        if !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return file.set_len(0).map(|()| (own, file));
        }
        number += 1;
        own = path.with_extension(format!("{number}.json"));
    }
}

/// The nearest to `lag` that puts a device's `run` inside the `call` that caused it. Clocks that
/// agree are left alone, and others are right to within a message's latency.
fn align(lag: f64, run: Range<f64>, call: &Range<f64>) -> f64 {
    lag.min(call.end - run.end).max(call.start - run.start)
}

fn name(of: &str, process: usize, lane: usize, name: &str) -> Value {
    json!({"ph": "M", "name": format!("{of}_name"), "pid": process, "tid": lane, "args": {"name": name}})
}

fn event(name: &str, category: &str, process: usize, lane: usize, time: &Range<f64>) -> Value {
    let [start, end] = [time.start, time.end].map(|micros| (micros * 1e3).round());
    let name = if category == "waiting" { format!("waiting for {name}") } else { name.into() };
    json!({"ph": "X", "name": name, "cat": category, "pid": process, "tid": lane, "ts": start / 1e3, "dur": (end - start) / 1e3})
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_clock_is_moved_only_as_far_as_its_call_shows_that_it_is_wrong() {
        let lags = [12.0..17.0, 1012.0..1017.0, -988.0..-983.0]
            .map(|run| super::align(0.0, run, &(10.0..20.0)));
        assert_eq!(lags, [0.0, -997.0, 998.0]);
    }
}
