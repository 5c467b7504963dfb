//! The import rules between the modules.

use std::{fs, path::Path};

use crate::support::REPO;

const MODULES: [&str; 8] = [
    "model", "read", "assess", "select", "render", "sampler", "http", "cli",
];
const READERS_ONLY: [&str; 4] = ["hwlocality", "nvml_wrapper", "nvml_wrapper_sys", "procfs"];
const INPUT_AND_OUTPUT: [&str; 8] = [
    "fs", "net", "io", "thread", "tokio", "nix", "libc", "tracing",
];

/// The code of a module, file by file, without comments.
fn sources(path: &Path) -> Vec<(String, String)> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect();
    }
    let path = if path.exists() {
        path.into()
    } else {
        path.with_extension("rs")
    };
    let code = fs::read_to_string(&path)
        .unwrap()
        .lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect::<Vec<_>>()
        .join("\n");
    path.extension()
        .filter(|kind| *kind == "rs")
        .map(|_| (path.display().to_string(), code))
        .into_iter()
        .collect()
}

/// The words that begin or continue a path, as `a` and `b` do in `a::b::c`, and those that a `use` names.
fn path_words(code: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let before_colons = code
        .match_indices("::")
        .filter_map(|(at, _)| code[..at].rsplit(|c| !is_word(c)).next());
    let uses = code.lines().scan(false, |inside, line| {
        let here = *inside
            || line
                .trim_start()
                .trim_start_matches("pub ")
                .starts_with("use ");
        *inside = here && !line.ends_with(';');
        Some(if here { line } else { "" })
    });
    before_colons
        .chain(uses.flat_map(|line| line.split(move |c| !is_word(c))))
        .collect()
}

#[test]
fn modules_import_only_what_they_may() {
    for (module, allowed, pure) in [
        ("model", &[][..], true),
        ("read", &["model"], false),
        ("assess", &["model"], true),
        ("select", &["model"], true),
        ("render", &["model", "select"], true),
        ("sampler", &["model", "read", "assess"], false),
        ("http", &MODULES, false),
        ("cli", &MODULES, false),
    ] {
        for (file, code) in sources(&Path::new(REPO).join("src").join(module)) {
            for word in path_words(&code) {
                assert!(
                    !MODULES.contains(&word) || word == module || allowed.contains(&word),
                    "{file} imports {word}"
                );
                assert!(
                    module == "read" || !READERS_ONLY.contains(&word),
                    "{file} uses {word}"
                );
                assert!(
                    !pure || !INPUT_AND_OUTPUT.contains(&word),
                    "{file} is to be pure, but uses {word}"
                );
            }
        }
    }
}

#[test]
fn the_check_sees_each_way_to_import() {
    for code in [
        "use crate::read;",
        "use crate::{\n    model::A,\n    read,\n};",
        "let x = super::super::read::f();",
    ] {
        assert!(path_words(code).contains(&"read"), "{code}");
    }
    assert!(!path_words("let read = file.read();").contains(&"read"));
}
