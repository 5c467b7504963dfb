//! The NVML calls that nvml-wrapper lacks, or makes in a way that fails on old drivers or odd values.

use std::ffi::{c_char, c_uint};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings as sys;

use crate::model::{GpuMemory, NodeSet, PciAddress, RemappedRows};

pub type Outcome<T> = Result<T, NvmlError>;

/// Calls a symbol that may be missing; the bindings' own methods panic then.
macro_rules! call {
    ($nvml:expr, $symbol:ident($($argument:expr),*)) => {
        match $nvml.lib().$symbol.as_ref() {
            // SAFETY: the bindings give the signature, and every pointer is to live memory of the stated size.
            Ok(function) => nvml_wrapper::error::nvml_try(unsafe { function($($argument),*) }),
            Err(_) => Err(nvml_wrapper::error::NvmlError::FunctionNotFound),
        }
    };
}
pub(super) use call;

/// Calls a symbol with a device, some arguments, and a last one that it fills.
macro_rules! get {
    ($device:expr, $symbol:ident($($argument:expr),*)) => {{
        let mut out = zeroed();
        call!($device.nvml(), $symbol(handle($device), $($argument,)* &mut out)).map(|()| out)
    }};
}

macro_rules! text {
    ($device:expr, $symbol:ident) => {{
        let mut buffer = [0; 256];
        call!(
            $device.nvml(),
            $symbol(handle($device), buffer.as_mut_ptr(), 255)
        )
        .map(|()| lossy(&buffer))
    }};
}

/// The `_v2` call comes first: drivers 535.43 to 535.86 overrun the buffer of `_v3`.
macro_rules! processes {
    ($name:ident: $($symbol:ident),*) => {
        /// PIDs and their memory.
        pub fn $name(device: &Device) -> Outcome<Vec<(u32, u64)>> {
            Err(NvmlError::FunctionNotFound)$(.or_else(if_unsupported(|| {
                let fill = |count: &mut c_uint, out| call!(device.nvml(), $symbol(handle(device), count, out));
                list(fill, |process| (process.pid, process.usedGpuMemory))
            })))*
        }
    };
}

pub fn is_unsupported(error: &NvmlError) -> bool {
    use NvmlError::*;
    const VERSION_MISMATCH: u32 = sys::nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    const DEPRECATED: u32 = sys::nvmlReturn_enum_NVML_ERROR_DEPRECATED;
    matches!(
        error,
        NotSupported
            | FunctionNotFound
            | FailedToLoadSymbol(_)
            | InvalidArg
            | UnexpectedVariant(VERSION_MISMATCH | DEPRECATED)
    )
}

fn if_unsupported<T>(instead: impl FnOnce() -> Outcome<T>) -> impl FnOnce(NvmlError) -> Outcome<T> {
    |error| {
        if is_unsupported(&error) {
            instead()
        } else {
            Err(error)
        }
    }
}

pub fn handle(device: &Device) -> sys::nvmlDevice_t {
    // SAFETY: the handle goes only to the library that made it, which is never unloaded.
    unsafe { device.handle() }
}

/// Only for NVML's output types.
pub fn zeroed<T: Copy>() -> T {
    // SAFETY: they are C structs of numbers and raw pointers, for which all zeros is a value.
    unsafe { std::mem::zeroed() }
}

