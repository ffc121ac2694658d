//! Moves what one queue holds, or copies what is new in one stream.
//!
//! The channel here is told to restore messages to the queue, so each is published with its own exchange and routing
//! key, and is not routed. The old broker gets its ack only after the confirm.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::intake::{self, Intake, PREFETCH};
use super::row::{Row, Target};
use super::stream::{self, StreamCopy};
use super::stripper::Stripper;
use crate::amqp::ReplyCode;
use crate::amqp::method::{ConfirmSelect, QueueBind, QueueDeclare};
use crate::client::RESTORE_EXCHANGE;
use crate::links::client::{Connection, Failure, Message};
use crate::links::pump::{AckMode, Broken, Pump, SharedBudget, Unroutable};

const POLL_PERIOD: Duration = Duration::from_millis(250);
/// How long it waits for room in a queue that refuses, and for the last confirms when it is stopped.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it waits for a delivery of a queue that has messages, and of one whose other consumers may keep it out.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(15);
const SHARED_DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
const STOPPED: &str = "the command was stopped";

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
    Queue(Intake),
    Stream(StreamCopy),
}

pub async fn visit(row: &mut Row, ends: &mut Ends, watch: &Watch) -> Result<(), Failure> {
    let name = row.queue.clone().into_bytes();
    let (count, consumers) = match ends.old.count(&name).await {
        // It has just been deleted, or the API cannot show its name. One whose node is down has no count there.
        Err(failure) if failure.is(ReplyCode::NotFound) && row.listed == Some(0) && row.kind == "classic" => (0, 0),
        counted => counted.map(|it| (it.messages, it.consumers))?,
    };
    (row.problem, row.has_consumers) = (None, consumers > 0);
    keep_target_in_use(row, &mut ends.new).await?;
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
    if row.given_up.is_some() {
        row.problem = row.given_up.clone();
        return Ok(());
    }
    // A stream that has been copied may have grown since, and only a look at its end can tell.
    if watch.is_over() && row.copied_to.is_none() {
        (row.left, row.problem) = (count, Some(STOPPED.into()));
        return Ok(());
    }
    let mut goal = match row.is_stream() {
        false => Goal::Queue(Intake::new(count, row.is_auto_delete, target.room_bytes.is_some())),
        true => match StreamCopy::plan(row, &target, &mut ends.old, &mut ends.new, count).await? {
            Some(copy) => Goal::Stream(copy),
            None => return Ok(()),
        },
    };
    let mut pump = Pump::new(AckMode::OnConfirm, Unroutable::Fail, SharedBudget::new(usize::MAX));
    let room = prepare(&target, &mut ends.new, &mut pump).await?;
    let outcome = transfer(row, ends, &mut goal, &mut pump, watch).await;
    if let Some(millis) = target.expires_millis.filter(|_| row.moved == 0 && pump.forwarded > 0) {
        let Row { vhost, queue, .. } = &row;
        super::warn(&format!(
            "queue '{queue}' in vhost '{vhost}' expires here with the messages that were moved, if no client uses it \
             for {millis} ms"
        ));
    }
    row.moved += pump.forwarded;
    row.left = row.left.saturating_sub(pump.forwarded);
    if let Some(room) = row.target.as_mut().and_then(|target| target.room_bytes.as_mut()) {
        *room = pump.byte_allowance;
    }
    // The allowance ends before the count of messages uses it up if one has been too large.
    if pump.held() > 0 || (pump.allowance == 0 && pump.forwarded < room) {
        give_up_if_limited(row, &outcome);
    }
    row.problem = outcome?.map(String::from);
    intake::end_batch(&mut ends.old, &mut pump);
    ends.old.close_channel().await?;
    match goal {
        Goal::Queue(_) => row.left = ends.old.count(&name).await?.messages,
        Goal::Stream(copy) => copy.finish(row, pump.held() == 0),
    }
    if pump.held() > 0 {
        // A broker that blocks publishers would not answer.
        return Err(Failure {
            code: Some(ReplyCode::PreconditionFailed as u16),
            text: row.problem.take().unwrap_or_default(),
        });
    }
    if row.left == 0 && !row.is_stream() {
        row.problem = None;
    } else if row.left > 0 {
        row.problem.get_or_insert_with(|| Row::HAS_PUBLISHERS.into());
    }
    ends.new.close_channel().await
}

/// A queue here that expires has no consumers yet, and publishes do not count as use. A passive declare does.
async fn keep_target_in_use(row: &Row, new: &mut Connection) -> Result<(), Failure> {
    if let Some(target) = row.target.as_ref().filter(|target| target.expires_millis.is_some()) {
        let declare = QueueDeclare { queue: target.name.as_bytes(), passive: true, ..QueueDeclare::default() };
        new.try_call(declare, ReplyCode::NotFound).await?;
    }
    Ok(())
}

