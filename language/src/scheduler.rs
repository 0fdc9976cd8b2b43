//! Continuous batching: which tokens of which rows the model reads next.
//!
//! Its choices depend on nothing but the rows and their order, so ranks that run it stay in step.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use hetr_runtime::{Error, Result};

use super::cache::{Cache, Text};
use super::pages::PAGE;
use super::reply::Reply;
use super::row::Row;
use super::runner::{Batch, CHUNK, Runner, Token};

/// A row that has a sequence of the cache.
struct Running<T> {
    row: Row,
    owner: T,
    sequence: usize,
    /// Another each time that it is admitted, so that logits from before are not taken for new.
    ticket: u64,
    /// How many of its tokens are in the cache or on their way, and at which rates they were turned.
    read: usize,
    is_long: bool,
    /// How many it had to read when it was admitted.
    backlog: usize,
    /// When its prompt's turn comes. A later one of fewer chunks goes first, but only until then.
    due: u64,
}

impl<T> Running<T> {
    fn unread(&self) -> usize {
        self.row.tokens.len() - self.read
    }

    fn text(&self) -> Text<'_> {
        Text { sequence: self.sequence, tokens: &self.row.tokens, is_long: self.is_long }
    }

    /// Skips the tokens that the cache has from others.
    fn reuse(&mut self, cache: &mut Cache) {
        let skipped = cache.reuse(self.text(), self.read) - self.read;
        self.read += skipped;
        self.row.note_cached(skipped);
    }
}

/// Each row has an owner, which gets its reply piece by piece.
pub struct Scheduler<'a, T> {
    runner: &'a mut Runner,
    pub cache: Cache,
    waiting: VecDeque<(Row, T)>,
    /// In the order of their admission.
    running: Vec<Running<T>>,
    free_sequences: Vec<usize>,
    /// Each with the tickets of its logits.
    in_flight: VecDeque<(Batch, Vec<u64>)>,
    /// Whether a running row has found the cache full.
    is_short: bool,
    tickets: u64,
    /// The tokens scheduled so far.
    clock: u64,
    pub preemptions: u64,
}

impl<'a, T> Scheduler<'a, T> {
    /// With an empty cache.
    pub fn new(runner: &'a mut Runner) -> Self {
        Self {
            cache: runner.model.new_cache(),
            free_sequences: (0..runner.model.batch).rev().collect(),
            runner,
            waiting: VecDeque::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            is_short: false,
            tickets: 0,
            clock: 0,
            preemptions: 0,
        }
    }

    pub fn runner(&self) -> &Runner {
        self.runner
    }

    pub fn add(&mut self, row: Row, owner: T) {
        self.waiting.push_back((row, owner));
    }

    /// How many rows run.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Whether the next step works on a prompt.
    pub fn has_prompt(&self) -> bool {
        self.running.iter().any(|running| running.row.is_at_start())
            || !self.waiting.is_empty() && !self.free_sequences.is_empty()
    }

