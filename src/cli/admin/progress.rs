//! What a long command needs: a line that shows how far it is, and a way to stop it cleanly.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::server::Error;

const TERMINAL_INTERVAL: Duration = Duration::from_millis(200);
/// Elsewhere each is a line of its own.
const LOG_INTERVAL: Duration = Duration::from_secs(2);

/// It writes to standard error, and nothing at all for a command that is over soon.
pub struct Progress {
    is_terminal: bool,
    is_shown: bool,
    last: Instant,
    is_cancelled: Arc<AtomicBool>,
}

impl Progress {
    /// From now on the first Ctrl-C or SIGTERM only cancels, and the second ends the process.
    pub fn start() -> Result<Self, Error> {
        let is_cancelled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_shutdown(signal, 1, is_cancelled.clone()).map_err(Error::new)?;
            signal_hook::flag::register(signal, is_cancelled.clone()).map_err(Error::new)?;
        }
        Ok(Self { is_terminal: io::stderr().is_terminal(), is_shown: false, last: Instant::now(), is_cancelled })
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// It is set when the command is cancelled.
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.is_cancelled.clone()
    }

    pub fn show(&mut self, text: impl FnOnce() -> String) {
        if self.last.elapsed() >= if self.is_terminal { TERMINAL_INTERVAL } else { LOG_INTERVAL } {
            self.clear();
            let _ = write!(io::stderr(), "{}{}", text(), if self.is_terminal { "" } else { "\n" });
            (self.last, self.is_shown) = (Instant::now(), self.is_terminal);
        }
    }

    /// Makes way for other output.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
