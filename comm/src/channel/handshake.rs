//! How two ends prove to each other that they know a secret. The layout is the same in every
//! version:
//!
//! 1. The caller sends [`MAGIC`] and a nonce, and the listener answers with a nonce.
//! 2. The caller sends the name of its protocol, and an HMAC of its role, both nonces and that name.
//! 3. The listener answers likewise, or with zeros if the caller's HMAC was wrong.

use std::fmt;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::stream::Stream;
use super::tls::Tls;
use super::{Channel, Error};

const MAGIC: &[u8] = b"hetr\0\0\0\0";
const NONCE: usize = 32;
const NAME: usize = 64;
const PROOF: usize = NAME + 32;
/// Whoever overhears a handshake can try guesses at leisure.
const MIN_SECRET_BYTES: usize = 16;

/// What the members of a job or a federation share. It never prints.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The variable that hands a secret to a process. A command line would show it to other users.
    pub const VARIABLE: &str = "HETR_JOB_SECRET";

    /// 128 random bits, in hexadecimal.
    pub fn random() -> Self {
        Self(format!("{:032x}", u128::from_le_bytes(random())))
    }

    /// A user's secret. White space around it, as a file leaves it, does not count.
    pub fn new(text: &str) -> Result<Self, Error> {
        match text.trim() {
            text if text.len() >= MIN_SECRET_BYTES => Ok(Self(text.into())),
            _ => Err(Error::Setting(format!(
                "a secret needs at least {MIN_SECRET_BYTES} characters; `openssl rand -hex 16` makes one"
            ))),
        }
    }

    /// The one in [`Self::VARIABLE`].
    pub fn from_environment() -> Result<Self, Error> {
        let unset = |_| Error::Setting(format!("{} is not set", Self::VARIABLE));
        Self::new(&std::env::var(Self::VARIABLE).map_err(unset)?)
    }

    /// The text, to be handed to another process.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// All that makes a socket a channel: a secret, the protocol that is spoken once it has been
/// proved, and any encryption.
#[derive(Clone)]
pub struct Credentials {
    secret: Secret,
    protocol: String,
    tls: Option<Tls>,
}

impl Credentials {
    /// `protocol` names a role and its version, in at most 64 ASCII characters.
    pub fn new(secret: &Secret, protocol: &str) -> Self {
        assert!(protocol.is_ascii() && protocol.len() <= NAME, "{protocol:?} does not fit");
        Self { secret: secret.clone(), protocol: protocol.into(), tls: None }
    }

    /// With `tls`, the handshake and all that follows it are encrypted.
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls, ..self }
    }

    /// The caller's half of the handshake.
    pub(super) fn present(&self, socket: TcpStream, timeout: Duration) -> Result<Channel, Error> {
        let (mut stream, own) = (Stream::new(socket, self.tls.as_ref(), timeout)?, random());
        (&stream).write_all(&[MAGIC, &own].concat())?;
        let nonces = [own, receive::<NONCE>(&mut stream)?].concat();
        (&stream).write_all(&self.proof(b"caller", &nonces))?;
        self.compare(self.verify(b"listener", &nonces, &receive(&mut stream)?)?)?;
        Channel::new(stream)
    }

    /// The listener's half.
    pub(super) fn demand(&self, socket: TcpStream, timeout: Duration) -> Result<Channel, Error> {
        let mut stream = Stream::new(socket, self.tls.as_ref(), timeout)?;
        if receive::<{ MAGIC.len() }>(&mut stream)? != MAGIC {
            return Err(Error::NotHetr);
        }
        let nonces = [receive(&mut stream)?, random::<NONCE>()].concat();
        (&stream).write_all(&nonces[NONCE..])?;
        let theirs = self.verify(b"caller", &nonces, &receive(&mut stream)?);
        let answer = if theirs.is_ok() { self.proof(b"listener", &nonces) } else { vec![0; PROOF] };
        (&stream).write_all(&answer)?;
        self.compare(theirs?)?;
        Channel::new(stream)
    }

    fn mac(&self, parts: [&[u8]; 3]) -> Hmac<Sha256> {
        let keyed = Hmac::new_from_slice(self.secret.0.as_bytes()).expect("any length is a key");
        parts.into_iter().fold(keyed, Mac::chain_update)
    }

    fn proof(&self, role: &[u8], nonces: &[u8]) -> Vec<u8> {
        let name = format!("{:NAME$}", self.protocol).into_bytes();
        [&name[..], &self.mac([role, nonces, &name]).finalize().into_bytes()].concat()
    }

    /// The protocol that a true proof names.
    fn verify(&self, role: &[u8], nonces: &[u8], proof: &[u8; PROOF]) -> Result<String, Error> {
        let (name, tag) = proof.split_at(NAME);
        self.mac([role, nonces, name]).verify_slice(tag).or(Err(Error::WrongSecret))?;
        Ok(String::from_utf8_lossy(name).trim_end().into())
    }

    fn compare(&self, theirs: String) -> Result<(), Error> {
        match theirs == self.protocol {
            true => Ok(()),
            false => Err(Error::Protocol { theirs, ours: self.protocol.clone() }),
        }
    }
}

fn receive<const N: usize>(stream: &mut impl Read) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
