//! Who holds a GPU: Kubernetes pods, Slurm jobs and users.

pub mod kubelet;
mod pod_resources;
pub mod slurm;
pub mod users;
