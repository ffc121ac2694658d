//! Lists the queues of both brokers, and runs a task for each vhost that moves its queues one after the other.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::runtime::{self, Runtime};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::access::Side;
use super::definitions::Definitions;
use super::row::{Row, Target};
use super::stream;
use super::transfer::{self, Ends, Watch};
use crate::cli::admin::output::items;
use crate::cli::admin::progress::Progress;
use crate::links::client::{Dialler, Failure, Login, Uri, race};
use crate::protocol::BROKER_ID;
use crate::server::{Error, tls};

const VHOSTS_AT_ONCE: usize = 32;
const TRIES_MAX: usize = 3;
const REPEAT_PAUSE: Duration = Duration::from_millis(200);
/// RabbitMQ's figures of a quorum queue are up to 5 s old.
const FIGURES_AGE_MAX: Duration = Duration::from_secs(6);
/// How long a queue has to become empty at the end, beyond the age of its figures.
const EMPTYING_TIMEOUT: Duration = Duration::from_secs(2);
/// In this form RabbitMQ asks the queues themselves, so it also works where its statistics are slow or turned off.
const OLD_QUEUES: &str = "queues?disable_stats=true&enable_queue_totals=true\
    &columns=vhost,name,type,exclusive,auto_delete,messages,messages_unacknowledged";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Each queue is visited once, unless the command is stopped.
    Once,
    /// They are visited again and again, for this long.
    Repeat(Duration),
    /// Like the first, though the command has been stopped, for at most this long.
    Last(Duration),
}

pub struct Migration {
    pub old: Side,
    pub new: Side,
    /// By vhost and name.
    rows: BTreeMap<(String, String), Row>,
    runtime: Runtime,
    dialler: Arc<Dialler>,
    pub progress: Progress,
    moved: Arc<AtomicU64>,
}

fn key(queue: &Value) -> (String, String) {
    let text = |field: &str| queue[field].as_str().unwrap_or_default().into();
    (text("vhost"), text("name"))
}

fn login(vhost: &str) -> Login {
    Login { label: "leveret migrate".into(), vhost: vhost.into(), local_user: Default::default() }
}

/// A shard's name has its node's, as in `sharding: images - rabbit@a - 0`. Its messages go to a shard of the same number.
fn find_target<'a>(queues: &'a BTreeMap<(String, String), Value>, key: &(String, String)) -> Option<&'a Value> {
    queues.get(key).or_else(|| {
        let (vhost, name) = key;
        let (rest, number) = name.strip_prefix("sharding: ")?.rsplit_once(" - ")?;
        let (prefix, suffix) = (format!("sharding: {} - ", rest.rsplit_once(" - ")?.0), format!(" - {number}"));
        let later = queues.range((vhost.clone(), prefix.clone())..);
        let mut shards = later.take_while(|((own, name), _)| own == vhost && name.starts_with(&prefix));
        shards.find(|((_, name), _)| name.ends_with(&suffix)).map(|(_, queue)| queue)
    })
}

impl Migration {
    pub fn new(old: Side, new: Side) -> Result<Self, Error> {
        let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build().map_err(Error::new)?;
        let dialler = Arc::new(Dialler::new(tls::link_config, Arc::default()));
        Ok(Self {
            old,
            new,
            rows: BTreeMap::new(),
            runtime,
            dialler,
            progress: Progress::start()?,
            moved: Arc::default(),
        })
    }

    pub fn rows(&self) -> Vec<&Row> {
        self.rows.values().collect()
    }

    /// Gives each queue of the old broker a row, and returns the keys of those that can be read.
    fn list(&mut self) -> Result<BTreeSet<(String, String)>, Error> {
        let (queues, mut listed) = (self.old.api.get(OLD_QUEUES)?, BTreeSet::new());
        for queue in items(&queues) {
            let (vhost, name) = key(queue);
            let row = self.rows.entry(key(queue)).or_insert_with(|| Row { vhost, queue: name, ..Row::default() });
            row.kind = queue["type"].as_str().unwrap_or("classic").into();
            (row.is_exclusive, row.is_auto_delete) = (queue["exclusive"] == true, queue["auto_delete"] == true);
            row.listed = queue["messages"].as_u64();
            row.listed_unacked = queue["messages_unacknowledged"].as_u64().unwrap_or(0);
            if row.is_exclusive {
                (row.found, row.problem) = (row.listed, Some("it is exclusive, and ends with its connection".into()));
            } else {
                listed.insert(key(queue));
            }
        }
        // Those that have been deleted there have nothing left.
        self.rows.retain(|key, row| {
            if !row.is_exclusive && !listed.contains(key) {
                (row.left, row.problem) = (0, None);
            }
            listed.contains(key) || row.moved > 0 || (row.is_exclusive && row.listed > Some(0))
        });
        Ok(listed)
    }

