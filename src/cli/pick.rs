//! `pick`, which prints the best available GPUs.

use std::process::ExitCode;

use anyhow::Context;
use tracing::warn;

use super::{
    args::{Pick, PickFormat},
    choose::choose,
    output::{EXIT_NO, print},
};
use crate::{
    claims::Holder,
    model::{Reason, Snapshot},
    render::{json, pick, uuids},
    sampler::Settings,
    select::Selection,
};

pub fn pick(flags: &Pick, settings: Settings) -> anyhow::Result<ExitCode> {
    let holder = match flags.claim_for {
        Some(pid) => Some(Holder::of(pid).context("--claim-for")?),
        None => None,
    };
    let describe =
        |snapshot: &Snapshot, selection: &Selection| spell(flags.format, snapshot, selection);
    let Some(choice) = choose(settings, &flags.need, holder, describe)? else {
        return Ok(EXIT_NO.into());
    };
    let exit_code = print(&choice.description)?;
    if let Some(claim) = choice.claim {
        claim.keep();
    }
    Ok(exit_code)
}

fn spell(format: PickFormat, snapshot: &Snapshot, selection: &Selection) -> String {
    if matches!(format, PickFormat::Index | PickFormat::Spark) {
        warn_if_cuda_may_disagree(snapshot);
    }
    match format {
        PickFormat::Uuid => uuids(selection) + "\n",
        PickFormat::Index => pick::cuda_indices(selection) + "\n",
        PickFormat::Json => json::pick(selection),
        PickFormat::Env => pick::env(selection),
        PickFormat::Spark => pick::spark(selection),
    }
}

fn warn_if_cuda_may_disagree(snapshot: &Snapshot) {
    let identities = snapshot.gpus.iter().map(|gpu| &*gpu.identity);
    if snapshot.policy.visibility.cuda_may_renumber(identities) {
        warn!(
            "the GPUs are of mixed models, so CUDA needs CUDA_DEVICE_ORDER=PCI_BUS_ID to agree \
             with these indices"
        );
    }
    if snapshot
        .gpus
        .iter()
        .any(|gpu| gpu.verdict.has(Reason::Lost))
    {
        warn!("a GPU is lost, so CUDA may number the others differently; UUIDs are safer");
    }
}
