//! One reactor's replication links. Only the opener of such a link sends on it, and dials it when it first has to.
//!
//! Messages wait here, sharing their entries' bytes, until the link has room. Small ones go first, then entries, then
//! parts of snapshots. So neither a vote nor an acknowledgement waits behind much data, and no queue behind a snapshot.

use std::collections::VecDeque;
use std::time::Duration;

use super::QueueGroups;
use super::message::{Envelope, FRAME, MESSAGES_MAX, Message};
use crate::amqp::{Put, Reader};
use crate::cluster::raft::MessageKind;
use crate::cluster::{LinkKind, Links, PeerState, View, Violation};
use crate::ids::{LinkKey, NodeNumber, QueueId};
use crate::time::Time;

/// A link that has this much unsent gets no more until it has written all.
const UNSENT_BYTES_MAX: usize = 512 << 10;
/// A frame takes no further message once it has this many bytes.
const FRAME_FULL: usize = 64 << 10;
/// When this much waits for one link, further messages are dropped. Raft sends them again.
const WAITING_BYTES_MAX: usize = 32 << 20;
const REDIAL_DELAY: Duration = Duration::from_millis(100);

const SMALL: usize = 0;
const ENTRIES: usize = 1;
const SNAPSHOTS: usize = 2;

struct Outbound {
    node: NodeNumber,
    reactor: u16,
    link: Option<LinkKey>,
    has_opened: bool,
    next_dial: Time,
    /// By urgency.
    waiting: [VecDeque<(QueueId, Message)>; 3],
    waiting_bytes: usize,
}

#[derive(Default)]
pub struct GroupLinks {
    outbound: Vec<Outbound>,
    inbound: Vec<(LinkKey, NodeNumber)>,
    /// Some link may have both room and messages.
    has_work: bool,
}

fn size_of_message(message: &Message) -> usize {
    size_of::<(QueueId, Message)>() + message.payload_len()
}

impl GroupLinks {
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Takes the groups' messages, and puts some on each link that has room. Returns how many bytes that were.
    pub fn send(&mut self, groups: &mut QueueGroups, links: &mut Links, view: &View, own: u16, now: Time) -> usize {
        let mut outbox = groups.take_outbox();
        outbox.drain(..).for_each(|envelope| self.enqueue(envelope, groups, links, view, own, now));
        groups.return_outbox(outbox);
        self.has_work = false;
        let mut sent = 0;
        for outbound in &mut self.outbound {
            let Some(link) = outbound.link.filter(|link| links.is_open(*link)) else { continue };
            // A link that has no room is backed up, and says when it has drained.
            let may_send =
                |links: &Links, waiting_bytes| waiting_bytes > 0 && links.unsent_bytes(link) < UNSENT_BYTES_MAX;
            if may_send(links, outbound.waiting_bytes) {
                links.send(link, FRAME, |out| sent += outbound.fill_frame(now, out));
                self.has_work |= may_send(links, outbound.waiting_bytes);
            }
        }
        sent
    }

    fn enqueue(
        &mut self,
        envelope: Envelope,
        groups: &mut QueueGroups,
        links: &mut Links,
        view: &View,
        own: u16,
        now: Time,
    ) {
        let Envelope { queue, node, reactor, message } = envelope;
        let peer = view.peer(node).filter(|peer| peer.state != PeerState::Down);
        let Some((peer, reactors)) = peer.and_then(|peer| Some((peer, peer.reactors?))) else {
            return groups.on_dropped(queue, &message);
        };
        // Any reactor passes it on. The node may also have restarted with fewer.
        let reactor = reactor.unwrap_or(own) % reactors;
        let position = self.outbound.iter().position(|it| (it.node, it.reactor) == (node, reactor));
        let position = position.unwrap_or_else(|| {
            let (link, waiting) = Default::default();
            self.outbound.push(Outbound {
                node,
                reactor,
                link,
                has_opened: false,
                next_dial: now,
                waiting,
                waiting_bytes: 0,
            });
            self.outbound.len() - 1
        });
        let outbound = &mut self.outbound[position];
        if outbound.link.is_none() && now >= outbound.next_dial {
            outbound.link = Some(links.dial(&peer.name, LinkKind::Replication, reactor));
        }
        let urgency = match &message {
            Message::Raft(message, _) if message.kind == MessageKind::Append => ENTRIES,
            Message::SnapshotPart(_) => SNAPSHOTS,
            _ => SMALL,
        };
        // Parts of snapshots are few, and small messages go on when entries no longer do.
        let limit = if urgency == ENTRIES { WAITING_BYTES_MAX / 2 } else { WAITING_BYTES_MAX };
        if outbound.link.is_none() || outbound.waiting_bytes >= limit {
            return groups.on_dropped(queue, &message);
        }
        outbound.waiting_bytes += size_of_message(&message);
        outbound.waiting[urgency].push_back((queue, message));
    }

