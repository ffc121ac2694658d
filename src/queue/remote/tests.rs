//! Tests of a session's bytes, and of what a proxy does when its session ends. The simulation and `tests/cluster` run
//! whole sessions.

use std::fmt::Debug;
use std::num::NonZeroU64;
use std::time::Duration;

use super::awaited::AwaitedResults;
use super::consumers::consumer_number;
use super::frames::*;
use super::transfer::{self, Receiver};
use super::{Proxy, ProxyCommand, ProxyEffects, Slots, fuzzing};
use crate::amqp::{ReplyCode, TableBuilder};
use crate::cluster::frame::{self, BODY, BODY_MAX, FRAME_MAX, Frame};
use crate::cluster::hello::samples::hello;
use crate::cluster::{LinkKind, Links};
use crate::ids::{ChannelId, ConnectionId, FenceKey, NodeNumber, QueueConsumerKey, QueueId, test_key};
use crate::message::{Envelope, Expiration, IdCheck, Message, PublishOptions, Run};
use crate::queue::*;
use crate::seeded::rng::Rng;
use crate::time::Time;

fn number(number: u64) -> NonZeroU64 {
    NonZeroU64::new(number).unwrap()
}

fn message(annotations: &[u8], body: &[u8]) -> Message {
    Message::new(Envelope { exchange: b"x", routing_key: b"key", annotations, properties: &[0, 0] }, body)
}

fn delivery(first: u64) -> Delivery<Run> {
    let message = message(&[], b"body").into();
    Delivery { message, number: NonZeroU64::new(first), count: None, redelivered: true, has_prefetch_slot: false }
}

fn publish(messages: Run) -> ProxyFrame {
    let expiration = Some(Expiration::from_millis(258));
    let options =
        PublishOptions { expiration, priority: 5, persistent: true, immediate: false, id_check: IdCheck::Strict };
    ProxyFrame::Command(9, SessionCommand::Publish { messages, options, wants_results: true, is_republish: false })
}

/// The type and the fields of each frame that a link would carry for one of session 7.
fn sent(session_frame: impl SessionFrame) -> Vec<(u8, Vec<u8>)> {
    let (mut links, mut socket) = (Links::default(), Vec::new());
    let key = links.attach(None, hello("b", 1, LinkKind::Data), 0, Time(0)).unwrap();
    links.next_event().unwrap();
    transfer::send(&mut links, key, 7, session_frame);
    while links.unsent_bytes(key) > 0 {
        links.flush(key, |_, bytes| {
            socket.extend_from_slice(bytes);
            bytes.len()
        });
    }
    let mut rest = &socket[..];
    let next = || {
        let Frame { frame_type, fields } = Frame::parse(rest, FRAME_MAX).unwrap()?;
        rest = &rest[fields.len() + frame::OVERHEAD..];
        Some((frame_type, fields.to_vec()))
    };
    std::iter::from_fn(next).collect()
}

fn proxy_frames() -> Vec<ProxyFrame> {
    let consumer = number(3);
    let options = ConsumerOptions {
        exclusive: true,
        prefetch: 4,
        priority: -2,
        timeout: Some(Duration::from_millis(5)),
        withheld_credit: 6,
        properties_max: PropertiesMax(4088),
        ..ConsumerOptions::default()
    };
    let (vhost, message) = (VhostName::from_slice(b"/"), Run::from(message(b"notes", b"reply")));
    let commands = [
        SessionCommand::Settle(consumer, Settlement::UpTo(number(8), Disposition::Returned)),
        SessionCommand::Close(vec![(consumer, None), (number(4), Some(number(2)))]),
        SessionCommand::Adjust(consumer, Adjustment::WithholdCredit(70_000)),
        SessionCommand::Adjust(consumer, Adjustment::GlobalPrefetch { is_on: true }),
        SessionCommand::Request(SessionRequest::Get(None, PropertiesMax(9))),
        SessionCommand::Request(SessionRequest::Consume(consumer, Box::new(options.clone()))),
        SessionCommand::Request(SessionRequest::Delete { if_unused: false, if_empty: true }),
        SessionCommand::Fence,
        SessionCommand::Reply { wants_result: true, address: Box::new(*b"to"), vhost, message: message.clone() },
    ];
    let (queue, lost_leader) = (Some(QueueId(1)), Some(NodeNumber(4.try_into().unwrap())));
    let open = Open { queue, catalog_index: 2, incarnation: 3, first_sequence: number(5), resumes: true, lost_leader };
    let mut run = message.clone();
    run.append(message);
    let attach = |options| ProxyNotice::Attach(Box::new(Attach { consumer, seen: 6, options, debt: 7, place: None }));
    let mut arguments = TableBuilder::default();
    arguments.put("x-stream-offset", "2h").put("x-stream-consumer-name", "name");
    arguments.put_array("x-stream-filter", ["red", "blue"].map(Into::into));
    let stream = Some(Box::new(StreamOptions::parse(arguments.view(), &"s").unwrap()));
    let mut place = Box::new(StreamPlace::new(Some("name".into()), 0));
    assert!(place.deliver(2, 0, Time::EARLIEST) && place.deliver(6, 1 << 40, Time::EARLIEST));
    let (of_stream, place) = (Some(ConsumerOptions { stream, ..options.clone() }), Some(place));
    let of_stream = ProxyNotice::Attach(Box::new(Attach { consumer, seen: 6, options: of_stream, debt: 0, place }));
    let notices = [
        of_stream,
        attach(None),
        attach(Some(options)),
        ProxyNotice::AllAttached,
        ProxyNotice::Received(8),
        ProxyNotice::Keeping,
    ];
    let others =
        notices.map(ProxyFrame::Notice).into_iter().chain([ProxyFrame::Open(open), ProxyFrame::End, publish(run)]);
    commands.into_iter().map(|command| ProxyFrame::Command(9, command)).chain(others).collect()
}

