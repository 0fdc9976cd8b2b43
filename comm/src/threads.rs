//! The transport between threads of one process.
//!
//! A send copies into a recycled buffer, and waits only if its receiver is far behind. But a rank
//! that receives too is in step with its peers, and lends a large message for them to read in place.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Error, Receive, Sent, Transport, aligned, lock, poll};

/// How many messages one rank may be ahead of another.
const MAX_AHEAD: usize = 2;
/// A smaller message is copied sooner than a loan comes back.
const MIN_LENT_BYTES: usize = 16 << 10;

struct Message {
    sender: usize,
    bytes: *const [u8],
    /// What `bytes` points into, aligned for every dtype. A loan has none.
    owned: Option<Vec<u64>>,
}

// SAFETY: the bytes are the message's own, or are kept alive and unchanged by a `Loan`.
unsafe impl Send for Message {}

#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    contents: Mutex<Contents>,
    changed: Condvar,
    /// How many times the contents have changed, to be polled without the lock.
    changes: AtomicUsize,
}

#[derive(Default)]
struct Contents {
    /// Oldest first.
    messages: VecDeque<Message>,
    /// The sender of the message that is being read.
    reading: Option<usize>,
    spare: Vec<Vec<u64>>,
    sleepers: usize,
}

impl Contents {
    fn sent_by(&self, sender: usize) -> impl Iterator<Item = &Message> {
        self.messages.iter().filter(move |message| message.sender == sender)
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    fn change(&self, change: impl FnOnce(&mut Contents)) {
        let mut contents = self.lock();
        change(&mut contents);
        let has_sleepers = contents.sleepers > 0;
        drop(contents);
        self.changes.fetch_add(1, Ordering::Release);
        if has_sleepers {
            self.changed.notify_all();
        }
    }

    /// Polls, and then sleeps, until `ready` finds what it looks for.
    fn wait_for<R>(&self, mut ready: impl FnMut(&mut Contents) -> Option<R>) -> R {
        let mut seen = None;
        let polled = poll(|| {
            let changes = Some(self.changes.load(Ordering::Acquire));
            (std::mem::replace(&mut seen, changes) != changes).then(|| ready(&mut self.lock()))?
        });
        polled.unwrap_or_else(|| {
            let mut contents = self.lock();
            loop {
                if let Some(found) = ready(&mut contents) {
                    return found;
                }
                contents.sleepers += 1;
                contents = self.changed.wait(contents).unwrap_or_else(PoisonError::into_inner);
                contents.sleepers -= 1;
            }
        })
    }
}

/// What the threads of one job share.
pub struct Fabric {
    mailboxes: Vec<Mailbox>,
    is_aborted: AtomicBool,
}

impl Fabric {
    /// A fabric for `size` ranks, and the end of each. A loan relies on each rank having only one.
    pub fn with_ends(size: usize) -> (Arc<Self>, Vec<ThreadTransport>) {
        let mailboxes = (0..size).map(|_| Mailbox::default()).collect();
        let fabric = Arc::new(Self { mailboxes, is_aborted: AtomicBool::new(false) });
        let ends = (0..size).map(|rank| ThreadTransport { fabric: fabric.clone(), rank }).collect();
        (fabric, ends)
    }

    /// Makes every call that would wait, now or later, fail instead.
    pub fn abort(&self) {
        self.is_aborted.store(true, Ordering::SeqCst);
        self.mailboxes.iter().for_each(|mailbox| mailbox.change(|_| {}));
    }

    /// Waits on the mailbox of `rank` until `ready`, or until the job is aborted.
    fn wait_for<R>(
        &self,
        rank: usize,
        ready: impl Fn(&mut Contents) -> Option<R>,
    ) -> Result<R, Error> {
        self.mailboxes[rank].wait_for(|contents| {
            ready(contents)
                .map(Ok)
                .or_else(|| self.is_aborted.load(Ordering::SeqCst).then_some(Err(Error::Aborted)))
        })
    }
}

/// Bytes that another rank may read. However this ends, no one reads them afterwards.
struct Loan<'a> {
    mailbox: &'a Mailbox,
    lender: usize,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // Reading waits for nothing, so neither does this for long.
        self.mailbox.wait_for(|contents| {
            contents
                .messages
                .retain(|message| message.sender != self.lender || message.owned.is_some());
            (contents.reading != Some(self.lender)).then_some(())
        });
    }
}

