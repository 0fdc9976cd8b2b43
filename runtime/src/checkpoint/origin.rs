//! What a run started from, as its checkpoints record it. Resuming replaces the seeds, the weights
//! and the place in the data, so a run that was given others must not take a checkpoint for its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Position;
use hetr_io::checksums;
use hetr_io::safetensors::Metadata;

/// The CRC-32 of each of some variables, and what the user calls the place that they come from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Values {
    pub name: String,
    pub crcs: BTreeMap<String, u32>,
}

impl Values {
    fn checksum(&self) -> String {
        checksum(self.crcs.iter().map(|(name, crc)| format!("{name}\0{crc:08x}")))
    }

    /// Whether they are those of the checkpoint itself, which resuming would not change.
    fn are_in(&self, metadata: &Metadata) -> bool {
        self.crcs.iter().all(|(name, &crc)| checksums::check_tensor(metadata, name, crc).is_ok())
    }
}

/// One checksum for a list of texts.
pub fn checksum(items: impl IntoIterator<Item = String>) -> String {
    let text: String = items.into_iter().map(|item| item + "\0").collect();
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}

/// What a run was given.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// Whether differences are told by the flags of `hetr train`.
    pub is_command: bool,
    /// The files of the data set, if they are known.
    pub data_name: Option<String>,
    /// Its checksum, if it has one.
    pub data: Option<String>,
    /// How many ranks have data of their own, if they exchange gradients.
    pub ranks: Option<usize>,
    /// Weights that were loaded for the run.
    pub weights: Option<Values>,
    /// Otherwise, those in the model's own files.
    pub model: Option<Values>,
}

impl Origin {
    /// What to write into the checkpoints of a run that goes on from one with the metadata `stored`.
    pub fn record(&self, stored: &Metadata) -> Metadata {
        let is_kept = |key: &str| ["weights", "model"].contains(&key.trim_end_matches(".name"));
        let mut record: Metadata =
            stored.clone().into_iter().filter(|(key, _)| is_kept(key)).collect();
        record.insert(RECORDED.into(), "recorded".into());
        let ranks = self.ranks.map(|count| count.to_string());
        for (key, value) in
            [("data", &self.data), ("data.name", &self.data_name), ("ranks", &ranks)]
        {
            record.extend(value.clone().map(|value| (key.into(), value)));
        }
        let model = self.model.as_ref().filter(|_| !stored.contains_key("weights"));
        for (key, values) in [("weights", self.weights.as_ref()), ("model", model)] {
            let Some(values) = values else { continue };
            record.entry(format!("{key}.name")).or_insert_with(|| values.name.clone());
            // A run that overwrites the file that it started from goes on with both.
            let (known, own) = (record.entry(key.into()).or_default(), values.checksum());
            match known.split(' ').next().filter(|first| !first.is_empty()) {
                None => *known = own,
                Some(first) if !known.contains(&own) => *known = format!("{first} {own}"),
                Some(_) => {}
            }
        }
        record
    }

    /// How this run, which starts at `own`, differs from that of a checkpoint. `best` is the
    /// metadata of the best weights that the checkpoint names.
    pub fn differences(
        &self,
        own: &Position,
        stored: &Position,
        metadata: &Metadata,
        best: Option<&Metadata>,
    ) -> Vec<String> {
        let mut all = self.seeds(own, stored, metadata);
        all.extend(self.data(own, stored, metadata));
        // A run may have overwritten the file that it started from with its best weights.
        let are_best = self.weights.as_ref().zip(best).is_some_and(|(own, best)| own.are_in(best));
        all.extend(self.weights(metadata).filter(|_| !are_best));
        all
    }

    fn seeds(&self, own: &Position, stored: &Position, metadata: &Metadata) -> Vec<String> {
        let order = |seed: Option<u64>| match (seed, self.is_command) {
            (Some(seed), true) => format!("--seed {seed}"),
            (None, true) => "--no-shuffle".into(),
            (Some(seed), false) => format!("samples shuffled by the seed {seed}"),
            (None, false) => "samples in order".into(),
        };
        let graph = |seed: u64| match self.is_command {
            true => order(Some(seed)),
            false => format!("a graph with the seed {seed}"),
        };
        let mut pairs = vec![[own.shuffle, stored.shuffle].map(order)];
        // In a checkpoint of the command without an origin, `--seed` is only that of the shuffling.
        if !self.is_command || metadata.contains_key(RECORDED) {
            pairs.push([own.seed, stored.seed].map(graph));
        }
        pairs.dedup();
        let differing = pairs.into_iter().filter(|[own, stored]| own != stored);
        differing.map(|[own, stored]| format!("it was trained with {stored}, not {own}")).collect()
    }

    fn data(&self, own: &Position, stored: &Position, metadata: &Metadata) -> Option<String> {
        let named =
            |name: Option<&String>| name.map_or(String::new(), |name| format!(" in {name}"));
        let (before, now) = (named(metadata.get("data.name")), named(self.data_name.as_ref()));
        // Another number of ranks has other shares of the data, and can take over between epochs.
        let is_dealt_anew =
            metadata.get("ranks") != self.ranks.map(|count| count.to_string()).as_ref();
        if own.rows != stored.rows && !(is_dealt_anew && stored.row == 0) {
            let (old, new) = (stored.rows, own.rows);
            return Some(format!("it was trained on {old} samples{before}, not {new}{now}"));
        }
        let differs = metadata.get("data")? != self.data.as_ref()? && !is_dealt_anew;
        differs.then(|| match &self.data_name {
            Some(name) if before == now => {
                format!("{name} has changed since it was trained on that")
            }
            Some(name) => format!("it was trained on other samples{before} than those in {name}"),
            None => format!("it was trained on other samples{before} than those of this data set"),
        })
    }

    fn weights(&self, metadata: &Metadata) -> Option<String> {
        let (values, keys) = match &self.weights {
            Some(weights) => (weights, &["weights", "model"][..]),
            None => (self.model.as_ref()?, &["model"][..]),
        };
        let known = keys.iter().filter_map(|&key| metadata.get(key));
        if known.clone().any(|known| known.contains(&values.checksum())) || values.are_in(metadata)
        {
            return None;
        }
        let first = keys.iter().rev().find_map(|key| metadata.get(&format!("{key}.name")));
        let name = &values.name;
        match first {
            Some(first) if first == name => {
                Some(format!("the weights in {name} have changed since it started from them"))
            }
            Some(first) => {
                Some(format!("it started from the weights in {first}, not those in {name}"))
            }
            None if self.weights.is_none() => None,
            None if metadata.contains_key(RECORDED) => {
                Some(format!("it did not start from the weights in {name}"))
            }
            None => {
                hetr_comm::warn!(
                    "the checkpoint does not say which weights it started from; it goes on from its \
                     own, and {name} is not used"
                );
                None
            }
        }
    }
}

/// Whether a checkpoint says nothing of its origin, as those of release 0.1.0 do.
pub(super) fn is_unrecorded(metadata: &Metadata) -> bool {
    !metadata.contains_key(RECORDED)
}

/// Marks a checkpoint that would name its first weights if it had been given any.
const RECORDED: &str = "origin";
