//! Finds the tile that multiplies large matrices fastest. All tiles give the same bits.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use hetr_graph::DType;
use hetr_graph::op::Dot;
use hetr_graph::program::{Call, Operand, Program, Step, Storage, View};

use super::Gpu;
use super::render::Target;
use super::route::Route;
use crate::backend::{Backend, Buffers};
use crate::{Error, Host};

/// In units of 64. The largest needs 17 KiB of a workgroup's memory, which every adapter has.
const TILES: [[usize; 2]; 3] = [[1, 1], [2, 1], [2, 2]];
/// The side of the result, and the terms of each sum in turn, until one matmul takes long enough.
const SIDE: usize = 2048;
const TERMS: [usize; 4] = [16, 128, 512, 2048];
const LONG_ENOUGH: Duration = Duration::from_millis(5);

impl Gpu {
    /// As it was measured for this adapter and driver.
    pub(super) fn best_tile(&mut self) -> Result<[usize; 2], Error> {
        let (info, mut hasher) = (self.context.device.adapter_info(), DefaultHasher::new());
        (info.name, info.driver_info, info.backend, env!("CARGO_PKG_VERSION")).hash(&mut hasher);
        let path = crate::cache_folder()
            .map(|root| root.join(format!("wgpu/{:016x}.tile", hasher.finish())));
        let name = |[rows, columns]: [usize; 2]| format!("{} by {}\n", 64 * rows, 64 * columns);
        let stored = path.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        if let Some(tile) = TILES.into_iter().find(|&tile| Some(name(tile)) == stored) {
            return Ok(tile);
        }

        let mut terms = TERMS[0];
        for more in TERMS {
            terms = more;
            if self.time(TILES[0], terms)? >= LONG_ENOUGH {
                break;
            }
        }
        let times = TILES.iter().map(|&tile| Ok((self.time(tile, terms)?, tile)));
        let times = times.collect::<Result<Vec<_>, Error>>()?;
        tracing::debug!(?times, terms, "timed the tiles of a matmul");
        let (_, best) = times.into_iter().min().expect("there are tiles");
        // The cache only saves time.
        if let Some((path, folder)) = path.as_ref().and_then(|path| Some((path, path.parent()?))) {
            _ = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(path, name(best)));
        }
        Ok(best)
    }

    /// That of one matmul, whatever the arena holds.
    fn time(&mut self, tile: [usize; 2], terms: usize) -> Result<Duration, Error> {
        let matrix = |offset: usize, [rows, columns]: [usize; 2]| Operand {
            shape: vec![rows, columns],
            view: View {
                storage: Storage::Arena,
                offset,
                dtype: DType::F32,
                strides: vec![columns, 1],
            },
        };
        let bytes = 4 * SIDE * SIDE;
        let operands = vec![matrix(0, [SIDE, terms]), matrix(0, [terms, SIDE])];
        let call = Call::new(Dot::matmul(0), operands, vec![Some(matrix(bytes, [SIDE; 2]))]);
        let program = Program {
            steps: vec![Step::Kernel(call.into())],
            arena_bytes: 2 * bytes,
            ..Program::default()
        };
        let route = Route::new(&program, Target { tile, ..self.context.target })?;
        let executable =
            self.prepare(route, Buffers { constants: Vec::new(), variables: Vec::new() })?;
        let mut best = Duration::MAX;
        for _ in 0..3 {
            let since = Instant::now();
            self.run(&executable, &mut Nobody)?;
            best = best.min(since.elapsed());
        }
        Ok(best)
    }
}

/// The host of a program that has no inputs, results or messages.
pub struct Nobody;

#[allow(unsafe_code)]
impl Host for Nobody {
    fn input(&self, _: usize) -> &[u8] {
        &[]
    }

    fn result(&mut self, _: &[u8]) {}

    unsafe fn communicate(&mut self, _: usize, _: *mut [u8], _: bool) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn is_aborted(&mut self) -> bool {
        false
    }

    fn kernel_times(&mut self) -> Option<&mut Vec<Range<Instant>>> {
        None
    }
}
