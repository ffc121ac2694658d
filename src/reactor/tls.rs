//! TLS for the sockets of clients and links, so that the shard sees plain bytes.
//!
//! A connection begins as a [`Handshake`], on one of the [`handshakes`](super::handshakes) threads. It then becomes a
//! [`TlsStream`], which decrypts what a reactor reads and encrypts what it writes. A link has one from
//! its beginning, on the [peer thread](super::peers).

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::{Connection, IoState, ServerConfig, ServerConnection};

use super::certificate_user::UserFrom;
use crate::logging::target::CONNECTION_ERRORS;
use crate::protocol::TlsInfo;
use crate::protocol::amqp091::OutputBuffer;

/// Bounds the time that encrypting takes out of a turn, and what is buffered for a slow reader.
const ENCRYPT_MAX: usize = 128 << 10;
/// The most that a record begun in an earlier read adds to what a read decrypts to.
pub const RECORD_MAX: usize = 16 << 10;
/// A record's header ends with the length of its body, in two bytes.
const RECORD_HEADER_LEN: usize = 5;
/// How often a handshake reads before other clients have their turn. A record takes two reads.
const HANDSHAKE_READS_MAX: usize = 16;
/// How many *control records* one read may have. Those carry no data, and most are key updates. A key update has 27
/// bytes and takes microseconds, so a read full of them would stall the reactor. Clients send one in gigabytes.
const CONTROL_RECORDS_MAX: usize = 32;

/// The TLS settings for new connections. The config can be replaced at any time, as when a certificate is renewed.
#[derive(Debug)]
pub struct Acceptor {
    pub config: Arc<ArcSwap<ServerConfig>>,
    pub user_from: UserFrom,
}

impl Acceptor {
    pub(super) fn begin(&self) -> io::Result<Handshake> {
        let session = ServerConnection::new(self.config.load_full()).map_err(io::Error::other)?;
        Ok(Handshake { stream: TlsStream::new(session), user_from: self.user_from })
    }
}

pub fn log_failure(client: Option<SocketAddr>, error: &io::Error) {
    let client = client.map(tracing::field::display);
    tracing::warn!(target: CONNECTION_ERRORS, client, error = error.to_string(), "closing a connection: TLS failed");
}

/// What a handshake waits for.
pub enum Progress {
    WantsRead,
    WantsWrite,
    Done,
}

pub struct Handshake {
    stream: Box<TlsStream>,
    user_from: UserFrom,
}

