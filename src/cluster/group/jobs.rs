//! The jobs that this node has been asked for, from their arrival until their answer.
//!
//! A job waits for a lease, is encoded, and is then *open*: it has a number, and is sent to each leader until its commit
//! or its verdict has come. It is answered once the index of that is released. Answers keep the order of arrival, on
//! which a channel's no-wait declares rely. Times here are by the lease clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use crate::amqp::ReplyCode;
use crate::catalog::{DefinitionCommand, Job, JobEncoder, Outcome, Refusal};
use crate::collections::ChunkedVec;
use crate::time::Time;

/// No further job is opened while this many are open, or this many bytes.
const OPEN_MAX: usize = if cfg!(test) { 8 } else { 4096 };
const OPEN_BYTES_MAX: usize = 16 << 20;
/// How many jobs the list keeps room for after a burst.
const KEPT_JOBS: usize = 256;
/// A job fails after this long, even if the node has its lease.
const WAIT_MAX: Duration = Duration::from_secs(120);

enum State {
    Waiting { commands: ChunkedVec<DefinitionCommand>, declarer: Option<u16> },
    Encoding(Box<JobEncoder>),
    Open { number: u64 },
    Decided { index: u64, outcome: Outcome },
}

struct Pending<W> {
    waiter: W,
    arrived_at: Time,
    /// If it was allowed without a lease: the version of users and permissions that allowed it.
    stale_access: Option<u64>,
    state: State,
}

struct Open {
    parts: Vec<Bytes>,
    /// The job's place among all that have arrived. The node's own Register or Leave has none.
    serial: Option<u64>,
    has_been_sent: bool,
}

pub struct Jobs<W> {
    /// In the order of arrival.
    pending: VecDeque<Pending<W>>,
    /// The serial of the first of them, and of the first that may still have to be encoded.
    first_serial: u64,
    next_to_encode: u64,
    /// By number.
    open: BTreeMap<u64, Open>,
    open_bytes: usize,
    last_number: u64,
    /// The number of the node's own job, if one is open.
    own: Option<u64>,
    /// The number and the part from which to go on sending.
    next_to_send: (u64, usize),
}

impl<W> Default for Jobs<W> {
    fn default() -> Self {
        Self {
            pending: VecDeque::new(),
            first_serial: 0,
            next_to_encode: 0,
            open: BTreeMap::new(),
            open_bytes: 0,
            last_number: 0,
            own: None,
            next_to_send: (0, 0),
        }
    }
}

fn failed(refusal: Refusal) -> State {
    State::Decided { index: 0, outcome: Err(refusal) }
}

impl<W> Jobs<W> {
    pub fn push(&mut self, Job { commands, declarer, waiter }: Job<W>, stale_access: Option<u64>, clock: Time) {
        let state = State::Waiting { commands, declarer };
        self.pending.push_back(Pending { waiter, arrived_at: clock, stale_access, state });
    }

    /// Adds a job that changes nothing, and only waits for an index to be released.
    pub fn push_decided(&mut self, waiter: W, index: u64, clock: Time) {
        let state = State::Decided { index, outcome: Ok(false) };
        self.pending.push_back(Pending { waiter, arrived_at: clock, stale_access: None, state });
    }

    /// Opens the node's own Register or Leave, which needs no lease and has no waiter.
    pub fn open_own(&mut self, command: DefinitionCommand, incarnation: u64) {
        let mut encoder = JobEncoder::new(vec![command].into(), None, incarnation);
        while !encoder.is_done() {
            encoder.step();
        }
        self.own = Some(self.open(encoder.finish().expect("it is small"), None));
    }

    pub fn has_own(&self) -> bool {
        self.own.is_some()
    }

    fn open(&mut self, parts: Vec<Bytes>, serial: Option<u64>) -> u64 {
        self.last_number += 1;
        self.open_bytes += parts.iter().map(Bytes::len).sum::<usize>();
        self.open.insert(self.last_number, Open { parts, serial, has_been_sent: false });
        self.last_number
    }

    fn close(&mut self, number: u64) -> Option<Open> {
        self.own.take_if(|own| *own == number);
        self.open.remove(&number).inspect(|open| self.open_bytes -= open.parts.iter().map(Bytes::len).sum::<usize>())
    }

