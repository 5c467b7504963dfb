//! Keeps the web configuration in step with its files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::ensure;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{config::WebConfig, files::Files};

/// The web configuration, which is reloaded when its files change.
pub struct LiveConfig(Arc<Mutex<Loaded>>);

struct Loaded {
    path: PathBuf,
    files: Files,
    config: Arc<WebConfig>,
}

impl LiveConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut files = Files::default();
        let config = WebConfig::load(path, &mut files)?;
        if config.tls.is_none() && config.users.is_empty() {
            tracing::warn!("--web.config.file turns on neither TLS nor passwords");
        }
        Ok(Self(Arc::new(Mutex::new(Loaded {
            path: path.into(),
            files,
            config: Arc::new(config),
        }))))
    }

    /// Returns the configuration that the files hold, or the last good one if they are broken.
    pub async fn current(&self) -> Arc<WebConfig> {
        let mut loaded = self.0.clone().lock_owned().await;
        let previous = loaded.config.clone();
        let refresh = move || {
            loaded.refresh();
            loaded.config.clone()
        };
        spawn_blocking(refresh).await.unwrap_or(previous)
    }
}

impl Loaded {
    fn refresh(&mut self) {
        if !self.files.have_changed() {
            return;
        }
        match self.reload() {
            Ok(()) => tracing::info!("reloaded the web configuration"),
            Err(error) => tracing::warn!(
                cause = format!("{error:#}"),
                "keeping the previous web configuration"
            ),
        }
    }

    fn reload(&mut self) -> anyhow::Result<()> {
        self.files = Files::default();
        let config = WebConfig::load(&self.path, &mut self.files)?;
        // A file that is empty or half written is valid, but protects less.
        ensure!(
            !config.protects_less_than(&self.config),
            "turning off TLS, client certificates or passwords needs a restart"
        );
        self.config = Arc::new(config);
        Ok(())
    }
}
