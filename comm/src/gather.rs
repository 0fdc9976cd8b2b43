//! An all-gather of messages whose lengths only their senders know.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, PIECE, Receive, Transport};

/// The first message of a round, which holds a length and as many bytes as fit after it.
const OPENING: usize = 256;
const LENGTH: usize = size_of::<u64>();
/// The most bytes in one round.
const MAX_BYTES: usize = 1 << 36;

/// What each rank passes as `own`. Each round doubles what a rank has heard.
pub fn all_gather(transport: &mut impl Transport, own: Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
    let (rank, size) = transport.place();
    // Of this rank, and of those after it.
    let mut heard = vec![own];
    while heard.len() < size {
        let (to, from) = ((rank + size - heard.len()) % size, (rank + heard.len()) % size);
        let told = &heard[..heard.len().min(size - heard.len())];
        let (count, mut sent) = (told.len(), vec![0; LENGTH]);
        for message in told {
            sent.extend((message.len() as u64).to_le_bytes());
            sent.extend(message);
        }
        let received = swap(transport, (to, from), sent)?;
        let mut rest = &received[LENGTH..];
        for _ in 0..count {
            let next = rest
                .split_first_chunk()
                .and_then(|(len, rest)| rest.split_at_checked(u64::from_le_bytes(*len) as usize));
            let (message, after) =
                next.ok_or(Error::Size { from, sent: rest.len(), expected: LENGTH })?;
            heard.push(message.to_vec());
            rest = after;
        }
    }
    heard.rotate_right(rank);
    Ok(heard)
}

/// The same for values.
pub(crate) fn all_gather_values<V: Serialize + DeserializeOwned>(
    transport: &mut impl Transport,
    own: &V,
) -> Result<Vec<V>, Error> {
    let all = all_gather(transport, postcard::to_stdvec(own).expect("it is plain data"))?;
    let read =
        |(bytes, from): (&Vec<u8>, _)| postcard::from_bytes(bytes).or(Err(Error::Garbled { from }));
    all.iter().zip(0..).map(read).collect()
}

/// Both `sent` and the result start with room for their length.
fn swap(
    transport: &mut impl Transport,
    (to, from): (usize, usize),
    mut sent: Vec<u8>,
) -> Result<Vec<u8>, Error> {
    sent.resize(sent.len().max(OPENING), 0);
    let len = sent.len() as u64;
    sent[..LENGTH].copy_from_slice(&len.to_le_bytes());
    let mut received = vec![0; OPENING];
    transport.send_receive(Some((to, &sent[..OPENING])), Receive::fill(from, &mut received))?;
    match received.first_chunk().map_or(0, |len| u64::from_le_bytes(*len) as usize) {
        len @ OPENING..=MAX_BYTES => received.resize(len, 0),
        sent => return Err(Error::Size { from, sent, expected: MAX_BYTES }),
    }
    let (mut outgoing, mut incoming) =
        (sent[OPENING..].chunks(PIECE), received[OPENING..].chunks_mut(PIECE));
    for _ in 0..outgoing.len().max(incoming.len()) {
        let receive = incoming.next().and_then(|piece| Receive::fill(from, piece));
        transport.send_receive(outgoing.next().map(|piece| (to, piece)), receive)?;
    }
    Ok(received)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::threads::Fabric;

    #[test]
    fn every_rank_gets_every_message_in_order_of_rank() {
        let message = |rank: usize| {
            Vec::from_iter((0..[0, 3, PIECE + 9, 300][rank % 4]).map(|at| (at + rank) as u8))
        };
        for size in 1..=7 {
            let expected = &Vec::from_iter((0..size).map(message));
            std::thread::scope(|scope| {
                for (rank, mut end) in Fabric::with_ends(size).1.into_iter().enumerate() {
                    scope.spawn(move || {
                        assert!(all_gather(&mut end, message(rank)).unwrap() == *expected)
                    });
                }
            });
        }
    }
}
