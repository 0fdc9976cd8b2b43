//! The communication steps of a program, as a child carries them out.

use std::collections::HashMap;
use std::ops::Range;

use hetr_backends::HostStep;
use hetr_comm::{Communicator, Error, Memory, Transport};
use hetr_graph::Device;
use hetr_graph::program::{Collective, Program, Sparse, Step};

/// A [`HostStep`], with ranks for devices.
pub struct Action {
    pub kind: Kind,
    /// What it does or waits for, in the user's words.
    pub label: String,
    /// The ranks that take part.
    pub ranks: Vec<usize>,
    /// Whether it is a transfer that is waited for before any kernel runs.
    pub is_urgent: bool,
}

pub enum Kind {
    Exchange {
        sends: Vec<(usize, Range<usize>)>,
        receives: Vec<(usize, Range<usize>)>,
        sparse: Option<Sparse>,
    },
    Collective {
        collective: Collective,
        input: Range<usize>,
        output: Range<usize>,
    },
    Commit,
    /// For this many of the actions.
    Wait(usize),
}

impl Action {
    pub fn all(
        program: &Program,
        steps: Vec<HostStep>,
        rank_of: &HashMap<Device, usize>,
    ) -> Vec<Self> {
        let ranks = |group: &[Device]| group.iter().map(|device| rank_of[device]).collect();
        let messages = |all: &[(Device, Range<usize>)]| {
            Vec::from_iter(all.iter().map(|(peer, bytes)| (rank_of[peer], bytes.clone())))
        };
        // The number of each step's label. A wait has none of its own.
        let labels = program.steps.iter().scan(0, |next, step| {
            let has_label = !matches!(step, Step::Kernel(_) | Step::Wait { .. });
            Some(std::mem::replace(next, *next + usize::from(has_label)))
        });
        let labels: Vec<_> = labels.collect();
        let (mut actions, mut transfers): (Vec<Self>, Vec<usize>) = Default::default();
        for HostStep { step, origin } in steps {
            let mut label = program.labels.get(labels[origin]).map_or("a transfer", String::as_str);
            transfers.extend(step.is_transfer().then_some(actions.len()));
            let (kind, ranks) = match step {
                Step::Kernel(_) => unreachable!("the back end keeps the kernels"),
                Step::Exchange { sends, receives, sparse } => {
                    let (sends, receives) = (messages(&sends), messages(&receives));
                    let mut ranks: Vec<_> =
                        sends.iter().chain(&receives).map(|message| message.0).collect();
                    ranks.sort_unstable();
                    ranks.dedup();
                    (Kind::Exchange { sends, receives, sparse }, ranks)
                }
                Step::Collective { collective, input, output } => {
                    let ranks = ranks(&collective.group);
                    (Kind::Collective { collective, input, output }, ranks)
                }
                Step::Commit { group } => (Kind::Commit, ranks(&group)),
                Step::Wait { pending } => {
                    let last = transfers.iter().rev().nth(pending);
                    label = last.map_or(label, |&last| &actions[last].label);
                    (Kind::Wait(last.map_or(0, |last| last + 1)), Vec::new())
                }
            };
            actions.push(Self {
                kind,
                label: label.into(),
                ranks,
                is_urgent: program.steps.get(origin + 1) == Some(&Step::Wait { pending: 0 }),
            });
        }
        actions
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, Kind::Exchange { .. } | Kind::Collective { .. })
    }

    /// Carries it out, if it is a transfer.
    pub fn transfer(
        &self,
        communicator: &mut Communicator<impl Transport>,
        memory: &mut impl Memory,
    ) -> Result<(), Error> {
        match &self.kind {
            Kind::Exchange { sends, receives, sparse: None } => {
                communicator.exchange_in(memory, sends, receives)
            }
            Kind::Exchange { sends, receives, sparse: Some(sparse) } => {
                communicator.exchange_rows_in(memory, sends, receives, sparse.row_bytes)
            }
            Kind::Collective { collective, input, output } => {
                let (input, output) = memory.lend(input.clone(), output.clone());
                communicator.collective(collective, &self.ranks, input, output)
            }
            Kind::Commit | Kind::Wait(_) => Ok(()),
        }
    }
}
