//! Has the old broker deliver a queue's messages, and only as many as can stay here.
//!
//! A quorum queue counts each message that it gets back against its delivery limit, and drops it in the end. It also
//! takes back, not always in their order, the deliveries that are on their way when a consumer is cancelled. So each
//! consumer is for a *batch* of a known size. The acks that would let more come are held back until it is cancelled.

use crate::amqp::Table;
use crate::links::client::{Connection, Failure};
use crate::links::pump::Pump;

/// At most this many messages of a queue come twice if the command is killed.
pub const PREFETCH: u16 = 500;
/// How many gets it sends at once.
const GETS_MAX: u64 = 64;

pub struct Intake {
    /// How many messages it is to take in all, and how many have come. The latter is also the last delivery tag.
    wanted: u64,
    received: u64,
    /// An auto-delete queue would go with its consumer, and take the rest of its messages along.
    uses_gets: bool,
    limits_bytes: bool,
    largest_body: Option<u64>,
    /// What `received` will be at the end of the batch.
    batch_end: u64,
    prefetch: u64,
}

impl Intake {
    pub fn new(wanted: u64, uses_gets: bool, limits_bytes: bool) -> Self {
        Self { wanted, received: 0, uses_gets, limits_bytes, largest_body: None, batch_end: 0, prefetch: 0 }
    }

    pub fn on_delivery(&mut self, body_bytes: usize) {
        self.received += 1;
        self.largest_body = self.largest_body.max(Some(body_bytes as u64));
    }

    pub fn has_all(&self) -> bool {
        self.received >= self.wanted
    }

    /// Whether deliveries are still to come that have been asked for.
    pub fn is_in_batch(&self) -> bool {
        self.received < self.batch_end
    }

    /// Ends the batch as soon as that gives nothing back.
    pub fn cut_short(&mut self, pump: &mut Pump) {
        if self.is_in_batch() {
            self.batch_end = self.batch_end.min(self.received + self.prefetch);
            pump.ack_limit = self.batch_end - self.prefetch;
        }
    }

    /// How many more it wants and has room for. Sizes are known only afterwards, so it goes by those that it has seen.
    fn room(&self, pump: &Pump) -> u64 {
        let by_bytes = self.largest_body.map_or(0, |largest| pump.byte_allowance / largest.max(1)).max(1);
        let by_count = self.wanted.saturating_sub(self.received).min(pump.allowance);
        if self.limits_bytes { by_count.min(by_bytes) } else { by_count }
    }

    /// Asks for more, if it is time to.
    pub async fn ask(&mut self, queue: &[u8], old: &mut Connection, pump: &mut Pump) -> Result<(), Failure> {
        if self.uses_gets {
            let room = self.room(pump).min(u64::from(PREFETCH).saturating_sub(pump.held() as u64));
            (old.unanswered.into()..room.min(GETS_MAX)).for_each(|_| old.get(queue));
        } else if !self.is_in_batch() {
            end_batch(old, pump);
            if old.is_quiet() && pump.held() == 0 {
                let size = self.room(pump);
                (self.batch_end, self.prefetch) = (self.received + size, size.min(PREFETCH.into()));
                pump.ack_limit = self.batch_end - self.prefetch;
                old.set_prefetch(self.prefetch as u16).await?;
                old.consume(queue, b"", false, Table::default()).await?;
            }
        }
        Ok(())
    }
}

/// Cancels the consumer, and only then sends the acks that were held back.
pub fn end_batch(old: &mut Connection, pump: &mut Pump) {
    old.cancel();
    pump.ack_limit = u64::MAX;
    pump.send_acks(old);
}
