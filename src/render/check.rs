//! What a health check objects to.

use super::text::{count, plain};
use crate::model::{Gpu, Reason, Snapshot, State};

/// A line for each problem.
pub fn problems(snapshot: &Snapshot) -> Vec<String> {
    let is_problem = |gpu: &&Gpu| match gpu.verdict.state() {
        State::Faulty => true,
        State::Unknown => gpu
            .verdict
            .reasons
            .iter()
            .any(|reason| *reason != Reason::Unsupported),
        // An allocation or a claim can be seen without the driver, and must not hide its failure.
        State::Busy => [
            Reason::NoDriver,
            Reason::DriverMismatch,
            Reason::Denied,
            Reason::DriverHung,
        ]
        .into_iter()
        .any(|reason| gpu.verdict.has(reason)),
        State::Disabled | State::Available => false,
    };
    let mut problems: Vec<String> = snapshot
        .gpus
        .iter()
        .filter(is_problem)
        .map(|gpu| format!("{} is {}", plain(&gpu.label()), gpu.verdict))
        .collect();
    if snapshot.unidentified_gpus > 0 {
        problems.push(format!(
            "the driver lists {} that it cannot identify",
            count(snapshot.unidentified_gpus, "failing GPU")
        ));
    }
    let present = snapshot.present_gpus().unwrap_or(0);
    let expected = snapshot
        .policy
        .expected
        .map(|expected| expected as usize)
        .filter(|expected| present < *expected);
    problems.extend(
        expected
            .map(|expected| format!("{} expected, but {present} present", count(expected, "GPU"))),
    );
    problems
}
