#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod cases;
mod compare;
mod data;
mod guarded;
mod report;
mod rig;
mod sample;
mod script;
mod subject;

use plimsoll_backend_api::Result;
use plimsoll_backend_api::host::Plugin;

pub use report::{Outcome, Report};
use subject::{Stop, Subject};

/// What to check, and how hard.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The device's id; the plugin's first if absent.
    pub device: Option<String>,
    /// The profile to lower and open with; the device's own if absent.
    pub profile: Option<String>,
    /// Runs only the cases whose names contain one of these, in any case; all of them if empty.
    pub only: Vec<String>,
    /// Whether leaving a case to the CPU is a failure.
    pub complete: bool,
    /// Allows nothing for 16-bit arithmetic, for a backend that computes in `f32` and integers.
    pub strict: bool,
    /// Host threads; 2 if absent.
    pub threads: Option<u32>,
    /// Whether nothing else runs in this process. Its size then shows what a device that uses the host's memory takes.
    pub alone: bool,
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.only.is_empty() || self.only.iter().any(|text| name.contains(&text.to_lowercase()))
    }
}

/// The names of the cases that `options` selects, in the order in which they run.
pub fn case_names(options: &Options) -> Vec<String> {
    cases::all().into_iter().map(|case| case.name).filter(|name| options.selects(name)).collect()
}

/// Runs the suite. It is an error only if the device cannot be opened: the rest is in the report.
pub fn run(plugin: &Plugin, options: &Options) -> Result<Report> {
    run_with(plugin, options, &mut |_, _| ())
}

/// As [`run`], and tells `progress` of each case as it starts, and again with its outcome.
pub fn run_with(
    plugin: &Plugin,
    options: &Options,
    progress: &mut dyn FnMut(&str, Option<&Outcome>),
) -> Result<Report> {
    let cases = cases::all();
    let mut subject = Subject::open(plugin, options)?;
    let mut report = Report::new(subject.to_string(), cases.len());
    for case in cases.iter().filter(|case| options.selects(&case.name)) {
        progress(&case.name, None);
        let result = (case.check)(&mut subject);
        let outcome = match result.and(subject.clear().map_err(Stop::from)) {
            Ok(()) => Outcome::Passed,
            Err(Stop::Unsupported(why)) if !case.required => Outcome::Skipped(format!("optional: {why}")),
            Err(Stop::Unsupported(why)) if options.complete => Outcome::Failed(format!("unsupported: {why}")),
            Err(Stop::Unsupported(why)) => Outcome::LeftToCpu(why),
            Err(Stop::Moot(why)) => Outcome::Skipped(why),
            Err(Stop::Failed(why)) => Outcome::Failed(why),
        };
        progress(&case.name, Some(&outcome));
        report.submitted |= subject.submitted;
        let failed = matches!(outcome, Outcome::Failed(_));
        report.outcomes.push((case.name.clone(), outcome));
        if failed {
            // A failure may have put the device out of use, and must not spread to the next case.
            drop(subject);
            subject = match Subject::open(plugin, options) {
                Ok(subject) => subject,
                Err(error) => {
                    let why =
                        format!("the rest were not run, because the device does not open again: {error}");
                    report.outcomes.push(("device/reopening".into(), Outcome::Failed(why)));
                    break;
                }
            };
        }
    }
    Ok(report)
}
