//! Peer loops that talk over loopback sockets. They all run on the test's thread, and time passes only when it says so.

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::peer_loop::{HANDSHAKE_TIME, INCOMING_MAX};
use super::thread::{OsPeerIo, OsPeerLoop};
use super::*;
use crate::cluster::handshake::{Handshake, Milestone, VERSION};
use crate::cluster::hello::samples;
use crate::cluster::links::Dial;
use crate::cluster::{Identity, LinkInfo, LinkKind, RefuseReason, Side, View};
use crate::ids::test_key;
use crate::reactor::handle::{ControlCommand, Inbox};
use crate::reactor::io::Readiness;
use crate::reactor::link_sockets::{Arrival, Dialler, Established};
use crate::reactor::os::{OsIo, translate};
use crate::reactor::socket::Socket;
use crate::reactor::{Listener, rings};

const SECRET: &[u8] = b"sixteen or more bytes";

type Link = Established<mio::net::TcpStream>;

struct Node {
    peers: OsPeerLoop,
    status: Arc<ClusterStatus>,
    address: SocketAddr,
    reports: mpsc::Receiver<Report>,
    now: Time,
    /// Those of two reactors, once it has some.
    inboxes: Vec<Inbox<OsIo>>,
    diallers: Vec<Dialler<mio::Waker>>,
}

impl Node {
    fn new(name: &str) -> Self {
        Self::with(name, SECRET, None)
    }

    fn with(name: &str, secret: &[u8], tls: Option<PeerTls>) -> Self {
        let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let (address, status, (sender, reports)) =
            (listener.address().unwrap(), samples::status(name, 1), mpsc::channel());
        let io = OsPeerIo::new(listener, Box::new(move |report| sender.send(report).unwrap())).unwrap();
        let tls = tls.map(|tls| arc_swap::ArcSwap::from_pointee(tls).into());
        let config =
            PeerConfig { status: status.clone(), listed: Vec::new(), secret: Secret::new(secret).unwrap(), tls };
        let waker = io.waker.clone();
        let peers = PeerLoop::new(io, waker, config);
        Self { peers, status, address, reports, now: Time(0), inboxes: Vec::new(), diallers: Vec::new() }
    }

    fn with_reactors(mut self) -> Self {
        let wakers = [(); 2].map(|()| mio::Waker::new(mio::Poll::new().unwrap().registry(), mio::Token(0)).unwrap());
        let (handles, endpoints) = rings::connect::<OsIo>(wakers.into(), 1);
        self.peers.serve_reactors(handles);
        for rings::Endpoints { inbox, .. } in endpoints {
            let Ok(ControlCommand::UseDialler(dialler)) = inbox.try_recv() else { panic!("it comes first") };
            self.diallers.push(dialler);
            self.inboxes.push(inbox);
        }
        self
    }

    fn change_view(&self, change: impl FnOnce(&mut View)) {
        let mut view = View::clone(&self.status.view());
        change(&mut view);
        self.status.set_view(Arc::new(view));
    }

    fn turn(&mut self) {
        let mut events = mio::Events::with_capacity(256);
        self.peers.io.poll.poll(&mut events, Some(Duration::from_millis(1))).unwrap();
        self.peers.turn(events.iter().map(translate), self.now);
    }

    /// Has its first reactor dial its one peer.
    fn dial(&self, kind: LinkKind, reactor: u16, addresses: &[SocketAddr]) {
        self.change_view(|view| view.peers[0].addresses = addresses.iter().map(|it| it.to_string().into()).collect());
        let link = LinkInfo { name: self.status.view().peers[0].name.clone(), kind, side: Side::Opener, reactor };
        self.diallers[0].requests.send(Dial { key: test_key(0), link, own_reactor: 0 }).unwrap();
    }

    fn arrival(&self, reactor: usize) -> Option<Result<Link, CloseCause>> {
        let ControlCommand::Link(arrival) = self.inboxes[reactor].try_recv().ok()? else { panic!("it is no link") };
        Some(match *arrival {
            Arrival::Accepted(link) => Ok(link),
            Arrival::Dialled(_, result) => result,
        })
    }
}

fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(began.elapsed() < Duration::from_mins(2), "it hangs");
    }
}

fn probe_at(opener: &mut Node, name: &str, address: String, acceptor: &mut Node) -> Result<Hello, CloseCause> {
    opener.peers.probe(name.into(), address.into());
    let report = wait_for(|| {
        opener.turn();
        acceptor.turn();
        opener.reports.try_recv().ok()
    });
    let Report::Probed(probed, result) = report else { panic!("{report:?}") };
    assert_eq!(*probed, *name);
    result
}

fn probe(opener: &mut Node, acceptor: &mut Node) -> Result<Hello, CloseCause> {
    probe_at(opener, &acceptor.status.name.clone(), acceptor.address.to_string(), acceptor)
}

