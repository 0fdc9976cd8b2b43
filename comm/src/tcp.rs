//! The transport over one [`Channel`] to each other rank. A message is one body with no header.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::channel::{Channel, Prefix};
use crate::{AbortSignal, Error, Receive, Sent, Transport, poll};

/// One rank's channels. They need no heartbeats or timeouts, since the abort signal ends any wait.
pub struct TcpTransport {
    rank: usize,
    /// None at its own rank.
    peers: Vec<Option<Channel>>,
    abort_signal: Arc<AbortSignal>,
}

/// What is left to do of one send and one receive.
struct Transfer<'a, 'b> {
    send: Sent<'a>,
    sent: usize,
    receive: Option<Receive<'b>>,
}

impl TcpTransport {
    pub(crate) fn new(
        rank: usize,
        mut peers: Vec<Option<Channel>>,
        abort_signal: Arc<AbortSignal>,
    ) -> Self {
        for channel in peers.iter_mut().flatten() {
            channel.set_limit(u64::MAX);
            // Where the system refuses, the connection works all the same.
            _ = channel.hold_open();
        }
        let peers = peers.into_iter().map(|peer| peer.map(Channel::buffered)).collect();
        Self { rank, peers, abort_signal }
    }

    fn peer(&mut self, rank: usize) -> &mut Channel {
        self.peers[rank].as_mut().expect("no rank sends to itself")
    }

    /// Returns whether anything moved.
    fn advance(&mut self, transfer: &mut Transfer<'_, '_>) -> Result<bool, Error> {
        let Transfer { send, sent, receive } = transfer;
        let before = *sent;
        if let Some((rank, body)) = *send {
            let prefix = Prefix { header: 0, bodies: body.len() as u64 }.to_bytes();
            let is_sent = self.peer(rank).sender().try_send([&prefix[..], body], sent);
            if is_sent.or(Err(Error::Gone { rank }))? {
                *send = None;
            }
        }
        let mut has_moved = *sent > before;
        let Some(open) = receive else { return Ok(has_moved) };
        let (channel, gone) = (self.peer(open.from), Error::Gone { rank: open.from });
        if channel.unread() == 0 {
            let Some(prefix) = channel.try_begin().or(Err(gone.clone()))? else {
                return Ok(has_moved);
            };
            has_moved = open.check(prefix.total() as usize).map(|()| true)?;
        }
        let start = open.room.len() - channel.unread() as usize;
        has_moved |= channel.try_read(&mut open.room[start..]).or(Err(gone))? > 0;
        receive.take_if(|_| channel.unread() == 0).iter_mut().for_each(Receive::finish);
        Ok(has_moved)
    }

    /// Sleeps until `transfer`, in which nothing has moved `since`, may get on.
    fn wait(&self, transfer: &Transfer<'_, '_>, since: Instant) -> Result<(), Error> {
        let send = transfer.send.map(|(to, _)| (to, PollFlags::OUT));
        let receive = transfer.receive.as_ref().map(|open| (open.from, PollFlags::IN));
        let mut sockets = Vec::new();
        for (peer, flags) in send.into_iter().chain(receive) {
            self.abort_signal.check(peer, since)?;
            sockets.extend(self.peers[peer].iter().map(|end| PollFd::new(end.socket(), flags)));
        }
        // Whatever went wrong shows in the next attempt.
        _ = rustix::event::poll(
            &mut sockets,
            Timespec::try_from(AbortSignal::PERIOD).ok().as_ref(),
        );
        Ok(())
    }
}

impl Transport for TcpTransport {
    fn is_aborted(&self) -> bool {
        self.abort_signal.failure().is_some()
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.peers.len())
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        let mut transfer = Transfer { send, sent: 0, receive };
        while transfer.send.is_some() || transfer.receive.is_some() {
            let moved = || Some(self.advance(&mut transfer)).filter(|moved| *moved != Ok(false));
            if poll(moved).transpose()?.is_none() {
                let since = Instant::now();
                self.wait(&transfer, since)?;
                while !self.advance(&mut transfer)? {
                    self.wait(&transfer, since)?;
                }
            }
        }
        Ok(())
    }
}
