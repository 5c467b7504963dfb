//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod binding;
mod choose;
mod feature_file;
mod forget;
mod log;
mod output;
mod pick;
pub mod reference;
mod report;
mod run;
mod runtime;
mod serve;
mod settings_file;
mod setup;
mod start;
mod values;
mod waiting;

pub use start::main;
