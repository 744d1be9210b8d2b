//! One object to several stores at once, without letting a sick one hold up the rest.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::Store;
use super::error::{Class, Error};
use super::health::MIN_GRACE;
use crate::message::material::Material;

/// How one store's part of an upload ended, as far as the message is concerned.
#[derive(Clone)]
pub enum Attempt {
    Taken,
    Failed(Error),
    /// It missed its grace. The PUT runs on, and may still land.
    Straggling,
}

pub struct Upload<F> {
    pub material: Arc<Material>,
    /// No PUT runs past this.
    pub deadline: Instant,
    /// Some other store has the object already, so the grace starts now.
    pub safe_already: bool,
    /// Called, on the store's thread, for each straggler that lands.
    pub landed_late: F,
}

struct Race<F> {
    upload: Upload<F>,
    state: Mutex<State>,
    all_ended: Condvar,
}

struct State {
    /// `None` while the PUT runs and is still waited for.
    attempts: Vec<Option<Attempt>>,
    safe_since: Option<Instant>,
}

impl<F: Fn(&Material, &Store) + Send + Sync + 'static> Upload<F> {
    /// Returns one attempt for each of `stores`, in their order.
    pub fn send_to(self, stores: &[&Arc<Store>]) -> Vec<Attempt> {
        let began = Instant::now();
        let state =
            State { attempts: vec![None; stores.len()], safe_since: self.safe_already.then_some(began) };
        let race = Arc::new(Race { upload: self, state: Mutex::new(state), all_ended: Condvar::new() });
        for (index, &store) in stores.iter().enumerate() {
            let (runner, target) = (race.clone(), store.clone());
            if !store.health.in_service() {
                race.finish(index, store, Err(store.left_out()));
            } else if store.lanes.start(began, move |()| runner.run(index, &target)).is_err() {
                race.finish(
                    index,
                    store,
                    Err(Error::new(Class::Passing, "too many earlier uploads are still running")),
                );
            }
        }
        race.wait(stores, began)
    }
}

impl<F: Fn(&Material, &Store)> Race<F> {
    fn run(&self, index: usize, store: &Store) {
        self.finish(index, store, store.put(&self.upload.material, self.upload.deadline));
    }

    fn finish(&self, index: usize, store: &Store, result: Result<(), Error>) {
        let mut state = self.state.lock();
        if matches!(state.attempts[index], Some(Attempt::Straggling)) {
            drop(state);
            if result.is_ok() {
                (self.upload.landed_late)(&self.upload.material, store);
            }
            return;
        }
        store.health.attempt_ended(&result);
        if result.is_ok() {
            state.safe_since.get_or_insert_with(Instant::now);
        }
        state.attempts[index] = Some(result.map_or_else(Attempt::Failed, |()| Attempt::Taken));
        let all_ended = state.attempts.iter().all(Option::is_some);
        drop(state);
        if all_ended {
            self.all_ended.notify_one();
        }
    }

    /// Only the last PUT to end wakes this thread. It looks up by itself often enough to catch
    /// the end of the shortest grace.
    fn wait(&self, stores: &[&Arc<Store>], began: Instant) -> Vec<Attempt> {
        let mut state = self.state.lock();
        loop {
            let (now, safe_since) = (Instant::now(), state.safe_since);
            let mut look_again = None;
            for (attempt, store) in
                state.attempts.iter_mut().zip(stores).filter(|(attempt, _)| attempt.is_none())
            {
                // An object that was slow for the first store gets as long again from the others.
                let grace_ends = safe_since.map(|since| since + store.health.grace().max(since - began));
                if grace_ends.is_some_and(|end| end <= now) || !store.health.in_service() {
                    store.health.missed_grace(safe_since.unwrap_or(began));
                    *attempt = Some(Attempt::Straggling);
                } else {
                    let next = look_again.unwrap_or(now + MIN_GRACE);
                    look_again = Some(grace_ends.map_or(next, |end| end.min(next)));
                }
            }
            match look_again {
                Some(moment) => self.all_ended.wait_until(&mut state, moment),
                None => return state.attempts.iter().flatten().cloned().collect(),
            };
        }
    }
}
