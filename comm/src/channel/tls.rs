//! TLS 1.3 under a channel.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, RootCertStore, ServerConfig,
    ServerConnection, SignatureScheme,
};

use super::Error;
use crate::lock;

/// The most encrypted bytes that go to or come from the socket at once.
const BUFFER: usize = 1 << 17;
/// As many as a connection reads at once until it has seen more come.
const FIRST_BUFFER: usize = 1 << 12;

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
    let mut provider = rustls::crypto::ring::default_provider();
    // It is the fastest, and as strong as the key exchange.
    let fastest = rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != fastest);
    Arc::new(provider)
}

/// Takes any listener, and reads no certificate. The proof of the secret, which is bound to the
/// session, then shows who is at its other end.
#[derive(Debug)]
struct AnyListener;

impl ServerCertVerifier for AnyListener {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("only TLS 1.3 is spoken".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

impl Tls {
    /// For a listener without a certificate. TLS wants it to sign with some key, so it makes one.
    pub(super) fn any_listener() -> &'static Self {
        static TLS: LazyLock<Tls> = LazyLock::new(|| {
            let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
                .expect("the system has a source of randomness");
            let key = PrivateKeyDer::Pkcs8(key.as_ref().to_vec().into());
            let key = provider().key_provider.load_private_key(key).expect("ring has made it");
            let shown = key.public_key().expect("ring knows it").to_vec();
            let mut config = ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&TLS13])
                .expect("ring has TLS 1.3")
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                    vec![shown.into()],
                    key,
                ))));
            config.send_tls13_tickets = 0;
            Tls(Role::Listener(config.into()))
        });
        &TLS
    }

    /// For a caller that expects no certificate.
    pub(super) fn any_caller() -> &'static Self {
        static TLS: LazyLock<Tls> = LazyLock::new(|| {
            let mut config = ClientConfig::builder_with_provider(provider())
                .with_protocol_versions(&[&TLS13])
                .expect("ring has TLS 1.3")
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyListener))
                .with_no_client_auth();
            (config.resumption, config.enable_sni) = (Resumption::disabled(), false);
            Tls(Role::Caller(config.into(), "hetr".into()))
        });
        &TLS
    }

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
            connection.complete_io(&mut socket).map_err(|error| {
                match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidMessage(_)) => Error::NotHetr,
                    Some(error) => refused(error),
                    None => error.into(),
                }
            })?;
        }
        let (arrived, unread) = (vec![0; FIRST_BUFFER], 0..0);
        Ok(Session(Mutex::new(State { connection, encrypted: 0, arrived, unread })))
    }
}

/// Unlike rustls's own stream, it reads while a write is held up, so two ends that both send cannot
/// block each other.
pub(super) struct Session(Mutex<State>);

struct State {
    connection: Connection,
    /// The bytes that it has encrypted, and that have not all left.
    encrypted: usize,
    /// rustls would make a system call for every 4 KiB.
    arrived: Vec<u8>,
    unread: Range<usize>,
}

impl Session {
    /// As in RFC 9266.
    pub fn binding(&self) -> Result<[u8; 32], Error> {
        let exported = lock(&self.0).connection.export_keying_material(
            [0; 32],
            b"EXPORTER-Channel-Binding",
            None,
        );
        exported.map_err(|error| Error::Io(error.to_string()))
    }

    /// It says that it would block only if it holds nothing that could be read.
    pub fn read(&self, mut socket: &TcpStream, room: &mut [u8]) -> io::Result<usize> {
        let (State { connection, arrived, unread, .. }, mut count) = (&mut *lock(&self.0), 0);
        while count < room.len() {
            match connection.reader().read(&mut room[count..]) {
                Ok(0) => break,
                Ok(more) => count += more,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if Range::is_empty(unread) && count > 0 => break,
                Err(_) => {
                    if Range::is_empty(unread) {
                        arrived.resize(arrived.len().max(2 * unread.end).min(BUFFER), 0);
                        *unread = 0..socket.read(arrived)?;
                    }
                    unread.start += connection.read_tls(&mut &arrived[unread.clone()])?;
                    connection.process_new_packets().map_err(io::Error::other)?;
                }
            }
        }
        Ok(count)
    }

    /// Bytes count as written only when the socket has them, so nothing is left to flush.
    pub fn write(&self, mut socket: &TcpStream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let State { connection, encrypted, .. } = &mut *lock(&self.0);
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
