//! Deadlines for amiquip. None of its calls has one, but each returns when its socket is shut down.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use amiquip::ConnectionBlockedNotification as Notice;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::Error;
use crate::support::threads;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ALARM_PATIENCE: Duration = Duration::from_mins(5);

/// Whether the broker blocks a publisher for lack of memory or disk.
#[derive(Clone, Default)]
pub struct Alarm(Arc<AtomicBool>);

impl Alarm {
    pub fn is_on(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub struct Fuse {
    socket: TcpStream,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    deadline: Option<Instant>,
    blown: bool,
    notices: Option<Receiver<Notice>>,
    alarm: Alarm,
}

impl Fuse {
    /// Its thread ends when it is dropped.
    pub fn on(socket: TcpStream) -> Arc<Self> {
        let fuse = Arc::new(Self { socket, state: Mutex::default() });
        let watched = Arc::downgrade(&fuse);
        threads::spawn("amqp-fuse", move || {
            while watched.upgrade().map(|fuse| fuse.check()).is_some() {
                std::thread::sleep(Duration::from_millis(500));
            }
        });
        fuse
    }

    pub fn heed(&self, notices: Receiver<Notice>, alarm: &Alarm) {
        let mut state = self.state.lock();
        (state.notices, state.alarm) = (Some(notices), alarm.clone());
    }

    pub fn light(&self, time: Duration) {
        self.state.lock().deadline = Some(Instant::now() + time);
    }

    pub fn within<T>(&self, time: Duration, call: impl FnOnce() -> amiquip::Result<T>) -> Result<T, Error> {
        self.light(time);
        let result = call();
        let mut state = self.state.lock();
        state.deadline = None;
        result.map_err(|error| {
            if state.blown { Error::Unavailable("no answer in time".into()) } else { error.into() }
        })
    }

    fn check(&self) {
        let State { deadline, blown, notices, alarm } = &mut *self.state.lock();
        for notice in notices.iter().flat_map(Receiver::try_iter) {
            match &notice {
                Notice::Blocked(cause) => log::warn!("RabbitMQ blocks publishing cause={cause:?}"),
                Notice::Unblocked => log::info!("RabbitMQ allows publishing again"),
            }
            alarm.0.store(matches!(notice, Notice::Blocked(_)), Relaxed);
            *deadline = deadline.map(|_| Instant::now() + CALL_TIMEOUT);
        }
        let patience = if alarm.is_on() { ALARM_PATIENCE } else { Duration::ZERO };
        if deadline.is_some_and(|deadline| deadline + patience < Instant::now()) {
            *blown = true;
            // It fails only if the socket is closed already.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        self.state.lock().alarm.0.store(false, Relaxed);
    }
}
