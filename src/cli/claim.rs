//! Takes claims; `read::claims` describes them. No file in the shared folder is ever opened for its contents, so users
//! cannot trap each other with links or pipes.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::stat::{Mode, umask},
};
use tokio::time::{Instant, sleep};

use crate::{
    model::Claims,
    read::{
        claims::{self, Record},
        process,
    },
    select::Selection,
};

/// A turn takes milliseconds; this is for a process that was stopped within one.
const TURN_WAIT: Duration = Duration::from_secs(20);
/// Clear of the descriptors that shell scripts redirect.
const INHERITED_DESCRIPTOR: i32 = 100;

/// The process whose end ends a claim.
pub struct Holder(Record);

impl Holder {
    pub fn of(pid: u32) -> anyhow::Result<Self> {
        let start_time = process::start_time(pid)
            .ok()
            .flatten()
            .with_context(|| format!("no process {pid} can be seen"))?;
        let pid_namespace = process::pid_namespace().context("cannot read /proc/self/ns/pid")?;
        Ok(Self(Record {
            key: 0,
            boot_id: process::boot_id(Path::new("/"))?,
            pid_namespace,
            pid,
            start_time,
        }))
    }
}

pub struct Folder {
    path: PathBuf,
    holder: Holder,
}

/// The right to read the claims and add some, which one process has at a time.
pub struct Turn<'a> {
    folder: &'a Folder,
    _lock: File,
}

/// Dropping it gives the cards back.
pub struct Claim {
    locks: File,
    records: Vec<PathBuf>,
}

impl Folder {
    /// Call it before any thread starts, since it changes the umask for a moment.
    pub fn create(path: &Path, holder: Holder) -> anyhow::Result<Self> {
        let folder = Self {
            path: path.into(),
            holder,
        };
        fs::create_dir_all(path.parent().unwrap_or(path)).with_context(|| folder.failure())?;
        // Like /tmp, and with its final mode from the first instant, for another user may be racing us.
        let mask = umask(Mode::empty());
        let made = DirBuilder::new().mode(0o1777).recursive(true).create(path);
        umask(mask);
        made.with_context(|| folder.failure())?;
        Ok(folder)
    }

    fn failure(&self) -> String {
        format!(
            "cannot claim in --claims.dir {}, which must be a real folder with mode 1777",
            self.path.display()
        )
    }

    pub async fn take_turn(&self) -> anyhow::Result<Turn<'_>> {
        let lock = claims::open(&self.path).with_context(|| self.failure())?;
        let give_up = Instant::now() + TURN_WAIT;
        loop {
            match lock.try_lock() {
                Ok(()) => {
                    return Ok(Turn {
                        folder: self,
                        _lock: lock,
                    });
                }
                Err(TryLockError::WouldBlock) if Instant::now() < give_up => {
                    sleep(Duration::from_millis(5)).await
                }
                Err(TryLockError::WouldBlock) => {
                    bail!("another process keeps {} locked", self.path.display())
                }
                Err(TryLockError::Error(error)) => {
                    return Err(error).with_context(|| self.failure());
                }
            }
        }
    }
}

impl Turn<'_> {
    pub fn claims(&self) -> anyhow::Result<Claims> {
        claims::read(&self.folder.path).with_context(|| self.folder.failure())
    }

    /// All the cards, or none.
    pub fn claim(self, selection: &Selection) -> anyhow::Result<Claim> {
        let Folder { path, holder } = self.folder;
        let keys: Vec<i64> = selection
            .gpus
            .iter()
            .filter_map(|gpu| gpu.identity.uuid.as_ref())
            .map(Claims::key)
            .collect();
        // Old records mean nothing, but would pile up. The sticky bit keeps those of other users from us.
        for (live, record) in claims::records(path)? {
            if live == Some(false) || keys.contains(&record.key) {
                let _ = fs::remove_file(path.join(record.to_string()));
            }
        }
        let take = || -> io::Result<Claim> {
            let mut claim = Claim {
                locks: claims::open(path)?,
                records: Vec::new(),
            };
            for key in keys.iter().copied() {
                fcntl(
                    &claim.locks,
                    FcntlArg::F_OFD_SETLK(&claims::byte_range(libc::F_RDLCK, &(key..=key))),
                )?;
                let record = path.join(
                    Record {
                        key,
                        ..holder.0.clone()
                    }
                    .to_string(),
                );
                File::create_new(&record)?;
                claim.records.push(record);
            }
            Ok(claim)
        };
        take().with_context(|| self.folder.failure())
    }
}

impl Claim {
    /// Leaves the records, which last as long as the holder.
    pub fn keep(mut self) {
        self.records.clear();
    }

    /// Lets the locks pass to the program that this process executes, and to its children.
    pub fn bequeath(&self) -> nix::Result<()> {
        let duplicate = |lowest: i32| fcntl(&self.locks, FcntlArg::F_DUPFD(lowest));
        duplicate(INHERITED_DESCRIPTOR)
            .or_else(|_| duplicate(3))
            .map(drop)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.records
            .iter()
            .for_each(|record| drop(fs::remove_file(record)));
    }
}
