//! From TOML to rules, keeping the line of everything that may be blamed later.

use std::str::FromStr;
use std::sync::Arc;

use hetr_graph::codec::Codec;
use hetr_graph::{Devices, MicroBatches, Shard};
use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;
use wildmatch::WildMatch;

use super::{At, PlacementError, PlacementFile, Rule};
use crate::{Division, Split, versioned};

const VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: Option<u64>,
    #[serde(default)]
    place: Vec<Table>,
    strategy: Option<StrategyTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StrategyTable {
    devices: Spanned<Names>,
    split: Option<Spanned<String>>,
    shares: Option<Vec<u32>>,
    micro_batches: Option<usize>,
    #[serde(default)]
    recompute: bool,
    offload: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    ops: Spanned<Names>,
    devices: Option<Spanned<Names>>,
    mesh: Option<Spanned<IndexMap<String, usize>>>,
    shares: Option<Spanned<Shares>>,
    parallel: Option<Spanned<String>>,
    split: Option<Spanned<IndexMap<String, String>>>,
    shard: Option<Spanned<Shard>>,
    shard_along: Option<Spanned<String>>,
    compress: Option<Spanned<Codec>>,
    micro_batches: Option<Spanned<MicroBatchTable>>,
    recompute: Option<Spanned<bool>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    fn list(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }

    fn devices(&self) -> Result<Devices, String> {
        self.list().join(",").parse::<Devices>().map_err(|error| error.to_string())
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of whole numbers, or one such list per mesh axis")]
enum Shares {
    First(Vec<u32>),
    ByAxis(IndexMap<String, Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MicroBatchTable {
    axis: String,
    count: Option<usize>,
    shares: Option<Vec<u32>>,
}

struct Reader<'a> {
    text: &'a str,
    lines: versioned::Lines,
    axes: Vec<At<String>>,
}

impl Reader<'_> {
    fn at<T, U>(
        &self,
        source: &Spanned<T>,
        value: Result<U, String>,
    ) -> Result<At<U>, PlacementError> {
        let line = self.lines.at(source.span().start);
        value.map(|value| At { value, line }).map_err(|problem| PlacementError { line, problem })
    }

    /// `name`, with the line on which it stands in a list or table that may span several.
    fn name_in<T>(&self, source: &Spanned<T>, name: &str) -> At<String> {
        let start = source.span().start;
        let is_part = |c: char| c.is_alphanumeric() || "_.*?-".contains(c);
        let stands_alone = |&(at, _): &(usize, &str)| {
            !self.text[..start + at].ends_with(is_part)
                && !self.text[start + at + name.len()..].starts_with(is_part)
        };
        let found = self.text[start..].match_indices(name).find(stands_alone);
        At {
            value: name.trim().to_owned(),
            line: self.lines.at(start + found.map_or(0, |(at, _)| at)),
        }
    }

    fn name_axis<T>(&mut self, source: &Spanned<T>, axis: &str) {
        self.axes.push(self.name_in(source, axis));
    }

    /// Applies one key to the devices, so that a mistake is blamed on that key's line.
    fn refine<T>(
        &self,
        devices: &mut Option<At<Devices>>,
        key: &Option<Spanned<T>>,
        apply: impl FnOnce(Devices, &T) -> Devices,
    ) -> Result<(), PlacementError> {
        let Some(key) = key else { return Ok(()) };
        let At { value, line } =
            self.at(key, devices.take().ok_or("this key needs `devices` beside it".into()))?.value;
        let value = apply(value, key.get_ref());
        self.at(key, value.check())?;
        *devices = Some(At { value, line });
        Ok(())
    }

    fn devices(&mut self, table: &Table) -> Result<Option<At<Arc<Devices>>>, PlacementError> {
        let read = |names: &Spanned<Names>| {
            self.at(
                names,
                names.get_ref().devices().and_then(|devices| devices.check().map(|()| devices)),
            )
        };
        let mut devices = table.devices.as_ref().map(read).transpose()?;
        self.refine(&mut devices, &table.mesh, |devices, axes| devices.mesh(axes.clone()))?;
        self.refine(&mut devices, &table.shares, |devices, shares| match shares {
            Shares::First(shares) => devices.shares(shares.clone()),
            Shares::ByAxis(all) => all.iter().fold(devices, |devices, (axis, shares)| {
                devices.shares_along(axis, shares.clone())
            }),
        })?;
        if let (Some(_), Some(split)) = (&table.parallel, &table.split) {
            self.at::<_, ()>(
                split,
                Err("`split` contradicts `parallel`, which takes the whole mesh".into()),
            )?;
        }
        self.refine(&mut devices, &table.parallel, |devices, axis| devices.parallel(axis))?;
        self.refine(&mut devices, &table.split, |devices, all| {
            all.iter().fold(devices, |devices, (axis, along)| devices.split(axis, along))
        })?;
        self.refine(&mut devices, &table.shard, |devices, what| devices.shard(*what))?;
        if let Some(along) = &table.shard_along {
            let what = table.shard.as_ref().ok_or("this key needs `shard` beside it".to_owned());
            let what = *self.at(along, what)?.value.get_ref();
            self.refine(&mut devices, &table.shard_along, |devices, along| {
                devices.shard_along(along, what)
            })?;
        }
        self.refine(&mut devices, &table.compress, |devices, codec| devices.compress(*codec))?;
        table.parallel.iter().for_each(|axis| self.name_axis(axis, axis.get_ref()));
        table
            .split
            .iter()
            .for_each(|all| all.get_ref().keys().for_each(|axis| self.name_axis(all, axis)));
        Ok(devices.map(|At { value, line }| At { value: Arc::new(value), line }))
    }

    fn word<T: FromStr<Err: ToString>>(
        &self,
        key: &Option<Spanned<String>>,
    ) -> Result<Option<T>, PlacementError> {
        let read = |key: &Spanned<String>| {
            self.at(key, key.get_ref().parse().map_err(|error: T::Err| error.to_string()))
        };
        Ok(key.as_ref().map(read).transpose()?.map(|parsed| parsed.value))
    }

    fn strategy(&self, table: StrategyTable) -> Result<Division, PlacementError> {
        let StrategyTable { devices: names, split, shares, micro_batches, recompute, offload } =
            table;
        let devices = self.at(&names, names.get_ref().devices())?.value.iter().cloned().collect();
        let (split, offload) =
            (self.word(&split)?.unwrap_or_else(Split::data), self.word(&offload)?);
        let division = Division { devices, split, shares, micro_batches, recompute, offload };
        self.at(&names, division.check().map_err(|error| error.to_string())).map(|_| division)
    }

    fn micro_batches(
        &mut self,
        table: &Spanned<MicroBatchTable>,
    ) -> Result<At<Arc<MicroBatches>>, PlacementError> {
        let MicroBatchTable { axis, count, shares } = table.get_ref();
        self.name_axis(table, axis);
        let hint = match (count, shares) {
            (Some(count), None) => {
                Ok(MicroBatches::new(axis.clone(), std::iter::repeat_n(1, *count)))
            }
            (None, Some(shares)) => Ok(MicroBatches::new(axis.clone(), shares.clone())),
            _ => Err("give either `count` or `shares`".to_owned()),
        };
        self.at(table, hint.and_then(|hint| hint.check().map(|()| Arc::new(hint))))
    }

    fn rules(&mut self, table: &Table) -> Result<Vec<Rule>, PlacementError> {
        let devices = self.devices(table)?;
        let micro_batches =
            table.micro_batches.as_ref().map(|table| self.micro_batches(table)).transpose()?;
        let recompute =
            table.recompute.as_ref().map(|flag| self.at(flag, Ok(*flag.get_ref()))).transpose()?;
        let patterns = table.ops.get_ref().list();
        if patterns.is_empty()
            || devices.is_none() && micro_batches.is_none() && recompute.is_none()
        {
            let problem = "a table needs a pattern, and `devices`, `micro_batches` or `recompute`";
            self.at::<_, ()>(&table.ops, Err(problem.into()))?;
        }
        let rule = |pattern: &String| {
            let pattern = self.name_in(&table.ops, pattern);
            let parts = pattern.value.split('.').map(WildMatch::new).collect();
            Rule {
                pattern,
                parts,
                devices: devices.clone(),
                micro_batches: micro_batches.clone(),
                recompute: recompute.clone(),
            }
        };
        Ok(patterns.iter().map(rule).collect())
    }
}

impl FromStr for PlacementFile {
    type Err = PlacementError;

    fn from_str(text: &str) -> Result<Self, PlacementError> {
        let mut reader = Reader { text, lines: versioned::Lines::of(text), axes: Vec::new() };
        let mut rules = Vec::new();
        let Document { place, strategy, .. } = versioned::parse(reader.text, VERSION)?;
        let strategy = strategy.map(|table| reader.strategy(table)).transpose()?;
        for table in &place {
            rules.extend(reader.rules(table)?);
        }
        if rules.is_empty() && strategy.is_none() {
            return Err(PlacementError {
                line: 1,
                problem: "there is no [[place]] table, and no [strategy]".into(),
            });
        }
        Ok(Self { text: reader.text.into(), strategy, rules, axes: reader.axes })
    }
}
