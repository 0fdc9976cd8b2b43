//! A server's table as a safetensors file. Its metadata has as JSON all but the tensors, which it
//! names by their position.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use hetr_graph::Array;
use hetr_io::checksums::Format;
use hetr_io::refuse;
use hetr_io::safetensors::Reader;
use serde::{Deserialize, Serialize};

use super::Key;
use super::contribution::Contribution;
use super::journal;
use super::part::{Part, Round, check_contribution};
use super::protocol::{Job, WorkerState};
use super::table::Table;
use super::tensor_type::TensorType;

#[derive(Serialize, Deserialize)]
struct Contents {
    job: Job,
    /// By rank. There are none if the workers had all left.
    #[serde(rename = "standings")]
    worker_states: Vec<WorkerState>,
    #[serde(rename = "forms")]
    types: Vec<(Key, TensorType)>,
    parts: Vec<Stored>,
    /// The id of the log of later changes.
    #[serde(default)]
    log: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    key: Key,
    value: usize,
    states: BTreeMap<String, usize>,
    pushes: Vec<u64>,
    rounds: BTreeMap<u64, Round<usize>>,
    #[serde(default)]
    is_new: bool,
}

/// A table at one moment. It shares the tensors, so the table can go on while this is written.
pub struct Snapshot {
    contents: Contents,
    arrays: Vec<Arc<Array>>,
}

fn convert<A, B>(
    rounds: &BTreeMap<u64, Round<A>>,
    mut to: impl FnMut(&Contribution<A>) -> io::Result<B>,
) -> io::Result<BTreeMap<u64, Round<B>>> {
    let mut converted = BTreeMap::<_, Round<B>>::new();
    for (&number, round) in rounds {
        for (&rank, (contribution, action)) in round {
            let contribution = Contribution {
                values: to(contribution)?,
                rows: contribution.rows.clone(),
                weight: contribution.weight,
            };
            converted.entry(number).or_default().insert(rank, (contribution, action.clone()));
        }
    }
    Ok(converted)
}

impl Snapshot {
    pub fn of(table: &Table, job: Job, is_over: bool) -> io::Result<Self> {
        let (mut arrays, mut parts) = (Vec::new(), Vec::new());
        // The next job then counts its own pushes.
        let is_complete = is_over && table.active(|_, _| true).is_empty();
        let mut keep = |array: &Arc<Array>| {
            arrays.push(array.clone());
            arrays.len() - 1
        };
        for (key, part) in &table.parts {
            if part.damage.is_some() {
                return refuse(format!(
                    "it is kept as it was, since an update of key {key} failed"
                ));
            }
            parts.push(Stored {
                key: key.clone(),
                value: keep(&part.value),
                states: part
                    .states
                    .iter()
                    .map(|(name, state)| (name.clone(), keep(state)))
                    .collect(),
                pushes: if is_complete { vec![0; job.workers] } else { part.pushes.clone() },
                rounds: convert(&part.rounds, |contribution| Ok(keep(&contribution.values)))?,
                is_new: part.is_new,
            });
        }
        let worker_states =
            table.workers.iter().filter(|_| !is_over).map(|worker| worker.state.clone());
        let types = table.types.clone().into_iter().collect();
        Ok(Self {
            contents: Contents {
                job,
                worker_states: worker_states.collect(),
                types,
                parts,
                log: None,
            },
            arrays,
        })
    }

    /// Replaces the file in one step.
    pub fn write(mut self, path: &Path, log: Option<u64>) -> io::Result<()> {
        self.contents.log = log;
        let names = Vec::from_iter((0..self.arrays.len()).map(|at| at.to_string()));
        let arrays = names.iter().map(String::as_str).zip(self.arrays.iter().map(Arc::as_ref));
        let metadata = [("contents".into(), serde_json::to_string(&self.contents)?)];
        Format::Snapshot.write(path, metadata.into(), &Vec::from_iter(arrays))
    }

    /// Fills an empty `table`, from the log too. It has no workers afterwards if their job was over.
    pub fn restore(path: &Path, table: &mut Table) -> io::Result<Job> {
        let Some((metadata, arrays)) = Format::Snapshot.read(Reader::new(File::open(path)?)?)?
        else {
            return refuse("it is not the snapshot of a parameter server");
        };
        let damaged = || io::Error::other("it is damaged: its contents do not fit its tensors");
        let Contents { job, worker_states, types, parts, log } =
            serde_json::from_str(metadata.get("contents").ok_or_else(damaged)?)?;
        let arrays =
            BTreeMap::from_iter(arrays.into_iter().map(|(name, array)| (name, Arc::new(array))));
        let array = |at: usize| arrays.get(&at.to_string()).cloned().ok_or_else(damaged);

        table.begin(worker_states.len(), job.is_async);
        table
            .workers
            .iter_mut()
            .zip(worker_states)
            .for_each(|(worker, state)| worker.state = state);
        table.types = types.into_iter().collect();
        for Stored { key, value, states, pushes, rounds, is_new } in parts {
            let mut part = Part::new(array(value)?, 0);
            part.is_new = is_new;
            let (ty, is_whole) = (TensorType::of(&part.value), pushes.len() == job.workers);
            part.rounds = convert(&rounds, |contribution| {
                let values = array(contribution.values)?;
                check_contribution(&ty, contribution.rows.as_deref(), &values)
                    .or_else(refuse)
                    .map(|()| values)
            })?;
            let states = states.into_iter().map(|(name, at)| Ok((name, array(at)?)));
            (part.states, part.pushes) = (states.collect::<io::Result<_>>()?, pushes);
            table.parts.insert(key, is_whole.then_some(part).ok_or_else(damaged)?);
        }
        log.map_or(Ok(()), |log| journal::replay(path, log, table))?;
        // Any optimizer that a worker brings prevails over these, be it of this job or of a later
        // one.
        let rules = table.workers.iter_mut().flat_map(|worker| &mut worker.state.rule);
        rules.for_each(|rule| rule.revision = 0);
        Ok(job)
    }
}
