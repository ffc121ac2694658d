//! The Hello, in which a node says who it is at the start of each link, and the rules by which the other refuses it.

use std::num::{NonZeroU16, NonZeroU64, NonZeroU128};
use std::sync::Arc;

use super::frame::{self, LinkKind, Violation};
use super::status::{ClusterStatus, Identity, PeerState, Standing, View};
use crate::amqp::{Put, Reader};
use crate::catalog::is_node_name;
use crate::ids::{ClusterId, MemberId, NodeNumber, ProcessId};

/// In the order of their numbers on the wire, like the next two.
const KINDS: [LinkKind; 6] = [
    LinkKind::Probe,
    LinkKind::Control,
    LinkKind::Catalog,
    LinkKind::Data,
    LinkKind::Management,
    LinkKind::Replication,
];
const STANDINGS: [Standing; 5] =
    [Standing::Blank, Standing::Single, Standing::Orphan, Standing::Member, Standing::Joining];
const REASONS: [RefuseReason; 6] = {
    use RefuseReason::*;
    [SameName, OtherCluster, NameInUse, Removed, Forgotten, NotYet]
};

#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub kind: LinkKind,
    /// The sender's, like all that follows.
    pub name: Arc<str>,
    pub address: Arc<str>,
    pub identity: Identity,
    pub process: ProcessId,
    /// It rises with each dial of the opener's process. The acceptor repeats it.
    pub serial: u64,
    /// The reactor that has the sender's end of the link. It is 0 on all but data and replication links, like the next.
    pub reactor: u16,
    /// The reactor that has the receiver's end.
    pub other_reactor: u16,
    pub reactors: u16,
    /// The index that a member has stored.
    pub applied: u64,
    /// The names of the cluster's nodes, or those of `--peers` while the sender has no rows of nodes. They are sorted.
    pub names: Vec<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefuseReason {
    SameName = 1,
    OtherCluster = 2,
    NameInUse = 3,
    Removed = 4,
    Forgotten = 5,
    NotYet = 6,
}

/// The answer to a Hello that is not accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Refuse {
    pub reason: RefuseReason,
    pub text: String,
}

fn read_text<'a>(reader: &mut Reader<'a>) -> Result<&'a str, Violation> {
    // It goes into the log, where a line break could forge an entry.
    let text = str::from_utf8(reader.short_str()?).ok().filter(|text| !text.contains(char::is_control));
    text.ok_or_else(|| "a text is not printable UTF-8".into())
}

fn read_name(reader: &mut Reader<'_>) -> Result<Arc<str>, Violation> {
    let name = read_text(reader)?;
    if is_node_name(name) { Ok(name.into()) } else { Err("a Hello has an invalid name".into()) }
}

impl Hello {
    /// This node's Hello, for a link between the first reactors. `listed` has the names of `--peers`.
    pub fn own(status: &ClusterStatus, view: &View, listed: &[Arc<str>], kind: LinkKind, serial: u64) -> Self {
        let mut names: Vec<_> = view.nodes.iter().map(|node| node.name.clone()).collect();
        if names.is_empty() {
            names = listed.to_vec();
        }
        names.sort();
        Self {
            kind,
            name: status.name.clone(),
            address: status.address.clone(),
            identity: view.identity,
            process: status.process,
            serial,
            reactor: 0,
            other_reactor: 0,
            reactors: status.reactors,
            applied: if view.identity.standing == Standing::Member { view.stored_index } else { 0 },
            names,
        }
    }

    /// Appends the whole frame.
    pub fn write(&self, out: &mut Vec<u8>) {
        let Identity { standing, cluster, former_cluster, number, member, epoch } = self.identity;
        frame::write(out, frame::HELLO, |out| {
            out.put_u8(self.kind as u8);
            out.put_short_str(self.name.as_bytes());
            out.put_short_str(self.address.as_bytes());
            out.put_u8(STANDINGS.iter().position(|it| *it == standing).expect("all are listed") as u8);
            for id in [cluster, former_cluster] {
                out.extend_from_slice(&id.map_or(0, |id| id.0.get()).to_be_bytes());
            }
            out.put_u16(number.map_or(0, |number| number.0.get()));
            for field in [member.map_or(0, |id| id.0.get()), self.process.0.get(), epoch, self.serial] {
                out.put_u64(field);
            }
            [self.reactor, self.other_reactor, self.reactors].into_iter().for_each(|field| out.put_u16(field));
            out.put_u64(self.applied);
            out.put_u16(self.names.len() as u16);
            self.names.iter().for_each(|name| out.put_short_str(name.as_bytes()));
        });
    }

