//! The memory of a variable or a constant, which may hold weights as matmuls want them packed.
//!
//! Packing costs no memory: the plain elements are freed, and unpacked when something else needs
//! them. Weights that some kernel reads plain stay so for good, and are packed anew in each run.
//! Only weights that are rounded as they are packed exist twice, until they are written.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::memory::Block;
use super::packed::Packing;
use super::pool::Pool;
use crate::{Access, Error, Loan};

/// Its device's thread calls all methods but `start`, and only between kernels.
pub struct Buffer {
    len: usize,
    start: AtomicPtr<u8>,
    state: Mutex<State>,
}

struct State {
    /// `None` only if the first packing holds all that it did.
    plain: Option<Block>,
    packings: Vec<(Packing, Arc<Block>)>,
    stays_plain: bool,
    /// The lender may write it at any time between runs.
    is_lent: bool,
}

impl Buffer {
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        let block = Block::zeroed(len)?;
        let start = block.start().into();
        let state =
            State { plain: Some(block), packings: Vec::new(), stays_plain: false, is_lent: false };
        Ok(Self { len, start, state: Mutex::new(state) })
    }

    /// That of the plain elements. Kernels ask each time they run, so loaded programs follow.
    pub fn start(&self) -> *mut u8 {
        self.start.load(Relaxed)
    }

    #[cfg(test)]
    pub fn is_plain(&self) -> bool {
        self.state().plain.is_some()
    }

    pub fn is_lent(&self) -> bool {
        self.state().is_lent
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, with the plain elements in it.
    fn unpacked(&self, pool: &Pool) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.state();
        if state.plain.is_none() {
            let plain = Block::replacing(self.len, state.packings[0].1.len())?;
            let (packing, packed) = state.packings.remove(0);
            // SAFETY: it was packed from as many bytes.
            unsafe { packing.unpack(pool, plain.start(), packed.start().cast()) };
            self.start.store(state.plain.insert(plain).start(), Relaxed);
        }
        Ok(state)
    }

    /// The plain bytes, until the next call of a method.
    pub fn bytes(&self, pool: &Pool, access: Access) -> Result<*mut [u8], Error> {
        let mut state = self.unpacked(pool)?;
        if access == Access::Replace {
            state.packings.clear();
        }
        Ok(std::ptr::slice_from_raw_parts_mut(self.start(), self.len))
    }

    /// Has the plain elements there from now on.
    pub fn keep_plain(&self, pool: &Pool, is_written: bool) -> Result<(), Error> {
        let mut state = self.unpacked(pool)?;
        state.stays_plain = true;
        if is_written {
            state.packings.clear();
        }
        Ok(())
    }

    /// Returns whether it has taken a loan.
    pub fn lend(&self, pool: &Pool, loan: Option<Loan>) -> Result<bool, Error> {
        let mut state = self.unpacked(pool)?;
        let lent = loan.map(Loan::bytes).filter(|bytes| bytes.len() == self.len && self.len > 0);
        let own = state.plain.as_ref().map(Block::start);
        self.start.store(lent.map(<*mut [u8]>::cast).or(own).unwrap_or_default(), Relaxed);
        state.is_lent = lent.is_some();
        state.packings.clear();
        Ok(state.is_lent)
    }

    /// The weights in `packing`, if it has them so or `may_pack` them now. Otherwise the plain
    /// elements are there.
    ///
    /// # Safety
    ///
    /// `packing` is of a view that was checked against this buffer.
    pub unsafe fn packed(
        &self,
        pool: &Pool,
        packing: &Packing,
        may_pack: bool,
    ) -> Result<Weak<Block>, Error> {
        if let Some((_, packed)) = self.state().packings.iter().find(|(own, _)| own == packing) {
            return Ok(Arc::downgrade(packed));
        }
        let was_packed = self.state().plain.is_none();
        let mut state = self.unpacked(pool)?;
        // Two packings would take turns.
        state.stays_plain |= was_packed || packing.rounds();
        let replaces = !state.stays_plain && packing.holds_all(self.len);
        if !may_pack || state.is_lent || !(replaces || packing.rounds() && packing.is_tight()) {
            return Ok(Weak::new());
        }
        // Without room for both forms, the kernel does with the plain one.
        let Ok(packed) = Block::zeroed(packing.bytes()).map(Arc::new) else {
            return Ok(Weak::new());
        };
        // SAFETY: the caller vouches for the view, and the block has the size.
        unsafe { packing.pack(pool, self.start(), packed.start().cast()) };
        state.packings.push((packing.clone(), packed.clone()));
        if replaces {
            state.plain = None;
        }
        Ok(Arc::downgrade(&packed))
    }
}
