//! Wording that several surfaces share.

use std::{collections::BTreeSet, fmt::Display};

use crate::model::{Gpu, Node, NodeKind, Ram, Snapshot, Workload};

/// Text from outside, made unable to move a terminal's cursor or reorder its line.
pub fn plain(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'),
        "\u{fffd}",
    )
}

/// Empty for a value that is not known.
pub fn or_empty(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn ram(ram: &Ram) -> Option<String> {
    let total = gibibytes(*ram.total_bytes.as_ref().ok()?);
    Some(match ram.available_bytes {
        Ok(available) => format!("{} of {total} GiB available", gibibytes(available)),
        Err(_) => format!("{total} GiB"),
    })
}

pub fn machine(snapshot: &Snapshot) -> String {
    let sample = &snapshot.sample;
    let mut parts = Vec::new();
    if let Ok(cpus) = &sample.cpus {
        parts.extend([
            count(cpus.packages.len(), "socket"),
            count(cpus.cores, "core"),
            count(cpus.online.len(), "PU"),
        ]);
        parts.extend(
            snapshot
                .accessible_cpus
                .iter()
                .filter(|set| **set != cpus.online)
                .map(|set| format!("{} accessible", set.len())),
        );
    }
    parts.extend(
        sample
            .limits
            .quota_pus
            .iter()
            .flatten()
            .map(|quota| format!("quota {quota}")),
    );
    parts.extend(ram(&sample.ram).map(|ram| format!("RAM {ram}")));
    parts.join(", ")
}

pub fn availability(snapshot: &Snapshot) -> String {
    let available = snapshot
        .gpus
        .iter()
        .filter(|gpu| gpu.verdict.is_available())
        .count();
    let driver = match snapshot
        .sample
        .driver
        .versions
        .as_ref()
        .and_then(|versions| versions.driver.as_ref())
    {
        Some(version) => format!("driver {version}"),
        None => format!("NVML: {}", snapshot.nvml_status),
    };
    match snapshot.gpus.len() {
        0 => format!("No GPUs ({driver})"),
        gpus => format!("{available} of {} available ({driver})", count(gpus, "GPU")),
    }
}

pub fn node_cpus(snapshot: &Snapshot, node: &Node) -> String {
    match (&node.cpus, snapshot.node_kind(node)) {
        (Err(_), _) => "CPUs unknown".into(),
        (Ok(cpus), NodeKind::Cpu) => format!("CPUs {cpus}"),
        (_, NodeKind::Gpu) => "GPU memory".into(),
        (_, NodeKind::Memory) => "no CPUs".into(),
    }
}

/// The nodes worth showing, each with its GPUs, and then the GPUs that are on none of them.
pub fn by_node(snapshot: &Snapshot) -> Vec<(Option<&Node>, Vec<&Gpu>)> {
    let nodes = snapshot.sample.nodes();
    let node_of = |gpu: &Gpu| {
        nodes
            .iter()
            .map(|node| node.id)
            .find(|id| gpu.locality.node == Some(*id))
    };
    let groups = nodes.iter().map(Some).chain([None]).map(|node| {
        (
            node,
            snapshot
                .gpus
                .iter()
                .filter(|gpu| node_of(gpu) == node.map(|node| node.id))
                .collect::<Vec<_>>(),
        )
    });
    let has_devices = |node: Option<&Node>, gpus: &[&Gpu]| {
        !gpus.is_empty() || !accelerators(snapshot, &node).is_empty()
    };
    groups
        .filter(|(node, gpus)| {
            has_devices(*node, gpus) || node.is_some_and(|node| !node.is_empty())
        })
        .collect()
}

pub fn accelerators(snapshot: &Snapshot, node: &Option<&Node>) -> Vec<String> {
    let here = snapshot
        .accelerators
        .iter()
        .filter(|card| card.locality.node == node.map(|node| node.id));
    here.map(|card| format!("{} {} accelerator", card.address, card.vendor))
        .collect()
}

pub fn model(gpu: &Gpu) -> &str {
    gpu.identity
        .model
        .as_deref()
        .map_or("", |model| model.strip_prefix("NVIDIA ").unwrap_or(model))
}

/// The index, or else the address.
pub fn short_name(gpu: &Gpu) -> String {
    gpu.index.map_or_else(
        || or_empty(gpu.identity.address),
        |index| format!("GPU{index}"),
    )
}

pub fn holders(workloads: &BTreeSet<Workload>, users: &[(String, u64)]) -> Vec<String> {
    let workloads = workloads.iter().map(|workload| {
        let parts = [&workload.namespace, &workload.name]
            .into_iter()
            .filter(|part| !part.is_empty());
        format!(
            "{} {}",
            workload.scheduler,
            parts.cloned().collect::<Vec<_>>().join("/")
        )
    });
    let users = users.iter().map(|(user, bytes)| {
        format!(
            "{} {} GiB",
            if user.is_empty() { "(unseen)" } else { user },
            gibibytes(*bytes)
        )
    });
    let mut holders: Vec<String> = workloads.chain(users).collect();
    holders.dedup();
    holders
}

/// A header row, and a row for each GPU that starts with its name.
pub fn link_matrix(snapshot: &Snapshot) -> Vec<Vec<String>> {
    let names = || snapshot.gpus.iter().map(short_name);
    let row = |(position, gpu): (usize, &Gpu)| {
        let cell = |(peer, link): (usize, &Option<_>)| {
            if peer == position {
                "X".into()
            } else {
                or_empty(link.as_ref())
            }
        };
        [short_name(gpu)]
            .into_iter()
            .chain(gpu.links.iter().enumerate().map(cell))
            .collect()
    };
    [[String::new()].into_iter().chain(names()).collect()]
        .into_iter()
        .chain(snapshot.gpus.iter().enumerate().map(row))
        .collect()
}

pub fn nics(gpu: &Gpu) -> Vec<String> {
    gpu.nics
        .iter()
        .map(|nic| {
            format!(
                "{} ({})",
                nic.name.clone().unwrap_or_else(|| nic.address.to_string()),
                nic.link
            )
        })
        .collect()
}
