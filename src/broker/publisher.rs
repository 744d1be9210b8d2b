//! The one way to publish: persistent, mandatory, and confirmed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use amiquip::{Confirm, Publish, Return};
use crossbeam_channel::{Receiver, TryRecvError};

use super::link::Link;
pub use super::watchdog::Alarm;
use super::{ACCESS_REFUSED, Broker, Error, PRECONDITION_FAILED, properties, topology};
use crate::message::Message;

const BATCH_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a str,
    pub message: &'a Message,
}

/// Why a message is not known to be in a queue.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unsent {
    /// It was returned or nacked, or its exchange does not exist.
    #[error("{0}")]
    Refused(String),
    /// This user may not write to its exchange.
    #[error("{0}")]
    Forbidden(String),
    /// It is over the broker's size limit, and always will be.
    #[error("{0}")]
    TooLarge(String),
    /// There was no confirm. It may have arrived all the same.
    #[error(transparent)]
    Unconfirmed(Error),
}

/// It has a connection of its own, since an alarm stalls every call on one that has published.
pub struct Publisher {
    broker: Broker,
    session: Option<Session>,
    alarm: Alarm,
    /// By queue, for a user who may not write to the default exchange.
    private_keys: BTreeMap<String, String>,
}

struct Session {
    link: Link,
    confirms: Receiver<Confirm>,
    returns: Receiver<Return>,
    published: u64,
}

type Results = Vec<Option<Result<(), Unsent>>>;

impl Publisher {
    /// Connects when first used, and again whenever the connection has been lost.
    pub fn new(broker: &Broker) -> Self {
        Self { broker: broker.clone(), session: None, alarm: Alarm::default(), private_keys: BTreeMap::new() }
    }

    pub fn batch_bytes(&self) -> usize {
        self.broker.batch_bytes()
    }

    pub fn alarm(&self) -> Alarm {
        self.alarm.clone()
    }

    /// Returns one result for each message, in order. `Ok` means that a queue has it.
    pub fn publish(&mut self, batch: &[Outgoing]) -> Vec<Result<(), Unsent>> {
        let began = Instant::now();
        let too_long = |item: &Outgoing| item.exchange.len().max(item.routing_key.len()) > 255;
        let refusal = || Err(Unsent::Refused("the exchange or the routing key is over 255 bytes".into()));
        let mut results: Results = batch.iter().map(|item| too_long(item).then(refusal)).collect();
        // A bad exchange closes the channel, so each exchange's messages go by themselves.
        while let Some(first) = results.iter().position(Option::is_none) {
            let alike =
                |index: &usize| results[*index].is_none() && batch[*index].exchange == batch[first].exchange;
            let group: Vec<usize> = (first..batch.len()).filter(alike).collect();
            if let Err(error) = self.with_session(|session| session.send(batch, &group, &mut results)) {
                results.iter_mut().for_each(|result| {
                    _ = result.get_or_insert_with(|| Err(Unsent::Unconfirmed(error.clone())))
                });
            }
        }
        if results.iter().flatten().all(Result::is_ok) {
            self.broker
                .batch_size
                .note(batch.iter().map(|item| item.message.body.len()).sum(), began.elapsed());
        }
        results.into_iter().flatten().collect()
    }

    /// Publishes to the worker's own exchange.
    pub fn publish_own<'a>(
        &mut self,
        batch: impl IntoIterator<Item = (&'a str, &'a Message)>,
    ) -> Vec<Result<(), Unsent>> {
        self.publish_through(&self.broker.config.exchange.clone(), batch)
    }

    /// Publishes to one of the worker's queues, and to no other that shares its routing key.
    ///
    /// The default exchange does that and changes nothing. A user who may not write to it gets a binding instead.
    pub fn publish_to_queue(&mut self, queue: &str, batch: &[&Message]) -> Vec<Result<(), Unsent>> {
        if !self.private_keys.contains_key(queue) {
            let results = self.publish_through("", batch.iter().map(|message| (queue, *message)));
            if !results.iter().any(|result| matches!(result, Err(Unsent::Forbidden(_)))) {
                return results;
            }
            let bind = |mut link| topology::bind_privately(&mut link, &self.broker.config, queue);
            match Link::open(&self.broker).and_then(bind) {
                Ok(key) => self.private_keys.insert(queue.into(), key),
                Err(error) => return vec![Err(Unsent::Unconfirmed(error)); batch.len()],
            };
        }
        let key = self.private_keys[queue].clone();
        let results = self.publish_own(batch.iter().map(|message| (&*key, *message)));
        if results.iter().any(Result::is_err) {
            // The binding may have been deleted.
            self.private_keys.remove(queue);
        }
        results
    }

    fn publish_through<'a>(
        &mut self,
        exchange: &str,
        batch: impl IntoIterator<Item = (&'a str, &'a Message)>,
    ) -> Vec<Result<(), Unsent>> {
        let batch: Vec<_> = batch
            .into_iter()
            .map(|(routing_key, message)| Outgoing { exchange, routing_key, message })
            .collect();
        let results = self.publish(&batch);
        if results.iter().any(|result| matches!(result, Err(Unsent::Refused(_)))) {
            // A queue or binding may have been deleted, and a new connection declares them again.
            self.session = None;
        }
        results
    }

    /// How many messages wait in the main queue.
    pub fn backlog(&mut self) -> Result<u32, Error> {
        let queue = self.broker.config.main.queue.clone();
        self.with_session(|session| Ok(topology::depth(&session.link, &queue)?.ready))
    }

    fn with_session<T>(&mut self, work: impl FnOnce(&mut Session) -> Result<T, Error>) -> Result<T, Error> {
        let alive =
            |session: &Session| !matches!(session.confirms.try_recv(), Err(TryRecvError::Disconnected));
        let mut session = match self.session.take().filter(alive) {
            Some(session) => session,
            None => Session::open(&self.broker, &self.alarm)?,
        };
        let value = work(&mut session).inspect_err(|_| session.link.distrust(&self.broker))?;
        self.session = Some(session);
        Ok(value)
    }
}

