//! Reads one card, inside the worker.

use std::{cell::Cell, path::Path};

use nvml_wrapper::{
    Device,
    enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor},
    error::NvmlError,
};
use nvml_wrapper_sys::bindings as sys;

use super::{
    calls::{self, Outcome},
    protocol::Options,
};
use crate::{
    model::{
        ComputeMode, Gap, GpuMemory, GpuUuid, Identity, LinkEnd, Mig, NodeId, NvmlStatus, Process,
        Reading, Readings, RecoveryAction, SliceReadings, Usage,
    },
    read::{
        host::{numa, pci},
        process,
    },
};

const MAX_NVLINKS: u32 = 36;
const MAX_SLICES: u32 = 64;

/// The status that an error stands for, if it concerns the whole driver.
pub fn session_status(error: &NvmlError) -> Option<NvmlStatus> {
    match error {
        NvmlError::DriverNotLoaded | NvmlError::Uninitialized => Some(NvmlStatus::NoDriver),
        NvmlError::LibRmVersionMismatch => Some(NvmlStatus::DriverMismatch),
        _ => None,
    }
}

pub fn gap(error: &NvmlError) -> Gap {
    match error {
        NvmlError::GpuLost
        | NvmlError::UnexpectedVariant(sys::nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND) => Gap::Lost,
        NvmlError::NoPermission | NvmlError::OperatingSystem => Gap::Denied,
        NvmlError::ResetRequired => Gap::NeedsReset,
        NvmlError::Unknown => Gap::Unknown,
        error if calls::is_unsupported(error) => Gap::Unsupported,
        error => Gap::Failed(error.to_string()),
    }
}

/// What is asked once in a session.
pub struct Fixed {
    is_vgpu: Option<bool>,
    /// Cards that remap rows take half a millisecond to say so each time.
    retires_pages: bool,
    pcie_max_width: Option<u32>,
    pcie_max_generation: Option<u32>,
    /// The links that the card has, each with its far end while it is up.
    nvlinks: Vec<(u32, Option<LinkEnd>)>,
}

impl Fixed {
    pub fn new() -> Self {
        let nvlinks = (0..MAX_NVLINKS).map(|link| (link, None)).collect();
        Self {
            is_vgpu: None,
            retires_pages: true,
            pcie_max_width: None,
            pcie_max_generation: None,
            nvlinks,
        }
    }
}

fn once<T: Copy>(kept: &mut Option<T>, read: impl FnOnce() -> Reading<T>) -> Reading<T> {
    Ok(*kept.insert(kept.map_or_else(read, Ok)?))
}

/// One pass over a card. It keeps the errors that say more than "this call failed".
pub struct Pass<'a> {
    device: &'a Device<'a>,
    options: &'a Options,
    lost: Cell<bool>,
    reset_demanded: Cell<bool>,
    pub session_ended: Cell<Option<NvmlStatus>>,
}

impl<'a> Pass<'a> {
    pub fn new(device: &'a Device<'a>, options: &'a Options) -> Self {
        Self {
            device,
            options,
            lost: Cell::new(false),
            reset_demanded: Cell::new(false),
            session_ended: Cell::new(None),
        }
    }

    fn note<T>(&self, outcome: Outcome<T>) -> Reading<T> {
        outcome.map_err(|error| {
            let gap = gap(&error);
            self.lost.set(self.lost.get() || gap == Gap::Lost);
            self.reset_demanded
                .set(self.reset_demanded.get() || gap == Gap::NeedsReset);
            self.session_ended
                .set(self.session_ended.get().or(session_status(&error)));
            gap
        })
    }

    /// Drops sentinels such as all ones, and values that no card can have.
    fn at_most<T: PartialOrd>(&self, outcome: Outcome<T>, most: T) -> Reading<T> {
        self.note(outcome).and_then(|value| {
            if value <= most {
                Ok(value)
            } else {
                Err(Gap::Unsupported)
            }
        })
    }

    fn text(&self, outcome: Outcome<String>) -> Reading<String> {
        self.note(outcome).and_then(|text| {
            if text.is_empty() {
                Err(Gap::Unsupported)
            } else {
                Ok(text)
            }
        })
    }