fn gateway_frames() -> Vec<GatewayFrame> {
    let range = ResultRange { first: 1, count: 300, result: EnqueueResult::Unavailable };
    vec![
        GatewayFrame::Opened(Opened::OnReactor(2)),
        GatewayFrame::Opened(Opened::Refused(Ending::Away)),
        GatewayFrame::Opened(Opened::Leader(NodeNumber(3.try_into().unwrap()))),
        GatewayFrame::Opened(Opened::Replicated),
        GatewayFrame::Notice(GatewayNotice::Replicating),
        GatewayFrame::Ended(Ending::Deleted),
        GatewayFrame::Results([range; 2].into_iter().collect()),
        GatewayFrame::Deliver(number(3), delivery(0)),
        GatewayFrame::Answer(4, SessionAnswer::Got { remaining: 5, delivery: delivery(6) }),
        GatewayFrame::Answer(4, SessionAnswer::Plain(Answer::Refused(ReplyCode::AccessRefused.because("in use")))),
        GatewayFrame::Answer(4, SessionAnswer::Plain(Answer::Counts { messages: 1, consumers: 2 })),
        GatewayFrame::Event(number(3), SessionEvent::WantsSlots(4)),
        GatewayFrame::Event(number(3), SessionEvent::StartsAt(1 << 40)),
        GatewayFrame::Progress { handled: 1, credited: 2 },
    ]
}

#[test]
fn a_publish_has_the_specified_bytes_and_weight() {
    let head = b"\0\0\0\x07\0\0\0\0\0\0\0\x09\x03\x05\0\0\0\0\0\0\x01\x02\0\x01";
    let fields = [&head[..], b"\x01\x03\0\0\0\x01\0\0\0\x02\0\0\0\x04", b"xkeyn\0\0body"].concat();
    assert_eq!(sent(publish(message(b"n", b"body").into())), [(50, fields)]);
    // Both ends count credit in it, whatever their releases.
    assert_eq!(message(b"n", b"body").memory_bytes(), 11 + 128);
}

#[test]
fn a_frame_arrives_as_it_was_sent_and_no_longer_one_is_accepted() {
    fn check<F: SessionFrame + Debug>(frame: F) {
        let described = format!("{frame:?}");
        let [(frame_type, mut fields)] = sent(frame).try_into().unwrap();
        let (session, received) = Receiver::<F>::default().receive(frame_type, &fields).unwrap().unwrap();
        assert_eq!((session, format!("{received:?}")), (7, described));
        fields.push(0);
        assert!(Receiver::<F>::default().receive(frame_type, &fields).is_err());
    }
    proxy_frames().into_iter().for_each(check);
    gateway_frames().into_iter().for_each(check);
}

