//! Many threads' small writes as one statement and one commit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::schema::Shape;
use super::sql::Tx;
use super::{Db, Error};
use crate::support::threads::{self, Mailbox};

/// Refusals of this many rows, with no success between, are the database's fault and not theirs.
const MAX_REFUSED_ROWS: usize = 10;

/// A write to one verification.
pub trait Request: Clone + Send + Sync + 'static {
    type Answer: Send;

    /// How long a batch gathers, if the one before it had more than one request.
    const LINGER: Duration;

    fn certify_id(&self) -> &str;

    /// Answers each of `batch`, in order.
    fn run(tx: &mut Tx, batch: &[Self], shape: Shape) -> AllOrNothing<Self>;
}

pub type Reply<R> = Arc<Mailbox<Result<<R as Request>::Answer, Error>>>;
type Waiting<R> = (R, Reply<R>);

pub struct Batcher<R: Request> {
    queue: Mutex<Vec<Waiting<R>>>,
    filled: Condvar,
}

impl<R: Request> Batcher<R> {
    pub fn start(name: &str, db: Arc<Db>) -> Arc<Self> {
        let batcher = Arc::new(Self { queue: Mutex::new(Vec::new()), filled: Condvar::new() });
        let shared = batcher.clone();
        threads::spawn(name, move || {
            let (mut runner, mut busy) = (Runner { db, refused: HashSet::new() }, false);
            loop {
                let batch = shared.gather(busy);
                busy = batch.len() > 1;
                runner.answer(batch);
            }
        });
        batcher
    }

    /// The reply is filled once the request is committed, or has failed.
    pub fn submit(&self, request: R) -> Reply<R> {
        let answer = Mailbox::new();
        self.queue.lock().push((request, answer.clone()));
        self.filled.notify_one();
        answer
    }

    fn gather(&self, busy: bool) -> Vec<Waiting<R>> {
        self.filled.wait_while(&mut self.queue.lock(), |queue| queue.is_empty());
        if busy {
            std::thread::sleep(R::LINGER);
        }
        let mut batch = std::mem::take(&mut *self.queue.lock());
        // One order for all instances avoids deadlocks.
        batch.sort_by(|a, b| a.0.certify_id().cmp(b.0.certify_id()));
        batch
    }
}

type AllOrNothing<R> = Result<Vec<<R as Request>::Answer>, Error>;
type Answers<R> = Vec<Result<<R as Request>::Answer, Error>>;

/// Runs batches, and tells a bad row from an outage.
struct Runner {
    db: Arc<Db>,
    /// The ids that were refused since the last success.
    refused: HashSet<String>,
}

impl Runner {
    fn answer<R: Request>(&mut self, batch: Vec<Waiting<R>>) {
        let (requests, replies): (Vec<R>, Vec<_>) = batch.into_iter().unzip();
        let mut answers = Vec::with_capacity(requests.len());
        if let Err(outage) = self.run(&requests, &mut answers) {
            answers.resize_with(requests.len(), || Err(outage.clone()));
        }
        replies.iter().zip(answers).for_each(|(reply, answer)| reply.put(answer));
    }

    /// Fails only on an outage.
    fn run<R: Request>(&mut self, requests: &[R], answers: &mut Answers<R>) -> Result<(), Error> {
        match self.db.connections.statement(self.job(requests)?) {
            Ok(all) => self.accept::<R>(all, answers),
            Err(_) => {
                self.db.probe().map_err(|error| Error::Unavailable(error.to_string()))?;
                // If this is refused, the halves find their rows locked, and wait.
                let _ = self.db.connections.cancel_overdue();
                self.run_halves(requests, answers)?;
            }
        }
        Ok(())
    }

    /// Halves a batch until each bad row stands alone.
    fn run_halves<R: Request>(&mut self, requests: &[R], answers: &mut Answers<R>) -> Result<(), Error> {
        for half in requests.chunks(requests.len().div_ceil(2)) {
            match (self.db.transaction(self.job(half)?), half) {
                (Ok(all), _) => self.accept::<R>(all, answers),
                (Err(outage @ Error::Unavailable(_)), _) => return Err(outage),
                (Err(error), [request]) => {
                    let another = matches!(error, Error::Refused(_))
                        && self.refused.insert(request.certify_id().into());
                    if another && self.refused.len() >= MAX_REFUSED_ROWS {
                        let job = self.job(half)?;
                        return Err(self.db.refuses_all(&error, Arc::new(move |tx| job(tx).map(drop))));
                    }
                    answers.push(Err(error));
                }
                (Err(_), _) => self.run_halves(half, answers)?,
            }
        }
        Ok(())
    }

    fn accept<R: Request>(&mut self, all: Vec<R::Answer>, answers: &mut Answers<R>) {
        self.refused.clear();
        answers.extend(all.into_iter().map(Ok));
    }

    fn job<R: Request>(&self, requests: &[R]) -> Result<impl Fn(&mut Tx) -> AllOrNothing<R> + use<R>, Error> {
        let shape =
            self.db.probed.lock().ok_or_else(|| Error::Unavailable("it has not recovered yet".into()))?;
        let batch = requests.to_vec();
        Ok(move |tx: &mut Tx| R::run(tx, &batch, shape))
    }
}
