//! The documents of `/api/v1`, which `docs/api.md` describes. They have types of their own, so that
//! no inner change reaches a client.

use std::{collections::BTreeSet, fmt::Display};

use serde::Serialize;
use serde_json::value::RawValue;

use super::{findings::Finding, text};
use crate::{
    model::{
        self, GpuIndex, GpuMemory, HostReply, Minor, ProblemKind, Ram, Snapshot, UserProcess,
        Workload,
    },
    select::Selection,
};

#[derive(Serialize)]
struct Machine<'a> {
    host: &'a str,
    timestamp_seconds: f64,
    free_threshold_ratio: f64,
    nvml: Nvml<'a>,
    cpu: Cpu,
    memory: HostMemory,
    numa_nodes: Vec<Node>,
    gpus: Vec<Gpu<'a>>,
    accelerators: Vec<Accelerator<'a>>,
    sources: Vec<Source>,
}

#[derive(Serialize)]
struct Nvml<'a> {
    status: String,
    driver_version: Option<&'a str>,
    cuda_version: Option<&'a str>,
}

#[derive(Serialize)]
struct Cpu {
    packages: Option<usize>,
    cores: Option<usize>,
    pus: Option<usize>,
    accessible_cpulist: Option<String>,
    quota_pus: Option<f64>,
}

#[derive(Serialize)]
struct HostMemory {
    total_bytes: Option<u64>,
    available_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Node {
    id: u32,
    kind: Option<String>,
    cpulist: Option<String>,
    memory: HostMemory,
}

#[derive(Serialize)]
struct GpuId<'a> {
    index: Option<GpuIndex>,
    uuid: Option<&'a str>,
    pci_bus_id: Option<String>,
    numa_node: Option<u32>,
}

#[derive(Serialize)]
struct Verdict {
    state: String,
    available: bool,
    free: bool,
    reasons: Vec<String>,
}

#[derive(Serialize)]
struct GpuSummary<'a> {
    #[serde(flatten)]
    id: GpuId<'a>,
    #[serde(flatten)]
    verdict: Verdict,
    memory: Option<Memory>,
}

#[derive(Serialize)]
struct Gpu<'a> {
    #[serde(flatten)]
    summary: GpuSummary<'a>,
    minor: Option<Minor>,
    model: Option<&'a str>,
    serial: Option<&'a str>,
    healthy: Option<bool>,
    degraded: Vec<String>,
    remedy: Option<String>,
    cpulist: Option<String>,
    utilization_ratio: Option<f64>,
    temperature_celsius: Option<f64>,
    power_watts: Option<f64>,
    processes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process_list: Option<Vec<Process<'a>>>,
    links: Vec<Link>,
    nics: Vec<Nic<'a>>,
    allocations: Vec<Allocation<'a>>,
    users: Vec<User<'a>>,
    mig: Vec<Slice<'a>>,
}

#[derive(Serialize)]
struct Memory {
    total_bytes: u64,
    free_bytes: u64,
    used_bytes: u64,
    reserved_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Link {
    pci_bus_id: String,
    link: String,
}

#[derive(Serialize)]
struct Nic<'a> {
    name: Option<&'a str>,
    pci_bus_id: String,
    link: String,
}

#[derive(Serialize)]
struct Allocation<'a> {
    scheduler: String,
    namespace: &'a str,
    workload: &'a str,
    container: &'a str,
}

#[derive(Serialize)]
struct User<'a> {
    name: &'a str,
    memory_bytes: u64,
}

#[derive(Serialize)]
struct Process<'a> {
    pid: u32,
    name: Option<&'a str>,
    user: Option<&'a str>,
    memory_bytes: Option<u64>,
    start_timestamp_seconds: Option<u64>,
}

#[derive(Serialize)]
struct Slice<'a> {
    uuid: &'a str,
    profile: Option<&'a str>,
    #[serde(flatten)]
    verdict: Verdict,
    memory: Option<Memory>,
    allocations: Vec<Allocation<'a>>,
}

#[derive(Serialize)]
struct Accelerator<'a> {
    pci_bus_id: String,
    vendor: &'a str,
    numa_node: Option<u32>,
    cpulist: Option<String>,
}

#[derive(Serialize)]
struct Source {
    name: String,
    up: bool,
}

#[derive(Serialize)]
struct Pick<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    gpus: Vec<PickedGpu<'a>>,
    cuda_visible_devices: String,
    cpulist: String,
    numa_nodes: Vec<u32>,
}

#[derive(Serialize)]
struct PickedGpu<'a> {
    #[serde(flatten)]
    id: GpuId<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mig_uuid: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    degraded: Vec<String>,
}

#[derive(Serialize)]
struct Hosts<'a> {
    hosts: Vec<Host<'a>>,
}