fn finish_dial(opener: &mut Node, acceptor: &mut Node) -> Result<Link, CloseCause> {
    wait_for(|| {
        opener.turn();
        acceptor.turn();
        opener.arrival(0)
    })
}

fn dial(opener: &mut Node, acceptor: &mut Node, kind: LinkKind, reactor: u16) -> Result<Link, CloseCause> {
    opener.dial(kind, reactor, &[acceptor.address]);
    finish_dial(opener, acceptor)
}

/// Sends more than a socket holds, in the way that reactors do.
fn assert_carries_bytes(from: Link, to: Link) {
    let [mut from, mut to] = [from, to].map(|link| Socket::new(link.stream, (), link.tls));
    let (sent, mut received) = ([1, 2, 3].repeat(2 << 20), Vec::new());
    let (mut unsent, mut buffer) = (&sent[..], vec![0; 256 << 10]);
    let mut shard = crate::shard::Shard::new(0, 1, [0; 32], Time(0));
    wait_for(|| {
        from.on_event(Readiness { is_readable: false, is_writable: true, is_closed: false });
        while from.is_writable {
            unsent = &unsent[from.write_bytes(unsent).unwrap()..];
            from.is_writable &= !unsent.is_empty();
        }
        let len = to.read(&mut buffer, &mut shard).unwrap();
        received.extend_from_slice(&buffer[..len]);
        (received.len() >= sent.len()).then_some(())
    });
    assert!(received == sent);
}