    pub fn parse(fields: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader::new(fields);
        let kind = *KINDS.get(usize::from(reader.u8()?)).ok_or("a Hello has an unknown kind of link")?;
        let (name, address) = (read_name(&mut reader)?, read_text(&mut reader)?.into());
        let standing = *STANDINGS.get(usize::from(reader.u8()?)).ok_or("a Hello has an unknown standing")?;
        let cluster = NonZeroU128::new(u128::from_be_bytes(reader.array()?)).map(ClusterId);
        let former_cluster = NonZeroU128::new(u128::from_be_bytes(reader.array()?)).map(ClusterId);
        let number = NonZeroU16::new(reader.u16()?).map(NodeNumber);
        let member = NonZeroU64::new(reader.u64()?).map(MemberId);
        let process = ProcessId(NonZeroU64::new(reader.u64()?).ok_or("a Hello has no process id")?);
        let hello = Self {
            kind,
            name,
            address,
            identity: Identity { standing, cluster, former_cluster, number, member, epoch: reader.u64()? },
            process,
            serial: reader.u64()?,
            reactor: reader.u16()?,
            other_reactor: reader.u16()?,
            reactors: reader.u16()?,
            applied: reader.u64()?,
            names: (0..reader.u16()?).map(|_| read_name(&mut reader)).collect::<Result<_, _>>()?,
        };
        reader.finish()?;
        hello.check_form()?;
        Ok(hello)
    }

    fn check_form(&self) -> Result<(), Violation> {
        let ids = (self.identity.cluster.is_some(), self.identity.member.is_some());
        let expected_ids = match self.identity.standing {
            Standing::Blank | Standing::Single => (false, false),
            Standing::Orphan => (true, false),
            Standing::Member | Standing::Joining => (true, true),
        };
        if ids != expected_ids {
            Err("a Hello's ids do not fit its standing".into())
        } else if self.reactor >= self.reactors
            || (!matches!(self.kind, LinkKind::Data | LinkKind::Replication)
                && (self.reactor, self.other_reactor) != (0, 0))
        {
            Err("a Hello names a wrong reactor".into())
        } else if !self.names.is_sorted_by(|a, b| a < b) {
            Err("a Hello's names are not sorted".into())
        } else {
            Ok(())
        }
    }

    /// Applies the rules of the node that has this name and view. The peer thread adds those that are about reactors.
    pub fn check(&self, own_name: &str, view: &View) -> Result<(), Refuse> {
        let Self { name, identity, .. } = self;
        let is_probe = self.kind == LinkKind::Probe;
        let is_same_cluster = identity.cluster.is_some() && identity.cluster == view.identity.cluster;
        let is_name_in_use = view.peer_named(name).is_some_and(|peer| {
            peer.state == PeerState::Up && peer.has_control_link && peer.process.is_some_and(|it| it != self.process)
        });
        let is_removed = view.cluster.as_ref().zip(identity.number).is_some_and(|(row, it)| row.removed.contains(&it));
        let (reason, text) = if **name == *own_name {
            (RefuseReason::SameName, format!("both nodes are named {name}"))
        } else if !is_probe && view.identity.cluster.is_none() {
            (RefuseReason::NotYet, format!("{own_name} has not joined a cluster yet"))
        } else if !is_probe && !is_same_cluster {
            (RefuseReason::OtherCluster, format!("{name} and {own_name} are not in the same cluster"))
        } else if !is_probe && is_name_in_use {
            (RefuseReason::NameInUse, format!("another process is running as {name}"))
        } else if is_same_cluster && is_removed {
            (RefuseReason::Removed, format!("{name} has been removed from the cluster"))
        } else if is_same_cluster && self.has_forgotten(view) {
            (RefuseReason::Forgotten, format!("the data directory of {name} is an old copy, or has been replaced"))
        } else {
            return Ok(());
        };
        Err(Refuse { reason, text })
    }

    /// Whether the rows show that the sender must not use its member id.
    fn has_forgotten(&self, view: &View) -> bool {
        let Identity { standing, member: Some(member), epoch, .. } = self.identity else { return false };
        if let Some(row) = view.nodes.iter().find(|node| node.member == Some(member)) {
            let is_other_process = row.process.is_some_and(|process| process != self.process);
            // A node that has not opened its directory yet does not know its epoch.
            return epoch != 0 && (row.epoch > epoch || (row.epoch == epoch && is_other_process));
        }
        // Rows that are older than the sender's, or that have not been loaded yet, prove nothing.
        // A sender that is still applying its first snapshot gives the index 0, though its rows may be of any later one.
        let has_newer_rows = !view.nodes.is_empty() && (1..=view.stored_index).contains(&self.applied);
        let are_members = standing == Standing::Member && view.identity.standing == Standing::Member;
        are_members && has_newer_rows && view.nodes.iter().all(|node| node.replaces != Some(member))
    }
}

