//! A program on a GPU, and the graphs that replay it.

use std::cell::RefCell;
use std::collections::HashMap;

use hetr_graph::program::Storage;

use super::driver::{Function, Memory, Module};
use super::library::planner::{Handles, Plan};
use super::render::{Action, Address, Argument, Command, LibraryCall};
use super::route::Route;
use super::stream::{Event, Graph, Stream};
use crate::Error;
use crate::backend::Buffers;

/// A capture fails if memory is short, or if another library of the process synchronises the GPU
/// meanwhile. A graph only saves time, so after this many the commands stay as they are.
const MAX_CAPTURES: usize = 3;

/// A graph has a node for each launch in each round of a loop.
const MAX_CAPTURED_LAUNCHES: usize = 1 << 16;

fn fits_graph(commands: &[Command]) -> bool {
    let launches = commands.iter().map(Command::launches).fold(0, usize::saturating_add);
    launches <= MAX_CAPTURED_LAUNCHES.max(commands.len())
        && !commands.iter().any(Command::is_conditional)
}

/// Where commands go.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub stream: &'a Stream,
    pub libraries: &'a Handles,
    /// The address of the arena.
    pub arena: u64,
    /// In a loop, those of the cursors.
    pub cursors: &'a [u64],
}

/// What is kept of one run of commands. The first time they are queued one by one: many programs
/// run only once, and the libraries load their kernels then.
#[derive(Default)]
pub struct Replay {
    /// Where the arena was the last time. A graph holds addresses.
    arena: Option<u64>,
    graph: Option<Graph>,
    captures: usize,
}

pub struct Executable {
    pub route: Route,
    /// By the position of a run of commands among those of a call.
    pub replays: RefCell<HashMap<usize, Replay>>,
    /// The end of each transfer through NCCL.
    pub arrivals: Vec<Event>,
    pub plans: Vec<Plan>,
    pub functions: Vec<Function>,
    pub _modules: Vec<Module>,
    pub buffers: Buffers<Memory>,
}

impl Executable {
    #[cfg(test)]
    pub fn a_capture_has_failed(&self) -> bool {
        let replays = self.replays.borrow();
        replays.values().any(|replay| replay.captures > usize::from(replay.graph.is_some()))
    }

    /// Whether every run of commands has its graph for the arena at this address.
    pub fn is_captured(&self, arena: u64) -> bool {
        let replays = self.replays.borrow();
        let is_ready = |replay: &Replay| replay.arena == Some(arena) && replay.graph.is_some();
        !replays.is_empty() && replays.values().all(is_ready)
    }

    /// Queues the run of `commands` that has this position.
    pub fn run(&self, position: usize, commands: &[Command], queue: Queue) -> Result<(), Error> {
        if commands.is_empty() {
            return Ok(());
        }
        let mut replays = self.replays.borrow_mut();
        let replay = replays.entry(position).or_default();
        let one_by_one = || commands.iter().try_for_each(|command| self.issue(command, queue));
        if replay.arena != Some(queue.arena) {
            *replay = Replay { arena: Some(queue.arena), ..Replay::default() };
        } else if replay.graph.is_none() && replay.captures < MAX_CAPTURES && fits_graph(commands) {
            replay.captures += 1;
            // A fault of the commands themselves shows again below.
            replay.graph = queue.stream.capture(one_by_one).ok();
        }
        replay.graph.as_ref().map_or_else(one_by_one, |graph| queue.stream.replay(graph))
    }

    #[allow(unsafe_code)]
    pub fn issue(&self, command: &Command, queue: Queue) -> Result<(), Error> {
        let Queue { stream, libraries, arena, cursors } = queue;
        let locate = |&Address(storage, offset): &Address| {
            let start = match storage {
                Storage::Cursor(number) => cursors[number],
                _ => self.buffers.get(storage).map_or(arena, Memory::address),
            };
            start + offset as u64
        };
        match &command.action {
            Action::Repeat(repeat, commands) => {
                let mut cursors = cursors.to_vec();
                cursors.resize(cursors.len().max(repeat.cursor_count()), 0);
                for position in repeat.positions() {
                    if let Some(condition) = &repeat.condition
                        && !stream.read_bool(locate(&condition.into()))?
                    {
                        break;
                    }
                    for (cursor, address) in
                        repeat.cursors.iter().zip(&mut cursors[repeat.first_cursor..])
                    {
                        *address = locate(&(&cursor.slices.view).into())
                            + (position * cursor.step()) as u64;
                    }
                    let queue = Queue { cursors: &cursors, ..queue };
                    commands.iter().try_for_each(|command| self.issue(command, queue))?;
                }
                Ok(())
            }
            Action::Library(LibraryCall { plan, tensors, workspace }) => {
                let tensors = Vec::from_iter(tensors.iter().map(locate));
                libraries.run(&self.plans[*plan], &tensors, locate(workspace), stream)
            }
            Action::Launch { function, grid, arguments } => {
                let arguments = arguments.iter().map(|argument| match argument {
                    Argument::Address(address) => locate(address),
                    Argument::Number(number) => *number as u64,
                });
                // SAFETY: the function was rendered with these arguments, and its module is ours.
                unsafe {
                    stream.launch(self.functions[*function], *grid, &arguments.collect::<Vec<_>>())
                }
            }
        }
    }
}
