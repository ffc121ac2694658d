//! Keeps the links that run on this node in step with the catalog and the cluster. It is a part of the control thread,
//! and starts the links' own thread when the first link is to run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;
use std::{io, mem};

use tokio::runtime;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::client::Dialler;
use super::plan::{Kind, Plan, Planner, Subject, Work};
use super::pump::SharedBudget;
use super::runner::{Ending, Runner};
use super::status::{BindingKeys, Shared, State, Status};
use super::{events, settings};
use crate::amqp::Name;
use crate::catalog::{Catalog, Change, Definition, Parameter};
use crate::cluster::ClusterStatus;
use crate::context::events::EventSink;
use crate::ids::QueueKey;
use crate::shard::{ExternalCommand, report};
use crate::system;

/// How often federated queues are asked whether they want messages, and a node looks at its lease.
const TICK: Duration = Duration::from_millis(100);
/// How many queues one visit to a reactor asks.
const QUEUES_PER_VISIT: usize = 256;
/// How long a broker that stops waits for its links.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// A link of this node, as the API shows it.
pub struct Report {
    pub plan: Arc<Plan>,
    pub status: Status,
}

struct Link {
    plan: Arc<Plan>,
    shared: Arc<Shared>,
    /// This node is the one to run it, or to show it if it is paused.
    is_here: bool,
    /// It has one while its task has not been told to stop.
    stop: Option<oneshot::Sender<Ending>>,
}

impl Link {
    fn new(plan: Plan) -> Self {
        let state = if let Work::Paused(reason) = &plan.work { State::Paused(reason.clone()) } else { State::Starting };
        Self { plan: Arc::new(plan), shared: Arc::new(Shared::new(state)), is_here: false, stop: None }
    }

    fn stop(&mut self, ending: Ending) {
        self.stop.take().into_iter().for_each(|stop| _ = stop.send(ending));
    }
}

struct LinksThread {
    runtime: runtime::Handle,
    /// It ends when these tasks have, or when it has waited too long for them.
    stop: oneshot::Sender<Vec<JoinHandle<()>>>,
    thread: thread::JoinHandle<()>,
}

impl LinksThread {
    fn spawn(cores: Vec<usize>) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<Vec<JoinHandle<()>>>());
        let thread = thread::Builder::new().name("links".into()).spawn(move || {
            let _ = system::pin(&cores);
            runtime.block_on(async {
                let tasks = stopped.await.unwrap_or_default();
                let all = async {
                    for task in tasks {
                        let _ = task.await;
                    }
                };
                let _ = tokio::time::timeout(STOP_TIMEOUT, all).await;
            });
            // A name may still be being resolved.
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, stop, thread })
    }
}

pub struct Supervisor {
    dialler: Arc<Dialler>,
    budget: Arc<SharedBudget>,
    cluster: Option<Arc<ClusterStatus>>,
    events: Option<EventSink>,
    cores: Vec<usize>,
    thread: Option<LinksThread>,
    /// All links of the broker, on whichever node they run.
    links: BTreeMap<Subject, Vec<Link>>,
    /// The last task of each link, by its id. The next waits for it, so that it cannot delete the next one's queue.
    tasks: BTreeMap<u64, JoinHandle<()>>,
    /// The vhosts that have a policy with an upstream.
    federating: BTreeSet<Name>,
    has_parameters: bool,
    /// What must be planned again.
    is_all_stale: bool,
    stale: BTreeSet<Subject>,
    /// Each visit to a reactor holds a clone, so the count tells whether the last ones are over.
    visits: Arc<()>,
    /// Call [`Supervisor::update`] when this is notified.
    pub wake: Arc<Notify>,
}

impl Supervisor {
    /// `cores` are those that the links' thread may use. All links together hold about `bytes_max` of messages at most.
    pub fn new(
        dialler: Dialler,
        cluster: Option<Arc<ClusterStatus>>,
        events: Option<EventSink>,
        cores: Vec<usize>,
        bytes_max: usize,
    ) -> Self {
        Self {
            dialler: Arc::new(dialler),
            budget: SharedBudget::new(bytes_max),
            cluster,
            events,
            cores,
            thread: None,
            links: BTreeMap::new(),
            tasks: BTreeMap::new(),
            federating: BTreeSet::new(),
            has_parameters: false,
            is_all_stale: true,
            stale: BTreeSet::new(),
            visits: Arc::default(),
            wake: Arc::default(),
        }
    }

