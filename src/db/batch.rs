//! Many threads' small writes as one statement and one commit.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::sql::Tx;
use super::{Db, Error};
use crate::support::threads::{self, Mailbox};

/// How long a batch gathers under load. A lone request never waits.
const LINGER: Duration = Duration::from_millis(2);

/// A write to one verification.
pub trait Request: Clone + Send + 'static {
    type Answer: Send;

    fn certify_id(&self) -> &str;

    /// Answers each of `batch`, in order. No two have the same id. `touch` ends a `SET` on the row.
    fn run(tx: &mut Tx, batch: &[Self], touch: &str) -> Result<Vec<Self::Answer>, Error>;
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
        let mut queue = self.queue.lock();
        let mut waiting = std::mem::take(&mut *queue);
        // One order for all instances avoids deadlocks. A repeated id waits for the next batch.
        waiting.sort_by(|a, b| a.0.certify_id().cmp(b.0.certify_id()));
        let mut batch: Vec<Waiting<R>> = Vec::with_capacity(waiting.len());
        for item in waiting {
            let repeated = batch.last().is_some_and(|last| last.0.certify_id() == item.0.certify_id());
            if repeated { queue.push(item) } else { batch.push(item) }
        }
        batch
    }
}

fn answer<R: Request>(db: &Db, batch: Vec<Waiting<R>>) {
    let (requests, replies): (Vec<R>, Vec<_>) = batch.into_iter().unzip();
    let mut answers = Vec::with_capacity(requests.len());
    if let Err(outage) = run_or_halve(db, &requests, true, &mut answers) {
        answers.resize_with(requests.len(), || Err(outage.clone()));
    }
    replies.iter().zip(answers).for_each(|(reply, answer)| reply.put(answer));
}

/// Halves a refused batch until the bad row stands alone, unless a probe shows that the database
/// refuses everyone. Fails only on such an outage.
fn run_or_halve<R: Request>(
    db: &Db,
    requests: &[R],
    first_try: bool,
    answers: &mut Vec<Result<R::Answer, Error>>,
) -> Result<(), Error> {
    let touch = db.ready.lock().ok_or_else(|| Error::Unavailable("it has not recovered yet".into()))?;
    let batch = requests.to_vec();
    match db.transaction(move |tx| R::run(tx, &batch, touch)) {
        Ok(all) => answers.extend(all.into_iter().map(Ok)),
        Err(outage @ Error::Unavailable(_)) => return Err(outage),
        Err(refusal) if requests.len() == 1 && !first_try => answers.push(Err(refusal)),
        Err(_) => {
            if first_try {
                db.probe().map_err(|error| Error::Unavailable(error.to_string()))?;
            }
            for half in requests.chunks(requests.len().div_ceil(2)) {
                run_or_halve(db, half, false, answers)?;
            }
        }
    }
    Ok(())
}