impl Refuse {
    /// Appends the whole frame.
    pub fn write(&self, out: &mut Vec<u8>) {
        frame::write(out, frame::REFUSE, |out| {
            out.put_u8(self.reason as u8);
            out.put_short_str(self.text.as_bytes());
        });
    }

    pub fn parse(fields: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader::new(fields);
        let number = reader.u8()?;
        let reason = REASONS.into_iter().find(|it| *it as u8 == number).ok_or("a Refuse has an unknown reason")?;
        let text = read_text(&mut reader)?.into();
        reader.finish()?;
        Ok(Self { reason, text })
    }
}

#[cfg(test)]
pub mod samples {
    use super::*;
    use crate::catalog::{Cluster, Node, Role};
    use crate::cluster::PeerView;
    use crate::time::Time;

    /// A process of the node whose number and member id are the place of its one letter in the alphabet.
    pub fn status(name: &str, process: u64) -> Arc<ClusterStatus> {
        let process = ProcessId(process.try_into().unwrap());
        let status = ClusterStatus::new(name.into(), "host:1".into(), process, 2, Box::new(|| Time(0)));
        status.set_view(Arc::new(view(name)));
        Arc::new(status)
    }

    pub fn hello(name: &str, process: u64, kind: LinkKind) -> Hello {
        Hello::own(&status(name, process), &view(name), &[], kind, 1)
    }

