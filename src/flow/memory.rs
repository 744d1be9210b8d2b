//! `worker.max_memory_mb`, divided among the parts of the process that hold messages.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::batch::MAX_BYTES as MAX_BATCH_BYTES;
use super::buffers::Buffers;

/// The program, its connections to RabbitMQ and PostgreSQL, and batches of small messages.
const BASE_BYTES: usize = 20_000_000;

/// The stack and the connection that each of `worker.threads` can have for each store.
const CONNECTION_BYTES: usize = 120_000;

/// What the buffers of its uploads can add to one message.
const BUFFER_BYTES: usize = 256 << 10;

/// No part waits for memory of another, so none can block another for good.
#[derive(Clone)]
pub struct Memory {
    /// Deliveries from the main queue, or the messages of a command.
    pub messages: Budget,
    /// Late uploads and repairs.
    pub background: Budget,
    /// Dead letters on their way to PostgreSQL.
    pub dead_letters: Budget,
    /// The copy that checking or marking a message makes for a moment.
    pub scratch: Budget,
    pub buffers: Buffers,
}

impl Memory {
    /// Fails with the least `total` that is enough. Storing a message takes `copies` of it.
    pub fn divide(
        total: usize,
        max_message: usize,
        connections: usize,
        copies: usize,
    ) -> Result<Self, usize> {
        let (one, stored) =
            (cost(max_message, 1).max(MAX_BATCH_BYTES), cost(max_message, copies).max(MAX_BATCH_BYTES));
        // One message for each of the four budgets, and two for a batch of the relay or of overdue
        // retries, which is copied once on its way.
        let needed = BASE_BYTES + connections * CONNECTION_BYTES + 3 * stored + 3 * one;
        let tenth = total.checked_sub(needed).ok_or(needed)? / 10;
        Ok(Self {
            messages: Budget::for_copies(stored + 8 * tenth, copies),
            background: Budget::for_copies(stored + tenth, copies),
            dead_letters: Budget::for_copies(stored, copies),
            scratch: Budget::new(one),
            buffers: Buffers::new(tenth.min(32 << 20)),
        })
    }
}

/// The memory that a message of `size` bytes takes while it is worked on.
fn cost(size: usize, copies: usize) -> usize {
    copies * (size + 2048) + size.min(BUFFER_BYTES)
}

/// Memory for messages. One that is larger than all of it can still be had, alone.
#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    capacity: usize,
    copies: usize,
    used: Mutex<usize>,
    freed: Condvar,
    /// Held by the thread that is served next, so that small messages cannot keep a large one waiting.
    turn: Mutex<()>,
}

/// Gives its memory back when it is dropped.
pub struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self::for_copies(capacity, 1)
    }

    fn for_copies(capacity: usize, copies: usize) -> Self {
        Self(Arc::new(Shared {
            capacity,
            copies,
            used: Mutex::new(0),
            freed: Condvar::new(),
            turn: Mutex::new(()),
        }))
    }

    /// How many messages of this size it holds.
    pub fn holds(&self, size: usize) -> usize {
        self.0.capacity / self.cost(size)
    }

    /// How many more it has room for now.
    pub fn room_for(&self, size: usize) -> usize {
        (self.0.capacity - *self.0.used.lock()) / self.cost(size)
    }

    /// Waits until there is room for a message of this size.
    pub fn reserve(&self, size: usize) -> Reservation {
        let (bytes, _turn, mut used) = (self.cost(size), self.0.turn.lock(), self.0.used.lock());
        self.0.freed.wait_while(&mut used, |used| *used + bytes > self.0.capacity);
        self.take(&mut used, bytes)
    }

    pub fn try_reserve(&self, size: usize) -> Option<Reservation> {
        let (bytes, mut used) = (self.cost(size), self.0.used.lock());
        (*used + bytes <= self.0.capacity).then(|| self.take(&mut used, bytes))
    }

    fn take(&self, used: &mut usize, bytes: usize) -> Reservation {
        *used += bytes;
        Reservation { budget: self.clone(), bytes }
    }

    fn cost(&self, size: usize) -> usize {
        cost(size, self.0.copies).min(self.0.capacity)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.budget.0.used.lock() -= self.bytes;
        self.budget.0.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_larger_than_the_budget_gets_all_of_it_once_it_is_free() {
        let budget = Budget::new(1 << 20);
        let small = budget.try_reserve(1000).unwrap();
        assert!(budget.try_reserve(1 << 30).is_none());
        let large = std::thread::scope(|scope| {
            let waiting = scope.spawn(|| budget.reserve(1 << 30));
            drop(small);
            waiting.join().unwrap()
        });
        assert_eq!(budget.room_for(0), 0);
        drop(large);
        assert_eq!(budget.room_for(0), budget.holds(0));
    }

    #[test]
    fn the_least_total_that_is_named_is_enough_and_one_byte_less_is_not() {
        let needed = Memory::divide(0, 16 << 20, 64, 1).err().unwrap();
        assert!(
            Memory::divide(needed, 16 << 20, 64, 1).is_ok()
                && Memory::divide(needed - 1, 16 << 20, 64, 1).is_err()
        );
    }
}
