//! A verdict's causes in sentences, for every surface and for the manual.

use std::fmt::Write;

use itertools::Itertools;
use strum::VariantArray;

use super::text::or_empty;
use crate::model::{Cause, Detail, Effect, Gpu, Snapshot, Verdict};

/// Returns what is wrong with a card or one of its slices and what to do next, or `None` if it is
/// healthy.
pub fn explain(snapshot: &Snapshot, gpu: &Gpu, verdict: &Verdict) -> Option<String> {
    let ailments = verdict.ailments();
    let first = ailments.first()?.row();
    let mut sentences = ailments.iter().map(|cause| sentence(snapshot, gpu, *cause));
    Some(format!(
        "{} Next step ({}): {}",
        sentences.join(" "),
        or_empty(first.remedy),
        first.next_step
    ))
}

/// Returns the sentence of a cause, with this card's figures where it has any.
pub fn sentence(snapshot: &Snapshot, gpu: &Gpu, cause: Cause) -> String {
    let sentence = cause.row().sentence;
    match figures(snapshot, gpu, cause) {
        Some(figures) => format!("{} ({figures}).", sentence.trim_end_matches('.')),
        None => sentence.into(),
    }
}

fn figures(snapshot: &Snapshot, gpu: &Gpu, cause: Cause) -> Option<String> {
    match cause {
        Cause::FatalXid => Some(format!("Xid {}", gpu.fatal_xids(snapshot).format(", "))),
        Cause::LinksDown => {
            let up = gpu.evidence.as_ref()?.nvlinks.as_ref().map_or(0, Vec::len);
            Some(format!("{up} of {} are up", gpu.expected.nvlinks?))
        }
        Cause::LanesLost => {
            let width = gpu.details.get(Detail::PcieWidth)?;
            Some(format!("{width} of {}", gpu.expected.pcie_width))
        }
        Cause::PortDown => {
            let ports = gpu.expected.missed_ports.iter();
            let mut names = ports.map(|(id, port)| format!("{} port {}", port.nic_name, id.number));
            Some(names.join(", "))
        }
        _ => None,
    }
}

/// Returns the text of `docs/reasons.md`.
pub fn reference() -> String {
    let mut page = String::from(
        "# Reasons and remedies\n\n\
         <!-- Generated from src/model/causes.rs by `make docs`. -->\n\n\
         These are the sentences of `check`, `status`, the page and `/api/v1/health`. A row with a \
         remedy makes its card unhealthy.\n\
         [Availability](availability.md) says when each reason holds.\n",
    );
    let sections = Cause::VARIANTS.iter().chunk_by(|cause| cause.state());
    for (state, causes) in &sections {
        let title = state.map_or("Degraded".into(), |state| format!("`{state}`"));
        let header = "| Reason | What it means | Remedy | Next step |\n|---|---|---|---|";
        let _ = write!(page, "\n## {title}\n\n{header}\n");
        for row in causes.map(|cause| cause.row()) {
            let reason = match row.effect {
                Effect::Unavailable(reason) => format!("`{reason}`"),
                Effect::Degraded(degradation) => format!("`{degradation}`"),
                Effect::MayBeDegraded => "None".into(),
            };
            let remedy = or_empty(row.remedy.map(|remedy| format!("`{remedy}`")));
            let _ = writeln!(
                page,
                "| {reason} | {} | {remedy} | {} |",
                row.sentence, row.next_step
            );
        }
    }
    page
}
