//! Bounded reads of kernel files. A file that is absent gives [`Gap::Unsupported`]; other errors carry the path.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    str::FromStr,
};

use crate::model::{Gap, Reading};

/// Room for a cpulist that names every other one of 8,192 CPUs, three times over.
const SMALL_FILE_BYTES: u64 = 64 * 1024;

pub fn failed(path: &Path, cause: impl Display) -> Gap {
    Gap::Failed(format!("{}: {cause}", path.display()))
}

pub fn gap(path: &Path, error: io::Error) -> Gap {
    if error.kind() == io::ErrorKind::NotFound {
        Gap::Unsupported
    } else {
        failed(path, error)
    }
}

/// Turns "absent" into `None`.
pub fn optional<T>(reading: Reading<T>) -> Reading<Option<T>> {
    match reading {
        Err(Gap::Unsupported) => Ok(None),
        other => other.map(Some),
    }
}

/// Turns "absent" into a failure.
pub fn required<T>(path: &Path, reading: Reading<T>) -> Reading<T> {
    optional(reading)?.ok_or_else(|| failed(path, "no such file or directory"))
}

/// The first `limit` bytes.
pub fn head(path: &Path, limit: u64) -> Reading<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit.min(4096) as usize);
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    file.and_then(|file| file.take(limit).read_to_end(&mut bytes))
        .map_err(|error| gap(path, error))?;
    Ok(bytes)
}

pub fn text_up_to(path: &Path, limit: u64) -> Reading<String> {
    let bytes = head(path, limit + 1)?;
    if bytes.len() as u64 > limit {
        return Err(failed(path, format_args!("larger than {limit} bytes")));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn text(path: &Path) -> Reading<String> {
    text_up_to(path, SMALL_FILE_BYTES)
}

pub fn parse_with<T, E: Display>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Reading<T> {
    // Some kernels end a sysfs file with a NUL.
    parse(text(path)?.trim_end_matches('\0').trim()).map_err(|error| failed(path, error))
}

pub fn parse<T: FromStr<Err: Display>>(path: &Path) -> Reading<T> {
    parse_with(path, str::parse)
}

/// The names in a folder, sorted.
pub fn names(path: &Path) -> Reading<Vec<String>> {
    const LIMIT: usize = 65_536;
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names: io::Result<Vec<String>> =
        fs::read_dir(path).and_then(|dir| dir.take(LIMIT + 1).map(name).collect());
    let mut names = names.map_err(|error| gap(path, error))?;
    if names.len() > LIMIT {
        return Err(failed(path, format_args!("more than {LIMIT} entries")));
    }
    names.sort_unstable();
    Ok(names)
}

/// The value of the first line that reads `key: value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
        .map(str::trim)
}
