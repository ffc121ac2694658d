//! Takes out the headers that the old broker adds to a delivery.

use std::mem;

use crate::amqp::{Properties, TableBuilder};
use crate::links::client::Message;

#[derive(Default)]
pub struct Stripper {
    headers: TableBuilder,
    encoded: Vec<u8>,
}

impl Stripper {
    pub fn strip(&mut self, message: &mut Message, names: &[&str]) {
        let (old, is_added) = (message.decode(), |name: &[u8]| names.iter().any(|it| it.as_bytes() == name));
        if let Some(headers) = old.headers.filter(|it| it.iter().any(|(name, _)| is_added(name))) {
            let kept = self.headers.clear().copy(headers, |name| !is_added(name)).view();
            self.encoded.clear();
            Properties { headers: Some(kept).filter(|it| !it.is_empty()), ..old }.write(&mut self.encoded);
            mem::swap(&mut self.encoded, &mut message.properties);
        }
    }
}
