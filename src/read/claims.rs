//! The claims in the shared folder. Looking takes no lock and opens no entry, so it disturbs nobody.
//!
//! A claim has two witnesses, and holds while either does. A read lock on one byte of the folder itself lasts as long as
//! any process keeps the descriptor, and is seen across PID namespaces. An empty file, whose name is a [`Record`], lasts as
//! long as the process that it names, even one that closes its descriptors or never had one.

use std::{fmt, fs::File, io, ops::RangeInclusive, os::unix::fs::OpenOptionsExt, path::Path};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::signal::kill,
    unistd::Pid,
};

use super::{files, process};
use crate::model::{Claims, Reading};

const MAX_LOCKS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub key: i64,
    pub boot_id: String,
    pub pid_namespace: u64,
    pub pid: u32,
    pub start_time: u64,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "claim.{:x}.{}.{}.{}.{}",
            self.key, self.boot_id, self.pid_namespace, self.pid, self.start_time
        )
    }
}

impl Record {
    pub fn parse(name: &str) -> Option<Self> {
        let ["claim", key, boot_id, pid_namespace, pid, start_time] =
            name.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            key: i64::from_str_radix(key, 16).ok()?,
            boot_id: boot_id.into(),
            pid_namespace: pid_namespace.parse().ok()?,
            pid: pid
                .parse()
                .ok()
                .filter(|pid| (1..=i32::MAX as u32).contains(pid))?,
            start_time: start_time.parse().ok()?,
        })
    }

    /// `None` where the process is in another PID namespace.
    fn is_live(&self, boot_id: &str) -> Option<bool> {
        if self.boot_id != boot_id {
            return Some(false);
        }
        (Some(self.pid_namespace) == process::pid_namespace()).then(|| {
            match process::start_time(self.pid) {
                Ok(start_time) => start_time == Some(self.start_time),
                // `hidepid` hides other users' processes, but a signal still finds them.
                Err(_) => kill(Pid::from_raw(self.pid as i32), None) != Err(nix::Error::ESRCH),
            }
        })
    }
}

/// Refuses a symbolic link, which any user could have put in the folder's place.
pub fn open(folder: &Path) -> io::Result<File> {
    let folder = folder.components().as_path();
    File::options()
        .read(true)
        .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
        .open(folder)
}

pub fn byte_range(kind: i32, range: &RangeInclusive<i64>) -> libc::flock {
    let (l_start, l_len) = (*range.start(), range.end() - range.start() + 1);
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start,
        l_len,
        l_pid: 0,
    }
}

/// Each record, with whether its process lives, where that can be told.
pub fn records(folder: &Path) -> Reading<Vec<(Option<bool>, Record)>> {
    let records: Vec<Record> = files::names(folder)?
        .iter()
        .filter_map(|name| Record::parse(name))
        .collect();
    if records.is_empty() {
        return Ok(Vec::new());
    }
    let boot_id = process::boot_id(Path::new("/"))?;
    Ok(records
        .into_iter()
        .map(|record| (record.is_live(&boot_id), record))
        .collect())
}

pub fn read(folder: &Path) -> Reading<Claims> {
    let Some(handle) = files::optional(open(folder).map_err(|error| files::gap(folder, error)))?
    else {
        return Ok(Claims::default());
    };
    let mut held = locks(&handle).map_err(|error| files::failed(folder, error))?;
    held.extend(
        records(folder)?
            .iter()
            .filter(|(live, _)| *live == Some(true))
            .map(|(_, record)| record.key..=record.key),
    );
    Ok(Claims(held))
}

/// The kernel names one conflicting lock at a time, so the search goes on at both sides of it.
fn locks(handle: &File) -> io::Result<Vec<RangeInclusive<i64>>> {
    let (mut found, mut unsearched) = (Vec::new(), vec![0..=i64::MAX >> 1]);
    while let Some(range) = unsearched.pop() {
        let mut lock = byte_range(libc::F_WRLCK, &range);
        fcntl(handle, FcntlArg::F_OFD_GETLK(&mut lock))?;
        if i32::from(lock.l_type) == libc::F_UNLCK {
            continue;
        }
        if found.len() == MAX_LOCKS {
            return Err(io::Error::other(format!("more than {MAX_LOCKS} locks")));
        }
        let last = if lock.l_len == 0 {
            *range.end()
        } else {
            (lock.l_start + (lock.l_len - 1)).min(*range.end())
        };
        let sides = [*range.start()..=lock.l_start - 1, last + 1..=*range.end()];
        unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
        found.push(lock.l_start..=last);
    }
    Ok(found)
}