#[derive(Serialize)]
struct Host<'a> {
    host: &'a str,
    snapshot: Option<&'a RawValue>,
    error: Option<&'a str>,
}

#[derive(Serialize)]
struct Health<'a> {
    ok: bool,
    problems: Vec<Problem<'a>>,
}

#[derive(Serialize)]
struct Problem<'a> {
    class: String,
    message: String,
    gpu: Option<GpuId<'a>>,
    remedy: Option<String>,
}

#[derive(Serialize)]
struct Error<'a> {
    error: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<Vec<GpuSummary<'a>>>,
}

pub(super) fn line(document: &impl Serialize) -> String {
    serde_json::to_string(document).expect("documents hold no map") + "\n"
}

fn as_text(value: Option<impl Display>) -> Option<String> {
    value.map(|value| value.to_string())
}

fn host_memory(ram: &Ram) -> HostMemory {
    HostMemory {
        total_bytes: ram.total_bytes.clone().ok(),
        available_bytes: ram.available_bytes.clone().ok(),
    }
}

fn memory(
    &GpuMemory {
        total_bytes,
        free_bytes,
        used_bytes,
        reserved_bytes,
    }: &GpuMemory,
) -> Memory {
    Memory {
        total_bytes,
        free_bytes,
        used_bytes,
        reserved_bytes,
    }
}

fn verdict(verdict: &model::Verdict) -> Verdict {
    let reasons = verdict.reasons().iter().map(ToString::to_string).collect();
    Verdict {
        state: verdict.state().to_string(),
        available: verdict.is_available(),
        free: verdict.free,
        reasons,
    }
}

fn allocations(workloads: &BTreeSet<Workload>) -> Vec<Allocation<'_>> {
    workloads
        .iter()
        .map(|workload| Allocation {
            scheduler: workload.scheduler.to_string(),
            namespace: &workload.namespace,
            workload: &workload.name,
            container: &workload.container,
        })
        .collect()
}

fn id(gpu: &model::Gpu) -> GpuId<'_> {
    GpuId {
        index: gpu.index,
        uuid: gpu.identity.uuid.as_ref().map(|uuid| uuid.0.as_str()),
        pci_bus_id: as_text(gpu.identity.address),
        numa_node: gpu.locality.node.map(|node| node.0),
    }
}

fn degradations(gpu: &model::Gpu) -> Vec<String> {
    let degradations = gpu.verdict.degradations();
    degradations.iter().map(ToString::to_string).collect()
}

fn process(process: &UserProcess) -> Process<'_> {
    Process {
        pid: process.pid,
        name: process.name.as_deref(),
        user: process.user.as_deref(),
        memory_bytes: process.memory_bytes,
        start_timestamp_seconds: process.start_timestamp_seconds,
    }
}

fn summary(gpu: &model::Gpu) -> GpuSummary<'_> {
    GpuSummary {
        id: id(gpu),
        verdict: verdict(&gpu.verdict),
        memory: gpu.memory().map(memory),
    }
}

fn gpu<'a>(snapshot: &Snapshot, gpu: &'a model::Gpu) -> Gpu<'a> {
    let nic = |nic: &'a model::Nic| Nic {
        name: nic.name.as_deref(),
        pci_bus_id: nic.address.to_string(),
        link: nic.link.to_string(),
    };
    let slice = |slice: &'a model::Slice| Slice {
        uuid: &slice.readings.uuid.0,
        profile: slice.readings.profile.as_deref(),
        verdict: verdict(&slice.verdict),
        memory: slice.memory().map(memory),
        allocations: allocations(&slice.holders.workloads),
    };
    let has_users = snapshot.sample.user_names.is_some();
    Gpu {
        summary: summary(gpu),
        minor: gpu.identity.minor,
        model: gpu.identity.model.as_deref(),
        serial: gpu.identity.serial.as_deref(),
        healthy: gpu.verdict.is_healthy(),
        degraded: degradations(gpu),
        remedy: as_text(gpu.verdict.remedy()),
        cpulist: as_text(gpu.locality.cpus.as_ref()),
        utilization_ratio: gpu.utilization_ratio(),
        temperature_celsius: gpu.temperature_celsius(),
        power_watts: gpu.power_watts(),
        processes: gpu.compute_processes,
        process_list: has_users.then(|| gpu.processes().map(process).collect()),
        links: snapshot
            .paths(gpu)
            .map(|(peer, link)| Link {
                pci_bus_id: peer.to_string(),
                link: link.to_string(),
            })
            .collect(),
        nics: gpu.nics.iter().map(nic).collect(),
        allocations: allocations(&gpu.holders.workloads),
        users: gpu
            .owners
            .iter()
            .map(|(name, bytes)| User {
                name,
                memory_bytes: *bytes,
            })
            .collect(),
        mig: gpu.slices.iter().map(slice).collect(),
    }
}

