//! All input. Readers report what they found, or why they found nothing, and judge none of it.

pub mod cgroup;
pub mod claims;
mod files;
pub mod gpu_nodes;
pub mod hwloc;
pub mod kubelet;
pub mod memory;
#[cfg(feature = "static-hwloc")]
mod no_udev;
pub mod numa;
pub mod nvml;
pub mod pci;
pub mod process;
pub mod slurm;
pub mod users;
pub mod xml;