fn lossy(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> = buffer
        .iter()
        .map(|c| c.to_ne_bytes()[0])
        .take_while(|byte| *byte != 0)
        .collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn list<T: Copy, U>(
    fill: impl Fn(&mut c_uint, *mut T) -> Outcome<()>,
    convert: fn(&T) -> U,
) -> Outcome<Vec<U>> {
    const MAX_ENTRIES: c_uint = 1 << 20;
    let mut room: c_uint = 64;
    loop {
        let (mut entries, mut count) = (vec![zeroed::<T>(); room as usize], room);
        match fill(&mut count, entries.as_mut_ptr()) {
            // Processes may start between two calls.
            Err(NvmlError::InsufficientSize(_)) if room.max(count) < MAX_ENTRIES => {
                room = room.max(count) * 2
            }
            outcome => {
                return outcome
                    .map(|()| entries.iter().take(count as usize).map(convert).collect());
            }
        }
    }
}

processes!(compute_processes: nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3,
    nvmlDeviceGetComputeRunningProcesses);
processes!(mps_clients: nvmlDeviceGetMPSComputeRunningProcesses_v2, nvmlDeviceGetMPSComputeRunningProcesses_v3,
    nvmlDeviceGetMPSComputeRunningProcesses);
processes!(graphics_processes: nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetGraphicsRunningProcesses_v3,
    nvmlDeviceGetGraphicsRunningProcesses);

pub fn uuid(device: &Device) -> Outcome<String> {
    text!(device, nvmlDeviceGetUUID)
}

pub fn name(device: &Device) -> Outcome<String> {
    text!(device, nvmlDeviceGetName)
}

pub fn serial(device: &Device) -> Outcome<String> {
    text!(device, nvmlDeviceGetSerial)
}

fn parse_address(pci: sys::nvmlPciInfo_t) -> Outcome<PciAddress> {
    lossy(&pci.busId)
        .parse()
        .map_err(|_| NvmlError::NotSupported)
}

pub fn address(device: &Device) -> Outcome<PciAddress> {
    get!(device, nvmlDeviceGetPciInfo_v3()).and_then(parse_address)
}

pub fn near_nodes(device: &Device) -> Outcome<NodeSet> {
    // The kernel has at most 1,024 nodes.
    let mut words = vec![0; 16];
    let scope = sys::NVML_AFFINITY_SCOPE_NODE;
    call!(
        device.nvml(),
        nvmlDeviceGetMemoryAffinity(handle(device), 16, words.as_mut_ptr(), scope)
    )?;
    Ok(NodeSet::from_words(words))
}

pub fn memory(device: &Device) -> Outcome<GpuMemory> {
    let figures = |total_bytes, free_bytes, used_bytes, reserved_bytes| GpuMemory {
        total_bytes,
        free_bytes,
        used_bytes,
        reserved_bytes,
    };
    let v2 = device
        .memory_info()
        .map(|m| figures(m.total, m.free, m.used, Some(m.reserved)));
    // Drivers before 510 have only this call.
    v2.or_else(if_unsupported(|| {
        get!(device, nvmlDeviceGetMemoryInfo()).map(|m| figures(m.total, m.free, m.used, None))
    }))
}

pub fn compute_mode(device: &Device) -> Outcome<u32> {
    get!(device, nvmlDeviceGetComputeMode())
}

pub fn recovery_action(device: &Device) -> Outcome<u32> {
    let mut field = sys::nvmlFieldValue_t {
        fieldId: sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
        ..zeroed()
    };
    // A library that does not know the field may leave it untouched.
    field.nvmlReturn = sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
    call!(
        device.nvml(),
        nvmlDeviceGetFieldValues(handle(device), 1, &mut field)
    )?;
    // SAFETY: every member of the union is a plain number.
    nvml_try(field.nvmlReturn).map(|()| unsafe { field.value.uiVal })
}

pub fn remapped_rows(device: &Device) -> Outcome<RemappedRows> {
    let (mut correctable, mut uncorrectable, mut pending) = (0, 0, 0);
    let failed = get!(
        device,
        nvmlDeviceGetRemappedRows(&mut correctable, &mut uncorrectable, &mut pending)
    )?;
    Ok(RemappedRows {
        correctable,
        uncorrectable,
        pending: pending != 0,
        failed: failed != 0,
    })
}

pub fn fabric_ready(device: &Device) -> Outcome<bool> {
    let mut info: sys::nvmlGpuFabricInfo_v3_t = zeroed();
    info.version = size_of_val(&info) as u32 | 3 << 24;
    let newest = call!(
        device.nvml(),
        nvmlDeviceGetGpuFabricInfoV(handle(device), &mut info)
    )
    .map(|()| (info.state, info.status));
    let without_health =
        || get!(device, nvmlDeviceGetGpuFabricInfo()).map(|info| (info.state, info.status));
    let (state, status) = newest.or_else(if_unsupported(without_health))?;
    let unhealthy = u32::from(info.healthSummary) == sys::NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY;
    match (u32::from(state), nvml_try(status)) {
        (sys::NVML_GPU_FABRIC_STATE_NOT_STARTED | sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS, _) => {
            Ok(false)
        }
        (sys::NVML_GPU_FABRIC_STATE_COMPLETED, Err(NvmlError::NotSupported)) => {
            Err(NvmlError::NotSupported)
        }
        (sys::NVML_GPU_FABRIC_STATE_COMPLETED, status) => Ok(status.is_ok() && !unhealthy),
        _ => Err(NvmlError::NotSupported),
    }
}

pub fn is_vgpu(device: &Device) -> Outcome<bool> {
    get!(device, nvmlDeviceGetVirtualizationMode())
        .map(|mode| mode == sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU)
}

pub fn licensed(device: &Device) -> Outcome<bool> {
    let licences = get!(device, nvmlDeviceGetGridLicensableFeatures_v4())?;
    let mut features = licences
        .gridLicensableFeatures
        .iter()
        .take(licences.licensableFeaturesCount as usize);
    if licences.isGridLicenseSupported == 0 {
        Err(NvmlError::NotSupported)
    } else {
        Ok(features.any(|f| f.featureState != 0))
    }
}

/// Whether MIG is on now, and after the next reset.
pub fn mig_mode(device: &Device) -> Outcome<(bool, bool)> {
    let mut current = 0;
    let pending = get!(device, nvmlDeviceGetMigMode(&mut current))?;
    Ok((current != 0, pending != 0))
}

pub fn instance_ids(slice: &Device) -> (Option<u32>, Option<u32>) {
    (
        get!(slice, nvmlDeviceGetGpuInstanceId()).ok(),
        get!(slice, nvmlDeviceGetComputeInstanceId()).ok(),
    )
}

pub fn throttle_bits(device: &Device) -> Outcome<u64> {
    let renamed = || get!(device, nvmlDeviceGetCurrentClocksEventReasons());
    get!(device, nvmlDeviceGetCurrentClocksThrottleReasons()).or_else(if_unsupported(renamed))
}

pub fn nvlink_is_up(device: &Device, link: u32) -> Outcome<bool> {
    get!(device, nvmlDeviceGetNvLinkState(link))
        .map(|state| state == sys::nvmlEnableState_enum_NVML_FEATURE_ENABLED)
}

pub fn nvlink_ends_at_switch(device: &Device, link: u32) -> Outcome<bool> {
    let switch = sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH;
    get!(device, nvmlDeviceGetNvLinkRemoteDeviceType(link)).map(|kind| kind == switch)
}

pub fn nvlink_peer(device: &Device, link: u32) -> Outcome<PciAddress> {
    get!(device, nvmlDeviceGetNvLinkRemotePciInfo_v2(link)).and_then(parse_address)
}
