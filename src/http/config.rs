//! `--web.config.file`, in the Prometheus exporter-toolkit's format. A key that is not implemented is an error, since
//! ignoring one could leave a door open.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use axum::http::{HeaderMap, HeaderName};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::{TLS12, TLS13},
};
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Those that the exporter-toolkit allows.
const HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    tls_server_config: Option<Tls>,
    http_server_config: Option<Http>,
    basic_auth_users: Option<serde_norway::Mapping>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
struct Tls {
    cert: Option<String>,
    cert_file: Option<PathBuf>,
    key: Option<String>,
    key_file: Option<PathBuf>,
    client_ca: Option<String>,
    client_ca_file: Option<PathBuf>,
    client_auth_type: Option<String>,
    min_version: Option<String>,
    max_version: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Http {
    http2: bool,
    headers: BTreeMap<String, String>,
}

pub struct WebConfig {
    pub tls: Option<Arc<ServerConfig>>,
    /// Enforced per route, so that the probes need no certificate.
    pub needs_certificate: bool,
    /// bcrypt hashes by user.
    pub users: BTreeMap<String, String>,
    pub headers: HeaderMap,
}

/// The files that a load read, so that a change to any of them can be noticed.
#[derive(Default)]
pub struct Files(Vec<(PathBuf, Option<String>)>);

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

impl Files {
    fn read(&mut self, path: &Path) -> anyhow::Result<String> {
        let text = read_text(path);
        self.0.push((path.into(), text.as_ref().ok().cloned()));
        Ok(text?.trim_start_matches('\u{feff}').into())
    }

    pub fn changed(&self) -> bool {
        self.0
            .iter()
            .any(|(path, then)| read_text(path).ok() != *then)
    }
}

impl WebConfig {
    pub fn load(path: &Path, files: &mut Files) -> anyhow::Result<Self> {
        let document: Option<Document> = serde_norway::from_str(&files.read(path)?)?;
        let Document {
            tls_server_config,
            http_server_config,
            basic_auth_users,
        } = document.unwrap_or_default();
        let tls = tls_server_config.filter(|tls| *tls != Tls::default());
        let tls = tls
            .map(|tls| tls.load(path.parent().unwrap_or(path), files))
            .transpose()
            .context("tls_server_config")?;
        Ok(Self {
            needs_certificate: tls.as_ref().is_some_and(|(_, required)| *required),
            tls: tls.map(|(config, _)| Arc::new(config)),
            users: users(basic_auth_users.unwrap_or_default()).context("basic_auth_users")?,
            headers: http_server_config
                .unwrap_or_default()
                .headers()
                .context("http_server_config")?,
        })
    }
}

/// A YAML mapping, unlike a map of ours, refuses a user who is named twice.
fn users(entries: serde_norway::Mapping) -> anyhow::Result<BTreeMap<String, String>> {
    let user = |(name, hash): (serde_norway::Value, serde_norway::Value)| {
        let name = name
            .as_str()
            .map(String::from)
            .or_else(|| Some(name.as_u64()?.to_string()))
            .context("a name is not text")?;
        let hash = hash.as_str().unwrap_or_default().trim();
        let cost = hash
            .parse::<bcrypt::HashParts>()
            .map(|parts| parts.get_cost());
        ensure!(
            cost.is_ok_and(|cost| (4..=31).contains(&cost)),
            "the password of {name:?} is not a bcrypt hash"
        );
        Ok((name, hash.into()))
    };
    entries.into_iter().map(user).collect()
}

impl Http {
    fn headers(self) -> anyhow::Result<HeaderMap> {
        ensure!(!self.http2, "http2: true is not implemented");
        let header = |(name, value): (String, String)| {
            let parsed = name
                .parse::<HeaderName>()
                .ok()
                .filter(|name| HEADERS.contains(&name.as_str()));
            let value = value
                .parse()
                .with_context(|| format!("the value of {name:?}"))?;
            Ok((
                parsed.with_context(|| format!("the header {name:?} cannot be set"))?,
                value,
            ))
        };
        self.headers.into_iter().map(header).collect()
    }
}

impl Tls {
    /// With whether a client certificate is required.
    fn load(self, folder: &Path, files: &mut Files) -> anyhow::Result<(ServerConfig, bool)> {
        let mut pem = |key: &str, inline: Option<String>, file: Option<PathBuf>| match (
            inline,
            file.map(|f| folder.join(f)),
        ) {
            (Some(_), Some(_)) => bail!("give {key} or {key}_file, not both"),
            (None, Some(path)) => files
                .read(&path)
                .map(Some)
                .with_context(|| format!("{key}_file {}", path.display())),
            (inline, None) => Ok(inline),
        };
        let chain =
            certificates(&pem("cert", self.cert, self.cert_file)?.context("cert_file is missing")?)
                .context("cert")?;
        let key = pem("key", self.key, self.key_file)?.context("key_file is missing")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .context("key holds no PEM private key")?;
        let authorities = pem("client_ca", self.client_ca, self.client_ca_file)?;

        let wanted = version(self.min_version, 12).context("min_version")?
            ..=version(self.max_version, 13).context("max_version")?;
        let versions: Vec<_> = [(12, &TLS12), (13, &TLS13)]
            .into_iter()
            .filter(|(n, _)| wanted.contains(n))
            .map(|(_, v)| v)
            .collect();
        ensure!(!versions.is_empty(), "min_version is above max_version");
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is far smaller than aws-lc"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?;

        let policy = self.client_auth_type.unwrap_or_default();
        let (builder, required) = match (policy.trim().to_ascii_lowercase().as_str(), authorities) {
            ("" | "noclientcert", None) => (builder.with_no_client_auth(), false),
            ("" | "noclientcert", Some(_)) => {
                bail!("a client CA is given, but client_auth_type does not use it")
            }
            (kind @ ("verifyclientcertifgiven" | "requireandverifyclientcert"), authorities) => {
                let mut roots = RootCertStore::empty();
                for authority in certificates(&authorities.context("client_ca_file is missing")?)
                    .context("client_ca")?
                {
                    roots.add(authority).context("client_ca")?;
                }
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
                    .allow_unauthenticated()
                    .build()?;
                (
                    builder.with_client_cert_verifier(verifier),
                    kind.starts_with("require"),
                )
            }
            _ => bail!("client_auth_type {policy:?} is not implemented"),
        };
        Ok((
            builder
                .with_single_cert(chain, key)
                .context("cert and key")?,
            required,
        ))
    }
}

fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!all.is_empty(), "holds no PEM certificate");
    Ok(all)
}

fn version(name: Option<String>, default: u8) -> anyhow::Result<u8> {
    match name.map(|name| name.trim().to_ascii_uppercase()).as_deref() {
        None => Ok(default),
        Some("TLS12") => Ok(12),
        Some("TLS13") => Ok(13),
        Some(other) => bail!("{other:?} is not implemented; use TLS12 or TLS13"),
    }
}
