//! The metrics of CPUs, RAM and NUMA nodes.

use crate::render::{
    family::{
        Family,
        Scope::{Machine, Node},
    },
    text::or_empty,
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "cpu_packages",
        labels: &[],
        help: "Online CPU packages (sockets) of the whole machine.",
        scope: Machine(|snapshot, series| {
            if let Ok(cpus) = &snapshot.sample.cpus
                && !cpus.packages.is_empty()
            {
                series.add(&[], cpus.packages.len());
            }
        }),
    },
    Family {
        name: "cpu_cores",
        labels: &[],
        help: "Online cores of the whole machine.",
        scope: Machine(|snapshot, series| {
            if let Ok(cpus) = &snapshot.sample.cpus
                && cpus.cores > 0
            {
                series.add(&[], cpus.cores);
            }
        }),
    },
    Family {
        name: "cpu_pus",
        labels: &[],
        help: "Online PUs of the whole machine.",
        scope: Machine(|snapshot, series| {
            series.set(snapshot.sample.cpus.as_ref().map(|cpus| cpus.online.len()));
        }),
    },
    Family {
        name: "cpu_accessible_cores",
        labels: &[],
        help: "Cores with at least one accessible PU.",
        scope: Machine(|snapshot, series| {
            if let Some(cpus) = &snapshot.accessible_cpus {
                series.set(snapshot.sample.cores_in(cpus));
            }
        }),
    },
    Family {
        name: "cpu_accessible_pus",
        labels: &[],
        help: "PUs that are online, and in the cpuset and affinity mask of --cpu.accessible-to.",
        scope: Machine(|snapshot, series| {
            series.set(snapshot.accessible_cpus.as_ref().map(|cpus| cpus.len()));
        }),
    },
    Family {
        name: "cpu_accessible_info",
        labels: &["cpulist", "memory_nodes"],
        help: "The accessible PUs and memory nodes.",
        scope: Machine(|snapshot, series| {
            if let Some(cpus) = &snapshot.accessible_cpus {
                series.info(&[cpus, &or_empty(snapshot.accessible_nodes.as_ref())]);
            }
        }),
    },
    Family {
        name: "cpu_quota_pus",
        labels: &[],
        help: "The smallest CPU quota over the cgroup and its ancestors, in PUs. Absent without a \
               quota.",
        scope: Machine(|snapshot, series| {
            if let Ok(quota) = snapshot.sample.limits.quota_pus {
                series.set(quota);
            }
        }),
    },
    Family {
        name: "memory_total_bytes",
        labels: &[],
        help: "RAM of the whole machine.",
        scope: Machine(|snapshot, series| series.set(&snapshot.sample.ram.total_bytes)),
    },
    Family {
        name: "memory_available_bytes",
        labels: &[],
        help: "RAM that new work can have without swapping.",
        scope: Machine(|snapshot, series| series.set(&snapshot.sample.ram.available_bytes)),
    },
    Family {
        name: "numa_node_info",
        labels: &["cpulist", "kind"],
        help: "A NUMA node and its online CPUs. The kind is cpu, memory (no CPUs) or gpu (a GPU's \
               memory).",
        scope: Node(|snapshot, node, series| {
            if let Ok(cpus) = &node.cpus {
                series.info(&[cpus, &snapshot.node_kind(node)]);
            }
        }),
    },
    Family {
        name: "numa_node_cores",
        labels: &[],
        help: "Online cores of the node.",
        scope: Node(|snapshot, node, series| {
            if let Ok(cpus) = &node.cpus {
                series.set(snapshot.sample.cores_in(cpus));
            }
        }),
    },
    Family {
        name: "numa_node_pus",
        labels: &[],
        help: "Online PUs of the node.",
        scope: Node(|_, node, series| series.set(node.cpus.as_ref().map(|cpus| cpus.len()))),
    },
    Family {
        name: "numa_node_accessible_cores",
        labels: &[],
        help: "Cores of the node with at least one accessible PU.",
        scope: Node(|snapshot, node, series| {
            if let Ok(cpus) = &node.cpus
                && let Some(accessible) = snapshot.accessible_among(cpus)
            {
                series.set(snapshot.sample.cores_in(&accessible));
            }
        }),
    },
    Family {
        name: "numa_node_accessible_pus",
        labels: &[],
        help: "Accessible PUs of the node.",
        scope: Node(|snapshot, node, series| {
            if let Ok(cpus) = &node.cpus {
                series.set(snapshot.accessible_among(cpus).map(|cpus| cpus.len()));
            }
        }),
    },
    Family {
        name: "numa_node_memory_total_bytes",
        labels: &[],
        help: "RAM of the node.",
        scope: Node(|_, node, series| series.set(&node.ram.total_bytes)),
    },
    Family {
        name: "numa_node_memory_free_bytes",
        labels: &[],
        help: "RAM of the node that holds nothing, not even cache.",
        scope: Node(|_, node, series| series.set(&node.ram.free_bytes)),
    },
    Family {
        name: "numa_node_memory_available_bytes",
        labels: &[],
        help: "An estimate: the node's free RAM, file cache and reclaimable kernel memory.",
        scope: Node(|_, node, series| series.set(&node.ram.available_bytes)),
    },
    Family {
        name: "numa_node_hugepages",
        labels: &["size_bytes"],
        help: "Huge pages of the node, for the pools that hold any.",
        scope: Node(|_, node, series| {
            for pool in &node.huge_pages {
                series.add(&[&pool.size_bytes], pool.pages);
            }
        }),
    },
    Family {
        name: "numa_node_hugepages_free",
        labels: &["size_bytes"],
        help: "Free huge pages of the node.",
        scope: Node(|_, node, series| {
            for pool in &node.huge_pages {
                series.add_if(&[&pool.size_bytes], &pool.free_pages);
            }
        }),
    },
    Family {
        name: "numa_distance",
        labels: &["peer_numa_node"],
        help: "The firmware's distance between nodes that have CPUs or memory; 10 is local.",
        scope: Node(|snapshot, node, series| {
            for (peer_id, distance) in node.distances.iter().flatten() {
                let peer = snapshot.sample.node(*peer_id);
                if !node.is_empty() && peer.is_some_and(|peer| !peer.is_empty()) {
                    series.add(&[peer_id], distance);
                }
            }
        }),
    },
];
