//! The `leveret` command, for the tests in `tests/e2e` and `tests/bench`.

use std::path::Path;
use std::process::{Command, Stdio};

/// It keeps its data under `home`, and sees none of the settings of the user or of an enclosing test run.
pub fn leveret(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret"));
    for (name, _) in std::env::vars_os() {
        if ["LEVERET_", "RABBITMQ_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("XDG_DATA_HOME", home).stdin(Stdio::null()).stdout(Stdio::piped());
    command
}
