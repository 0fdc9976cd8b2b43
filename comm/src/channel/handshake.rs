//! How two ends prove to each other that they know a secret, and settle whether to encrypt.
//!
//! They start TLS, and inside it do what is the same in every version:
//!
//! 1. The caller sends [`MAGIC`] and a nonce, and the listener answers with a nonce.
//! 2. The caller sends the name of its protocol, and an HMAC of its role, both nonces, that name
//!    and a value that TLS derives for this session alone. So a proof cannot be relayed.
//! 3. The listener answers likewise, or with zeros if the caller's HMAC was wrong.
//!
//! After its proof, each end gives its [`Reasons`] to do without encryption. If they have one in
//! common, they go on in the clear.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use ring::hmac;

use super::stream::Stream;
use super::tls::Tls;
use super::{Channel, Error, Secret, random};
use crate::net;

const MAGIC: &[u8] = b"hetr\0\0\0\0";
const NONCE: usize = 32;
const NAME: usize = 64;
const TAG: usize = 32;
const PROOF: usize = NAME + TAG;

/// That the network is trusted, and that the connection never leaves this host. Each is an HMAC,
/// or zeros if it does not hold.
type Reasons = [[u8; TAG]; 2];

/// All that makes a socket a channel: a secret, the protocol that is spoken once it has been
/// proved, and how to encrypt.
#[derive(Clone)]
pub struct Credentials {
    key: hmac::Key,
    protocol: String,
    certificates: Option<Tls>,
    trusts_network: bool,
}

impl Credentials {
    /// `protocol` names a role and its version, in at most 64 ASCII characters.
    pub fn new(secret: &Secret, protocol: &str) -> Self {
        assert!(protocol.is_ascii() && protocol.len() <= NAME, "{protocol:?} does not fit");
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
        Self { key, protocol: protocol.into(), certificates: None, trusts_network: false }
    }

    /// With `certificates` the listener proves who it is too, and all is encrypted, even on one host.
    pub fn with_tls(self, certificates: Option<Tls>) -> Self {
        Self { certificates, ..self }
    }

    /// If both ends trust the network, only the handshake is encrypted.
    pub fn trusting_network(self, trusts_network: bool) -> Self {
        Self { trusts_network, ..self }
    }

    /// The caller's half of the handshake.
    pub(super) fn present(&self, socket: TcpStream, timeout: Duration) -> Result<Channel, Error> {
        let ends = [socket.local_addr()?, socket.peer_addr()?];
        let tls = self.certificates.as_ref().unwrap_or_else(|| Tls::any_caller());
        let (mut stream, own) = (Stream::new(socket, tls, timeout)?, random::<NONCE>());
        (&stream).write_all(&[MAGIC, &own].concat())?;
        let session = [own, receive(&mut stream)?, stream.binding()?].concat();
        let reasons = self.reasons(&session, ends);
        (&stream)
            .write_all(&[&self.proof(b"caller", &session), reasons.as_flattened()].concat())?;
        self.compare(self.verify(b"listener", &session, &receive(&mut stream)?)?)?;
        settle(stream, reasons)
    }

    /// The listener's half.
    pub(super) fn demand(&self, socket: TcpStream, timeout: Duration) -> Result<Channel, Error> {
        let ends = [socket.peer_addr()?, socket.local_addr()?];
        let tls = self.certificates.as_ref().unwrap_or_else(|| Tls::any_listener());
        socket.set_read_timeout(Some(timeout))?;
        let mut opening = [0; MAGIC.len()];
        if socket.peek(&mut opening).map(|_| opening)? == MAGIC {
            return Err(Error::Unencrypted);
        }
        let mut stream = Stream::new(socket, tls, timeout)?;
        if receive::<{ MAGIC.len() }>(&mut stream)? != MAGIC {
            return Err(Error::NotHetr);
        }
        let session = [receive(&mut stream)?, random::<NONCE>(), stream.binding()?].concat();
        (&stream).write_all(&session[NONCE..][..NONCE])?;
        let theirs = self.verify(b"caller", &session, &receive(&mut stream)?);
        let reasons = self.reasons(&session, ends);
        (&stream).write_all(&match theirs {
            Ok(_) => [&self.proof(b"listener", &session), reasons.as_flattened()].concat(),
            Err(_) => vec![0; PROOF],
        })?;
        self.compare(theirs?)?;
        settle(stream, reasons)
    }

    fn proof(&self, role: &[u8], session: &[u8]) -> Vec<u8> {
        let name = format!("{:NAME$}", self.protocol).into_bytes();
        [&name, hmac::sign(&self.key, &[role, session, &name].concat()).as_ref()].concat()
    }

    /// The protocol that a true proof names.
    fn verify(&self, role: &[u8], session: &[u8], proof: &[u8; PROOF]) -> Result<String, Error> {
        let (name, tag) = proof.split_at(NAME);
        hmac::verify(&self.key, &[role, session, name].concat(), tag)
            .or(Err(Error::WrongSecret))?;
        Ok(String::from_utf8_lossy(name).trim_end().into())
    }

    fn compare(&self, theirs: String) -> Result<(), Error> {
        match theirs == self.protocol {
            true => Ok(()),
            false => Err(Error::Protocol { theirs, ours: self.protocol.clone() }),
        }
    }

    /// A forwarded port looks like loopback too, so both ends must see the same machine and the
    /// same two addresses, of the caller and of the listener.
    fn reasons(&self, session: &[u8], ends: [SocketAddr; 2]) -> Reasons {
        static MACHINE: LazyLock<String> = LazyLock::new(|| {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
            boot.unwrap_or_default() + &net::host_name()
        });
        let [from, to] = ends.map(|end| (end.ip().to_canonical(), end.port()));
        let is_local = from.0 == to.0 || from.0.is_loopback() && to.0.is_loopback();
        let local = format!("{} {from:?} {to:?}", *MACHINE);
        [(self.trusts_network, "trusted"), (is_local, &local)].map(|(holds, reason)| {
            let tag = hmac::sign(&self.key, &[b"reason", session, reason.as_bytes()].concat());
            let tag = tag.as_ref().try_into().ok();
            tag.filter(|_| holds && self.certificates.is_none()).unwrap_or_default()
        })
    }
}

/// Neither end has read past the handshake, because the caller speaks first after it.
fn settle(mut stream: Stream, own: Reasons) -> Result<Channel, Error> {
    let theirs: Reasons = [receive(&mut stream)?, receive(&mut stream)?];
    let is_clear = own.iter().zip(&theirs).any(|(own, theirs)| own == theirs && *own != [0; TAG]);
    Channel::new(if is_clear { stream.in_the_clear() } else { stream })
}

fn receive<const N: usize>(stream: &mut impl Read) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