    /// Whether there is a shovel or an upstream, so that changes of definitions should reach it without delay.
    pub fn is_in_use(&self) -> bool {
        self.has_parameters
    }

    /// How soon [`Supervisor::update`] must be called again, even if nothing has changed.
    pub fn tick(&self) -> Option<Duration> {
        let must_look = |subject: &Subject| self.cluster.is_some() || subject.kind == Kind::Queue;
        self.links.keys().any(must_look).then_some(TICK)
    }

    /// Takes each change that is applied to the catalog.
    pub fn follow(&mut self, change: &Change) {
        let (vhost, kind, name) = match change.definition() {
            Definition::Parameter(it) if settings::is_of_links(&it.component) => return self.mark_all_stale(),
            _ if !self.has_parameters || self.is_all_stale => return,
            Definition::Parameter(_) | Definition::Policy(_) | Definition::User(_) | Definition::Node(_) => {
                return self.mark_all_stale();
            }
            Definition::Exchange(it) => (&it.vhost, Kind::Exchange, &it.name),
            Definition::Binding(it) => (&it.vhost, Kind::Exchange, &it.source),
            Definition::Queue(it) => (&it.vhost, Kind::Queue, &it.name),
            _ => return,
        };
        if self.federating.contains(vhost) {
            self.stale.insert(Subject { vhost: vhost.clone(), kind, name: name.clone() });
            self.wake.notify_one();
        }
    }

    fn mark_all_stale(&mut self) {
        self.is_all_stale = true;
        self.wake.notify_one();
    }

    /// Starts and stops links. Returns the parameters of the shovels that have finished, for the caller to delete.
    pub fn update(&mut self, catalog: &Catalog) -> Vec<Arc<Parameter>> {
        self.plan_stale(catalog);
        self.tasks.retain(|_, task| !task.is_finished());
        let (mut links, mut finished) = (mem::take(&mut self.links), Vec::new());
        let is_ready = self.cluster.as_ref().is_none_or(|cluster| cluster.is_ready());
        for link in links.values_mut().flatten() {
            link.is_here = is_ready && self.is_for_this_node(link, catalog);
            if !link.is_here {
                link.stop(Ending::KeepQueue);
            }
            // One that has finished must not run again, if its node has lost its lease before it could delete it.
            if link.shared.is_finished.load(Relaxed) {
                finished.push(link.plan.parameter.clone());
            } else if link.is_here && link.stop.is_none() && !matches!(link.plan.work, Work::Paused(_)) {
                self.start(link);
            }
        }
        self.links = links;
        self.ask_queues();
        finished
    }

    fn plan_stale(&mut self, catalog: &Catalog) {
        let (mut stale, mut planners) = (mem::take(&mut self.stale), BTreeMap::new());
        if mem::take(&mut self.is_all_stale) {
            let parameters = catalog.parameters.values().filter(|it| settings::is_of_links(&it.component));
            let vhosts: BTreeSet<_> = parameters.map(|it| &it.vhost).collect();
            self.has_parameters = !vhosts.is_empty();
            let planner = |name: &Name| Some((name.clone(), Planner::new(catalog, catalog.vhost_named(name)?)));
            planners.extend(vhosts.into_iter().filter_map(planner));
            self.federating = planners.iter().filter(|(_, it)| it.is_federating()).map(|it| it.0.clone()).collect();
            stale.extend(self.links.keys().cloned().chain(planners.values().flat_map(Planner::subjects)));
        }
        for subject in stale {
            let plans = catalog.vhost_named(&subject.vhost).map(|vhost| {
                planners.entry(subject.vhost.clone()).or_insert_with(|| Planner::new(catalog, vhost)).plans(&subject)
            });
            self.replace(subject, plans.unwrap_or_default(), catalog);
        }
    }