fn is_closed(mut stranger: &TcpStream) -> bool {
    stranger.set_nonblocking(true).unwrap();
    match stranger.read(&mut [0]) {
        Ok(len) => len == 0 || panic!("a stranger was answered"),
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}

#[test]
fn a_probe_resolves_a_name_and_brings_a_hello_and_then_both_loops_sleep() {
    let (mut a, mut b) = (Node::new("a"), Node::new("b"));
    // Only the system's resolver reads this short form of 127.0.0.1. `localhost` would also be tried over IPv6.
    let hello = probe_at(&mut a, "b", format!("127.1:{}", b.address.port()), &mut b);
    assert_eq!(hello, Ok(samples::hello("b", 1, LinkKind::Probe)));
    assert_eq!([a.peers.next_deadline(), b.peers.next_deadline()], [Time::NEVER; 2]);
}

#[test]
fn another_secret_or_another_node_at_the_address_gives_no_proof() {
    let (mut a, mut b) = (Node::new("a"), Node::new("b"));
    assert_eq!(probe_at(&mut a, "d", b.address.to_string(), &mut b), Err(CloseCause::NoProof));
    assert_eq!(probe(&mut a, &mut Node::with("b", b"other bytes than those", None)), Err(CloseCause::NoProof));
}

#[test]
fn a_peer_that_hangs_up_before_its_proof_is_not_said_to_have_another_secret() {
    let (mut a, listener) = (Node::new("a").with_reactors(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    listener.set_nonblocking(true).unwrap();
    a.dial(LinkKind::Control, 0, &[listener.local_addr().unwrap()]);
    let (mut stream, _) = wait_for(|| {
        a.turn();
        listener.accept().ok()
    });
    stream.set_nonblocking(true).unwrap();
    let mut handshake = Handshake::new(Side::Acceptor, "b".into(), [0; 32]);
    wait_for(|| {
        a.turn();
        let mut bytes = vec![0; handshake.bytes_wanted()];
        let len = stream.read(&mut bytes).ok()?;
        handshake.receive(&bytes[..len], &Secret::new(SECRET).unwrap()).unwrap();
        handshake.awaits_proof().then_some(())
    });
    stream.write_all(&handshake.output).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let result = wait_for(|| {
        a.turn();
        a.arrival(0)
    });
    assert_eq!(result.err().unwrap().to_string(), "it closed the connection during the handshake");
}

#[test]
fn a_data_link_joins_the_reactors_that_it_names_at_the_first_address_that_works() {
    let (mut a, mut b) = (Node::new("a").with_reactors(), Node::new("b").with_reactors());
    a.dial(LinkKind::Data, 1, &[a.address, b.address]);
    let opened = finish_dial(&mut a, &mut b).unwrap();
    let accepted = b.arrival(1).unwrap().unwrap();
    assert_eq!(
        (&*opened.peer.name, opened.peer.reactor, &*accepted.peer.name, accepted.peer.reactor),
        ("b", 1, "a", 0)
    );
    assert_carries_bytes(opened, accepted);
}

#[test]
fn a_dial_tells_a_reset_connection_from_silence() {
    let (mut a, mut b) = (Node::new("a").with_reactors(), Node::new("b"));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    a.dial(LinkKind::Control, 0, &[listener.local_addr().unwrap()]);
    a.turn();
    let _silent = listener.accept().unwrap();
    a.now = a.now + HANDSHAKE_TIME;
    assert_eq!(finish_dial(&mut a, &mut b).err(), Some(CloseCause::TimedOut));

    a.dial(LinkKind::Control, 0, &[listener.local_addr().unwrap()]);
    a.turn();
    socket2::SockRef::from(&listener.accept().unwrap().0).set_linger(Some(Duration::ZERO)).unwrap();
    assert_eq!(finish_dial(&mut a, &mut b).err(), Some(CloseCause::ConnectionRefused));
}

#[test]
fn the_opener_hears_each_reason_for_a_refusal() {
    use RefuseReason::*;
    type Change = fn(&mut View);
    let changes: [(RefuseReason, Change); 5] = [
        (OtherCluster, |view| view.identity.cluster.as_mut().unwrap().0 |= 2),
        (NameInUse, |view| {
            view.peers[0].has_control_link = true;
            view.peers[0].process.as_mut().unwrap().0 |= 2;
        }),
        (Removed, |view| Arc::make_mut(view.cluster.as_mut().unwrap()).removed.push(view.nodes[0].number)),
        (Forgotten, |view| Arc::make_mut(&mut view.nodes[0]).epoch += 1),
        (NotYet, |view| view.identity = Identity::default()),
    ];
    let reason =
        |cause| if let Some(CloseCause::Refused(refuse)) = cause { refuse.reason } else { panic!("{cause:?}") };
    let mut a = Node::new("a").with_reactors();
    for (expected, change) in changes {
        let mut b = Node::new("b").with_reactors();
        b.change_view(change);
        assert_eq!(reason(dial(&mut a, &mut b, LinkKind::Control, 0).err()), expected);
        assert!(b.arrival(0).is_none());
        assert_eq!(matches!(b.reports.try_recv(), Ok(Report::MemberDialled(_))), expected == NotYet);
    }
    assert_eq!(reason(probe(&mut a, &mut Node::new("a")).err()), SameName);
    assert_eq!(reason(dial(&mut a, &mut Node::new("b"), LinkKind::Control, 0).err()), NotYet);
    assert_eq!(reason(dial(&mut a, &mut Node::new("b").with_reactors(), LinkKind::Data, 2).err()), NotYet);
}

#[test]
fn the_opener_applies_the_same_rules() {
    let (mut a, mut b) = (Node::new("a").with_reactors(), Node::new("b").with_reactors());
    b.change_view(|view| view.identity.epoch -= 1);
    let cause = dial(&mut a, &mut b, LinkKind::Control, 0).err().unwrap();
    assert!(matches!(&cause, CloseCause::Rejected(refuse) if refuse.reason == RefuseReason::Forgotten), "{cause}");
}

/// Plays an opener that has versions up to this one. Returns whether the acceptor answers with its own Hello.
fn is_answered(hello: &Hello, version: u16, acceptor: &mut Node) -> bool {
    let mut stream = TcpStream::connect(acceptor.address).unwrap();
    stream.set_nonblocking(true).unwrap();
    let mut handshake = Handshake::new(Side::Opener, acceptor.status.name.clone(), [0; 32]);
    handshake.offer_up_to(version);
    wait_for(|| {
        stream.write_all(&std::mem::take(&mut handshake.output)).unwrap();
        acceptor.turn();
        let mut bytes = vec![0; handshake.bytes_wanted()];
        let len = stream.read(&mut bytes).ok()?;
        match handshake.receive(&bytes[..len], &Secret::new(SECRET).unwrap()).transpose()? {
            Ok(Milestone::Proved) => hello.write(&mut handshake.output),
            answer => return Some(answer.is_ok()),
        }
        None
    })
}

#[test]
fn a_node_learns_that_a_peer_which_dials_it_has_a_newer_version() {
    let mut b = Node::new("b");
    for (offered, newest) in [(VERSION, VERSION), (VERSION + 1, VERSION + 1), (VERSION, VERSION + 1)] {
        assert!(is_answered(&samples::hello("a", 1, LinkKind::Probe), offered, &mut b));
        assert_eq!(b.status.newest_peer_version(), newest);
    }
}

#[test]
fn a_link_that_a_later_dial_has_passed_is_refused() {
    let mut b = Node::new("b").with_reactors();
    let mut is_taken = |process, serial| {
        let mut hello = Hello { serial, ..samples::hello("a", process, LinkKind::Data) };
        hello.identity.epoch += process;
        let is_answered = is_answered(&hello, VERSION, &mut b);
        assert_eq!(b.arrival(0).is_some(), is_answered);
        is_answered
    };
    assert_eq!([is_taken(1, 5), is_taken(1, 4), is_taken(1, 6), is_taken(2, 1)], [true, false, true, true]);
}

#[test]
fn any_number_of_management_links_can_be_dialled_at_once() {
    let (mut a, mut b, links) = (Node::new("a"), Node::new("b"), Rc::new(RefCell::new(Vec::new())));
    a.change_view(|view| view.peers[0].addresses = vec![b.address.to_string().into()]);
    let accepted = links.clone();
    b.peers.accept_management(Box::new(move |link| accepted.borrow_mut().push(link)));
    for dialled in std::iter::repeat_n(links.clone(), 10) {
        a.peers.dial_management("b".into(), Box::new(move |link| dialled.borrow_mut().push(link.unwrap())));
    }
    wait_for(|| {
        a.turn();
        b.turn();
        (links.borrow().len() == 20).then_some(())
    });
}

#[test]
fn strangers_who_hold_connections_open_keep_no_peer_out_and_are_closed_in_time() {
    let (mut a, mut b) = (Node::new("a"), Node::new("b"));
    let strangers: Vec<_> = (0..INCOMING_MAX + 2)
        .map(|_| {
            let mut stranger = TcpStream::connect(b.address).unwrap();
            stranger.write_all(b"LEVERETP").unwrap();
            b.turn();
            stranger
        })
        .collect();
    assert!(probe(&mut a, &mut b).is_ok());
    // The peer has pushed out one more.
    wait_for(|| strangers[..3].iter().all(is_closed).then_some(()));
    assert!(!strangers[3..].iter().any(is_closed));
    assert_eq!(b.peers.next_deadline(), b.now + HANDSHAKE_TIME);
    b.now = b.now + HANDSHAKE_TIME;
    b.turn();
    wait_for(|| strangers.iter().all(is_closed).then_some(()));
}

/// A node's settings, with a new certificate for `host` that `signer` has signed, and trust in `trusted`.
fn tls(directory: &Path, host: &str, signer: &str, trusted: &str) -> Option<PeerTls> {
    let make = |name: &str, options: &str| {
        let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
        let arguments = format!("req -x509 {key} -out {name}.pem -subj /CN={name} {options}");
        let output =
            Command::new("openssl").args(arguments.split_whitespace()).current_dir(directory).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    let pem = |name: &str| directory.join(format!("{name}.pem"));
    [signer, trusted].into_iter().filter(|name| !pem(name).exists()).for_each(|name| make(name, ""));
    let extensions = format!("-addext basicConstraints=CA:FALSE -addext subjectAltName={host}");
    make("node", &format!("-CA {signer}.pem -CAkey {signer}.key {extensions}"));

    let chain = vec![CertificateDer::from_pem_file(pem("node")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.join("node.key")).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(pem(trusted)).unwrap()).unwrap();
    #[expect(deprecated, reason = "it is the provider that the server uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let versions = &[&rustls::version::TLS13];
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone()).build().unwrap();
    let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(versions).unwrap();
    let server = server.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key()).unwrap();
    let client = ClientConfig::builder_with_provider(provider).with_protocol_versions(versions).unwrap();
    let client = client.with_root_certificates(roots).with_client_auth_cert(chain, key).unwrap();
    Some(PeerTls { server: server.into(), client: client.into() })
}

#[test]
fn tls_needs_the_right_authority_on_both_sides_the_right_host_and_the_secret() {
    const HOST: &str = "IP:127.0.0.1";
    let directory = tempfile::tempdir().unwrap();
    let node =
        |name, signer, trusted| Node::with(name, SECRET, tls(directory.path(), HOST, signer, trusted)).with_reactors();
    let (mut a, mut b) = (node("a", "ca", "ca"), node("b", "ca", "ca"));
    assert_carries_bytes(dial(&mut a, &mut b, LinkKind::Data, 0).unwrap(), b.arrival(0).unwrap().unwrap());
    let opened = dial(&mut a, &mut b, LinkKind::Data, 0).unwrap();
    assert_carries_bytes(b.arrival(0).unwrap().unwrap(), opened);

    let assert_tls_fails = |result: Result<Hello, CloseCause>| {
        assert!(matches!(&result, Err(CloseCause::Unreachable(text)) if text.contains("TLS")), "{result:?}");
    };
    assert_tls_fails(probe(&mut a, &mut node("b", "other", "ca")));
    assert_tls_fails(probe(&mut node("a", "other", "ca"), &mut b));
    let for_other_host = tls(directory.path(), "DNS:other.invalid", "ca", "ca");
    assert_tls_fails(probe(&mut a, &mut Node::with("b", SECRET, for_other_host)));
    assert_tls_fails(probe(&mut Node::new("a"), &mut b));
    assert_tls_fails(probe(&mut a, &mut Node::new("b")));
    let mut without_secret = Node::with("a", b"other bytes than those", tls(directory.path(), HOST, "ca", "ca"));
    assert_eq!(probe(&mut without_secret, &mut b), Err(CloseCause::NoProof));
}
