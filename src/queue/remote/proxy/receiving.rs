//! The way back: a proxy checks what its gateway sends, and turns that into what a local queue would have sent.

use super::{Asked, Proxy, ProxyEffects, cancel, free_slots, unsubscribe};
use crate::cluster::Violation;
use crate::ids::QueueConsumerKey;
use crate::message::Run;
use crate::queue::command::{Answer, ConsumerEvent, Delivery};
use crate::queue::remote::consumers::{Consumer, Status, consumer_key, consumer_number};
use crate::queue::remote::frames::{ConsumerNumber, Ending, ResultRange, SessionAnswer, SessionCommand, SessionEvent};

impl Proxy {
    #[inline]
    pub fn on_results(&mut self, range: ResultRange, effects: &mut impl ProxyEffects) -> Result<(), Violation> {
        self.results.finish(range, |origin| effects.enqueued(origin, range.result))?;
        if let Some(kept) = &mut self.kept {
            kept.drop_publishes(self.results.first().unwrap_or(u64::MAX));
        }
        Ok(())
    }

    /// There is none if the consumer has closed while the frame was on its way.
    #[inline]
    fn consumer_in_frame(&mut self, number: ConsumerNumber) -> Result<Option<&mut Consumer>, Violation> {
        match consumer_key(number).and_then(|key| self.consumers.get_mut(key)) {
            Some(consumer) if consumer.status != Status::Accepted => Err("a frame names no accepted consumer".into()),
            consumer => Ok(consumer),
        }
    }

    #[inline]
    pub fn on_delivery(
        &mut self,
        number: ConsumerNumber,
        mut delivery: Delivery<Run>,
        effects: &mut impl ProxyEffects,
    ) -> Result<(), Violation> {
        let Some(consumer) = self.consumer_in_frame(number)? else { return Ok(()) };
        let recipient =
            consumer.recipient.filter(|_| consumer.options.is_some()).ok_or("a delivery has no subscription")?;
        consumer.take_delivery(&mut delivery)?;
        consumer.credit -= delivery.message.memory_bytes() as isize;
        effects.deliver(recipient, delivery);
        Ok(())
    }

    pub fn on_event(
        &mut self,
        number: ConsumerNumber,
        event: SessionEvent,
        effects: &mut impl ProxyEffects,
    ) -> Result<(), Violation> {
        if let SessionEvent::StartsAt(offset) = event {
            let consumer = consumer_key(number).and_then(|key| self.consumers.get_mut(key));
            return consumer.map_or(Ok(()), |consumer| consumer.start_at(offset));
        }
        let Some(consumer) = self.consumer_in_frame(number)? else { return Ok(()) };
        match (event, consumer.recipient) {
            (SessionEvent::QueueDeleted, _) => cancel(consumer, effects),
            (SessionEvent::TimedOut(limit), Some(to)) => effects.notify(to, ConsumerEvent::TimedOut(limit)),
            (SessionEvent::TooLarge(len), Some(to)) => {
                unsubscribe(consumer, effects);
                effects.notify(to, ConsumerEvent::TooLarge(len));
            }
            (SessionEvent::TimedOut(_) | SessionEvent::TooLarge(_), None) | (SessionEvent::StartsAt(_), _) => {}
            (SessionEvent::WantsSlots(count), _) if consumer.options.is_some() => {
                consumer.wanted_slots = count;
                self.grant_slots(consumer_key(number).expect("it has been found"), effects);
            }
            (SessionEvent::UnusedSlots(count), _) if count <= consumer.granted_slots => {
                free_slots(consumer, count, effects);
            }
            (SessionEvent::WantsSlots(_) | SessionEvent::UnusedSlots(_), _) => {
                return Err("an event does not fit its consumer's slots".into());
            }
        }
        Ok(())
    }

