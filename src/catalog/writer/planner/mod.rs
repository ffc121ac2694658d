//! Checks commands, and works out the changes that follow from each.
//!
//! One command can have many consequences: deleting a vhost deletes its queues, and each queue its bindings. So that no
//! step takes long, they are not listed in advance. The work that remains is a stack of [`Task`]s, and each step takes
//! the top one, looks at the catalog as it is by then, and yields at most one change. A delete that finds something
//! depending on its object puts itself back, with the delete of that dependant above it.

mod members;
mod nodes;
mod shards;

use std::ops::Bound;
use std::sync::Arc;

pub use self::members::{MembersTask, takes_members};
pub use self::nodes::{NodeTask, first_exclusive_queue};
pub use self::shards::{ShardTask, asks_for_shards};
use super::command::{DefinitionCommand, Expected, Refusal, RefusalKind};
use super::homes::Homes;
use super::queue_allocator::{QueueAllocator, ReactorChoice};
use super::working_copy::{ExclusiveQueues, WorkingCopy};
use crate::amqp::{Exception, Name, ReplyCode};
use crate::catalog::apply::CHANGE_COST;
use crate::catalog::bindings::Bindings;
use crate::catalog::definition::Placement;
use crate::catalog::{
    Binding, Catalog, Change, Definition, Exchange, Flags, Locator, Queue, QueueType, User, Vhost, VhostRecord,
};
use crate::ids::{NodeNumber, QueueId};
use crate::routing::ExchangeType;

pub enum Task {
    Run(DefinitionCommand),
    Shards(ShardTask),
    Node(NodeTask),
    Members(MembersTask),
    /// Deletes a user's permissions in the vhosts from this name on, and then the user.
    DeleteUser(Arc<User>, Bound<Name>),
}

impl Task {
    /// About how many steps of a turn's budget it takes.
    pub fn cost(&self, catalog: &Catalog) -> usize {
        match self {
            Self::Run(DefinitionCommand::Put(definition) | DefinitionCommand::Delete(definition)) => {
                catalog.cost_of(definition)
            }
            Self::Shards(ShardTask::Exchange(vhost, _) | ShardTask::NewVotersAfter(vhost, _))
            | Self::Members(MembersTask::ReviewMatching { vhost, .. }) => catalog.cost_in_vhost(vhost),
            _ => CHANGE_COST,
        }
    }
}

/// All that one step needs.
pub struct Planner<'a> {
    catalog: &'a Catalog,
    exclusive_queues: &'a ExclusiveQueues,
    allocator: &'a mut QueueAllocator,
    tasks: &'a mut Vec<Task>,
    pub declarer: Option<u16>,
    /// Durable auto-delete exchanges stay, so that deleting transient queues needs no write.
    pub avoids_disk: bool,
    /// It is set on a cluster's leader.
    pub cluster: Option<InCluster<'a>>,
}

pub struct InCluster<'a> {
    pub homes: &'a mut Homes,
    /// The node that asks. For a job of the leader's own, that is the leader.
    pub origin: NodeNumber,
    /// The step sets it if its change has a new queue, since each node chooses that queue's reactor for itself.
    pub reactor_choice: &'a mut ReactorChoice,
}

type Next = Result<Option<Change>, Refusal>;

fn refuse(reason: String) -> Next {
    Err(ReplyCode::PreconditionFailed.because(reason).into())
}

/// Refuses the job unless the catalog is as it expects.
fn expect(catalog: &Catalog, expected: &Expected) -> Next {
    let (noun, name, holds) = match expected {
        Expected::User(name, user) => ("user", name, catalog.users.get(name) == user.as_ref()),
        Expected::Vhost(name, vhost) => {
            ("vhost", name, catalog.vhost_named(name).map(|it| &it.definition) == vhost.as_ref())
        }
    };
    if holds { Ok(None) } else { unexpected(format!("{noun} '{name}' was changed by somebody else meanwhile")) }
}

fn unexpected(reason: String) -> Next {
    Err(Refusal::new(RefusalKind::Expectation, ReplyCode::PreconditionFailed.because(reason)))
}

fn check_queue_limit(vhost: &VhostRecord, queue: &Queue) -> Result<(), Exception> {
    let reached = vhost.definition.max_queues.filter(|limit| (0..=vhost.queues.len() as i64).contains(limit));
    reached.map_or(Ok(()), |limit| {
        let reason = format!("cannot declare {queue}: the vhost's queue limit ({limit}) is reached");
        Err(ReplyCode::PreconditionFailed.because(reason))
    })
}

impl<'a> Planner<'a> {
    pub fn new(copy: &'a mut WorkingCopy, tasks: &'a mut Vec<Task>) -> Self {
        let WorkingCopy { catalog, exclusive_queues, allocator } = copy;
        Self { catalog, exclusive_queues, allocator, tasks, declarer: None, avoids_disk: false, cluster: None }
    }