    fn replace(&mut self, subject: Subject, plans: Vec<Plan>, catalog: &Catalog) {
        let mut old = self.links.remove(&subject).unwrap_or_default();
        let mut keep_or_make =
            |plan: Plan| match old.iter().position(|it| it.plan.id == plan.id && it.plan.is_same(&plan)) {
                Some(index) => old.swap_remove(index),
                None => {
                    if let Work::Paused(reason) = &plan.work {
                        let (link, vhost) = (&plan.transfer.login.label, subject.vhost.to_string());
                        tracing::warn!(link, vhost, reason, "a link is paused");
                    }
                    Link::new(plan)
                }
            };
        let links: Vec<_> = plans.into_iter().map(&mut keep_or_make).collect();
        for mut link in old {
            let heir = links.iter().find(|it| it.plan.inherits_queue(&link.plan));
            link.stop(if heir.is_some() { Ending::KeepQueue } else { Ending::DeleteQueue });
            if link.is_here && links.iter().all(|it| it.plan.id != link.plan.id) {
                self.events.iter().for_each(|sink| sink(events::removed(&link.plan)));
            }
        }
        if links.is_empty() {
            return;
        }
        if let Some(exchange) =
            catalog.exchange_named(&subject.vhost, &subject.name).filter(|_| subject.kind == Kind::Exchange)
        {
            let keys = exchange.outgoing.iter().map(|it| (it.key.clone(), it.arguments.clone()));
            let keys = Arc::new(keys.collect::<BindingKeys>());
            links.iter().for_each(|link| link.shared.set_bindings(keys.clone()));
        }
        self.links.insert(subject, links);
    }

    /// A federated queue's links run where it does. Each other link runs on the live node that scores highest for it.
    /// All nodes agree on that, and when one dies or returns, only its own links move.
    fn is_for_this_node(&self, link: &Link, catalog: &Catalog) -> bool {
        if let Work::Queue(_) = link.plan.work {
            return link.shared.is_queue_here.load(Relaxed);
        }
        let Some(cluster) = &self.cluster else { return true };
        let nodes = catalog.members.nodes.iter();
        let serving =
            nodes.filter(|node| node.is_alive && node.is_voter() && !node.is_drained && node.leaving.is_none());
        let best = serving.max_by_key(|node| xxh3_64_with_seed(node.name.as_bytes(), link.plan.id));
        best.is_some_and(|node| node.name == cluster.name)
    }

    fn start(&mut self, link: &mut Link) {
        let thread = match self.thread.take().map_or_else(|| LinksThread::spawn(self.cores.clone()), Ok) {
            Ok(thread) => self.thread.insert(thread),
            Err(error) => {
                link.shared.status().state = State::Failed(format!("cannot start a thread: {error}"));
                return;
            }
        };
        let (plan, shared, (stop, stopped)) = (link.plan.clone(), link.shared.clone(), oneshot::channel());
        let runner = Runner {
            plan,
            shared,
            dialler: self.dialler.clone(),
            budget: self.budget.clone(),
            on_finished: self.wake.clone(),
            events: self.events.clone(),
        };
        let previous = self.tasks.remove(&link.plan.id);
        let task = thread.runtime.spawn(async move {
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            runner.run(stopped).await;
        });
        self.tasks.insert(link.plan.id, task);
        link.stop = Some(stop);
    }

    /// Has the reactors tell the links of federated queues whether those are here, and want messages.
    fn ask_queues(&self) {
        if Arc::strong_count(&self.visits) > 1 {
            return;
        }
        let mut by_reactor = BTreeMap::<u16, Vec<(QueueKey, Arc<Shared>)>>::new();
        for link in self.links.values().flatten() {
            if let Work::Queue(it) = &link.plan.work {
                by_reactor.entry(it.address.reactor).or_default().push((it.address.key, link.shared.clone()));
            }
        }
        for (reactor, queues) in by_reactor {
            for part in queues.chunks(QUEUES_PER_VISIT).map(<[_]>::to_vec) {
                let visits = self.visits.clone();
                self.dialler.reactors[usize::from(reactor)].send_to_shard(ExternalCommand::Visit(Box::new(
                    move |shard| {
                        part.iter().for_each(|(key, shared)| shared.set_demand(report::wants_messages(shard, *key)));
                        drop(visits);
                    },
                )));
            }
        }
    }

    /// The links of this node.
    pub fn reports(&self) -> Vec<Report> {
        let here = self.links.values().flatten().filter(|link| link.is_here);
        here.map(|link| Report { plan: link.plan.clone(), status: link.shared.status().clone() }).collect()
    }

    /// Gives new connections to the link of this node that `is_chosen` picks. Returns whether there is one.
    pub fn restart(&mut self, is_chosen: impl Fn(&Plan) -> bool) -> bool {
        let chosen = self.links.values_mut().flatten().find(|link| link.is_here && is_chosen(&link.plan));
        self.wake.notify_one();
        chosen.map(|link| link.stop(Ending::KeepQueue)).is_some()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.links.clear();
        if let Some(LinksThread { stop, thread, .. }) = self.thread.take() {
            let _ = stop.send(mem::take(&mut self.tasks).into_values().collect());
            // A thread that panicked has already said why.
            let _ = thread.join();
        }
    }
}
