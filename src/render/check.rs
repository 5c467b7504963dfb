//! The problems of a health check, in words.

use std::time::Duration;

use super::{
    causes,
    text::{count, plain},
};
use crate::model::{Cause, Gpu, Problem, ProblemKind, Snapshot, Verdict};

/// Returns a line for each problem.
pub fn render(snapshot: &Snapshot, problems: &[Problem]) -> String {
    problems
        .iter()
        .map(|problem| plain(&message(snapshot, problem)) + "\n")
        .collect()
}

/// The card and its verdict come first, because some readers keep only the first 80 bytes.
pub(super) fn message(snapshot: &Snapshot, problem: &Problem) -> String {
    match problem.kind {
        ProblemKind::Gpu(gpu) => {
            let explanation = explanation(snapshot, gpu, &gpu.verdict);
            format!("{} is {}. {explanation}", gpu.label(), gpu.verdict)
        }
        ProblemKind::Slice(gpu, slice) => {
            let explanation = explanation(snapshot, gpu, &slice.verdict);
            let (uuid, verdict) = (&slice.readings.uuid, &slice.verdict);
            format!("{uuid} of {} is {verdict}. {explanation}", gpu.label())
        }
        ProblemKind::Recovering(gpu, sound_for) => {
            let time = humantime::format_duration(Duration::from_secs(sound_for.as_secs()));
            let label = gpu.label();
            format!("{label} was faulty until {time} ago, and has not been sound for long enough")
        }
        ProblemKind::UnidentifiedGpus(number) => {
            let gpus = count(number, "failing GPU");
            format!("the driver lists {gpus} that it cannot identify")
        }
        ProblemKind::MissingGpus { expected, present } => {
            format!("{} expected, but {present} present", count(expected, "GPU"))
        }
        ProblemKind::Driver { status, cause } => match cause {
            Some(cause) => format!("NVML does not work ({status}): {cause}"),
            None => format!("NVML does not work ({status})"),
        },
        ProblemKind::Bus(cause) => format!("the PCI bus cannot be read: {cause}"),
    }
}

/// A healthy card is a problem only if it is unknown who holds it.
fn explanation(snapshot: &Snapshot, gpu: &Gpu, verdict: &Verdict) -> String {
    causes::explain(snapshot, gpu, verdict).unwrap_or_else(|| {
        let row = Cause::AllocationsUnread.row();
        format!("{} {}", row.sentence, row.next_step)
    })
}
