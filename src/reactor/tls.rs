//! TLS between a socket and its connection, and the user that a client's certificate names.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::{ServerConfig, ServerConnection};
use serde::Deserialize;
use x509_cert::Certificate;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::Decode;

use crate::amqp::Name;
use crate::broker::{Output, Tls};

/// Bounds the time that encrypting takes out of a turn, and what a slow reader's tunnel holds.
const SEAL_MAX: usize = 128 << 10;
/// The most that a record begun in an earlier read adds to what a read decrypts to.
pub const RECORD_MAX: usize = 16 << 10;

/// The part of a client certificate's subject that is the user's name.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UserFrom {
    #[default]
    DistinguishedName,
    CommonName,
}

impl UserFrom {
    fn user(self, certificate: &[u8]) -> Option<Name> {
        let certificate = Certificate::from_der(certificate).ok()?;
        let subject = certificate.tbs_certificate().subject();
        let name = match self {
            Self::DistinguishedName => distinguished_name(subject),
            Self::CommonName => subject.common_name().ok()??.value().into_owned(),
        };
        (!name.is_empty()).then(|| name.as_str().into())
    }
}

/// As in RFC 4514, but with RabbitMQ's words for the attributes that have several, so that its users' names still match.
fn distinguished_name(subject: &x509_cert::name::Name) -> String {
    let attribute = |attribute: &AttributeTypeAndValue| match attribute.to_string().split_once('=') {
        Some(("EMAIL", value)) => format!("EMAILADDRESS={value}"),
        Some(("GN", value)) => format!("GIVENNAME={value}"),
        Some(("STREET", value)) => format!("2.5.4.9={value}"),
        Some(("POSTALCODE", value)) => format!("2.5.4.17={value}"),
        _ => attribute.to_string(),
    };
    let parts = subject.iter_rdn().map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+"));
    let mut parts: Vec<_> = parts.collect();
    parts.reverse();
    parts.join(",")
}

/// What new connections are secured with. The config can be replaced while they come.
#[derive(Debug)]
pub struct Acceptor {
    pub config: Arc<ArcSwap<ServerConfig>>,
    pub user_from: UserFrom,
}

impl Acceptor {
    pub(super) fn open(&self) -> io::Result<Box<Tunnel>> {
        let mut session = ServerConnection::new(self.config.load_full()).map_err(io::Error::other)?;
        session.set_buffer_limit(None);
        Ok(Box::new(Tunnel { session, user_from: Some(self.user_from), has_ended: false }))
    }
}

/// One connection's TLS state. It keeps no plain input, so the socket's readiness alone says when to read.
pub struct Tunnel {
    session: ServerConnection,
    /// Until the handshake has been reported.
    user_from: Option<UserFrom>,
    /// The client has said that it will send no more.
    pub has_ended: bool,
}

impl Tunnel {
    pub fn is_handshaking(&self) -> bool {
        self.user_from.is_some()
    }

    /// What the handshake found, once, when it is over.
    pub fn take_outcome(&mut self) -> Option<Tls> {
        let user_from = self.user_from.take_if(|_| !self.session.is_handshaking())?;
        let certificate = self.session.peer_certificates().and_then(<[_]>::first);
        Some(Tls {
            protocol: self.session.protocol_version()?.as_str()?.to_lowercase().replace('_', "."),
            cipher: self.session.negotiated_cipher_suite()?.suite().as_str()?.into(),
            user: certificate.and_then(|certificate| user_from.user(certificate)),
        })
    }

    /// Decrypts into `plain`, which must be [`RECORD_MAX`] longer than `sealed`. Returns how much of it was filled.
    pub fn unseal(&mut self, mut sealed: &[u8], plain: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while !sealed.is_empty() && !self.has_ended {
            self.session.read_tls(&mut sealed)?;
            let state =
                self.session.process_new_packets().map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
            let room = plain.get_mut(filled..filled + state.plaintext_bytes_to_read()).ok_or(ErrorKind::OutOfMemory)?;
            self.session.reader().read_exact(room)?;
            filled += room.len();
            self.has_ended = state.peer_has_closed();
        }
        Ok(filled)
    }

    /// Encrypts the start of `output`, and takes it from there.
    pub fn seal(&mut self, output: &mut Output) -> io::Result<()> {
        let mut slices = [IoSlice::new(&[]); 256];
        let count = output.gather(&mut slices, SEAL_MAX);
        let len = self.session.writer().write_vectored(&slices[..count])?;
        output.advance(len);
        Ok(())
    }

    /// Ends the output. Only the first call counts.
    pub fn finish(&mut self) {
        self.session.send_close_notify();
    }

    /// Writes what has been encrypted. Returns whether the socket took it all.
    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<bool> {
        while self.session.wants_write() {
            match self.session.write_tls(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(true)
    }
}
