//! The names of nodes, cards and MIG slices.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{found:?} is not {expected}")]
pub struct ParseError {
    found: String,
    expected: &'static str,
}

impl ParseError {
    pub fn new(found: &str, expected: &'static str) -> Self {
        Self {
            found: found.chars().take(80).collect(),
            expected,
        }
    }
}

/// With its `GPU-` or `MIG-`.
pub const UUID_LENGTH: usize = 40;

/// The kernel's id of a NUMA node. Ids may be sparse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Held as numbers, since NVML and sysfs spell one address differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl FromStr for PciAddress {
    type Err = ParseError;

    /// The domain may be left out, as `lspci` does.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let hex = |field: &str, max: u32| {
            u32::from_str_radix(field, 16)
                .ok()
                .filter(|value| *value <= max && !field.starts_with('+'))
        };
        let parse = || {
            let (rest, function) = text.trim().rsplit_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            Some(Self {
                domain: hex(domain, u32::MAX)?,
                bus: hex(bus, 0xff)? as u8,
                device: hex(device, 0x1f)? as u8,
                function: hex(function, 7)? as u8,
            })
        };
        parse().ok_or_else(|| ParseError::new(text, "a PCI address such as 0000:3b:00.0"))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        )
    }
}

/// A card's `GPU-…` or a slice's `MIG-…`, as the driver spells it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuUuid(pub String);

impl GpuUuid {
    pub fn starts_with(&self, prefix: &str) -> bool {
        self.0
            .get(..prefix.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }
}

impl fmt::Display for GpuUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a mask or a scheduler names a card.
#[derive(Clone, Debug, PartialEq)]
pub enum CardName {
    Index(u32),
    Minor(u32),
    /// A number that may be the index or the minor, so it names a card only where the two agree.
    IndexAndMinor(u32),
    Address(PciAddress),
    /// A UUID, or the start of one.
    Uuid(String),
}

/// How a mask or a scheduler names a card or a MIG slice.
#[derive(Clone, Debug, PartialEq)]
pub enum DeviceName {
    Card(CardName),
    /// A slice's UUID, or the start of one.
    Slice(String),
    Instance {
        card: CardName,
        gpu_instance: u32,
        compute_instance: Option<u32>,
    },
}

impl DeviceName {
    /// `GPU-<uuid>`, `MIG-<uuid>` or `MIG-GPU-<uuid>/<gi>/<ci>`, in any letter case.
    pub fn from_uuid(text: &str) -> Option<Self> {
        let is_uuid = |text: &str, kind: &str| {
            let rest = text.strip_prefix(kind);
            rest.is_some_and(|rest| {
                !rest.is_empty() && rest.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')
            })
        };
        let text = text.to_ascii_lowercase();
        match text.split('/').collect::<Vec<_>>()[..] {
            [uuid] if is_uuid(uuid, "gpu-") => Some(Self::Card(CardName::Uuid(uuid.into()))),
            [uuid] if is_uuid(uuid, "mig-") => Some(Self::Slice(uuid.into())),
            [parent, gpu_instance, compute_instance] if is_uuid(parent, "mig-gpu-") => {
                Some(Self::Instance {
                    card: CardName::Uuid(parent["mig-".len()..].into()),
                    gpu_instance: gpu_instance.parse().ok()?,
                    compute_instance: Some(compute_instance.parse().ok()?),
                })
            }
            _ => None,
        }
    }

    /// A scheduler's device id: a UUID form, with `::<n>` when shared; a PCI address; or `nvidia<minor>`, with
    /// `/gi<k>` for a slice and `/vgpu<m>` when shared.
    pub fn from_device_id(id: &str) -> Option<Self> {
        let id = id.trim();
        let id = id
            .split_once("::")
            .or_else(|| id.split_once("/vgpu"))
            .map_or(id, |(device, _share)| device);
        // Some sharing plugins append `-<n>` to the UUID.
        let id = id
            .split_at_checked(UUID_LENGTH)
            .filter(|(_, share)| share.starts_with('-') && !share.contains('/'))
            .map_or(id, |(uuid, _)| uuid);
        let Some(rest) = id.strip_prefix("nvidia") else {
            return Self::from_uuid(id)
                .or_else(|| Some(Self::Card(CardName::Address(id.parse().ok()?))));
        };
        Some(match rest.split_once("/gi") {
            None => Self::Card(CardName::Minor(rest.parse().ok()?)),
            Some((minor, instance)) => Self::Instance {
                card: CardName::Minor(minor.parse().ok()?),
                gpu_instance: instance.parse().ok()?,
                compute_instance: None,
            },
        })
    }
}
