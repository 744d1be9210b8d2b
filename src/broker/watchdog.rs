//! Timeouts for amiquip. None of its calls has one, but each returns when its socket is shut down.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use amiquip::ConnectionBlockedNotification as Notice;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::Error;
use crate::support::threads;
use crate::support::timer::Timer;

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

pub struct Watchdog {
    socket: TcpStream,
    /// The bytes that have crossed the socket since the last check. On a thin line, an answer waits behind them.
    pub progress: Arc<AtomicUsize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    timer: Option<Timer>,
    timed_out: bool,
    silent_since: Option<Instant>,
    notices: Option<Receiver<Notice>>,
    alarm: Alarm,
}

impl Watchdog {
    /// Its thread ends when it is dropped.
    pub fn on(socket: TcpStream) -> Arc<Self> {
        let watchdog = Arc::new(Self { socket, progress: Arc::default(), state: Mutex::default() });
        let watched = Arc::downgrade(&watchdog);
        threads::spawn("amqp-watchdog", move || {
            while watched.upgrade().map(|watchdog| watchdog.check()).is_some() {
                std::thread::sleep(Duration::from_millis(500));
            }
        });
        watchdog
    }

    pub fn watch_blocked(&self, notices: Receiver<Notice>, alarm: &Alarm) {
        let mut state = self.state.lock();
        (state.notices, state.alarm) = (Some(notices), alarm.clone());
    }

    /// Shuts the socket down after this time, whatever still crosses it.
    pub fn close_after(&self, time: Duration) {
        self.state.lock().timer = Some(Timer::until(Instant::now() + time));
    }

    /// Fails the call if the connection makes no progress for this time.
    pub fn within<T>(&self, time: Duration, call: impl FnOnce() -> amiquip::Result<T>) -> Result<T, Error> {
        self.state.lock().timer = Some(Timer::start(time, Instant::now()));
        let result = call();
        let mut state = self.state.lock();
        state.timer = None;
        result.map_err(|error| {
            if state.timed_out { Error::Unavailable("no answer in time".into()) } else { error.into() }
        })
    }

    pub fn silence(&self) -> Duration {
        self.state.lock().silent_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn check(&self) {
        let (State { timer, timed_out, silent_since, notices, alarm }, now) =
            (&mut *self.state.lock(), Instant::now());
        for notice in notices.iter().flat_map(Receiver::try_iter) {
            match &notice {
                Notice::Blocked(cause) => log::warn!(cause:%; "RabbitMQ blocks publishing"),
                Notice::Unblocked => log::info!("RabbitMQ allows publishing again"),
            }
            alarm.0.store(matches!(notice, Notice::Blocked(_)), Relaxed);
            *timer = timer.map(|_| Timer::start(CALL_TIMEOUT, now));
        }
        let progress = self.progress.swap(0, Relaxed);
        *silent_since = (progress == 0).then(|| silent_since.unwrap_or(now));
        let Some(timer) = timer else { return };
        timer.note_progress(progress, now);
        if timer.deadline() + if alarm.is_on() { ALARM_PATIENCE } else { Duration::ZERO } < now {
            *timed_out = true;
            // It fails only if the socket is closed already.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.state.lock().alarm.0.store(false, Relaxed);
    }
}
