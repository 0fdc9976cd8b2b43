//! What all back ends share: programs by number, and variables by name.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::program::{BadIndex, Capabilities, Program, VariableSlot};

use crate::backend::{Backend, Buffers};
use crate::{Access, Error, Host, HostStep, Loan, check};

/// An open device.
pub trait Client: Send {
    /// Checks and prepares `program` under the name `id`, and creates, zeroed, the variables that
    /// do not exist yet. Returns the steps that are left to the host.
    fn load(&mut self, id: u64, program: &Program) -> Result<Vec<HostStep>, Error>;

    /// The bytes that plans may use, if it has memory of its own.
    fn memory(&self) -> Option<usize>;

    /// Frees what [`load`](Self::load) prepared. Variables stay.
    fn unload(&mut self, id: u64);

    /// Runs a loaded program, and returns the first index that it refused.
    fn run(&mut self, id: u64, host: &mut dyn Host) -> Result<Option<BadIndex>, Error>;

    /// Calls `work` once with the bytes of a variable, which is created zeroed if it is new.
    fn variable(
        &mut self,
        slot: &VariableSlot,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error>;

    /// Starts or ends the loan of a variable's memory, and returns whether the device has taken one.
    fn lend(&mut self, slot: &VariableSlot, loan: Option<Loan>) -> Result<bool, Error>;
}

/// Each buffer with its size.
type Variables<B> = HashMap<String, (Arc<<B as Backend>::Buffer>, usize)>;

pub struct Open<B: Backend> {
    /// It is dropped first, so that it can wait for work that uses the buffers.
    pub backend: B,
    capabilities: Capabilities,
    pub programs: HashMap<u64, B::Executable>,
    pub variables: Variables<B>,
}

impl<B: Backend> Open<B> {
    pub fn new(backend: B, capabilities: Capabilities) -> Self {
        Self { backend, capabilities, programs: HashMap::new(), variables: HashMap::new() }
    }

    /// The buffer of `slot`. If there is none yet, one is added to `new`.
    fn buffer(
        &mut self,
        slot: &VariableSlot,
        new: &mut Variables<B>,
    ) -> Result<Arc<B::Buffer>, Error> {
        let VariableSlot { name, bytes } = slot;
        match self.variables.get(name).or(new.get(name)) {
            Some((buffer, held)) if held == bytes => Ok(buffer.clone()),
            Some((_, held)) => {
                Err(Error::InvalidProgram(format!("variable {name} has {held} bytes, not {bytes}")))
            }
            None => {
                let buffer = Arc::new(self.allocate(*bytes)?);
                new.insert(name.clone(), (buffer.clone(), *bytes));
                Ok(buffer)
            }
        }
    }

    fn allocate(&mut self, bytes: usize) -> Result<B::Buffer, Error> {
        self.check_size(bytes)?;
        self.backend.allocate(bytes)
    }

    fn check_size(&self, bytes: usize) -> Result<(), Error> {
        if bytes <= self.capabilities.max_buffer { Ok(()) } else { Err(Error::OutOfMemory(bytes)) }
    }

    fn constant(&mut self, data: &[u8]) -> Result<B::Buffer, Error> {
        let buffer = self.allocate(data.len())?;
        self.backend.map(&buffer, Access::Replace, &mut |bytes| bytes.copy_from_slice(data))?;
        Ok(buffer)
    }
}

impl<B: Backend> Client for Open<B> {
    fn load(&mut self, id: u64, program: &Program) -> Result<Vec<HostStep>, Error> {
        self.check_size(program.arena_bytes)?;
        check::program(program, &self.capabilities)?;
        // Nothing changes unless all succeeds.
        let mut new = HashMap::new();
        let constants = program.constants.iter().map(|data| self.constant(data));
        let constants = constants.collect::<Result<_, _>>()?;
        let variables = program.variables.iter().map(|slot| self.buffer(slot, &mut new));
        let variables = variables.collect::<Result<_, _>>()?;
        let (executable, steps) = self.backend.load(program, Buffers { constants, variables })?;
        self.variables.extend(new);
        self.programs.insert(id, executable);
        Ok(steps)
    }

    fn memory(&self) -> Option<usize> {
        self.backend.memory()
    }

    fn unload(&mut self, id: u64) {
        self.programs.remove(&id);
    }

    fn run(&mut self, id: u64, host: &mut dyn Host) -> Result<Option<BadIndex>, Error> {
        self.backend.run(&self.programs[&id], host)
    }

    fn variable(
        &mut self,
        slot: &VariableSlot,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        let mut new = HashMap::new();
        let buffer = self.buffer(slot, &mut new)?;
        self.backend.map(&buffer, access, work)?;
        self.variables.extend(new);
        Ok(())
    }

    fn lend(&mut self, slot: &VariableSlot, loan: Option<Loan>) -> Result<bool, Error> {
        let mut new = HashMap::new();
        let buffer = self.buffer(slot, &mut new)?;
        self.variables.extend(new);
        self.backend.lend(&buffer, loan)
    }
}
