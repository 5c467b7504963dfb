//! A sample with its conclusions. Every surface renders this.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    CpuSet, GpuMemory, Identity, Link, Node, NodeId, NodeSet, NvmlStatus, PciAddress, Policy,
    Readings, Reason, Sample, SliceReadings, Verdict, Workload, XidCount,
};

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub sample: Arc<Sample>,
    pub policy: Policy,
    pub nvml_status: NvmlStatus,
    pub accessible_cpus: Option<CpuSet>,
    pub accessible_nodes: Option<NodeSet>,
    /// The nodes that are a GPU's memory.
    pub gpu_nodes: NodeSet,
    /// The visible GPUs, by index and then address.
    pub gpus: Vec<Gpu>,
    /// Failing entries of NVML's list that match no one card on the bus, so that no series can name them.
    pub unidentified_gpus: usize,
    pub accelerators: Vec<Accelerator>,
    pub warnings: Vec<String>,
}

impl Snapshot {
    /// Visible and not lost; unknown if neither the bus nor the driver could be read.
    pub fn present_gpus(&self) -> Option<usize> {
        let known = self.sample.bus.is_ok() || self.nvml_status == NvmlStatus::Ok;
        known.then(|| {
            self.gpus
                .iter()
                .filter(|gpu| !gpu.verdict.has(Reason::Lost))
                .count()
        })
    }

    pub fn node_kind(&self, node: &Node) -> NodeKind {
        if node.has_cpus() {
            NodeKind::Cpu
        } else if self.gpu_nodes.contains(node.id.0) {
            NodeKind::Gpu
        } else {
            NodeKind::Memory
        }
    }

    /// The known paths from a GPU to the others.
    pub fn paths(&self, gpu: &Gpu) -> impl Iterator<Item = (PciAddress, Link)> {
        self.gpus
            .iter()
            .zip(&gpu.links)
            .filter_map(|(peer, link)| peer.identity.address.zip(*link))
    }

    /// The part of these CPUs that is accessible.
    pub fn accessible_among(&self, cpus: &CpuSet) -> Option<CpuSet> {
        Some(self.accessible_cpus.as_ref()?.intersection(cpus))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum NodeKind {
    Cpu,
    Memory,
    Gpu,
}

#[derive(Clone, Debug, Default)]
pub struct Locality {
    pub node: Option<NodeId>,
    pub cpus: Option<CpuSet>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub identity: Arc<Identity>,
    /// The index that NVML first gave it.
    pub index: Option<u32>,
    /// Its number inside a CUDA program that starts with our environment.
    pub cuda_number: Option<usize>,
    pub locality: Locality,
    pub readings: Option<Arc<Readings>>,
    pub verdict: Verdict,
    pub compute_processes: Option<usize>,
    pub xids: BTreeMap<u64, XidCount>,
    pub slices: Vec<Slice>,
    /// The path to each of [`Snapshot::gpus`].
    pub links: Vec<Option<Link>>,
    pub nics: Vec<Nic>,
    pub workloads: BTreeSet<Workload>,
    /// Bytes by user name; the name is empty for processes that cannot be seen.
    pub owners: Vec<(String, u64)>,
}

impl Gpu {
    pub fn memory(&self) -> Option<&GpuMemory> {
        self.readings.as_ref()?.usage.memory.as_ref().ok()
    }

    /// How messages name it: `GPU 3 (0000:3b:00.0)`.
    pub fn label(&self) -> String {
        let Identity { address, uuid, .. } = &*self.identity;
        let id = address
            .map(|a| a.to_string())
            .or_else(|| Some(uuid.as_ref()?.to_string()))
            .unwrap_or_default();
        self.index.map_or_else(
            || format!("GPU {id}"),
            |index| format!("GPU {index} ({id})"),
        )
    }
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub readings: SliceReadings,
    pub verdict: Verdict,
    pub workloads: BTreeSet<Workload>,
}

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: Option<String>,
    pub address: PciAddress,
    pub link: Link,
}

#[derive(Clone, Debug)]
pub struct Accelerator {
    pub address: PciAddress,
    pub vendor: String,
    pub locality: Locality,
}
