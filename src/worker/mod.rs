//! `run`: the threads of the worker, and their life from start to shutdown.

mod group;
mod intake;
mod pool;
pub mod process;
mod queue;
mod report;
mod republisher;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use sd_notify::NotifyState;

use self::intake::Intake;
use self::pool::Pool;
use crate::broker::Broker;
use crate::config::Config;
use crate::db::Db;
use crate::observe::vitals::{Vitals, notify};
use crate::observe::{http, logger};
use crate::pipeline::Pipeline;
use crate::support::stop::Stop;
use crate::support::threads;
use crate::{jobs, ledger};

/// Time after the grace period for the last acks to leave and the connections to close.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// How long `/healthz` gets to say why, before a stuck process exits.
const STUCK_EXIT_AFTER: Duration = Duration::from_secs(5);

pub fn run(config: &Config) -> anyhow::Result<()> {
    process::check_open_files(config)?;
    let stop = process::stop_on_signals()?;
    logger::never_block();
    let vitals = Arc::new(Vitals::new());
    if let Some(address) = config.listen {
        http::serve(address, vitals.clone())?;
    }
    let (broker, pipeline) = (Broker::new(config), Arc::new(Pipeline::start(config, ledger::open(config))));
    let intake = Intake {
        pool: Pool::start(config, &pipeline),
        copies: republisher::start(config, &broker, &pipeline.db),
        config: config.clone(),
        broker,
        pipeline: pipeline.clone(),
        vitals: vitals.clone(),
        stop: stop.clone(),
    };
    // Each thread that must end in good order holds a sender.
    let (alive, ended) = crossbeam_channel::unbounded();
    jobs::start(config, &pipeline, &stop, &alive);
    threads::spawn("intake", move || _ = alive.send(intake.run()));
    log::info!(version = env!("CARGO_PKG_VERSION"), threads = config.threads; "started");
    notify(NotifyState::Ready);

    supervise(&stop, &vitals, &pipeline.db, &ended)?;

    notify(NotifyState::Stopping);
    let deadline = Instant::now() + config.shutdown_grace;
    while ended.recv_deadline(deadline + CLOSING_TIME).is_ok() {}
    pipeline.stores.wait_for_late_uploads(deadline);
    log::info!("stopped");
    Ok(())
}

/// Feeds the watchdog until a stop is requested. Fails if only a new process can help.
fn supervise(
    stop: &Stop,
    vitals: &Vitals,
    db: &Db,
    ended: &Receiver<anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let mut last_well = Instant::now();
    while !stop.requested() {
        vitals.set_stuck(db.is_stuck().then(|| "every PostgreSQL connection hangs".into()));
        match vitals.stuck_because() {
            None => {
                last_well = Instant::now();
                notify(NotifyState::Watchdog);
            }
            Some(reason) if last_well.elapsed() > STUCK_EXIT_AFTER => bail!("stuck: {reason}"),
            Some(_) => {}
        }
        match ended.recv_timeout(Duration::from_millis(500)) {
            Ok(result) => result?,
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
        }
    }
    Ok(())
}
