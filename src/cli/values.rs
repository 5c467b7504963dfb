//! Parsers for the values of flags. Spaces around a value and its letter case do not matter.

use std::{ffi::OsStr, time::Duration};

use clap::{
    Arg, Command, ValueEnum,
    builder::{EnumValueParser, PossibleValue, TypedValueParser},
};

use crate::{model::ParseError, sampler::AccessibleTo};

#[derive(Clone)]
pub struct Choice<T: ValueEnum + Send + Sync + 'static>(EnumValueParser<T>);

pub fn choice<T: ValueEnum + Send + Sync + 'static>() -> Choice<T> {
    Choice(EnumValueParser::new())
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Choice<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        self.0.parse_ref(
            command,
            arg,
            value.to_string_lossy().trim().to_ascii_lowercase().as_ref(),
        )
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

pub fn count(text: &str) -> Result<u32, ParseError> {
    text.trim()
        .parse()
        .map_err(|_| ParseError::new(text, "a whole number from 0 up"))
}

pub fn pid(text: &str) -> Result<u32, ParseError> {
    count(text)
        .ok()
        .filter(|pid| (1..=i32::MAX as u32).contains(pid))
        .ok_or_else(|| ParseError::new(text, "a process id"))
}

pub fn duration(text: &str) -> Result<Duration, ParseError> {
    const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .ok()
        .filter(|duration| *duration <= YEAR);
    parsed.ok_or_else(|| {
        ParseError::new(
            text,
            "a duration of at most a year with a unit, such as 200ms, 30s or 15m",
        )
    })
}

pub fn positive_duration(text: &str) -> Result<Duration, ParseError> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| ParseError::new(text, "above zero"))
}

pub fn accessible_to(text: &str) -> Result<AccessibleTo, ParseError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "self" => Ok(AccessibleTo::Itself),
        "host" => Ok(AccessibleTo::Host),
        other => pid(other)
            .map(AccessibleTo::Process)
            .map_err(|_| ParseError::new(text, "self, host or a process id")),
    }
}
