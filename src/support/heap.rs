//! One heap for all threads.
//!
//! glibc gives threads heaps of their own, and each keeps the most that it ever held. Every
//! reconnect reads messages on a new thread, so memory would grow to many times the prefetch.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

const SETTING: &str = "MALLOC_ARENA_MAX";

/// glibc reads its setting only at the start, so this starts the program anew, under the same id.
pub fn use_only_one() {
    if let (None, Ok(program)) = (env::var_os(SETTING), env::current_exe()) {
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // It returns only if it fails, and the program works all the same.
        let _ = Command::new(program).arg0(name).args(arguments).env(SETTING, "1").exec();
    }
}
