//! Kubernetes' allocations: which of the devices that the kubelet reports are GPUs, and whose.

use std::path::Path;

use super::pod_resources::{self, ClaimResource, Container, Devices};
use crate::model::{Allocation, CardName, DeviceName, Reading, Scheduler, UUID_LENGTH, Workload};
use crate::read::files;

const NVIDIA_DRA_DRIVER: &str = "gpu.nvidia.com";

/// Asks the kubelet at this socket for the GPUs and slices that containers hold.
pub async fn read(socket: &Path) -> Reading<Vec<Allocation>> {
    let pods = pod_resources::list(socket)
        .await
        .map_err(|error| files::failed(socket, error.root_cause()))?;
    let mut allocations = Vec::new();
    for pod in &pods {
        for container in &pod.containers {
            for device in gpus_of(container) {
                let workload = Workload {
                    scheduler: Scheduler::Kubernetes,
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    container: container.name.clone(),
                };
                allocations.push(Allocation { workload, device });
            }
        }
    }
    Ok(allocations)
}

/// Returns an entry for each GPU or slice of a container, which is `None` if its name is unknown.
fn gpus_of(container: &Container) -> Vec<Option<DeviceName>> {
    let mut gpus = Vec::new();
    for devices in &container.devices {
        gpus.extend(plugin_gpus(devices));
    }
    for claim in &container.claims {
        for resource in &claim.resources {
            if is_nvidia_gpu(resource) {
                gpus.push(claimed_gpu_name(resource));
            }
        }
    }
    gpus
}

/// Returns the GPUs among a device plugin's devices, in the form of [`gpus_of`].
fn plugin_gpus(devices: &Devices) -> Vec<Option<DeviceName>> {
    let Some(resource) = devices.resource.strip_prefix("nvidia.com/") else {
        return Vec::new();
    };
    let names = devices.ids.iter().map(|id| DeviceName::from_device_id(id));
    if matches!(resource, "gpu" | "gpu.shared") || resource.starts_with("mig-") {
        names.collect()
    } else {
        // Sites rename the GPU resource, but NVIDIA also has other kinds. So only the id can tell.
        names.filter(Option::is_some).collect()
    }
}

fn is_nvidia_gpu(resource: &ClaimResource) -> bool {
    resource.driver == NVIDIA_DRA_DRIVER || !cdi_gpu_names(resource).is_empty()
}

/// Returns the name of a claimed GPU or slice, or `None` if it has a form that we do not know.
fn claimed_gpu_name(resource: &ClaimResource) -> Option<DeviceName> {
    let mut names = cdi_gpu_names(resource);
    names.push(&resource.device);
    for name in names {
        // Only a whole UUID counts, since `gpu-0` would pass for the start of one.
        if name.len() >= UUID_LENGTH
            && let Some(device) = DeviceName::from_uuid(name)
        {
            return Some(device);
        }
    }
    // NVIDIA's driver says `gpu-<n>`, where n is the minor in its present releases and was the
    // index before.
    let number = resource.device.strip_prefix("gpu-")?.parse().ok()?;
    Some(DeviceName::Card(CardName::IndexAndMinor(number)))
}

/// Returns the device part of each CDI name whose kind is an NVIDIA GPU.
fn cdi_gpu_names(resource: &ClaimResource) -> Vec<&str> {
    let mut names = Vec::new();
    for device in &resource.cdi_devices {
        if let Some((kind, name)) = device.name.split_once('=')
            && (kind == "nvidia.com/gpu" || kind.starts_with("k8s.gpu.nvidia.com/"))
        {
            names.push(name);
        }
    }
    names
}
