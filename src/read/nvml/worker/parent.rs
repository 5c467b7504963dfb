//! The worker's way of talking to its parent, and of ending.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use crate::read::nvml::protocol::{self, Report};

static SOCKET: LazyLock<Mutex<File>> = LazyLock::new(|| {
    let socket = io::stdin().as_fd().try_clone_to_owned();
    Mutex::new(socket.unwrap_or_else(|_| exit(1)).into())
});

/// Ends the worker if the parent is gone.
pub fn report(message: Report) {
    send(&protocol::encode(&message));
}

/// Sends reports that are already encoded. Ends the worker if the parent is gone.
pub fn send(lines: &[u8]) {
    if lock(&SOCKET).write_all(lines).is_err() {
        exit(0);
    }
}

pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions. Unlike `exit`, it runs none of the library's
    // destructors, which can block.
    unsafe { libc::_exit(code) }
}

/// A panic ends the worker before it unwinds, so no lock is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