    /// Counts the messages for a dry run. It uses only the login that was given, and moves nothing.
    pub fn survey(&mut self, definitions: &Definitions) -> Result<(), Error> {
        let (_, uri) = (self.list()?, &self.old.amqp);
        self.rows.values_mut().for_each(|row| row.found = row.listed);
        let mut rows = Vec::from_iter(self.rows.values_mut().filter(|row| !row.is_exclusive));
        for rows in rows.chunk_by_mut(|a, b| a.vhost == b.vhost) {
            let vhost = rows[0].vhost.clone();
            if !definitions.lets_read(uri.user.as_deref().unwrap_or_default(), &vhost) {
                continue;
            }
            let counted = self.runtime.block_on(async {
                let mut source = self.dialler.connect(uri, &login(&vhost)).await?;
                // The API's count of a classic queue is current. Asking one would keep it from expiring.
                for row in rows.iter_mut().filter(|row| row.kind != "classic") {
                    let name = row.queue.as_bytes();
                    let Ok(count) = source.count(name).await.map(|it| it.messages) else { continue };
                    row.found = Some(match row.is_stream() {
                        true => stream::estimate(&mut source, name, count).await.unwrap_or(count),
                        false => count + row.listed_unacked,
                    });
                }
                source.close().await;
                Ok::<_, Failure>(())
            });
            match counted {
                Err(failure) if failure.code.is_some() => super::warn(&format!("vhost '{vhost}': {failure}")),
                Err(failure) => return Err(Error::new(format!("{failure}; --amqp can give the old broker's address"))),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Returns how many messages it has moved.
    pub fn round(&mut self, definitions: &Definitions, pace: Pace) -> Result<u64, Error> {
        let listed = self.list()?;
        let mut here = self.new.api.get(&format!("queues?columns={}", Target::COLUMNS))?;
        let here =
            here.as_array_mut().map(mem::take).unwrap_or_default().into_iter().map(|it| (key(&it), it)).collect();
        let mut by_vhost = BTreeMap::<&str, Vec<Row>>::new();
        for key in &listed {
            let target = find_target(&here, key).map(Target::read);
            by_vhost.entry(&key.0).or_default().push(Row { target, ..self.rows[key].clone() });
        }

        let (began, before, room) =
            (Instant::now(), self.moved.load(Relaxed), Arc::new(Semaphore::new(VHOSTS_AT_ONCE)));
        let watch = match pace {
            Pace::Last(limit) => {
                Watch { is_stopped: Arc::default(), deadline: Some(began + limit), moved: self.moved.clone() }
            }
            _ => Watch { is_stopped: self.progress.flag(), deadline: None, moved: self.moved.clone() },
        };
        let repeat_until = if let Pace::Repeat(time) = pace { began + time } else { began };
        let to_move = by_vhost.values().flatten().filter(|row| row.copied_to.is_none());
        let (expected, mut workers) = (to_move.filter_map(|row| row.listed).sum::<u64>(), Vec::new());
        for (vhost, rows) in by_vhost {
            let may_read = definitions.lets_read(self.old.amqp.user.as_deref().unwrap_or_default(), vhost);
            let old = if may_read { self.old.amqp.clone() } else { self.old.own_login(vhost)? };
            let (new, dialler) = (self.new.own_login(vhost)?, self.dialler.clone());
            workers.push((Worker { dialler, old, new, login: login(vhost), ends: None, watch: watch.clone() }, rows));
        }
        let moving = async {
            let start = |(worker, rows): (Worker, Vec<Row>)| tokio::spawn(worker.run(rows, room.clone(), repeat_until));
            let mut rows = Vec::new();
            for task in Vec::from_iter(workers.into_iter().map(start)) {
                rows.extend(task.await.map_err(Error::new)?);
            }
            // Without any queue, nothing has waited.
            while Instant::now() < repeat_until && !watch.is_over() {
                sleep(REPEAT_PAUSE).await;
            }
            Ok(rows)
        };
        let rows =
            self.runtime.block_on(race(moving, show_progress(&mut self.progress, &self.moved, before + expected)));
        self.progress.clear();
        self.rows.extend(rows?.into_iter().map(|row| ((row.vhost.clone(), row.queue.clone()), row)));
        Ok(self.moved.load(Relaxed) - before)
    }

    /// Checks the queues that seem to be empty against the old broker's own figures. Those also have the messages that
    /// consumers hold, which may come back, and all that has arrived since the last visit.
    pub fn verify(&mut self, definitions: &Definitions) -> Result<(), Error> {
        let is_in_doubt = |row: &Row| !row.is_exclusive && !row.is_stream() && !row.is_short();
        let lags =
            !definitions.is_from_leveret() && self.rows.values().any(|it| is_in_doubt(it) && it.kind == "quorum");
        let current_from = Instant::now() + if lags { FIGURES_AGE_MAX } else { Duration::ZERO };
        if lags {
            super::note("Waiting for the old broker's own counts.");
            std::thread::sleep(FIGURES_AGE_MAX);
        }
        loop {
            let (listed, is_late) = (self.list()?, current_from.elapsed() > EMPTYING_TIMEOUT);
            let rows = self.rows.iter_mut().filter(|(key, _)| listed.contains(key)).map(|(_, row)| row);
            let not_empty = Vec::from_iter(rows.filter(|row| is_in_doubt(row) && row.listed > Some(0)));
            if not_empty.is_empty() || is_late {
                for row in not_empty {
                    let is_held = row.listed_unacked > 0;
                    let cause = if is_held { "consumers of the old broker hold messages" } else { Row::HAS_PUBLISHERS };
                    (row.left, row.problem) = (row.listed.unwrap_or(0), Some(cause.into()));
                }
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub fn remove_users(&mut self) -> Result<(), Error> {
        self.new.remove_user().and(self.old.remove_user())
    }
}

/// It never returns.
async fn show_progress<T>(progress: &mut Progress, moved: &AtomicU64, expected: u64) -> T {
    let mut shown = moved.load(Relaxed);
    loop {
        sleep(REPEAT_PAUSE).await;
        if moved.load(Relaxed) > shown {
            progress.show(|| {
                shown = moved.load(Relaxed);
                format!("Moved {shown} of about {} messages", expected.max(shown))
            });
        }
    }
}

/// Moves the queues of one vhost.
struct Worker {
    dialler: Arc<Dialler>,
    old: Uri,
    new: Uri,
    login: Login,
    ends: Option<Ends>,
    watch: Watch,
}

impl Worker {
    async fn run(mut self, mut rows: Vec<Row>, room: Arc<Semaphore>, repeat_until: Instant) -> Vec<Row> {
        let (_place, mut is_first) = (room.acquire().await, true);
        // The bytes that each target can still take. The shards of several old nodes share one target.
        let mut bytes_left = BTreeMap::new();
        loop {
            let began = Instant::now();
            let mut unreachable = None;
            // Finding the end of a stream takes a while, which the other queues should not wait for each time.
            for row in rows.iter_mut().filter(|row| is_first || !row.is_stream()) {
                if let Some(Target { name, room_bytes: Some(bytes), .. }) = &mut row.target {
                    *bytes = bytes_left.get(name).copied().unwrap_or(*bytes);
                }
                if unreachable.is_none() {
                    unreachable = self.visit(row).await.err();
                }
                if let Some(Target { name, room_bytes: Some(bytes), .. }) = &row.target {
                    bytes_left.insert(name.clone(), *bytes);
                }
                if let Some(failure) = &unreachable {
                    (row.problem, row.left) =
                        (Some(failure.to_string()), row.found.map_or(row.listed.unwrap_or(0), |_| row.left));
                }
            }
            if Instant::now() >= repeat_until || self.watch.is_over() {
                break;
            }
            is_first = false;
            sleep(began.elapsed().clamp(REPEAT_PAUSE, 5 * REPEAT_PAUSE)).await;
        }
        self.disconnect().await;
        rows
    }

    /// It fails only if there is no connection to be had. Any other trouble is the row's own.
    async fn visit(&mut self, row: &mut Row) -> Result<(), Failure> {
        for tries_left in (0..TRIES_MAX).rev() {
            let connected = self.connect().await;
            let is_connecting = connected.is_err();
            let failure = match connected {
                Ok(mut ends) => {
                    let outcome = transfer::visit(row, &mut ends, &self.watch).await;
                    self.ends = Some(ends);
                    let Err(failure) = outcome else { break };
                    failure
                }
                Err(failure) if tries_left == 0 => return Err(failure),
                Err(failure) => failure,
            };
            self.disconnect().await;
            // A broker that closes a channel will do so again.
            let is_final = failure.code.is_some_and(|code| (403..=406).contains(&code)) && !is_connecting;
            row.problem = Some(failure.text);
            if is_final || tries_left == 0 {
                row.left = row.found.map_or(row.listed.unwrap_or(0), |_| row.left);
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<Ends, Failure> {
        if let Some(ends) = self.ends.take() {
            return Ok(ends);
        }
        let new = self.dialler.connect(&self.new, &self.login).await.map_err(|it| it.at("this broker"))?;
        let old = self.dialler.connect(&self.old, &self.login).await.map_err(|it| it.at("the old broker"))?;
        if old.server_property(BROKER_ID).is_some_and(|id| Some(id) == new.server_property(BROKER_ID)) {
            return Err(Failure::new("both AMQP addresses lead to the same broker"));
        }
        Ok(Ends { old, new })
    }

    async fn disconnect(&mut self) {
        if let Some(Ends { old, new }) = self.ends.take() {
            old.close().await;
            new.close().await;
        }
    }
}
