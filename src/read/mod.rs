//! All input. Readers report what they found, or why they found nothing, and judge none of it.

pub mod assignments;
mod files;
pub mod host;
pub mod kernel_log;
pub mod launcher;
pub mod nvml;
pub mod owners;
pub mod process;
pub mod remote;
pub mod xids;