    pub fn can_encode(&self) -> bool {
        let has_room = self.open.len() < OPEN_MAX && self.open_bytes < OPEN_BYTES_MAX;
        has_room && self.next_to_encode < self.first_serial + self.pending.len() as u64
    }

    /// Does a little of the encoding of the next job, and returns what that cost. The node must hold a lease.
    pub fn encode_some(&mut self, incarnation: u64, access: u64) -> usize {
        let (serial, position) = (self.next_to_encode, (self.next_to_encode - self.first_serial) as usize);
        let job = &mut self.pending[position];
        let state = match std::mem::replace(&mut job.state, State::Open { number: 0 }) {
            State::Waiting { .. } if job.stale_access.is_some_and(|version| version != access) => {
                let reason =
                    "users or permissions were changed while this node had no majority, so the change was not made";
                let refusal = Refusal::no_majority(false);
                failed(Refusal { error: ReplyCode::InternalError.because(reason), ..refusal })
            }
            State::Waiting { commands, declarer } => {
                State::Encoding(Box::new(JobEncoder::new(commands, declarer, incarnation)))
            }
            State::Encoding(mut encoder) if !encoder.is_done() => {
                let cost = encoder.step();
                job.state = State::Encoding(encoder);
                return cost;
            }
            State::Encoding(encoder) => {
                encoder.finish().map_or_else(failed, |parts| State::Open { number: self.open(parts, Some(serial)) })
            }
            other => other,
        };
        self.next_to_encode += u64::from(!matches!(state, State::Encoding(_)));
        self.pending[position].state = state;
        1
    }

    /// There is a new leader, or a new link to it.
    pub fn send_again(&mut self) {
        self.next_to_send = (0, 0);
    }

    /// The next part to send: its job's number, its bytes, and whether it is the last.
    pub fn next_part(&mut self) -> Option<(u64, Bytes, bool)> {
        let (&number, open) = self.open.range_mut(self.next_to_send.0..).next()?;
        let part = if number == self.next_to_send.0 { self.next_to_send.1 } else { 0 };
        let is_last = part + 1 == open.parts.len();
        self.next_to_send = if is_last { (number + 1, 0) } else { (number, part + 1) };
        open.has_been_sent |= is_last;
        Some((number, open.parts[part].clone(), is_last))
    }

    pub fn first_open(&self) -> u64 {
        self.open.first_key_value().map_or(self.last_number + 1, |(number, _)| *number)
    }

    /// The place of an open job among all that have arrived.
    pub fn serial(&self, number: u64) -> Option<u64> {
        self.open.get(&number)?.serial
    }

    pub fn waiter(&self, serial: u64) -> Option<&W> {
        self.pending.get(serial.checked_sub(self.first_serial)? as usize).map(|job| &job.waiter)
    }

    /// Takes a job's commit or verdict. The job may have failed meanwhile, and be forgotten.
    pub fn decide(&mut self, number: u64, index: u64, outcome: Outcome) {
        if let Some(serial) = self.close(number).and_then(|open| open.serial) {
            self.pending[(serial - self.first_serial) as usize].state = State::Decided { index, outcome };
        }
    }

    /// A snapshot hides what became of the jobs that were sent. To send them again could carry them out twice.
    pub fn on_snapshot(&mut self) {
        let sent: Vec<_> = self.open.iter().filter(|(_, open)| open.has_been_sent).map(|(number, _)| *number).collect();
        sent.into_iter().for_each(|number| self.decide(number, 0, Err(Refusal::no_majority(true))));
    }

    /// The leader refuses the open jobs by now. Those that wait were asked for by clients of that incarnation.
    pub fn on_incarnation_ended(&mut self) {
        (self.open_bytes, self.own) = (0, None);
        self.open.clear();
        for job in self.pending.iter_mut().filter(|job| !matches!(job.state, State::Decided { .. })) {
            job.state = failed(Refusal::incarnation_ended());
        }
    }

