//! The operator's choices that turn readings into verdicts.

use std::{collections::BTreeSet, fmt, str::FromStr, time::Duration};

use super::{CardName, DeviceName, GpuMemory, Identity, ParseError};

#[derive(Clone, Debug)]
pub struct Policy {
    pub threshold: Threshold,
    pub visibility: Visibility,
    pub expected: Option<u32>,
    pub max_processes: usize,
    pub ignored_processes: Vec<String>,
    pub xid_hold: Duration,
    pub hang_after: Duration,
}

/// The share of a card's memory that must be free, in billionths, so that the comparison is exact.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold(u32);

impl Threshold {
    pub fn ratio(self) -> f64 {
        f64::from(self.0) / 1e9
    }

    pub fn is_free(self, memory: &GpuMemory) -> bool {
        u128::from(memory.free_bytes) * 1_000_000_000
            > u128::from(self.0) * u128::from(memory.total_bytes)
    }
}

impl FromStr for Threshold {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let signed = text.strip_suffix('%');
        let percent = signed
            .unwrap_or(text)
            .trim()
            .parse::<f64>()
            .ok()
            .filter(|p| (0.0..=100.0).contains(p));
        let percent = percent.ok_or_else(|| ParseError::new(text, "a percentage from 0 to 100"))?;
        if signed.is_none() && percent > 0.0 && percent <= 1.0 {
            return Err(ParseError::new(
                text,
                "clear: write 90 for nine tenths, or add % for one percent or less",
            ));
        }
        Ok(Self((percent * 1e7).round() as u32))
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", f64::from(self.0) / 1e7)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Visibility {
    /// `--gpu.visible`, which overrides the variables.
    pub flag: Option<Mask>,
    pub task_spooler: Option<Vec<u32>>,
    /// The entries of `CUDA_VISIBLE_DEVICES` before the first that cannot be parsed.
    pub cuda: Option<Vec<DeviceName>>,
    /// `CUDA_DEVICE_ORDER` is `PCI_BUS_ID`.
    pub cuda_in_bus_order: bool,
}

impl Visibility {
    /// CUDA puts the fastest card first, unless it is told to keep the bus's order.
    pub fn cuda_may_renumber<'a>(&self, cards: impl Iterator<Item = &'a Identity>) -> bool {
        let models: BTreeSet<&String> = cards.filter_map(|card| card.model.as_ref()).collect();
        models.len() > 1 && !self.cuda_in_bus_order
    }

    pub fn parse_task_spooler(text: &str) -> Result<Vec<u32>, ParseError> {
        let entries = text
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty());
        entries
            .map(|entry| {
                entry
                    .parse()
                    .map_err(|_| ParseError::new(entry, "a GPU index"))
            })
            .collect()
    }

    pub fn parse_cuda(text: &str) -> Vec<DeviceName> {
        // CUDA reads an index as strtoul does: `1st` is 1.
        let index = |entry: &str| {
            let digits = entry
                .strip_prefix('+')
                .unwrap_or(entry)
                .split(|c: char| !c.is_ascii_digit())
                .next()?;
            Some(DeviceName::Card(CardName::Index(digits.parse().ok()?)))
        };
        text.split(',')
            .map(str::trim)
            .map_while(|entry| DeviceName::from_uuid(entry).or_else(|| index(entry)))
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mask {
    All,
    Only(Vec<DeviceName>),
}

impl FromStr for Mask {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let entry = |entry: &str| {
            let card = entry
                .parse()
                .map(CardName::Index)
                .ok()
                .or_else(|| entry.parse().map(CardName::Address).ok());
            let name = card
                .map(DeviceName::Card)
                .or_else(|| DeviceName::from_uuid(entry));
            name.ok_or_else(|| {
                ParseError::new(entry, "an index, a GPU or MIG UUID, or a PCI address")
            })
        };
        match text.trim().to_ascii_lowercase().as_str() {
            "all" => Ok(Self::All),
            "none" => Ok(Self::Only(Vec::new())),
            _ => text
                .split(',')
                .map(str::trim)
                .map(entry)
                .collect::<Result<_, _>>()
                .map(Self::Only),
        }
    }
}
