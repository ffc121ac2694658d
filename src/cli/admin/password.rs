//! Passwords, which never come from the command line, where every user of the machine could read them.

use std::io::{self, IsTerminal};

use crate::cli::environment::secret;
use crate::server::Error;

fn prompt(question: &str) -> Result<String, Error> {
    rpassword::prompt_password(format!("{question}: ")).map_err(|error| Error::new(format!("{question}: {error}")))
}

/// From the variable, or else from the terminal or the next line of standard input.
fn read(name: &str, question: &str, is_repeated: bool) -> Result<String, Error> {
    if let Some(password) = secret(name)? {
        return Ok(password);
    }
    let password = if io::stdin().is_terminal() {
        let password = prompt(question)?;
        if is_repeated && prompt("The same again")? != password {
            return Err(Error::new("the two passwords differ"));
        }
        password
    } else {
        io::stdin()
            .lines()
            .next()
            .transpose()
            .map_err(|error| Error::new(format!("{question}: {error}")))?
            .unwrap_or_default()
    };
    if password.is_empty() {
        return Err(Error::new(format!("{question}: none was given; set {name}, or send a line to standard input")));
    }
    Ok(password)
}

pub fn to_log_in(user: &str) -> Result<String, Error> {
    read("LEVERET_PASSWORD", &format!("Password of {user}"), false)
}

pub fn to_set(user: &str) -> Result<String, Error> {
    read("LEVERET_NEW_PASSWORD", &format!("New password for {user}"), true)
}
