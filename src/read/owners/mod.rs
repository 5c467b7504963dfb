//! Who holds a GPU: Kubernetes pods, Slurm jobs and users.

pub mod kubelet;
pub mod slurm;
pub mod users;
