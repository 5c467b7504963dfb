//! Puts the conclusions about a sample together.

use std::sync::Arc;

use super::{
    card::Card,
    history::History,
    links, locality,
    masks::{self, Visible},
    names::Target,
    owners::{self, Allocations},
    roster::Roster,
    verdict::Rules,
};
use crate::model::{
    Accelerator, Answer, CpuSet, DeviceKind, Gpu, IdSet, NodeSet, NvmlStatus, Policy, Reading,
    Sample, Slice, Snapshot, Verdict,
};

/// Also returns the history against which the next sample is to be assessed.
pub fn assess(sample: Arc<Sample>, history: &History, policy: Policy) -> (Snapshot, History) {
    let roster = Roster::new(&sample, history);
    let nvml_status = nvml_status(&sample);
    let rules = Rules {
        sample: &sample,
        policy: &policy,
        nvml_status,
        allocations: &Allocations::new(&sample, &policy, &roster.cards),
    };
    let mut gpus = visible_gpus(&rules, &roster.cards);
    links::connect(&sample, &mut gpus);

    let snapshot = Snapshot {
        nvml_status,
        accessible_cpus: accessible_cpus(&sample),
        accessible_nodes: accessible_nodes(&sample),
        gpu_nodes: gpu_nodes(&sample, &roster.cards),
        gpus,
        unidentified_gpus: roster.unidentified,
        gpus_changed: history.gpus_changed_in(&sample),
        accelerators: accelerators(&sample),
        warnings: masks::warnings(&policy.visibility, &roster.cards),
        sample,
        policy,
    };
    (snapshot, roster.history)
}

/// The GPUs have no links or NICs yet, because those depend on which other GPUs are visible.
fn visible_gpus(rules: &Rules, cards: &[Card]) -> Vec<Gpu> {
    let visible = Visible::new(&rules.policy.visibility, cards);
    let runtime_indices = masks::runtime_indices(&rules.policy.visibility, cards);
    let mut gpus = Vec::new();
    for (position, card) in cards.iter().enumerate() {
        if !visible.shows_card(position) {
            continue;
        }
        let verdict = rules.card_verdict(position, card);
        let evidence = card.evidence();
        gpus.push(Gpu {
            identity: card.identity.clone(),
            index: card.index,
            cuda_index: card.cuda_index,
            runtime_index: runtime_indices[position],
            locality: card.locality.clone(),
            evidence: evidence.cloned(),
            details: card.details.clone(),
            is_awaited: card.is_awaited,
            compute_processes: evidence
                .and_then(|evidence| rules.count_compute_processes(&evidence.usage)),
            xids: card.xids(rules.sample).cloned().unwrap_or_default(),
            slices: visible_slices(rules, &visible, position, card, &verdict),
            verdict,
            links: Vec::new(),
            nics: Vec::new(),
            workloads: rules.allocations.workloads(Target::whole_card(position)),
            owners: owners::memory_by_user(rules.sample, card),
        });
    }
    gpus
}

fn visible_slices(
    rules: &Rules,
    visible: &Visible,
    position: usize,
    card: &Card,
    card_verdict: &Verdict,
) -> Vec<Slice> {
    let mut slices = Vec::new();
    for (slice_position, readings) in card.slices().iter().enumerate() {
        if visible.shows_slice(position, slice_position) {
            let target = Target::slice(position, slice_position);
            slices.push(Slice {
                readings: readings.clone(),
                verdict: rules.slice_verdict(target, &readings.usage, card, card_verdict),
                workloads: rules.allocations.workloads(target),
            });
        }
    }
    slices
}

/// If all of several cards hang, it is the driver that hangs. Cards that cannot be asked for their
/// evidence do not count.
fn nvml_status(sample: &Sample) -> NvmlStatus {
    let mut hung = 0;
    for slot in &sample.driver.slots {
        match slot.answer {
            Answer::Hung => hung += 1,
            Answer::Refused(_) | Answer::Crashed => {}
            Answer::Read(_) | Answer::Late => return sample.driver.status,
        }
    }
    if hung >= 2 {
        NvmlStatus::Hung
    } else {
        sample.driver.status
    }
}

fn accessible_cpus(sample: &Sample) -> Option<CpuSet> {
    let cpus = sample.cpus.as_ref().ok()?;
    within_limit(&cpus.online, &sample.limits.cpus)
}

fn accessible_nodes(sample: &Sample) -> Option<NodeSet> {
    let nodes = sample.nodes.as_ref().ok()?;
    let with_memory = nodes.iter().filter(|node| node.ram.total_bytes != Ok(0));
    let ids: NodeSet = with_memory.map(|node| node.id.0).collect();
    within_limit(&ids, &sample.limits.memory_nodes)
}

/// Returns `None` if the limit could not be read.
fn within_limit(all: &IdSet, limit: &Reading<Option<IdSet>>) -> Option<IdSet> {
    match limit {
        Ok(Some(limit)) => Some(all.intersection(limit)),
        Ok(None) => Some(all.clone()),
        Err(_) => None,
    }
}

/// Returns the nodes that the kernel or NVML says are the memory of a GPU.
fn gpu_nodes(sample: &Sample, cards: &[Card]) -> NodeSet {
    let mut nodes = sample.gpu_nodes.clone().unwrap_or_default();
    let from_nvml = cards.iter().filter_map(|card| card.identity.memory_node);
    nodes.extend(from_nvml.map(|node| node.0));
    nodes
}

fn accelerators(sample: &Sample) -> Vec<Accelerator> {
    let devices = sample.bus.iter().flat_map(|bus| bus.devices.values());
    devices
        .filter(|device| device.kind == DeviceKind::Accelerator)
        .map(|device| Accelerator {
            address: device.address,
            vendor: device.vendor_name(),
            locality: locality::locate(sample, Some(device), None),
        })
        .collect()
}
