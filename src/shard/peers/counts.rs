//! Limits on connections and channels over the whole cluster. Only the first reactor has any work here.
//!
//! Each node counts its own clients. One that is under a limit first takes a place in its own node's count, and then
//! waits while its [`Claim`] is judged by the other nodes' counts. Taking comes before asking, so of two nodes that race
//! for the last place at least one sees the other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::amqp::{Put, Reader};
use crate::catalog::Catalog;
use crate::cluster::{LinkKind, PeerState, Violation};
use crate::context::{Claim, Claimant, ConnectionEvent, Counted, CounterName, ShardContext};
use crate::ids::LinkKey;
use crate::queue::{Answer, ReplyTo};
use crate::time::Time;

pub const ASK_COUNT: u8 = 21;
pub const COUNT: u8 = 22;

/// A peer that has not answered by then counts as having no clients.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

enum Frame {
    Ask { question: u64, counter: CounterName },
    Count { question: u64, count: u64 },
}

impl Frame {
    fn decode(frame_type: u8, fields: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader::new(fields);
        let question = reader.u64()?;
        let frame = if frame_type == COUNT {
            Self::Count { question, count: reader.u64()? }
        } else {
            let code = reader.u8()?;
            let counted = Counted::ALL.into_iter().find(|&counted| counted as u8 == code);
            let counted = counted.ok_or("a count of an unknown kind was asked for")?;
            Self::Ask { question, counter: CounterName { counted, name: reader.short_str()?.into() } }
        };
        reader.finish()?;
        Ok(frame)
    }
}

struct Question {
    counter: CounterName,
    deadline: Time,
    /// The peers that have yet to answer, and the sum of the others' answers.
    awaited: Vec<Arc<str>>,
    sum: u64,
    claims: Vec<Claim>,
}

pub struct Counts {
    /// By their numbers, which rise like their deadlines.
    questions: BTreeMap<u64, Question>,
    last_question: u64,
    /// Each counter that is being asked for, with the claims that came too late for that question. Its answers may have
    /// been given before those took their places.
    late_claims: BTreeMap<CounterName, Vec<Claim>>,
    /// That of the first question. Every turn of every broker reads it.
    deadline: Time,
}

impl Default for Counts {
    fn default() -> Self {
        Self { questions: BTreeMap::new(), last_question: 0, late_claims: BTreeMap::new(), deadline: Time::NEVER }
    }
}

impl Counts {
    pub fn judge(&mut self, claim: Claim, shard: &mut ShardContext) {
        match self.late_claims.get_mut(&claim.counter) {
            Some(claims) => claims.push(claim),
            None => self.ask(claim.counter.clone(), vec![claim], shard),
        }
    }

    fn ask(&mut self, counter: CounterName, claims: Vec<Claim>, shard: &mut ShardContext) {
        let cluster = shard.cluster.as_mut().expect("only a cluster makes claims");
        self.last_question += 1;
        let mut awaited = Vec::new();
        for peer in cluster.view.peers.iter().filter(|peer| peer.state != PeerState::Down) {
            if let Some(link) = cluster.links.find(&peer.name, LinkKind::Control) {
                cluster.links.send(link, ASK_COUNT, |out| {
                    out.put_u64(self.last_question);
                    out.put_u8(counter.counted as u8);
                    out.put_short_str(&counter.name);
                });
                awaited.push(peer.name.clone());
            }
        }
        if awaited.is_empty() {
            return answer(claims, 0, shard);
        }
        let deadline = shard.now + ANSWER_TIMEOUT;
        self.deadline = self.deadline.min(deadline);
        self.late_claims.insert(counter.clone(), Vec::new());
        self.questions.insert(self.last_question, Question { counter, deadline, awaited, sum: 0, claims });
    }

    pub fn on_frame(
        &mut self,
        link: LinkKey,
        frame_type: u8,
        fields: &[u8],
        shard: &mut ShardContext,
    ) -> Result<(), Violation> {
        shard.budget.spend(4);
        let cluster = shard.cluster.as_mut().expect("only a cluster has links");
        let peer = &cluster.links.info(link).expect("a frame has just come on it").name;
        match Frame::decode(frame_type, fields)? {
            Frame::Ask { question, counter } => {
                if let Some(link) = cluster.links.find(peer, LinkKind::Control) {
                    let count = own_count(&counter, &shard.catalog);
                    cluster.links.send(link, COUNT, |out| [question, count].into_iter().for_each(|it| out.put_u64(it)));
                }
            }
            Frame::Count { question: number, count } => {
                // It may have run out.
                let Some(question) = self.questions.get_mut(&number) else { return Ok(()) };
                let position = question.awaited.iter().position(|name| name == peer);
                question.awaited.swap_remove(position.ok_or("a count answers no question")?);
                question.sum = question.sum.saturating_add(count);
                if question.awaited.is_empty() {
                    self.finish(number, shard);
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.deadline
    }

    /// Ends the oldest question, whose deadline has passed.
    pub fn run_timer(&mut self, shard: &mut ShardContext) {
        let (&number, _) = self.questions.first_key_value().expect("a question has that deadline");
        self.finish(number, shard);
    }

    fn finish(&mut self, number: u64, shard: &mut ShardContext) {
        let Question { counter, sum, claims, .. } = self.questions.remove(&number).expect("it is under way");
        self.deadline = self.questions.first_key_value().map_or(Time::NEVER, |(_, question)| question.deadline);
        answer(claims, sum, shard);
        let late_claims = self.late_claims.remove(&counter).expect("each question has such a list");
        if !late_claims.is_empty() {
            self.ask(counter, late_claims, shard);
        }
    }
}

/// A vhost or a user that this node does not know has no clients here.
fn own_count(counter: &CounterName, catalog: &Catalog) -> u64 {
    let user = || catalog.users.get(&counter.name);
    let counter = match counter.counted {
        Counted::VhostConnections => catalog.vhost_named(&counter.name).map(|vhost| &vhost.definition.connections),
        Counted::UserConnections => user().map(|user| &user.connections),
        Counted::UserChannels => user().map(|user| &user.channels),
    };
    counter.map_or(0, |counter| counter.count())
}

fn answer(claims: Vec<Claim>, on_other_nodes: u64, shard: &mut ShardContext) {
    shard.budget.spend(claims.len());
    for Claim { room, refusal, claimant, .. } in claims {
        let verdict = if on_other_nodes <= room { Ok(()) } else { Err(refusal) };
        match claimant {
            Claimant::Connection(id) => shard.outboxes.send_to_connection(id, ConnectionEvent::Admission(verdict)),
            Claimant::Channel(id) => {
                shard.outboxes.answer(ReplyTo::Channel(id), verdict.map_or_else(Answer::Refused, |()| Answer::Done));
            }
        }
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(frame_type: u8, fields: &[u8]) {
    let _ = Frame::decode(frame_type, fields);
}