    /// Carries out one task, which may push others. The caller applies the change before the next step.
    pub fn step(mut self, task: Task) -> Next {
        match task {
            Task::Run(DefinitionCommand::Put(definition)) => return self.put(definition),
            Task::Run(DefinitionCommand::Delete(definition)) => return Ok(self.delete(definition)),
            Task::Run(DefinitionCommand::DeleteUnused(exchange)) => {
                if self
                    .catalog
                    .exchange_named(&exchange.vhost, &exchange.name)
                    .is_some_and(|it| !it.outgoing.is_empty())
                {
                    return refuse(format!("{exchange} in use"));
                }
                self.then(DefinitionCommand::Delete(Definition::Exchange(exchange)));
            }
            Task::Run(
                DefinitionCommand::DeleteExclusiveQueues(owner)
                | DefinitionCommand::DeleteExclusiveQueuesWithoutDisk(owner),
            ) => {
                let first = self.exclusive_queues.range((owner, Name::default(), Name::default())..).next();
                let first =
                    first.filter(|first| first.0 == owner).and_then(|it| self.catalog.queue_named(&it.1, &it.2));
                if let Some(queue) = first {
                    self.then(DefinitionCommand::DeleteExclusiveQueues(owner));
                    self.then(DefinitionCommand::Delete(Definition::Queue(queue.definition.clone())));
                }
            }
            Task::Run(DefinitionCommand::Expect(expected)) => return expect(self.catalog, &expected),
            Task::Run(DefinitionCommand::ExpectNoUsers) if self.catalog.users.is_empty() => {}
            Task::Run(DefinitionCommand::ExpectNoUsers) => return unexpected("there is a user already".into()),
            Task::Run(DefinitionCommand::AddNode(node)) => return self.add_node(&node),
            Task::Run(DefinitionCommand::DrainNode(name)) => return self.drain_node(&name),
            Task::Run(DefinitionCommand::RemoveNode { name, force }) => return self.remove_node(&name, force),
            Task::Run(DefinitionCommand::RemoveDownNode(name)) => return self.remove_down_node(&name),
            Task::Run(DefinitionCommand::ChangeMembers(change)) => return self.change_members(change),
            Task::Run(DefinitionCommand::EndFirstCopy(queue)) => return Ok(self.end_first_copy(queue)),
            Task::Run(DefinitionCommand::Register(registration)) => return self.register(*registration),
            Task::Run(DefinitionCommand::Leave) => return self.leave(),
            Task::Shards(task) => return self.step_shards(task),
            Task::Node(task) => return self.step_node(task),
            Task::Members(task) => return self.step_members(task),
            Task::DeleteUser(user, from) => return Ok(self.delete_user(user, from)),
        }
        Ok(None)
    }

    /// Runs a command after this step's change, and before the tasks that were pushed earlier.
    fn then(&mut self, command: DefinitionCommand) {
        self.tasks.push(Task::Run(command));
    }