    /// The oldest job's answer, if it has one. `released` is an index that is also applied here. `is_overdue` says
    /// whether a job that arrived at some time has waited too long for a majority.
    pub fn next_answer(
        &mut self,
        released: u64,
        clock: Time,
        is_overdue: impl Fn(Time) -> bool,
    ) -> Option<(W, Outcome)> {
        let is_released = |state: &State| matches!(state, State::Decided { index, .. } if *index <= released);
        let Pending { waiter, state, .. } = self.pending.pop_front_if(|job| {
            is_released(&job.state) || is_overdue(job.arrived_at) || clock >= job.arrived_at + WAIT_MAX
        })?;
        self.first_serial += 1;
        self.next_to_encode = self.next_to_encode.max(self.first_serial);
        if self.pending.is_empty() {
            self.pending.shrink_to(KEPT_JOBS);
        }
        let outcome = match state {
            State::Decided { index, outcome } if index <= released => outcome,
            State::Decided { outcome, .. } => Err(Refusal::no_majority(outcome.is_ok())),
            State::Open { number } => Err(Refusal::no_majority(self.close(number).is_some_and(|it| it.has_been_sent))),
            State::Waiting { .. } | State::Encoding(_) => Err(Refusal::no_majority(false)),
        };
        Some((waiter, outcome))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.open.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::RefusalKind;

    /// Jobs whose waiters count from 1, as their numbers do.
    fn open_jobs(count: u64) -> Jobs<u64> {
        let mut jobs = Jobs::default();
        (1..=count).for_each(|waiter| jobs.push(job(waiter), None, Time(0)));
        encode_all(&mut jobs, 0);
        jobs
    }

    fn job(waiter: u64) -> Job<u64> {
        Job { commands: vec![DefinitionCommand::ExpectNoUsers].into(), declarer: None, waiter }
    }

    fn encode_all(jobs: &mut Jobs<u64>, access: u64) {
        while jobs.can_encode() {
            jobs.encode_some(1, access);
        }
    }

    fn sent(jobs: &mut Jobs<u64>) -> Vec<u64> {
        std::iter::from_fn(|| jobs.next_part()).filter(|part| part.2).map(|part| part.0).collect()
    }

    fn answers(jobs: &mut Jobs<u64>, released: u64, is_overdue: bool) -> Vec<(u64, Result<bool, RefusalKind>)> {
        let answers = std::iter::from_fn(|| jobs.next_answer(released, Time(0), |_| is_overdue));
        answers.map(|(waiter, outcome)| (waiter, outcome.map_err(|refusal| refusal.kind))).collect()
    }

    #[test]
    fn answers_wait_for_their_release_and_keep_their_order() {
        let mut jobs = open_jobs(2);
        jobs.decide(2, 8, Ok(true));
        assert_eq!(answers(&mut jobs, 8, false), []);
        jobs.decide(1, 7, Ok(false));
        assert_eq!(answers(&mut jobs, 7, false), [(1, Ok(false))]);
        assert_eq!(answers(&mut jobs, 8, false), [(2, Ok(true))]);
    }

    #[test]
    fn only_undecided_jobs_are_sent_again() {
        let mut jobs = open_jobs(3);
        assert_eq!(sent(&mut jobs), [1, 2, 3]);
        jobs.decide(2, 8, Ok(true));
        jobs.send_again();
        assert_eq!(sent(&mut jobs), [1, 3]);
        jobs.on_snapshot();
        jobs.send_again();
        assert!(sent(&mut jobs).is_empty());
    }

    #[test]
    fn a_job_that_fails_says_whether_it_may_take_effect_and_is_answered_once() {
        let mut jobs = open_jobs(2);
        while !jobs.next_part().unwrap().2 {}
        let failure = |may_take_effect| Err(RefusalKind::NoMajority { may_take_effect });
        assert_eq!(answers(&mut jobs, 0, true), [(1, failure(true)), (2, failure(false))]);
        jobs.decide(1, 8, Ok(true));
        assert!(jobs.is_empty());
    }

    #[test]
    fn a_job_that_was_allowed_on_rights_that_have_changed_is_never_sent() {
        let mut jobs = Jobs::default();
        jobs.push(job(1), Some(4), Time(0));
        jobs.push(job(2), Some(5), Time(0));
        encode_all(&mut jobs, 5);
        assert_eq!(sent(&mut jobs).len(), 1);
        assert_eq!(answers(&mut jobs, 0, false), [(1, Err(RefusalKind::NoMajority { may_take_effect: false }))]);
    }
}
