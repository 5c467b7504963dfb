//! TLS, client certificates and passwords.

use std::{
    io,
    sync::Arc,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, pki_types::PrivateKeyDer,
};

use crate::support::*;

const GUARDED: [&str; 5] = [
    "/",
    "/metrics",
    "/api/v1/snapshot",
    "/api/v1/pick?gpus=1",
    "/-/healthy/../../metrics",
];
const TLS: &str = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n";
const MUTUAL: &str = "  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n";

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (
            CertificateParams::new(["localhost".into()])
                .unwrap()
                .signed_by(&key, &self.0)
                .unwrap(),
            key,
        )
    }

    fn install(&self, machine: &Machine) {
        let (certificate, key) = self.issue();
        for (name, pem) in [
            ("server.crt", certificate.pem()),
            ("server.key", key.serialize_pem()),
            ("ca.crt", self.0.pem()),
        ] {
            machine.write(name, pem.replace('\n', "\r\n"));
        }
    }

    /// Trusts this authority, and shows a certificate from `client`.
    fn get(&self, server: &Server, path: &str, client: Option<&Self>) -> io::Result<u16> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[expect(deprecated)]
        let config = ClientConfig::builder().with_root_certificates(roots);
        let config = match client.map(Self::issue) {
            Some((certificate, key)) => config
                .with_client_auth_cert(
                    vec![certificate.into()],
                    PrivateKeyDer::Pkcs8(key.serialize_der().into()),
                )
                .unwrap(),
            None => config.with_no_client_auth(),
        };
        let connection =
            ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        Ok(request(StreamOwned::new(connection, server.connect()), path, "")?.status)
    }
}

fn flag(machine: &Machine, config: &str) -> String {
    machine.write("web.yml", config);
    format!(
        "--web.config.file={}",
        machine.path("root/web.yml").display()
    )
}

fn users(user: &str, password: &str, cost: u32) -> String {
    let hash = bcrypt::hash_with_result(password, cost)
        .unwrap()
        .format_for_version(bcrypt::Version::TwoY);
    format!("basic_auth_users:\n  {user}: {hash}\n")
}

fn log_in(server: &Server, path: &str, pair: &str) -> io::Result<u16> {
    Ok(request(
        server.connect(),
        path,
        &format!("Authorization: Basic {}\r\n", STANDARD.encode(pair)),
    )?
    .status)
}

#[test]
fn every_route_but_the_probes_needs_the_password() {
    let machine = Machine::new(1);
    let saved = format!(
        "\u{feff}# ours\n\n{}http_server_config:\n  headers:\n    X-Frame-Options: deny  # why not\n",
        users("prom", "a:b", 4)
    );
    let server = machine.serve(&flag(&machine, &saved.replace('\n', "\r\n")));
    for path in GUARDED {
        assert_eq!(
            log_in(&server, path, "prom:a:b").unwrap() == 200,
            !path.contains(".."),
            "{path}"
        );
        let refused = server.get(path);
        assert!(
            refused.status == 401 && refused.head.contains("www-authenticate: basic"),
            "{path}"
        );
    }
    for pair in ["prom:a", "prom:", "other:a:b", "prom", ""] {
        assert_eq!(log_in(&server, "/metrics", pair).unwrap(), 401, "{pair}");
    }
    assert!(
        server.get("/-/healthy").status == 200
            && server
                .get("/-/ready")
                .head
                .contains("x-frame-options: deny")
    );
}

#[test]
fn users_change_without_a_restart_and_a_broken_file_opens_nothing() {
    let machine = Machine::new(0);
    let server = machine.serve(&flag(&machine, &users("prom", "old", 4)));
    let statuses = || {
        [
            log_in(&server, "/metrics", "prom:old").unwrap(),
            log_in(&server, "/metrics", "prom:new").unwrap(),
            server.get("/metrics").status,
        ]
    };
    assert_eq!(statuses(), [200, 401, 401]);
    flag(&machine, &users("prom", "new", 4));
    assert_eq!(statuses(), [401, 200, 401]);
    for broken in [
        "",
        "# nothing yet\n",
        "basic_auth_users:\n",
        "basic_auth_users: [",
        "basic_auth_users:\n  prom: $2y$04$cut",
    ] {
        flag(&machine, broken);
        assert_eq!(statuses(), [401, 200, 401], "{broken:?}");
    }
    machine.remove("web.yml");
    assert_eq!(statuses(), [401, 200, 401]);
}

