//! The connection thread: it hands deliveries out, decides what becomes of each, and acks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::group::Group;
use super::pool::{Delivery, Pool};
use super::queue::Queue;
use super::report::Report;
use super::republisher::Outbound;
use crate::broker::subscription::{Next, Subscription, Tag};
use crate::broker::{Broker, Error};
use crate::config::Config;
use crate::db;
use crate::flow::prefetch::Prefetch;
use crate::jobs::hand_back;
use crate::ledger::held::State;
use crate::message::Message;
use crate::message::outcome::{Failure, Reason};
use crate::observe::metrics::METRICS;
use crate::observe::outage::Outage;
use crate::observe::vitals::Vitals;
use crate::pipeline::Pipeline;
use crate::support::stop::{Backoff, Stop};

/// How often the thread looks up to see whether it should stop or pause.
const TICK: Duration = Duration::from_millis(250);

/// How long a pause waits for what is in flight.
const PAUSE_GRACE: Duration = Duration::from_secs(2);

pub struct Intake {
    pub pool: Arc<Pool>,
    pub copies: Arc<Queue<Outbound>>,
    pub config: Config,
    pub broker: Broker,
    pub pipeline: Arc<Pipeline>,
    pub vitals: Arc<Vitals>,
    pub stop: Stop,
}

/// The life of one connection. Reports travel on a channel that ends with it, so that none can
/// ever ack a delivery of the next.
struct Session<'a, 'b> {
    intake: &'a Intake,
    subscription: &'a mut Subscription<'b>,
    reports: (Sender<Report>, Receiver<Report>),
    recall: Stop,
    group: Group,
    /// Deliveries that another thread has yet to report on.
    handed_out: usize,
    met_outage: bool,
    after_lost_connection: bool,
}

impl Intake {
    /// Consumes until a stop is requested. Fails only if the queues or the keys do not match the configuration.
    pub fn run(&self) -> anyhow::Result<()> {
        // The queues are made at once, even if an outage keeps intake from starting.
        if let Err(error @ Error::Mismatch(_)) = self.broker.declare() {
            return Err(error.into());
        }
        let (outage, pause) = (Outage::new("service", "rabbitmq"), Outage::new("intake", "paused"));
        let (mut backoff, mut connection_was_lost) = (Backoff::new(), false);
        let mut prefetch = Prefetch::new(self.config.prefetch(), &self.config.memory.messages);
        while !self.stop.requested() {
            let began = Instant::now();
            if let Some(reason) = self.reason_to_pause()? {
                pause.report(&reason);
                self.vitals.set_idle(Some(format!("paused: {reason}")));
                self.stop.sleep(Duration::from_secs(1));
                continue;
            }
            pause.end();
            if !prefetch.has_memory() {
                self.stop.sleep(TICK / 5);
                continue;
            }
            let recall = Stop::default();
            let result =
                self.broker.subscribe(&self.config.broker.main.queue, &mut prefetch, |subscription| {
                    outage.end();
                    self.consume(subscription, &recall, connection_was_lost)
                });
            METRICS.in_flight.set(0);
            self.take_back_unstarted(&recall);
            self.copies.drain().for_each(drop);
            // A cut that a slow delivery caused does not repeat, so its message need not go through the retry queue.
            connection_was_lost = result.is_err() && !prefetch.was_just_cut();
            match result {
                Err(error @ Error::Mismatch(_)) => return Err(error.into()),
                Err(error) => {
                    outage.report(&error);
                    self.vitals.set_idle(Some(error.to_string()));
                }
                Ok(()) if prefetch.has_changed() && self.should_go_on() => continue,
                Ok(()) => {}
            }
            if began.elapsed() > Duration::from_secs(10) {
                backoff.reset();
            }
            self.stop.sleep(backoff.delay());
        }
        Ok(())
    }

    fn reason_to_pause(&self) -> Result<Option<String>, db::Error> {
        let Pipeline { db, stores, .. } = &*self.pipeline;
        match db.get_ready() {
            Err(error @ db::Error::WrongKey(_)) => return Err(error),
            Err(error) => return Ok(Some(error.to_string())),
            Ok(()) => stores.wait_for_first_probes(),
        }
        Ok(stores.outage())
    }

    fn should_go_on(&self) -> bool {
        !self.stop.requested() && self.pipeline.db.is_ready() && self.pipeline.stores.outage().is_none()
    }