impl Session {
    fn open(broker: &Broker, alarm: &Alarm) -> Result<Self, Error> {
        let mut link = Link::open(broker)?;
        topology::declare(&link, &broker.config).inspect_err(|_| link.distrust(broker))?;
        link.wait_out_alarms(alarm)?;
        let (confirms, returns) = link.call(|channel| {
            let listeners = (channel.listen_for_publisher_confirms()?, channel.listen_for_returns()?);
            channel.enable_publisher_confirms().map(|()| listeners)
        })?;
        Ok(Self { link, confirms, returns, published: 0 })
    }

    /// Sends the messages at `group`, and fills in the result of at least one unless it fails.
    ///
    /// A refusal ends the session. amiquip may answer it between two frames of a message, and the
    /// broker then closes the connection too.
    fn send(&mut self, batch: &[Outgoing], group: &[usize], results: &mut Results) -> Result<(), Error> {
        let mut awaited: BTreeMap<u64, usize> = (self.published + 1..).zip(group.iter().copied()).collect();
        self.published += group.len() as u64;
        let sent = self.link.call_within(BATCH_TIMEOUT, |channel| {
            for (&id, &index) in &awaited {
                let Outgoing { exchange, routing_key, message } = batch[index];
                let properties = properties::properties(&message.envelope, id);
                let publish = Publish {
                    mandatory: true,
                    ..Publish::with_properties(&message.body, routing_key, properties)
                };
                channel.basic_publish(exchange, publish)?;
            }
            while !awaited.is_empty() {
                match self.confirms.recv() {
                    Ok(confirm) => self.note(confirm, &mut awaited, results),
                    // The channel is gone, and only a call on it says why.
                    Err(_) => {
                        return channel
                            .enable_publisher_confirms()
                            .and(Err(amiquip::Error::EventLoopDropped));
                    }
                }
            }
            Ok(())
        });
        self.confirms.try_iter().for_each(|confirm| self.note(confirm, &mut awaited, results));
        let Err(Error::Refused(code, cause)) = sent else { return sent };
        if code == PRECONDITION_FAILED && cause.contains("message size") {
            // The largest is certainly too large. The rest go again.
            let largest = awaited.into_values().max_by_key(|index| batch[*index].message.body.len());
            largest.into_iter().for_each(|index| results[index] = Some(Err(Unsent::TooLarge(cause.clone()))));
        } else {
            let unsent =
                if code == ACCESS_REFUSED { Unsent::Forbidden(cause) } else { Unsent::Refused(cause) };
            awaited.into_values().for_each(|index| results[index] = Some(Err(unsent.clone())));
        }
        Ok(())
    }

    fn note(&self, confirm: Confirm, awaited: &mut BTreeMap<u64, usize>, results: &mut Results) {
        // An unroutable message is returned and then acked, so returns are read first.
        for returned in self.returns.try_iter() {
            if let Some(index) = properties::publish_id(&returned.properties).and_then(|id| awaited.get(&id))
            {
                let cause = format!(
                    "returned: no queue is bound to {:?} by {:?}",
                    returned.exchange, returned.routing_key
                );
                results[*index] = Some(Err(Unsent::Refused(cause)));
            }
        }
        let (payload, result) = match confirm {
            Confirm::Ack(payload) => (payload, Ok(())),
            Confirm::Nack(payload) => {
                (payload, Err(Unsent::Refused("the queue refused it; it may be full".into())))
            }
        };
        let first = if payload.multiple { 0 } else { payload.delivery_tag };
        for (_, index) in awaited.extract_if(first..=payload.delivery_tag, |_, _| true) {
            results[index].get_or_insert_with(|| result.clone());
        }
    }
}
