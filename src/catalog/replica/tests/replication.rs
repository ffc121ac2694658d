//! Which nodes the leader wants for the members of replicated queues.

use super::*;

const D: usize = 3;

fn quorum(name: &str, size: Option<i64>) -> Definition {
    let mut table = TableBuilder::default();
    table.put("x-queue-type", "quorum");
    size.into_iter().for_each(|size| _ = table.put("x-quorum-initial-group-size", Value::Int(size)));
    Definition::Queue(Queue::new(&vhost(), name.into(), DURABLE, None, table.view()).unwrap().into())
}

fn classic(name: &str) -> Definition {
    queue_with(name, DURABLE, None, &[])
}

fn mirror_policy(pattern: &str, definition: &mut TableBuilder) -> Definition {
    Definition::Policy(samples::policy("ha", Pattern::new(pattern).unwrap(), definition.view()).into())
}

fn mirror_all(pattern: &str) -> Definition {
    mirror_policy(pattern, TableBuilder::default().put("ha-mode", "all"))
}

fn mirror_on(nodes: &[&str]) -> Definition {
    let names = nodes.iter().map(|name| Value::from(*name));
    mirror_policy("", TableBuilder::default().put("ha-mode", "nodes").put_array("ha-params", names))
}

fn host_of(node: NodeNumber) -> usize {
    usize::from(node.0.get()) - 1
}

impl Net {
    fn replication(&self, name: &str) -> Option<Replication> {
        self.queue(self.leader, name).unwrap().replication().cloned()
    }

    fn wanted(&self, name: &str) -> Vec<usize> {
        self.replication(name).unwrap().wanted.into_iter().map(host_of).collect()
    }

    fn change(&mut self, name: &str, action: MemberAction, host: usize) -> Outcome {
        let change = MemberChange { queue: self.queue(self.leader, name).unwrap().id(), node: number(host), action };
        self.run(A, vec![DefinitionCommand::ChangeMembers(change)])
    }

    fn grow(&mut self) {
        let host = self.hosts.len();
        self.add_blank_host();
        let node = NewNode { name: name(host), address: address(host) };
        self.run(A, vec![DefinitionCommand::AddNode(node.into())]).unwrap();
        self.admit(host);
    }
}

#[test]
fn a_new_queue_has_first_members_also_on_a_node_that_is_down() {
    let mut net = Net::formed(3, false);
    net.hosts[C].is_up = false;
    let queues = [quorum("q", None), quorum("one", Some(1)), quorum("two", Some(2)), quorum("nine", Some(9))];
    net.put(B, queues.into_iter().chain([classic("classic"), delayed("later")])).unwrap();

    let row = net.replication("q").unwrap();
    assert_eq!(row.first_members, [B, A, C].map(|host| (number(host), net.hosts[host].member)));
    assert!(row.size == 3 && !row.began_unreplicated && !net.queue(B, "q").unwrap().is_local());
    assert_eq!((net.wanted("q"), net.wanted("two"), net.wanted("nine")), (vec![A, B, C], vec![A, B], vec![A, B, C]));
    assert!(net.replication("one").is_none() && net.replication("classic").is_none());
    let catalog = &net.hosts[A].catalog;
    let delay_queue = catalog.exchange_named(b"/", b"later").unwrap().delay_queue.unwrap();
    assert_eq!(catalog.queues.get(delay_queue.key).unwrap().replication().unwrap().wanted.len(), 3);
    net.check_copies(B);
}

#[test]
fn queues_that_are_short_of_members_get_them_as_the_cluster_grows() {
    let mut net = Net::formed(1, false);
    let many = (0..20).map(|number| quorum(&format!("q{number}"), None));
    net.put(A, many.chain([quorum("one", Some(1)), quorum("five", Some(5))])).unwrap();
    assert!(net.queue(A, "q19").unwrap().is_local());
    (0..3).for_each(|_| net.grow());

    assert_eq!((net.wanted("q19"), net.wanted("five")), (vec![A, B, C], vec![A, B, C, D]));
    assert!(net.replication("one").is_none() && net.replication("q0").unwrap().first_members.is_empty());
    assert!(net.queue(A, "q0").unwrap().is_first_copy_here() && !net.queue(B, "q0").unwrap().is_first_copy_here());
    net.run(A, vec![DefinitionCommand::EndFirstCopy(net.queue(A, "q0").unwrap().id())]).unwrap();
    let stored = load_in_cluster(&listed(&net.hosts[A].rows), 1, "a").unwrap();
    assert_eq!(stored_queues(&stored).len(), 21);
    (A..=D).for_each(|host| net.check_copies(host));
}

