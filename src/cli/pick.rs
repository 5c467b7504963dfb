//! `pick`, and the choosing, waiting and claiming that `run` shares with it.

use std::{process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::time::{Instant, sleep_until};

use super::{
    args::{Common, Need, Pick, PickFormat},
    claim::{Claim, Folder, Holder},
    log,
    output::{EXIT_NO, note, print},
    runtime::with_sampler,
    setup,
};
use crate::{
    model::{Sample, Snapshot},
    render::{json, pick},
    select::{self, Selection, Wanted},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub fn pick(flags: Pick) -> anyhow::Result<ExitCode> {
    let holder = flags
        .claim_for
        .map(Holder::of)
        .transpose()
        .context("--claim-for")?;
    let spell = |snapshot: &Snapshot, selection: &Selection| {
        if matches!(flags.format, PickFormat::Index | PickFormat::Spark)
            && snapshot
                .policy
                .visibility
                .cuda_may_renumber(snapshot.gpus.iter().map(|gpu| &*gpu.identity))
        {
            tracing::warn!(
                "the GPUs are of mixed models, so CUDA needs CUDA_DEVICE_ORDER=PCI_BUS_ID to agree with these indices"
            );
        }
        match flags.format {
            PickFormat::Uuid => pick::uuids(selection) + "\n",
            PickFormat::Index => pick::indices(selection).join(",") + "\n",
            PickFormat::Json => json::pick(selection),
            PickFormat::Env => pick::env(selection),
            PickFormat::Spark => pick::spark(selection),
        }
    };
    match choose(flags.common, &flags.need, holder, spell)? {
        Some((result, claim)) => {
            let code = print(&result)?;
            claim.into_iter().for_each(Claim::keep);
            Ok(code)
        }
        None => Ok(EXIT_NO.into()),
    }
}

/// Gives what `describe` makes of the chosen GPUs, or says on standard error why there are too few.
pub fn choose<T>(
    flags: Common,
    need: &Need,
    holder: Option<Holder>,
    describe: impl FnOnce(&Snapshot, &Selection) -> T,
) -> anyhow::Result<Option<(T, Option<Claim>)>> {
    let settings = setup::settings(&flags, false)?;
    log::start(&flags, false);
    let folder = holder
        .map(|holder| Folder::create(&settings.claims_dir, holder))
        .transpose()?;
    let wanted = Wanted {
        gpus: need.gpus,
        min_free_bytes: need.min_free.unwrap_or(0),
    };
    with_sampler(settings, async |sampler, _| {
        let give_up = Instant::now() + need.wait.unwrap_or_default();
        let mut shown = None;
        loop {
            let mut snapshot = sampler.snapshot(None).await;
            // Claims are read again within our turn, since others may have claimed while the driver was asked.
            let turn = match &folder {
                Some(folder) => Some(folder.take_turn().await?),
                None => None,
            };
            if let Some(turn) = &turn {
                let sample = Sample {
                    claims: Ok(turn.claims()?),
                    ..Sample::clone(&snapshot.sample)
                };
                snapshot = sampler.assess(Arc::new(sample), snapshot.policy.clone());
            }
            if let Some(selection) = select::pick(&snapshot, wanted) {
                let claim = turn.map(|turn| turn.claim(&selection)).transpose()?;
                return Ok(Some((describe(&snapshot, &selection), claim)));
            }
            drop(turn);
            let explain = |lead: &str| {
                note(&format!(
                    "topo-exporter: {lead}{}\n{}",
                    pick::shortage(&snapshot, wanted),
                    pick::reasons(&snapshot, wanted)
                ))
            };
            if Instant::now() >= give_up {
                explain("");
                return Ok(None);
            }
            let standing: Vec<_> = snapshot
                .gpus
                .iter()
                .map(|gpu| (gpu.verdict.clone(), wanted.accepts(gpu)))
                .collect();
            if shown.as_ref() != Some(&standing) {
                explain("waiting: ");
                shown = Some(standing);
            }
            sleep_until(give_up.min(Instant::now() + RETRY_INTERVAL)).await;
        }
    })
}
