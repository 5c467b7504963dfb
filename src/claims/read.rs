//! Reads the claims. This takes no lock, so it disturbs nobody.

use std::{fs, io, path::Path};

use super::{
    holder::{self, Liveness},
    locks,
    record::Record,
};
use crate::model::{Claims, Gap, Reading};

const MAX_ENTRIES: usize = 65_536;

pub fn read(folder: &Path) -> Reading<Claims> {
    read_folder(folder).map_err(|error| Gap::Failed(format!("{}: {error}", folder.display())))
}

fn read_folder(folder: &Path) -> io::Result<Claims> {
    let handle = match locks::open_folder(folder) {
        // The first claim makes the folder.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Claims::default()),
        handle => handle?,
    };
    let mut held = locks::locked_keys(&handle)?;
    for record in records(folder, Liveness::Alive)? {
        held.push(record.key..=record.key);
    }
    Ok(Claims(held))
}

/// Returns the records whose holders are in the given state.
pub(super) fn records(folder: &Path, liveness: Liveness) -> io::Result<Vec<Record>> {
    let mut records = Vec::new();
    for (count, entry) in fs::read_dir(folder)?.enumerate() {
        if count == MAX_ENTRIES {
            return Err(io::Error::other(format!("more than {MAX_ENTRIES} entries")));
        }
        records.extend(Record::parse(&entry?.file_name().to_string_lossy()));
    }
    if !records.is_empty() {
        let boot_id = holder::boot_id()?;
        records.retain(|record| record.holder.liveness(&boot_id) == liveness);
    }
    Ok(records)
}
