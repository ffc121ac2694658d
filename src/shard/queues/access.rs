//! What the control thread does to one queue for a peek or a repair. It comes in a visit, so each call is brief.
//!
//! All that one visit asks of the store is asked of the queue as it is then. The store carries out requests in their
//! order, so no message can slip from a page into memory, or back, between what a visit sees and what it reads.

use std::sync::Arc;
use std::task::Poll;

use super::disk_reads::ReadBy;
use super::effects::Effects;
use super::recorder::{Leadership, Mark};
use super::services::{Admission, Context};
use super::{QueueActor, Queues, Role};
use crate::context::ShardContext;
use crate::ids::QueueKey;
use crate::message::{Entry, Page};
use crate::queue::{Answer, CannotSpill, Depth, Located, MessageState, Messages, Queue, QueueEffects};
use crate::shard::calls::{Callback, Calls};
use crate::store::Op;
use crate::store::groups::Paging;

/// Tells a queue from the others that have had its key on this reactor, under other leaders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueInstance(Option<Leadership>);

pub struct QueueAccess<'a> {
    actor: &'a mut QueueActor,
    cx: Context<'a>,
    calls: &'a mut Calls,
}

impl Queues {
    pub fn access<'a>(
        &'a mut self,
        key: QueueKey,
        calls: &'a mut Calls,
        shard: &'a mut ShardContext,
    ) -> Option<QueueAccess<'a>> {
        let actor = self.actors.get_mut(key)?;
        Some(QueueAccess { actor, cx: Context { shard, services: &mut self.services }, calls })
    }
}

impl QueueAccess<'_> {
    pub fn instance(&self) -> QueueInstance {
        QueueInstance(self.actor.info.leadership())
    }

    pub fn queue(&self) -> &Queue {
        &self.actor.queue
    }

    pub fn depth(&self) -> Depth {
        self.actor.queue.depth(self.cx.shard.now)
    }

    pub fn set_page_end(&mut self, page: &Page, end: u64) {
        self.actor.queue.set_page_end(page, end);
    }

    /// Reads the messages of entries that are in memory without them. The reply is empty if the disk fails.
    pub fn read(&mut self, entries: &[&Entry], reply: Callback<Messages>) {
        let (seqs, bytes) = (entries.iter().map(|it| it.seq).collect(), entries.iter().map(|it| it.loaded_bytes()));
        self.cx.services.read(&mut self.actor.info, ReadBy::Call(reply), seqs, bytes.sum());
        self.actor.announce_decisions(&mut self.cx);
    }

    /// See [`Op::Look`].
    pub fn look(&mut self, page: &Page, wanted: Option<Arc<[u64]>>, reply: Callback<Option<Vec<Entry>>>) {
        let (info, services, first_seq) = (&mut self.actor.info, &mut *self.cx.services, page.first_seq);
        let bytes = page.count as usize * size_of::<Entry>();
        services.disk_reads.expect_messages(info.id, ReadBy::Look(reply), &[], bytes, info.recorder.is_some());
        match &mut info.recorder {
            Some(recorder) => recorder.page(Paging::Look { first_seq, wanted }),
            None => services.journal.log(Op::Look { queue: info.id, first_seq, wanted }),
        }
        self.actor.announce_decisions(&mut self.cx);
    }

    /// Whether its messages may change. One that is about to be copied into its group must first come to rest.
    fn is_running(&self) -> bool {
        match self.actor.role {
            Role::Unreplicated => {
                self.cx.services.admission != Admission::NotRunning
                    && self.actor.info.definition.replication().is_none()
            }
            Role::Leading => true,
            Role::Frozen => false,
        }
    }

    /// See [`ClassicQueue::begin_taking`](crate::queue::ClassicQueue::begin_taking), also for the next two.
    pub fn begin_taking(&mut self, state: MessageState, wanted: Vec<Located>) -> bool {
        let now = self.cx.shard.now;
        self.is_running() && self.actor.queue.visible_mut().is_some_and(|queue| queue.begin_taking(state, wanted, now))
    }

    pub fn continue_taking(&mut self) -> Poll<Result<Vec<u64>, CannotSpill>> {
        let Some(queue) = self.actor.queue.visible_mut().filter(|_| self.actor.role != Role::Frozen) else {
            return Poll::Pending;
        };
        let taken = queue.continue_taking(&mut Effects::<true>::new(&mut self.actor.info, &mut self.cx));
        self.actor.run(&mut self.cx);
        taken
    }

    /// False if it is too late, since its leader is handing over. The next has all the messages.
    pub fn end_taking(&mut self, removed: &[u64]) -> bool {
        let Some(queue) = self.actor.queue.visible_mut().filter(|_| self.actor.role != Role::Frozen) else {
            return false;
        };
        queue.end_taking(removed, &mut Effects::<true>::new(&mut self.actor.info, &mut self.cx));
        self.actor.run(&mut self.cx);
        true
    }

    /// Replies once all that an unreplicated queue has done is synced.
    pub fn sync(&mut self, reply: Callback<Answer>) {
        let reply_to = self.calls.reply_to(reply, self.cx.shard.reactor());
        Effects::<true>::new(&mut self.actor.info, &mut self.cx).answer_when_stored(reply_to, Answer::Done);
    }

    /// For a leader's queue: the batch that has its last decision, and the last that is committed.
    pub fn batches(&mut self) -> Option<(u64, u64)> {
        let (id, recorder) = (self.actor.info.id, self.actor.info.recorder.as_mut()?);
        let Mark { batch, committed } = recorder.mark(id, &mut self.cx.shard.cluster_mut().groups);
        Some((batch, committed))
    }
}