    /// With whether it is whole, so that it need not be asked again.
    pub fn identity(&self) -> Reading<(Identity, bool)> {
        let device = self.device;
        let (address, uuid) = (
            self.note(calls::address(device)),
            self.text(calls::uuid(device)),
        );
        if let (Err(_), Err(gap)) = (&address, &uuid) {
            return Err(if self.lost.get() {
                Gap::Lost
            } else {
                gap.clone()
            });
        }
        let (minor, model) = (
            self.at_most(device.minor_number(), 255),
            self.text(calls::name(device)),
        );
        let gaps = [
            address.as_ref().err(),
            uuid.as_ref().err(),
            minor.as_ref().err(),
            model.as_ref().err(),
        ];
        let whole = gaps
            .into_iter()
            .flatten()
            .all(|gap| *gap == Gap::Unsupported);
        // This call is slow the first time, so it is made only where it can matter.
        let root = Path::new(&self.options.root);
        let placed = address
            .as_ref()
            .is_ok_and(|address| matches!(pci::numa_node(root, *address), Ok(Some(_))));
        let ask_affinity = !placed && numa::online_nodes(root).is_ok_and(|nodes| nodes.len() > 1);
        let identity = Identity {
            uuid: uuid.ok().map(GpuUuid),
            address: address.ok(),
            minor: minor.ok(),
            model: model.ok(),
            serial: self.text(calls::serial(device)).ok(),
            near_nodes: ask_affinity
                .then(|| self.note(calls::near_nodes(device)).ok())
                .flatten(),
            memory_node: self.at_most(device.numa_node_id(), 1023).ok().map(NodeId),
        };
        Ok((identity, whole))
    }

    pub fn readings(&self, fixed: &mut Fixed) -> Reading<Readings> {
        let device = self.device;
        let ecc = |kind: MemoryError| {
            self.at_most(
                device.total_ecc_errors(kind, EccCounter::Volatile),
                u64::MAX - 1,
            )
        };
        let is_vgpu = once(&mut fixed.is_vgpu, || self.note(calls::is_vgpu(device)));
        let retirement_pending = if fixed.retires_pages {
            self.note(device.are_pages_pending_retired())
        } else {
            Err(Gap::Unsupported)
        };
        fixed.retires_pages = retirement_pending != Err(Gap::Unsupported);
        let readings = Readings {
            usage: self.usage(device),
            compute_mode: self
                .note(calls::compute_mode(device))
                .and_then(compute_mode),
            recovery_action: self
                .note(calls::recovery_action(device))
                .map(recovery_action),
            remapped_rows: self.note(calls::remapped_rows(device)),
            retirement_pending,
            fabric_ready: self.note(calls::fabric_ready(device)),
            licensed: is_vgpu.and_then(|vgpu| {
                if vgpu {
                    self.note(calls::licensed(device))
                } else {
                    Err(Gap::Unsupported)
                }
            }),
            mig: self.mig(),
            utilization_percent: self
                .at_most(device.utilization_rates().map(|rates| rates.gpu), 100),
            temperature_celsius: self.at_most(device.temperature(TemperatureSensor::Gpu), 200),
            power_milliwatts: self.at_most(device.power_usage(), 10_000_000),
            power_limit_milliwatts: self.at_most(device.enforced_power_limit(), 10_000_000),
            throttle_bits: self.at_most(calls::throttle_bits(device), u64::from(u32::MAX) - 1),
            persistence: self.note(device.is_in_persistent_mode()),
            ecc_correctable: ecc(MemoryError::Corrected),
            ecc_uncorrectable: ecc(MemoryError::Uncorrected),
            pcie_width: self.at_most(device.current_pcie_link_width(), 32),
            pcie_max_width: once(&mut fixed.pcie_max_width, || {
                self.at_most(device.max_pcie_link_width(), 32)
            }),
            pcie_generation: self.at_most(device.current_pcie_link_gen(), 15),
            pcie_max_generation: once(&mut fixed.pcie_max_generation, || {
                self.at_most(device.max_pcie_link_gen(), 15)
            }),
            nvlinks: self.nvlinks(&mut fixed.nvlinks),
            reset_demanded: self.reset_demanded.get(),
        };
        if self.lost.get() {
            Err(Gap::Lost)
        } else {
            Ok(readings)
        }
    }

