//! What a link asks of a broker, beside publishes and acks.

use std::time::Duration;

use tokio::time::timeout;

use super::connection::{Connection, Failure};
use crate::amqp::method::*;
use crate::amqp::{Name, ReplyCode, Table, Value};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub messages: u64,
    pub consumers: u32,
}

impl Failure {
    pub fn is(&self, code: ReplyCode) -> bool {
        self.code == Some(code as u16)
    }
}

impl Connection {
    /// A text among the broker's own properties.
    pub fn server_property(&self, name: &str) -> Option<&[u8]> {
        self.server.view().get(name).and_then(Value::as_str)
    }

    /// Sends a method, and returns the payload of its reply. If an error has closed the channel, it opens another first.
    pub async fn call(&mut self, method: impl Encode) -> Result<Vec<u8>, Failure> {
        if !self.is_channel_open {
            self.reset_channel();
            self.send(ChannelOpen::default());
            self.reply().await?;
            self.is_channel_open = true;
        }
        self.send(method);
        self.reply().await
    }

    /// Like [`Connection::call`], for a method that may be refused with this code.
    pub async fn try_call(&mut self, method: impl Encode, code: ReplyCode) -> Result<Option<Vec<u8>>, Failure> {
        match self.call(method).await {
            Err(failure) if failure.is(code) => Ok(None),
            result => result.map(Some),
        }
    }

    /// A queue's ready messages and its consumers.
    pub async fn count(&mut self, queue: &[u8]) -> Result<Counts, Failure> {
        let reply = self.call(QueueDeclare { queue, passive: true, ..QueueDeclare::default() }).await?;
        let it = QueueDeclareOk::parse(&reply).map_err(Failure::new)?;
        Ok(Counts { messages: it.messages.into(), consumers: it.consumers })
    }

    /// Declares a queue unless one of its name exists, whatever that one's arguments.
    pub async fn ensure_queue(&mut self, declare: QueueDeclare<'_>) -> Result<(), Failure> {
        if self.try_call(QueueDeclare { passive: true, ..declare }, ReplyCode::NotFound).await?.is_none() {
            self.call(declare).await?;
        }
        Ok(())
    }

    pub async fn has_exchange(&mut self, exchange: &[u8]) -> Result<bool, Failure> {
        let check = ExchangeDeclare { exchange, kind: b"direct", passive: true, ..ExchangeDeclare::default() };
        Ok(self.try_call(check, ReplyCode::NotFound).await?.is_some())
    }

    pub async fn set_prefetch(&mut self, prefetch_count: u16) -> Result<(), Failure> {
        self.call(BasicQos { prefetch_count, ..BasicQos::default() }).await.map(drop)
    }

    /// With an empty tag, the broker chooses one.
    pub async fn consume(
        &mut self,
        queue: &[u8],
        tag: &[u8],
        no_ack: bool,
        arguments: Table<'_>,
    ) -> Result<(), Failure> {
        let reply =
            self.call(BasicConsume { queue, consumer_tag: tag, no_ack, arguments, ..Default::default() }).await?;
        self.consumer = Some(BasicConsumeOk::parse(&reply).map_err(Failure::new)?.consumer_tag.into());
        Ok(())
    }

    /// The same without waiting. A refusal comes as a failure of the channel.
    pub fn begin_consuming(&mut self, queue: &[u8], tag: &Name, no_ack: bool, arguments: Table<'_>) {
        self.send(BasicConsume { queue, consumer_tag: tag, no_ack, no_wait: true, arguments, ..Default::default() });
        self.consumer = Some(tag.clone());
    }

    pub fn is_consuming(&self) -> bool {
        self.consumer.is_some()
    }

    /// Cancels the consumer, if there is one. Deliveries may come until the connection [is quiet](Self::is_quiet).
    pub fn cancel(&mut self) {
        if let Some(tag) = self.consumer.take() {
            self.send(BasicCancel { consumer_tag: &tag, no_wait: false });
            self.unanswered += 1;
        }
    }

    /// Asks for one message, which comes as a delivery.
    pub fn get(&mut self, queue: &[u8]) {
        self.send(BasicGet { queue, ..BasicGet::default() });
        self.unanswered += 1;
    }

    /// Once this returns, the broker has taken every ack, and has requeued the rest.
    pub async fn close_channel(&mut self) -> Result<(), Failure> {
        if self.is_channel_open {
            self.call(ChannelClose { code: 200, ..ChannelClose::default() }).await?;
            self.is_channel_open = false;
        }
        Ok(())
    }

    /// Closes it in good order, if that is still possible.
    pub async fn close(mut self) {
        if self.is_closed {
            return;
        }
        let closing = async {
            self.close_channel().await?;
            self.send_on(0, ConnectionClose { code: 200, ..ConnectionClose::default() });
            self.reply().await
        };
        // The broker requeues what was not acknowledged however the connection ends.
        let _ = timeout(CLOSE_TIMEOUT, closing).await;
    }
}
