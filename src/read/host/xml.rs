//! A whole machine from an hwloc XML export.

use std::{
    io::{self, Read, Write},
    panic::{UnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, anyhow, bail};
use hwlocality::{
    Topology,
    object::{
        TopologyObject,
        attributes::{ObjectAttributes, PCIDeviceAttributes, UpstreamAttributes},
        types::{OSDeviceType, ObjectType},
    },
    topology::builder::TypeFilter,
};
use nix::{
    sys::{prctl, wait::waitpid},
    unistd::{ForkResult, close, fork},
};

use super::hwloc;
use crate::model::{
    Binding, Bus, CpuSet, DeviceKind, Gap, Limits, Node, NodeId, PciAddress, PciDevice, Ram, Sample,
};
use crate::read::files;

const MAX_BYTES: u64 = 64 << 20;

/// A sample whose host and bus readings are those of the file.
///
/// # Safety
/// No other thread may exist.
pub unsafe fn load(path: &Path) -> anyhow::Result<Sample> {
    let text = files::required(path, files::text_up_to(path, MAX_BYTES))?;
    let describe = || parse(&text).map(|topology| sample(&topology));
    // hwloc trusts its XML and crashes on some broken files, so a child process tries it first.
    // SAFETY: the caller guarantees that there is no other thread.
    let crashed = unsafe { crashes_in_child(|| drop(describe())) };
    if crashed.context("cannot start a child process to try the file in")? {
        bail!(
            "{}: hwloc crashes on it: an object lacks an attribute or contradicts another",
            path.display()
        );
    }
    describe().with_context(|| path.display().to_string())
}

fn sample(topology: &Topology) -> Sample {
    let nodes = nodes(topology);
    let total_bytes = nodes.iter().map(|node| node.ram.total_bytes.clone()).sum();
    let is_gpu_memory = |node: &&TopologyObject| node.subtype() == Some(c"GPUMemory");
    let gpu_nodes = topology
        .objects_with_type(ObjectType::NUMANode)
        .filter(is_gpu_memory);
    Sample {
        cpus: hwloc::cpus(topology),
        nodes: Ok(nodes),
        gpu_nodes: Ok(gpu_nodes.filter_map(node_id).map(|id| id.0).collect()),
        ram: Ram {
            total_bytes,
            ..Ram::unread(Gap::Unsupported)
        },
        limits: Limits {
            cpus: Ok(Some(hwloc::ids(topology.allowed_cpuset().iter_set()))),
            memory_nodes: Ok(Some(hwloc::ids(topology.allowed_nodeset().iter_set()))),
            quota_pus: Ok(None),
        },
        bus: Ok(bus(topology)),
        ..Sample::pending()
    }
}

/// Runs `attempt` in a child process, and returns whether it crashed or panicked there.
///
/// # Safety
/// No other thread may exist, or the child could inherit a lock that nobody will release.
unsafe fn crashes_in_child(attempt: impl FnOnce() + UnwindSafe) -> io::Result<bool> {
    // The child reports through a pipe, since its exit status is lost if SIGCHLD is ignored.
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the caller guarantees that there is no other thread, so the child may do anything.
    match unsafe { fork() }? {
        ForkResult::Child => {
            // A crash should leave neither a core dump nor a message.
            let _ = prctl::set_dumpable(false);
            let _ = close(libc::STDERR_FILENO);
            if catch_unwind(attempt).is_ok() {
                let _ = writer.write_all(b"done");
            }
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            drop(writer);
            let mut report = Vec::new();
            reader.read_to_end(&mut report)?;
            let _ = waitpid(child, None);
            Ok(report.is_empty())
        }
    }
}

fn parse(text: &str) -> anyhow::Result<Topology> {
    // hwloc's own parser knows nothing that may precede the root element, nor carriage returns.
    let Some(start) = text.find("<topology") else {
        bail!("not an hwloc XML export: it has no <topology> element")
    };
    let text = text[start..].replace('\r', "");
    // A node or a device may hang below a cache, and would get the wrong CPUs without it.
    let builder = hwloc::builder()?
        .with_cpu_cache_type_filter(TypeFilter::KeepAll)?
        .with_io_type_filter(TypeFilter::KeepAll)?;
    builder.from_xml(&text).ok().and_then(|builder| builder.build().ok()).ok_or_else(|| {
        if text.starts_with("<topology version=\"3") {
            anyhow!("XML format version 3 is too new for this hwloc; export with `lstopo --export-xml-flags v2`")
        } else {
            anyhow!("hwloc cannot load it: the XML is malformed or cut short")
        }
    })
}

fn node_id(node: &TopologyObject) -> Option<NodeId> {
    Some(NodeId(node.os_index()?.try_into().ok()?))
}

fn nodes(topology: &Topology) -> Vec<Node> {
    let objects = topology.objects_with_type(ObjectType::NUMANode);
    let mut objects: Vec<_> = objects
        .filter_map(|object| Some((node_id(object)?, object)))
        .collect();
    objects
        .sort_by_key(|(id, object)| (hwloc::cpus_of(object).len(), is_special_memory(object), *id));
    let matrices = topology
        .distances_with_name("NUMALatency")
        .unwrap_or_default();
    // hwloc gives a node without CPUs those of its neighbours, so the likeliest owners come first.
    let mut taken = CpuSet::default();
    let node = |(id, object): (NodeId, &TopologyObject)| {
        let cpus: CpuSet = hwloc::cpus_of(object)
            .iter()
            .filter(|cpu| !taken.contains(*cpu))
            .collect();
        taken.extend(cpus.iter());
        let distances = matrices.first().ok_or(Gap::Unsupported).map(|matrix| {
            let row = matrix
                .object_distances()
                .filter(|((from, _), _)| from.and_then(node_id) == Some(id));
            row.filter_map(|((_, to), distance)| Some((node_id(to?)?, distance)))
                .collect()
        });
        let ram = Ram {
            total_bytes: Ok(object.total_memory()),
            ..Ram::unread(Gap::Unsupported)
        };
        Node {
            id,
            cpus: Ok(cpus),
            ram,
            huge_pages: Vec::new(),
            distances,
        }
    };
    let mut nodes: Vec<Node> = objects.into_iter().map(node).collect();
    nodes.sort_by_key(|node| node.id);
    nodes
}

/// Returns whether hwloc marks the node as HBM, non-volatile memory, GPU memory or the like.
fn is_special_memory(node: &TopologyObject) -> bool {
    node.subtype().is_some_and(|subtype| subtype != c"DRAM")
}

fn bus(topology: &Topology) -> Bus {
    let devices: Vec<PciDevice> = topology.pci_devices().filter_map(device).collect();
    let gpus = devices
        .iter()
        .filter(|device| device.kind == DeviceKind::Gpu);
    Bus {
        gpus: gpus.map(|gpu| (gpu.address, Binding::Usual)).collect(),
        devices: Arc::new(
            devices
                .into_iter()
                .map(|device| (device.address, device))
                .collect(),
        ),
    }
}

fn address(pci: &PCIDeviceAttributes) -> PciAddress {
    PciAddress {
        domain: pci.domain().into(),
        bus: pci.bus_id(),
        device: pci.bus_device(),
        function: pci.function(),
    }
}

fn device(object: &TopologyObject) -> Option<PciDevice> {
    let ObjectAttributes::PCIDevice(pci) = object.attributes()? else {
        return None;
    };
    let (mut host_bridge, mut bridges) = (None, Vec::new());
    for ancestor in object.ancestors() {
        let Some(ObjectAttributes::Bridge(bridge)) = ancestor.attributes() else {
            break;
        };
        match bridge.upstream_attributes() {
            Some(UpstreamAttributes::PCI(upstream)) => bridges.insert(0, address(upstream)),
            _ => host_bridge = Some(ancestor.logical_index().to_string()),
        }
    }
    let names = |kind: OSDeviceType| {
        let is_kind = |child: &&TopologyObject| matches!(child.attributes(), Some(ObjectAttributes::OSDevice(device)) if device.device_type() == kind);
        object
            .io_children()
            .filter(is_kind)
            .filter_map(|child| Some(child.name()?.to_string_lossy().into()))
            .collect()
    };
    Some(PciDevice {
        address: address(pci),
        kind: DeviceKind::of(pci.vendor_id(), pci.device_id(), pci.class_id())?,
        vendor: pci.vendor_id(),
        host_bridge,
        bridges,
        node: None,
        local_cpus: object.first_non_io_ancestor().map(hwloc::cpus_of),
        rdma_names: names(OSDeviceType::OpenFabrics),
        net_names: names(OSDeviceType::Network),
    })
}
