//! Puts messages together from their frames.

use leveret::amqp::frame::{ContentHeader, Frame, Kind};
use leveret::amqp::{Method, Properties};

use crate::Result;

pub enum Arrival<'a> {
    Method(Method<'a>),
    Message(Message<'a>),
    Nothing,
}

pub struct Message<'a> {
    /// The consumer tag, which is a number.
    pub subscription: usize,
    pub delivery_tag: u64,
    pub reply_to: &'a [u8],
    pub body: &'a [u8],
}

#[derive(Default)]
pub struct Inbox {
    subscription: usize,
    delivery_tag: u64,
    reply_to: Vec<u8>,
    body_size: usize,
    /// Only a body of several frames is copied here.
    body: Vec<u8>,
}

impl Inbox {
    #[inline(always)]
    pub fn take<'a>(&'a mut self, frame: Frame<'a>) -> Result<Arrival<'a>> {
        let body = match frame.kind {
            Kind::Heartbeat => return Ok(Arrival::Nothing),
            Kind::Method => {
                match Method::parse(frame.payload)? {
                    Method::BasicDeliver(deliver) => {
                        self.subscription = number(deliver.consumer_tag);
                        self.delivery_tag = deliver.delivery_tag;
                    }
                    // Through the relay, a publish arrives as it was sent.
                    Method::BasicPublish(_) => self.delivery_tag += 1,
                    other => return Ok(Arrival::Method(other)),
                }
                return Ok(Arrival::Nothing);
            }
            Kind::Header => {
                let header = ContentHeader::parse(frame.payload)?;
                self.body_size = header.body_size as usize;
                self.body.clear();
                self.reply_to.clear();
                if header.properties != [0, 0] {
                    self.reply_to.extend_from_slice(Properties::parse(header.properties)?.reply_to.unwrap_or_default());
                }
                if self.body_size > 0 {
                    return Ok(Arrival::Nothing);
                }
                &[]
            }
            Kind::Body if frame.payload.len() == self.body_size => frame.payload,
            Kind::Body => {
                self.body.extend_from_slice(frame.payload);
                if self.body.len() < self.body_size {
                    return Ok(Arrival::Nothing);
                }
                &self.body
            }
        };
        let Self { subscription, delivery_tag, .. } = *self;
        Ok(Arrival::Message(Message { subscription, delivery_tag, reply_to: &self.reply_to, body }))
    }
}

/// Anything but digits gives some number that is most likely no subscription's.
#[inline]
fn number(digits: &[u8]) -> usize {
    digits.iter().fold(0, |sum, digit| sum.wrapping_mul(10).wrapping_add(digit.wrapping_sub(b'0').into()))
}
