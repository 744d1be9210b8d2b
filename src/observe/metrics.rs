//! The Prometheus metrics. Labels hold only fixed words and the stores' configured names.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::reading::Reading;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub type StoreLabel = [(&'static str, String); 1];

pub struct Metrics {
    registry: Registry,
    messages: Family<[(&'static str, &'static str); 1], Counter>,
    pub upload_seconds: Family<StoreLabel, Histogram>,
    pub upload_errors: Family<StoreLabel, Counter>,
    pub upload_limit: Family<StoreLabel, Gauge>,
    pub store_up: Family<StoreLabel, Gauge>,
    pub paused: Gauge,
    pub in_flight: Gauge,
    pub message_seconds: Histogram,
    pub rabbitmq_up: Reading,
    pub queue_depth: Reading,
    pub postgres_up: Reading,
    pub owed_copies: Reading,
    pub oldest_owed_seconds: Reading,
    pub dead_letters: Reading,
    pub parked_messages: Reading,
    pub outbox_lag_seconds: Reading,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        fn new<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            add(registry, name, help, M::default())
        }
        let mut registry = Registry::with_prefix("identity_uploader");
        let r = &mut registry;
        let build: Family<_, Gauge> = new(r, "build_info", "1, with the program's version as a label");
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let upload_seconds: fn() -> Histogram = || Histogram::new(exponential_buckets(0.01, 2.0, 12));
        let (upload_seconds, message_seconds) = (
            Family::new_with_constructor(upload_seconds),
            Histogram::new(exponential_buckets(0.01, 2.0, 17)),
        );
        let metrics = Self {
            messages: new(r, "messages", "Deliveries by what became of them"),
            upload_seconds: add(r, "upload_seconds", "Time of a successful upload", upload_seconds),
            upload_errors: new(r, "upload_errors", "Uploads that failed"),
            upload_limit: new(r, "upload_limit", "How many uploads may run at once"),
            store_up: new(r, "store_up", "1 while the store is in service"),
            paused: new(r, "paused", "1 while the worker is not consuming"),
            in_flight: new(r, "in_flight", "Deliveries that this instance has not acked yet"),
            message_seconds: add(r, "message_seconds", "Time from a delivery to its ack", message_seconds),
            rabbitmq_up: new(r, "rabbitmq_up", "1 while RabbitMQ answers"),
            queue_depth: new(r, "queue_depth", "Messages that wait in the queue"),
            postgres_up: new(r, "postgres_up", "1 while PostgreSQL answers and takes the worker's writes"),
            owed_copies: new(r, "owed_copies", "Copies that the store still lacks"),
            oldest_owed_seconds: new(r, "oldest_owed_seconds", "Age of the oldest owed copy"),
            dead_letters: new(r, "dead_letters", "Dead letters that wait for a person"),
            parked_messages: new(r, "parked_messages", "Messages parked in PostgreSQL"),
            outbox_lag_seconds: new(r, "outbox_lag_seconds", "Age of the oldest row that has not arrived"),
            registry,
        };
        // A series that first appears at 1 is missed by `increase()`.
        for outcome in ["stored", "duplicate", "erased", "retried", "dead", "requeued"] {
            drop(metrics.messages.get_or_create(&[("outcome", outcome)]));
        }
        metrics
    }

    pub fn count(&self, outcome: &'static str) {
        self.messages.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}

pub fn store_label(name: &str) -> StoreLabel {
    [("store", name.to_owned())]
}