pub fn snapshot<'a>(snapshot: &'a Snapshot, host: &str) -> String {
    let sample = &snapshot.sample;
    let (cpus, versions) = (sample.cpus.as_ref().ok(), sample.driver.versions.as_ref());
    let node = |node: &model::Node| Node {
        id: node.id.0,
        kind: as_text(node.cpus.is_ok().then(|| snapshot.node_kind(node))),
        cpulist: as_text(node.cpus.as_ref().ok()),
        memory: host_memory(&node.ram),
    };
    let accelerator = |card: &'a model::Accelerator| Accelerator {
        pci_bus_id: card.address.to_string(),
        vendor: &card.vendor,
        numa_node: card.locality.node.map(|node| node.0),
        cpulist: as_text(card.locality.cpus.as_ref()),
    };
    line(&Machine {
        host,
        timestamp_seconds: snapshot.timestamp_seconds(),
        free_threshold_ratio: snapshot.policy.threshold.ratio(),
        nvml: Nvml {
            status: snapshot.nvml_status.to_string(),
            driver_version: versions.and_then(|versions| versions.driver.as_deref()),
            cuda_version: versions.and_then(|versions| versions.cuda.as_deref()),
        },
        cpu: Cpu {
            packages: cpus
                .map(|cpus| cpus.packages.len())
                .filter(|packages| *packages > 0),
            cores: cpus.map(|cpus| cpus.cores).filter(|cores| *cores > 0),
            pus: cpus.map(|cpus| cpus.online.len()),
            accessible_cpulist: as_text(snapshot.accessible_cpus.as_ref()),
            quota_pus: sample.limits.quota_pus.clone().ok().flatten(),
        },
        memory: host_memory(&sample.ram),
        numa_nodes: sample.nodes().iter().map(node).collect(),
        gpus: snapshot
            .gpus
            .iter()
            .map(|each| gpu(snapshot, each))
            .collect(),
        accelerators: snapshot.accelerators.iter().map(accelerator).collect(),
        sources: sample
            .sources
            .iter()
            .map(|(name, health)| Source {
                name: name.to_string(),
                up: health.problem.is_none(),
            })
            .collect(),
    })
}

pub fn hosts(replies: &[HostReply]) -> String {
    let mut hosts = Vec::new();
    for HostReply { host, machine } in replies {
        let document = machine.as_ref().ok().map(|machine| &machine.document);
        hosts.push(Host {
            host,
            snapshot: document.map(Box::as_ref),
            error: machine.as_ref().err().map(String::as_str),
        });
    }
    line(&Hosts { hosts })
}

/// `host` is given for a choice among several hosts.
pub fn pick(selection: &Selection, host: Option<&str>) -> String {
    let gpus = selection.devices.iter().map(|device| PickedGpu {
        id: GpuId {
            index: device.index,
            uuid: device.card_uuid.as_ref().map(|uuid| uuid.0.as_str()),
            pci_bus_id: as_text(device.address),
            numa_node: device.locality.node.map(|node| node.0),
        },
        mig_uuid: device.slice_uuid().map(|uuid| uuid.0.as_str()),
        degraded: device.degradations.clone(),
    });
    line(&Pick {
        host,
        gpus: gpus.collect(),
        cuda_visible_devices: text::uuids(selection),
        cpulist: selection.cpus.to_string(),
        numa_nodes: selection.nodes.iter().collect(),
    })
}

pub fn health<'a>(snapshot: &Snapshot, problems: &[model::Problem<'a>]) -> String {
    let describe = |problem: &model::Problem<'a>| {
        let (gpu, remedy) = match problem.kind {
            ProblemKind::Gpu(gpu) => (Some(gpu), gpu.verdict.remedy()),
            ProblemKind::Slice(gpu, slice) => (Some(gpu), slice.verdict.remedy()),
            ProblemKind::Recovering(gpu, _) => (Some(gpu), None),
            _ => (None, None),
        };
        Problem {
            class: problem.class.to_string(),
            message: Finding::new(snapshot, problem).message(),
            gpu: gpu.map(id),
            remedy: as_text(remedy),
        }
    };
    line(&Health {
        ok: problems.is_empty(),
        problems: problems.iter().map(describe).collect(),
    })
}

/// If a snapshot is given, the document also has the verdict of each card.
pub fn error(error: &str, snapshot: Option<&Snapshot>) -> String {
    line(&Error {
        error,
        gpus: snapshot.map(|snapshot| snapshot.gpus.iter().map(summary).collect()),
    })
}