impl Handshake {
    /// Reads a few records, and answers them. It reads nothing while an answer is unsent, or beyond the handshake's
    /// last record. What the client sent behind that stays in the socket, where the reactor finds it.
    pub fn advance(&mut self, socket: &mut (impl Read + Write), client: SocketAddr) -> io::Result<Progress> {
        let (tls, mut buffer) = (&mut self.stream, [0; RECORD_MAX]);
        for _ in 0..HANDSHAKE_READS_MAX {
            if !tls.flush(socket)? || !tls.session.is_handshaking() {
                break;
            }
            let len = match socket.read(&mut buffer[..tls.record.bytes_wanted().min(RECORD_MAX)]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => len,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Err(error) => return Err(error),
            };
            tls.record.advance(&buffer[..len]);
            if let Err(error) = tls.process(&buffer[..len]) {
                log_failure(Some(client), &error);
                // An alert tells the client why. Closing with input unread would reset the connection, and could lose it.
                let _ = (tls.flush(socket), socket.read(&mut buffer));
                return Err(error);
            }
            if tls.has_ended {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(match (tls.session.wants_write(), tls.session.is_handshaking()) {
            (true, _) => Progress::WantsWrite,
            (false, true) => Progress::WantsRead,
            (false, false) => Progress::Done,
        })
    }

    /// Call it after [`Progress::Done`].
    pub fn finish(self, handshake_time: Duration) -> (Box<TlsStream>, TlsInfo) {
        let session = &self.stream.session;
        let protocol = session.protocol_version().and_then(|version| version.as_str());
        let cipher = session.negotiated_cipher_suite().and_then(|suite| suite.suite().as_str());
        let (protocol, cipher) = protocol.zip(cipher).expect("the handshake has agreed on two that we offer");
        let certificate = session.peer_certificates().and_then(<[_]>::first);
        let info = TlsInfo {
            protocol: protocol.to_lowercase().replace('_', "."),
            cipher: cipher.into(),
            user_names: certificate.map(|certificate| self.user_from.names(certificate)).unwrap_or_default(),
            handshake_time,
        };
        (self.stream, info)
    }
}

/// Follows the bounds of the records in a client's bytes, which rustls does not tell.
#[derive(Default)]
struct RecordCursor {
    header: [u8; RECORD_HEADER_LEN],
    /// How many bytes of the current record have come, with its header.
    position: usize,
}

impl RecordCursor {
    /// How many bytes are missing from the header, or else from the body.
    fn bytes_wanted(&self) -> usize {
        let [.., high, low] = self.header;
        let body_len = if self.position < RECORD_HEADER_LEN { 0 } else { u16::from_be_bytes([high, low]) };
        RECORD_HEADER_LEN + usize::from(body_len) - self.position
    }

    /// Moves on through `bytes`, up to the end of the current record. Returns how many it took.
    fn advance(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while self.position < RECORD_HEADER_LEN && taken < bytes.len() {
            self.header[self.position] = bytes[taken];
            (self.position, taken) = (self.position + 1, taken + 1);
        }
        let (wanted, available) = (self.bytes_wanted(), bytes.len() - taken);
        self.position = if available < wanted { self.position + available } else { 0 };
        taken + wanted.min(available)
    }

    fn is_between_records(&self) -> bool {
        self.position == 0
    }
}

/// What one read has decrypted to.
#[derive(Default)]
pub struct Decrypted {
    pub len: usize,
    pub control_records: usize,
}

/// One connection's TLS state. It keeps no plain input, so the socket's readiness alone says when to read.
pub struct TlsStream {
    session: Connection,
    record: RecordCursor,
    /// The client has said that it will send no more.
    pub has_ended: bool,
}

impl TlsStream {
    pub fn new(session: impl Into<Connection>) -> Box<Self> {
        let mut session = session.into();
        session.set_buffer_limit(None);
        Box::new(Self { session, record: RecordCursor::default(), has_ended: false })
    }

    pub fn into_session(self) -> Connection {
        self.session
    }

    pub fn is_handshaking(&self) -> bool {
        self.session.is_handshaking()
    }

    /// Bytes that only the two ends of this connection can work out.
    pub fn export_key(&self, label: &[u8]) -> io::Result<[u8; 32]> {
        self.session.export_keying_material([0; 32], label, None).map_err(io::Error::other)
    }

    /// Reads once, and not past the end of a record. Returns how many bytes it took from the socket. What they decrypt
    /// to is kept for [`TlsStream::take_plain`].
    pub fn read_within_record(&mut self, socket: &mut impl Read) -> io::Result<usize> {
        let mut buffer = [0; RECORD_MAX];
        let len =
            if self.has_ended { 0 } else { socket.read(&mut buffer[..self.record.bytes_wanted().min(RECORD_MAX)])? };
        if len == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.record.advance(&buffer[..len]);
        self.process(&buffer[..len]).map(|_| len)
    }

    /// Returns how many bytes there were, which may be none.
    pub fn take_plain(&mut self, buffer: &mut [u8]) -> usize {
        // It fails only when there are none.
        self.session.reader().read(buffer).unwrap_or(0)
    }

    /// Encrypts the start of `bytes`, and returns how long that was.
    pub fn encrypt_bytes(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.session.writer().write(&bytes[..bytes.len().min(ENCRYPT_MAX)])
    }

    /// Gives rustls bytes of one record. Returns how many plain bytes it then has.
    fn process(&mut self, mut encrypted: &[u8]) -> io::Result<usize> {
        let mut state = None;
        while !encrypted.is_empty() && !self.has_ended {
            self.session.read_tls(&mut encrypted)?;
            let processed = self.session.process_new_packets();
            let processed = processed.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
            self.has_ended = state.insert(processed).peer_has_closed();
        }
        Ok(state.as_ref().map_or(0, IoState::plaintext_bytes_to_read))
    }

    /// Decrypts into `plain`, which must be [`RECORD_MAX`] longer than `encrypted`.
    pub fn decrypt(&mut self, mut encrypted: &[u8], plain: &mut [u8]) -> io::Result<Decrypted> {
        let mut decrypted = Decrypted::default();
        while !encrypted.is_empty() && !self.has_ended {
            let record;
            (record, encrypted) = encrypted.split_at(self.record.advance(encrypted));
            let len = self.process(record)?;
            let room = plain.get_mut(decrypted.len..decrypted.len + len).ok_or(ErrorKind::OutOfMemory)?;
            self.session.reader().read_exact(room)?;
            decrypted.len += len;
            decrypted.control_records += usize::from(len == 0 && self.record.is_between_records());
            if decrypted.control_records > CONTROL_RECORDS_MAX {
                return Err(io::Error::new(ErrorKind::InvalidData, "too many key updates or records without data"));
            }
        }
        Ok(decrypted)
    }

    /// Encrypts the start of `output`, in as few records as it fits, and takes it from there.
    pub fn encrypt(&mut self, output: &mut OutputBuffer) -> io::Result<()> {
        let len = match output.contiguous() {
            Some(bytes) => self.encrypt_bytes(bytes)?,
            None => {
                let mut slices = [IoSlice::new(&[]); 256];
                let count = output.gather(&mut slices, ENCRYPT_MAX);
                self.session.writer().write_vectored(&slices[..count])?
            }
        };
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
            match self.session.write_tls(&mut PreferSend(socket)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(true)
    }
}

/// Writes a single record with `send`. Rustls always asks for `writev`, which takes a longer way through the kernel.
struct PreferSend<'a, W>(&'a mut W);

impl<W: Write> Write for PreferSend<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if let [only] = slices { self.0.write(only) } else { self.0.write_vectored(slices) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests;
