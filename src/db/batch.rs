//! Many threads' small writes as one statement and one commit.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::sql::Tx;
use super::{Db, Error};
use crate::support::threads::{self, Mailbox};

/// How long a batch gathers under load. A lone request never waits.
const LINGER: Duration = Duration::from_micros(500);

/// A write to one verification.
pub trait Request: Clone + Send + 'static {
    type Answer: Send;

    fn certify_id(&self) -> &str;

    /// Answers each of `batch`, in order.
    fn run(tx: &mut Tx, batch: &[Self], has_updated_at: bool) -> AllOrNothing<Self>;
}

type Waiting<R> = (R, Arc<Mailbox<Result<<R as Request>::Answer, Error>>>);

pub struct Batcher<R: Request> {
    queue: Mutex<Vec<Waiting<R>>>,
    filled: Condvar,
}

impl<R: Request> Batcher<R> {
    pub fn start(name: &str, db: Arc<Db>) -> Arc<Self> {
        let batcher = Arc::new(Self { queue: Mutex::new(Vec::new()), filled: Condvar::new() });
        let shared = batcher.clone();
        threads::spawn(name, move || {
            let mut busy = false;
            loop {
                let batch = shared.gather(busy);
                busy = batch.len() > 1;
                answer(&db, batch);
            }
        });
        batcher
    }

    /// Returns once the request is committed, or has failed.
    pub fn call(&self, request: R) -> Result<R::Answer, Error> {
        let answer = Mailbox::new();
        self.queue.lock().push((request, answer.clone()));
        self.filled.notify_one();
        answer.take()
    }

    fn gather(&self, busy: bool) -> Vec<Waiting<R>> {
        self.filled.wait_while(&mut self.queue.lock(), |queue| queue.is_empty());
        if busy {
            std::thread::sleep(LINGER);
        }
        let mut batch = std::mem::take(&mut *self.queue.lock());
        // One order for all instances avoids deadlocks.
        batch.sort_by(|a, b| a.0.certify_id().cmp(b.0.certify_id()));
        batch
    }
}

fn answer<R: Request>(db: &Db, batch: Vec<Waiting<R>>) {
    let (requests, replies): (Vec<R>, Vec<_>) = batch.into_iter().unzip();
    let mut answers = Vec::with_capacity(requests.len());
    if let Err(outage) = run(db, &requests, &mut answers) {
        answers.resize_with(requests.len(), || Err(outage.clone()));
    }
    replies.iter().zip(answers).for_each(|(reply, answer)| reply.put(answer));
}

type AllOrNothing<R> = Result<Vec<<R as Request>::Answer>, Error>;
type Answers<R> = Vec<Result<<R as Request>::Answer, Error>>;

/// Fails only on an outage. When a batch fails, a probe tells an outage from a bad row.
fn run<R: Request>(db: &Db, requests: &[R], answers: &mut Answers<R>) -> Result<(), Error> {
    match db.statement(job(db, requests)?) {
        Ok(all) => answers.extend(all.into_iter().map(Ok)),
        Err(_) => {
            db.probe().map_err(|error| Error::Unavailable(error.to_string()))?;
            run_halves(db, requests, answers)?;
        }
    }
    Ok(())
}

/// Halves a batch until each bad row stands alone.
fn run_halves<R: Request>(db: &Db, requests: &[R], answers: &mut Answers<R>) -> Result<(), Error> {
    for half in requests.chunks(requests.len().div_ceil(2)) {
        match db.transaction(job(db, half)?) {
            Ok(all) => answers.extend(all.into_iter().map(Ok)),
            Err(outage @ Error::Unavailable(_)) => return Err(outage),
            Err(refusal) if half.len() == 1 => answers.push(Err(refusal)),
            Err(_) => run_halves(db, half, answers)?,
        }
    }
    Ok(())
}

fn job<R: Request>(
    db: &Db,
    requests: &[R],
) -> Result<impl FnOnce(&mut Tx) -> AllOrNothing<R> + use<R>, Error> {
    let has_updated_at =
        db.ready.lock().ok_or_else(|| Error::Unavailable("it has not recovered yet".into()))?;
    let batch = requests.to_vec();
    Ok(move |tx: &mut Tx| R::run(tx, &batch, has_updated_at))
}
