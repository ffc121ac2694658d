//! Tests that a proxy, the frames of its session and their link allocate nothing for a message in steady state.

use std::mem;
use std::num::NonZeroU64;

use super::consumers::consumer_number;
use super::frames::*;
use super::transfer::{self, Receiver};
use super::{Proxy, ProxyCommand, ProxyEffects, Slots};
use crate::cluster::frame::{self, FRAME_MAX, Frame};
use crate::cluster::hello::samples::hello;
use crate::cluster::{LinkKind, Links};
use crate::counting_allocator::CALLS as ALLOCATOR_CALLS;
use crate::ids::{ChannelId, ConnectionId, FenceKey, LinkKey, test_key};
use crate::message::{Envelope, Message, RUN_MAX, Run, pool};
use crate::queue::*;
use crate::time::Time;

/// One direction of a link, with both its ends.
struct Wire<F> {
    links: Links,
    key: LinkKey,
    socket: Vec<u8>,
    receiver: Receiver<F>,
}

impl<F: SessionFrame> Wire<F> {
    fn new() -> Self {
        let mut links = Links::default();
        let key = links.attach(None, hello("b", 1, LinkKind::Data), 0, Time(0)).unwrap();
        links.next_event().unwrap();
        Self { links, key, socket: Vec::new(), receiver: Receiver::default() }
    }

    fn send(&mut self, frame: F) {
        transfer::send(&mut self.links, self.key, 1, frame);
    }

    fn receive(&mut self, mut take: impl FnMut(F)) {
        self.socket.clear();
        while self.links.next_to_flush().is_some() || self.links.unsent_bytes(self.key) > 0 {
            self.links.flush(self.key, |_, bytes| {
                self.socket.extend_from_slice(bytes);
                bytes.len()
            });
        }
        let mut rest = &self.socket[..];
        while let Some(Frame { frame_type, fields }) = Frame::parse(rest, FRAME_MAX).unwrap() {
            rest = &rest[fields.len() + frame::OVERHEAD..];
            self.receiver.receive(frame_type, fields).unwrap().into_iter().for_each(|(_, frame)| take(frame));
        }
    }
}

struct Client {
    wire: Wire<ProxyFrame>,
    answer: Option<Answer>,
    confirmed: usize,
    delivered: usize,
}

impl ProxyEffects for Client {
    fn send(&mut self, sequence: u64, command: SessionCommand) {
        self.wire.send(ProxyFrame::Command(sequence, command));
    }

    fn enqueued(&mut self, origin: Origin, result: EnqueueResult) {
        let (Origin::Channel(_, Some(numbers)), EnqueueResult::Accepted) = (origin, result) else { panic!() };
        self.confirmed += numbers.count();
    }

    fn answer(&mut self, _: ReplyTo, answer: Answer) {
        self.answer = Some(answer);
    }

    fn deliver(&mut self, _: Recipient, run: Delivery<Run>) {
        self.delivered += run.message.len();
    }

    fn take_slots(&mut self, _: ChannelId, _: u32, _: bool) -> Slots {
        Slots::NoLimit
    }

    fn note_loss(&mut self, _: &Message) {}
    fn answer_without_queue(&mut self, _: ReplyTo, _: Ending, _: bool) {}
    fn notify(&mut self, _: Recipient, _: ConsumerEvent) {}
    fn finish_fence(&mut self, _: FenceKey) {}
    fn send_notice(&mut self, _: ProxyNotice) {}
    fn count_subscriptions(&mut self, _: i32) {}
    fn free_slots(&mut self, _: ChannelId, _: u32) {}
}

#[test]
fn a_message_that_crosses_a_link_and_comes_back_allocates_nothing() {
    pool::open(0);
    pool::set_limit(1 << 20);
    let (mut proxy, mut way_back) = (Proxy::new(NonZeroU64::MIN), Wire::<GatewayFrame>::new());
    let mut client = Client { wire: Wire::new(), answer: None, confirmed: 0, delivered: 0 };
    let channel = ConnectionId { accepting_reactor: 0, key: test_key(0) }.channel(1, 1);
    let consume = Request::Consume(Recipient { channel, consumer: test_key(0) }, Box::default());
    proxy.forward(ProxyCommand::Queue(QueueCommand::Request(ReplyTo::Channel(channel), consume)), &mut client);
    proxy.on_answer(1, SessionAnswer::Consuming, &mut client).unwrap();
    let Some(Answer::Consuming(consumer)) = client.answer.take() else { panic!("the consume had no answer") };

    let (envelope, mut at_home) = (Envelope { properties: &[0, 0], ..Envelope::default() }, 0);
    // The largest size goes in Body frames.
    let mut round = || {
        for (count, size) in [(1, 16), (RUN_MAX, 16), (1, 4096)] {
            let mut messages = Run::default();
            (0..count).for_each(|_| messages.push(Message::new(envelope, &[0; 4096][..size])));
            let origin = Origin::Channel(channel, Some(PublishNumbers::consecutive(NonZeroU64::MIN, count)));
            let publish = Publish { messages, options: Default::default(), origin };
            proxy.forward(ProxyCommand::Queue(QueueCommand::Publish(publish)), &mut client);
            client.wire.receive(|frame| {
                let ProxyFrame::Command(first, SessionCommand::Publish { messages: message, .. }) = frame else {
                    return;
                };
                let range = ResultRange { first, count: message.len() as u16, result: EnqueueResult::Accepted };
                way_back.send(GatewayFrame::Results([range].into_iter().collect()));
                let next = at_home + message.len() as u64;
                let number = NonZeroU64::new(mem::replace(&mut at_home, next) + 1);
                let delivery = Delivery { message, number, count: None, redelivered: false, has_prefetch_slot: false };
                way_back.send(GatewayFrame::Deliver(consumer_number(consumer), delivery));
            });
            way_back.receive(|frame| match frame {
                GatewayFrame::Results(ranges) => proxy.on_results(ranges[0], &mut client).unwrap(),
                GatewayFrame::Deliver(number, delivery) => proxy.on_delivery(number, delivery, &mut client).unwrap(),
                other => panic!("{other:?} was not sent"),
            });
            let ack = Settlement::UpTo(NonZeroU64::new(at_home).unwrap(), Disposition::Ack);
            proxy.forward(ProxyCommand::Queue(QueueCommand::Settle(consumer, ack)), &mut client);
        }
    };
    (0..10).for_each(|_| round());
    let before = ALLOCATOR_CALLS.get();
    (0..100).for_each(|_| round());
    assert_eq!(ALLOCATOR_CALLS.get(), before);
    assert_eq!([client.confirmed, client.delivered], [110 * (RUN_MAX + 2); 2]);
    pool::close();
}
