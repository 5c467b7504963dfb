//! The error for text that is not the kind of value that was asked for.

/// Keeps a long input from filling the message.
const MAX_QUOTED_CHARACTERS: usize = 80;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{found:?} is not {expected}")]
pub struct ParseError {
    found: String,
    expected: &'static str,
}

impl ParseError {
    /// `expected` completes the sentence "… is not", as in "a process id".
    pub fn new(found: &str, expected: &'static str) -> Self {
        Self {
            found: found.chars().take(MAX_QUOTED_CHARACTERS).collect(),
            expected,
        }
    }
}
