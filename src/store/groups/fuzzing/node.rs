//! Runs both halves of a group store on one thread.

use std::sync::Arc;

use crate::ids::{MemberId, QueueId};
use crate::store::definitions::{Definitions, Epochs};
use crate::store::error::Error;
use crate::store::groups::{
    Answer, Client, ClockOffset, Encoder, GroupStore, LOCAL_MEMBER, Request, Start, Worker, Write, open,
};
use crate::store::layout::Layout;
use crate::store::reserve::Reserve;
use crate::store::shared::Shared;
use crate::store::{LogEntry, Vote};

pub struct Member {
    pub queue: QueueId,
    pub id: MemberId,
    pub last_index: u64,
}

pub struct Node {
    store: GroupStore,
    client: Client,
}

impl Node {
    /// It repairs what is damaged. The queues 0 to 2 exist.
    pub fn open(layout: &Layout) -> Result<(Self, Vec<Member>), Error> {
        let (reserve, definitions) = (Reserve::new(layout.clone()), Definitions::existing(layout.clone()));
        reserve.restore();
        let epochs = Epochs { identity: 1, current: 1, unclean: 0, first_needed: 0 };
        let shared = Arc::new(Shared::new(layout.clone(), epochs, reserve, definitions, Box::new(())));
        let (store, mut clients) = open(shared, true, 1, &(0..3).map(|id| (QueueId(id), 0)).collect(), 0)?;
        let (client, found) = clients.remove(0);
        let members = found.members.iter().map(|it| Member {
            queue: it.queue,
            id: it.member,
            last_index: it.applied.index + it.log.len() as u64,
        });
        let streams =
            found.local_streams.iter().map(|it| Member { queue: it.queue, id: LOCAL_MEMBER, last_index: it.applied });
        Ok((Self { store, client }, members.chain(streams).collect()))
    }

    /// Returns all that the store says until it has nothing left to do.
    pub fn ask(&mut self, queue: QueueId, request: Request) -> Vec<Answer> {
        self.client.push(queue, request);
        self.client.submit();
        while self.store.log.step(&|_| {}) | self.store.state.step(&|_| {}) {}
        std::iter::from_fn(|| self.client.take_answer()).collect()
    }

    /// Writes a batch at the end of a member's log, as committed.
    pub fn commit(&mut self, start: Option<Box<Start>>, member: &mut Member, batch: &mut Encoder) {
        let entries: Vec<_> = batch.finish().map(|data| LogEntry { term: 1, changes_members: false, data }).collect();
        let first_index = member.last_index + 1;
        member.last_index += entries.len() as u64;
        let vote = Vote { term: 1, voted_for: None, commit: member.last_index };
        let write = Write { member: member.id, number: 0, start, vote, offset: ClockOffset(0), first_index, entries };
        self.ask(member.queue, Request::Write(write));
    }

    /// Lets enough time pass for the store to merge blocks and to free files.
    pub fn tick(&mut self) {
        for _ in 0..3 {
            self.store.log.tick(&|_| {});
            self.store.state.step(&|_| {});
            self.store.state.tick(&|_| {});
        }
    }

    pub fn close(self) {
        drop(self.client);
        self.store.log.close();
        self.store.state.close();
    }
}
