//! Consuming one queue, with manual acks.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use amiquip::{Consumer, ConsumerMessage, ConsumerOptions, Delivery};
use bytes::Bytes;
use crossbeam_channel::{Receiver, select_biased};

use super::bodies::Bodies;
use super::link::Link;
use super::publisher::Publisher;
use super::{Broker, Error, properties, topology};
use crate::flow::batch;
use crate::flow::memory::Reservation;
use crate::flow::prefetch::Prefetch;
use crate::message::Message;

/// A broker can send heartbeats and serve nothing, so after this long with no delivery it is asked a question.
const ASK_AFTER: Duration = Duration::from_secs(10);

/// A connection that is lost amid a delivery this old may have been cut because of it.
const SLOW_DELIVERY: Duration = Duration::from_secs(2);

/// Names a delivery, within the subscription that it came from and no other.
/// It travels with the message, and the message's memory is reserved for as long as it lives.
#[derive(Clone)]
pub struct Tag {
    number: u64,
    pub arrived: Instant,
    _memory: Arc<Reservation>,
}

pub struct Received {
    pub tag: Tag,
    pub message: Message,
    pub redelivered: bool,
    /// The queue has counted earlier deliveries, and has a limit at which it gives the message up.
    pub counted: bool,
}

pub enum Next<E> {
    Delivery(Box<Received>),
    Event(E),
    Nothing,
}

pub struct Subscription<'a> {
    link: &'a Link,
    broker: &'a Broker,
    queue: &'a str,
    consumer: Consumer<'a>,
    bodies: &'a Bodies,
    prefetch: &'a mut Prefetch,
    unacked: BTreeMap<u64, Unacked>,
    last_heard: Instant,
    /// Messages that were delivered before come first, so none follows a new one.
    latest_was_new: bool,
    busy_since: Option<Instant>,
    /// How many messages waited in the queue before this subscription took any.
    pub backlog_at_start: u32,
}

struct Unacked {
    delivery: Delivery,
    arrived: Instant,
    /// The message, if it has been delivered before: see [`Subscription::hand_back`].
    if_redelivered: Option<Box<(Tag, Message)>>,
}

impl Broker {
    /// Connects and declares, to find out whether that works.
    pub fn declare(&self) -> Result<(), Error> {
        topology::declare(&Link::open(self)?, &self.config)
    }

    /// Runs `work` on a new connection. Whatever it leaves unacked returns to the queue.
    /// It should end once [`Subscription::prefetch_has_changed`], and subscribe again.
    pub fn subscribe<T, E: From<Error>>(
        &self,
        queue: &str,
        prefetch: &mut Prefetch,
        work: impl FnOnce(&mut Subscription) -> Result<T, E>,
    ) -> Result<T, E> {
        // Declared first to be dropped last: amiquip fails if this goes before the channel does.
        let _inbox;
        prefetch.forget_cut();
        let bodies = Bodies::new(&prefetch.memory, &self.buffers);
        // RabbitMQ cuts a connection on which anything, even a heartbeat, has waited 30 s behind a delivery.
        let link = Link::open_with(self, Some(bodies.clone()), !prefetch.needs_a_quiet_line())?;
        let mut open = || {
            topology::declare(&link, &self.config)?;
            let backlog = topology::depth(&link, queue)?.ready;
            link.call(|channel| {
                channel.qos(0, prefetch.begin(), false)?;
                Ok((channel.basic_consume(queue, ConsumerOptions::default())?, backlog))
            })
        };
        let (consumer, backlog_at_start) = open().inspect_err(|_| link.distrust(self))?;
        _inbox = consumer.receiver().clone();
        let mut subscription = Subscription {
            link: &link,
            broker: self,
            queue,
            consumer,
            bodies: &bodies,
            prefetch,
            unacked: BTreeMap::new(),
            last_heard: Instant::now(),
            latest_was_new: false,
            busy_since: None,
            backlog_at_start,
        };
        let result = work(&mut subscription);
        link.begin_closing();
        drop(subscription);
        iter::from_fn(|| bodies.take()).for_each(|body| prefetch.note_delivery(body.size, true));
        if result.is_err() && bodies.arriving_for() > Some(SLOW_DELIVERY) {
            prefetch.note_cut();
        }
        result
    }
}

