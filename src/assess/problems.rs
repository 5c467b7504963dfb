//! What makes a health check fail. What could not be seen counts as a problem too.

use crate::model::{Gpu, NvmlStatus, Problem, Reason, Snapshot, Source, State, Verdict};

pub fn problems(snapshot: &Snapshot) -> Vec<Problem> {
    let mut problems = Vec::new();
    for gpu in &snapshot.gpus {
        problems.extend(problems_of_gpu(gpu));
    }
    if problems.is_empty() {
        problems.extend(unexplained_driver_failure(snapshot));
    }
    problems.extend(unreadable_bus(snapshot));
    if snapshot.unidentified_gpus > 0 {
        problems.push(Problem::UnidentifiedGpus(snapshot.unidentified_gpus));
    }
    let expected = snapshot.policy.expected.unwrap_or(0) as usize;
    let present = snapshot.present_gpus().unwrap_or(0);
    if present < expected {
        problems.push(Problem::MissingGpus { expected, present });
    }
    problems
}

/// The slices share their card's problem, so they are named only if the card has none.
fn problems_of_gpu(gpu: &Gpu) -> Vec<Problem> {
    if is_faulty_or_unseen(&gpu.verdict) {
        return vec![Problem::Gpu {
            label: gpu.label(),
            verdict: gpu.verdict.clone(),
        }];
    }
    let slices = gpu
        .slices
        .iter()
        .filter(|slice| is_faulty_or_unseen(&slice.verdict));
    slices
        .map(|slice| Problem::Gpu {
            label: format!("{} of {}", slice.readings.uuid, gpu.label()),
            verdict: slice.verdict.clone(),
        })
        .collect()
}

/// This goes by the reasons and not by the state, because `busy` and `disabled` outrank `unknown`.
/// An allocation or a claim can be seen without the driver, and must not hide its failure.
fn is_faulty_or_unseen(verdict: &Verdict) -> bool {
    verdict.reasons.iter().any(|reason| match reason.state() {
        State::Faulty => true,
        State::Unknown => *reason != Reason::Unsupported,
        State::Disabled | State::Busy | State::Available => false,
    })
}

/// A driver that fails normally shows in the verdicts of the cards on the bus. If the bus shows no
/// card, only a driver that is not installed is evidence that the machine has none.
fn unexplained_driver_failure(snapshot: &Snapshot) -> Option<Problem> {
    let bus_has_gpus = snapshot
        .sample
        .bus
        .as_ref()
        .is_ok_and(|bus| !bus.gpus.is_empty());
    if bus_has_gpus || matches!(snapshot.nvml_status, NvmlStatus::Ok | NvmlStatus::NoDriver) {
        return None;
    }
    Some(Problem::Driver {
        status: snapshot.nvml_status,
        cause: snapshot.sample.driver.problem.clone(),
    })
}

fn unreadable_bus(snapshot: &Snapshot) -> Option<Problem> {
    if let Err(gap) = &snapshot.sample.bus {
        return Some(Problem::Bus(gap.clone()));
    }
    // A single unreadable device may be a GPU. That matters only if NVML cannot list it either.
    if snapshot.nvml_status == NvmlStatus::Ok {
        return None;
    }
    let gap = snapshot.sample.sources.get(&Source::Pci)?.problem.clone()?;
    Some(Problem::Bus(gap))
}
