//! Moves what one queue holds, or copies what is new in one stream.
//!
//! The channel here is told to restore messages to the queue, so each is published with its own exchange and routing
//! key, and is not routed. The old broker gets its ack only after the confirm.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::row::{Row, Target};
use super::stream::{self, StreamCopy};
use super::stripper::Stripper;
use crate::amqp::method::{ConfirmSelect, QueueBind};
use crate::amqp::{ReplyCode, Table};
use crate::client::RESTORE_EXCHANGE;
use crate::links::client::{Connection, Failure, Message};
use crate::links::pump::{AckMode, Broken, Pump, SharedBudget, Unroutable};

/// At most this many messages of a queue come twice if the command is killed.
const PREFETCH: u16 = 500;
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// How long it waits for room in a queue that refuses, and for the last confirms when it is stopped.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it waits for a delivery of a queue that has messages.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(15);

/// The connections to one vhost of both brokers.
pub struct Ends {
    pub old: Connection,
    pub new: Connection,
}

/// What all of a round's tasks share.
#[derive(Clone)]
pub struct Watch {
    pub is_stopped: Arc<AtomicBool>,
    pub deadline: Option<Instant>,
    pub moved: Arc<AtomicU64>,
}

impl Watch {
    pub fn is_over(&self) -> bool {
        self.is_stopped.load(Relaxed) || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

/// What one visit is to take.
enum Goal {
    /// What the queue held when the visit began. A queue with publishers would otherwise keep the others waiting.
    Count(u64),
    Stream(StreamCopy),
}

pub async fn visit(row: &mut Row, ends: &mut Ends, watch: &Watch) -> Result<(), Failure> {
    let name = row.queue.clone().into_bytes();
    let (count, consumers) = match ends.old.count(&name).await {
        // It has been deleted, unless the API has failed to show its name.
        Err(failure) if failure.is(ReplyCode::NotFound) && row.listed == 0 => (0, 0),
        counted => counted.map(|it| (it.messages, it.consumers))?,
    };
    (row.problem, row.has_consumers) = (None, consumers > 0);
    if !row.is_stream() {
        row.found.get_or_insert(count);
        row.left = count;
        if count == 0 {
            return Ok(());
        }
    }
    let Some(target) = row.target.clone().filter(|target| target.is_stream == row.is_stream()) else {
        (row.left, row.problem) = (count, Some("this broker has no queue of its name and type".into()));
        return Ok(());
    };
    if watch.is_over() {
        if row.copied_to.is_none() {
            (row.left, row.problem) = (count, Some("the command was stopped".into()));
        }
        return Ok(());
    }
    let mut goal = match row.is_stream() {
        false => Goal::Count(count),
        true => match StreamCopy::plan(row, &target, &mut ends.old, &mut ends.new, count).await? {
            Some(copy) => Goal::Stream(copy),
            None => return Ok(()),
        },
    };
    let mut pump = Pump::new(AckMode::OnConfirm, Unroutable::Fail, SharedBudget::new(usize::MAX));
    let outcome = transfer(row, &target, ends, &mut goal, &mut pump, watch).await;
    row.moved += pump.forwarded;
    row.left = row.left.saturating_sub(pump.forwarded);
    row.problem = outcome?.map(String::from);
    ends.old.close_channel().await?;
    match goal {
        Goal::Count(_) => row.left = ends.old.count(&name).await?.messages,
        Goal::Stream(copy) => copy.finish(row, pump.held() == 0),
    }
    if pump.held() > 0 {
        // A broker that blocks publishers would not answer.
        return Err(Failure {
            code: Some(ReplyCode::PreconditionFailed as u16),
            text: row.problem.take().unwrap_or_default(),
        });
    }
    if let Some(room) = row.target.as_mut().and_then(|target| target.room_bytes.as_mut()) {
        *room = pump.byte_allowance;
    }
    if row.left > 0 && row.problem.is_none() {
        row.problem = Some("it still has publishers; --follow keeps up with them".into());
    }
    ends.new.close_channel().await
}

/// Returns why it has ended early, if it has.
async fn transfer(
    row: &Row,
    target: &Target,
    Ends { old, new }: &mut Ends,
    goal: &mut Goal,
    pump: &mut Pump,
    watch: &Watch,
) -> Result<Option<&'static str>, Failure> {
    let (name, queue) = (row.queue.as_bytes(), target.name.as_bytes());
    new.call(QueueBind { queue, exchange: RESTORE_EXCHANGE, ..QueueBind::default() }).await?;
    new.call(ConfirmSelect { no_wait: false }).await?;
    if let Some(max) = target.length_max {
        pump.allowance = max.saturating_sub(new.count(queue).await?.messages);
    }
    pump.byte_allowance = target.room_bytes.unwrap_or(u64::MAX);
    // An auto-delete queue would go with its consumer, and take the rest of its messages along.
    let uses_gets = row.is_auto_delete;
    if pump.allowance > 0 && !uses_gets {
        old.set_prefetch(PREFETCH).await?;
        match goal {
            Goal::Count(_) => old.consume(name, b"", false, Table::default()).await?,
            Goal::Stream(copy) => stream::consume(old, name, copy.start()).await?,
        }
    }

    let added: &[&str] = if row.kind == "quorum" { &["x-delivery-count", "x-acquired-count"] } else { &[] };
    let (mut stripper, mut received, mut problem) = (Stripper::default(), 0, None);
    let (mut last_counts, mut last_progress, mut is_drained) = ((0, 0), Instant::now(), false);
    let mut has_warned = false;
    loop {
        let has_all = match goal {
            Goal::Count(count) => received >= *count || is_drained || old.is_queue_empty,
            Goal::Stream(copy) => copy.has_reached_end(),
        };
        if pump.allowance == 0 && !matches!(goal, Goal::Count(count) if pump.forwarded + pump.held() as u64 >= *count) {
            problem = Some("the queue here is at its length limit, and would drop its oldest messages");
        } else if !has_all && watch.is_over() {
            problem = Some("the command was stopped");
        }
        if has_all || problem.is_some() {
            // What is on its way is passed on too. Giving it back would count against a delivery limit.
            old.cancel();
            if old.is_quiet() && pump.held() == 0 {
                return Ok(problem);
            }
        } else if uses_gets {
            (pump.held() + old.unanswered as usize..PREFETCH.into()).take(64).for_each(|_| old.get(name));
        }

        let rewrite = |message: &mut Message| {
            received += 1;
            match goal {
                Goal::Count(_) => {
                    stripper.strip(message, added);
                    true
                }
                Goal::Stream(copy) => copy.is_new(message, &mut stripper),
            }
        };
        let outcome = timeout(POLL_PERIOD, pump.step(old, Some(new), rewrite)).await;
        watch.moved.fetch_add(pump.forwarded - last_counts.1, Relaxed);
        match outcome {
            Ok(Err(Broken::Source(failure))) => return Err(failure.at("the old broker")),
            Ok(Err(Broken::Destination(failure))) => {
                pump.send_acks(old);
                return Err(failure.at("this broker"));
            }
            _ if (received, pump.forwarded) != mem::replace(&mut last_counts, (received, pump.forwarded)) => {
                last_progress = Instant::now();
            }
            _ if pump.held() > 0 && last_progress.elapsed() > REFUSAL_TIMEOUT => {
                match (pump.refusal, watch.is_over()) {
                    (Some(_), _) => return Ok(Some("the queue here refuses messages, as a full one does")),
                    (None, true) => return Ok(Some("the command was stopped")),
                    // An alarm passes once consumers have made room.
                    (None, false) => {
                        if let Some(cause) = new.blocked.as_ref().filter(|_| !mem::replace(&mut has_warned, true)) {
                            super::note(&format!(
                                "leveret: warning: this broker blocks publishers, so the command waits: {cause}"
                            ));
                        }
                    }
                }
            }
            Err(_) if pump.held() == 0 => {
                is_drained = !row.is_stream() && old.count(name).await?.messages == 0;
                if !is_drained && last_progress.elapsed() > DELIVERY_TIMEOUT {
                    return Ok(Some(
                        "the old broker delivers no more of them, as when another consumer is the active one",
                    ));
                }
            }
            _ => {}
        }
    }
}
