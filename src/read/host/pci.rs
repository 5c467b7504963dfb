//! GPUs, NICs and accelerators on the PCI bus, from sysfs. hwloc is 25 times slower with them and drops 32-bit domains.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::model::{Binding, Bus, CpuSet, DeviceKind, Gap, NodeId, PciAddress, PciDevice, Reading};
use crate::read::files;

const DEVICES: &str = "sys/bus/pci/devices";
/// NICs get and change their names without the bus changing.
const NIC_NAMES_LIFETIME: Duration = Duration::from_secs(300);

pub fn numa_node(root: &Path, address: PciAddress) -> Reading<Option<NodeId>> {
    let node: Option<i32> = files::optional(files::parse(
        &root.join(format!("{DEVICES}/{address}/numa_node")),
    ))?;
    Ok(node.and_then(|node| node.try_into().ok()).map(NodeId))
}

pub struct PciReader {
    root: PathBuf,
    /// The devices of a load that met no error.
    loaded_for: Option<Vec<String>>,
    named_at: Instant,
    devices: Arc<BTreeMap<PciAddress, PciDevice>>,
}

impl PciReader {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            loaded_for: None,
            named_at: Instant::now(),
            devices: Arc::default(),
        }
    }

    /// The bus, and the first error that cost it a fact or a device.
    pub fn read(&mut self) -> Reading<(Bus, Option<Gap>)> {
        let folder = self.root.join(DEVICES);
        let names = files::optional(files::names(&folder))?.unwrap_or_default();
        let mut problem = None;
        if self.loaded_for.as_ref() != Some(&names) {
            let devices = names
                .iter()
                .filter_map(|name| self.device(name.parse().ok()?, &mut problem));
            self.devices = Arc::new(devices.map(|device| (device.address, device)).collect());
            (self.loaded_for, self.named_at) = (problem.is_none().then_some(names), Instant::now());
        } else if self.named_at.elapsed() > NIC_NAMES_LIFETIME {
            for device in Arc::make_mut(&mut self.devices).values_mut() {
                name_nic(&folder.join(device.address.to_string()), device);
            }
            self.named_at = Instant::now();
        }
        let gpus = self
            .devices
            .values()
            .filter(|device| device.kind == DeviceKind::Gpu);
        let gpus = gpus
            .map(|gpu| (gpu.address, binding(&folder.join(gpu.address.to_string()))))
            .collect();
        Ok((
            Bus {
                devices: self.devices.clone(),
                gpus,
            },
            problem,
        ))
    }

    fn device(&self, address: PciAddress, problem: &mut Option<Gap>) -> Option<PciDevice> {
        fn keep<T>(reading: Reading<T>, problem: &mut Option<Gap>) -> Option<T> {
            files::optional(reading)
                .map_err(|gap| problem.get_or_insert(gap))
                .ok()?
        }
        let folder = self.root.join(format!("{DEVICES}/{address}"));
        let hex = |name: &str| {
            files::parse_with(&folder.join(name), |t| {
                u32::from_str_radix(t.trim_start_matches("0x"), 16)
            })
        };
        let class = (keep(hex("class"), problem)? >> 8) as u16;
        // Most devices are bridges and chipset functions.
        if !matches!(class >> 8, 0x02 | 0x03 | 0x0b | 0x0c | 0x12) && class != 0x0680 {
            return None;
        }
        let vendor = keep(hex("vendor"), problem)? as u16;
        let kind = DeviceKind::of(
            vendor,
            keep(hex("device"), problem).unwrap_or_default() as u16,
            class,
        )?;
        if folder.join("physfn").symlink_metadata().is_ok() {
            return None;
        }
        let (host_bridge, bridges) = path_from_host(&folder);
        let local_cpus = keep(files::parse(&folder.join("local_cpulist")), problem).or_else(|| {
            keep(
                files::parse_with(&folder.join("local_cpus"), CpuSet::from_mask),
                problem,
            )
        });
        let node = keep(numa_node(&self.root, address), problem).flatten();
        let (rdma_names, net_names) = Default::default();
        let mut device = PciDevice {
            address,
            kind,
            vendor,
            host_bridge,
            bridges,
            node,
            local_cpus,
            rdma_names,
            net_names,
        };
        name_nic(&folder, &mut device);
        Some(device)
    }
}

/// The link's target spells the path: `../../../devices/pci0000:00/0000:00:01.0/0000:01:00.0`.
fn path_from_host(folder: &Path) -> (Option<String>, Vec<PciAddress>) {
    let target = fs::read_link(folder).unwrap_or_default();
    let parts = || {
        target
            .parent()
            .into_iter()
            .flatten()
            .filter_map(|part| part.to_str())
    };
    let host_bridge = parts().find(|part| part.starts_with("pci") && part.contains(':'));
    (
        host_bridge.map(String::from),
        parts().filter_map(|part| part.parse().ok()).collect(),
    )
}

fn name_nic(folder: &Path, device: &mut PciDevice) {
    if device.kind != DeviceKind::Nic {
        return;
    }
    let names = |path: &Path| files::names(path).unwrap_or_default();
    // A virtio NIC keeps its interfaces one level down.
    let below = names(folder)
        .into_iter()
        .find(|name| name.starts_with("virtio"))
        .unwrap_or_default();
    device.rdma_names = names(&folder.join("infiniband"));
    device.net_names = names(&folder.join(below).join("net"));
}

fn binding(folder: &Path) -> Binding {
    let driver = fs::read_link(folder.join("driver")).unwrap_or_default();
    match driver
        .file_name()
        .map(|name| name.to_string_lossy())
        .as_deref()
    {
        // Only here is the config read: that wakes a card which another driver has put to sleep.
        None | Some("nvidia" | "nvgpu") => {
            match files::head(&folder.join("config"), 4).as_deref() {
                Ok([0xff, 0xff, 0xff, 0xff]) => Binding::Unresponsive,
                _ => Binding::Usual,
            }
        }
        Some(name) if name.contains("vfio") => Binding::Vfio,
        Some(_) => Binding::OtherDriver,
    }
}
