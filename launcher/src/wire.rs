//! Requests and replies on a channel. Their tensors go as bodies, not through the serializer.

use std::borrow::Cow;
use std::mem::take;

use hetr_comm::channel::{Channel, Error, Sender};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Request;
use crate::child::{Outcome, Setup};

/// The longest request or reply.
const LIMIT: u64 = 1 << 36;

pub fn prepare(mut channel: Channel) -> Channel {
    channel.set_limit(LIMIT);
    channel.buffered()
}

pub trait Message<'a>: Serialize + DeserializeOwned {
    /// Takes its tensors out.
    fn take_bodies(&mut self) -> Vec<Cow<'a, [u8]>> {
        Vec::new()
    }

    /// Puts them back.
    fn put_bodies(&mut self, _bodies: Vec<Vec<u8>>) {}

    fn send(mut self, sender: &Sender) -> Result<(), Error> {
        let bodies = self.take_bodies();
        let lengths = Vec::from_iter(bodies.iter().map(|body| body.len() as u64));
        sender.send(&(self, lengths), &Vec::from_iter(bodies.iter().map(AsRef::as_ref))).map(drop)
    }

    fn receive(channel: &mut Channel) -> Result<Self, Error> {
        let (mut message, lengths): (Self, Vec<u64>) = channel.receive()?;
        let bodies = lengths.into_iter().map(|len| channel.read_vec(len));
        message.put_bodies(bodies.collect::<Result<_, _>>()?);
        Ok(message)
    }
}

impl Message<'_> for Setup {}

impl<'a> Message<'a> for Option<Request<'a>> {
    fn take_bodies(&mut self) -> Vec<Cow<'a, [u8]>> {
        match self {
            Some(Request::Run { inputs, .. }) => take(inputs),
            Some(Request::Write(_, value)) => vec![take(value).into_vec().into()],
            _ => Vec::new(),
        }
    }

    fn put_bodies(&mut self, mut bodies: Vec<Vec<u8>>) {
        match self {
            Some(Request::Run { inputs, .. }) => inputs.extend(bodies.into_iter().map(Cow::from)),
            Some(Request::Write(_, value)) => *value = bodies.pop().unwrap_or_default().into(),
            _ => {}
        }
    }
}

impl<'a> Message<'a> for Outcome {
    fn take_bodies(&mut self) -> Vec<Cow<'a, [u8]>> {
        self.iter_mut().flatten().map(|reply| take(reply).into_vec().into()).collect()
    }

    fn put_bodies(&mut self, bodies: Vec<Vec<u8>>) {
        self.iter_mut().flatten().zip(bodies).for_each(|(reply, body)| *reply = body.into());
    }
}

/// Sends an [`Outcome`] that holds `reply`, from where that lies.
pub fn send_reply(sender: &Sender, reply: &[u8]) -> Result<(), Error> {
    let outcome: Outcome = Ok(Ok(Default::default()));
    sender.send(&(outcome, vec![reply.len() as u64]), &[reply]).map(drop)
}
