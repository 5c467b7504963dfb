//! User names. A directory service may be slow, so answers are kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::unistd::{Uid, User};

use crate::model::{Gap, Reading};
use crate::read::files;

pub struct UserReader {
    root: PathBuf,
    names: Arc<BTreeMap<u32, String>>,
}

impl UserReader {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            names: Arc::default(),
        }
    }

    /// A uid without a name is given as its number.
    pub fn read(&mut self, uids: &BTreeSet<u32>) -> Reading<Arc<BTreeMap<u32, String>>> {
        let mut names = BTreeMap::new();
        let mut passwd = None;
        for uid in uids {
            let name = match self.names.get(uid) {
                Some(name) => name.clone(),
                None => self.look_up(*uid, passwd.get_or_insert_with(|| self.other_passwd()))?,
            };
            names.insert(*uid, name);
        }
        self.names = Arc::new(names);
        Ok(self.names.clone())
    }

    /// Under another root, NSS would answer for the wrong machine.
    fn other_passwd(&self) -> BTreeMap<u32, String> {
        let other = (self.root != Path::new("/"))
            .then(|| files::text_up_to(&self.root.join("etc/passwd"), 16 << 20));
        let entry = |line: &str| {
            let mut fields = line.split(':');
            let name = fields.next()?.to_owned();
            Some((fields.nth(1)?.parse().ok()?, name))
        };
        other
            .and_then(Result::ok)
            .unwrap_or_default()
            .lines()
            .rev()
            .filter_map(entry)
            .collect()
    }

    fn look_up(&self, uid: u32, passwd: &BTreeMap<u32, String>) -> Reading<String> {
        if let Some(name) = passwd.get(&uid) {
            return Ok(name.clone());
        }
        match User::from_uid(Uid::from_raw(uid)) {
            Ok(Some(user)) => Ok(user.name),
            // glibc gives ENOENT where there is no passwd file at all, as in a bare image.
            Ok(None) | Err(nix::Error::ENOENT) => Ok(uid.to_string()),
            Err(error) => Err(Gap::Failed(format!("cannot look up uid {uid}: {error}"))),
        }
    }
}