impl Subscription<'_> {
    /// Waits up to `patience` for a delivery, or for one of the caller's own events.
    pub fn next<E>(&mut self, events: &Receiver<E>, patience: Duration) -> Result<Next<E>, Error> {
        self.note_busy_time();
        let lost = |cause: &str| Err(Error::Unavailable(cause.into()));
        if self.last_heard.elapsed() > ASK_AFTER && self.bodies.count() == 0 {
            // The notice that a queue was deleted can be missed, and the queue is then declared again.
            if topology::depth(self.link, self.queue)?.consumers == 0 {
                return lost("it has forgotten the subscription; the queue may have been deleted");
            }
            self.last_heard = Instant::now();
        }
        if self.is_receiving() && self.link.is_silent() {
            return lost("it stopped in the middle of a delivery");
        }
        select_biased! {
            recv(events) -> event => Ok(event.map_or(Next::Nothing, Next::Event)),
            recv(self.consumer.receiver()) -> item => match item {
                Ok(ConsumerMessage::Delivery(delivery)) => Ok(self.accept(delivery).map_or(Next::Nothing, Next::Delivery)),
                Ok(ConsumerMessage::ServerClosedChannel(error) | ConsumerMessage::ServerClosedConnection(error)) => {
                    Err(error.into())
                }
                Ok(_) => lost("it cancelled the subscription; the queue may have been deleted"),
                Err(_) => lost("the connection was lost"),
            },
            default(patience) => Ok(Next::Nothing),
        }
    }

    /// Waits up to `patience` for one delivery, then takes those that follow close behind it.
    pub fn next_batch(
        &mut self,
        max_count: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<(Vec<Tag>, Vec<Message>), Error> {
        let waits = iter::once(patience).chain(iter::repeat(Duration::from_millis(1)));
        let arrivals = waits.map_while(|wait| match self.next(&crossbeam_channel::never::<()>(), wait) {
            Ok(Next::Delivery(received)) => Some(Ok((received.tag, received.message))),
            other => other.err().map(Err),
        });
        let size = |arrival: &Result<(Tag, Message), Error>| match arrival {
            Ok((_, message)) => message.body.len(),
            // This ends the batch.
            Err(_) => max_bytes,
        };
        batch::fill(arrivals, max_count, max_bytes, size).into_iter().collect()
    }

    /// The delivery stays here, so that it can be acked on its own channel only.
    /// Returns `None` if there was no memory for its body. It then returns to its queue with the rest.
    fn accept(&mut self, mut delivery: Delivery) -> Option<Box<Received>> {
        let body = self.bodies.take().expect("a body comes before its delivery");
        let (size, (body, memory)) = (body.size, body.into_bytes().unzip());
        self.prefetch.note_delivery(size, memory.is_some());
        let counted = properties::deliveries_are_counted(&delivery.properties);
        let envelope = properties::envelope(&std::mem::take(&mut delivery.properties));
        let message = Message { body: body.unwrap_or_default(), envelope };
        let (number, redelivered) = (delivery.delivery_tag(), delivery.redelivered);
        let arrived = Instant::now();
        let tag = memory.map(|memory| Tag { number, arrived, _memory: memory.into() });
        let if_redelivered =
            tag.as_ref().filter(|_| redelivered).map(|tag| Box::new((tag.clone(), message.clone())));
        (self.last_heard, self.latest_was_new) = (arrived, !redelivered);
        self.unacked.insert(number, Unacked { delivery, arrived, if_redelivered });
        Some(Box::new(Received { tag: tag?, message, redelivered, counted }))
    }

    /// Acks these deliveries. Those with nothing older still unacked share one frame.
    pub fn ack(&mut self, tags: Vec<Tag>) -> Result<(), Error> {
        // Their memory is freed first, since an ack brings the next delivery.
        let done: BTreeMap<_, _> = tags
            .into_iter()
            .filter_map(|tag| Some((tag.number, self.unacked.remove(&tag.number)?.delivery)))
            .collect();
        self.note_busy_time();
        self.prefetch.note_acked(done.len(), (!self.is_receiving()).then(|| self.held()));
        let (covering, singly) = split_acks(done, self.unacked.keys().next().copied());
        self.link.call(|channel| {
            covering.map_or(Ok(()), |last| last.ack_multiple(channel))?;
            singly.into_iter().try_for_each(|each| each.ack(channel))
        })
    }

    /// Notes that a message has a new `lastError`, so that its old body is not kept in memory too.
    pub fn replace_body(&mut self, tag: &Tag, body: &Bytes) {
        if let Some(kept) = self.unacked.get_mut(&tag.number).and_then(|each| each.if_redelivered.as_mut()) {
            kept.1.body = body.clone();
        }
    }

    /// Keeps any message from losing a second delivery when the subscription ends. Cancel it first.
    ///
    /// What is unacked returns when the connection closes, and some queues drop a message that has
    /// returned too often. So one that has returned before goes to the back of the queue as a new message.
    /// Returns those that the broker did not take.
    pub fn hand_back(&mut self) -> Result<Vec<(Tag, Message)>, Error> {
        while let Ok(ConsumerMessage::Delivery(delivery)) = self.consumer.receiver().try_recv() {
            self.accept(delivery);
        }
        let redelivered = self.unacked.values().filter_map(|each| each.if_redelivered.as_deref().cloned());
        let (mut redelivered, mut publisher) =
            (Vec::from_iter(redelivered).into_iter(), Publisher::new(self.broker));
        let mut refused = Vec::new();
        while redelivered.len() > 0 && refused.is_empty() {
            let batch =
                batch::fill(&mut redelivered, usize::MAX, self.broker.batch_bytes(), |(_, message)| {
                    message.body.len()
                });
            let results = publisher
                .publish_to_queue(self.queue, &Vec::from_iter(batch.iter().map(|(_, message)| message)));
            if let Some(Err(cause)) = results.iter().find(|result| result.is_err()) {
                log::warn!(
                    cause:%; "cannot put deliveries back at the end of their queue"
                );
            }
            let mut confirmed = Vec::new();
            for (each, result) in batch.into_iter().zip(results) {
                if result.is_ok() { confirmed.push(each.0) } else { refused.push(each) }
            }
            self.ack(confirmed)?;
        }
        Ok(refused.into_iter().chain(redelivered).collect())
    }

    /// Whether messages are on their way here, and none of them has been delivered before.
    pub fn is_receiving_new_messages(&self) -> bool {
        self.is_receiving() && self.latest_was_new
    }

    pub fn prefetch(&self) -> usize {
        self.prefetch.current()
    }

    pub fn prefetch_has_changed(&self) -> bool {
        self.prefetch.has_changed()
    }

    pub fn has_delivery(&self) -> bool {
        !self.consumer.receiver().is_empty()
    }

    /// Whether a body is part-way here. Any answer of the broker waits behind it, and behind those that follow.
    pub fn is_receiving(&self) -> bool {
        self.bodies.arriving_for().is_some()
    }

    /// How many deliveries have begun to arrive, and are not acked.
    pub fn held(&self) -> usize {
        self.unacked.len() + self.bodies.count()
    }

    fn note_busy_time(&mut self) {
        let now = Instant::now();
        self.prefetch.note_busy(now - self.busy_since.unwrap_or(now));
        self.busy_since = (self.held() > 0).then_some(now);
    }

    /// When the oldest unacked delivery arrived.
    pub fn oldest_unacked(&self) -> Option<Instant> {
        self.unacked.values().next().map(|oldest| oldest.arrived)
    }

    /// Asks the broker to send no more. After this, only ack.
    pub fn cancel(&self) -> Result<(), Error> {
        self.link.call(|_| self.consumer.cancel())
    }

    /// Whether the queue is empty, and nothing of it is held or on its way here.
    pub fn has_drained(&self) -> Result<bool, Error> {
        Ok(self.held() == 0 && self.backlog()? == 0 && self.held() == 0)
    }

    /// Whether the queue is empty, and nothing of it is on its way here or has been dropped.
    pub fn has_delivered_all(&self) -> Result<bool, Error> {
        Ok(self.bodies.count() == 0
            && self.backlog()? == 0
            && self.bodies.count() == 0
            && !self.prefetch_has_changed())
    }

    /// How many messages still wait in the queue.
    fn backlog(&self) -> Result<u32, Error> {
        Ok(topology::depth(self.link, self.queue)?.ready)
    }
}

/// The delivery whose ack may cover all before it, and those that need one each since an older one is not done.
fn split_acks<T>(mut done: BTreeMap<u64, T>, oldest_not_done: Option<u64>) -> (Option<T>, Vec<T>) {
    let later = oldest_not_done.map_or_default(|oldest| done.split_off(&oldest));
    (done.into_values().next_back(), later.into_values().collect())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_broker_forgets_exactly_the_deliveries_that_are_done() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..500 {
            let mut unacked = BTreeSet::from_iter(1..=20);
            while !unacked.is_empty() {
                let (done, left): (BTreeSet<u64>, _) = unacked.iter().partition(|_| random.bool());
                let (covering, singly) =
                    split_acks(done.iter().map(|tag| (*tag, *tag)).collect(), left.first().copied());
                // A second ack of one delivery would close the channel.
                assert!(covering.iter().chain(&singly).all(|tag| unacked.remove(tag)));
                unacked.retain(|tag| Some(*tag) > covering);
                assert_eq!(unacked, left);
            }
        }
    }
}
