//! The import rules between the modules, and between their files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Item, UseTree, visit::Visit};

use crate::support::REPO;

const READERS_ONLY: [&str; 4] = ["hwlocality", "nvml_wrapper", "nvml_wrapper_sys", "procfs"];
const INPUT_AND_OUTPUT: [&str; 9] = [
    "std::fs",
    "std::net",
    "std::io",
    "std::thread",
    "std::process",
    "tokio",
    "nix",
    "libc",
    "tracing",
];

/// Each file of a crate, by the path of its module, such as `crate::read::files`.
struct Crate(BTreeMap<String, File>);

#[derive(Default)]
struct File {
    /// The names that it defines at its top.
    defined: BTreeSet<String>,
    /// The full paths of what it imports or mentions.
    used: BTreeSet<String>,
    /// The full paths of what it passes on with `pub use`.
    exported: BTreeSet<String>,
}

fn paths_in(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => paths_in(&path.tree)
            .iter()
            .map(|rest| format!("{}::{rest}", path.ident))
            .collect(),
        UseTree::Name(name) => vec![name.ident.to_string()],
        UseTree::Rename(rename) => vec![rename.ident.to_string()],
        UseTree::Glob(_) => vec!["*".into()],
        UseTree::Group(group) => group.items.iter().flat_map(paths_in).collect(),
    }
}

#[derive(Default)]
struct Mentions(Vec<String>);

impl Visit<'_> for Mentions {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.0.extend(paths_in(&item.tree));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let names: Vec<String> = path
                .segments
                .iter()
                .map(|segment| segment.ident.to_string())
                .collect();
            self.0.push(names.join("::"));
        }
        syn::visit::visit_path(self, path);
    }

    /// The modules inside a file are its unit tests, or hold only data types.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

impl File {
    fn parse(module: &str, code: &str) -> Self {
        let syntax = syn::parse_file(code).unwrap();
        let mut file = Self::default();
        let mut children = BTreeSet::new();
        let mut exported = Vec::new();
        for item in &syntax.items {
            let name = match item {
                Item::Const(item) => item.ident.to_string(),
                Item::Enum(item) => item.ident.to_string(),
                Item::Fn(item) => item.sig.ident.to_string(),
                Item::Struct(item) => item.ident.to_string(),
                Item::Type(item) => item.ident.to_string(),
                Item::Mod(item) => {
                    children.insert(item.ident.to_string());
                    continue;
                }
                Item::Use(item) if !matches!(item.vis, syn::Visibility::Inherited) => {
                    exported.extend(paths_in(&item.tree));
                    continue;
                }
                _ => continue,
            };
            file.defined.insert(name);
        }
        let full_path = |path: String| {
            let mut base: Vec<&str> = module.split("::").collect();
            let mut names: Vec<&str> = path.split("::").collect();
            if !matches!(names[0], "self" | "super") && !children.contains(names[0]) {
                return path.trim_end_matches("::self").to_owned();
            }
            while names.first() == Some(&"super") {
                names.remove(0);
                base.pop();
            }
            names.retain(|name| *name != "self");
            [base, names].concat().join("::")
        };
        let mut mentions = Mentions::default();
        mentions.visit_file(&syntax);
        file.used = mentions.0.into_iter().map(full_path).collect();
        file.exported = exported.into_iter().map(full_path).collect();
        file
    }
}

fn is_within(path: &str, module: &str) -> bool {
    path == module || path.starts_with(&format!("{module}::"))
}

impl Crate {
    fn ours() -> Self {
        let mut files = Self(BTreeMap::new());
        files.add_folder(&Path::new(REPO).join("src"), "crate");
        files
    }