    fn consume(
        &self,
        subscription: &mut Subscription,
        recall: &Stop,
        after_lost_connection: bool,
    ) -> Result<(), Error> {
        log::info!(
            queue:% = self.config.broker.main.queue, prefetch = subscription.prefetch(); "consuming"
        );
        self.vitals.set_idle(None);
        let reports = crossbeam_channel::unbounded();
        let mut session = Session {
            intake: self,
            subscription,
            reports,
            recall: recall.clone(),
            group: Group::new(),
            handed_out: 0,
            met_outage: false,
            after_lost_connection,
        };
        while !session.met_outage && self.should_go_on() && !session.subscription.prefetch_has_changed() {
            session.step()?;
        }
        let is_pause = !self.stop.requested() && (session.met_outage || !self.should_go_on());
        session.wind_down(is_pause)?;
        if is_pause && !self.stop.requested() {
            hand_back::run(subscription, &self.pipeline.db, State::Retrying, &self.stop)?;
        }
        Ok(())
    }

    /// Says how many deliveries no thread had started.
    fn take_back_unstarted(&self, recall: &Stop) -> usize {
        let unstarted = self.pool.take_back();
        recall.request();
        unstarted
    }
}

impl Session<'_, '_> {
    fn step(&mut self) -> Result<(), Error> {
        if self.group.is_due(self.intake.pool.load(), self.subscription.has_delivery()) {
            let deliveries = self.group.take();
            self.handed_out += deliveries.len();
            self.intake.pool.submit(deliveries);
        }
        let patience = self.group.wait(self.intake.pool.load()).unwrap_or(TICK);
        match self.subscription.next(&self.reports.1, patience)? {
            // The connection may go on failing, so its count is started again before it can reach the limit.
            Next::Delivery(received) if received.counted && self.after_lost_connection => {
                let failure = Reason::ConnectionLost
                    .because("the connection was lost while this message was being delivered");
                self.send_on(received.tag, received.message, &failure);
            }
            Next::Delivery(received) => {
                self.group.add(Delivery {
                    received,
                    reports: self.reports.0.clone(),
                    recall: self.recall.clone(),
                });
            }
            Next::Event(report) => self.act_on_reports(report)?,
            Next::Nothing => {}
        }
        METRICS.in_flight.set(self.subscription.held() as i64);
        self.intake.vitals.caught_up_to(self.subscription.oldest_unacked().unwrap_or_else(Instant::now));
        Ok(())
    }

    /// Acts on `first`, and on all reports that have come since.
    fn act_on_reports(&mut self, first: Report) -> Result<(), Error> {
        let (mut acks, later) = (Vec::new(), self.reports.1.clone());
        for report in std::iter::once(first).chain(later.try_iter()) {
            self.handed_out -= 1;
            match report {
                Report::Ack(tag) => acks.push(tag),
                Report::Failed(tag, failed) => self.send_on(tag, failed.0, &failed.1),
                Report::Outage => {
                    METRICS.count("requeued");
                    self.met_outage = true;
                }
            }
        }
        acks.iter().for_each(|tag| METRICS.message_seconds.observe(tag.arrived.elapsed().as_secs_f64()));
        self.subscription.ack(acks)
    }

    /// Asks the republisher to copy the message to the retry or dead-letter queue.
    fn send_on(&mut self, tag: Tag, mut message: Message, failure: &Failure) {
        let Config { memory, max_retries, .. } = &self.intake.config;
        let _for_the_new_body = memory.scratch.reserve(message.body.len());
        let fate = failure.mark(&mut message, *max_retries);
        self.subscription.replace_body(&tag, &message.body);
        self.handed_out += 1;
        self.intake.copies.push(Outbound { tag, fate, message, reports: self.reports.0.clone() });
    }

    /// Finishes what has been started. Only a stop or a pause limits the time for that.
    fn wind_down(&mut self, is_pause: bool) -> Result<(), Error> {
        let intake = self.intake;
        self.group.take();
        self.handed_out -= intake.take_back_unstarted(&self.recall);
        // On a thin line, the answer would come only after all that is prefetched.
        if !self.subscription.is_receiving() {
            self.subscription.cancel()?;
        }
        let mut deadline = None;
        loop {
            if deadline.is_none() && (is_pause || !intake.should_go_on()) {
                let (state, grace) = match intake.stop.requested() {
                    true => ("stopping", intake.config.shutdown_grace),
                    false => ("pausing", PAUSE_GRACE),
                };
                intake.vitals.set_idle(Some(state.into()));
                deadline = Some(Instant::now() + grace);
            }
            if self.handed_out == 0 {
                return Ok(());
            }
            match self.reports.1.recv_deadline(deadline.unwrap_or_else(|| Instant::now() + TICK)) {
                Ok(report) => self.act_on_reports(report)?,
                Err(_) if deadline.is_some() => return Ok(()),
                Err(_) => {}
            }
        }
    }
}