    fn vhost(&self, name: &Name) -> Result<&'a VhostRecord, Exception> {
        self.catalog.vhost_named(name).ok_or_else(|| ReplyCode::NotFound.because(format!("no vhost '{name}'")))
    }

    fn user(&self, name: &Name) -> Result<&'a Arc<User>, Exception> {
        self.catalog.users.get(name).ok_or_else(|| ReplyCode::NotFound.because(format!("no user '{name}'")))
    }

    fn put(&mut self, mut definition: Definition) -> Next {
        let vhost = definition.vhost().map(|name| self.vhost(name)).transpose()?;
        let mut locator = None;
        match (&mut definition, vhost) {
            // A vhost or a user that is replaced keeps its counters, since its connections stay open.
            (Definition::Vhost(vhost), _) => {
                let vhost = Arc::make_mut(vhost);
                if let Some(current) = self.catalog.vhost_named(&vhost.name).map(|it| &it.definition) {
                    (vhost.id, vhost.connections) = (current.id, current.connections.clone());
                } else {
                    vhost.id = self.new_id()?;
                    let exchanges = Exchange::built_in(&vhost.name).rev().map(|it| Definition::Exchange(Arc::new(it)));
                    self.tasks.extend(exchanges.map(|exchange| Task::Run(DefinitionCommand::Put(exchange))));
                }
            }
            (Definition::User(user), _) => {
                let user = Arc::make_mut(user);
                if let Some(current) = self.catalog.users.get(&user.name) {
                    user.id = current.id;
                    (user.connections, user.channels) = (current.connections.clone(), current.channels.clone());
                } else {
                    user.id = self.new_id()?;
                }
            }
            (Definition::Permission(permission), _) => drop(self.user(&permission.user)?),
            (Definition::TopicPermission(permission), _) => drop(self.user(&permission.user)?),
            (Definition::Policy(policy), Some(vhost)) => {
                if let Some(mistake) = policy.mistakes().into_iter().next() {
                    return refuse(mistake);
                }
                if vhost.policies.get(&(policy.is_operator, policy.name.clone())) == Some(policy) {
                    return Ok(None);
                }
                if !self.catalog.members.nodes.is_empty()
                    && let Err(mistake) = policy.check_mirroring()
                {
                    return refuse(mistake);
                }
                self.review_mirrors(vhost, policy);
                self.review_shards(vhost, policy);
            }
            (Definition::Exchange(exchange), _) => {
                if let Some(current) = self.catalog.exchange_named(&exchange.vhost, &exchange.name) {
                    return Ok(exchange.check_same(&current.definition).map(|()| None)?);
                }
                self.tasks.push(Task::Shards(ShardTask::Exchange(exchange.vhost.clone(), exchange.name.clone())));
            }
            (Definition::Queue(queue), Some(vhost)) => {
                if let Some(current) = self.catalog.queue_named(&queue.vhost, &queue.name) {
                    return Ok(queue.check_same(&current.definition).map(|()| None)?);
                }
                check_queue_limit(vhost, queue)?;
                locator = vhost.settings(queue).locator;
            }
            (Definition::Binding(binding), Some(vhost)) => {
                self.check_binding(vhost, binding)?;
                if self.catalog.has_binding(binding) {
                    return Ok(None);
                }
                self.catalog.share_names(binding);
            }
            _ => {}
        }
        if let Some(queue) = definition.queue() {
            let home = self.choose_home(queue, locator)?;
            self.place(&mut definition, home, ReactorChoice::By(locator.unwrap_or_default()))?;
        }
        Ok(Some(Change::Put(definition)))
    }

    /// A single node gives vhosts and users no id.
    fn new_id(&mut self) -> Result<Option<u64>, Exception> {
        self.cluster.as_mut().map(|cluster| cluster.homes.new_id()).transpose()
    }

    fn choose_home(&mut self, queue: &Queue, locator: Option<Locator>) -> Result<Option<NodeNumber>, Exception> {
        let Some(InCluster { homes, origin, .. }) = &mut self.cluster else { return Ok(None) };
        match queue.owner {
            None => Ok(Some(homes.choose(locator, *origin, &self.catalog.members, self.allocator))),
            Some(owner) if owner.node() == Some(*origin) => Ok(Some(*origin)),
            // No death would ever delete it.
            Some(_) => Err(ReplyCode::InternalError.because(format!("the owner of {queue} is not on its node"))),
        }
    }

    /// Gives the definition's new queue its id, and in a cluster its home and its members.
    fn place(
        &mut self,
        definition: &mut Definition,
        home: Option<NodeNumber>,
        choice: ReactorChoice,
    ) -> Result<(), Exception> {
        definition.place_queue(match &mut self.cluster {
            None => self.allocator.place(choice, self.declarer),
            Some(cluster) => {
                *cluster.reactor_choice = choice;
                Placement::in_transit(QueueId(cluster.homes.new_id()?), home)
            }
        });
        if self.cluster.is_some() {
            // A shard's name says which node it is for.
            self.replicate_new(definition, !matches!(choice, ReactorChoice::Fixed(_)));
        }
        Ok(())
    }

    fn check_binding(&self, vhost: &VhostRecord, binding: &Binding) -> Result<(), Exception> {
        let source = self.catalog.exchange_named(&binding.vhost, &binding.source);
        let source = &source.ok_or_else(|| vhost.definition.missing("exchange", &binding.source))?.definition;
        match binding.to_exchange {
            true if !vhost.exchanges.contains_key(&binding.destination) => {
                Err(vhost.definition.missing("exchange", &binding.destination))
            }
            false if !vhost.queues.contains_key(&binding.destination) => {
                Err(vhost.definition.missing("queue", &binding.destination))
            }
            _ if source.kind == ExchangeType::LocalRandom && !self.leads_to_classic_queue(binding) => {
                let reason = format!("invalid binding on {source}: its destination must be a classic queue");
                Err(ReplyCode::PreconditionFailed.because(reason))
            }
            _ => (source.kind.check_binding(&binding.key, binding.arguments.view())).map_err(|cause| {
                ReplyCode::PreconditionFailed.because(format!("invalid binding on {source}: {cause}"))
            }),
        }
    }

    fn leads_to_classic_queue(&self, binding: &Binding) -> bool {
        let queue = self.catalog.queue_named(&binding.vhost, &binding.destination).filter(|_| !binding.to_exchange);
        queue.is_some_and(|queue| queue.definition.kind == QueueType::Classic)
    }

    /// It yields no change if there is nothing to delete, or if something else must be deleted first.
    fn delete(&mut self, definition: Definition) -> Option<Change> {
        let catalog = self.catalog;
        let first_binding = |bindings: &Bindings| bindings.iter().next().cloned().map(Definition::Binding);
        let (current, dependant) = match &definition {
            Definition::Vhost(vhost) => {
                let record = catalog.vhost_named(&vhost.name)?;
                (Definition::Vhost(record.definition.clone()), self.first_in_vhost(record))
            }
            Definition::User(user) => {
                let user = catalog.users.get(&user.name)?;
                return self.delete_user(user.clone(), Bound::Unbounded);
            }
            Definition::Exchange(exchange) => {
                let record = catalog.exchange_named(&exchange.vhost, &exchange.name)?;
                let binding = first_binding(&record.outgoing).or_else(|| first_binding(&record.incoming));
                (Definition::Exchange(record.definition.clone()), binding)
            }
            Definition::Queue(queue) => {
                let record = catalog
                    .queue_named(&queue.vhost, &queue.name)
                    .filter(|it| queue.placement.is_some_and(|placement| placement.id == it.definition.id()))?;
                (Definition::Queue(record.definition.clone()), first_binding(&record.incoming))
            }
            Definition::Binding(binding) => {
                let source = catalog
                    .exchange_named(&binding.vhost, &binding.source)
                    .filter(|it| it.outgoing.contains(binding))?;
                let Flags { auto_delete, durable, .. } = source.definition.flags;
                if auto_delete && source.outgoing.len() == 1 && !(durable && self.avoids_disk) {
                    self.then(DefinitionCommand::Delete(Definition::Exchange(source.definition.clone())));
                }
                (definition.clone(), None)
            }
            Definition::Policy(policy) => {
                let vhost = catalog.vhost_named(&policy.vhost)?;
                self.review_mirrors(vhost, policy);
                self.review_shards(vhost, policy);
                (definition.clone(), None)
            }
            Definition::Parameter(link) if link.grant.is_some() => {
                let current = catalog.parameters.get(&link.key()).filter(|current| *current == link)?;
                (Definition::Parameter(current.clone()), None)
            }
            Definition::Permission(_) | Definition::TopicPermission(_) | Definition::Parameter(_) => {
                (definition.clone(), None)
            }
            Definition::Node(_) | Definition::Cluster(_) => (definition.clone(), None),
        };
        let Some(dependant) = dependant else { return Some(Change::Delete(current)) };
        self.then(DefinitionCommand::Delete(current));
        self.then(DefinitionCommand::Delete(dependant));
        None
    }

    /// The next definition to delete from a vhost. Permissions go first, so that its clients can do nothing more there.
    fn first_in_vhost(&self, vhost: &VhostRecord) -> Option<Definition> {
        let (catalog, Vhost { name, .. }) = (self.catalog, &*vhost.definition);
        let queue = || Some(catalog.queues.get(vhost.queues.values().next()?.key)?.definition.clone());
        let exchange = || Some(catalog.exchange(*vhost.exchanges.values().next()?)?.definition.clone());
        let topic_permission = || vhost.topic_permissions.values().next()?.values().next().cloned();
        let parameters = catalog.parameters.range((name.clone(), Name::default(), Name::default())..);
        (vhost.permissions.values().next().cloned().map(Definition::Permission))
            .or_else(|| topic_permission().map(Definition::TopicPermission))
            .or_else(|| queue().map(Definition::Queue))
            .or_else(|| exchange().map(Definition::Exchange))
            .or_else(|| vhost.policies.values().next().cloned().map(Definition::Policy))
            .or_else(|| {
                parameters.map(|(_, it)| it.clone()).next().filter(|it| it.vhost == *name).map(Definition::Parameter)
            })
    }

    /// Looks at the next vhost, and deletes one of the user's permissions there. After the last, the user goes.
    fn delete_user(&mut self, user: Arc<User>, from: Bound<Name>) -> Option<Change> {
        let Some((name, key)) = self.catalog.vhost_keys.range((from.clone(), Bound::Unbounded)).next() else {
            return Some(Change::Delete(Definition::User(user)));
        };
        let vhost = self.catalog.vhost(*key).expect("a name and its vhost go together");
        let for_topic = || vhost.topic_permissions.get(&user.name)?.values().next().cloned();
        let permission = (vhost.permissions.get(&user.name).cloned().map(Definition::Permission))
            .or_else(|| for_topic().map(Definition::TopicPermission));
        self.tasks
            .push(Task::DeleteUser(user, if permission.is_some() { from } else { Bound::Excluded(name.clone()) }));
        permission.map(Change::Delete)
    }
}
