//! What the pool's threads draw from: deliveries that a thread of their own has made ready.
//!
//! That thread works only when the pool has run out. So a backlog gathers into groups, which are
//! far cheaper to digest and to claim, and a lone message never waits for company.

use std::collections::VecDeque;
use std::sync::Arc;

use crossbeam_channel::Sender;

use super::Report;
use super::queue::Queue;
use crate::broker::subscription::Received;
use crate::config::Config;
use crate::message::material::Material;
use crate::message::outcome::Failure;
use crate::pipeline::{Pipeline, Ticket};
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
    ready: Queue<Ready>,
    ran_out: Arc<Mailbox<()>>,
}

impl Feed {
    pub fn start(config: &Config, pipeline: &Arc<Pipeline>) -> Arc<Self> {
        let feed = Arc::new(Self { delivered: Queue::new(), ready: Queue::new(), ran_out: Mailbox::new() });
        let (shared, config, pipeline) = (feed.clone(), config.clone(), pipeline.clone());
        threads::spawn("feeder", move || shared.keep_supplied(&config, &pipeline));
        feed
    }

    pub fn submit(&self, job: Job) {
        self.delivered.push(job);
    }

    pub fn next(&self) -> Ready {
        let ready = self.ready.take();
        if self.ready.is_empty() {
            self.ran_out.put(());
        }
        ready
    }

    /// Drops the jobs that no thread has started, and says how many.
    pub fn take_back(&self) -> usize {
        let count = self.delivered.drain().count() + self.ready.drain().count();
        self.ran_out.put(());
        count
    }

    fn keep_supplied(&self, config: &Config, pipeline: &Pipeline) {
        let mut recent_ids = VecDeque::new();
        loop {
            let size = |job: &Job| job.received.message.body.len();
            let jobs = batch::fill(self.delivered.burst(), GROUP_COUNT, GROUP_BYTES, size);
            let messages = jobs.iter().map(|job| &job.received.message);
            let materials = Material::from_messages(messages, config.max_message_bytes);
            let mut tickets: Vec<_> =
                materials.into_iter().map(|material| pipeline.admit(material?)).collect();
            for ticket in tickets.iter_mut().flatten() {
                // A repeat claims at its turn, when it may find the first one stored.
                if !recent_ids.contains(&ticket.material.certify_id) {
                    pipeline.claim_early(ticket);
                }
                recent_ids.push_front(ticket.material.certify_id.clone());
            }
            recent_ids.truncate(config.prefetch().into());
            jobs.into_iter().zip(tickets).for_each(|ready| self.ready.push(ready));
            while !self.ready.is_empty() {
                self.ran_out.take();
            }
        }
    }
}
