//! A socket, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use hetr_io::refuse;
use hetr_runtime::internal::at;
use hetr_runtime::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::TLS13;
use rustls::{ClientConfig, Connection, RootCertStore, ServerConfig};

/// Unlike rustls's own stream, it reads while a write is held up, so that two ends that both send
/// cannot block each other.
pub struct Stream {
    pub socket: Arc<TcpStream>,
    tls: Option<Connection>,
}

impl Stream {
    /// Completes the handshake of TLS, for which the socket must still block.
    pub fn new(mut socket: TcpStream, mut tls: Option<Connection>) -> io::Result<Self> {
        while let Some(tls) = tls.as_mut().filter(|tls| tls.is_handshaking()) {
            tls.complete_io(&mut socket)?;
        }
        Ok(Self { socket: Arc::new(socket), tls })
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return (&*self.socket).read(buffer) };
        loop {
            match tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    tls.read_tls(&mut &*self.socket)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
                outcome => return outcome,
            }
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        /// What may wait, encrypted, in each connection.
        const RECORD_BYTES: usize = 1 << 14;
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(&bytes[..bytes.len().min(RECORD_BYTES)]),
            None => (&*self.socket).write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut &*self.socket)?;
        }
        Ok(())
    }
}

// The other provider, aws-lc, adds minutes to every build.
#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem(path)?).collect();
    match all.map_err(io::Error::other)? {
        all if all.is_empty() => refuse("it holds no certificate in PEM"),
        all => Ok(all),
    }
}

/// The file, without the byte order mark that some editors add.
fn pem(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = std::fs::read(path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

pub fn server_config(chain: &Path, key: &Path) -> Result<Arc<ServerConfig>> {
    let chain = at(chain, certificates)?;
    at(key, |key| {
        let key = PrivateKeyDer::from_pem_slice(&pem(key)?)
            .or_else(|_| refuse("it holds no unencrypted private key in PEM"))?;
        ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map(Arc::new)
            .or_else(|error| refuse(format!("it does not fit the certificate: {error}")))
    })
}

pub fn client_config(authorities: &Path) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    at(authorities, |path| {
        certificates(path)?.into_iter().try_for_each(|it| roots.add(it).map_err(io::Error::other))
    })?;
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(|error| Error::Internal(error.to_string()))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}
