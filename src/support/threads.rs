//! Starting threads, and passing one value between two of them.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// Small enough that the kernel never backs a stack with a huge page.
const STACK_BYTES: usize = 512 * 1024;

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    exit_unless_started(thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work));
}

fn exit_unless_started<T>(started: std::io::Result<T>) {
    if let Err(error) = started {
        log::error!(cause:% = error; "cannot start a thread; lower worker.threads or raise the task limit");
        log::logger().flush();
        std::process::exit(1);
    }
}

/// Runs `work` on each item with `threads` threads, and hands each result to `done` as it comes.
/// Items are drawn only as threads fall free, so `items` may be of any length.
pub fn for_each<T: Send, R: Send>(
    threads: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> R + Sync,
    done: impl FnMut(R),
) {
    let items = Mutex::new(items.fuse());
    let next = || items.lock().next();
    let (results, finished) = crossbeam_channel::bounded(threads);
    thread::scope(|scope| {
        for _ in 0..threads {
            let (results, work) = (results.clone(), &work);
            let run = move || std::iter::from_fn(next).try_for_each(|item| results.send(work(item)));
            exit_unless_started(thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run));
        }
        drop(results);
        finished.iter().for_each(done);
    });
}

/// Holds one value for one waiting thread. Unlike a channel it parks at once, without spinning.
pub struct Mailbox<T> {
    value: Mutex<Option<T>>,
    filled: Condvar,
}

impl<T> Mailbox<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { value: Mutex::new(None), filled: Condvar::new() })
    }

    pub fn put(&self, value: T) {
        *self.value.lock() = Some(value);
        self.filled.notify_one();
    }

    pub fn take(&self) -> T {
        let mut value = self.value.lock();
        loop {
            match value.take() {
                Some(value) => return value,
                None => self.filled.wait(&mut value),
            }
        }
    }

    pub fn take_until(&self, deadline: Instant) -> Option<T> {
        let mut value = self.value.lock();
        self.filled.wait_while_until(&mut value, |value| value.is_none(), deadline);
        value.take()
    }
}