    /// A request whose answer breaks the protocol stays, and is answered when the session ends.
    pub fn on_answer(
        &mut self,
        sequence: u64,
        answer: SessionAnswer,
        effects: &mut impl ProxyEffects,
    ) -> Result<(), Violation> {
        let &mut (reply_to, asked) = self.requests.get_mut(sequence).ok_or("an answer came for no request")?;
        let answer = match (answer, asked) {
            (SessionAnswer::Consuming, Asked::Consume(key)) => {
                self.consumers.get_mut(key).expect("nobody knows its key yet").status = Status::Accepted;
                effects.count_subscriptions(1);
                Answer::Consuming(key)
            }
            (SessionAnswer::Got { remaining, delivery }, Asked::Get(key, _)) => {
                self.on_got(key, delivery, remaining, effects)?
            }
            (SessionAnswer::Plain(answer), asked) if asked.is_answered_by(&answer) => answer,
            _ => return Err("an answer does not fit its request".into()),
        };
        self.requests.remove(sequence);
        if let Answer::Gone = answer {
            self.refuse_request(reply_to, asked, Ending::Deleted, effects);
        } else {
            self.finish_request(asked, effects);
            effects.answer(reply_to, answer);
        }
        Ok(())
    }

    fn on_got(
        &mut self,
        key: Option<QueueConsumerKey>,
        mut delivery: Delivery<Run>,
        remaining: u32,
        effects: &mut impl ProxyEffects,
    ) -> Result<Answer, Violation> {
        match key.map(|key| (key, self.consumers.get_mut(key))) {
            None => Consumer::new(None, None, true).take_delivery(&mut delivery)?,
            Some((_, Some(consumer))) => {
                consumer.take_delivery(&mut delivery)?;
                consumer.status = Status::Accepted;
            }
            // Its channel has closed it meanwhile. If it was a lost one, the home has not heard of that.
            Some((key, None)) => {
                self.send(SessionCommand::Close(vec![(consumer_number(key), None)]), effects);
                return Ok(Answer::Empty);
            }
        }
        let Delivery { mut message, number, count, redelivered, has_prefetch_slot } = delivery;
        let message = message.next().expect("the frame has one");
        let delivery = Delivery { message, number, count, redelivered, has_prefetch_slot };
        Ok(Answer::Got { consumer: key, delivery, remaining })
    }

    /// Brings a request's consumer up to date, whatever the answer.
    pub(super) fn finish_request(&mut self, asked: Asked, effects: &mut impl ProxyEffects) {
        match asked {
            Asked::Get(Some(key), _) | Asked::Consume(key)
                if self.consumers.get(key).is_some_and(|consumer| consumer.status == Status::Requested) =>
            {
                self.consumers.remove(key);
            }
            Asked::Cancel(key) => {
                if let Some(consumer) = self.consumers.get_mut(key) {
                    unsubscribe(consumer, effects);
                }
            }
            _ => {}
        }
    }

    /// The home has handled all commands up to this sequence number. A leader has committed them too.
    #[inline]
    pub fn on_handled(&mut self, sequence: u64, effects: &mut impl ProxyEffects) {
        self.kept.iter_mut().for_each(|kept| kept.drop_settlements(sequence));
        self.finish_fences(sequence, effects);
    }

    #[inline]
    pub(super) fn finish_fences(&mut self, up_to: u64, effects: &mut impl ProxyEffects) {
        while let Some((_, fence)) = self.fences.pop_up_to(up_to) {
            effects.finish_fence(fence);
        }
    }
}

impl Asked {
    fn is_answered_by(self, answer: &Answer) -> bool {
        match answer {
            Answer::Gone | Answer::Refused(_) => true,
            Answer::Done => matches!(self, Self::Cancel(_)),
            Answer::Counts { .. } => matches!(self, Self::Count | Self::Probe),
            Answer::Empty => matches!(self, Self::Get(..) | Self::Probe),
            Answer::TooLarge(_) => matches!(self, Self::Get(..)),
            Answer::Removed(_) => matches!(self, Self::Purge | Self::Delete { .. }),
            Answer::Got { .. } | Answer::Consuming(_) => false,
        }
    }
}
