//! The errors and the payload of a card's NVLinks, summed over the links.

use std::time::Duration;

use nvml_wrapper::{Device, error::NvmlError};
use nvml_wrapper_sys::bindings::field_id::*;

use super::{
    errors::{Outcome, unsupported_if_no_such_index},
    fields::{self, Field},
    probe::Probe,
    window::Counters,
};
use crate::model::{Gap, Reading};

/// As a scope, this asks for the sum over all links.
const ALL_LINKS: u32 = u32::MAX;

/// One place where NVML may have a count. Each generation of NVLink has other ones.
pub enum Source {
    EachLink(u32),
    WholeCard(&'static [u32]),
}

pub const CRC_ERRORS: &[Source] = &[
    Source::EachLink(NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
    Source::WholeCard(&[
        NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
        NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    ]),
];
pub const REPLAYS: &[Source] = &[
    Source::EachLink(NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
    Source::WholeCard(&[NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL]),
];
pub const RECOVERIES: &[Source] = &[
    Source::EachLink(NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
    Source::EachLink(NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
    Source::WholeCard(&[NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL]),
];
pub const RECEIVE_ERRORS: &[Source] = &[Source::EachLink(NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS)];

pub struct LinkCounters<'a> {
    pub device: &'a Device<'static>,
    pub probe: &'a Probe,
    /// The numbers of the card's links, whether they are up or not.
    pub links: &'a [u32],
}

impl LinkCounters<'_> {
    /// Returns the count of the first source that the card has.
    pub fn errors(&self, sources: &[Source]) -> Reading<u64> {
        for source in sources {
            let fields: Vec<Field> = match *source {
                Source::EachLink(id) => {
                    let field = |link: &u32| Field { id, scope: *link };
                    self.links.iter().map(field).collect()
                }
                Source::WholeCard(ids) => {
                    let field = |id: &u32| Field { id: *id, scope: 0 };
                    ids.iter().map(field).collect()
                }
            };
            match self.probe.call(|| sum(self.device, &fields)) {
                Err(Gap::Unsupported) => {}
                reading => return reading,
            }
        }
        Err(Gap::Unsupported)
    }
}

/// The values are kibibytes, and the average is in bytes a second.
impl Counters for LinkCounters<'_> {
    type Subject = ();
    type Values = u64;
    type Average = u64;

    fn read(&self, _: &()) -> Reading<u64> {
        let ids = [
            NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
        ];
        let fields = ids.map(|id| Field {
            id,
            scope: ALL_LINKS,
        });
        self.probe.call(|| sum(self.device, &fields))
    }

    fn average(&self, _: &(), start: &u64, end: &u64, length: Duration) -> Reading<u64> {
        let kibibytes = end.checked_sub(*start);
        let kibibytes = kibibytes.ok_or(Gap::Failed("the counter was reset".into()))?;
        Ok((kibibytes as f64 * 1024.0 / length.as_secs_f64()) as u64)
    }
}

/// A link that is down may have no counters. Any other failure would make the sum fall, which
/// Prometheus takes for a reset, so it fails the whole.
fn sum(device: &Device, fields: &[Field]) -> Outcome<u64> {
    let mut total: Option<u64> = None;
    for value in fields::read(device, fields)? {
        match unsupported_if_no_such_index(value) {
            Ok(count) => total = Some(count.saturating_add(total.unwrap_or(0))),
            Err(NvmlError::NotSupported) => {}
            Err(error) => return Err(error),
        }
    }
    total.ok_or(NvmlError::NotSupported)
}
