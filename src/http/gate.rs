//! Who may come in, under the web configuration as it stands now.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use axum::{
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::Response,
};
use rustls::ServerConfig;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{
    config::{Files, WebConfig},
    passwords::Passwords,
    routes,
};

pub struct Client {
    pub address: IpAddr,
    /// What it shook hands under.
    pub tls: Option<Arc<ServerConfig>>,
    pub has_certificate: bool,
}

pub enum Refusal {
    Connection(&'static str),
    Password,
}

impl Refusal {
    pub fn response(self, path: &str) -> Response {
        let (status, message, name, value) = match self {
            Self::Connection(message) => {
                (StatusCode::FORBIDDEN, message, header::CONNECTION, "close")
            }
            Self::Password => (
                StatusCode::UNAUTHORIZED,
                "a user and password are needed",
                header::WWW_AUTHENTICATE,
                "Basic realm=\"topo-exporter\"",
            ),
        };
        let mut response = routes::error(path, status, message);
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
        response
    }
}

struct Loaded {
    path: PathBuf,
    files: Files,
    config: Arc<WebConfig>,
}

impl Loaded {
    /// A broken file leaves the last good configuration in force.
    fn refresh(&mut self) {
        if !self.files.changed() {
            return;
        }
        self.files = Files::default();
        let loaded = WebConfig::load(&self.path, &mut self.files).and_then(|new| {
            // A file that is empty or half written is valid, and protects less.
            let locks = |config: &WebConfig| {
                [
                    config.tls.is_some(),
                    config.needs_certificate,
                    !config.users.is_empty(),
                ]
            };
            let keeps_all = locks(&self.config)
                .into_iter()
                .zip(locks(&new))
                .all(|(had, has)| has || !had);
            ensure!(
                keeps_all,
                "turning off TLS, client certificates or passwords needs a restart"
            );
            Ok(new)
        });
        match loaded {
            Ok(config) => {
                tracing::info!("reloaded the web configuration");
                self.config = Arc::new(config);
            }
            Err(error) => tracing::warn!(
                cause = format!("{error:#}"),
                "keeping the previous web configuration"
            ),
        }
    }
}

pub struct Gate {
    loaded: Arc<Mutex<Loaded>>,
    passwords: Passwords,
}

impl Gate {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut files = Files::default();
        let config = WebConfig::load(path, &mut files)
            .with_context(|| format!("--web.config.file {}", path.display()))?;
        if config.tls.is_none() && config.users.is_empty() {
            tracing::warn!("--web.config.file turns on neither TLS nor passwords");
        }
        let loaded = Loaded {
            path: path.into(),
            files,
            config: Arc::new(config),
        };
        Ok(Self {
            loaded: Arc::new(Mutex::new(loaded)),
            passwords: Passwords::default(),
        })
    }

    pub(super) async fn config(&self) -> Arc<WebConfig> {
        let mut loaded = self.loaded.clone().lock_owned().await;
        let before = loaded.config.clone();
        let refresh = move || {
            loaded.refresh();
            loaded.config.clone()
        };
        spawn_blocking(refresh).await.unwrap_or(before)
    }

    pub(super) async fn admit(
        &self,
        config: &WebConfig,
        client: &Client,
        headers: &HeaderMap,
    ) -> Result<(), Refusal> {
        if config.tls.is_some() && client.tls.is_none() {
            return Err(Refusal::Connection("TLS is needed"));
        }
        if config.needs_certificate && !client.has_certificate {
            return Err(Refusal::Connection("a client certificate is needed"));
        }
        let known = config.users.is_empty()
            || self
                .passwords
                .check(&config.users, client.address, headers)
                .await;
        if known {
            Ok(())
        } else {
            Err(Refusal::Password)
        }
    }
}