#[test]
fn no_damaged_frame_causes_a_panic() {
    let frames = proxy_frames().into_iter().flat_map(sent).chain(gateway_frames().into_iter().flat_map(sent));
    let frames: Vec<_> = frames.map(|(kind, fields)| [&[kind, fields.len() as u8], &fields[..]].concat()).collect();
    let mut rng = Rng::new(1);
    for _ in 0..10_000 {
        let mut bytes = [&frames[rng.in_range(0..frames.len())][..], &[BODY, 3, 0, 0, 0]].concat();
        let at = rng.in_range(0..bytes.len());
        bytes[at] = rng.pick(&[0, 1, 2, 64, 255]);
        fuzzing::fuzz(&bytes);
    }
}

#[test]
fn a_large_message_goes_in_body_frames_with_nothing_between_them() {
    for (annotations, body) in [(0, 600), (600, 0), (BODY_MAX + 1, 2 * BODY_MAX + 1)] {
        let original = message(&vec![1; annotations], &Vec::from_iter((0..body).map(|index| index as u8)));
        let (mut frames, mut receiver) = (sent(publish(original.clone().into())), Receiver::<ProxyFrame>::default());
        let (_, last) = frames.pop().unwrap();
        assert!(frames.iter().all(|(frame_type, fields)| receiver.receive(*frame_type, fields).unwrap().is_none()));
        let [(frame_type, fields)] = sent(ProxyFrame::End).try_into().unwrap();
        assert!(receiver.receive(frame_type, &fields).is_err());
        let (_, mut frame) = receiver.receive(BODY, &last).unwrap().unwrap();
        assert_eq!(frame.messages().unwrap().0.next(), Some(original));
        assert!(receiver.receive(BODY, b"more").is_err());
    }
}

fn channel() -> ChannelId {
    ConnectionId { accepting_reactor: 0, key: test_key(0) }.channel(1, 1)
}

fn numbers_of(origin: Origin) -> impl Iterator<Item = u64> {
    let Origin::Channel(_, Some(numbers)) = origin else { panic!("{origin:?} has no numbers") };
    numbers.iter().map(NonZeroU64::get)
}

#[test]
fn each_publish_gets_one_result_however_they_are_cut() {
    let origin = |numbers: &[u64]| {
        let each = numbers.iter().map(|it| PublishNumbers::from(number(*it)));
        Origin::Channel(channel(), each.reduce(|a, b| a.union(b).unwrap()))
    };
    let (mut awaited, mut told) = (AwaitedResults::default(), Vec::new());
    awaited.push(10, 3, origin(&[1, 3, 4]));
    awaited.push(13, 4, origin(&[8, 9, 12, 15]));
    awaited.push(20, 1, origin(&[16]));
    let mut finish = |first, count| {
        let range = ResultRange { first, count, result: EnqueueResult::Accepted };
        awaited.finish(range, |origin| told.extend(numbers_of(origin))).is_ok()
    };
    assert!(finish(15, 1) && finish(11, 3));
    assert!(!finish(12, 1) && !finish(17, 1) && !finish(9, 1) && !finish(21, 1));
    awaited.finish_below(u64::MAX, |origin| told.extend(numbers_of(origin)));
    assert_eq!(told, [12, 3, 4, 8, 1, 9, 15, 16]);
}

#[derive(Default)]
struct Record {
    sent: Vec<(u64, SessionCommand)>,
    notices: Vec<ProxyNotice>,
    answers: Vec<Answer>,
    events: Vec<String>,
}

impl ProxyEffects for Record {
    fn send(&mut self, sequence: u64, command: SessionCommand) {
        self.sent.push((sequence, command));
    }

    fn send_notice(&mut self, notice: ProxyNotice) {
        self.notices.push(notice);
    }

    fn enqueued(&mut self, _: Origin, result: EnqueueResult) {
        self.events.push(format!("{result:?}"));
    }

    fn answer(&mut self, _: ReplyTo, answer: Answer) {
        self.answers.push(answer);
    }

    fn answer_without_queue(&mut self, _: ReplyTo, ending: Ending, _: bool) {
        self.events.push(format!("{ending:?}"));
    }

    fn notify(&mut self, _: Recipient, event: ConsumerEvent) {
        self.events.push(format!("{event:?}"));
    }

    fn finish_fence(&mut self, _: FenceKey) {
        self.events.push("Fenced".into());
    }

    fn take_slots(&mut self, _: ChannelId, wanted: u32, _: bool) -> Slots {
        Slots::Granted(wanted)
    }

    fn free_slots(&mut self, _: ChannelId, count: u32) {
        self.events.push(format!("Freed {count}"));
    }

    fn count_subscriptions(&mut self, _: i32) {}
    fn note_loss(&mut self, _: &Message) {}
    fn deliver(&mut self, _: Recipient, _: Delivery<Run>) {}
}

