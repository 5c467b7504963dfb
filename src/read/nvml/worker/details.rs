//! Reads the details of a card, one at a time.

use nvml_wrapper::{
    Device,
    enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor},
};

use super::{calls, errors::missing_if_unsupported, probe::Probe};
use crate::{
    model::{Detail, Gap, Reading},
    read::nvml::protocol::Facts,
};

const MAX_CELSIUS: u64 = 200;
const MAX_MILLIWATTS: u64 = 10_000_000;
const MAX_PCIE_WIDTH: u64 = 32;
const MAX_PCIE_GENERATION: u64 = 15;

pub fn read(detail: Detail, device: &Device, probe: &Probe) -> Reading<u64> {
    match detail {
        Detail::UtilizationPercent => probe.number(100, || Ok(device.utilization_rates()?.gpu)),
        Detail::TemperatureCelsius => {
            probe.number(MAX_CELSIUS, || device.temperature(TemperatureSensor::Gpu))
        }
        Detail::PowerMilliwatts => probe.number(MAX_MILLIWATTS, || device.power_usage()),
        Detail::PowerLimitMilliwatts => {
            probe.number(MAX_MILLIWATTS, || device.enforced_power_limit())
        }
        Detail::ThrottleBits => throttle_bits(device, probe),
        Detail::PersistenceEnabled => probe.number(1, || device.is_in_persistent_mode()),
        Detail::EccCorrectable => ecc_errors(device, probe, MemoryError::Corrected),
        Detail::EccUncorrectable => ecc_errors(device, probe, MemoryError::Uncorrected),
        Detail::PcieWidth => probe.number(MAX_PCIE_WIDTH, || device.current_pcie_link_width()),
        Detail::PcieMaxWidth => probe.number(MAX_PCIE_WIDTH, || device.max_pcie_link_width()),
        Detail::PcieGeneration => {
            probe.number(MAX_PCIE_GENERATION, || device.current_pcie_link_gen())
        }
        Detail::PcieMaxGeneration => {
            probe.number(MAX_PCIE_GENERATION, || device.max_pcie_link_gen())
        }
    }
}

/// Returns where a detail is kept if it never changes, and so is read only once.
pub fn place_among_facts(detail: Detail, facts: &mut Facts) -> Option<&mut Option<u64>> {
    match detail {
        Detail::PcieMaxWidth => Some(&mut facts.pcie_max_width),
        Detail::PcieMaxGeneration => Some(&mut facts.pcie_max_generation),
        _ => None,
    }
}

fn throttle_bits(device: &Device, probe: &Probe) -> Reading<u64> {
    let bits = probe.call_any_version(&[
        &|| missing_if_unsupported(calls::throttle_reasons(device)),
        &|| calls::clock_event_reasons(device),
    ])?;
    // All ones, in 32 or in 64 bits, means that the driver does not know.
    if bits >= u64::from(u32::MAX) {
        return Err(Gap::Unsupported);
    }
    Ok(bits)
}

fn ecc_errors(device: &Device, probe: &Probe, kind: MemoryError) -> Reading<u64> {
    probe.number(u64::MAX - 1, || {
        device.total_ecc_errors(kind, EccCounter::Volatile)
    })
}
