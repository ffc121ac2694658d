//! The terminal, while a live view has it.

use std::io::{self, Write};
use std::mem::MaybeUninit;

use libc::{STDIN_FILENO, STDOUT_FILENO};

/// Changes to the alternate screen, hides the cursor, and cuts long lines off at the edge. The second undoes that.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const KEY_WAIT_MILLIS: i32 = 100;
const USUAL_HEIGHT: usize = 24;

/// Dropping it leaves the terminal as it was.
pub struct Screen {
    /// The settings of standard input, if keys can be read from that.
    keyboard: Option<libc::termios>,
    shown: String,
}

fn write(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

fn set_keyboard(settings: &libc::termios) {
    // SAFETY: the call only reads `settings`.
    unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, settings) };
}

impl Screen {
    pub fn open() -> Self {
        let mut settings = MaybeUninit::zeroed();
        // SAFETY: zeros are a valid `termios`, and the call writes to that alone.
        let keyboard =
            unsafe { (libc::tcgetattr(STDIN_FILENO, settings.as_mut_ptr()) == 0).then(|| settings.assume_init()) };
        if let Some(mut single_keys) = keyboard {
            single_keys.c_lflag &= !(libc::ICANON | libc::ECHO);
            (single_keys.c_cc[libc::VMIN], single_keys.c_cc[libc::VTIME]) = (1, 0);
            set_keyboard(&single_keys);
        }
        // The first drawing reports a terminal that cannot be written.
        let _ = write(ENTER);
        Self { keyboard, shown: String::new() }
    }

    pub fn height(&self) -> usize {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the call writes to `size` alone.
        unsafe { libc::ioctl(STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut size) };
        if size.ws_row == 0 { USUAL_HEIGHT } else { size.ws_row.into() }
    }

    /// Each line is cleared just before it is written, which unlike clearing the screen does not flicker.
    pub fn draw(&mut self, text: &str) -> io::Result<()> {
        let lines: Vec<_> = text.lines().take(self.height()).collect();
        let frame = format!("\x1b[H\x1b[K{}\x1b[J", lines.join("\r\n\x1b[K"));
        if frame != self.shown {
            write(&frame)?;
            self.shown = frame;
        }
        Ok(())
    }

    /// Waits a moment for a key. Returns whether it was `q`, or the terminal has gone.
    pub fn wait_for_quit(&self) -> bool {
        let (mut input, mut key) = (libc::pollfd { fd: STDIN_FILENO, events: libc::POLLIN, revents: 0 }, 0u8);
        // SAFETY: the calls write to `input` and `key` alone. Without a keyboard, the first only sleeps.
        unsafe {
            libc::poll(&raw mut input, self.keyboard.is_some().into(), KEY_WAIT_MILLIS) > 0
                && (libc::read(STDIN_FILENO, (&raw mut key).cast(), 1) <= 0 || key.eq_ignore_ascii_case(&b'q'))
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        self.keyboard.iter().for_each(set_keyboard);
    }
}
