//! The path from each GPU to the others and to its nearest NICs.

use super::locality;
use crate::model::{DeviceKind, Gpu, Link, LinkEnd, Nic, NodeId, PciAddress, PciDevice, Sample};

/// A device on the bus, with its node.
type Placed<'a> = (&'a PciDevice, Option<NodeId>);

pub fn connect(sample: &Sample, gpus: &mut [Gpu]) {
    let device = |address: Option<PciAddress>| sample.bus.as_ref().ok()?.devices.get(&address?);
    let placed: Vec<Option<Placed>> = gpus
        .iter()
        .map(|gpu| Some((device(gpu.identity.address)?, gpu.locality.node)))
        .collect();
    let ends: Vec<Vec<LinkEnd>> = gpus.iter().map(|gpu| nvlink_ends(gpu, device)).collect();
    let addresses: Vec<Option<PciAddress>> = gpus.iter().map(|gpu| gpu.identity.address).collect();
    let count = |from: usize, end: Option<LinkEnd>| {
        ends[from].iter().filter(|own| Some(**own) == end).count()
    };
    let link = |a: usize, b: usize| {
        // Either side may be the one that could not be read.
        let direct = count(a, addresses[b].map(LinkEnd::Device))
            .max(count(b, addresses[a].map(LinkEnd::Device)));
        match direct + count(a, Some(LinkEnd::Switch)).min(count(b, Some(LinkEnd::Switch))) {
            0 => Some(pcie_path(placed[a]?, placed[b]?)),
            links => Some(Link::NvLink(links as u8)),
        }
    };
    let nics = nics(sample);
    for (a, gpu) in gpus.iter_mut().enumerate() {
        gpu.links = (0..placed.len())
            .map(|b| link(a, b).filter(|_| a != b))
            .collect();
        gpu.nics = placed[a].map(|gpu| nearest(gpu, &nics)).unwrap_or_default();
    }
}

/// An old driver cannot say that a link ends at a switch, but the bus can.
fn nvlink_ends<'a>(
    gpu: &Gpu,
    device: impl Fn(Option<PciAddress>) -> Option<&'a PciDevice>,
) -> Vec<LinkEnd> {
    let is_switch = |address: PciAddress| {
        device(Some(address)).is_some_and(|device| device.kind == DeviceKind::NvSwitch)
    };
    let ends = gpu
        .readings
        .iter()
        .flat_map(|readings| readings.nvlinks.iter().flatten());
    ends.map(|end| {
        if matches!(end, LinkEnd::Device(address) if is_switch(*address)) {
            LinkEnd::Switch
        } else {
            *end
        }
    })
    .collect()
}

fn pcie_path((a, a_node): Placed, (b, b_node): Placed) -> Link {
    let shared = a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(x, y)| x == y)
        .count();
    let apart = matches!((a_node, b_node), (Some(x), Some(y)) if x != y);
    // One switch shows as an upstream port that both share, and a downstream port for each.
    match a.bridges.len().max(b.bridges.len()) - shared {
        0 | 1 if shared > 0 => Link::Pix,
        _ if shared > 0 => Link::Pxb,
        _ if a.host_bridge.is_some() && a.host_bridge == b.host_bridge && !apart => Link::Phb,
        _ if a_node.is_some() && a_node == b_node => Link::Node,
        _ => Link::Sys,
    }
}

/// The RDMA NICs; else those with an interface; else all, as a container's sysfs hides the host's interfaces.
fn nics(sample: &Sample) -> Vec<Placed<'_>> {
    let all = || {
        sample
            .bus
            .iter()
            .flat_map(|bus| bus.devices.values())
            .filter(|device| device.kind == DeviceKind::Nic)
    };
    let rank = |nic: &PciDevice| {
        (
            !nic.rdma_names.is_empty(),
            !nic.rdma_names.is_empty() || !nic.net_names.is_empty(),
        )
    };
    let best = all().map(rank).max();
    all()
        .filter(|nic| Some(rank(nic)) == best)
        .map(|nic| (nic, locality::locate(sample, Some(nic), None).node))
        .collect()
}

fn nearest(gpu: Placed, nics: &[Placed]) -> Vec<Nic> {
    let paths = || nics.iter().map(|nic| (nic.0, pcie_path(gpu, *nic)));
    let shortest = paths().map(|(_, link)| link.distance()).min();
    let named = |(nic, link): (&PciDevice, Link)| {
        let names = if nic.rdma_names.is_empty() {
            &nic.net_names
        } else {
            &nic.rdma_names
        };
        let names = names
            .iter()
            .cloned()
            .map(Some)
            .chain(names.is_empty().then_some(None));
        names
            .map(|name| Nic {
                name,
                address: nic.address,
                link,
            })
            .collect::<Vec<_>>()
    };
    paths()
        .filter(|(_, link)| Some(link.distance()) == shortest)
        .flat_map(named)
        .collect()
}
