//! `[rabbitmq]`: the broker's addresses, and the names of its queues.

use std::path::Path;
use std::time::Duration;

use super::amqp_url::AmqpUrl;
use super::file::{self, QueueType};
use super::problem::{Problem, Problems};
use super::secret::Secret;
use super::values::Expanded;

#[derive(Clone)]
pub struct BrokerConfig {
    pub urls: Secret,
    pub queue_type: QueueType,
    pub delivery_limit: i32,
    pub declare: bool,
    pub retry_delay: Duration,
    pub exchange: String,
    pub main: Route,
    pub retry: Route,
    pub dead: Route,
}

/// A queue, and the key that binds it to the exchange.
#[derive(Clone)]
pub struct Route {
    pub queue: String,
    pub key: String,
}

impl BrokerConfig {
    pub(super) fn resolve(
        raw: file::RabbitMq,
        urls: Secret,
        retry_delay: Duration,
        problems: &mut Problems,
    ) -> Self {
        let mut name = |key: &str, given: Option<Expanded>, default: &str| {
            let name = given.map_or_else(|| format!("eisland.identity.material.{default}"), |name| name.0);
            if !(1..=255).contains(&name.len()) {
                problems.add(Problem::new(format!("rabbitmq.{key}"), "use a name of 1 to 255 bytes"));
            }
            name
        };
        let exchange = name("exchange", raw.exchange, "exchange");
        let main = Route {
            queue: name("queue", raw.queue, "upload.queue"),
            key: name("routing_key", raw.routing_key, "upload"),
        };
        let retry = Route {
            queue: name("retry_queue", raw.retry_queue, "upload.retry.queue"),
            key: name("retry_routing_key", raw.retry_routing_key, "upload.retry"),
        };
        let dead = Route {
            queue: name("dead_letter_queue", raw.dead_letter_queue, "upload.dlq"),
            key: name("dead_letter_routing_key", raw.dead_letter_routing_key, "upload.dlq"),
        };
        if [(&main, &retry), (&main, &dead), (&retry, &dead)]
            .iter()
            .any(|(a, b)| a.queue == b.queue || a.key == b.key)
        {
            problems.add(Problem::new(
                "rabbitmq.queue",
                "give each of the three queues a name and a routing key of its own",
            ));
        }
        let (queue_type, delivery_limit) = (raw.queue_type.0, raw.delivery_limit.0 as i32);
        Self {
            urls,
            queue_type,
            delivery_limit,
            declare: raw.declare.unwrap_or(true),
            retry_delay,
            exchange,
            main,
            retry,
            dead,
        }
    }
}

pub(super) fn urls(raw: &mut file::RabbitMq, dir: &Path) -> Result<Secret, Problem> {
    let urls = Secret::required("rabbitmq.url", &raw.url.take().map(|lines| lines.0), &raw.url_file, dir)?;
    urls.read()
        .and_then(|text| AmqpUrl::parse_all(&text))
        .map_err(|hint| Problem::new("rabbitmq.url", hint))?;
    Ok(urls)
}