    /// What that node knows of the cluster of `a` and `b`. Both have registered in epoch 5, and are up as process 1.
    pub fn view(name: &str) -> View {
        let process = Some(ProcessId(NonZeroU64::MIN));
        let number = |name: &str| NodeNumber(u16::from(name.as_bytes()[0] - b'a' + 1).try_into().unwrap());
        let member = |name: &str| Some(MemberId(number(name).0.into()));
        let node = |name: &str| Node {
            name: name.into(),
            number: number(name),
            address: "host:1".into(),
            label: name.into(),
            member: member(name),
            role: Role::Voter,
            replaces: None,
            awaits_shards: false,
            incarnation: 1,
            process,
            epoch: 5,
            is_alive: true,
            is_drained: false,
            leaving: None,
            reactors: 2,
            definitions_limit: None,
            version: 1,
        };
        let peer = |name: &str| PeerView {
            name: name.into(),
            addresses: Vec::new(),
            number: Some(number(name)),
            state: PeerState::Up,
            process,
            reactors: Some(2),
            has_control_link: false,
            is_ready: true,
            has_memory_alarm: false,
            has_disk_alarm: false,
            applied: 10,
            round_trip: None,
        };
        let removed = vec![number("c")];
        let cluster = Cluster { founder: number("a"), is_formed: true, next_number: number("e"), removed, version: 1 };
        View {
            identity: Identity {
                standing: Standing::Member,
                cluster: Some(ClusterId(NonZeroU128::MIN)),
                former_cluster: None,
                number: Some(number(name)),
                member: member(name),
                epoch: 5,
            },
            stored_index: 10,
            cluster: Some(Arc::new(cluster)),
            nodes: ["a", "b"].map(node).map(Arc::new).into(),
            peers: ["a", "b"].into_iter().filter(|other| *other != name).map(peer).collect(),
            ..View::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RefuseReason::*;
    use super::samples::{hello, view};
    use super::*;
    use crate::cluster::frame::Frame;

    fn fields(hello: &Hello) -> Vec<u8> {
        let mut bytes = Vec::new();
        hello.write(&mut bytes);
        Frame::parse(&bytes, frame::SMALL_FRAME_MAX).unwrap().unwrap().fields.into()
    }

    /// What `a` says to the control link of `b`, after `change` to the Hello and to its own view.
    fn verdict(change: impl FnOnce(&mut Hello, &mut View)) -> Option<RefuseReason> {
        let (mut hello, mut view) = (hello("b", 1, LinkKind::Control), view("a"));
        change(&mut hello, &mut view);
        hello.check("a", &view).err().map(|refuse| refuse.reason)
    }

    #[test]
    fn a_hello_has_the_specified_fields() {
        let mut hello = Hello { serial: 6, reactor: 1, other_reactor: 7, ..hello("b", 4, LinkKind::Data) };
        hello.identity.former_cluster = NonZeroU128::new(9).map(ClusterId);
        let ids = [1u128, 9].map(u128::to_be_bytes).concat();
        let numbers = [2u64, 4, 5, 6].map(u64::to_be_bytes).concat();
        let rest = b"\0\x01\0\x07\0\x02\0\0\0\0\0\0\0\x0a\0\x02\x01a\x01b";
        let expected = [&b"\x03\x01b\x06host:1\x03"[..], &ids, &[0, 2], &numbers, rest].concat();
        assert_eq!(fields(&hello), expected);
        assert_eq!(Hello::parse(&expected), Ok(hello));
        assert!((0..expected.len()).all(|len| Hello::parse(&expected[..len]).is_err()));
        assert!(Hello::parse(&[&expected[..], &[0]].concat()).is_err());
    }

    #[test]
    fn a_hello_that_contradicts_itself_is_a_violation() {
        let changes: [fn(&mut Hello); 6] = [
            |it| it.name = "B".into(),
            |it| it.address = "a\nline".into(),
            |it| it.identity.member = None,
            |it| it.reactors = 0,
            |it| it.other_reactor = 1,
            |it| it.names.reverse(),
        ];
        for change in changes {
            let mut hello = hello("b", 1, LinkKind::Control);
            change(&mut hello);
            assert!(Hello::parse(&fields(&hello)).is_err(), "{hello:?}");
        }
    }

    #[test]
    fn a_link_needs_another_name_in_the_same_cluster_but_a_probe_only_another_name() {
        let other = Some(ClusterId(NonZeroU128::MAX));
        assert_eq!(verdict(|_, _| {}), None);
        assert_eq!(verdict(|it, _| (it.name, it.kind) = ("a".into(), LinkKind::Probe)), Some(SameName));
        assert_eq!(verdict(|it, _| it.identity.cluster = other), Some(OtherCluster));
        assert_eq!(verdict(|it, _| (it.identity.cluster, it.kind) = (other, LinkKind::Probe)), None);
        assert_eq!(verdict(|_, view| view.identity = Identity::default()), Some(NotYet));
    }

    #[test]
    fn a_second_process_is_refused_only_while_the_first_is_up_with_a_control_link() {
        for (state, has_link, expected) in
            [(PeerState::Up, true, Some(NameInUse)), (PeerState::Up, false, None), (PeerState::Suspect, true, None)]
        {
            let restart = |it: &mut Hello, view: &mut View| {
                (it.process, it.identity.epoch) = (ProcessId(NonZeroU64::MAX), 6);
                (view.peers[0].state, view.peers[0].has_control_link) = (state, has_link);
            };
            assert_eq!(verdict(restart), expected);
        }
    }

    #[test]
    fn a_removed_node_is_told_so_even_if_it_only_probes() {
        assert_eq!(verdict(|it, _| *it = hello("c", 1, LinkKind::Probe)), Some(Removed));
    }

    #[test]
    fn a_member_has_forgotten_if_its_row_has_seen_a_later_start_or_another_one_from_the_same_files() {
        assert_eq!(verdict(|it, _| it.identity.epoch = 4), Some(Forgotten));
        assert_eq!(verdict(|it, _| it.process = ProcessId(NonZeroU64::MAX)), Some(Forgotten));
        assert_eq!(verdict(|it, _| it.identity.epoch = 0), None);
    }

    #[test]
    fn a_member_that_no_row_has_was_replaced_unless_the_rows_are_older_than_its_own() {
        let unknown = Some(MemberId(NonZeroU64::MAX));
        let verdict_if = |change: &dyn Fn(&mut Hello, &mut View)| {
            verdict(|it, view| {
                it.identity.member = unknown;
                change(it, view);
            })
        };
        assert_eq!(verdict_if(&|_, _| {}), Some(Forgotten));
        assert_eq!(verdict_if(&|it, _| it.applied += 1), None);
        assert_eq!(verdict_if(&|it, _| it.applied = 0), None);
        assert_eq!(verdict_if(&|it, _| it.identity.standing = Standing::Joining), None);
        assert_eq!(verdict_if(&|_, view| view.nodes.clear()), None);
        assert_eq!(verdict_if(&|_, view| Arc::make_mut(&mut view.nodes[1]).replaces = unknown), None);
    }
}
