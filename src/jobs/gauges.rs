//! Refreshes the metrics that come from RabbitMQ and PostgreSQL, so that a scrape waits for neither.

use std::sync::Arc;
use std::time::Duration;

use crate::broker::inspector::Inspector;
use crate::broker::{self, Broker};
use crate::config::Config;
use crate::db::{self, outbox};
use crate::ledger::held::{self, State};
use crate::ledger::owed::{self, OwedCopies};
use crate::observe::metrics::{METRICS, Metrics};
use crate::pipeline::Pipeline;
use crate::support::threads;

const INTERVAL: Duration = Duration::from_secs(5);

/// Unlike the other jobs, these go on during an outage, and nothing waits for them to stop.
pub fn start(config: &Config, pipeline: &Arc<Pipeline>) {
    let (broker, pipeline) = (Broker::new(config), pipeline.clone());
    threads::spawn("queue-gauges", move || {
        loop {
            // It returns only when the connection fails.
            let _ = Inspector::connect(&broker).and_then(|inspector| watch_queues(&broker, inspector));
            METRICS.rabbitmq_up.set(Some(0));
            METRICS.queue_depth.set(None);
            std::thread::sleep(INTERVAL);
        }
    });
    threads::spawn("table-gauges", move || {
        loop {
            if !pipeline.db.is_ready() || read_tables(&pipeline).is_err() {
                forget_tables();
            }
            METRICS.postgres_up.set(Some(pipeline.db.is_ready().into()));
            std::thread::sleep(if pipeline.db.is_ready() { INTERVAL } else { INTERVAL / 20 });
        }
    });
}

fn watch_queues(broker: &Broker, mut inspector: Inspector) -> Result<(), broker::Error> {
    loop {
        let (routes, mut depths) = (&broker.config, Vec::new());
        for (name, route) in [("main", &routes.main), ("retry", &routes.retry), ("dead", &routes.dead)] {
            // A queue that is missing, or that this user may not see, has no series.
            match inspector.depth(route) {
                Err(broker::Error::Refused(..)) => {}
                depth => depths.extend(depth?.map(|depth| (name, depth.ready.into()))),
            }
        }
        METRICS.rabbitmq_up.set(Some(1));
        METRICS.queue_depth.set_each("queue", depths.into_iter());
        std::thread::sleep(INTERVAL);
    }
}

fn read_tables(Pipeline { db, stores, .. }: &Pipeline) -> Result<(), db::Error> {
    let owed = &owed::by_store(db, None)?;
    let each = |figure: fn(&OwedCopies) -> i64| {
        stores.iter().map(move |store| {
            (store.name(), owed.iter().find(|each| each.store == store.name()).map_or(0, figure))
        })
    };
    METRICS.owed_copies.set_each("store", each(|owed| owed.copies));
    METRICS.oldest_owed_seconds.set_each("store", each(|owed| owed.oldest_seconds));
    METRICS.dead_letters.set(Some(held::count(db, State::Dead)?));
    METRICS.parked_messages.set(Some(held::count(db, State::Parked)?));
    METRICS.outbox_lag_seconds.set(outbox::waiting(db)?.oldest_unsent_seconds.or(Some(0)));
    Ok(())
}

fn forget_tables() {
    let Metrics {
        owed_copies, oldest_owed_seconds, dead_letters, parked_messages, outbox_lag_seconds, ..
    } = &*METRICS;
    [owed_copies, oldest_owed_seconds, dead_letters, parked_messages, outbox_lag_seconds]
        .iter()
        .for_each(|gauge| gauge.set(None));
}
