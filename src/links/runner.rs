//! The task of one link: it connects, pumps, connects again after a failure, and stops in good order.
//!
//! A *session* lasts as long as one connection to the source. A destination that fails is replaced within the session,
//! for as long as the link holds messages, so that those do not go back to the source at each try.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::client::{Connection, Dialler, Failure, race};
use super::driver::{Driver, Next};
use super::plan::{Kind, Plan, Work};
use super::pump::{AckMode, Broken, Pump, Refusal, SharedBudget};
use super::settings::DeleteAfter;
use super::status::{Shared, State, Status};
use super::{events, exchange};
use crate::amqp::method::{ConfirmSelect, ExchangeDelete, QueueDelete};
use crate::context::events::EventSink;

/// After failures in a row, the wait grows from the link's own delay to this.
const RECONNECT_MAX: Duration = Duration::from_secs(10);
const RECONNECT_MIN: Duration = Duration::from_millis(100);
/// How long a link that stops waits for the confirms of what it has taken.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const CLEAN_UP_TRIES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It or its successor will run again, here or on another node.
    KeepQueue,
    /// The queue that it has made at its source goes too.
    DeleteQueue,
}

struct Session {
    source: Connection,
    destination: Option<Connection>,
    pump: Pump,
    driver: Box<dyn Driver>,
}

/// What lasts from one session to the next.
#[derive(Default)]
struct Progress {
    session: Option<Session>,
    /// In earlier sessions.
    forwarded: u64,
    /// How many times in a row it has failed without getting anywhere.
    failures: u32,
}

enum Wake {
    Stepped(Result<(), Broken>),
    Reconnected(Result<Box<Connection>, Failure>),
    Other,
}

type Reconnecting<'a> = Pin<Box<dyn Future<Output = Result<Connection, Failure>> + Send + 'a>>;

pub struct Runner {
    pub plan: Arc<Plan>,
    pub shared: Arc<Shared>,
    pub dialler: Arc<Dialler>,
    pub budget: Arc<SharedBudget>,
    /// Wakes the supervisor.
    pub on_finished: Arc<Notify>,
    pub events: Option<EventSink>,
}

impl Runner {
    pub async fn run(self, mut stop: oneshot::Receiver<Ending>) {
        *self.shared.status() = Status::new(State::Starting);
        self.announce(&State::Starting);
        let mut progress = Progress::default();
        let lifetime = match &self.plan.work {
            Work::Shovel(shovel) => shovel.settings.delete_after_duration,
            _ => None,
        };
        let finishing = async {
            race(self.keep_running(&mut progress), sleep_or_never(lifetime.map(|it| Instant::now() + it))).await;
            None
        };
        let ending = race(async { Some((&mut stop).await.unwrap_or(Ending::KeepQueue)) }, finishing).await;
        if let Some(session) = progress.session.take() {
            session.drain_and_close().await;
        }
        let ending = match ending {
            Some(ending) => ending,
            None => {
                self.shared.is_finished.store(true, Relaxed);
                self.on_finished.notify_one();
                stop.await.unwrap_or(Ending::KeepQueue)
            }
        };
        if ending == Ending::DeleteQueue {
            self.clean_up().await;
        }
    }

    fn announce(&self, state: &State) {
        self.events.iter().for_each(|sink| sink(events::status(&self.plan, state)));
    }

    fn set_state(&self, state: State) {
        let mut status = self.shared.status();
        if status.state == state {
            return;
        }
        let (link, vhost) = (&self.plan.transfer.login.label, self.plan.subject.vhost.to_string());
        match (&state, &status.state) {
            (State::Failed(reason), _) => {
                tracing::warn!(link, vhost, reason, "a link is down");
                self.announce(&state);
            }
            (_, State::Starting | State::Failed(_)) => {
                tracing::info!(link, vhost, "a link is running");
                self.announce(&state);
            }
            // A destination that is nearly full refuses and takes in turns.
            (State::Blocked(reason), _) => tracing::debug!(link, vhost, reason, "a link is blocked"),
            _ => {}
        }
        (status.state, status.since) = (state, SystemTime::now());
    }

    /// Shows a failure, and returns how long to wait before the next try, if there is to be one.
    fn on_failure(&self, failure: Failure, failures: &mut u32) -> Option<Duration> {
        self.set_state(State::Failed(failure.text));
        let delay = self.plan.transfer.reconnect_delay?.max(RECONNECT_MIN);
        let grown = delay.mul_f64(1.5_f64.powi((*failures).min(16).cast_signed()));
        *failures = failures.saturating_add(1);
        Some(grown.min(RECONNECT_MAX).max(delay))
    }