    fn usage(&self, device: &Device) -> Usage {
        let root = Path::new(&self.options.root);
        let describe = |(pid, bytes): (u32, u64)| Process {
            pid,
            memory_bytes: (bytes != u64::MAX).then_some(bytes),
            name: process::name(root, pid),
            uid: self.options.uids.then(|| process::uid(root, pid)).flatten(),
        };
        let list = |outcome: Outcome<Vec<(u32, u64)>>| {
            Ok(self.note(outcome)?.into_iter().map(describe).collect())
        };
        Usage {
            memory: self.note(calls::memory(device)).and_then(possible_memory),
            compute: list(calls::compute_processes(device)),
            mps_clients: list(calls::mps_clients(device)),
            graphics: if self.options.graphics_processes {
                list(calls::graphics_processes(device))
            } else {
                Err(Gap::Unsupported)
            },
        }
    }

    fn mig(&self) -> Reading<Mig> {
        let (enabled, pending) = self.note(calls::mig_mode(self.device))?;
        let mut mig = Mig {
            enabled,
            change_pending: enabled != pending,
            slices: Vec::new(),
            incomplete: false,
        };
        // The count is a maximum: most indices may be unused, or given to another container.
        let most = if enabled {
            self.note(self.device.mig_device_count())
        } else {
            Ok(0)
        };
        mig.incomplete = most.is_err();
        for index in 0..most.unwrap_or(0).min(MAX_SLICES) {
            match self.device.mig_device_by_index(index) {
                Err(NvmlError::NotFound | NvmlError::NoPermission | NvmlError::InvalidArg) => {}
                slice => match self.note(slice).and_then(|slice| self.slice(&slice)) {
                    Ok(slice) => mig.slices.push(slice),
                    Err(_) => mig.incomplete = true,
                },
            }
        }
        Ok(mig)
    }

    fn slice(&self, slice: &Device) -> Reading<SliceReadings> {
        let uuid = GpuUuid(self.text(calls::uuid(slice))?);
        // The name reads `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
        let profile = self
            .text(calls::name(slice))
            .ok()
            .and_then(|name| Some(name.rsplit_once("MIG ")?.1.into()));
        let (gpu_instance, compute_instance) = calls::instance_ids(slice);
        Ok(SliceReadings {
            uuid,
            profile,
            gpu_instance,
            compute_instance,
            usage: self.usage(slice),
        })
    }

    fn nvlinks(&self, links: &mut Vec<(u32, Option<LinkEnd>)>) -> Reading<Vec<LinkEnd>> {
        let mut problem = None;
        links.retain_mut(|(link, end)| {
            match self.note(calls::nvlink_is_up(self.device, *link)) {
                Ok(up) => *end = up.then(|| end.unwrap_or_else(|| self.far_end(*link))),
                Err(Gap::Unsupported) => return false,
                Err(gap) => problem = Some(gap),
            }
            true
        });
        match problem.or(links.is_empty().then_some(Gap::Unsupported)) {
            Some(gap) => Err(gap),
            None => Ok(links.iter().filter_map(|(_, end)| *end).collect()),
        }
    }

    fn far_end(&self, link: u32) -> LinkEnd {
        if self.note(calls::nvlink_ends_at_switch(self.device, link)) == Ok(true) {
            return LinkEnd::Switch;
        }
        self.note(calls::nvlink_peer(self.device, link))
            .map_or(LinkEnd::Unknown, LinkEnd::Device)
    }
}

fn possible_memory(memory: GpuMemory) -> Reading<GpuMemory> {
    let parts = [
        memory.free_bytes,
        memory.used_bytes,
        memory.reserved_bytes.unwrap_or(0),
    ];
    match memory.total_bytes {
        0 => Err(Gap::Unsupported),
        total if total < 1 << 50 && parts.iter().all(|part| *part <= total) => Ok(memory),
        _ => Err(Gap::Failed("impossible memory figures".into())),
    }
}

fn compute_mode(value: u32) -> Reading<ComputeMode> {
    use ComputeMode::*;
    let known = [Default, ExclusiveThread, Prohibited, ExclusiveProcess]
        .get(value as usize)
        .copied();
    known.ok_or_else(|| Gap::Failed(format!("unknown compute mode {value}")))
}

fn recovery_action(value: u32) -> RecoveryAction {
    use RecoveryAction::*;
    [None, GpuReset, NodeReboot, DrainP2p, DrainAndReset]
        .get(value as usize)
        .copied()
        .unwrap_or(Other)
}
