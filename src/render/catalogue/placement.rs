//! The metrics of MIG slices, of the paths between devices, and of who holds a GPU.

use std::collections::BTreeSet;

use crate::{
    model::Workload,
    render::{
        family::{
            Family,
            Scope::{Gpu, Machine, Slice},
            Series,
        },
        text::or_empty,
    },
    select,
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "mig_info",
        labels: &["profile"],
        help: "A MIG slice of the GPU.",
        scope: Slice(|slice, series| series.info(&[&or_empty(slice.readings.profile.as_ref())])),
    },
    Family {
        name: "mig_memory_total_bytes",
        labels: &[],
        help: "Memory of the slice.",
        scope: Slice(|slice, series| {
            let memory = slice.readings.usage.memory.as_ref();
            series.set(memory.map(|memory| memory.total_bytes));
        }),
    },
    Family {
        name: "mig_memory_free_bytes",
        labels: &[],
        help: "Memory of the slice that can be allocated.",
        scope: Slice(|slice, series| {
            let memory = slice.readings.usage.memory.as_ref();
            series.set(memory.map(|memory| memory.free_bytes));
        }),
    },
    Family {
        name: "mig_free",
        labels: &[],
        help: "1 if the free share of the slice's memory is above the threshold.",
        scope: Slice(|slice, series| series.add(&[], slice.verdict.free)),
    },
    Family {
        name: "mig_available",
        labels: &[],
        help: "1 if the slice can take a job now.",
        scope: Slice(|slice, series| series.add(&[], slice.verdict.is_available())),
    },
    Family {
        name: "gpu_link_info",
        labels: &["peer_pci_bus_id", "link"],
        help: "The path to another GPU, in both directions: NV with the number of links, PIX, \
               PXB, PHB, NODE or SYS.",
        scope: Gpu(|snapshot, gpu, series| {
            for (peer, link) in snapshot.paths(gpu) {
                series.info(&[&peer, &link]);
            }
        }),
    },
    Family {
        name: "gpu_nic_info",
        labels: &["nic", "nic_pci_bus_id", "link"],
        help: "The GPU's nearest NICs; RDMA ones, where the machine has any.",
        scope: Gpu(|_, gpu, series| {
            for nic in &gpu.nics {
                series.info(&[&or_empty(nic.name.as_ref()), &nic.address, &nic.link]);
            }
        }),
    },
    Family {
        name: "gpu_largest_available_group",
        labels: &["scope"],
        help: "The most available GPUs with NVLink between every two (nvlink), or on one node \
               (numa_node).",
        scope: Machine(|snapshot, series| {
            if snapshot.present_gpus().is_some() {
                let groups = select::largest_groups(snapshot);
                series.add(&[&"nvlink"], groups.nvlink);
                series.add(&[&"numa_node"], groups.numa_node);
            }
        }),
    },
    Family {
        name: "accelerator_info",
        labels: &["pci_bus_id", "vendor", "numa_node", "cpulist"],
        help: "A card outside NVML and its local CPUs. The vendor is amd, intel, nvidia or a PCI \
               vendor id.",
        scope: Machine(|snapshot, series| {
            for card in &snapshot.accelerators {
                let node = or_empty(card.locality.node);
                let cpus = or_empty(card.locality.cpus.as_ref());
                series.info(&[&card.address, &card.vendor, &node, &cpus]);
            }
        }),
    },
    Family {
        name: "gpu_allocation_info",
        labels: &[
            "mig_uuid",
            "scheduler",
            "workload_namespace",
            "workload",
            "workload_container",
        ],
        help: "A workload that holds the GPU or a slice: a pod (kubernetes), or a job id with its \
               user as the namespace (slurm).",
        scope: Gpu(|_, gpu, series| {
            add_workloads(series, "", &gpu.holders.workloads);
            for slice in &gpu.slices {
                add_workloads(series, &slice.readings.uuid.0, &slice.holders.workloads);
            }
        }),
    },
    Family {
        name: "gpu_owner_memory_bytes",
        labels: &["user"],
        help: "GPU memory by user. The user is empty for processes that cannot be seen, and \
               (others) past the largest 32.",
        scope: Gpu(|_, gpu, series| {
            for (user, bytes) in &gpu.owners {
                series.add(&[user], bytes);
            }
        }),
    },
];

/// `slice_uuid` is empty for the workloads that hold the whole GPU.
fn add_workloads(series: &mut Series, slice_uuid: &str, workloads: &BTreeSet<Workload>) {
    for workload in workloads {
        series.info(&[
            &slice_uuid,
            &workload.scheduler,
            &workload.namespace,
            &workload.name,
            &workload.container,
        ]);
    }
}
