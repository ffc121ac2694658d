//! Copying a stream, so that a second run adds only what the first has not.
//!
//! Offsets cannot tell what is here: RabbitMQ skips numbers, and the stream here may have publishers of its own. So
//! the first visit reads the stream here, and leaves out each message of the old one that has its equal there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::row::{Row, Target};
use super::stripper::Stripper;
use crate::amqp::method::BasicAck;
use crate::amqp::{Properties, TableBuilder, Value};
use crate::links::client::{Connection, Event, Failure, Message};

const OFFSET: &str = "x-stream-offset";
/// It is more than RabbitMQ has in one chunk, with the start of which `last` begins.
const READ_PREFETCH: u16 = 10_000;
/// How long it waits for a message of a stream that has some, and of one that seems to have none.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const EMPTY_TIMEOUT: Duration = Duration::from_secs(2);
/// The end is taken as found after this long without a delivery, or after the second in any case.
const END_SILENCE: Duration = Duration::from_millis(100);
const END_TIMEOUT: Duration = Duration::from_secs(2);

fn offset_of(message: &Message) -> Option<u64> {
    message.headers().get(OFFSET)?.as_int()?.try_into().ok()
}

/// An empty table of headers counts as none.
fn fingerprint(message: &Message) -> u64 {
    let mut rest = Vec::new();
    Properties { headers: None, ..message.decode() }.write(&mut rest);
    [message.headers().bytes(), &message.body].into_iter().fold(xxh3_64(&rest), |seed, it| xxh3_64_with_seed(it, seed))
}

pub async fn consume(connection: &mut Connection, stream: &[u8], start: Value<'_>) -> Result<(), Failure> {
    connection.consume(stream, b"", false, TableBuilder::default().put(OFFSET, start).view()).await
}

async fn next_message(connection: &mut Connection, patience: Duration) -> Result<Option<Message>, Failure> {
    let next = async {
        loop {
            if let Event::Delivery(message) = connection.next_event().await? {
                return Ok(message);
            }
        }
    };
    timeout(patience, next).await.ok().transpose()
}

/// The offset of a stream's last message. RabbitMQ's count of them lags, so `count` is only a hint.
async fn find_end(connection: &mut Connection, stream: &[u8], count: u64) -> Result<Option<u64>, Failure> {
    connection.set_prefetch(READ_PREFETCH).await?;
    consume(connection, stream, "last".into()).await?;
    let first = next_message(connection, if count > 0 { READ_TIMEOUT } else { EMPTY_TIMEOUT }).await?;
    let mut end = first.as_ref().and_then(offset_of);
    if first.is_some() {
        // Its reply comes behind the rest of the chunk.
        connection.set_prefetch(READ_PREFETCH).await?;
        let deadline = Instant::now() + END_TIMEOUT;
        while let Some(message) = next_message(connection, END_SILENCE).await?.filter(|_| Instant::now() < deadline) {
            end = end.max(offset_of(&message));
        }
    }
    connection.close_channel().await?;
    if end.is_none() && count > 0 { Err(Failure::new("the stream has messages, and delivers none")) } else { Ok(end) }
}

/// Shows each message's offset and fingerprint to `is_last`, from the first until that says so or `end` is reached.
async fn read(
    connection: &mut Connection,
    stream: &[u8],
    end: u64,
    mut is_last: impl FnMut(Option<u64>, u64) -> bool,
) -> Result<(), Failure> {
    let mut stripper = Stripper::default();
    connection.set_prefetch(READ_PREFETCH).await?;
    consume(connection, stream, "first".into()).await?;
    loop {
        let message = next_message(connection, READ_TIMEOUT).await?;
        let mut message = message.ok_or_else(|| Failure::new("the stream cannot be read to its end"))?;
        let offset = offset_of(&message);
        stripper.strip(&mut message, &[OFFSET]);
        if is_last(offset, fingerprint(&message)) || offset >= Some(end) {
            return connection.close_channel().await;
        }
        connection.send(BasicAck { delivery_tag: message.tag, multiple: false });
        connection.recycle(message);
    }
}

