//! All input. Readers report what they found, or why they found nothing, and judge none of it.

mod files;
pub mod host;
pub mod nvml;
pub mod owners;
pub mod process;
