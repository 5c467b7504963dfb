//! The path from each GPU to the others and to its nearest NICs.

use itertools::Itertools;

use super::locality;
use crate::model::{DeviceKind, Gpu, Link, LinkEnd, Nic, NodeId, PciAddress, PciDevice, Sample};

/// Fills in the `links` and `nics` of each GPU.
pub fn connect(sample: &Sample, gpus: &mut [Gpu]) {
    let wirings: Vec<Wiring> = gpus.iter().map(|gpu| Wiring::of(sample, gpu)).collect();
    let nics = preferred_nics(sample);
    for (position, gpu) in gpus.iter_mut().enumerate() {
        let own = &wirings[position];
        gpu.links = wirings.iter().map(|peer| link(own, peer)).collect();
        // A GPU has no link to itself.
        gpu.links[position] = None;
        gpu.nics = match own.place {
            Some(place) => nearest_nics(place, &nics),
            None => Vec::new(),
        };
    }
}

/// A device on the bus, with its node.
#[derive(Clone, Copy)]
struct Place<'a> {
    device: &'a PciDevice,
    node: Option<NodeId>,
}

/// How a GPU is attached to the machine.
struct Wiring<'a> {
    address: Option<PciAddress>,
    /// It is `None` if the GPU was not found on the bus.
    place: Option<Place<'a>>,
    /// The far end of each NVLink that is up.
    nvlink_ends: Vec<LinkEnd>,
}

impl<'a> Wiring<'a> {
    fn of(sample: &'a Sample, gpu: &Gpu) -> Self {
        let address = gpu.identity.address;
        let device = address.and_then(|address| device_at(sample, address));
        let node = gpu.locality.node;
        Self {
            address,
            place: device.map(|device| Place { device, node }),
            nvlink_ends: nvlink_ends(sample, gpu),
        }
    }

    fn nvlinks_to(&self, end: LinkEnd) -> usize {
        self.nvlink_ends.iter().filter(|own| **own == end).count()
    }

    fn direct_nvlinks_to(&self, peer: &Self) -> usize {
        match peer.address {
            Some(address) => self.nvlinks_to(LinkEnd::Device(address)),
            None => 0,
        }
    }
}

fn device_at(sample: &Sample, address: PciAddress) -> Option<&PciDevice> {
    sample.bus.as_ref().ok()?.devices.get(&address)
}

/// Returns the far end of each of a GPU's NVLinks that is up.
fn nvlink_ends(sample: &Sample, gpu: &Gpu) -> Vec<LinkEnd> {
    let Some(evidence) = &gpu.evidence else {
        return Vec::new();
    };
    let mut ends = evidence.nvlinks.clone().unwrap_or_default();
    for end in &mut ends {
        // An old driver gives only a switch's address, but the bus says what is there.
        if let LinkEnd::Device(address) = *end
            && let Some(device) = device_at(sample, address)
            && device.kind == DeviceKind::NvSwitch
        {
            *end = LinkEnd::Switch;
        }
    }
    ends
}

/// Returns the closest path between two GPUs, if it is known.
fn link(a: &Wiring, b: &Wiring) -> Option<Link> {
    // Both GPUs report a direct link, but either may be the one that could not be read.
    let direct = usize::max(a.direct_nvlinks_to(b), b.direct_nvlinks_to(a));
    let switched = usize::min(a.nvlinks_to(LinkEnd::Switch), b.nvlinks_to(LinkEnd::Switch));
    match direct + switched {
        0 => Some(pcie_path(a.place?, b.place?)),
        nvlinks => Some(Link::NvLink(nvlinks as u8)),
    }
}

fn pcie_path(a: Place, b: Place) -> Link {
    let a_bridges = &a.device.bridges;
    let b_bridges = &b.device.bridges;
    let pairs = a_bridges.iter().zip(b_bridges);
    let shared_bridges = pairs.take_while(|(a, b)| a == b).count();
    if shared_bridges > 0 {
        // One switch shows as an upstream port that both share, and a downstream port for each.
        let unshared_bridges = a_bridges.len().max(b_bridges.len()) - shared_bridges;
        return match unshared_bridges {
            0 | 1 => Link::Pix,
            _ => Link::Pxb,
        };
    }
    let host_bridge = &a.device.host_bridge;
    let same_host_bridge = host_bridge.is_some() && *host_bridge == b.device.host_bridge;
    match (a.node, b.node) {
        (Some(a_node), Some(b_node)) if a_node != b_node => Link::Sys,
        _ if same_host_bridge => Link::Phb,
        (Some(_), Some(_)) => Link::Node,
        _ => Link::Sys,
    }
}

/// What a NIC offers, from the least to the most useful.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum NicRank {
    /// It may still have an interface, since a container's sysfs hides those of the host.
    Unnamed,
    Interface,
    Rdma,
}

impl NicRank {
    fn of(nic: &PciDevice) -> Self {
        if !nic.rdma_names.is_empty() {
            Self::Rdma
        } else if !nic.net_names.is_empty() {
            Self::Interface
        } else {
            Self::Unnamed
        }
    }
}

/// Returns the NICs of the highest [`NicRank`] that the machine has.
fn preferred_nics(sample: &Sample) -> Vec<Place<'_>> {
    let Ok(bus) = &sample.bus else {
        return Vec::new();
    };
    let devices = bus.devices.values();
    let nics = devices.filter(|device| device.kind == DeviceKind::Nic);
    let mut places = Vec::new();
    for device in nics.max_set_by_key(|nic| NicRank::of(nic)) {
        let node = locality::locate(sample, Some(device), None).node;
        places.push(Place { device, node });
    }
    places
}

/// Returns the NICs at the shortest distance from a GPU, with an entry for each name of each.
fn nearest_nics(gpu: Place, nics: &[Place]) -> Vec<Nic> {
    let distance = |nic: &&Place| pcie_path(gpu, **nic).distance();
    let mut nearest = Vec::new();
    for &nic in nics.iter().min_set_by_key(distance) {
        let names = match NicRank::of(nic.device) {
            NicRank::Rdma => nic.device.rdma_names.iter().cloned().map(Some).collect(),
            NicRank::Interface => nic.device.net_names.iter().cloned().map(Some).collect(),
            NicRank::Unnamed => vec![None],
        };
        for name in names {
            nearest.push(Nic {
                name,
                address: nic.device.address,
                link: pcie_path(gpu, nic),
            });
        }
    }
    nearest
}
