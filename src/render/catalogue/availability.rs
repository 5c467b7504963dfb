//! The metrics that say which GPUs exist, and whether each can take a job.

use strum::VariantArray;

use crate::{
    model::State,
    render::{
        family::{
            Family,
            Scope::{Gpu, Machine},
        },
        text::or_empty,
    },
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gpus",
        labels: &[],
        help: "GPUs that are visible and not lost.",
        scope: Machine(|snapshot, series| series.set(snapshot.present_gpus())),
    },
    Family {
        name: "gpus_on_bus",
        labels: &[],
        help: "NVIDIA GPUs on the PCI bus, visible or not.",
        scope: Machine(|snapshot, series| {
            series.set(snapshot.sample.bus.as_ref().map(|bus| bus.gpus.len()));
        }),
    },
    Family {
        name: "gpus_expected",
        labels: &[],
        help: "The value of --gpu.expected, to compare with topo_gpus.",
        scope: Machine(|snapshot, series| series.set(snapshot.policy.expected)),
    },
    Family {
        name: "gpu_info",
        labels: &["index", "minor", "model", "serial", "numa_node", "cpulist"],
        help: "A GPU and its local CPUs. The index is NVML's, and the minor is that of its device \
               file.",
        scope: Gpu(|_, gpu, series| {
            series.info(&[
                &or_empty(gpu.index),
                &or_empty(gpu.identity.minor),
                &or_empty(gpu.identity.model.as_ref()),
                &or_empty(gpu.identity.serial.as_ref()),
                &or_empty(gpu.locality.node),
                &or_empty(gpu.locality.cpus.as_ref()),
            ]);
        }),
    },
    Family {
        name: "gpu_numa_node",
        labels: &[],
        help: "The id of the GPU's NUMA node. Absent if unknown.",
        scope: Gpu(|_, gpu, series| series.set(gpu.locality.node.map(|node| node.0))),
    },
    Family {
        name: "gpu_memory_total_bytes",
        labels: &[],
        help: "Memory of the GPU.",
        scope: Gpu(|_, gpu, series| series.set(gpu.memory().map(|memory| memory.total_bytes))),
    },
    Family {
        name: "gpu_memory_free_bytes",
        labels: &[],
        help: "GPU memory that can be allocated.",
        scope: Gpu(|_, gpu, series| series.set(gpu.memory().map(|memory| memory.free_bytes))),
    },
    Family {
        name: "gpu_memory_used_bytes",
        labels: &[],
        help: "GPU memory in use, without what the driver reserves.",
        scope: Gpu(|_, gpu, series| series.set(gpu.memory().map(|memory| memory.used_bytes))),
    },
    Family {
        name: "gpu_memory_reserved_bytes",
        labels: &[],
        help: "GPU memory that the driver reserves. Absent before driver 510.",
        scope: Gpu(|_, gpu, series| {
            series.set(gpu.memory().and_then(|memory| memory.reserved_bytes))
        }),
    },
    Family {
        name: "gpu_free",
        labels: &[],
        help: "1 if the free share of the GPU's memory is above the threshold; 0 if not, or if it \
               could not be read.",
        scope: Gpu(|_, gpu, series| series.add(&[], gpu.verdict.free)),
    },
    Family {
        name: "gpu_free_threshold_ratio",
        labels: &[],
        help: "The threshold that this scrape used.",
        scope: Machine(|snapshot, series| series.add(&[], snapshot.policy.threshold.ratio())),
    },
    Family {
        name: "gpu_available",
        labels: &[],
        help: "1 if the GPU can take a job now.",
        scope: Gpu(|_, gpu, series| series.add(&[], gpu.verdict.is_available())),
    },
    Family {
        name: "gpu_state",
        labels: &["state"],
        help: "1 for the GPU's state, and 0 for the others: faulty, disabled, busy, unknown, \
               available.",
        scope: Gpu(|_, gpu, series| {
            for state in State::VARIANTS {
                series.add(&[state], gpu.verdict.state() == *state);
            }
        }),
    },
    Family {
        name: "gpu_unavailable_reason",
        labels: &["reason"],
        help: "A reason why the GPU is not available, while it holds.",
        scope: Gpu(|_, gpu, series| {
            for reason in gpu.verdict.reasons() {
                series.info(&[&reason]);
            }
        }),
    },
    Family {
        name: "gpu_processes",
        labels: &[],
        help: "Compute processes, with MPS clients, and without the MPS server, the desktop and \
               ignored names.",
        scope: Gpu(|_, gpu, series| series.set(gpu.compute_processes)),
    },
];