    fn add_folder(&mut self, folder: &Path, module: &str) {
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let module = match path.file_stem().unwrap().to_str().unwrap() {
                "main" => continue,
                "lib" | "mod" => module.to_owned(),
                name => format!("{module}::{name}"),
            };
            if path.is_dir() {
                self.add_folder(&path, &module);
            } else if path.extension().is_some_and(|kind| kind == "rs") {
                let file = File::parse(&module, &fs::read_to_string(&path).unwrap());
                self.0.insert(module, file);
            }
        }
    }

    /// Returns the file that defines what a path names, following `pub use`.
    fn file_defining(&self, path: &str) -> Option<&str> {
        let (module, file) = self
            .0
            .iter()
            .rev()
            .find(|(module, _)| is_within(path, module))?;
        let Some(name) = path[module.len()..].split("::").nth(1) else {
            return Some(module);
        };
        if file.defined.contains(name) {
            return Some(module);
        }
        file.exported.iter().find_map(|exported| {
            let (source, exported_name) = exported.rsplit_once("::")?;
            let is_passed_on = exported_name == name || exported_name == "*";
            is_passed_on.then(|| self.file_defining(&format!("{source}::{name}")))?
        })
    }

    fn imports(&self, module: &str) -> BTreeSet<&str> {
        let used = self.0[module]
            .used
            .iter()
            .filter_map(|path| self.file_defining(path));
        used.filter(|other| *other != module).collect()
    }

    /// Returns the files that import themselves by way of others, and those that import them.
    fn files_in_cycles(&self) -> Vec<&str> {
        let mut left: BTreeMap<&str, BTreeSet<&str>> = self
            .0
            .keys()
            .map(|module| (module.as_str(), self.imports(module)))
            .collect();
        while let Some(leaf) = left
            .iter()
            .find(|(_, imports)| imports.iter().all(|other| !left.contains_key(other)))
        {
            let leaf = *leaf.0;
            left.remove(leaf);
        }
        left.into_keys().collect()
    }
}

#[test]
fn modules_import_only_what_they_may() {
    let rules: [(&str, &[&str], bool); 10] = [
        ("model", &[], true),
        ("claims", &["model"], false),
        ("read", &["model", "claims"], false),
        ("store", &["model"], false),
        ("assess", &["model"], true),
        ("select", &["model"], true),
        ("render", &["model", "select"], true),
        (
            "sampler",
            &["model", "claims", "read", "assess", "select", "store"],
            false,
        ),
        (
            "http",
            &["model", "read", "assess", "select", "render", "sampler"],
            false,
        ),
        (
            "cli",
            &[
                "model", "claims", "read", "assess", "select", "render", "sampler", "http", "store",
            ],
            false,
        ),
    ];
    let files = Crate::ours();
    for (module, file) in files.0.iter().filter(|(module, _)| *module != "crate") {
        let top = module.split("::").nth(1).unwrap();
        let (_, allowed, is_pure) = rules.iter().find(|rule| rule.0 == top).expect(top);
        let is_pure = *is_pure
            || is_within(module, "crate::read::nvml::session")
            || module == "crate::sampler::plan";
        for path in &file.used {
            if let Some(ours) = path.strip_prefix("crate::") {
                let imported = ours.split("::").next().unwrap();
                assert!(
                    imported == top || allowed.contains(&imported),
                    "{module} imports {path}"
                );
            }
            let uses_any = |modules: &[&str]| modules.iter().any(|other| is_within(path, other));
            assert!(
                top == "read" || !uses_any(&READERS_ONLY),
                "{module} uses {path}"
            );
            assert!(
                !is_pure || !uses_any(&INPUT_AND_OUTPUT),
                "{module} is to be pure, but uses {path}"
            );
        }
    }
}

#[test]
fn the_session_reads_no_clock() {
    let files = Crate::ours();
    let session = files
        .0
        .iter()
        .filter(|(module, _)| is_within(module, "crate::read::nvml::session"));
    let of_time: BTreeSet<&String> = session
        .flat_map(|(_, file)| &file.used)
        .filter(|path| is_within(path, "std::time"))
        .collect();
    assert_eq!(Vec::from_iter(of_time), ["std::time::Duration"]);
}

#[test]
fn no_files_import_each_other() {
    let files = Crate::ours();
    assert!(
        files
            .imports("crate::model::sample")
            .contains("crate::model::reading")
    );
    assert_eq!(files.files_in_cycles(), [""; 0]);
}

#[test]
fn a_cycle_is_seen_however_it_is_spelled() {
    let has_cycle = |code_of_b: &str| {
        let files = [
            ("crate", "mod m;"),
            ("crate::m", "mod a; mod b; pub use {a::*, b::B};"),
            ("crate::m::a", "use super::B; pub struct A;"),
            ("crate::m::b", &format!("pub struct B; {code_of_b}")),
        ];
        let files = files.map(|(module, code)| (module.to_owned(), File::parse(module, code)));
        !Crate(files.into()).files_in_cycles().is_empty()
    };
    for code in [
        "use super::A;",
        "use super::a;",
        "use crate::{m::{a::{self}}};",
        "fn f() { super::a::A::new(); }",
        "fn f(_: crate::m::A) {}",
    ] {
        assert!(has_cycle(code), "{code}");
    }
    assert!(!has_cycle("use std::fmt; fn f() { let a = 1; }"));
}
