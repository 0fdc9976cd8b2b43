//! Exchanges in which rows of zeros do not travel. A flag for each row goes ahead of the others, so
//! that the receiver knows how much is coming.

use std::ops::Range;

use super::spans::span_of;
use super::topology::rounds;
use super::{Communicator, Memory};
use crate::{Error, Transport, aligned};

impl<T: Transport> Communicator<T> {
    /// [`exchange_in`](Self::exchange_in), for messages of rows of `row_bytes`.
    pub fn exchange_rows_in(
        &mut self,
        memory: &mut impl Memory,
        sends: &[(usize, Range<usize>)],
        receives: &[(usize, Range<usize>)],
        row_bytes: usize,
    ) -> Result<(), Error> {
        let ((rank, size), mut words) = (self.transport.place(), std::mem::take(&mut self.packed));
        for peers @ (to, from) in rounds(rank, size) {
            let (sent, room) = memory.lend(span_of(sends, to), span_of(receives, from));
            let (packed, mut len) = (aligned(&mut words, sent.len()), 0);
            let pack = |row: &[u8]| {
                let travels = row.iter().any(|&byte| byte != 0);
                if travels {
                    packed[len..][..row.len()].copy_from_slice(row);
                    len += row.len();
                }
                u8::from(travels)
            };
            let flags = Vec::from_iter(sent.chunks_exact(row_bytes).map(pack));
            let mut coming = vec![0; room.len() / row_bytes];
            self.round(peers, &flags, &mut coming)?;

            let mut end = coming.iter().filter(|&&flag| flag != 0).count() * row_bytes;
            self.round(peers, &packed[..len], &mut room[..end])?;
            // From the last row on, so that none is overwritten before it has moved.
            for (row, &flag) in coming.iter().enumerate().rev() {
                if flag == 0 {
                    room[row * row_bytes..][..row_bytes].fill(0);
                } else {
                    end -= row_bytes;
                    room.copy_within(end..end + row_bytes, row * row_bytes);
                }
            }
        }
        self.packed = words;
        Ok(())
    }
}
