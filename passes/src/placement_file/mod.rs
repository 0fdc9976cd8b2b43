//! Placement files: hints in TOML, for ops matched by name. `docs/reference/placement.md` describes them.

mod read;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hetr_graph::{Devices, MicroBatches, Module, Op, SourceOp};
use indexmap::IndexSet;
use wildmatch::WildMatch;

/// A mistake in a placement file or a cluster file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
#[non_exhaustive]
pub struct PlacementError {
    /// Counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub problem: String,
}

/// A value and the line that it stands on.
#[derive(Clone, Debug)]
struct At<T> {
    value: T,
    line: usize,
}

/// One pattern of one table.
#[derive(Clone, Debug)]
struct Rule {
    pattern: At<String>,
    /// One per dotted part of the pattern.
    parts: Vec<WildMatch>,
    devices: Option<At<Arc<Devices>>>,
    micro_batches: Option<At<Arc<MicroBatches>>>,
    recompute: Option<At<bool>>,
}

impl Rule {
    /// The part of a source op's name that the pattern matches: all of it, or an enclosing scope.
    /// Inputs follow their readers and updates their variables, unless the pattern spells them out.
    fn matched<'a>(&self, source_op: &'a SourceOp, is_input: bool) -> Option<&'a str> {
        let (name, pattern) = (source_op.name.as_str(), &self.pattern.value);
        if is_input && pattern != name
            || source_op.follows.is_some() && pattern.starts_with(['*', '?'])
        {
            return None;
        }
        let (mut names, mut end) = (name.split('.'), 0);
        for part in &self.parts {
            end += names.next().filter(|name| part.matches(name))?.len() + 1;
        }
        Some(&name[..end - 1])
    }

    /// A deeper pattern wins, and then one with more plain characters.
    fn strength(&self) -> (usize, usize) {
        (self.parts.len(), self.pattern.value.chars().filter(|c| !"*?".contains(*c)).count())
    }
}

/// Hints kept apart from the model.
#[derive(Clone, Debug)]
pub struct PlacementFile {
    /// As it was written.
    pub text: String,
    /// For the ops that its rules leave without devices.
    pub strategy: Option<crate::Division>,
    rules: Vec<Rule>,
    /// The tensor axes that it names.
    axes: Vec<At<String>>,
}

/// What the strongest of the matching rules says for one key, and the scope that it matched.
fn strongest<'a, T: PartialEq>(
    name: &str,
    matches: &[(&'a Rule, &'a str)],
    key: impl Fn(&'a Rule) -> &'a Option<At<T>>,
) -> Result<Option<(&'a T, &'a str)>, PlacementError> {
    let said = || {
        matches
            .iter()
            .filter_map(|&(rule, scope)| Some((rule.strength(), key(rule).as_ref()?, scope)))
    };
    let Some((strength, last, scope)) = said().max_by_key(|said| said.0) else { return Ok(None) };
    match said().find(|said| said.0 == strength && said.1.value != last.value) {
        Some((_, other, _)) => Err(PlacementError {
            line: last.line,
            problem: format!("it contradicts line {} for {name:?}", other.line),
        }),
        None => Ok(Some((&last.value, scope))),
    }
}

/// The first few different `names`, and how many follow.
fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names.collect::<IndexSet<_>>());
    match names.split_at_checked(12) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

impl PlacementFile {
    /// For each source op, the numbers of the rules that match it, in order, with what they match.
    fn matches<'a>(&self, module: &'a Module) -> Vec<Vec<(usize, &'a str)>> {
        let inputs = module.nodes.iter().filter(|node| matches!(node.op, Op::Input(_)));
        let inputs: HashSet<_> = inputs.map(|node| node.origin.source_op.index()).collect();
        // A name is tried only with the patterns that start as it does.
        let mut by_start = HashMap::<_, Vec<_>>::new();
        for (number, rule) in self.rules.iter().enumerate() {
            let start = rule.pattern.value.split(['*', '?']).next().unwrap_or_default();
            by_start.entry(start.as_bytes()).or_default().push(number);
        }
        let lengths: HashSet<_> = by_start.keys().map(|start| start.len()).collect();
        let of = |(at, source_op): (usize, &'a SourceOp)| {
            let starts = lengths.iter().filter_map(|&len| source_op.name.as_bytes().get(..len));
            let matched = |&number: &usize| {
                Some((number, self.rules[number].matched(source_op, inputs.contains(&at))?))
            };
            let rules = starts.filter_map(|start| by_start.get(start)).flatten();
            let mut all = Vec::from_iter(rules.filter_map(matched));
            all.sort_unstable();
            all
        };
        module.source_ops.iter().enumerate().map(of).collect()
    }

    /// Writes the file's hints over those that the ops have.
    pub fn write_hints(&self, module: &mut Module) -> Result<(), PlacementError> {
        if let Some(At { value, line }) =
            self.axes.iter().find(|axis| !module.axis_names.contains(&axis.value))
        {
            return Err(PlacementError {
                line: *line,
                problem: format!(
                    "the graph has no axis {value:?}; it has {}",
                    listed(module.axis_names.iter().map(String::as_str))
                ),
            });
        }
        let matches = self.matches(module);
        let used: HashSet<_> = matches.iter().flatten().map(|&(number, _)| number).collect();
        if let Some(number) = (0..self.rules.len()).find(|number| !used.contains(number)) {
            let At { value, line } = &self.rules[number].pattern;
            let scopes = listed(
                module.source_ops.iter().filter_map(|source_op| source_op.name.split('.').next()),
            );
            let problem = format!(
                "the pattern {value:?} matches no op; names start with {scopes}. Printing the graph \
                 or its plan shows them all"
            );
            return Err(PlacementError { line: *line, problem });
        }

        let (mut source_ops, mut regions) = ((*module.source_ops).clone(), IndexSet::new());
        for (source_op, matches) in source_ops.iter_mut().zip(matches) {
            let matches = matches.into_iter().map(|(number, scope)| (&self.rules[number], scope));
            let (name, matches) = (&source_op.name, Vec::from_iter(matches));
            if let Some((devices, _)) = strongest(name, &matches, |rule| &rule.devices)? {
                source_op.hint.devices = Some(devices.clone());
            }
            if let Some((micro_batches, _)) = strongest(name, &matches, |rule| &rule.micro_batches)?
            {
                source_op.hint.micro_batches = Some(micro_batches.clone());
            }
            if let Some((&recompute, scope)) = strongest(name, &matches, |rule| &rule.recompute)? {
                // The builder numbers its regions by source op, so these come after them all.
                source_op.hint.recompute = recompute
                    .then(|| (module.source_ops.len() + regions.insert_full(scope).0) as u32);
            }
        }
        module.source_ops = Arc::new(source_ops);
        Ok(())
    }
}