/// A message that is being read. However that ends, its sender learns of it.
struct Reading<'a> {
    mailbox: &'a Mailbox,
    message: Message,
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.mailbox.change(|contents| {
            contents.reading = None;
            contents.spare.extend(self.message.owned.take());
        });
    }
}

/// One rank's end of a [`Fabric`].
pub struct ThreadTransport {
    fabric: Arc<Fabric>,
    rank: usize,
}

impl ThreadTransport {
    fn send(&self, to: usize, bytes: &[u8]) -> Result<(), Error> {
        let mut words = self.fabric.wait_for(to, |contents| {
            (contents.sent_by(self.rank).count() < MAX_AHEAD)
                .then(|| contents.spare.pop().unwrap_or_default())
        })?;
        let copy = aligned(&mut words, bytes.len());
        copy.copy_from_slice(bytes);
        let message = Message { sender: self.rank, bytes: copy, owned: Some(words) };
        self.fabric.mailboxes[to].change(|contents| contents.messages.push_back(message));
        Ok(())
    }

    fn receive(&self, mut receive: Receive<'_>) -> Result<(), Error> {
        let from = receive.from;
        let message = self.fabric.wait_for(self.rank, |contents| {
            let oldest = contents.messages.iter().position(|message| message.sender == from)?;
            contents.reading = Some(from);
            contents.messages.remove(oldest)
        })?;
        let reading = Reading { mailbox: &self.fabric.mailboxes[self.rank], message };
        // SAFETY: the message owns its bytes, or their `Loan` lasts while `reading` does.
        let bytes = unsafe { &*reading.message.bytes };
        receive.check(bytes.len()).map(|()| receive.put(0, bytes))
    }
}

impl Transport for ThreadTransport {
    fn is_aborted(&self) -> bool {
        self.fabric.is_aborted.load(Ordering::SeqCst)
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.fabric.mailboxes.len())
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        let lent = send.filter(|(_, bytes)| receive.is_some() && bytes.len() >= MIN_LENT_BYTES);
        let Some((to, bytes)) = lent else {
            send.map_or(Ok(()), |(to, bytes)| self.send(to, bytes))?;
            return receive.map_or(Ok(()), |receive| self.receive(receive));
        };
        let (loan, sender) =
            (Loan { mailbox: &self.fabric.mailboxes[to], lender: self.rank }, self.rank);
        loan.mailbox
            .change(|inbox| inbox.messages.push_back(Message { sender, bytes, owned: None }));
        receive.map_or(Ok(()), |receive| self.receive(receive))?;
        self.fabric.wait_for(to, |inbox| {
            (inbox.sent_by(sender).count() == 0 && inbox.reading != Some(sender)).then_some(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_abort_wakes_a_sleeping_receiver_and_takes_back_its_loan() {
        let (fabric, mut ends) = Fabric::with_ends(2);
        let mut transport = ends.remove(0);
        let receiver = std::thread::spawn(move || {
            transport.send_receive(Some((1, &vec![7; MIN_LENT_BYTES])), Receive::fill(1, &mut [0]))
        });
        while fabric.mailboxes[0].lock().sleepers == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        fabric.abort();
        assert_eq!(receiver.join().unwrap(), Err(Error::Aborted));
        let late = ends[0].send_receive(None, Receive::fill(0, &mut vec![0; MIN_LENT_BYTES]));
        assert_eq!(late, Err(Error::Aborted));
    }

    #[test]
    fn a_reader_that_panics_gives_the_loan_back() {
        let (_, mut ends) = Fabric::with_ends(2);
        let mut reader = ends.remove(1);
        let reader = std::thread::spawn(move || {
            let room = &mut vec![0; MIN_LENT_BYTES];
            reader.send_receive(Some((0, &[9])), Receive::read(0, room, &mut |_| panic!("reading")))
        });
        let mut heard = [0];
        ends[0]
            .send_receive(Some((1, &vec![7; MIN_LENT_BYTES])), Receive::fill(1, &mut heard))
            .unwrap();
        assert!(reader.join().is_err() && heard == [9]);
    }
}
