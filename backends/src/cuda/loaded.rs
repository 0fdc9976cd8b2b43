//! A program on a GPU, and the graphs that replay it.

use std::cell::RefCell;
use std::ops::Range;

use super::blas::Blas;
use super::driver::{Function, Memory, Module};
use super::render::{Address, Argument, Command};
use super::route::SyncPoint;
use super::stream::{Graph, Stream};
use crate::Error;
use crate::backend::Buffers;

/// A capture fails if memory is short, or if another library of the process synchronises the GPU
/// meanwhile. A graph only saves time, so after this many the commands stay as they are.
const MAX_CAPTURES: usize = 3;

/// Where commands go.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub stream: &'a Stream,
    pub blas: Option<&'a Blas>,
    /// The address of the arena.
    pub arena: u64,
}

/// What is kept of one run of commands. The first time they are queued one by one: many programs
/// run only once, and cuBLAS loads its kernels then.
#[derive(Default)]
pub struct Replay {
    /// Where the arena was the last time. A graph holds addresses.
    arena: Option<u64>,
    graph: Option<Graph>,
    captures: usize,
}

pub struct Executable {
    pub points: Vec<SyncPoint>,
    /// Where in the staging memory the inputs go at the first sync point.
    pub inputs: Vec<Range<usize>>,
    /// Where the results are at the last.
    pub results: Vec<Range<usize>>,
    pub arena_bytes: usize,
    /// For each sync point, of its commands ahead and after.
    pub replays: Vec<[RefCell<Replay>; 2]>,
    pub functions: Vec<Function>,
    pub _modules: Vec<Module>,
    pub buffers: Buffers<Memory>,
}

impl Executable {
    pub fn run_ahead(&self, point: usize, queue: Queue) -> Result<(), Error> {
        self.run(&self.points[point].ahead, &mut self.replays[point][0].borrow_mut(), queue)
    }

    pub fn run_after(&self, point: usize, queue: Queue) -> Result<(), Error> {
        self.run(&self.points[point].after, &mut self.replays[point][1].borrow_mut(), queue)
    }

    #[cfg(test)]
    pub fn a_capture_has_failed(&self) -> bool {
        let mut replays = self.replays.iter().flatten().map(RefCell::borrow);
        replays.any(|replay| replay.captures > usize::from(replay.graph.is_some()))
    }

    fn run(&self, commands: &[Command], replay: &mut Replay, queue: Queue) -> Result<(), Error> {
        let one_by_one = || commands.iter().try_for_each(|command| self.issue(command, queue));
        if replay.arena != Some(queue.arena) {
            *replay = Replay { arena: Some(queue.arena), ..Replay::default() };
        } else if replay.graph.is_none() && !commands.is_empty() && replay.captures < MAX_CAPTURES {
            replay.captures += 1;
            // A fault of the commands themselves shows again below.
            replay.graph = queue.stream.capture(one_by_one).ok();
        }
        replay.graph.as_ref().map_or_else(one_by_one, |graph| queue.stream.replay(graph))
    }

    #[allow(unsafe_code)]
    fn issue(&self, command: &Command, Queue { stream, blas, arena }: Queue) -> Result<(), Error> {
        let locate = |Address(storage, offset)| {
            self.buffers.get(storage).map_or(arena, Memory::address) + offset as u64
        };
        match command {
            Command::Gemm(gemm) => blas.expect("loading starts cuBLAS").multiply(gemm, locate),
            Command::Launch { function, grid, arguments } => {
                let arguments = arguments.iter().map(|argument| match *argument {
                    Argument::Address(address) => locate(address),
                    Argument::Number(number) => number as u64,
                });
                // SAFETY: the function was rendered with these arguments, and its module is ours.
                unsafe {
                    stream.launch(self.functions[*function], *grid, &arguments.collect::<Vec<_>>())
                }
            }
        }
    }
}
