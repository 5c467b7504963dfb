//! Everything that was read at one time, with nothing concluded.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    Allocation, Bus, Claims, CpuSet, Cpus, Driver, IdSet, Limits, Node, NodeId, NodeSet,
    NvmlStatus, Ram, Scheduler,
};

/// A value, or the reason there is none.
pub type Reading<T> = Result<T, Gap>;

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Gap {
    #[error("not supported here")]
    Unsupported,
    #[error("permission denied")]
    Denied,
    #[error("the GPU is lost")]
    Lost,
    #[error("the GPU needs a reset")]
    NeedsReset,
    #[error("the driver gave an unknown error")]
    Unknown,
    #[error("no answer in time")]
    Late,
    #[error("{0}")]
    Failed(String),
}

/// The gap of a reading that should have been there.
pub fn failure<T>(reading: &Reading<T>) -> Option<&Gap> {
    reading
        .as_ref()
        .err()
        .filter(|gap| **gap != Gap::Unsupported)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Cpu,
    Numa,
    Memory,
    Cgroup,
    Pci,
    GpuNodes,
    Nvml,
    Claims,
    Users,
    Slurm,
    Kubernetes,
    Xml,
}

#[derive(Clone, Debug)]
pub struct Health {
    /// The first thing that it failed to read.
    pub problem: Option<Gap>,
    pub duration: Duration,
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub started: Instant,
    pub timestamp: SystemTime,
    pub cpus: Reading<Arc<Cpus>>,
    pub nodes: Reading<Vec<Node>>,
    /// The nodes that are a GPU's memory.
    pub gpu_nodes: Reading<NodeSet>,
    pub ram: Ram,
    pub limits: Limits,
    pub bus: Reading<Bus>,
    pub driver: Driver,
    /// Elsewhere, the driver hides other processes from us.
    pub in_host_pid_namespace: bool,
    pub claims: Reading<Claims>,
    /// An entry for each scheduler that is on.
    pub allocations: BTreeMap<Scheduler, Reading<Vec<Allocation>>>,
    /// Present if users are on.
    pub user_names: Option<Arc<BTreeMap<u32, String>>>,
    pub sources: BTreeMap<Source, Health>,
}

impl Sample {
    /// A sample for which nothing has arrived yet.
    pub fn pending() -> Self {
        Self {
            started: Instant::now(),
            timestamp: SystemTime::now(),
            cpus: Err(Gap::Late),
            nodes: Err(Gap::Late),
            gpu_nodes: Err(Gap::Late),
            ram: Ram::unread(Gap::Late),
            limits: Limits::unread(Gap::Late),
            bus: Err(Gap::Late),
            driver: Driver::without_gpus(NvmlStatus::Starting),
            in_host_pid_namespace: false,
            claims: Err(Gap::Late),
            allocations: BTreeMap::new(),
            user_names: None,
            sources: BTreeMap::new(),
        }
    }

    /// By id.
    pub fn nodes(&self) -> &[Node] {
        self.nodes.as_deref().unwrap_or_default()
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes().get(
            self.nodes()
                .binary_search_by_key(&id, |node| node.id)
                .ok()?,
        )
    }

    /// The cores with at least one PU in the set; unknown where the machine describes no cores.
    pub fn cores_in(&self, set: &CpuSet) -> Option<usize> {
        let core_of = &self
            .cpus
            .as_ref()
            .ok()
            .filter(|cpus| cpus.cores > 0)?
            .core_of;
        Some(
            set.iter()
                .filter_map(|pu| core_of.get(&pu).copied())
                .collect::<IdSet>()
                .len(),
        )
    }
}
