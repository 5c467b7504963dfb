//! Logs what changed between two snapshots, so that a lasting failure is one line and not one per scrape.

use tracing::{debug, info, warn};

use crate::model::{NvmlStatus, Snapshot, Source, State};

/// A subcommand prints its own result, so it logs only what that leaves out.
pub fn log_changes(previous: Option<&Snapshot>, now: &Snapshot, serving: bool) {
    for (source, health) in now
        .sample
        .sources
        .iter()
        .filter(|(source, _)| **source != Source::Nvml)
    {
        let was_down = previous
            .and_then(|then| then.sample.sources.get(source))
            .is_some_and(|then| then.problem.is_some());
        match &health.problem {
            Some(problem) if !was_down => {
                warn!(%source, cause = problem.to_string(), "a source is failing")
            }
            None if was_down => info!(%source, "a source works again"),
            _ => {}
        }
    }
    for warning in now
        .warnings
        .iter()
        .filter(|warning| previous.is_none_or(|then| !then.warnings.contains(warning)))
    {
        warn!("{warning}");
    }
    if now.unidentified_gpus > previous.map_or(0, |then| then.unidentified_gpus) {
        warn!(
            count = now.unidentified_gpus,
            "NVML lists failing GPUs that match no one card on the bus"
        );
    }
    if previous.is_none_or(|then| then.nvml_status != now.nvml_status) {
        let (status, cause) = (now.nvml_status, now.sample.driver.problem.as_deref());
        let ordinary = matches!(status, NvmlStatus::Ok | NvmlStatus::Starting)
            || (status == NvmlStatus::NoDriver && now.gpus.is_empty());
        match (ordinary, serving) {
            (true, true) => info!(%status, cause, "NVML status"),
            (true, false) => debug!(%status, cause, "NVML status"),
            (false, _) => warn!(%status, cause, "NVML status"),
        }
    }
    for gpu in now.gpus.iter().filter(|_| serving) {
        let before = previous.and_then(|then| {
            then.gpus
                .iter()
                .find(|other| other.identity.is_same_card(&gpu.identity))
        });
        if before.is_none_or(|before| before.verdict.reasons != gpu.verdict.reasons) {
            let routine = |state: State| matches!(state, State::Available | State::Busy);
            let (label, verdict) = (gpu.label(), gpu.verdict.to_string());
            match gpu.verdict.state() {
                State::Faulty => warn!(gpu = label, verdict, "GPU state"),
                // Jobs come and go all day.
                state if routine(state) && before.is_some_and(|b| routine(b.verdict.state())) => {
                    debug!(gpu = label, verdict, "GPU state")
                }
                _ => info!(gpu = label, verdict, "GPU state"),
            }
        }
    }
}
