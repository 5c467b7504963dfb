//! The NUMA node and CPUs that are next to a device.

use crate::model::{Locality, Node, NodeId, NodeSet, PciDevice, Sample};

pub fn locate(
    sample: &Sample,
    device: Option<&PciDevice>,
    near_nodes: Option<&NodeSet>,
) -> Locality {
    let only = |is_near: &dyn Fn(&Node) -> bool| -> Option<NodeId> {
        // A node whose cpulist is unreadable may be a candidate too.
        let mut near = sample
            .nodes()
            .iter()
            .filter(|node| (node.has_cpus() || node.cpus.is_err()) && is_near(node));
        near.next()
            .filter(|node| node.has_cpus() && near.next().is_none())
            .map(|node| node.id)
    };
    let exists =
        |id: &NodeId| sample.nodes.is_err() || sample.nodes().iter().any(|node| node.id == *id);
    let local_cpus = device.and_then(|device| device.local_cpus.as_ref());
    let node = (device.and_then(|device| device.node).filter(exists))
        .or_else(|| {
            local_cpus.and_then(|local| {
                only(&|node| {
                    node.cpus
                        .as_ref()
                        .map_or(true, |cpus| cpus.intersects(local))
                })
            })
        })
        .or_else(|| near_nodes.and_then(|near| only(&|node| near.contains(node.id.0))))
        .or_else(|| only(&|_| true));

    let of_node = sample
        .nodes()
        .iter()
        .find(|candidate| Some(candidate.id) == node && candidate.has_cpus());
    // The kernel says "all CPUs" for a device whose place it does not know.
    let of_device = || {
        let online = &sample.cpus.as_ref().ok()?.online;
        Some(local_cpus?.intersection(online)).filter(|cpus| cpus != online && !cpus.is_empty())
    };
    Locality {
        node,
        cpus: of_node
            .and_then(|node| node.cpus.clone().ok())
            .or_else(of_device),
    }
}