    /// Returns when a shovel has moved all that it was meant to.
    async fn keep_running(&self, progress: &mut Progress) {
        loop {
            let outcome = match self.open(progress.forwarded).await {
                Ok(session) => {
                    let session = progress.session.insert(session);
                    self.transfer(session, progress.forwarded, &mut progress.failures).await
                }
                Err(failure) => Err(failure),
            };
            let Err(failure) = outcome else { return };
            let delay = self.on_failure(failure, &mut progress.failures);
            if let Some(session) = progress.session.take() {
                progress.forwarded += session.pump.forwarded;
                self.shared.status().held = 0;
                session.close().await;
            }
            sleep_or_never(delay.map(|delay| Instant::now() + delay)).await;
        }
    }

    fn end_name(&self, is_source: bool) -> &'static str {
        match (self.plan.subject.kind, is_source) {
            (Kind::Shovel, true) => "source",
            (Kind::Shovel, false) => "destination",
            (_, true) => "upstream",
            (_, false) => "this broker",
        }
    }

    async fn open_destination(&self) -> Result<Connection, Failure> {
        let (transfer, place) = (&self.plan.transfer, self.end_name(false));
        let connected = self.dialler.connect_any(&transfer.destinations, &transfer.login).await;
        let mut destination = connected.map_err(|failure| failure.at(place))?;
        let preparing = async {
            if let Work::Shovel(shovel) = &self.plan.work {
                shovel.prepare_destination(&mut destination).await?;
            }
            // Either opens the channel.
            match transfer.ack_mode {
                AckMode::OnConfirm => destination.call(ConfirmSelect { no_wait: false }).await.map(drop),
                _ => destination.set_prefetch(0).await,
            }
        };
        if let Err(failure) = preparing.await {
            let failure = failure.at(&destination.uri).at(place);
            destination.close().await;
            return Err(failure);
        }
        self.shared.status().destination_uri = Some(destination.uri.clone());
        Ok(destination)
    }

    /// The destination comes first, so that nothing is taken which could not be passed on.
    async fn open(&self, forwarded: u64) -> Result<Session, Failure> {
        let (transfer, destination) = (&self.plan.transfer, self.open_destination().await?);
        let mut source = match self.dialler.connect_any(&transfer.sources, &transfer.login).await {
            Ok(source) => source,
            Err(failure) => {
                destination.close().await;
                return Err(failure.at(self.end_name(true)));
            }
        };
        let mut pump = Pump::new(transfer.ack_mode, transfer.unroutable, self.budget.clone());
        let driver = match &self.plan.work {
            Work::Shovel(shovel) => shovel.prepare_source(&mut source, &destination, &mut pump, forwarded).await,
            Work::Exchange(link) => link.prepare_source(&mut source, &destination, &self.shared).await,
            Work::Queue(link) => {
                let reactor = self.dialler.reactors[usize::from(link.address.reactor)].clone();
                link.prepare_source(&mut source, &self.shared, reactor).await
            }
            Work::Paused(_) => unreachable!("a paused link is not run"),
        };
        self.shared.status().source_uri = Some(source.uri.clone());
        match driver {
            Ok(driver) => Ok(Session { source, destination: Some(destination), pump, driver }),
            Err(failure) => {
                let failure = failure.at(&source.uri).at(self.end_name(true));
                source.close().await;
                destination.close().await;
                Err(failure)
            }
        }
    }

    /// Pumps until a shovel has finished, or the session has failed. `before` is what earlier sessions have forwarded.
    async fn transfer(&self, session: &mut Session, before: u64, failures: &mut u32) -> Result<(), Failure> {
        let Session { source, destination, pump, driver } = session;
        let (mut reconnecting, began): (Option<Reconnecting<'_>>, _) = (None, Instant::now());
        // What had been forwarded when the destination last failed. It counts as down until it has answered again.
        let mut failed_at = None;
        loop {
            let deadline = match driver.steer(source, pump) {
                Next::Finish => return Ok(()),
                Next::WaitUntil(deadline) => Some(deadline),
                Next::Wait => None,
            };
            // The counts come first, so that whoever sees a new state also sees the counts that led to it.
            self.show_counts(pump, before);
            if let Some(destination) = destination {
                failed_at.take_if(|count| *count < pump.forwarded || pump.refusal.is_some());
                if failed_at.is_none() || destination.blocked.is_some() {
                    self.set_state(state_of(destination, pump));
                }
            }
            if failed_at.is_none() && (pump.forwarded > 0 || began.elapsed() > RECONNECT_MAX) {
                *failures = 0;
            }

            let reconnected = async {
                match &mut reconnecting {
                    Some(reconnecting) => Wake::Reconnected(reconnecting.await.map(Box::new)),
                    None => pending().await,
                }
            };
            let stepped =
                async { Wake::Stepped(pump.step(source, destination.as_mut(), |it| driver.rewrite(it)).await) };
            let woken = async {
                race(self.shared.changed.notified(), sleep_or_never(deadline)).await;
                Wake::Other
            };
            let failure = match race(reconnected, race(stepped, woken)).await {
                Wake::Stepped(Ok(())) | Wake::Other => continue,
                Wake::Stepped(Err(Broken::Source(failure))) => {
                    return Err(failure.at(&source.uri).at(self.end_name(true)));
                }
                Wake::Stepped(Err(Broken::Destination(failure))) => {
                    let failed = destination.take().expect("it has just failed");
                    let failure = failure.at(&failed.uri).at(self.end_name(false));
                    tokio::spawn(failed.close());
                    pump.forget_destination();
                    failure
                }
                Wake::Reconnected(Ok(connection)) => {
                    (*destination, reconnecting) = (Some(*connection), None);
                    continue;
                }
                Wake::Reconnected(Err(failure)) => failure,
            };
            if pump.held() == 0 || self.plan.transfer.reconnect_delay.is_none() {
                self.show_counts(pump, before);
                return Err(failure);
            }
            let delay = self.on_failure(failure, failures).unwrap_or_default();
            failed_at = Some(pump.forwarded);
            reconnecting = Some(Box::pin(async move {
                sleep(delay).await;
                self.open_destination().await
            }));
        }
    }

    fn show_counts(&self, pump: &Pump, before: u64) {
        let is_counting = matches!(&self.plan.work, Work::Shovel(it) if it.settings.delete_after != DeleteAfter::Never);
        let mut status = self.shared.status();
        (status.forwarded, status.held) = (before + pump.forwarded, pump.held());
        status.remaining = is_counting.then(|| pump.allowance.saturating_add(pump.held() as u64));
    }

    async fn clean_up(&self) {
        let (Some(queue), transfer) = (self.plan.own_queue(), &self.plan.transfer) else { return };
        let delete = || async {
            let mut source = self.dialler.connect_any(&transfer.sources, &transfer.login).await?;
            source.call(QueueDelete { queue, ..QueueDelete::default() }).await?;
            for relay in exchange::relays(queue).iter().filter(|_| self.plan.subject.kind == Kind::Exchange) {
                source.call(ExchangeDelete { exchange: relay, ..ExchangeDelete::default() }).await?;
            }
            source.close().await;
            Ok::<_, Failure>(())
        };
        for tries_left in (0..CLEAN_UP_TRIES).rev() {
            match delete().await {
                Ok(()) => return,
                Err(failure) if tries_left == 0 => {
                    let (link, queue, cause) = (&transfer.login.label, queue.to_string(), failure.text);
                    tracing::warn!(link, queue, cause, "a removed link may have left its queue; delete that by hand");
                }
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}

fn state_of(destination: &Connection, pump: &Pump) -> State {
    match (&destination.blocked, pump.refusal) {
        (Some(cause), _) => State::Blocked(format!("the destination blocks publishers: {cause}")),
        (None, Some(Refusal::Nacked)) => {
            State::Blocked("the destination refuses messages, as a full queue does; they are sent again".into())
        }
        (None, Some(Refusal::Returned)) => {
            State::Blocked("the destination routes some messages to no queue; they are sent again".into())
        }
        (None, None) => State::Running,
    }
}

async fn sleep_or_never(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

impl Session {
    /// Passes on what it has been sent, so that a stop repeats nothing and requeues as little as it can.
    async fn drain_and_close(mut self) {
        let Self { source, destination, pump, driver } = &mut self;
        source.cancel();
        let draining = async {
            while destination.is_some() && !(source.is_quiet() && pump.is_at_rest()) {
                pump.step(source, destination.as_mut(), |it| driver.rewrite(it)).await?;
            }
            Ok::<_, Broken>(())
        };
        // What is left goes back to the source.
        let _ = timeout(DRAIN_TIMEOUT, draining).await;
        self.close().await;
    }

    async fn close(mut self) {
        self.pump.send_acks(&mut self.source);
        self.source.close().await;
        if let Some(destination) = self.destination {
            destination.close().await;
        }
    }
}
