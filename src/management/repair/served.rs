//! A queue on one of this node's reactors, and the taking of messages out of it.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::catalog::{Queue, QueueType};
use crate::ids::QueueAddress;
use crate::management::http::error::{Error, Result};
use crate::management::node::Node;
use crate::message::StreamMessage;
use crate::queue::{Answer, CannotSpill, Depth, Located, MessageState};
use crate::shard::{Callback, QueueAccess, QueueInstance};

/// How long a slice waits for the disk, a commit or another repair. A node that has passed the request on waits 10 s for
/// the answer, and should get the reason before that.
const WAIT_MAX: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A callback for a reactor, and where its value arrives.
pub fn callback<T: Send + 'static>() -> (Callback<T>, oneshot::Receiver<T>) {
    let (sender, receiver) = oneshot::channel();
    (Box::new(move |value| drop(sender.send(value))), receiver)
}

/// Paces the tries of something that should work soon.
pub struct Patience(Instant);

impl Patience {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// False once it is time to give up.
    pub async fn wait(&self) -> bool {
        sleep(POLL_INTERVAL.max(self.0.elapsed() / 8)).await;
        self.0.elapsed() < WAIT_MAX
    }
}

pub struct ServedQueue<'a> {
    pub node: &'a Node,
    pub definition: Arc<Queue>,
    /// As they were when it was opened, like the next.
    pub depth: Depth,
    pub next_seq: u64,
    address: QueueAddress,
    instance: QueueInstance,
}

fn absent(node: &Node, address: QueueAddress) -> Error {
    node.catch_up();
    match node.definition(address) {
        Ok(queue) if queue.replication().is_some() => Error::unavailable(format!("{queue} is changing its leader")),
        _ => Error::queue_gone(),
    }
}

impl<'a> ServedQueue<'a> {
    pub async fn open(node: &'a Node, address: QueueAddress) -> Result<Self> {
        let describe = |access: QueueAccess<'_>| {
            let queue = access.queue();
            let next_seq = queue.stream().map_or_else(|| queue.next_seq(), |stream| stream.readable().end);
            (access.instance(), access.depth(), next_seq)
        };
        let found = node.reactors.visit_mut(address.reactor, move |shard| shard.access(address.key).map(describe));
        let (instance, depth, next_seq) = found.await?.ok_or_else(|| absent(node, address))?;
        Ok(Self { node, definition: node.definition(address)?, depth, next_seq, address, instance })
    }

    pub fn is_stream(&self) -> bool {
        self.definition.kind == QueueType::Stream
    }

    /// Up to `count` of a stream's messages. There is no list if they cannot be read for now.
    pub async fn read_stream(&self, offset: u64, count: usize) -> Result<Option<Vec<StreamMessage>>> {
        let messages = self.node.reactors.peek_stream(self.address, offset, count).await?;
        // If the stream has gone, this fails.
        if messages.is_none() { self.visit(|_| None).await } else { Ok(messages) }
    }

    pub fn count(&self, state: MessageState) -> u64 {
        match state {
            MessageState::Ready => self.depth.ready.count,
            MessageState::Delayed => self.depth.delayed.count,
            MessageState::Unacked => self.depth.unacked.count,
        }
    }

    /// Runs `work` on the queue's reactor. It fails if the queue has gone, or has had another leader since it was opened.
    pub async fn visit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut QueueAccess<'_>) -> T + Send + 'static,
    ) -> Result<T> {
        let (QueueAddress { key, reactor }, instance) = (self.address, self.instance);
        let outcome = self.node.reactors.visit_mut(reactor, move |shard| {
            shard.access(key).filter(|queue| queue.instance() == instance).map(|mut queue| work(&mut queue))
        });
        outcome.await?.ok_or_else(|| absent(self.node, self.address))
    }

    pub fn unreadable(&self) -> Error {
        Error::internal(format!("{} cannot read its messages from disk; see the broker's log", self.definition))
    }

    /// Takes messages out of their consumers' reach, and returns the sorted sequence numbers of those that were still
    /// there. [`ServedQueue::settle`] must follow.
    pub async fn take(&self, state: MessageState, wanted: &[Located]) -> Result<Vec<u64>> {
        let patience = Patience::new();
        let mut taken = loop {
            let wanted = wanted.to_vec();
            match self.visit(move |it| it.begin_taking(state, wanted).then(|| it.continue_taking())).await? {
                Some(taken) => break taken,
                None if patience.wait().await => {}
                None => return Err(Error::unavailable(format!("{} is busy, or is not running", self.definition))),
            }
        };
        let error = loop {
            match taken {
                Poll::Ready(Ok(mut seqs)) => {
                    seqs.sort_unstable();
                    return Ok(seqs);
                }
                Poll::Ready(Err(CannotSpill)) => {
                    break Error::internal(
                        "the disk is full or failing, and the messages around these do not fit in memory",
                    );
                }
                Poll::Pending if patience.wait().await => taken = self.visit(|it| it.continue_taking()).await?,
                Poll::Pending => break self.unreadable(),
            }
        };
        self.settle(Vec::new()).await?;
        Err(error)
    }

    /// Removes some of the messages that it has taken, and puts the others back. It returns when that is synced.
    pub async fn settle(&self, mut removed: Vec<u64>) -> Result<()> {
        removed.sort_unstable();
        let (must_sync, (reply, synced)) = (!removed.is_empty(), callback());
        let end = move |queue: &mut QueueAccess<'_>| {
            let batches = queue.end_taking(&removed).then(|| queue.batches())?;
            if must_sync && batches.is_none() {
                queue.sync(reply);
            }
            Some(batches)
        };
        let batches = self.visit(end).await?.ok_or_else(|| absent(self.node, self.address))?;
        match batches {
            _ if !must_sync => Ok(()),
            Some((batch, _)) => self.wait_for_commit(batch).await,
            None => match synced.await {
                Ok(Answer::Refused(refusal)) => Err(refusal.into()),
                Ok(_) => Ok(()),
                Err(_) => Err(Error::unavailable("the broker is stopping")),
            },
        }
    }

    async fn wait_for_commit(&self, batch: u64) -> Result<()> {
        let patience = Patience::new();
        while patience.wait().await {
            if self.visit(|queue| queue.batches()).await?.is_some_and(|(_, committed)| committed >= batch) {
                return Ok(());
            }
        }
        Err(Error::unavailable(format!("{} cannot reach a majority of its members", self.definition)))
    }
}
