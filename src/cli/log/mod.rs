//! The log. The thread that has something to say asks the [`filter`], formats its line and puts it in the [`queue`].
//! Another thread writes the lines to standard error, so a reader that is stuck holds up nobody else.

mod filter;
mod queue;
pub mod recovery;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tracing_subscriber::filter::{LevelFilter, dynamic_filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use self::queue::{Queue, QueueWriter};
use crate::logging::level::Level;
use crate::system;

/// In the data directory. It gets the audit lines that a stop could not write to the log.
const UNWRITTEN_FILE: &str = "unwritten.log";
/// A stop waits this long for a log that takes nothing, and this long in all.
const STUCK_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] table")]
pub struct LogSettings {
    level: Level,
    format: Format,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Text,
    Json,
}

/// The log's thread. It also keeps the time for the limits on rates, so that no reactor has to.
fn write_lines(queue: &Queue) -> ! {
    let mut next_tick = Instant::now();
    loop {
        if next_tick <= Instant::now() {
            next_tick = Instant::now() + filter::TICK;
            filter::tick();
            queue.report_drops();
        }
        if queue.write_some() {
            continue;
        }
        if filter::is_at_rest() && !queue.has_unreported_drops() {
            thread::park();
        } else {
            thread::park_timeout(next_tick.saturating_duration_since(Instant::now()));
        }
    }
}

/// When dropped, waits for the queued lines to be written. If that takes too long, it saves the audit lines among them.
pub struct FlushGuard {
    queue: Arc<Queue>,
    unwritten_file: Option<PathBuf>,
}

impl FlushGuard {
    /// Logs what is waiting in a broker's data directory, and lets this process save lines there.
    pub fn use_data_dir(&mut self, data_dir: &Path) {
        let file = self.unwritten_file.insert(data_dir.join(UNWRITTEN_FILE));
        if file.exists() {
            let file = file.display().to_string();
            tracing::warn!(file, "an earlier stop could not write all audit lines to the log; they are in this file");
        }
        recovery::log_notes(data_dir);
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        filter::tick();
        self.queue.report_drops();
        let began = Instant::now();
        let (mut left, mut last_progress) = (usize::MAX, began);
        while let waiting @ 1.. = self.queue.waiting_bytes() {
            if waiting < left {
                (left, last_progress) = (waiting, Instant::now());
            }
            if last_progress.elapsed() > STUCK_TIMEOUT || began.elapsed() > FLUSH_TIMEOUT {
                // There is nowhere left to report a failure.
                let _ = self.unwritten_file.as_ref().map(|file| self.queue.save_audit_lines(file));
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl LogSettings {
    /// Its thread keeps to `cores`.
    pub fn start(self, cores: Vec<usize>) -> io::Result<FlushGuard> {
        let queue = Arc::new(Queue::new());
        let own = queue.clone();
        let thread = thread::Builder::new().name("log".into()).spawn(move || {
            let _ = system::pin(&cores);
            write_lines(&own);
        })?;
        queue.set_writer(thread.thread().clone());
        self.level.set();
        let builder = tracing_subscriber::fmt().with_target(false).with_max_level(LevelFilter::DEBUG);
        let builder = builder.with_writer(QueueWriter(queue.clone()));
        match self.format {
            Format::Text => builder.finish().with(dynamic_filter_fn(|line, _| filter::admits(line))).init(),
            Format::Json => {
                let subscriber = builder.json().flatten_event(true).finish();
                subscriber.with(dynamic_filter_fn(|line, _| filter::admits(line))).init();
            }
        }
        Ok(FlushGuard { queue, unwritten_file: None })
    }
}
