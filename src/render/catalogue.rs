//! Every metric, declared once. Names, labels and meanings are a contract with users: add, never change.

use std::time::UNIX_EPOCH;

use strum::VariantArray;

use super::{
    metrics::{
        Family,
        Scope::{self, Gpu, Machine, Node, Readings, Slice},
    },
    text::or_empty,
};
use crate::{
    model::{NvmlStatus, State, THROTTLE_REASONS},
    select,
};

const fn family(
    name: &'static str,
    labels: &'static [&'static str],
    help: &'static str,
    scope: Scope,
) -> Family {
    Family {
        name,
        labels,
        help,
        scope,
    }
}

// One layout for every entry reads better than rustfmt's choice among five.
#[rustfmt::skip]
pub(super) const CATALOGUE: &[Family] = &[
    family("cpu_packages", &[], "Online CPU packages (sockets) of the whole machine.",
        Machine(|s, out| out.set(s.sample.cpus.as_ref().map(|cpus| cpus.packages.len()).ok().filter(|n| *n > 0)))),
    family("cpu_cores", &[], "Online cores of the whole machine.",
        Machine(|s, out| out.set(s.sample.cpus.as_ref().map(|cpus| cpus.cores).ok().filter(|n| *n > 0)))),
    family("cpu_pus", &[], "Online PUs of the whole machine.",
        Machine(|s, out| out.set(s.sample.cpus.as_ref().map(|cpus| cpus.online.len())))),
    family("cpu_accessible_cores", &[], "Cores with at least one accessible PU.",
        Machine(|s, out| out.set(s.accessible_cpus.as_ref().and_then(|set| s.sample.cores_in(set))))),
    family("cpu_accessible_pus", &[], "PUs that are online, and in the cpuset and affinity mask of --cpu.accessible-to.",
        Machine(|s, out| out.set(s.accessible_cpus.as_ref().map(|set| set.len())))),
    family("cpu_accessible_info", &["cpulist", "memory_nodes"], "The accessible PUs and memory nodes.",
        Machine(|s, out| s.accessible_cpus.iter().for_each(|cpus| out.info(&[cpus, &or_empty(s.accessible_nodes.as_ref())])))),
    family("cpu_quota_pus", &[], "The smallest CPU quota over the cgroup and its ancestors, in PUs. Absent without a quota.",
        Machine(|s, out| out.set(s.sample.limits.quota_pus.iter().flatten()))),
    family("memory_total_bytes", &[], "RAM of the whole machine.",
        Machine(|s, out| out.set(&s.sample.ram.total_bytes))),
    family("memory_available_bytes", &[], "RAM that new work can have without swapping.",
        Machine(|s, out| out.set(&s.sample.ram.available_bytes))),

    family("numa_node_info", &["cpulist", "kind"], "A NUMA node and its online CPUs. The kind is cpu, memory (no CPUs) or gpu (a GPU's memory).",
        Node(|s, node, out| node.cpus.iter().for_each(|cpus| out.info(&[cpus, &s.node_kind(node)])))),
    family("numa_node_cores", &[], "Online cores of the node.",
        Node(|s, node, out| out.set(node.cpus.iter().filter_map(|cpus| s.sample.cores_in(cpus))))),
    family("numa_node_pus", &[], "Online PUs of the node.",
        Node(|_, node, out| out.set(node.cpus.as_ref().map(|cpus| cpus.len())))),
    family("numa_node_accessible_cores", &[], "Cores of the node with at least one accessible PU.",
        Node(|s, node, out| out.set(node.cpus.iter().filter_map(|cpus| s.sample.cores_in(&s.accessible_among(cpus)?))))),
    family("numa_node_accessible_pus", &[], "Accessible PUs of the node.",
        Node(|s, node, out| out.set(node.cpus.iter().filter_map(|cpus| Some(s.accessible_among(cpus)?.len()))))),
    family("numa_node_memory_total_bytes", &[], "RAM of the node.",
        Node(|_, node, out| out.set(&node.ram.total_bytes))),
    family("numa_node_memory_free_bytes", &[], "RAM of the node that holds nothing, not even cache.",
        Node(|_, node, out| out.set(&node.ram.free_bytes))),
    family("numa_node_memory_available_bytes", &[], "An estimate: the node's free RAM, file cache and reclaimable kernel memory.",
        Node(|_, node, out| out.set(&node.ram.available_bytes))),
    family("numa_node_hugepages", &["size_bytes"], "Huge pages of the node, for the pools that hold any.",
        Node(|_, node, out| node.huge_pages.iter().for_each(|pool| out.add(&[&pool.size_bytes], pool.pages)))),
    family("numa_node_hugepages_free", &["size_bytes"], "Free huge pages of the node.",
        Node(|_, node, out| node.huge_pages.iter().for_each(|pool| out.add_if(&[&pool.size_bytes], &pool.free_pages)))),
    family("numa_distance", &["peer_numa_node"], "The firmware's distance between nodes that have CPUs or memory; 10 is local.",
        Node(|s, node, out| {
            let holds_something = |id| s.sample.node(id).is_some_and(|node| !node.is_empty());
            let row = node.distances.iter().flatten().filter(|(peer, _)| !node.is_empty() && holds_something(*peer));
            row.for_each(|(peer, distance)| out.add(&[peer], distance));
        })),

    family("gpus", &[], "GPUs that are visible and not lost.",
        Machine(|s, out| out.set(s.present_gpus()))),
    family("gpus_on_bus", &[], "NVIDIA GPUs on the PCI bus, visible or not.",
        Machine(|s, out| out.set(s.sample.bus.as_ref().map(|bus| bus.gpus.len())))),
    family("gpus_expected", &[], "The value of --gpu.expected, to compare with topo_gpus.",
        Machine(|s, out| out.set(s.policy.expected))),
    family("gpu_info", &["index", "minor", "model", "serial", "numa_node", "cpulist"], "A GPU and its local CPUs. The index is NVML's, and the minor is that of its device file.",
        Gpu(|_, gpu, out| {
            let (id, place) = (&gpu.identity, &gpu.locality);
            out.info(&[&or_empty(gpu.index), &or_empty(id.minor), &or_empty(id.model.as_ref()), &or_empty(id.serial.as_ref()),
                &or_empty(place.node), &or_empty(place.cpus.as_ref())]);
        })),
    family("gpu_numa_node", &[], "The id of the GPU's NUMA node. Absent if unknown.",
        Gpu(|_, gpu, out| out.set(gpu.locality.node.map(|node| node.0)))),
    family("gpu_memory_total_bytes", &[], "Memory of the GPU.",
        Gpu(|_, gpu, out| out.set(gpu.memory().map(|memory| memory.total_bytes)))),
    family("gpu_memory_free_bytes", &[], "GPU memory that can be allocated.",
        Gpu(|_, gpu, out| out.set(gpu.memory().map(|memory| memory.free_bytes)))),
    family("gpu_memory_used_bytes", &[], "GPU memory in use, without what the driver reserves.",
        Gpu(|_, gpu, out| out.set(gpu.memory().map(|memory| memory.used_bytes)))),
    family("gpu_memory_reserved_bytes", &[], "GPU memory that the driver reserves. Absent before driver 510.",
        Gpu(|_, gpu, out| out.set(gpu.memory().and_then(|memory| memory.reserved_bytes)))),
    family("gpu_free", &[], "1 if the free share of the GPU's memory is above the threshold; 0 if not, or if it could not be read.",
        Gpu(|_, gpu, out| out.add(&[], gpu.verdict.free))),
    family("gpu_free_threshold_ratio", &[], "The threshold that this scrape used.",
        Machine(|s, out| out.add(&[], s.policy.threshold.ratio()))),
    family("gpu_available", &[], "1 if the GPU can take a job now.",
        Gpu(|_, gpu, out| out.add(&[], gpu.verdict.is_available()))),
    family("gpu_state", &["state"], "1 for the GPU's state, and 0 for the others: faulty, disabled, busy, unknown, available.",
        Gpu(|_, gpu, out| State::VARIANTS.iter().for_each(|state| out.add(&[state], gpu.verdict.state() == *state)))),
    family("gpu_unavailable_reason", &["reason"], "A reason why the GPU is not available, while it holds.",
        Gpu(|_, gpu, out| gpu.verdict.reasons.iter().for_each(|reason| out.info(&[reason])))),
    family("gpu_processes", &[], "Compute processes, with MPS clients, and without the MPS server and ignored names.",
        Gpu(|_, gpu, out| out.set(gpu.compute_processes))),

    family("gpu_utilization_ratio", &[], "The share of the driver's last sampling period in which a kernel ran.",
        Readings(|r, out| out.set(r.utilization_percent.as_ref().map(|percent| f64::from(*percent) / 100.0)))),
    family("gpu_temperature_celsius", &[], "Temperature of the GPU die.",
        Readings(|r, out| out.set(&r.temperature_celsius))),
    family("gpu_power_watts", &[], "Power draw.",
        Readings(|r, out| out.set(r.power_milliwatts.as_ref().map(|milliwatts| f64::from(*milliwatts) / 1e3)))),
    family("gpu_power_limit_watts", &[], "The enforced power limit.",
        Readings(|r, out| out.set(r.power_limit_milliwatts.as_ref().map(|milliwatts| f64::from(*milliwatts) / 1e3)))),
    family("gpu_persistence_enabled", &[], "1 if persistence mode is on.",
        Readings(|r, out| out.set(&r.persistence))),
    family("gpu_nvlinks_up", &[], "NVLinks that are up. Absent for a GPU without NVLink.",
        Readings(|r, out| out.set(r.nvlinks.as_ref().map(Vec::len)))),
    family("gpu_pcie_width", &[], "PCIe lanes in use.",
        Readings(|r, out| out.set(&r.pcie_width))),
    family("gpu_pcie_max_width", &[], "The most PCIe lanes that the driver says are possible.",
        Readings(|r, out| out.set(&r.pcie_max_width))),
    family("gpu_pcie_generation", &[], "PCIe generation in use. An idle link drops to 1.",
        Readings(|r, out| out.set(&r.pcie_generation))),
    family("gpu_pcie_max_generation", &[], "The highest PCIe generation that the driver says is possible.",
        Readings(|r, out| out.set(&r.pcie_max_generation))),
    family("gpu_compute_mode_info", &["mode"], "The compute mode: default, exclusive_process, exclusive_thread or prohibited.",
        Readings(|r, out| r.compute_mode.iter().for_each(|mode| out.info(&[mode])))),
    family("gpu_recovery_action_info", &["action"], "What the driver asks for: none, gpu_reset, node_reboot, drain_p2p, drain_and_reset or other.",
        Readings(|r, out| r.recovery_action.iter().for_each(|action| out.info(&[action])))),
    family("gpu_throttle_reason", &["reason"], "A reason why clocks are held down, while it holds: application_clocks, sw_power_cap, hw_slowdown, sync_boost, sw_thermal_slowdown, hw_thermal_slowdown, hw_power_brake or display_clocks.",
        Readings(|r, out| {
            let holding = THROTTLE_REASONS.iter().filter(|(bit, _)| r.throttle_bits.as_ref().is_ok_and(|bits| bits & bit != 0));
            holding.for_each(|(_, reason)| out.info(&[reason]));
        })),
    family("gpu_ecc_errors_total", &["error"], "ECC errors since the driver was loaded: correctable or uncorrectable.",
        Readings(|r, out| {
            out.add_if(&[&"correctable"], &r.ecc_correctable);
            out.add_if(&[&"uncorrectable"], &r.ecc_uncorrectable);
        })),
    family("gpu_remapped_rows_total", &["error"], "Memory rows remapped in the card's life, by the error that caused it: correctable or uncorrectable.",
        Readings(|r, out| r.remapped_rows.iter().for_each(|rows| {
            out.add(&[&"correctable"], rows.correctable);
            out.add(&[&"uncorrectable"], rows.uncorrectable);
        }))),
    family("gpu_xid_errors_total", &["xid"], "Xid events since the exporter started, by code.",
        Gpu(|_, gpu, out| gpu.xids.iter().for_each(|(code, xid)| out.add(&[code], xid.count)))),
    family("gpu_xid_last_timestamp_seconds", &["xid"], "When that Xid last came. Use it for the first one, which increase() misses.",
        Gpu(|_, gpu, out| gpu.xids.iter().for_each(|(code, xid)| {
            out.add_if(&[code], xid.last_timestamp.duration_since(UNIX_EPOCH).map(|time| time.as_secs_f64()));
        }))),

    family("mig_info", &["profile"], "A MIG slice of the GPU.",
        Slice(|slice, out| out.info(&[&or_empty(slice.readings.profile.as_ref())]))),
    family("mig_memory_total_bytes", &[], "Memory of the slice.",
        Slice(|slice, out| out.set(slice.readings.usage.memory.as_ref().map(|memory| memory.total_bytes)))),
    family("mig_memory_free_bytes", &[], "Memory of the slice that can be allocated.",
        Slice(|slice, out| out.set(slice.readings.usage.memory.as_ref().map(|memory| memory.free_bytes)))),
    family("mig_free", &[], "1 if the free share of the slice's memory is above the threshold.",
        Slice(|slice, out| out.add(&[], slice.verdict.free))),
    family("mig_available", &[], "1 if the slice can take a job now.",
        Slice(|slice, out| out.add(&[], slice.verdict.is_available()))),

    family("gpu_link_info", &["peer_pci_bus_id", "link"], "The path to another GPU, in both directions: NV with the number of links, PIX, PXB, PHB, NODE or SYS.",
        Gpu(|s, gpu, out| s.paths(gpu).for_each(|(peer, link)| out.info(&[&peer, &link])))),
    family("gpu_nic_info", &["nic", "nic_pci_bus_id", "link"], "The GPU's nearest NICs; RDMA ones, where the machine has any.",
        Gpu(|_, gpu, out| gpu.nics.iter().for_each(|nic| out.info(&[&or_empty(nic.name.as_ref()), &nic.address, &nic.link])))),
    family("gpu_largest_available_group", &["scope"], "The most available GPUs with NVLink between every two (nvlink), or on one node (numa_node).",
        Machine(|s, out| {
            let groups = s.present_gpus().map(|_| select::largest_groups(s));
            out.add_if(&[&"nvlink"], groups.map(|groups| groups.nvlink));
            out.add_if(&[&"numa_node"], groups.map(|groups| groups.numa_node));
        })),
    family("accelerator_info", &["pci_bus_id", "vendor", "numa_node", "cpulist"], "A card outside NVML and its local CPUs. The vendor is amd, intel, nvidia or a PCI vendor id.",
        Machine(|s, out| s.accelerators.iter().for_each(|card| {
            out.info(&[&card.address, &card.vendor, &or_empty(card.locality.node), &or_empty(card.locality.cpus.as_ref())]);
        }))),

    family("gpu_allocation_info", &["mig_uuid", "scheduler", "workload_namespace", "workload", "workload_container"], "A workload that holds the GPU or a slice: a pod (kubernetes), or a job id with its user as the namespace (slurm).",
        Gpu(|_, gpu, out| {
            let slices = gpu.slices.iter().map(|slice| (slice.readings.uuid.0.as_str(), &slice.workloads));
            for (slice, workloads) in [("", &gpu.workloads)].into_iter().chain(slices) {
                workloads.iter().for_each(|w| out.info(&[&slice, &w.scheduler, &w.namespace, &w.name, &w.container]));
            }
        })),
    family("gpu_owner_memory_bytes", &["user"], "GPU memory by user. The user is empty for processes that cannot be seen, and (others) past the largest 32.",
        Gpu(|_, gpu, out| gpu.owners.iter().for_each(|(user, bytes)| out.add(&[user], bytes)))),

    family("source_up", &["source"], "1 if a reader that is on read everything in time: cpu, numa, memory, cgroup, pci, gpu_nodes, xml, nvml, claims, users, slurm or kubernetes.",
        Machine(|s, out| s.sample.sources.iter().for_each(|(source, health)| out.add(&[source], health.problem.is_none())))),
    family("source_duration_seconds", &["source"], "How long the reader took.",
        Machine(|s, out| s.sample.sources.iter().for_each(|(source, health)| out.add(&[source], health.duration.as_secs_f64())))),
    family("nvml_status", &["status"], "1 for the driver's status, and 0 for the others: ok, starting, no_driver, driver_mismatch, denied, hung, failed.",
        Machine(|s, out| NvmlStatus::VARIANTS.iter().for_each(|status| out.add(&[status], s.nvml_status == *status)))),
    family("driver_info", &["driver_version", "cuda_version"], "NVIDIA's driver, and the newest CUDA that it supports.",
        Machine(|s, out| s.sample.driver.versions.iter().for_each(|v| out.info(&[&or_empty(v.driver.as_ref()), &or_empty(v.cuda.as_ref())])))),
    family("build_info", &["version"], "The version of topo-exporter.",
        Machine(|_, out| out.info(&[&env!("CARGO_PKG_VERSION")]))),
];
