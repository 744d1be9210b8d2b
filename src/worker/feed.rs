//! What the pool's threads draw from: deliveries that a thread of their own has made ready.
//!
//! That thread works only when the pool is running out. So a backlog gathers into groups, which are
//! far cheaper to digest and to claim, and a lone message never waits for company.

use std::sync::Arc;

use crossbeam_channel::Sender;
use parking_lot::{Mutex, MutexGuard};

use super::Report;
use super::queue::Queue;
use crate::broker::subscription::Received;
use crate::config::Config;
use crate::message::material::Material;
use crate::message::outcome::Failure;
use crate::pipeline::{EarlyClaims, Pipeline, Ticket};
use crate::support::threads::Mailbox;
use crate::support::{batch, threads};

/// Sixteen digests fill the vector lanes. The bytes bound the copy that parsing makes of a group.
const GROUP_COUNT: usize = 16;
const GROUP_BYTES: usize = 16 << 20;

pub struct Job {
    pub received: Box<Received>,
    pub reports: Sender<Report>,
}

type Ready = (Job, Result<Ticket, Failure>);

pub struct Feed {
    delivered: Queue<Job>,
    /// Held while a group is in neither queue.
    in_hand: Mutex<()>,
    ready: Queue<Ready>,
    /// The next group is begun this early, so that its claims are in by the time it is needed.
    low_mark: usize,
    bell: Arc<Mailbox<()>>,
}

impl Feed {
    pub fn start(config: &Config, pipeline: &Arc<Pipeline>) -> Arc<Self> {
        let feed = Arc::new(Self {
            delivered: Queue::new(),
            in_hand: Mutex::new(()),
            ready: Queue::new(),
            low_mark: config.threads / 8,
            bell: Mailbox::new(),
        });
        let (shared, config, pipeline) = (feed.clone(), config.clone(), pipeline.clone());
        threads::spawn("feeder", move || shared.keep_supplied(&config, &pipeline));
        feed
    }

    pub fn submit(&self, job: Job) {
        self.delivered.push(job);
        self.wake_if_due();
    }

    pub fn next(&self) -> Ready {
        let ready = self.ready.take();
        self.wake_if_due();
        ready
    }

    /// Drops the jobs that no thread has started, and says how many.
    pub fn take_back(&self) -> usize {
        let _none_in_hand = self.in_hand.lock();
        self.delivered.drain().count() + self.ready.drain().count()
    }

    fn group_is_due(&self) -> bool {
        self.ready.len() <= self.low_mark && self.delivered.len() > 0
    }

    fn wake_if_due(&self) {
        if self.group_is_due() {
            self.bell.put(());
        }
    }

    fn keep_supplied(&self, config: &Config, pipeline: &Pipeline) {
        let mut early_claims = EarlyClaims::new(pipeline, config.prefetch().into());
        loop {
            while !self.group_is_due() {
                self.bell.take();
            }
            let in_hand = self.in_hand.lock();
            let size = |job: &Job| job.received.message.body.len();
            let jobs = batch::fill(self.delivered.drain(), GROUP_COUNT, GROUP_BYTES, size);
            let messages = jobs.iter().map(|job| &job.received.message);
            let materials = Material::from_messages(messages, config.max_message_bytes);
            let mut tickets: Vec<_> =
                materials.into_iter().map(|material| pipeline.admit(material?)).collect();
            tickets.iter_mut().flatten().for_each(|ticket| early_claims.make(ticket));
            jobs.into_iter().zip(tickets).for_each(|ready| self.ready.push(ready));
            MutexGuard::unlock_fair(in_hand);
        }
    }
}
