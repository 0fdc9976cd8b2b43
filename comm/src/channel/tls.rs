//! TLS 1.3 under a channel.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};

use super::Error;
use crate::lock;

/// What may wait, encrypted, in each connection: one record.
const BUFFER: usize = 1 << 14;

/// Some certificates.
pub struct Certificates(Vec<CertificateDer<'static>>);

impl Certificates {
    /// Those in a PEM file, of which there must be one.
    pub fn from_pem(pem: &[u8]) -> io::Result<Self> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
        match all.map_err(io::Error::other)? {
            all if all.is_empty() => Err(io::Error::other("it holds no certificate in PEM")),
            all => Ok(Self(all)),
        }
    }
}

/// How one end encrypts.
#[derive(Clone)]
pub struct Tls(Role);

#[derive(Clone)]
enum Role {
    Listener(Arc<ServerConfig>),
    /// With the host that the certificate must name.
    Caller(Arc<ClientConfig>, String),
}

// The other provider, aws-lc, adds minutes to every build.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Tls {
    /// For a listener that shows `chain`, whose private key is in this PEM file.
    pub fn listener(chain: Certificates, key: &[u8]) -> io::Result<Self> {
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| io::Error::other("it holds no unencrypted private key in PEM"))?;
        ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain.0, key))
            .map(|config| Self(Role::Listener(config.into())))
            .map_err(|error| io::Error::other(format!("it does not fit the certificate: {error}")))
    }

    /// For a caller of `host` that trusts only `authorities`.
    pub fn caller(authorities: Certificates, host: &str) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        authorities.0.into_iter().try_for_each(|root| roots.add(root)).map_err(io::Error::other)?;
        ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map(|builder| builder.with_root_certificates(roots).with_no_client_auth())
            .map(|config| Self(Role::Caller(config.into(), host.into())))
            .map_err(io::Error::other)
    }

    /// `socket` must still block.
    pub(super) fn handshake(&self, mut socket: &TcpStream) -> Result<Session, Error> {
        // A certificate does not get better by waiting, so this error is not transient.
        let refused = |error: &dyn std::fmt::Display| Error::Setting(format!("TLS: {error}"));
        let connection = match self.0.clone() {
            Role::Listener(config) => ServerConnection::new(config).map(Connection::from),
            Role::Caller(config, host) => {
                let name = ServerName::try_from(host).map_err(|error| refused(&error))?;
                ClientConnection::new(config, name).map(Connection::from)
            }
        };
        let mut connection = connection.map_err(|error| refused(&error))?;
        connection.set_buffer_limit(Some(BUFFER));
        while connection.is_handshaking() {
            connection.complete_io(&mut socket).map_err(|error| match error.kind() {
                ErrorKind::InvalidData => refused(&error),
                _ => error.into(),
            })?;
        }
        Ok(Session(Mutex::new((connection, 0))))
    }
}

/// A connection, and how many bytes it has encrypted that have not all left. Unlike rustls's own
/// stream, it reads while a write is held up, so two ends that both send cannot block each other.
pub(super) struct Session(Mutex<(Connection, usize)>);

impl Session {
    pub fn read(&self, mut socket: &TcpStream, room: &mut [u8]) -> io::Result<usize> {
        let (connection, _) = &mut *lock(&self.0);
        loop {
            match connection.reader().read(room) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    connection.read_tls(&mut socket)?;
                    connection.process_new_packets().map_err(io::Error::other)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Bytes count as written only when the socket has them, so nothing is left to flush.
    pub fn write(&self, mut socket: &TcpStream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (connection, encrypted) = &mut *lock(&self.0);
        let mut flush = |connection: &mut Connection| -> io::Result<()> {
            while connection.wants_write() {
                connection.write_tls(&mut socket)?;
            }
            Ok(())
        };
        if *encrypted == 0 {
            flush(connection)?;
            *encrypted = connection.writer().write_vectored(parts)?;
        }
        flush(connection).map(|()| std::mem::take(encrypted))
    }
}
