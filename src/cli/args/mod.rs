//! The one definition of the command line. Help, completions, the man page and `docs/flags.md` come
//! from it.

mod choices;
mod common;
mod subcommands;

pub use {choices::*, common::*, subcommands::*};
