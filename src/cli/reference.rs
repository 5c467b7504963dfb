//! Completions, the man page and the flag reference, from the definition in `args`.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Roff, roman},
};

use super::args::{COMMON, Cli};

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "topo-exporter", &mut script);
    // clap_complete spells a hyphenated name in two ways for bash, and then completes nothing after a subcommand.
    String::from_utf8_lossy(&script).replace("topo__subcmd__exporter", "topo__exporter")
}

/// A title, a sentence and flags: for each subcommand its own, and then those that all share.
fn sections() -> Vec<(String, String, Vec<Arg>)> {
    let cli = Cli::command();
    let flags = |command: &Command, common: bool| {
        command
            .get_arguments()
            .filter(|arg| (arg.get_help_heading() == Some(COMMON)) == common)
            .cloned()
            .collect()
    };
    let about = |command: &Command| format!("{}.", command.get_about().unwrap_or_default());
    let own = cli.get_subcommands().map(|command| {
        (
            command.get_name().into(),
            about(command),
            flags(command, false),
        )
    });
    let shared = "These follow the name of any subcommand that reads the machine.";
    own.chain([(COMMON.into(), shared.into(), flags(&cli, true))])
        .collect()
}

pub fn man_page() -> std::io::Result<String> {
    let mut page = Vec::new();
    let cli = Cli::command();
    let man = Man::new(cli.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    let mut lead = Roff::new();
    lead.control("SH", ["SYNOPSIS"])
        .text([roman("topo-exporter [SUBCOMMAND] [FLAGS]")]);
    lead.control("SH", ["DESCRIPTION"])
        .text([roman(cli.get_after_help().unwrap_or_default().to_string())])
        .to_writer(&mut page)?;
    for (title, about, flags) in sections() {
        Roff::new()
            .control("SH", [title.to_uppercase().as_str()])
            .text([roman(about)])
            .to_writer(&mut page)?;
        let flags = flags
            .into_iter()
            .map(|arg| arg.help_heading(None).hide_env_values(true));
        let mut options = Vec::new();
        Man::new(Command::new("").disable_help_flag(true).args(flags))
            .render_options_section(&mut options)?;
        // The flags go under our heading, not under one of their own.
        page.extend(
            options
                .split_inclusive(|byte| *byte == b'\n')
                .filter(|line| !line.starts_with(b".SH"))
                .flatten(),
        );
    }
    Ok(String::from_utf8_lossy(&page).into())
}

/// The text of `docs/flags.md`.
pub fn flags() -> String {
    let mut page = String::from(
        "# Subcommands and flags\n\n<!-- Generated from src/cli/args.rs by `make docs`. -->\n\n",
    );
    let _ = writeln!(
        page,
        "{}\nA flag overrides its variable.",
        Cli::command().get_after_help().unwrap_or_default()
    );
    for (title, about, flags) in sections() {
        let _ = write!(page, "\n## {title}\n\n{about}\n");
        if !flags.is_empty() {
            page.push_str("\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n");
        }
        flags.iter().for_each(|arg| page.push_str(&row(arg)));
    }
    page
}

fn row(arg: &Arg) -> String {
    let code = |text: &str| {
        if text.is_empty() {
            String::new()
        } else {
            format!("`{text}`")
        }
    };
    let value = arg
        .get_value_names()
        .and_then(|names| names.first())
        .map(ToString::to_string)
        .unwrap_or_default();
    let takes_value = arg.get_action().takes_values();
    let name = match arg.get_long() {
        Some(long) if takes_value => format!("--{long}={value}"),
        Some(long) => format!("--{long}"),
        None => value,
    };
    let choices: Vec<String> = arg
        .get_possible_values()
        .iter()
        .filter(|_| takes_value)
        .map(|value| code(value.get_name()))
        .collect();
    let choices = if choices.is_empty() {
        String::new()
    } else {
        format!(". Values: {}", choices.join(", "))
    };
    let variable = code(&arg.get_env().unwrap_or_default().to_string_lossy());
    let default = code(
        &arg.get_default_values()
            .first()
            .map(|value| value.to_string_lossy())
            .unwrap_or_default(),
    );
    format!(
        "| {} | {variable} | {default} | {}{choices} |\n",
        code(&name),
        arg.get_help().unwrap_or_default()
    )
}
