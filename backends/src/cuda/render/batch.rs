//! Puts independent kernels into one launch, each with its own blocks. A launch takes microseconds
//! however little it does, and an optimizer or a step of decoding has hundreds of small kernels.

use indexmap::IndexSet;

use super::function::Launch;
use super::{Action, Command, Renderer};
use crate::codegen::footprint::Footprint;

/// How many launches a kernel may move ahead of.
const WINDOW: usize = 8;
const MAX_MEMBERS: usize = 64;
/// What fits the 4 KiB that every driver allows.
const MAX_ARGUMENTS: usize = 512;
const MAX_BLOCKS: usize = i32::MAX as usize;

/// Kernels of one class have blocks of one size and need about as many registers.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Map,
    MatrixVector,
}

pub enum Work {
    Launch(Launch, Option<Class>),
    Other(Action),
}

/// The work of one kernel.
pub struct Rendered {
    pub(super) work: Vec<Work>,
    pub footprint: Footprint,
    pub(super) uses_scratch: bool,
    /// Its position among the kernels of the program, unless it serves a collective.
    pub(super) number: Option<usize>,
}

/// One kernel, or if they have a class, any number that are one launch each.
struct Batch {
    class: Option<Class>,
    members: Vec<(Work, Option<usize>)>,
    footprint: Footprint,
}

impl Batch {
    fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.members.iter().filter_map(|(work, _)| match work {
            Work::Launch(launch, _) => Some(launch),
            Work::Other(_) => None,
        })
    }

    fn has_room_for(&self, other: &Self) -> bool {
        let both = || self.launches().chain(other.launches());
        self.class == other.class
            && self.members.len() < MAX_MEMBERS
            && both().map(|launch| launch.arguments.len()).sum::<usize>() <= MAX_ARGUMENTS
            && both().map(|launch| launch.blocks).sum::<usize>() <= MAX_BLOCKS
    }
}

impl Renderer<'_> {
    /// The commands for kernels that are to seem to run in this order.
    pub fn commands(&mut self, kernels: Vec<Rendered>) -> Vec<Command> {
        let mut batches: Vec<Batch> = Vec::new();
        for Rendered { work, footprint, uses_scratch, number } in kernels {
            let class = match work[..] {
                [] => continue,
                [Work::Launch(_, class)] if !uses_scratch => class,
                _ => None,
            };
            let members = work.into_iter().map(|work| (work, number)).collect();
            let own = Batch { class, members, footprint };
            let near = batches.iter_mut().rev().take(if class.is_some() { WINDOW } else { 0 });
            let passed = near.take_while(|batch| !own.footprint.depends_on(&batch.footprint));
            match passed.filter(|batch| batch.has_room_for(&own)).last() {
                Some(earliest) => {
                    earliest.members.extend(own.members);
                    earliest.footprint.merge(own.footprint);
                }
                None => batches.push(own),
            }
        }

        let mut commands = Vec::new();
        for Batch { class, members, .. } in batches {
            let mut launches = Vec::new();
            for (work, number) in members {
                match work {
                    Work::Launch(launch, _) if class.is_some() => launches.push((launch, number)),
                    Work::Launch(launch, _) => commands.push(self.command(&[(launch, number)])),
                    Work::Other(action) => commands.push(Command {
                        action,
                        kernels: Vec::from_iter(number.map(|number| (number, 1.0))),
                    }),
                }
            }
            commands.extend((!launches.is_empty()).then(|| self.command(&launches)));
        }
        commands
    }

    fn command(&mut self, members: &[(Launch, Option<usize>)]) -> Command {
        let launches = Vec::from_iter(members.iter().map(|(launch, _)| launch));
        let (function, _) = self.functions.insert_full(text(&launches));
        let blocks: usize = launches.iter().map(|launch| launch.blocks).sum();
        let arguments = launches.iter().flat_map(|launch| &launch.arguments).copied().collect();
        let share = |(launch, number): &(Launch, Option<usize>)| {
            Some(((*number)?, launch.blocks as f32 / blocks as f32))
        };
        Command {
            action: Action::Launch { function, grid: [blocks, launches[0].threads], arguments },
            kernels: members.iter().filter_map(share).collect(),
        }
    }
}

/// The function that runs all of `launches`, before and after its name.
fn text(launches: &[&Launch]) -> [String; 2] {
    let declared = |types: &mut dyn Iterator<Item = &String>, name: char| {
        Vec::from_iter(types.zip(0..).map(|(ty, at)| format!("{ty} {name}{at}"))).join(", ")
    };
    let head =
        format!("\nextern \"C\" __global__ void __launch_bounds__({}) ", launches[0].threads);
    let types = &mut launches.iter().flat_map(|launch| &launch.types);
    if let [Launch { body, .. }] = launches {
        return [
            head,
            format!("({}) {{\n  const u32 block = blockIdx.x;\n{body}}}\n", declared(types, 'p')),
        ];
    }
    let (mut parts, mut calls) = (IndexSet::new(), String::new());
    let (mut first_block, mut first_argument) = (0, 0);
    for Launch { types, body, blocks, .. } in launches {
        let parameters = declared(&mut types.iter(), 'p');
        let (part, _) = parts.insert_full(format!("[](u32 block, {parameters}) {{\n{body}}};\n"));
        let own = first_argument..first_argument + types.len();
        let (arguments, end) =
            (String::from_iter(own.map(|at| format!(", a{at}"))), first_block + blocks);
        calls += &format!(
            "if (blockIdx.x < {end}) return part{part}(blockIdx.x - {first_block}{arguments});\n"
        );
        (first_block, first_argument) = (end, first_argument + types.len());
    }
    let parts = parts.iter().zip(0..).map(|(part, at)| format!("const auto part{at} = {part}"));
    [head, format!("({}) {{\n{}{calls}}}\n", declared(types, 'a'), String::from_iter(parts))]
}
