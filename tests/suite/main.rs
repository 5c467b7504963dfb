//! One test program, so that it is linked once. Most tests drive the real binary; see `docs/development.md`.

mod api;
mod architecture;
mod captures;
mod claims;
mod commands;
mod driver_faults;
mod generated_docs;
mod gpu_faults;
mod host;
mod kubelet;
mod links;
mod load;
mod logging;
mod owners;
mod parsers;
mod rules;
mod run;
mod selection;
mod service;
mod sessions;
mod soak;
mod support;
mod verdicts;
mod visibility;
mod web_security;
