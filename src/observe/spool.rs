//! Log lines on their way to standard error, so that a reader who stops reading cannot stop the work.

use std::io::{Write, stderr};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const MAX_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spool {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    dropped: u64,
    writing: bool,
}

impl Spool {
    /// Never waits. When the spool is full, the line is dropped and counted.
    pub fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.lines.len() + line.len() > MAX_BYTES {
            state.dropped += 1;
        } else {
            state.lines.extend(line);
        }
        self.changed.notify_all();
    }

    /// Waits until all is written, but not for long.
    pub fn flush(&self) {
        let busy = |state: &mut State| state.writing || !state.lines.is_empty();
        self.changed.wait_while_for(&mut self.state.lock(), busy, FLUSH_TIMEOUT);
    }

    /// Writes the lines as they come. Never returns.
    pub fn write_out(&self) {
        loop {
            let mut state = self.state.lock();
            state.writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            let State { lines, dropped, .. } =
                std::mem::replace(&mut *state, State { writing: true, ..State::default() });
            drop(state);
            // One write a line, so that another writer to the same pipe cannot split a line.
            for line in lines.split_inclusive(|byte| *byte == b'\n') {
                // There is nowhere left to report a failure.
                let _ = stderr().write_all(line);
            }
            if dropped > 0 {
                log::error!(
                    lines = dropped; "log lines were dropped, because standard error was not being read"
                );
            }
        }
    }
}
