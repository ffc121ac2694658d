//! A definitions file, left as text until an entry is read, since as one tree it would be ten times as large.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::management::error::{Error, Result};
use crate::management::input::parse_object;

pub struct File<'a>(BTreeMap<String, Option<&'a RawValue>>);

impl<'a> File<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self> {
        parse_object(json).map(Self)
    }

    fn get(&self, section: &str) -> Option<&'a RawValue> {
        *self.0.get(section)?
    }

    pub fn has(&self, section: &str) -> bool {
        self.get(section).is_some()
    }

    pub fn entries(&self, section: &str) -> Result<Vec<&'a RawValue>> {
        let list = self.get(section).map_or("[]", RawValue::get);
        serde_json::from_str(list).map_err(|_| Error::bad(format!("'{section}' must be a list")))
    }
}
