//! The events of channels, consumers and purges, with RabbitMQ's headers.

use super::Client;
use super::consumers::Subscription;
use crate::amqp::{TableBuilder, Value};
use crate::context::ShardContext;
use crate::context::events::Event;
use crate::ids::ChannelId;

impl Client {
    /// The headers that every event of a client has.
    pub fn write_identity<'a>(&self, out: &'a mut TableBuilder) -> &'a mut TableBuilder {
        let user = Value::Str(&self.login.user);
        out.put("vhost", Value::Str(&self.vhost_name)).put("user", user).put("user_who_performed_action", user)
    }

    fn channel_name(&self, channel: ChannelId) -> String {
        format!("{} ({})", self.options.connection_name, channel.number)
    }

    pub fn announce_channel(&self, key: &'static str, channel: ChannelId, shard: &ShardContext) {
        shard.announce(key, |out| {
            self.write_identity(out).put("name", &*self.channel_name(channel));
            out.put("connection", &*self.options.connection_name).put("number", Value::Int(channel.number.into()));
        });
    }

    pub(super) fn announce_consumer(
        &self,
        key: &'static str,
        channel: ChannelId,
        it: &Subscription,
        shard: &ShardContext,
    ) {
        shard.announce(key, |out| {
            self.write_identity(out).put("channel", &*self.channel_name(channel));
            out.put("queue", Value::Str(&it.queue)).put("consumer_tag", Value::Str(&it.tag));
            out.put("ack_required", Value::Bool(!it.no_ack)).put("exclusive", Value::Bool(it.exclusive));
            out.put("prefetch_count", Value::Int(it.prefetch.into()))
                .put("arguments", Value::Table(it.arguments.view()));
        });
    }

    pub(super) fn report_deleting(&self, queue: &[u8], is_waiting: bool, shard: &ShardContext) {
        let (vhost, user) = (&self.vhost_name, &self.login.user);
        shard.report(|| Event::Deleting { vhost: vhost.clone(), queue: queue.into(), user: user.clone(), is_waiting });
    }

    pub(super) fn announce_purge(&self, queue: &[u8], count: u64, shard: &ShardContext) {
        shard.announce("queue.purged", |out| {
            self.write_identity(out).put("name", Value::Str(queue)).put("messages", Value::Int(count.cast_signed()));
        });
    }
}
