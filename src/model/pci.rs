//! What was read about the PCI bus.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::{CpuSet, NodeId, PciAddress};

const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;
const INTEL: u16 = 0x8086;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceKind {
    Gpu,
    NvSwitch,
    Nic,
    Accelerator,
    /// No accelerator, but kept in case NVML names its address.
    Display,
}

impl DeviceKind {
    /// `class` is the base class and subclass. Devices that play no part in placing a job have no kind.
    pub fn of(vendor: u16, device: u16, class: u16) -> Option<Self> {
        match (vendor, device, class) {
            (NVIDIA, _, 0x0300..=0x03ff) => Some(Self::Gpu),
            (NVIDIA, _, 0x0680) => Some(Self::NvSwitch),
            (_, _, 0x0200..=0x02ff | 0x0c06) => Some(Self::Nic),
            // The Rage XL and ES1000 are management displays, like those of ASPEED and Matrox.
            (AMD, 0x4752 | 0x515e | 0x5969, _) => Some(Self::Display),
            (AMD | INTEL, _, 0x0300..=0x03ff) | (_, _, 0x0302 | 0x1200) => Some(Self::Accelerator),
            // Xeon Phi shares the co-processor class with crypto and queue engines.
            (INTEL, 0x2250..=0x2264, 0x0b40) => Some(Self::Accelerator),
            (_, _, 0x0300..=0x03ff) => Some(Self::Display),
            _ => None,
        }
    }
}

/// A physical function. Virtual functions are left out.
#[derive(Clone, Debug)]
pub struct PciDevice {
    pub address: PciAddress,
    pub kind: DeviceKind,
    pub vendor: u16,
    /// Equal for the devices below one host bridge.
    pub host_bridge: Option<String>,
    /// From the root port down to the device.
    pub bridges: Vec<PciAddress>,
    pub node: Option<NodeId>,
    pub local_cpus: Option<CpuSet>,
    pub rdma_names: Vec<String>,
    pub net_names: Vec<String>,
}

impl PciDevice {
    pub fn vendor_name(&self) -> String {
        match self.vendor {
            AMD | 0x1022 => "amd".into(),
            INTEL => "intel".into(),
            NVIDIA => "nvidia".into(),
            other => format!("{other:04x}"),
        }
    }
}

/// The part of a GPU's place on the bus that can change at any time.
#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    /// Bound to NVIDIA's driver, or to none.
    Usual,
    /// Its configuration space reads all ones, as when it has fallen off the bus.
    Unresponsive,
    Vfio,
    OtherDriver,
}

#[derive(Clone, Debug, Default)]
pub struct Bus {
    pub devices: Arc<BTreeMap<PciAddress, PciDevice>>,
    pub gpus: BTreeMap<PciAddress, Binding>,
}

/// The path between two devices, in the terms of `nvidia-smi topo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    NvLink(u8),
    Pix,
    Pxb,
    Phb,
    Node,
    Sys,
}

impl Link {
    /// Smaller is closer.
    pub fn distance(self) -> u16 {
        match self {
            Self::NvLink(links) => 255 - u16::from(links),
            Self::Pix => 256,
            Self::Pxb => 257,
            Self::Phb => 258,
            Self::Node => 259,
            Self::Sys => 260,
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NvLink(links) => return write!(f, "NV{links}"),
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
        })
    }
}
