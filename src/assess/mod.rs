//! Pure: joins the sources by PCI address, and gives each GPU its locality and verdict.

mod links;
mod locality;
mod names;
mod owners;
mod roster;
mod verdict;

use std::sync::Arc;

pub use roster::History;

use crate::model::{
    Accelerator, Answer, DeviceKind, Gpu, IdSet, NodeSet, NvmlStatus, PciDevice, Policy, Reading,
    Sample, Slice, Snapshot,
};

/// With the history that the next sample should be assessed against.
pub fn assess(sample: Arc<Sample>, history: &History, policy: Policy) -> (Snapshot, History) {
    let roster = roster::Roster::new(&sample, history);
    let nvml_status = nvml_status(&sample, &policy);
    let owners = owners::Owners::new(&sample, &roster.cards);
    let cuda_numbers = names::cuda_numbers(&policy.visibility, &roster.cards);
    let visible = names::visible(&policy.visibility, &roster.cards);
    let judge = verdict::Judge {
        sample: &sample,
        policy: &policy,
        nvml_status,
        owners: &owners,
    };

    let mut gpus = Vec::new();
    for (position, card) in roster.cards.iter().enumerate() {
        let Some(shown) = &visible[position] else {
            continue;
        };
        let verdict = judge.card(position, card);
        let slices = card
            .slices()
            .iter()
            .enumerate()
            .filter(|(slice, _)| shown.includes(*slice));
        let slices = slices.map(|(slice, readings)| Slice {
            readings: readings.clone(),
            verdict: judge.slice(position, card, &verdict, slice),
            workloads: owners.workloads(position, Some(slice)),
        });
        gpus.push(Gpu {
            identity: card.identity.clone(),
            index: card.index,
            cuda_number: cuda_numbers[position],
            locality: card.locality.clone(),
            readings: card.readings().cloned(),
            compute_processes: card
                .readings()
                .and_then(|readings| judge.compute_processes(&readings.usage)),
            xids: card.xids(&sample).cloned().unwrap_or_default(),
            slices: slices.collect(),
            verdict,
            links: Vec::new(),
            nics: Vec::new(),
            workloads: owners.workloads(position, None),
            owners: owners::memory_by_user(&sample, card),
        });
    }
    links::connect(&sample, &mut gpus);

    let mut gpu_nodes = sample.gpu_nodes.clone().unwrap_or_default();
    gpu_nodes.extend(
        roster
            .cards
            .iter()
            .filter_map(|card| Some(card.identity.memory_node?.0)),
    );
    let snapshot = Snapshot {
        nvml_status,
        accessible_cpus: sample
            .cpus
            .as_ref()
            .ok()
            .and_then(|cpus| within(&cpus.online, &sample.limits.cpus)),
        accessible_nodes: nodes_with_memory(&sample)
            .and_then(|nodes| within(&nodes, &sample.limits.memory_nodes)),
        gpu_nodes,
        gpus,
        unidentified_gpus: roster.unidentified,
        accelerators: accelerators(&sample),
        warnings: names::warnings(&policy.visibility, &roster.cards),
        sample,
        policy,
    };
    (snapshot, roster.history)
}

fn within(all: &IdSet, limit: &Reading<Option<IdSet>>) -> Option<IdSet> {
    Some(
        limit
            .as_ref()
            .ok()?
            .as_ref()
            .map_or_else(|| all.clone(), |limit| all.intersection(limit)),
    )
}

fn nodes_with_memory(sample: &Sample) -> Option<NodeSet> {
    Some(
        sample
            .nodes
            .as_ref()
            .ok()?
            .iter()
            .filter(|node| node.ram.total_bytes != Ok(0))
            .map(|node| node.id.0)
            .collect(),
    )
}

/// When all of several cards hang, it is the driver that does.
fn nvml_status(sample: &Sample, policy: &Policy) -> NvmlStatus {
    let asked = sample
        .driver
        .slots
        .iter()
        .filter(|slot| !matches!(slot.answer, Answer::Refused(_)));
    let hung = asked
        .clone()
        .filter(|slot| slot.answer.is_hung(policy.hang_after));
    if matches!((hung.count(), asked.count()), (hung @ 2.., asked) if hung == asked) {
        NvmlStatus::Hung
    } else {
        sample.driver.status
    }
}

fn accelerators(sample: &Sample) -> Vec<Accelerator> {
    let devices = sample.bus.iter().flat_map(|bus| bus.devices.values());
    let accelerator = |device: &PciDevice| Accelerator {
        address: device.address,
        vendor: device.vendor_name(),
        locality: locality::locate(sample, Some(device), None),
    };
    devices
        .filter(|device| device.kind == DeviceKind::Accelerator)
        .map(accelerator)
        .collect()
}
