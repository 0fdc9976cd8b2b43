//! What stands for TLS in a build without it.

use std::io::{self, IoSlice};
use std::net::TcpStream;

/// There is no value of this type.
#[derive(Clone)]
pub enum Tls {}

pub(super) type Session = Tls;

impl Tls {
    pub(super) fn handshake(&self, _: &TcpStream) -> Result<Session, super::Error> {
        match *self {}
    }

    pub(super) fn read(&self, _: &TcpStream, _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub(super) fn write(&self, _: &TcpStream, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }
}
