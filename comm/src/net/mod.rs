//! TCP connections between those who share a secret.
//!
//! Both ends prove that they know the secret, without sending it, in messages of fixed size. Only
//! then is anything parsed. What follows is neither encrypted nor signed.

mod address;
mod frame;
mod handshake;
mod listener;

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

pub(crate) use address::resolve;
pub use address::{as_others_see, bind, bind_towards, host_name, interface_address, is_this_host};
pub use frame::{read_frame, write_frame};
pub use handshake::{Credentials, Secret};
pub use listener::{Arrival, Listener};

use crate::clock::Instant;

/// The pause before another attempt to connect.
const RETRY: Duration = Duration::from_millis(20);

/// Why a connection could not be made or used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The other end has gone.
    #[error("the connection was closed")]
    Closed,
    /// A timeout of the socket ran out.
    #[error("there was no answer in time")]
    Silent,
    /// Any other failure of the socket.
    #[error("{0}")]
    Io(String),
    /// The other end does not open as hetr does.
    #[error("the other end is not hetr")]
    Stranger,
    /// The ends have different secrets.
    #[error("the two ends have different secrets")]
    WrongSecret,
    /// The ends share the secret, but not their role or version.
    #[error("the other end speaks {theirs:?} and this one {ours:?}; use one version of hetr")]
    Protocol {
        /// That of the other end.
        theirs: String,
        /// That of this end.
        ours: String,
    },
    /// A frame is longer than its reader allows.
    #[error("a frame of {len} bytes is over the limit of {limit}")]
    TooLarge {
        /// What it claims.
        len: u64,
        /// What is allowed.
        limit: u64,
    },
    /// A frame does not hold what was expected.
    #[error("a frame is malformed: {0}")]
    Malformed(String),
    /// A secret, an address or an interface cannot be used.
    #[error("{0}")]
    Setting(String),
}

impl Error {
    /// Whether the other end may only be late, or starting again.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Closed | Self::Silent | Self::Io(_))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => Self::Closed,
            WouldBlock | TimedOut => Self::Silent,
            _ => Self::Io(error.to_string()),
        }
    }
}

/// One attempt to connect and authenticate. The stream has no timeouts set.
pub fn connect(
    address: impl ToSocketAddrs,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<TcpStream, Error> {
    let mut stream = dial(address, timeout)?;
    credentials.present(&mut stream)?;
    stream.set_read_timeout(None)?;
    Ok(stream)
}

/// A connection that is not yet authenticated, whose reads time out after `timeout`.
pub fn dial(address: impl ToSocketAddrs, timeout: Duration) -> Result<TcpStream, Error> {
    let timeout = timeout.max(RETRY);
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    let stream = outcome?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    Ok(stream)
}

/// Repeats `attempt`, which is told the time that is left, for as long as the other end may only
/// be late.
pub fn persist<T>(
    timeout: Duration,
    mut attempt: impl FnMut(Duration) -> Result<T, Error>,
) -> Result<T, Error> {
    let since = Instant::now();
    loop {
        match attempt(timeout.saturating_sub(since.elapsed())) {
            Err(error) if error.may_pass() && since.elapsed() < timeout => thread::sleep(RETRY),
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    const LONG: Duration = Duration::from_secs(20);

    fn listen(credentials: &Credentials) -> Listener {
        Listener::open(TcpListener::bind("127.0.0.1:0").unwrap(), credentials.clone()).unwrap()
    }

    #[test]
    fn strangers_delay_no_one_who_knows_the_secret() {
        let credentials = Credentials::new(&Secret::random(), "test 1");
        let listener = listen(&credentials);
        let strangers =
            [&[][..], &[0xff; 1000], b"GET /"].into_iter().cycle().take(400).map(|bytes| {
                let mut stream = TcpStream::connect(listener.address()).unwrap();
                stream.write_all(bytes).map(|()| stream)
            });
        let _strangers: Vec<_> = strangers.collect();
        let friend = persist(LONG, |left| connect(listener.address(), &credentials, left)).unwrap();
        write_frame(&friend, &("cpu:0", 7u32)).unwrap();
        let mut arrivals = std::iter::from_fn(|| listener.accept(LONG));
        let stream = arrivals.find_map(|arrival| arrival.stream.ok()).unwrap();
        assert_eq!(read_frame(&stream, 100), Ok(("cpu:0".to_owned(), 7u32)));
    }

    #[test]
    fn both_ends_learn_of_a_wrong_secret_or_version() {
        let secret = Secret::random();
        let listener = listen(&Credentials::new(&secret, "test 1"));
        let both = |credentials| {
            let theirs = connect(listener.address(), &credentials, LONG).unwrap_err();
            [theirs, listener.accept(LONG).unwrap().stream.unwrap_err()]
        };
        let wrong = both(Credentials::new(&Secret::random(), "test 1"));
        assert_eq!(wrong, [Error::WrongSecret, Error::WrongSecret]);
        let differ =
            |theirs: &str, ours: &str| Error::Protocol { theirs: theirs.into(), ours: ours.into() };
        let old = both(Credentials::new(&secret, "test 0"));
        assert_eq!(old, [differ("test 1", "test 0"), differ("test 0", "test 1")]);
    }

    #[test]
    fn damaged_frames_are_refused() {
        let mut frame = Vec::new();
        write_frame(&mut frame, &"twelve bytes").unwrap();
        assert_eq!(read_frame::<String>(&frame[..frame.len() - 1], 13), Err(Error::Closed));
        assert_eq!(
            read_frame::<String>(&frame[..], 12),
            Err(Error::TooLarge { len: 13, limit: 12 })
        );
        assert!(matches!(read_frame::<bool>(&frame[..], 13), Err(Error::Malformed(_))));
    }
}