#[test]
fn a_policy_mirrors_durable_classic_queues_and_leaves_one_member_when_it_goes() {
    let mut net = Net::formed(3, false);
    let others = (0..20).map(|number| classic(&format!("a{number}")));
    let transient = queue_with("m-transient", Flags::default(), None, &[]);
    net.put(B, others.chain([classic("m-old"), transient, exclusive("m-exclusive", B)])).unwrap();
    net.put(A, [mirror_all("^m-"), classic("m-new")]).unwrap();
    assert_eq!((net.wanted("m-old"), net.wanted("m-new")), (vec![A, B, C], vec![A, B, C]));
    assert!(net.replication("m-old").unwrap().began_unreplicated);
    assert!(["a8", "m-transient", "m-exclusive"].iter().all(|name| net.replication(name).is_none()));
    assert_eq!(net.change("m-old", MemberAction::Remove, C).unwrap_err().kind, RefusalKind::Conflict);

    let exactly =
        |count| mirror_policy("^m-", TableBuilder::default().put("ha-mode", "exactly").put("ha-params", count));
    net.put(A, [exactly(Value::Int(2))]).unwrap();
    assert!(net.wanted("m-old").len() == 2 && net.wanted("m-old").contains(&B));
    assert!(net.put(A, [exactly("two".into())]).unwrap_err().error.reason.contains("ha-params"));
    net.put(A, [mirror_all("new")]).unwrap();
    assert_eq!((net.wanted("m-old"), net.wanted("m-new")), (vec![B], vec![A, B, C]));
    net.run(A, vec![DefinitionCommand::Delete(mirror_all("another pattern"))]).unwrap();
    assert_eq!(net.wanted("m-new"), [A]);
    net.check_copies(C);
}

#[test]
fn a_policy_that_names_nodes_keeps_queues_on_them() {
    let mut net = Net::formed(3, false);
    net.put(A, [classic("old"), mirror_on(&["leveret@b", "rabbit@c", "nobody"]), classic("new")]).unwrap();
    assert_eq!((net.wanted("old"), net.wanted("new")), (vec![B, C], vec![B, C]));
    net.put(A, [mirror_on(&["c"]), classic("single")]).unwrap();
    assert!(net.queue(C, "single").unwrap().is_local() && net.wanted("old") == [C]);
    net.put(A, [mirror_on(&["nobody"]), classic("anywhere")]).unwrap();
    assert!(net.queue(A, "anywhere").unwrap().is_local() && net.wanted("old") == [C]);
}

#[test]
fn an_operator_changes_the_number_that_a_queue_wants() {
    let mut net = Net::formed(3, false);
    net.put(A, [quorum("q", None), quorum("one", Some(1))]).unwrap();
    assert_eq!(net.change("one", MemberAction::Remove, A).unwrap_err().kind, RefusalKind::Conflict);
    net.change("one", MemberAction::Add, C).unwrap();
    net.hosts[C].is_up = false;
    assert!(net.change("q", MemberAction::Remove, B).unwrap_err().error.reason.contains("majority"));
    net.change("q", MemberAction::Remove, C).unwrap();
    (0..2).for_each(|_| _ = net.change("q", MemberAction::Lead, B).unwrap());
    net.grow();
    assert_eq!((net.wanted("q"), net.wanted("one")), (vec![A, B], vec![A, C]));
    assert_eq!(net.replication("q").unwrap().leader_request, Some(LeaderRequest { node: number(B), serial: 2 }));

    // The node that was down learns all that from a snapshot.
    net.hosts[C].is_up = true;
    net.send_snapshot(C);
    net.settle();
    assert_eq!(net.queue(C, "q").unwrap().replication(), net.replication("q").as_ref());
    net.check_copies(C);
}

#[test]
fn a_node_is_replaced_in_its_queues_and_removed_only_when_it_says_so() {
    let mut net = Net::formed(4, false);
    net.put(C, [quorum("q", None)]).unwrap();
    let remove = |force| vec![DefinitionCommand::RemoveNode { name: name(C), force }];
    net.run(A, remove(false)).unwrap();
    assert!(net.wanted("q") == [A, B, D] && net.row(C).leaving == Some(Leaving::Waiting));
    net.put(A, [quorum("new", Some(5))]).unwrap();
    assert_eq!(net.wanted("new"), [A, B, D]);
    net.hosts[C].is_up = false;
    net.run(A, vec![DefinitionCommand::RemoveDownNode(name(C))]).unwrap();
    assert!(net.members().node(number(C)).is_none() && net.wanted("q") == [A, B, D]);
    net.check_copies(B);
}
