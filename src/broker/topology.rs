//! The exchange, the three queues and their bindings.

use amiquip::{AmqpValue, ExchangeDeclareOptions, ExchangeType, FieldTable, QueueDeclareOptions};

use super::link::Link;
use super::{ACCESS_REFUSED, Error, PRECONDITION_FAILED};
use crate::config::{BrokerConfig, QueueType, Route};
use crate::support::text::clip;

/// Each queue with its arguments. The classic ones are equivalent to the Spring application's.
fn queues(config: &BrokerConfig) -> [(&Route, FieldTable); 3] {
    let text = |text: &str| AmqpValue::LongString(text.into());
    let expires_to = |route: &Route| {
        vec![
            ("x-dead-letter-exchange", text(&config.exchange)),
            ("x-dead-letter-routing-key", text(&route.key)),
        ]
    };
    // With no type, a queue would get the virtual host's default, which can be quorum with a limit that drops.
    let type_name = if config.queue_type == QueueType::Quorum { "quorum" } else { "classic" };
    let [mut main, mut retry, mut dead] = [(); 3].map(|()| vec![("x-queue-type", text(type_name))]);
    retry.extend(expires_to(&config.main));
    retry.push(("x-message-ttl", AmqpValue::LongInt(config.retry_delay.as_millis() as i32)));
    if config.queue_type == QueueType::Quorum {
        let lossless =
            [("x-dead-letter-strategy", text("at-least-once")), ("x-overflow", text("reject-publish"))];
        main.extend(lossless.iter().cloned().chain(expires_to(&config.dead)));
        main.push(("x-delivery-limit", AmqpValue::LongInt(config.delivery_limit)));
        retry.extend(lossless);
        // RabbitMQ 4 would drop after 20 deliveries, and only it knows -1 to mean "no limit".
        dead.push(("x-delivery-limit", AmqpValue::LongInt(i32::MAX)));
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
    for (route, _) in queues(config) {
        declare_queue(link, config, route)?;
        bind(link, config, &route.queue, &route.key)?;
    }
    Ok(())
}

/// Binds `queue` by a key that no other queue has, and returns that key.
pub(super) fn bind_privately(link: &mut Link, config: &BrokerConfig, queue: &str) -> Result<String, Error> {
    let key = clip(&format!("identity-uploader.{queue}"), 255).to_owned();
    link.call(|channel| channel.exchange_declare_passive(&config.exchange).map(drop))?;
    // Any other type of exchange could route that key to other queues too.
    let is_direct = match declare_exchange(link, config) {
        // The broker compares the type first, and closes the channel over any difference.
        Err(Error::Mismatch(difference)) if !difference.contains("arg 'type'") => link.reopen_channel(),
        result => result,
    };
    is_direct.and_then(|()| bind(link, config, queue, &key)).map_err(|error| match error {
        Error::Mismatch(cause) | Error::Refused(_, cause) => Error::Refused(
            ACCESS_REFUSED,
            format!("cannot publish to {queue} without reaching other queues ({cause}); let this user write to amq.default"),
        ),
        error => error,
    })?;
    Ok(key)
}

fn bind(link: &Link, config: &BrokerConfig, queue: &str, key: &str) -> Result<(), Error> {
    link.call(|channel| channel.queue_bind(queue, &config.exchange, key, FieldTable::new()))
}

pub(super) fn declare_exchange(link: &Link, config: &BrokerConfig) -> Result<(), Error> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    link.call(|channel| channel.exchange_declare(ExchangeType::Direct, &config.exchange, durable).map(drop))
        .map_err(mismatch)
}

pub(super) fn declare_queue(link: &Link, config: &BrokerConfig, route: &Route) -> Result<(), Error> {
    let (_, arguments) =
        queues(config).into_iter().find(|(other, _)| other.queue == route.queue).expect("one of the three");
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