    pub fn on_link_opened(&mut self, key: LinkKey, links: &mut Links, view: &View) {
        if let Some(outbound) = self.outbound.iter_mut().find(|outbound| outbound.link == Some(key)) {
            (outbound.has_opened, self.has_work) = (true, true);
            return;
        }
        let named = links.info(key).and_then(|link| view.peer_named(&link.name)).and_then(|peer| peer.number);
        match named.or_else(|| links.peer(key)?.identity.number) {
            Some(node) => self.inbound.push((key, node)),
            None => links.close(key, "its peer has no number yet"),
        }
    }

    pub fn on_link_drained(&mut self) {
        self.has_work = true;
    }

    pub fn on_link_closed(&mut self, key: LinkKey, groups: &mut QueueGroups, now: Time) {
        self.inbound.extract_if(.., |(link, _)| *link == key).for_each(|(_, node)| groups.on_link_lost(node));
        let Some(outbound) = self.outbound.iter_mut().find(|outbound| outbound.link == Some(key)) else { return };
        // Freeing them takes a moment, but happens only when a link ends.
        let waiting = std::mem::take(&mut outbound.waiting);
        let had_snapshot = !waiting[SNAPSHOTS].is_empty();
        waiting[ENTRIES].iter().for_each(|(queue, message)| groups.on_dropped(*queue, message));
        if outbound.has_opened || had_snapshot {
            groups.on_link_lost(outbound.node);
        }
        let delay = if outbound.has_opened { Duration::ZERO } else { REDIAL_DELAY };
        (outbound.link, outbound.has_opened, outbound.next_dial, outbound.waiting_bytes) =
            (None, false, now + delay, 0);
    }

    /// The links with a node that has gone down may be stuck, and new ones may work when it is back.
    pub fn on_view(&mut self, before: &View, view: &View, links: &mut Links) {
        let is_down = |view: &View, node| view.peer(node).is_none_or(|peer| peer.state == PeerState::Down);
        let outbound = self.outbound.iter().filter_map(|outbound| Some((outbound.link?, outbound.node)));
        for (link, node) in outbound.chain(self.inbound.iter().copied()) {
            if is_down(view, node) && !is_down(before, node) {
                links.close(link, "its peer is down");
            }
        }
    }

    /// `reactor` is the one at the link's other end.
    pub fn read_frame<'a>(
        &self,
        (key, reactor): (LinkKey, u16),
        fields: &'a [u8],
        now: Time,
    ) -> Result<GroupFrame<'a>, Violation> {
        let &(_, node) = self.inbound.iter().find(|(link, _)| *link == key).expect("only an acceptor gets frames");
        let mut reader = Reader::new(fields);
        Ok(GroupFrame { sent: Time(reader.u64()?), reader, node, reactor, now, count: 0 })
    }

    pub fn memory_bytes(&self) -> usize {
        let slots = self.outbound.iter().flat_map(|outbound| &outbound.waiting).map(VecDeque::capacity);
        slots.sum::<usize>() * size_of::<(QueueId, Message)>()
    }
}

pub struct GroupFrame<'a> {
    reader: Reader<'a>,
    node: NodeNumber,
    reactor: u16,
    sent: Time,
    now: Time,
    count: usize,
}

impl GroupFrame<'_> {
    pub fn next_envelope(&mut self) -> Result<Option<Envelope>, Violation> {
        if self.reader.rest().is_empty() {
            return Ok(None);
        }
        self.count += 1;
        if self.count > MESSAGES_MAX {
            return Err("a frame has too many messages of groups".into());
        }
        let (queue, mut message) = Message::decode(&mut self.reader)?;
        message.translate_offset(self.sent, self.now);
        Ok(Some(Envelope { queue, node: self.node, reactor: Some(self.reactor), message }))
    }
}

impl Outbound {
    /// Returns the frame's length.
    fn fill_frame(&mut self, now: Time, out: &mut Vec<u8>) -> usize {
        const IDLE_CAPACITY: usize = 256;
        let start = out.len();
        out.put_u64(now.0);
        for _ in 0..MESSAGES_MAX {
            let Some(waiting) = self.waiting.iter_mut().find(|waiting| !waiting.is_empty()) else { break };
            let (queue, message) = waiting.pop_front().expect("it is not empty");
            if waiting.is_empty() {
                waiting.shrink_to(IDLE_CAPACITY);
            }
            self.waiting_bytes -= size_of_message(&message);
            message.encode(queue, out);
            if out.len() - start >= FRAME_FULL {
                break;
            }
        }
        out.len() - start
    }
}
