//! Direct reply-to: a reply goes straight to the requester's channel, through no queue.
//!
//! The requester consumes [`QUEUE`], and gives that name as the `reply-to` of its requests. The broker replaces it with
//! an *address*, which encodes the channel and a secret. A message whose routing key is an address, published to the
//! default exchange, is sent to that channel. In a cluster an address also has its node, and a reply for another node
//! goes through a proxy.

use std::collections::BTreeSet;
use std::num::{NonZeroU16, NonZeroU32};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::amqp::{Name, Put, Reader};
use crate::catalog::RoutingInput;
use crate::collections::{Key, Slot};
use crate::context::{ChannelEvent, Command, DirectReply, DirectReplyContent, Outboxes, SessionsCommand, ShardContext};
use crate::ids::{ChannelId, ConnectionKey, NodeNumber, VhostKey};
use crate::message::Message;
use crate::queue::Origin;

pub const QUEUE: &[u8] = b"amq.rabbitmq.reply-to";
const ADDRESS_LEN_MAX: usize = 26;

pub struct ReplyConsumer {
    pub tag: Name,
    /// Only those who got a request know it, and can answer.
    pub secret: u64,
    pub address: Vec<u8>,
}

impl ReplyConsumer {
    pub fn new(tag: Name, channel: ChannelId, secret: u64, node: Option<NodeNumber>) -> Self {
        let (mut bytes, slot) = (secret.to_be_bytes().to_vec(), channel.connection_key.slot());
        [slot.index, slot.generation.get(), channel.serial].into_iter().for_each(|field| bytes.put_u32(field));
        [channel.accepting_reactor, channel.number].into_iter().for_each(|field| bytes.put_u16(field));
        node.into_iter().for_each(|node| bytes.put_u16(node.0.get()));
        Self { tag, secret, address: [QUEUE, b".", URL_SAFE_NO_PAD.encode(bytes).as_bytes()].concat() }
    }
}

/// What an address says. A client may have made it up.
#[derive(Clone, Copy)]
pub struct ReplyAddress {
    pub channel: ChannelId,
    pub secret: u64,
    pub node: Option<NodeNumber>,
}

impl ReplyAddress {
    pub fn decode(address: &[u8]) -> Option<Self> {
        let mut bytes = [0; ADDRESS_LEN_MAX];
        let len = URL_SAFE_NO_PAD.decode_slice(address.strip_prefix(QUEUE)?.strip_prefix(b".")?, &mut bytes).ok()?;
        let mut reader = Reader::new(&bytes[..len]);
        let secret = reader.u64().ok()?;
        let slot = Slot { index: reader.u32().ok()?, generation: NonZeroU32::new(reader.u32().ok()?)? };
        let channel = ChannelId {
            connection_key: ConnectionKey::from_slot(slot),
            serial: reader.u32().ok()?,
            accepting_reactor: reader.u16().ok()?,
            number: reader.u16().ok()?,
        };
        let node = match reader.rest() {
            [] => None,
            _ => Some(NodeNumber(NonZeroU16::new(reader.u16().ok()?)?)),
        };
        Some(Self { channel, secret, node })
    }

    /// Whether it names one of this node's reactors.
    pub fn is_here(self, shard: &ShardContext) -> bool {
        self.node == shard.node_number() && self.channel.accepting_reactor < shard.outboxes.reactors()
    }
}

/// The command that takes a reply or a probe to an address, with its reactor. There is none if that is no address.
pub fn command_for(
    address: &[u8],
    vhost: VhostKey,
    content: impl FnOnce() -> DirectReplyContent,
    shard: &ShardContext,
) -> Option<(u16, Command)> {
    let decoded @ ReplyAddress { channel, secret, node } = ReplyAddress::decode(address)?;
    if decoded.is_here(shard) {
        let reply = ChannelEvent::DirectReply(DirectReply { secret, vhost, content: content() });
        return Some((shard.outboxes.reactor_of(channel.connection()), Command::Channel(channel, reply)));
    }
    node.zip(shard.node_number()).filter(|(node, own)| node != own)?;
    let content = content();
    let (reactor, is_routing_key) = match &content {
        // One channel's replies keep their order only in one session, so they leave by the same reactor after a move.
        DirectReplyContent::Message(message, origin) => (
            if let Origin::Channel(sender, _) = origin { sender.accepting_reactor } else { shard.reactor() },
            message.envelope().routing_key == address,
        ),
        DirectReplyContent::Probe(_) => (shard.reactor(), false),
    };
    let address = if is_routing_key { Box::default() } else { address.into() };
    Some((reactor, SessionsCommand::Reply { vhost, address, content }.into()))
}

/// Whether a message's routing key is such an address.
pub fn is_reply(message: &Message) -> bool {
    message.envelope().exchange.is_empty() && ReplyAddress::decode(message.envelope().routing_key).is_some()
}

/// Makes a command for each address among a message's keys, and gives it to `send` with its reactor. Returns how many
/// there are.
pub fn send_to_addresses(
    message: &Message,
    extra_keys: &[u8],
    vhost: VhostKey,
    origin: Origin,
    shard: &mut ShardContext,
    mut send: impl FnMut(u16, Command, &mut Outboxes),
) -> usize {
    let envelope = message.envelope();
    if !envelope.exchange.is_empty() {
        return 0;
    }
    let keys = RoutingInput { key: envelope.routing_key, extra_keys, properties: &[] }.keys();
    let (mut count, mut seen) = (0, BTreeSet::new());
    for key in keys.filter(|key| key.starts_with(QUEUE) && (extra_keys.is_empty() || seen.insert(*key))) {
        let content = || DirectReplyContent::Message(message.clone(), origin);
        let Some((reactor, command)) = command_for(key, vhost, content, shard) else { continue };
        send(reactor, command, &mut shard.outboxes);
        count += 1;
    }
    count
}
