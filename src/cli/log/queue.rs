//! The lines that wait to be written. Adding one never waits: if there is no room for it, it is dropped and counted.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

use crate::cli::terminal::escape_controls;
use crate::logging::{DROPPED_AUDIT_LINES, DROPPED_OTHER_LINES, target};

/// A write takes no more lines once it has this much.
const BATCH_BYTES: usize = 4096;
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Each kind of line has room of its own, so that a flood of one displaces none of another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Audit,
    AuditOfClients,
    MissingLines,
    Other,
}

impl Kind {
    fn of(line: &Metadata<'_>) -> Self {
        match line.target() {
            target::AUDIT | target::AUDIT_OF_LEVEL => Self::Audit,
            target::AUDIT_OF_CLIENTS => Self::AuditOfClients,
            target::MISSING_LINES => Self::MissingLines,
            _ => Self::Other,
        }
    }

    fn room_bytes(self) -> usize {
        match self {
            Self::Audit => 16 << 20,
            Self::AuditOfClients => 4 << 20,
            // Only the log's thread makes these, so none comes while that is stuck.
            Self::MissingLines => usize::MAX,
            Self::Other => 1 << 20,
        }
    }
}

struct Line {
    kind: Kind,
    bytes: Box<[u8]>,
}

impl Line {
    /// It is exactly one line, whatever text a client has put into it.
    fn text(&self) -> String {
        escape_controls(String::from_utf8_lossy(&self.bytes).trim_end_matches('\n')) + "\n"
    }
}

struct Unwritten {
    /// The lines of the write that is under way.
    batch: Vec<Line>,
    later: mpsc::Receiver<Line>,
}

pub struct Queue {
    sender: mpsc::Sender<Line>,
    /// Only the log's thread and the stop take this lock, and never across a write.
    unwritten: Mutex<Unwritten>,
    writer: OnceLock<Thread>,
    /// By [`Kind`].
    waiting_bytes: [AtomicUsize; 4],
    /// The drops that the log has yet to tell of.
    unreported_audit_lines: AtomicU64,
    unreported_other_lines: AtomicU64,
}

/// Tries until all is written. A full disk, or a pipe without a reader, thus counts as a log that is stuck.
fn write_patiently(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match io::stderr().write(bytes) {
            Ok(count @ 1..) => bytes = &bytes[count..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => thread::sleep(RETRY_PAUSE),
        }
    }
}

impl Queue {
    pub fn new() -> Self {
        let (sender, later) = mpsc::channel();
        Self {
            sender,
            unwritten: Mutex::new(Unwritten { batch: Vec::new(), later }),
            writer: OnceLock::new(),
            waiting_bytes: Default::default(),
            unreported_audit_lines: AtomicU64::new(0),
            unreported_other_lines: AtomicU64::new(0),
        }
    }

    /// Says which thread each line wakes.
    pub fn set_writer(&self, thread: Thread) {
        self.writer.get_or_init(|| thread);
    }

    fn unwritten(&self) -> MutexGuard<'_, Unwritten> {
        self.unwritten.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, kind: Kind, bytes: &[u8]) {
        let waiting = &self.waiting_bytes[kind as usize];
        // The line's own length does not count, or a user could keep a change out of the log by making it long.
        if waiting.load(Relaxed) < kind.room_bytes() {
            waiting.fetch_add(bytes.len(), Relaxed);
            self.sender.send(Line { kind, bytes: bytes.into() }).expect("the queue has the receiver itself");
        } else if kind == Kind::Other {
            self.unreported_other_lines.fetch_add(1, Relaxed);
            DROPPED_OTHER_LINES.fetch_add(1, Relaxed);
        } else {
            self.unreported_audit_lines.fetch_add(1, Relaxed);
            DROPPED_AUDIT_LINES.fetch_add(1, Relaxed);
        }
        self.writer.get().into_iter().for_each(Thread::unpark);
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    /// Writes the oldest lines, for however long that takes. Returns whether there were any.
    pub fn write_some(&self) -> bool {
        let (mut unwritten, mut text) = (self.unwritten(), String::new());
        while text.len() < BATCH_BYTES
            && let Ok(line) = unwritten.later.try_recv()
        {
            text += &line.text();
            unwritten.batch.push(line);
        }
        drop(unwritten);
        write_patiently(text.as_bytes());
        for line in self.unwritten().batch.drain(..) {
            self.waiting_bytes[line.kind as usize].fetch_sub(line.bytes.len(), Relaxed);
        }
        !text.is_empty()
    }

    pub fn has_unreported_drops(&self) -> bool {
        self.unreported_audit_lines.load(Relaxed) + self.unreported_other_lines.load(Relaxed) > 0
    }

    pub fn report_drops(&self) {
        if let count @ 1.. = self.unreported_audit_lines.swap(0, Relaxed) {
            let message = "audit lines were dropped, since the log was not read";
            tracing::error!(target: target::MISSING_LINES, kind = "audit", count, "{message}");
        }
        if let count @ 1.. = self.unreported_other_lines.swap(0, Relaxed) {
            let message = "lines were dropped, since the log was not read";
            tracing::warn!(target: target::MISSING_LINES, kind = "other", count, "{message}");
        }
    }

    /// Appends the audit lines that still wait to a file, with the counts of the dropped ones. The first few may also
    /// reach the log.
    pub fn save_audit_lines(&self, path: &Path) -> io::Result<()> {
        let mut unwritten = self.unwritten();
        let Unwritten { batch, later } = &mut *unwritten;
        let lines: Vec<_> = batch.drain(..).chain(later.try_iter()).filter(|line| line.kind != Kind::Other).collect();
        drop(unwritten);
        if lines.iter().all(|line| line.kind == Kind::MissingLines) && DROPPED_AUDIT_LINES.load(Relaxed) == 0 {
            return Ok(());
        }
        let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        file.write_all(lines.iter().map(Line::text).collect::<String>().as_bytes())?;
        file.sync_all()
    }
}

/// Where the subscriber writes. It passes each line in one call.
pub struct QueueWriter(pub Arc<Queue>);

pub struct LineWriter<'a>(&'a Queue, Kind);

impl<'a> MakeWriter<'a> for QueueWriter {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter(&self.0, Kind::Other)
    }

    fn make_writer_for(&'a self, line: &Metadata<'_>) -> LineWriter<'a> {
        LineWriter(&self.0, Kind::of(line))
    }
}

impl Write for LineWriter<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.add(self.1, line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
