//! What a message costs a running broker, counted rather than timed: no allocation, and three system calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use leveret::amqp::frame::{self, ContentHeader, Frame, Kind, PROTOCOL_HEADER};
use leveret::amqp::method::*;
use leveret::amqp::{Properties, TableBuilder, Value};
use leveret::{Config, Server};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
/// The counters belong to the process, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());
const FRAME_MAX: usize = 131_072;

fn is_reactor() -> bool {
    let mut name = [0u8; 64];
    // SAFETY: the call writes at most the given length.
    unsafe { libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len()) };
    name.starts_with(b"reactor")
}

struct Counting;

// SAFETY: the system's allocator does all the work. Growing goes through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(is_reactor().into(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Client {
    stream: TcpStream,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Client {
    fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.amqp_address()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        let mut client = Self { stream, input: Vec::new(), output: PROTOCOL_HEADER.to_vec() };
        let login =
            ConnectionStartOk { mechanism: b"PLAIN", response: LongStr(b"\0guest\0guest"), ..Default::default() };
        login.write(&mut client.output, 0);
        ConnectionTuneOk::default().write(&mut client.output, 0);
        ConnectionOpen { vhost: b"/", ..Default::default() }.write(&mut client.output, 0);
        client.call(ChannelOpen::default(), ChannelOpenOk::ID);
        client
    }

    fn call(&mut self, method: impl Encode, reply: MethodId) {
        method.write(&mut self.output, 1);
        self.until(|method| method.id() == reply);
    }

    fn flush(&mut self) {
        self.stream.write_all(&std::mem::take(&mut self.output)).unwrap();
    }

    fn until(&mut self, mut is_last: impl FnMut(Method<'_>) -> bool) {
        self.flush();
        loop {
            while let Some(frame) = Frame::parse(&self.input, FRAME_MAX).unwrap() {
                let method = (frame.kind == Kind::Method).then(|| Method::parse(frame.payload).unwrap());
                assert!(!matches!(method, Some(Method::ChannelClose(_) | Method::ConnectionClose(_))), "{method:?}");
                let done = method.is_some_and(&mut is_last);
                self.input.drain(..frame.wire_len());
                if done {
                    return;
                }
            }
            let mut buffer = [0; 4096];
            let len = self.stream.read(&mut buffer).unwrap();
            assert!(len > 0, "the broker closed the connection");
            self.input.extend_from_slice(&buffer[..len]);
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Workload {
    acks: bool,
    confirms: bool,
    persistent: bool,
    topic: bool,
    two_reactors: bool,
}

struct Pair {
    workload: Workload,
    publisher: Client,
    consumer: Client,
    sent: u64,
    delivered: u64,
    server: Server,
    _data: tempfile::TempDir,
}

impl Pair {
    fn new(workload: Workload) -> Self {
        let data = tempfile::tempdir().unwrap();
        let mut config = Config::new(data.path());
        if workload.two_reactors {
            let core = allowed_core(config.clone());
            (config.cores, config.http) = (vec![core, core], Some(config.amqp));
        }
        let server = Server::start(&config).unwrap();
        let (mut publisher, mut consumer) = (Client::connect(&server), Client::connect(&server));
        let bind = |queue| QueueBind { queue, exchange: b"amq.topic", routing_key: b"*.#", ..Default::default() };
        let declare = |queue| QueueDeclare { queue, durable: true, ..Default::default() };
        let consume = |queue| BasicConsume { queue, no_ack: !workload.acks, ..Default::default() };
        consumer.call(declare(b"q"), QueueDeclareOk::ID);
        consumer.call(bind(b"q"), QueueBindOk::ID);
        consumer.call(BasicQos { prefetch_count: 10, ..Default::default() }, BasicQosOk::ID);
        consumer.call(consume(b"q"), BasicConsumeOk::ID);
        if workload.two_reactors {
            // With one queue, both connections would soon move to its reactor. With a queue on each, neither has cause to.
            publisher.call(declare(b"other"), QueueDeclareOk::ID);
            publisher.call(bind(b"other"), QueueBindOk::ID);
            consumer.call(consume(b"other"), BasicConsumeOk::ID);
        }
        if workload.confirms {
            publisher.call(ConfirmSelect::default(), ConfirmSelectOk::ID);
        }
        Self { workload, publisher, consumer, sent: 0, delivered: 0, server, _data: data }
    }

    /// Sends some messages at once, and waits until they have gone all the way.
    fn burst(&mut self, count: u64) {
        let (mut headers, mut properties) = (TableBuilder::default(), Vec::new());
        let headers = Some(headers.put("attempt", Value::Int(1)).view());
        Properties { delivery_mode: Some(1 + u8::from(self.workload.persistent)), headers, ..Default::default() }
            .write(&mut properties);
        for number in 0..count {
            let key = format!("orders.{number}");
            let (exchange, routing_key) =
                if self.workload.topic { (&b"amq.topic"[..], key.as_bytes()) } else { (&b""[..], &b"q"[..]) };
            let out = &mut self.publisher.output;
            BasicPublish { exchange, routing_key, ..Default::default() }.write(out, 1);
            ContentHeader::basic(100, &properties).write(out, 1);
            frame::write_body(out, 1, &[0; 100], FRAME_MAX);
        }
        self.publisher.flush();
        self.sent += count;
        for _ in 0..if self.workload.two_reactors { 2 * count } else { count } {
            self.delivered += 1;
            let delivery_tag = self.delivered;
            self.consumer.until(|method| matches!(method, Method::BasicDeliver(it) if it.delivery_tag == delivery_tag));
            if self.workload.acks {
                BasicAck { delivery_tag, multiple: false }.write(&mut self.consumer.output, 1);
            }
        }
        if self.workload.confirms {
            self.publisher.until(|method| matches!(method, Method::BasicAck(it) if it.delivery_tag == self.sent));
        }
    }

    /// For each connection, how many of its messages have gone to or come from another reactor.
    fn crossings(&self) -> Vec<u64> {
        let url = format!("http://guest:guest@{}/api/connections", self.server.http_address().unwrap());
        let body = ureq::get(url).config().proxy(None).build().call().unwrap().body_mut().read_to_string().unwrap();
        let connections: Vec<serde_json::Value> = serde_json::from_str(&body).unwrap();
        connections.iter().map(|connection| connection["messages_crossed"].as_u64().unwrap()).collect()
    }
}

/// A core that this process may run on. In a container that need not be core 0.
fn allowed_core(mut config: Config) -> usize {
    let is_allowed = |core: &usize| {
        config.cores = vec![*core];
        Server::start(&config).is_ok()
    };
    (0..1024).find(is_allowed).unwrap()
}

#[test]
fn a_message_allocates_nothing() {
    let _turn = TURN.lock();
    let plain = Workload::default();
    let safe = Workload { acks: true, confirms: true, ..plain };
    for workload in [
        plain,
        Workload { acks: true, ..plain },
        safe,
        Workload { topic: true, ..safe },
        Workload { persistent: true, ..safe },
        Workload { two_reactors: true, topic: true, ..safe },
    ] {
        let mut pair = Pair::new(workload);
        // Pools and lists grow to the most that they have had to hold, which depends on how the threads happen to meet.
        // Larger bursts first take them past anything that the measured ones need.
        (0..20).for_each(|_| pair.burst(400));
        let before = ALLOCATIONS.load(Relaxed);
        assert!(before > 0, "the allocator counts nothing");
        (0..200).for_each(|_| pair.burst(50));
        assert_eq!(ALLOCATIONS.load(Relaxed) - before, 0, "10,000 messages allocated something: {workload:?}");
        if workload.two_reactors {
            assert_eq!(pair.crossings(), [pair.sent; 2]);
        }
    }
}

#[test]
fn a_flood_of_drops_allocates_nothing() {
    let _turn = TURN.lock();
    let mut pair = Pair::new(Workload { confirms: true, ..Workload::default() });
    let mut flood = |count: u64| {
        for _ in 0..count {
            let (key, mut headers, mut properties) = (format!("{:08}", pair.sent), TableBuilder::default(), Vec::new());
            let (headers, message_id) = (Some(headers.put("tenant", "acme").view()), Some(key.as_bytes()));
            Properties { headers, message_id, ..Default::default() }.write(&mut properties);
            let routing_key = if pair.sent.is_multiple_of(2) { key.as_bytes() } else { b"typo" };
            BasicPublish { routing_key, ..Default::default() }.write(&mut pair.publisher.output, 1);
            ContentHeader::basic(0, &properties).write(&mut pair.publisher.output, 1);
            pair.sent += 1;
        }
        pair.publisher.flush();
        pair.publisher.until(|method| matches!(method, Method::BasicAck(it) if it.delivery_tag == pair.sent));
    };
    (0..10).for_each(|_| flood(400));
    let before = ALLOCATIONS.load(Relaxed);
    (0..100).for_each(|_| flood(50));
    assert_eq!(ALLOCATIONS.load(Relaxed) - before, 0);
}

/// These stand in for the C library's functions in this program, to count the reactor's calls.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod system_calls {
    use super::*;

    static CALLS: AtomicU64 = AtomicU64::new(0);

    macro_rules! count {
        ($($name:ident = $number:ident($($argument:ident),*; $($zero:literal),*))*) => {$(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: usize),*) -> libc::c_long {
                CALLS.fetch_add(is_reactor().into(), Relaxed);
                // SAFETY: the arguments are the caller's, for the same call.
                unsafe { libc::syscall(libc::$number, $($argument,)* $($zero),*) }
            }
        )*};
    }

    count! {
        epoll_ctl = SYS_epoll_ctl(poll, operation, descriptor, event;)
        recv = SYS_recvfrom(socket, buffer, len, flags; 0usize, 0usize)
        send = SYS_sendto(socket, buffer, len, flags; 0usize, 0usize)
        writev = SYS_writev(descriptor, slices, len;)
    }

    /// After traffic a reactor sleeps for this long at a time, to notice pauses.
    const SHORTEST_SLEEP_MS: i32 = 10;

    /// A sleep that runs out is left out. How many do depends on how long the client is kept from running.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn epoll_wait(poll: usize, events: usize, len: usize, timeout_ms: i32) -> libc::c_long {
        let timeout = libc::c_long::from(timeout_ms);
        // SAFETY: the arguments are the caller's, for the same call.
        let found = unsafe { libc::syscall(libc::SYS_epoll_pwait, poll, events, len, timeout, 0usize, 0usize) };
        let has_run_out = found == 0 && timeout_ms >= SHORTEST_SLEEP_MS;
        CALLS.fetch_add((is_reactor() && !has_run_out).into(), Relaxed);
        found
    }

    #[test]
    fn a_message_takes_one_wait_one_read_and_one_write_and_a_burst_no_more() {
        let _turn = TURN.lock();
        let mut pair = Pair::new(Workload::default());
        for burst in [1, 50] {
            let before = CALLS.load(Relaxed);
            (0..200).for_each(|_| pair.burst(burst));
            let calls = CALLS.load(Relaxed) - before;
            // Credit for the consumer may take a turn of its own.
            assert!((590..=640).contains(&calls), "200 bursts of {burst} took {calls} calls");
        }
    }
}