#[test]
fn mutual_tls_guards_the_routes_and_certificates_renew() {
    let (machine, old, new) = (Machine::new(1), Authority::new(), Authority::new());
    old.install(&machine);
    let server = machine.serve(&flag(&machine, &format!("{TLS}{MUTUAL}")));
    assert_eq!(old.get(&server, "/metrics", Some(&old)).unwrap(), 200);
    GUARDED
        .into_iter()
        .for_each(|path| assert_eq!(old.get(&server, path, None).unwrap(), 403));
    assert_eq!(old.get(&server, "/-/ready", None).unwrap(), 200);
    assert!(old.get(&server, "/metrics", Some(&new)).is_err());
    assert!(request(server.connect(), "/metrics", "").is_err());

    machine.write("server.key", new.issue().1.serialize_pem());
    assert_eq!(
        old.get(&server, "/metrics", Some(&old)).unwrap(),
        200,
        "half a renewal must change nothing"
    );
    new.install(&machine);
    assert_eq!(new.get(&server, "/metrics", Some(&new)).unwrap(), 200);
    assert!(new.get(&server, "/metrics", Some(&old)).is_err());
    flag(&machine, TLS);
    assert_eq!(
        new.get(&server, "/metrics", None).unwrap(),
        403,
        "a file that was cut short must not drop the check"
    );
}

#[test]
fn a_key_that_is_not_implemented_or_a_broken_file_stops_the_start() {
    let machine = Machine::new(0);
    Authority::new().install(&machine);
    let twice = users("prom", "a", 4)
        + users("prom", "b", 4)
            .strip_prefix("basic_auth_users:\n")
            .unwrap();
    for (config, cause) in [
        ("rate_limit:\n  burst: 1\n", "rate_limit"),
        ("basic_auth_user:\n  a: b\n", "basic_auth_user"),
        ("basic_auth_users:\n  prom: secret\n", "not a bcrypt hash"),
        (&twice, "duplicate"),
        ("tls_server_config: [", "web.yml"),
        (
            "tls_server_config:\n  cert_file: server.crt\n",
            "key_file is missing",
        ),
        ("http_server_config:\n  http2: true\n", "http2"),
        ("http_server_config:\n  headers:\n    Server: x\n", "Server"),
        (
            &format!("{TLS}  cipher_suites: [TLS_AES_128_GCM_SHA256]\n"),
            "cipher_suites",
        ),
        (
            &format!("{TLS}  client_allowed_sans: [a]\n"),
            "client_allowed_sans",
        ),
        (
            &format!("{TLS}  client_auth_type: RequestClientCert\n"),
            "RequestClientCert",
        ),
        (
            &format!("{TLS}  client_ca_file: ca.crt\n"),
            "client_auth_type",
        ),
        (&format!("{TLS}  min_version: TLS10\n"), "TLS10"),
        (&TLS.replace("server.crt", "ca.crt"), "cert and key"),
        (&TLS.replace("server.key", "gone.key"), "gone.key"),
    ] {
        machine
            .run(&flag(&machine, config))
            .assert_refused(2, cause);
    }
    let open = machine.serve(&flag(&machine, "# nothing\n"));
    assert!(open.get("/metrics").status == 200 && open.log().contains("neither TLS nor passwords"));
}

#[test]
fn wrong_passwords_cannot_starve_a_scraper() {
    let machine = Machine::new(1);
    let late = users("late", "right", 10).replace("basic_auth_users:\n", "");
    let server = machine.serve(&flag(&machine, &(users("prom", "right", 10) + &late)));
    assert_eq!(log_in(&server, "/metrics", "prom:right").unwrap(), 200);
    let (stop, sent, refused) = (
        AtomicBool::new(false),
        AtomicUsize::new(0),
        AtomicUsize::new(0),
    );
    let (statuses, overtaken) = std::thread::scope(|scope| {
        for _ in 0..60 {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    let guess = format!("prom:{}", sent.fetch_add(1, Ordering::Relaxed));
                    assert_ne!(log_in(&server, "/metrics", &guess).ok(), Some(200));
                    refused.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        eventually("the flood", || refused.load(Ordering::Relaxed) > 0);
        let before = refused.load(Ordering::Relaxed);
        let statuses =
            ["prom:right", "late:right"].map(|pair| log_in(&server, "/metrics", pair).ok());
        stop.store(true, Ordering::Relaxed);
        (statuses, refused.load(Ordering::Relaxed) - before)
    });
    assert_eq!(statuses, [Some(200); 2]);
    assert!(
        overtaken < 30,
        "the scrapers waited behind {overtaken} wrong passwords"
    );
}
