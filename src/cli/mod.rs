//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod bind;
mod binding;
mod choose;
mod command_line;
mod feature_file;
mod forget;
mod hosts;
mod job;
mod log;
mod output;
mod pick;
pub mod reference;
mod report;
mod retry;
mod run;
mod runtime;
mod serve;
mod settings_file;
mod setup;
mod start;
mod status;
mod terminal;
mod values;
mod waiting;
mod watch;

pub use start::main;
