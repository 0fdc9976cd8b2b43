//! The collectives for arrays whose dtype is known only at run time.

use hetr_comm::engine::Kind;
use hetr_graph::Array;
use hetr_runtime::Result;

use super::{Group, Reduce, error};

/// A push-pull of `name`, with the codec that was declared for it.
pub fn push_pull(group: &Group, name: &str, reduce: Reduce) -> Kind {
    group.summing(name, reduce)
}

/// Starts a call, and returns its ticket.
pub fn start(group: &Group, name: &str, kind: Kind, array: Array) -> u64 {
    let ticket = group.submit(name, kind, array);
    group.engine.wake();
    ticket
}

/// Whether waiting would return at once.
pub fn is_done(group: &Group, ticket: u64) -> bool {
    group.engine.is_done(ticket)
}

/// The result of a call, and how many rows came from each worker.
pub fn wait(group: &Group, name: &str, ticket: u64) -> Result<(Array, Vec<usize>)> {
    let done = group.engine.wait(ticket).map_err(|fault| error(name, fault))?;
    Ok((done.array, done.rows))
}
