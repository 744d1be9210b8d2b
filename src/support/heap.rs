//! Settings for glibc's allocator, so that memory which is freed is free for any use.

use std::env;
use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// From this size, memory comes straight from the kernel. In the heap, the holes of large messages would
/// not fit the next size.
pub const LARGE_BYTES: usize = 256 << 10;

const SETTINGS: [(&str, &dyn Display); 4] = [
    // Each further heap keeps the most that it ever held, and every reconnect reads on a new thread.
    ("MALLOC_ARENA_MAX", &1),
    ("MALLOC_MMAP_THRESHOLD_", &LARGE_BYTES),
    // With the setting above, the default would shrink the heap after almost every message.
    ("MALLOC_TRIM_THRESHOLD_", &(4 << 20)),
    // Each thread keeps freed blocks up to this size for itself. With the default, 200 threads keep 4 MB.
    ("GLIBC_TUNABLES", &"glibc.malloc.tcache_max=128"),
];

/// Marks the second start. The settings cannot, since glibc may remove them if the file has capabilities.
const RESTARTED: &str = "IDENTITY_UPLOADER_RESTARTED";

/// glibc reads its settings only at the start, so this starts the program anew, under the same id.
/// An operator's own values are kept.
pub fn configure() {
    if let (None, Ok(program)) = (env::var_os(RESTARTED), env::current_exe()) {
        let missing = SETTINGS.into_iter().filter(|(name, _)| env::var_os(name).is_none());
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // It returns only if it fails, and the program works all the same.
        let _ = Command::new(program)
            .arg0(name)
            .args(arguments)
            .envs(missing.map(|(name, value)| (name, value.to_string())))
            .env(RESTARTED, "1")
            .exec();
    }
}
