//! What was read from NVIDIA's driver.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::{Gap, GpuUuid, NodeId, NodeSet, PciAddress, Reading};

#[derive(Clone, Copy, Debug, PartialEq, Display, VariantArray, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum NvmlStatus {
    Ok,
    Starting,
    NoDriver,
    DriverMismatch,
    Denied,
    Hung,
    Failed,
}

#[derive(Clone, Debug)]
pub struct Driver {
    pub status: NvmlStatus,
    /// Why the status is not `Ok`, in words.
    pub problem: Option<String>,
    pub versions: Option<Versions>,
    /// NVML's list, by its present index.
    pub slots: Vec<Slot>,
    /// Tried only for cards on the bus that NVML does not give.
    pub device_files: BTreeMap<PciAddress, DeviceFile>,
    pub xids: BTreeMap<GpuUuid, BTreeMap<u64, XidCount>>,
}

impl Driver {
    pub fn without_gpus(status: NvmlStatus) -> Self {
        let (device_files, xids) = Default::default();
        Self {
            status,
            problem: None,
            versions: None,
            slots: Vec::new(),
            device_files,
            xids,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Versions {
    pub driver: Option<String>,
    pub cuda: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Slot {
    /// Absent while the card has never said who it is.
    pub identity: Option<Arc<Identity>>,
    pub answer: Answer,
}

#[derive(Clone, Debug)]
pub enum Answer {
    Read(Arc<Readings>),
    /// Its handle failed, it was lost during the read, or reading it crashed the library.
    Refused(Gap),
    /// No call to it has returned for this long.
    Silent(Duration),
}

impl Answer {
    pub fn is_hung(&self, hang_after: Duration) -> bool {
        matches!(self, Self::Silent(time) if *time >= hang_after)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DeviceFile {
    Opens,
    /// EIO or ENODEV.
    Dead,
    /// Missing or forbidden.
    NotGiven,
}

#[derive(Clone, Copy, Debug)]
pub struct XidCount {
    pub count: u64,
    pub last: Instant,
    pub last_timestamp: SystemTime,
}

/// The fixed facts of a card.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub uuid: Option<GpuUuid>,
    pub address: Option<PciAddress>,
    pub minor: Option<u32>,
    pub model: Option<String>,
    pub serial: Option<String>,
    /// Asked only where sysfs does not know the card's node.
    pub near_nodes: Option<NodeSet>,
    /// The node that the card's own memory is, on coherent machines.
    pub memory_node: Option<NodeId>,
}

impl Identity {
    pub fn is_same_card(&self, other: &Self) -> bool {
        (self.uuid.is_some() && self.uuid == other.uuid)
            || (self.address.is_some() && self.address == other.address)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Readings {
    pub usage: Usage,
    pub compute_mode: Reading<ComputeMode>,
    pub recovery_action: Reading<RecoveryAction>,
    /// A call answered that the card needs a reset.
    pub reset_demanded: bool,
    pub remapped_rows: Reading<RemappedRows>,
    pub retirement_pending: Reading<bool>,
    pub fabric_ready: Reading<bool>,
    pub licensed: Reading<bool>,
    pub mig: Reading<Mig>,
    pub utilization_percent: Reading<u32>,
    pub temperature_celsius: Reading<u32>,
    pub power_milliwatts: Reading<u32>,
    pub power_limit_milliwatts: Reading<u32>,
    /// NVML's bits; see [`THROTTLE_REASONS`].
    pub throttle_bits: Reading<u64>,
    pub persistence: Reading<bool>,
    pub ecc_correctable: Reading<u64>,
    pub ecc_uncorrectable: Reading<u64>,
    pub pcie_width: Reading<u32>,
    pub pcie_max_width: Reading<u32>,
    pub pcie_generation: Reading<u32>,
    pub pcie_max_generation: Reading<u32>,
    /// The far end of each link that is up.
    pub nvlinks: Reading<Vec<LinkEnd>>,
}

impl Readings {
    pub fn slices(&self) -> &[SliceReadings] {
        self.mig.as_ref().map_or(&[], |mig| &mig.slices)
    }
}

/// Bit 0, "idle", is no throttling.
pub const THROTTLE_REASONS: [(u64, &str); 8] = [
    (0x2, "application_clocks"),
    (0x4, "sw_power_cap"),
    (0x8, "hw_slowdown"),
    (0x10, "sync_boost"),
    (0x20, "sw_thermal_slowdown"),
    (0x40, "hw_thermal_slowdown"),
    (0x80, "hw_power_brake"),
    (0x100, "display_clocks"),
];

/// What occupies a card or a slice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub memory: Reading<GpuMemory>,
    pub compute: Reading<Vec<Process>>,
    pub mps_clients: Reading<Vec<Process>>,
    pub graphics: Reading<Vec<Process>>,
}

impl Usage {
    /// Every listed process. One that is in several lists comes several times.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        [&self.compute, &self.mps_clients, &self.graphics]
            .into_iter()
            .flatten()
            .flatten()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuMemory {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub used_bytes: u64,
    pub reserved_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub memory_bytes: Option<u64>,
    /// The kernel's short name, if the process can be seen.
    pub name: Option<String>,
    pub uid: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum ComputeMode {
    Default,
    ExclusiveThread,
    Prohibited,
    ExclusiveProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum RecoveryAction {
    None,
    GpuReset,
    NodeReboot,
    #[strum(serialize = "drain_p2p")]
    DrainP2p,
    DrainAndReset,
    /// A value that is newer than this program.
    Other,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RemappedRows {
    pub correctable: u32,
    pub uncorrectable: u32,
    pub pending: bool,
    pub failed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mig {
    pub enabled: bool,
    pub change_pending: bool,
    pub slices: Vec<SliceReadings>,
    /// A slice exists that could not be named.
    pub incomplete: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SliceReadings {
    pub uuid: GpuUuid,
    pub profile: Option<String>,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LinkEnd {
    Switch,
    Device(PciAddress),
    Unknown,
}
