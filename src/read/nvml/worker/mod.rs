//! The child process that loads NVML. Each task has a thread, so that a stuck call delays no other.
//! One thread always listens and makes no call, so the worker always hears its parent.

mod calls;
mod crash;
mod details;
mod device_files;
mod errors;
mod evidence;
mod fabric;
mod identity;
mod library;
mod listen;
mod nvlinks;
mod parent;
mod probe;
mod task;
mod threads;
mod xids;

pub use listen::main;