fn forward(proxy: &mut Proxy, command: QueueCommand, out: &mut Record) {
    proxy.forward(ProxyCommand::Queue(command), out);
}

fn add_consumer(proxy: &mut Proxy, out: &mut Record) -> QueueConsumerKey {
    let request = Request::Consume(Recipient { channel: channel(), consumer: test_key(0) }, Box::default());
    forward(proxy, QueueCommand::Request(ReplyTo::Channel(channel()), request), out);
    proxy.on_answer(out.sent.pop().unwrap().0, SessionAnswer::Consuming, out).unwrap();
    let Some(Answer::Consuming(key)) = out.answers.pop() else { panic!("the consume had no answer") };
    key
}

#[test]
fn announced_closes_go_in_one_frame_when_the_last_has_come() {
    let (mut proxy, mut out) = (Proxy::new(number(1)), Record::default());
    let keys = [(); 3].map(|()| add_consumer(&mut proxy, &mut out));
    keys.into_iter().for_each(|key| forward(&mut proxy, QueueCommand::Closing(key), &mut out));
    for key in keys {
        assert!(out.sent.is_empty());
        forward(&mut proxy, QueueCommand::Settle(key, Settlement::Close { last_seen: None }), &mut out);
    }
    assert!(matches!(&out.sent[..], [(_, SessionCommand::Close(closed))] if closed.len() == 3));
    assert!(proxy.is_idle());
}

#[test]
fn the_end_of_a_session_answers_all_who_wait_and_frees_its_slots() {
    let (mut proxy, mut out) = (Proxy::new(number(1)), Record::default());
    let key = add_consumer(&mut proxy, &mut out);
    proxy.on_event(consumer_number(key), SessionEvent::WantsSlots(3), &mut out).unwrap();
    proxy.on_delivery(consumer_number(key), Delivery { has_prefetch_slot: true, ..delivery(1) }, &mut out).unwrap();
    let (messages, origin) = (message(&[], b"").into(), Origin::Channel(channel(), Some(number(1).into())));
    forward(&mut proxy, QueueCommand::Publish(Publish { messages, options: Default::default(), origin }), &mut out);
    for request in [Request::Count, Request::Cancel(key)] {
        forward(&mut proxy, QueueCommand::Request(ReplyTo::Channel(channel()), request), &mut out);
    }
    proxy.forward(ProxyCommand::Fence(test_key(0)), &mut out);

    proxy.end_session(Ending::Away, &mut out);
    assert_eq!(out.events, ["Unavailable", "Away", "Freed 2", "SlotsFreed", "QueueDeleted", "Fenced"]);
    assert!(matches!(out.answers[..], [Answer::Done]) && !proxy.is_awaited() && !proxy.is_idle());
    // The next session hears nothing of the lost consumer.
    out.sent.clear();
    forward(&mut proxy, QueueCommand::Settle(key, Settlement::One(number(1), Disposition::Ack)), &mut out);
    forward(&mut proxy, QueueCommand::Settle(key, Settlement::Close { last_seen: None }), &mut out);
    assert!(out.sent.is_empty() && proxy.is_idle());
}

/// It has a session, in which it has published three messages, had two deliveries, acknowledged the first and asked for a
/// count.
fn busy_replicated_proxy(out: &mut Record) -> (Proxy, QueueConsumerKey) {
    let mut proxy = Proxy::new(number(1));
    proxy.begin_keeping(true);
    let key = add_consumer(&mut proxy, out);
    let mut messages = Run::default();
    [b"2", b"3", b"4"].into_iter().for_each(|body| messages.push(message(&[], body)));
    let origin = Origin::Channel(channel(), Some(PublishNumbers::consecutive(number(1), 3)));
    forward(&mut proxy, QueueCommand::Publish(Publish { messages, options: Default::default(), origin }), out);
    (1..=2).for_each(|first| proxy.on_delivery(consumer_number(key), delivery(first), out).unwrap());
    forward(&mut proxy, QueueCommand::Settle(key, Settlement::One(number(1), Disposition::Ack)), out);
    forward(&mut proxy, QueueCommand::Request(ReplyTo::Channel(channel()), Request::Count), out);
    (proxy, key)
}

