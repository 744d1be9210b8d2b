//! The bodies of deliveries, which bypass amiquip: it would take any number of bytes, and copy each twice.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::flow::buffers::{Buffer, Buffers};
use crate::flow::memory::{Budget, Reservation};

/// Where a connection's screen puts them, in the order of their deliveries.
pub struct Bodies {
    memory: Budget,
    buffers: Buffers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arrived: VecDeque<Body>,
    arriving_since: Option<Instant>,
}

pub struct Body {
    pub size: usize,
    /// `None` if there was no memory for it. Its bytes are then dropped as they arrive.
    kept: Option<(Buffer, Reservation)>,
}

impl Bodies {
    pub fn new(memory: &Budget, buffers: &Buffers) -> Arc<Self> {
        Arc::new(Self { memory: memory.clone(), buffers: buffers.clone(), state: Mutex::default() })
    }

    pub fn begin(&self, size: usize) -> Body {
        self.state.lock().arriving_since = Some(Instant::now());
        Body { size, kept: self.memory.try_reserve(size).map(|memory| (self.buffers.take(size), memory)) }
    }

    pub fn finish(&self, body: Body) {
        let mut state = self.state.lock();
        state.arrived.push_back(body);
        state.arriving_since = None;
    }

    pub fn take(&self) -> Option<Body> {
        self.state.lock().arrived.pop_front()
    }

    /// For how long a body has been arriving, if one is part-way here.
    pub fn arriving_for(&self) -> Option<Duration> {
        self.state.lock().arriving_since.map(|since| since.elapsed())
    }

    /// How many have begun to arrive, and are not taken yet.
    pub fn count(&self) -> usize {
        let state = self.state.lock();
        state.arrived.len() + usize::from(state.arriving_since.is_some())
    }
}

impl Body {
    pub fn dropped(size: usize) -> Self {
        Self { size, kept: None }
    }

    pub fn buffer(&mut self) -> Option<&mut [u8]> {
        self.kept.as_mut().map(|(buffer, _)| &mut buffer.bytes[..])
    }

    pub fn into_bytes(self) -> Option<(Bytes, Reservation)> {
        self.kept.map(|(buffer, memory)| (Bytes::from_owner(buffer), memory))
    }
}