/// Messages go back to the old broker. If they would do so at each try, a delivery limit would soon drop them there.
fn give_up_if_limited(row: &mut Row, outcome: &Result<Option<&str>, Failure>) {
    let cause = match outcome {
        Ok(cause) => cause.filter(|cause| *cause != STOPPED),
        Err(failure) if failure.code.is_none() || failure.is(ReplyCode::ConnectionForced) => None,
        Err(failure) => Some(failure.text.as_str()),
    };
    if let Some(cause) = cause.filter(|_| row.kind == "quorum") {
        let Row { vhost, queue, .. } = &row;
        super::warn(&format!(
            "queue '{queue}' in vhost '{vhost}' is left for the next run, since each try counts against its delivery \
             limit: {cause}"
        ));
        row.given_up = Some(cause.into());
    }
}

/// Readies the channel here, and tells the pump how much fits. Returns how many messages that is.
async fn prepare(target: &Target, new: &mut Connection, pump: &mut Pump) -> Result<u64, Failure> {
    let queue = target.name.as_bytes();
    new.call(QueueBind { queue, exchange: RESTORE_EXCHANGE, ..QueueBind::default() }).await?;
    new.call(ConfirmSelect { no_wait: false }).await?;
    if let Some(max) = target.length_max {
        pump.allowance = max.saturating_sub(new.count(queue).await?.messages);
    }
    pump.byte_allowance = target.room_bytes.unwrap_or(u64::MAX);
    Ok(pump.allowance)
}

/// Returns why it has ended early, if it has.
async fn transfer(
    row: &Row,
    Ends { old, new }: &mut Ends,
    goal: &mut Goal,
    pump: &mut Pump,
    watch: &Watch,
) -> Result<Option<&'static str>, Failure> {
    let name = row.queue.as_bytes();
    if let Goal::Stream(copy) = goal {
        old.set_prefetch(PREFETCH).await?;
        stream::consume(old, name, copy.start()).await?;
    }
    let added: &[&str] = if row.kind == "quorum" { &["x-delivery-count", "x-acquired-count"] } else { &[] };
    let patience = if row.has_consumers && !row.is_stream() { SHARED_DELIVERY_TIMEOUT } else { DELIVERY_TIMEOUT };
    let (mut stripper, mut received, mut problem) = (Stripper::default(), 0, None);
    let (mut last_counts, mut last_progress, mut is_drained) = ((0, 0), Instant::now(), false);
    let mut has_warned = false;
    loop {
        let has_all = match goal {
            Goal::Queue(intake) => intake.has_all() || is_drained || old.is_queue_empty,
            Goal::Stream(copy) => copy.has_reached_end(),
        };
        if !has_all && pump.allowance == 0 {
            problem = Some("the queue here is at its length limit");
        } else if !has_all && watch.is_over() {
            problem = Some(STOPPED);
        }
        match goal {
            Goal::Queue(intake) if !has_all && problem.is_none() => intake.ask(name, old, pump).await?,
            Goal::Queue(intake) if !has_all && pump.allowance > 0 && intake.is_in_batch() => intake.cut_short(pump),
            Goal::Stream(_) if !has_all && problem.is_none() => {}
            _ => {
                intake::end_batch(old, pump);
                if old.is_quiet() && pump.held() == 0 {
                    return Ok(problem);
                }
            }
        }

        let rewrite = |message: &mut Message| {
            received += 1;
            match goal {
                Goal::Queue(intake) => {
                    intake.on_delivery(message.body.len());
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
                intake::end_batch(old, pump);
                return Err(failure.at("this broker"));
            }
            _ if (received, pump.forwarded) != mem::replace(&mut last_counts, (received, pump.forwarded)) => {
                last_progress = Instant::now();
            }
            _ if pump.held() > 0 && last_progress.elapsed() > REFUSAL_TIMEOUT => {
                match (pump.refusal, watch.is_over()) {
                    (Some(_), _) => return Ok(Some("the queue here refuses messages, as a full one does")),
                    (None, true) => return Ok(Some(STOPPED)),
                    // An alarm passes once consumers have made room.
                    (None, false) => {
                        if let Some(cause) = new.blocked.as_ref().filter(|_| !mem::replace(&mut has_warned, true)) {
                            super::warn(&format!("this broker blocks publishers, so the command waits: {cause}"));
                        }
                    }
                }
            }
            Err(_) if pump.held() == 0 => {
                let is_empty = !row.is_stream() && old.count(name).await?.messages == 0;
                // The last messages of a batch may have left the queue, and not have come yet.
                is_drained |= is_empty && (row.has_consumers || last_progress.elapsed() > SHARED_DELIVERY_TIMEOUT);
                if !is_empty && last_progress.elapsed() > patience && old.is_quiet() {
                    return Ok(Some("the old broker delivers no more, as when another consumer is the active one"));
                }
            }
            _ => {}
        }
    }
}