    /// Drops the rows of other owners, and frees their pages.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&T) -> bool) {
        self.waiting.retain(|(_, owner)| is_wanted(owner));
        for at in (0..self.running.len()).rev() {
            if !is_wanted(&self.running[at].owner) {
                self.remove(at);
            }
        }
    }

    fn remove(&mut self, at: usize) -> (Row, T) {
        let Running { row, owner, sequence, .. } = self.running.remove(at);
        self.cache.release(sequence);
        self.free_sequences.push(sequence);
        self.is_short = false;
        (row, owner)
    }

    /// Sends the last row that was admitted back to the head of the queue. Its full pages stay in
    /// the cache while there is room, and it reads the rest again.
    fn send_back(&mut self) {
        let (mut row, owner) = self.remove(self.running.len() - 1);
        row.forget_cached();
        self.waiting.push_front((row, owner));
    }

    /// Starts rows in order, while all that run have room for their tokens and a page more.
    fn admit(&mut self) {
        while let Some(&sequence) = self.free_sequences.last()
            && let Some((row, owner)) = self.waiting.pop_front()
        {
            self.free_sequences.pop();
            self.tickets += 1;
            let is_long = self.runner.model.description.is_long(row.tokens.len());
            let ticket = self.tickets;
            let mut new =
                Running { row, owner, sequence, ticket, read: 0, is_long, backlog: 0, due: 0 };
            new.reuse(&mut self.cache);
            (new.backlog, new.due) =
                (new.unread(), self.clock + (new.unread() / CHUNK * CHUNK) as u64);
            self.running.push(new);
            let soon = |Running { row, sequence, .. }: &Running<T>| {
                (*sequence, (row.tokens.len() + PAGE).min(row.limit))
            };
            let lengths = Vec::from_iter(self.running.iter().map(soon));
            if lengths.len() > 1 && !self.cache.has_room(&lengths) {
                return self.send_back();
            }
        }
    }

    /// Adds up to `count` tokens of a row to a batch.
    fn schedule(
        &mut self,
        at: usize,
        count: usize,
        tokens: &mut Vec<Token>,
        tickets: &mut Vec<u64>,
    ) {
        let running = &mut self.running[at];
        running.reuse(&mut self.cache);
        let (Text { sequence, tokens: ids, is_long }, before) = (running.text(), tokens.len());
        for (position, &id) in ids.iter().enumerate().skip(running.read).take(count) {
            if self.cache.append(running.text(), position).is_none() {
                self.is_short = true;
                break;
            }
            let wants_logits = position + 1 == ids.len();
            tokens.push(Token { id, sequence, position, is_long, wants_logits });
            tickets.extend(wants_logits.then_some(running.ticket));
        }
        running.read += tokens.len() - before;
    }

    /// Gives the devices the next batch, and says whether there was one.
    fn submit(&mut self) -> Result<bool> {
        let rows = |has: fn(usize) -> bool| {
            Vec::from_iter((0..self.running.len()).filter(|&at| has(self.running[at].unread())))
        };
        let (mut decoding, mut reading) = (rows(|unread| unread == 1), rows(|unread| unread > 1));
        // Each stage of a pipeline has a share of the rows to work on.
        decoding.truncate((self.running.len() - reading.len()).div_ceil(self.runner.concurrency()));
        reading.sort_by_key(|&at| self.running[at].due);
        let total = |of: fn(&Running<T>) -> usize| {
            decoding.len() + reading.iter().map(|&at| of(&self.running[at])).sum::<usize>()
        };
        let chunk = self.runner.chunk_for(total(|running| running.backlog));
        let len = self.runner.batch_for(total(Running::unread), chunk);
        // A prompt gets on even if the others alone fill a call.
        let len = if len > decoding.len() { len } else { decoding.len() + chunk };

        let (mut tokens, mut tickets) = (Vec::new(), Vec::new());
        for at in decoding.into_iter().chain(reading) {
            if tokens.len() < len {
                self.schedule(at, len - tokens.len(), &mut tokens, &mut tickets);
            }
        }
        if !tokens.is_empty() {
            self.clock += tokens.len() as u64;
            self.in_flight.push_back((self.runner.submit(&tokens, chunk, &self.cache)?, tickets));
        }
        Ok(!tokens.is_empty())
    }

    /// Starts a batch, or finishes one, or both. `take` gets what each row makes of its logits, and
    /// drops the row by breaking. After an error the devices are of no more use.
    pub fn step(
        &mut self,
        mut take: impl FnMut(&mut T, Result<Reply>) -> ControlFlow<()>,
    ) -> Result<()> {
        match (self.is_short, self.running.len()) {
            (false, _) => self.admit(),
            (true, 1) => return Err(Error::Internal("the cache is too small for one row".into())),
            (true, _) => {
                self.preemptions += 1;
                self.send_back();
            }
        }
        // One more than the stages, so that the first never waits for its next.
        let depth = self.runner.concurrency() + usize::from(self.runner.concurrency() > 1);
        if self.submit()? && self.in_flight.len() < depth {
            return Ok(());
        }
        let Some((batch, tickets)) = self.in_flight.pop_front() else { return Ok(()) };
        let (model, mut tickets, mut ended) = (&self.runner.model, tickets.into_iter(), Vec::new());
        self.runner.collect(batch, |logits| {
            let ticket = tickets.next();
            let Some(at) = self.running.iter().position(|own| Some(own.ticket) == ticket) else {
                return;
            };
            let running = &mut self.running[at];
            let piece = running.row.extend(logits, &model.tokenizer);
            let is_last = !piece.as_ref().is_ok_and(|piece| piece.end.is_none());
            if take(&mut running.owner, piece).is_break() || is_last {
                ended.push(at);
            } else if model.description.is_long(running.row.tokens.len()) != running.is_long {
                // Keys that were turned at other rates are of no more use.
                self.cache.release(running.sequence);
                (running.read, running.is_long) = (0, true);
                running.backlog = running.unread();
            }
        })?;
        ended.sort_unstable();
        ended.into_iter().rev().for_each(|at| _ = self.remove(at));
        Ok(())
    }
}

impl<T> Drop for Scheduler<'_, T> {
    /// The devices answer in order, so the next user would get these logits.
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(|(batch, _)| _ = self.runner.collect(batch, |_| ()));
    }
}
