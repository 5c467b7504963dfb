//! What was read about CPUs, NUMA nodes and RAM.

use std::collections::BTreeMap;

use super::{CpuSet, Gap, NodeId, NodeSet, Reading};

/// The online CPUs of the whole machine.
#[derive(Clone, Debug)]
pub struct Cpus {
    pub online: CpuSet,
    pub packages: Vec<CpuSet>,
    pub cores: usize,
    /// For each PU, a number that those of one core share.
    pub core_of: BTreeMap<u32, u32>,
}

impl Cpus {
    pub fn new(online: CpuSet, packages: Vec<CpuSet>, cores: &[CpuSet]) -> Self {
        let mut core_of = BTreeMap::new();
        for (number, core) in (0..).zip(cores) {
            core_of.extend(core.iter().map(|pu| (pu, number)));
        }
        Self {
            online,
            packages,
            cores: cores.len(),
            core_of,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Ram {
    pub total_bytes: Reading<u64>,
    pub free_bytes: Reading<u64>,
    pub available_bytes: Reading<u64>,
}

impl Ram {
    pub fn unread(gap: Gap) -> Self {
        Self {
            total_bytes: Err(gap.clone()),
            free_bytes: Err(gap.clone()),
            available_bytes: Err(gap),
        }
    }
}

#[derive(Clone, Debug)]
pub struct HugePages {
    pub size_bytes: u64,
    pub pages: u64,
    pub free_pages: Reading<u64>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    /// Online CPUs only.
    pub cpus: Reading<CpuSet>,
    pub ram: Ram,
    pub huge_pages: Vec<HugePages>,
    pub distances: Reading<Vec<(NodeId, u64)>>,
}

impl Node {
    pub fn has_cpus(&self) -> bool {
        self.cpus.as_ref().is_ok_and(|cpus| !cpus.is_empty())
    }

    /// Grace machines list dozens of nodes that hold nothing.
    pub fn is_empty(&self) -> bool {
        !self.has_cpus() && !self.ram.total_bytes.as_ref().is_ok_and(|bytes| *bytes > 0)
    }
}

/// What confines a process. `None` restricts nothing.
#[derive(Clone, Debug)]
pub struct Limits {
    pub cpus: Reading<Option<CpuSet>>,
    pub memory_nodes: Reading<Option<NodeSet>>,
    pub quota_pus: Reading<Option<f64>>,
}

impl Limits {
    pub const NONE: Self = Self {
        cpus: Ok(None),
        memory_nodes: Ok(None),
        quota_pus: Ok(None),
    };

    pub fn unread(gap: Gap) -> Self {
        Self {
            cpus: Err(gap.clone()),
            memory_nodes: Err(gap.clone()),
            quota_pus: Err(gap),
        }
    }
}
