//! Asking the kernel to schedule this process as a batch job.
//!
//! By default a thread that is woken interrupts the one that woke it. A message passes between
//! threads several times, and those interruptions cost up to a sixth of its CPU.

use thread_priority::NormalThreadSchedulePolicy::{Batch, Other};
use thread_priority::ThreadSchedulePolicy::Normal;
use thread_priority::{
    ThreadPriority, set_thread_priority_and_policy, thread_native_id, thread_schedule_policy,
};

/// Threads inherit this, so it must come before them. An operator's own policy or niceness is kept.
pub fn as_batch() {
    if thread_schedule_policy() == Ok(Normal(Other)) && rustix::process::getpriority_process(None) == Ok(0) {
        let niceness_of_zero = ThreadPriority::Os(Default::default());
        // A sandbox may refuse, and the program works all the same.
        let _ = set_thread_priority_and_policy(thread_native_id(), niceness_of_zero, Normal(Batch));
    }
}
