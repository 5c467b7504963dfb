//! The metrics that say whether a GPU is healthy, what to do if it is not, and what it has been
//! through.

use std::{
    collections::BTreeSet,
    time::{SystemTime, UNIX_EPOCH},
};

use crate::{
    model::{FabricState, Port, Snapshot, XidDevice},
    render::family::{
        Family,
        Scope::{Evidence, Gpu, Machine},
    },
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gpu_healthy",
        labels: &[],
        help: "1 if the GPU was read and is neither faulty nor degraded, whoever uses it. Absent \
               for a card of another driver.",
        scope: Gpu(|_, gpu, series| series.set(gpu.verdict.is_healthy())),
    },
    Family {
        name: "gpu_degraded_reason",
        labels: &["reason"],
        help: "A reason why a job would run slowly or at risk, while it holds: nvlink, pcie_width, \
               thermal, power_brake, ecc, nic or fabric.",
        scope: Gpu(|_, gpu, series| {
            for degradation in gpu.verdict.degradations() {
                series.info(&[&degradation]);
            }
        }),
    },
    Family {
        name: "gpu_remedy_info",
        labels: &["remedy"],
        help: "The next step for a GPU that is not healthy: replace, reboot, reset, reload_driver, \
               restart_fabric or inspect.",
        scope: Gpu(|_, gpu, series| {
            if let Some(remedy) = gpu.verdict.remedy() {
                series.info(&[&remedy]);
            }
        }),
    },
    Family {
        name: "gpu_faults_total",
        labels: &[],
        help: "How often the GPU has turned faulty, as far as the exporter remembers. A \
               fabric that comes up within 10 minutes of the driver does not count.",
        scope: Gpu(|_, gpu, series| series.add(&[], gpu.faults.count)),
    },
    Family {
        name: "gpu_fault_last_timestamp_seconds",
        labels: &[],
        help: "When the GPU was last seen faulty. Absent if it never was.",
        scope: Gpu(|_, gpu, series| {
            series.set(gpu.faults.last.map(|fault| unix_seconds(fault.faulty_at)));
        }),
    },
    Family {
        name: "gpu_xid_errors_total",
        labels: &["xid"],
        help: "Xids by code, from NVML's events and the kernel log. With the log or a state \
               folder, this includes those of this boot from before the exporter started.",
        scope: Gpu(|_, gpu, series| {
            for (code, tally) in &gpu.xids {
                series.add(&[code], tally.count);
            }
        }),
    },
    Family {
        name: "gpu_xid_last_timestamp_seconds",
        labels: &["xid"],
        help: "When that Xid last came. Use it for the first one, which increase() misses.",
        scope: Gpu(|_, gpu, series| {
            for (code, tally) in &gpu.xids {
                series.add(&[code], unix_seconds(tally.last.timestamp));
            }
        }),
    },
    Family {
        name: "nvswitch_sxid_errors_total",
        labels: &["switch_pci_bus_id", "sxid", "severity"],
        help: "An NVSwitch's errors in the kernel log of this boot. The severity is fatal, \
               non_fatal, correctable or unknown.",
        scope: Machine(|snapshot, series| {
            for (device, code, tally) in snapshot.xids.iter() {
                if let XidDevice::Switch(address, severity) = device {
                    series.add(&[address, &code, severity], tally.count);
                }
            }
        }),
    },
    Family {
        name: "gpu_nvlinks_expected",
        labels: &[],
        help: "NVLinks that should be up: the most that the GPU has had, or that one of its model \
               has to the machine's switches.",
        scope: Gpu(|_, gpu, series| series.set(gpu.expected.nvlinks)),
    },
    Family {
        name: "gpu_fabric_info",
        labels: &["cluster_uuid", "clique_id"],
        help: "The NVLink domain that the GPU has joined. GPUs with the same two labels can reach \
               each other. Absent where the fabric has no cluster UUID, as on a lone HGX board.",
        scope: Evidence(|evidence, series| {
            if let Ok(fabric) = &evidence.fabric
                && fabric.state == FabricState::Joined
                && fabric.cluster_uuid != [0; 16]
            {
                series.info(&[&spell_uuid(fabric.cluster_uuid), &fabric.clique_id]);
            }
        }),
    },
    Family {
        name: "nic_port_up",
        labels: &["nic", "port"],
        help: "1 if an RDMA port that is nearest to a GPU is active.",
        scope: Machine(|snapshot, series| {
            for (number, port) in nearest_ports(snapshot) {
                series.add(&[&port.nic_name, number], port.is_active);
            }
        }),
    },
    Family {
        name: "nic_port_rate_bytes_per_second",
        labels: &["nic", "port"],
        help: "The rate of such a port, while it is active.",
        scope: Machine(|snapshot, series| {
            for (number, port) in nearest_ports(snapshot) {
                series.add_if(&[&port.nic_name, number], port.bytes_per_second);
            }
        }),
    },
];

fn nearest_ports(snapshot: &Snapshot) -> impl Iterator<Item = (&u32, &Port)> {
    let nics = snapshot.gpus.iter().flat_map(|gpu| &gpu.nics);
    let nearest: BTreeSet<_> = nics.map(|nic| nic.address).collect();
    let all = snapshot.sample.ports.iter().flatten();
    let of_nearest = all.filter(move |(address, _)| nearest.contains(address));
    of_nearest.flat_map(|(_, ports)| ports.iter().flatten())
}

/// This is as precise as the stored history, so that a time does not change at a restart.
fn unix_seconds(time: SystemTime) -> f64 {
    let unix_time = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    unix_time.as_millis() as f64 / 1e3
}

fn spell_uuid(bytes: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32];
    groups.map(|group| &digits[group]).join("-")
}
