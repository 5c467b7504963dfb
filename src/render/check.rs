//! The problems of a health check, in words.

use super::text::{count, plain};
use crate::model::Problem;

/// Returns a line for each problem.
pub fn render(problems: &[Problem]) -> String {
    problems
        .iter()
        .map(|problem| plain(&sentence(problem)) + "\n")
        .collect()
}

fn sentence(problem: &Problem) -> String {
    match problem {
        Problem::Gpu { label, verdict } => format!("{label} is {verdict}"),
        Problem::UnidentifiedGpus(number) => {
            format!(
                "the driver lists {} that it cannot identify",
                count(*number, "failing GPU")
            )
        }
        Problem::MissingGpus { expected, present } => format!(
            "{} expected, but {present} present",
            count(*expected, "GPU")
        ),
        Problem::Driver {
            status,
            cause: Some(cause),
        } => format!("NVML does not work ({status}): {cause}"),
        Problem::Driver {
            status,
            cause: None,
        } => format!("NVML does not work ({status})"),
        Problem::Bus(cause) => format!("the PCI bus cannot be read: {cause}"),
    }
}
