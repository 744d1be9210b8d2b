//! The exchange, the three queues and their bindings.

use amiquip::{AmqpValue, ExchangeDeclareOptions, ExchangeType, FieldTable, QueueDeclareOptions};

use super::link::Link;
use super::{Broker, Error, NOT_FOUND, PRECONDITION_FAILED};
use crate::config::{BrokerConfig, QueueType, Route};

/// Each queue with its arguments. The classic ones are exactly the Spring application's.
fn queues(config: &BrokerConfig) -> [(&Route, FieldTable); 3] {
    let text = |text: &str| AmqpValue::LongString(text.into());
    let expires_to = |route: &Route| {
        vec![
            ("x-dead-letter-exchange", text(&config.exchange)),
            ("x-dead-letter-routing-key", text(&route.key)),
        ]
    };
    let (mut main, mut retry, mut dead) = (Vec::new(), expires_to(&config.main), Vec::new());
    retry.push(("x-message-ttl", AmqpValue::LongInt(config.retry_delay.as_millis() as i32)));
    if config.queue_type == QueueType::Quorum {
        let quorum = ("x-queue-type", text("quorum"));
        let lossless = [
            quorum.clone(),
            ("x-dead-letter-strategy", text("at-least-once")),
            ("x-overflow", text("reject-publish")),
        ];
        main = [
            &lossless[..],
            &expires_to(&config.dead),
            &[("x-delivery-limit", AmqpValue::LongInt(config.delivery_limit))],
        ]
        .concat();
        retry.extend(lossless);
        // RabbitMQ 4 would drop after 20 deliveries, and only it knows -1 to mean "no limit".
        dead = vec![quorum, ("x-delivery-limit", AmqpValue::LongInt(i32::MAX))];
    }
    // A queue is declared before any that dead-letters into it.
    [(&config.dead, dead), (&config.main, main), (&config.retry, retry)].map(|(route, arguments)| {
        (route, arguments.into_iter().map(|(name, value)| (name.into(), value)).collect())
    })
}

/// Creates whatever is missing, unless someone else declares it. Nothing is ever deleted.
pub(super) fn declare(link: &Link, config: &BrokerConfig) -> Result<(), Error> {
    if !config.declare {
        return Ok(());
    }
    declare_exchange(link, config)?;
    for (route, arguments) in queues(config) {
        declare_queue(link, route, arguments)?;
        link.call(|channel| {
            channel.queue_bind(&route.queue, &config.exchange, &route.key, FieldTable::new())
        })?;
    }
    Ok(())
}

fn declare_exchange(link: &Link, config: &BrokerConfig) -> Result<(), Error> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    link.call(|channel| channel.exchange_declare(ExchangeType::Direct, &config.exchange, durable).map(drop))
        .map_err(mismatch)
}

fn declare_queue(link: &Link, route: &Route, arguments: FieldTable) -> Result<(), Error> {
    let durable = QueueDeclareOptions { durable: true, arguments, ..Default::default() };
    link.call(|channel| channel.queue_declare(&route.queue, durable).map(drop)).map_err(mismatch)
}

fn mismatch(error: Error) -> Error {
    match error {
        Error::Refused(PRECONDITION_FAILED, difference) => Error::Mismatch(difference),
        error => error,
    }
}

#[derive(Clone, Copy)]
pub struct Depth {
    /// Messages that wait. Those that a consumer holds are not counted.
    pub ready: u32,
    pub consumers: u32,
}

pub(super) fn depth(link: &Link, queue: &str) -> Result<Depth, Error> {
    let queue = link.call(|channel| channel.queue_declare_passive(queue))?;
    Ok(Depth {
        ready: queue.declared_message_count().unwrap_or(0),
        consumers: queue.declared_consumer_count().unwrap_or(0),
    })
}

/// Looks at the broker without changing it.
pub struct Inspector<'a> {
    link: Link,
    config: &'a BrokerConfig,
}

impl<'a> Inspector<'a> {
    pub fn connect(broker: &'a Broker) -> Result<Self, Error> {
        Ok(Self { link: Link::open(broker)?, config: &broker.config })
    }

    /// `None` if the queue does not exist.
    pub fn depth(&mut self, route: &Route) -> Result<Option<Depth>, Error> {
        self.if_exists(|link| depth(link, &route.queue))
    }

    /// Whether the queue exists. Fails if `run` would refuse its arguments.
    pub fn check_queue(&mut self, route: &Route) -> Result<bool, Error> {
        let config = self.config;
        let found = self.if_exists(|link| {
            depth(link, &route.queue)?;
            let wanted =
                queues(config).into_iter().find(|(other, _)| config.declare && other.queue == route.queue);
            wanted.map_or(Ok(()), |(_, arguments)| declare_queue(link, route, arguments))
        })?;
        Ok(found.is_some())
    }

    /// Whether the exchange exists. Fails if `run` would refuse its settings.
    pub fn check_exchange(&mut self) -> Result<bool, Error> {
        let config = self.config;
        let found = self.if_exists(|link| {
            link.call(|channel| channel.exchange_declare_passive(&config.exchange).map(drop))?;
            if config.declare { declare_exchange(link, config) } else { Ok(()) }
        })?;
        Ok(found.is_some())
    }

    fn if_exists<T>(&mut self, ask: impl FnOnce(&Link) -> Result<T, Error>) -> Result<Option<T>, Error> {
        let result = ask(&self.link);
        if matches!(result, Err(Error::Refused(..) | Error::Mismatch(_))) {
            self.link.reopen_channel()?;
        }
        match result {
            Err(Error::Refused(NOT_FOUND, _)) => Ok(None),
            result => result.map(Some),
        }
    }
}
