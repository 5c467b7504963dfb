//! RAM figures from a `meminfo` file. procfs fails whole on a missing field and cannot parse a node's file.

use std::path::Path;

use crate::model::{Gap, Ram, Reading};
use crate::read::files;

/// The value of a line such as `Node 0 MemFree:  1024 kB`.
fn bytes(path: &Path, text: &str, key: &str) -> Reading<u64> {
    let named = |name: &str| {
        name.strip_suffix(key)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(' '))
    };
    let (_, value) = text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(name, _)| named(name))
        .ok_or(Gap::Unsupported)?;
    // Without its unit, the number may have been cut short.
    let kibibytes = value
        .trim()
        .strip_suffix("kB")
        .and_then(|number| number.trim().parse::<u64>().ok());
    kibibytes
        .and_then(|n| n.checked_mul(1024))
        .ok_or_else(|| files::failed(path, format_args!("{key} is not a size in kB")))
}

pub fn read(path: &Path) -> Ram {
    let text = match files::required(path, files::text(path)) {
        Ok(text) => text,
        Err(gap) => return Ram::unread(gap),
    };
    let get = |key: &str| bytes(path, &text, key);
    let total_bytes = files::optional(get("MemTotal"))
        .and_then(|total| total.ok_or_else(|| files::failed(path, "no MemTotal")));
    // The kernel estimates only for the whole machine. This is its sum, without its watermark reserves.
    let estimate = |_| {
        let slab = get("KReclaimable").or_else(|_| get("SReclaimable"))?;
        let parts = [
            get("MemFree")?,
            get("Active(file)")?,
            get("Inactive(file)")?,
            slab,
        ];
        Ok(parts
            .into_iter()
            .fold(0, u64::saturating_add)
            .min(total_bytes.clone()?))
    };
    let available_bytes =
        files::optional(get("MemAvailable")).and_then(|kernel| kernel.ok_or(()).or_else(estimate));
    Ram {
        available_bytes,
        free_bytes: get("MemFree"),
        total_bytes,
    }
}