fn resume(proxy: &mut Proxy, out: &mut Record) -> Vec<String> {
    *out = Record::default();
    proxy.resume(out);
    let describe = |(sequence, command): &(u64, SessionCommand)| match command {
        SessionCommand::Publish { messages, .. } => {
            format!("{sequence} {:?}", Vec::from_iter(messages.iter().map(|it| it.body()[0] - b'0')))
        }
        other => format!("{sequence} {}", format!("{other:?}").split('(').next().unwrap()),
    };
    out.sent.iter().map(describe).collect()
}

#[test]
fn a_proxy_resumes_with_just_what_is_unfinished_and_its_consumers_as_they_are() {
    let mut out = Record::default();
    let (mut proxy, key) = busy_replicated_proxy(&mut out);
    proxy.on_results(ResultRange { first: 3, count: 1, result: EnqueueResult::QueueFull }, &mut out).unwrap();
    proxy.suspend(&mut out);
    forward(&mut proxy, QueueCommand::SetPrefetch(key, 9), &mut out);
    forward(&mut proxy, QueueCommand::WithholdCredit(key, CREDIT), &mut out);

    assert_eq!(resume(&mut proxy, &mut out), ["2 [2]", "4 [4]", "5 Settle", "6 Request", "9 Fence"]);
    let [ProxyNotice::Attach(attach), ProxyNotice::AllAttached] = &out.notices[..] else { panic!("{:?}", out.notices) };
    let options = attach.options.as_ref().unwrap();
    assert_eq!((attach.seen, options.prefetch, options.withheld_credit), (2, 9, CREDIT));
    assert_eq!(attach.debt as usize, 2 * delivery(1).message.memory_bytes());

    proxy.on_handled(9, &mut out);
    proxy.on_results(ResultRange { first: 2, count: 1, result: EnqueueResult::Accepted }, &mut out).unwrap();
    proxy.suspend(&mut out);
    assert_eq!(resume(&mut proxy, &mut out), ["4 [4]", "6 Request"]);
}

#[test]
fn a_proxy_that_gives_up_answers_all_and_still_resumes_the_settlements_of_a_closed_consumer() {
    let mut out = Record::default();
    let (mut proxy, key) = busy_replicated_proxy(&mut out);
    proxy.suspend(&mut out);
    forward(&mut proxy, QueueCommand::Settle(key, Settlement::Close { last_seen: Some(number(2)) }), &mut out);
    proxy.forward(ProxyCommand::Fence(test_key(0)), &mut out);
    proxy.give_up(&mut out);
    assert_eq!(out.events, ["Unavailable", "Away", "Fenced"]);
    assert!(!proxy.is_awaited() && !proxy.is_idle() && proxy.kept_weight() == 0);

    assert_eq!(resume(&mut proxy, &mut out), ["5 Settle", "7 Close", "9 Fence"]);
    assert!(matches!(&out.notices[0], ProxyNotice::Attach(it) if it.seen == 2 && it.options.is_none()));
    proxy.on_handled(9, &mut out);
    assert!(proxy.is_idle());
}

#[test]
fn dead_letters_go_back_to_their_queues_once_while_other_publishes_wait() {
    let mut out = Record::default();
    let (mut proxy, _) = busy_replicated_proxy(&mut out);
    proxy.suspend(&mut out);
    let (messages, origin) =
        (message(&[], b"7").into(), Origin::Republish { reactor: 0, key: test_key(0), target: test_key(0) });
    forward(&mut proxy, QueueCommand::Publish(Publish { messages, options: Default::default(), origin }), &mut out);
    assert!(proxy.keeps_dead_letters());
    (0..2).for_each(|_| proxy.refuse_dead_letters(&mut out));
    assert!(out.events == ["Unavailable"] && !proxy.keeps_dead_letters());
    assert_eq!(resume(&mut proxy, &mut out), ["2 [2, 3, 4]", "5 Settle", "6 Request", "8 Fence"]);
}

#[test]
fn a_new_sender_repeats_no_publish_of_the_old_one() {
    let mut out = Record::default();
    let (mut proxy, _) = busy_replicated_proxy(&mut out);
    proxy.suspend(&mut out);
    let (messages, origin) = (message(&[], b"7").into(), Origin::Channel(channel(), None));
    forward(&mut proxy, QueueCommand::Publish(Publish { messages, options: Default::default(), origin }), &mut out);
    proxy.refuse_sent_publishes(&mut out);
    assert_eq!(out.events, ["Unavailable"]);
    assert_eq!(resume(&mut proxy, &mut out), ["5 Settle", "6 Request", "7 [7]", "8 Fence"]);
}
