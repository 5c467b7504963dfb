//! Reads the files of the web configuration, and notices when they change.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::ensure;

const MAX_FILE_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

struct ReadFile {
    path: PathBuf,
    /// `None` if the file could not be read.
    text: Option<String>,
}

/// The files that one load of the configuration read, with what they held.
#[derive(Default)]
pub struct Files(Vec<ReadFile>);

impl Files {
    /// Returns the text of a file, and records it for `have_changed`.
    pub fn read(&mut self, path: &Path) -> anyhow::Result<String> {
        let text = read_text(path);
        self.0.push(ReadFile {
            path: path.into(),
            text: text.as_ref().ok().cloned(),
        });
        Ok(text?.trim_start_matches(BYTE_ORDER_MARK).into())
    }

    /// Reads the files again, and returns whether any of them differs.
    pub fn have_changed(&self) -> bool {
        self.0
            .iter()
            .any(|file| read_text(&file.path).ok() != file.text)
    }
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "larger than {MAX_FILE_BYTES} bytes"
    );
    Ok(text)
}