/// About how many messages a stream has, by its offsets. RabbitMQ's own count lags.
pub async fn estimate(old: &mut Connection, stream: &[u8], count: u64) -> Result<u64, Failure> {
    let Some(end) = find_end(old, stream, count).await? else { return Ok(0) };
    old.set_prefetch(1).await?;
    consume(old, stream, "first".into()).await?;
    let first = next_message(old, READ_TIMEOUT).await?.as_ref().and_then(offset_of);
    old.close_channel().await?;
    Ok(first.map_or(count, |first| (end + 1).saturating_sub(first)))
}

/// How many messages with each fingerprint the stream here has, and whether its retention has dropped any.
async fn read_fingerprints(new: &mut Connection, stream: &[u8]) -> Result<(HashMap<u64, u32>, bool), Failure> {
    let (count, mut present, mut first) = (new.count(stream).await?.messages, HashMap::new(), None);
    if let Some(end) = if count > 0 { find_end(new, stream, count).await? } else { None } {
        let add = |offset, fingerprint| {
            first = first.or(offset);
            *present.entry(fingerprint).or_default() += 1;
            false
        };
        read(new, stream, end, add).await?;
    }
    Ok((present, first > Some(0)))
}

/// The offset of the message before the first that is here. Retention is exact here, and may have dropped what the old
/// broker still has. Copying that again would push out the newer messages.
async fn find_dropped(
    old: &mut Connection,
    stream: &[u8],
    end: u64,
    present: &HashMap<u64, u32>,
) -> Result<Option<u64>, Failure> {
    let (mut previous, mut is_found) = (None, false);
    let is_here = |offset, fingerprint| {
        is_found = present.contains_key(&fingerprint);
        previous = if is_found { previous } else { offset };
        is_found
    };
    read(old, stream, end, is_here).await?;
    Ok(previous.filter(|_| is_found))
}

pub struct StreamCopy {
    /// The offsets of the last message that has been looked at, and of the last to copy.
    reached: Option<u64>,
    end: u64,
    present: HashMap<u64, u32>,
    looked_at: u64,
}

impl StreamCopy {
    /// There is none if nothing is new. `count` is what the old broker says that the stream has.
    pub async fn plan(
        row: &mut Row,
        target: &Target,
        old: &mut Connection,
        new: &mut Connection,
        count: u64,
    ) -> Result<Option<Self>, Failure> {
        let end = find_end(old, row.queue.as_bytes(), count).await?;
        let Some(end) = end.filter(|_| end > row.copied_to) else {
            (row.found, row.left) = (row.found.or(Some(0)), 0);
            return Ok(None);
        };
        // If this visit fails, the next must find out again what is here.
        let mut reached = row.copied_to.take();
        row.left = reached.map_or(count.max(1), |reached| end - reached);
        let (present, has_dropped) = match reached {
            Some(_) => (HashMap::new(), false),
            None => read_fingerprints(new, target.name.as_bytes()).await?,
        };
        if has_dropped {
            reached = find_dropped(old, row.queue.as_bytes(), end, &present).await?;
        }
        Ok(Some(Self { reached, end, present, looked_at: 0 }))
    }

    /// It starts with the last message that it has, since the next offset may be one that RabbitMQ has skipped.
    pub fn start(&self) -> Value<'static> {
        self.reached.map_or("first".into(), |offset| Value::Int(offset.cast_signed()))
    }

    pub fn has_reached_end(&self) -> bool {
        self.reached >= Some(self.end)
    }

    /// Readies a delivery for the stream here, and returns whether that lacks it.
    pub fn is_new(&mut self, message: &mut Message, stripper: &mut Stripper) -> bool {
        let offset = offset_of(message);
        if offset <= self.reached {
            return false;
        }
        (self.reached, self.looked_at) = (offset, self.looked_at + 1);
        stripper.strip(message, &[OFFSET]);
        let equals = if self.present.is_empty() { None } else { self.present.get_mut(&fingerprint(message)) };
        equals.filter(|count| **count > 0).map(|count| *count -= 1).is_none()
    }

    /// `is_confirmed` says that all which it has passed on has been stored.
    pub fn finish(self, row: &mut Row, is_confirmed: bool) {
        if is_confirmed && self.has_reached_end() {
            (row.found, row.left, row.copied_to) = (row.found.or(Some(self.looked_at)), 0, self.reached);
        } else {
            row.left = self.end.saturating_sub(self.reached.unwrap_or(0)).max(1);
        }
    }
}
