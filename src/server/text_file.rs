//! Reads the files that people write by hand: settings, definitions and certificates. Editors save them in various
//! encodings, and only UTF-8 is accepted.

use std::path::Path;

use super::Error;

/// The text of a file, without the byte order mark that some editors add.
pub fn read(path: &Path) -> Result<String, Error> {
    decode(path, std::fs::read(path).map_err(|error| Error::in_file(path, error))?)
}

pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<String, Error> {
    // UTF-16 without a byte order mark can be valid UTF-8, and shows only by its zero bytes.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::in_file(path, "this is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

/// Whether a value still has the quotes that a shell would have taken off.
pub fn is_in_quotes(text: &str) -> bool {
    matches!(text.as_bytes(), [b'"', .., b'"'] | [b'\'', .., b'\''])
}
