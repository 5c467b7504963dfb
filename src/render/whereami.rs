//! Where one process runs and which GPUs it sees, on one line.

use serde::Serialize;

use super::{
    json,
    text::{or_empty, plain},
};
use crate::model::{Binding, CpuSet, Gpu, Snapshot};

/// What the process knows of itself.
pub struct Process {
    pub host: String,
    pub rank: Option<u32>,
    pub pu: u32,
    pub allowed: CpuSet,
}

#[derive(Serialize)]
struct Place<'a> {
    host: &'a str,
    rank: Option<u32>,
    pu: u32,
    numa_node: Option<u32>,
    cpulist: String,
    gpus: Vec<SeenGpu>,
}

#[derive(Serialize)]
struct SeenGpu {
    runtime_index: usize,
    machine_index: Option<usize>,
    pci_bus_id: Option<String>,
    uuid: Option<String>,
    numa_node: Option<u32>,
    local: Option<bool>,
}

fn place<'a>(snapshot: &Snapshot, process: &'a Process) -> Place<'a> {
    // In a job that was given some of the cards, NVML numbers just those; the bus has them all, in NVML's order.
    let on_bus = || {
        snapshot
            .sample
            .bus
            .iter()
            .flat_map(|bus| &bus.gpus)
            .filter(|(_, bound)| matches!(bound, Binding::Usual | Binding::Unresponsive))
    };
    let seen = |gpu: &Gpu| {
        let place_on_bus = on_bus().position(|(address, _)| Some(*address) == gpu.identity.address);
        Some(SeenGpu {
            runtime_index: gpu.cuda_number?,
            machine_index: place_on_bus.or(gpu.index.map(|index| index as usize)),
            pci_bus_id: gpu.identity.address.map(|address| address.to_string()),
            uuid: gpu.identity.uuid.as_ref().map(|uuid| uuid.to_string()),
            numa_node: gpu.locality.node.map(|node| node.0),
            local: gpu
                .locality
                .cpus
                .as_ref()
                .map(|cpus| cpus.intersects(&process.allowed)),
        })
    };
    let mut gpus: Vec<SeenGpu> = snapshot.gpus.iter().filter_map(seen).collect();
    gpus.sort_by_key(|gpu| gpu.runtime_index);
    let node = snapshot.sample.nodes().iter().find(|node| {
        node.cpus
            .as_ref()
            .is_ok_and(|cpus| cpus.contains(process.pu))
    });
    let Process {
        host,
        rank,
        pu,
        allowed,
    } = process;
    Place {
        host,
        rank: *rank,
        pu: *pu,
        numa_node: node.map(|node| node.id.0),
        cpulist: allowed.to_string(),
        gpus,
    }
}

pub fn json(snapshot: &Snapshot, process: &Process) -> String {
    json::line(&place(snapshot, process))
}

pub fn text(snapshot: &Snapshot, process: &Process) -> String {
    let Place {
        host,
        rank,
        pu,
        numa_node,
        cpulist,
        gpus,
    } = place(snapshot, process);
    let or_dash = |number: Option<u32>| number.map_or("-".into(), |number| number.to_string());
    let gpu = |gpu: SeenGpu| {
        let flag = if gpu.local == Some(false) {
            " NOT-LOCAL"
        } else {
            ""
        };
        let (index, address, uuid) = (
            or_empty(gpu.machine_index),
            or_empty(gpu.pci_bus_id),
            or_empty(gpu.uuid),
        );
        format!(
            " | gpu={} index={index} bus={address} uuid={uuid}{flag}",
            gpu.runtime_index
        )
    };
    let gpus = if gpus.is_empty() {
        " | no GPUs".into()
    } else {
        gpus.into_iter().map(gpu).collect::<String>()
    };
    plain(&format!(
        "host={host} rank={} pu={pu} node={} cpus={cpulist}{gpus}",
        or_dash(rank),
        or_dash(numa_node)
    )) + "\n"
}
