//! Kubernetes' allocations, from the kubelet's pod-resources API, v1.

use std::path::Path;

use tonic::{client::Grpc, transport::Endpoint};

use crate::model::{Allocation, CardName, DeviceName, Reading, Scheduler, UUID_LENGTH, Workload};
use crate::read::files;

const MAX_REPLY_BYTES: usize = 16 << 20;
const DRA_DRIVER: &str = "gpu.nvidia.com";

/// The fields that we use of `k8s.io/kubelet/pkg/apis/podresources/v1/api.proto`.
mod api {
    #[derive(prost::Message)]
    pub struct ListResponse {
        #[prost(message, repeated, tag = "1")]
        pub pods: Vec<Pod>,
    }

    #[derive(prost::Message)]
    pub struct Pod {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub namespace: String,
        #[prost(message, repeated, tag = "3")]
        pub containers: Vec<Container>,
    }

    #[derive(prost::Message)]
    pub struct Container {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(message, repeated, tag = "2")]
        pub devices: Vec<Devices>,
        #[prost(message, repeated, tag = "5")]
        pub claims: Vec<Claim>,
    }

    #[derive(prost::Message)]
    pub struct Devices {
        #[prost(string, tag = "1")]
        pub resource: String,
        #[prost(string, repeated, tag = "2")]
        pub ids: Vec<String>,
    }

    #[derive(prost::Message)]
    pub struct Claim {
        #[prost(message, repeated, tag = "4")]
        pub resources: Vec<ClaimResource>,
    }

    #[derive(prost::Message)]
    pub struct ClaimResource {
        #[prost(message, repeated, tag = "1")]
        pub cdi_devices: Vec<CdiDevice>,
        #[prost(string, tag = "2")]
        pub driver: String,
        #[prost(string, tag = "4")]
        pub device: String,
    }

    #[derive(prost::Message)]
    pub struct CdiDevice {
        #[prost(string, tag = "1")]
        pub name: String,
    }
}

/// Connects anew each time, so a restarted kubelet needs no care.
pub async fn read(socket: &Path) -> Reading<Vec<Allocation>> {
    let reply = list(socket)
        .await
        .map_err(|error| files::failed(socket, error.root_cause()))?;
    let mut allocations = Vec::new();
    for (pod, container) in reply
        .pods
        .iter()
        .flat_map(|pod| pod.containers.iter().map(move |c| (pod, c)))
    {
        let claimed = container
            .claims
            .iter()
            .flat_map(|claim| &claim.resources)
            .filter_map(claimed_device);
        allocations.extend(
            container
                .devices
                .iter()
                .flat_map(plugin_devices)
                .chain(claimed)
                .map(|device| {
                    let (namespace, name, container) = (
                        pod.namespace.clone(),
                        pod.name.clone(),
                        container.name.clone(),
                    );
                    Allocation {
                        workload: Workload {
                            scheduler: Scheduler::Kubernetes,
                            namespace,
                            name,
                            container,
                        },
                        device,
                    }
                }),
        );
    }
    Ok(allocations)
}

async fn list(socket: &Path) -> anyhow::Result<api::ListResponse> {
    let channel = Endpoint::new(format!("unix://{}", socket.display()))?
        .connect()
        .await?;
    let mut client = Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
    client.ready().await?;
    let method = "/v1.PodResourcesLister/List".parse()?;
    Ok(client
        .unary(
            tonic::Request::new(()),
            method,
            tonic_prost::ProstCodec::default(),
        )
        .await?
        .into_inner())
}

/// Sites rename the resource, so any of NVIDIA's counts if its id names a card. Only the usual ones must name one.
fn plugin_devices(devices: &api::Devices) -> impl Iterator<Item = Option<DeviceName>> {
    let resource = devices.resource.strip_prefix("nvidia.com/");
    let is_gpu = resource
        .is_some_and(|name| matches!(name, "gpu" | "gpu.shared") || name.starts_with("mig-"));
    let names = devices
        .ids
        .iter()
        .filter(move |_| resource.is_some())
        .map(|id| DeviceName::from_device_id(id));
    names.filter(move |name| is_gpu || name.is_some())
}

/// The outer `None` is a device that is no NVIDIA GPU.
fn claimed_device(resource: &api::ClaimResource) -> Option<Option<DeviceName>> {
    let cdi_devices = resource
        .cdi_devices
        .iter()
        .filter_map(|device| device.name.split_once('='));
    let is_gpu_kind =
        |kind: &str| kind == "nvidia.com/gpu" || kind.starts_with("k8s.gpu.nvidia.com/");
    let cdi_names: Vec<&str> = cdi_devices
        .filter(|(kind, _)| is_gpu_kind(kind))
        .map(|(_, name)| name)
        .collect();
    if resource.driver != DRA_DRIVER && cdi_names.is_empty() {
        return None;
    }
    // `gpu-0` would pass for the start of a UUID.
    let whole_uuid = |name: &&str| name.len() >= UUID_LENGTH;
    let by_uuid = cdi_names
        .into_iter()
        .chain([resource.device.as_str()])
        .filter(whole_uuid)
        .find_map(DeviceName::from_uuid);
    // NVIDIA's driver says `gpu-<n>`, where n is the minor in its present releases and was the index before.
    let by_number = || {
        Some(DeviceName::Card(CardName::IndexAndMinor(
            resource.device.strip_prefix("gpu-")?.parse().ok()?,
        )))
    };
    Some(by_uuid.or_else(by_number))
}
