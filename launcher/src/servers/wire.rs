//! Requests and replies on a channel. Their tensors go as the body, not through the serializer.

use hetr_comm::channel::{Channel, Error, Sender};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::Request;
use crate::child::{Outcome, Setup};

/// The longest request or reply.
const LIMIT: u64 = 1 << 36;

pub fn prepare(mut channel: Channel) -> Channel {
    channel.set_limit(LIMIT);
    channel.buffered()
}

pub trait Message: Serialize + DeserializeOwned {
    /// Where it holds tensors.
    fn body(&mut self) -> Option<&mut ByteBuf>;

    fn send(mut self, sender: &Sender) -> Result<(), Error> {
        let body = self.body().map(std::mem::take).unwrap_or_default();
        sender.send(&self, &[&body]).map(drop)
    }

    fn receive(channel: &mut Channel) -> Result<Self, Error> {
        let mut message: Self = channel.receive()?;
        if let Some(body) = message.body() {
            *body = channel.read_vec(channel.unread())?.into();
        }
        Ok(message)
    }
}

impl Message for Setup {
    fn body(&mut self) -> Option<&mut ByteBuf> {
        None
    }
}

impl Message for Option<Request> {
    fn body(&mut self) -> Option<&mut ByteBuf> {
        match self.as_mut()? {
            Request::Run { inputs, .. } | Request::Profile { inputs, .. } => Some(inputs),
            Request::Write(_, value) => Some(value),
            _ => None,
        }
    }
}

impl Message for Outcome {
    fn body(&mut self) -> Option<&mut ByteBuf> {
        self.as_mut().ok()?.as_mut().ok()
    }
}
