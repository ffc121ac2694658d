//! The messages that went nowhere lately, grouped and counted. Each vhost has its own groups.
//!
//! A new group takes over the memory of the one that it pushes out, so a flood allocates nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::io::Write;
use std::ops::Bound;

use foldhash::fast::FixedState;

use super::ShardContext;
use crate::amqp::Name;
use crate::ids::VhostKey;
use crate::message::Envelope;
use crate::time::Time;

/// For each vhost.
const GROUPS_MAX: usize = 128;
/// Once there is no room, a cause that has this many groups replaces its own. Otherwise a flood whose routing keys
/// never repeat would push out all else.
const GROUPS_OF_A_CAUSE: usize = 16;
pub const IDS_KEPT: usize = 5;
const HEADERS_MAX: usize = 4096;

/// Why a message was dropped, and where.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DropCause {
    pub reason: &'static str,
    /// The queue that it died in.
    pub queue: Option<Name>,
    /// Its publisher was given it back, or was told over HTTP.
    pub is_returned: bool,
}

impl DropCause {
    pub fn in_queue(reason: &'static str, queue: Option<Name>) -> Self {
        Self { reason, queue, is_returned: false }
    }
}

/// The drops that have the same cause, exchange and routing key.
#[derive(Clone, Debug, Default)]
pub struct DropGroup {
    pub cause: DropCause,
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub count: u64,
    pub first: Time,
    pub last: Time,
    /// Of the latest that had one, latest first. The rest are empty.
    pub message_ids: [Vec<u8>; IDS_KEPT],
    /// Of the latest, like the next: the user and the connection that published it, if it never reached a queue.
    /// Otherwise its `user-id` or `app-id`.
    pub sender: Vec<u8>,
    /// Kept only if it reached no queue, since they may be why, and only if they are small.
    pub headers: Vec<u8>,
    pub has_headers: bool,
}

/// What a search looks at, apart from the groups so that it stays in the cache.
#[derive(Clone, Copy, Default)]
struct Summary {
    /// A hash of the cause and the exchange, and one of those with the routing key.
    cause: u64,
    group: u64,
    /// Orders the groups by their latest drops.
    serial: u64,
}

#[derive(Default)]
struct VhostDrops {
    summaries: Vec<Summary>,
    groups: Vec<DropGroup>,
    serial: u64,
}

impl VhostDrops {
    fn group(&mut self, cause: DropCause, envelope: Envelope<'_>, now: Time) -> &mut DropGroup {
        let Envelope { exchange, routing_key, .. } = envelope;
        let cause_hash = FixedState::default().hash_one((&cause, exchange));
        let group_hash = FixedState::default().hash_one((cause_hash, routing_key));
        let is_same = |it: &DropGroup| it.cause == cause && it.exchange == exchange && it.routing_key == routing_key;
        let found =
            self.summaries.iter().zip(&self.groups).position(|(it, group)| it.group == group_hash && is_same(group));
        let index = found.unwrap_or_else(|| {
            let index = self.make_room(cause_hash);
            let group = &mut self.groups[index];
            (group.cause, group.count, group.first) = (cause, 0, now);
            exchange.clone_into(&mut group.exchange);
            routing_key.clone_into(&mut group.routing_key);
            group.message_ids.iter_mut().for_each(Vec::clear);
            index
        });
        self.serial += 1;
        self.summaries[index] = Summary { cause: cause_hash, group: group_hash, serial: self.serial };
        &mut self.groups[index]
    }

    /// Returns the index for a new group.
    fn make_room(&mut self, cause: u64) -> usize {
        if self.groups.len() < GROUPS_MAX {
            self.summaries.push(Summary::default());
            self.groups.push(DropGroup::default());
            return self.groups.len() - 1;
        }
        let count = |cause| self.summaries.iter().filter(|it| it.cause == cause).count();
        // A new cause takes from the latest if that is a flood.
        let latest = || self.summaries.iter().max_by_key(|it| it.serial).map(|it| it.cause);
        let is_flood = |cause: &u64| count(*cause) >= GROUPS_OF_A_CAUSE;
        let flood = Some(cause).filter(is_flood).or_else(|| latest().filter(is_flood));
        let candidates = self.summaries.iter().enumerate().filter(|(_, it)| flood.is_none_or(|of| it.cause == of));
        candidates.min_by_key(|(_, it)| it.serial).expect("the list is full").0
    }
}

#[derive(Default)]
pub struct Drops(BTreeMap<VhostKey, VhostDrops>);

impl Drops {
    pub fn on_vhost_deleted(&mut self, vhost: VhostKey) {
        self.0.remove(&vhost);
    }

    /// The vhosts that have drops, from one on.
    pub fn vhosts_from(&self, first: Option<VhostKey>) -> impl Iterator<Item = (VhostKey, &[DropGroup])> {
        let start = first.map_or(Bound::Unbounded, Bound::Included);
        self.0.range((start, Bound::Unbounded)).map(|(vhost, drops)| (*vhost, &drops.groups[..]))
    }

    fn note(
        &mut self,
        (vhost, now): (VhostKey, Time),
        cause: DropCause,
        envelope: Envelope<'_>,
        publisher: Option<fmt::Arguments<'_>>,
    ) {
        let (group, properties) = (self.0.entry(vhost).or_default().group(cause, envelope, now), envelope.decode());
        (group.count, group.last) = (group.count + 1, now);
        if let Some(id) = properties.message_id.filter(|id| !id.is_empty()) {
            group.message_ids.rotate_right(1);
            id.clone_into(&mut group.message_ids[0]);
        }
        group.sender.clear();
        match publisher {
            // Writing to a vector cannot fail.
            Some(publisher) => drop(group.sender.write_fmt(publisher)),
            None => group.sender.extend_from_slice(properties.user_id.or(properties.app_id).unwrap_or_default()),
        }
        let headers = properties.headers.unwrap_or_default().bytes();
        group.has_headers = group.cause.queue.is_none() && headers.len() <= HEADERS_MAX;
        if group.has_headers {
            headers.clone_into(&mut group.headers);
        }
    }
}

impl ShardContext {
    /// Lists a message that has gone nowhere. `publisher` is known only for one that never reached a queue.
    #[cold]
    pub fn note_drop(
        &mut self,
        vhost: VhostKey,
        cause: DropCause,
        envelope: Envelope<'_>,
        publisher: Option<fmt::Arguments<'_>>,
    ) {
        if self.catalog.vhost(vhost).is_some() {
            self.drops.note((vhost, self.now), cause, envelope, publisher);
        }
    }
}
