//! A backend, with the variables that choose among its kernels.

use std::fmt;
use std::process::Command;

use crate::runner::own;

#[derive(Clone)]
pub struct Setup {
    pub backend: String,
    /// What sets it apart, in a step's name.
    label: String,
    variables: Vec<(&'static str, String)>,
}

impl Setup {
    pub fn new(backend: &str) -> Self {
        Self { backend: backend.into(), label: String::new(), variables: Vec::new() }
    }

    fn with(&self, label: &str, variable: &'static str, value: &str) -> Self {
        let mut changed = self.clone();
        changed.label += &format!(" {label} {value}");
        match changed.variables.iter_mut().find(|(name, _)| *name == variable) {
            Some((_, list)) => *list += &format!(",{value}"),
            None => changed.variables.push((variable, value.into())),
        }
        changed
    }

    pub fn without(&self, features: &str) -> Self {
        self.with("without", "PLIMSOLL_GPU_WITHOUT", features)
    }

    /// What an H100 can run of the kernels that other NVIDIA cards get.
    pub fn consumers(&self) -> [Self; 3] {
        let ptx = |target| self.with("from", "PLIMSOLL_CUDA_PTX", target);
        [self.without("wgmma"), ptx("compute_80"), ptx("compute_75")]
    }

    /// With the profile that a backend offered in place of its own.
    pub fn stepped_down(&self, profile: &str, feature: &str) -> Self {
        let mut changed = match self.backend.as_str() {
            "vulkan" => self.with("with", "PLIMSOLL_VULKAN_PROFILE", profile),
            _ => self.without(profile.rsplit(",no-").next().unwrap_or_default()),
        };
        changed.label = format!("{} without {feature}", self.label);
        changed
    }

    /// One of this program's jobs, which takes the backend as its first argument.
    pub fn job(&self, name: &str, arguments: &[&str]) -> Command {
        self.prepared(own("job", &[&[name, &self.backend], arguments].concat()))
    }

    /// `plimsoll bench`, with the whole model on the backend's card.
    pub fn bench(&self, model: &str, flags: &str) -> Command {
        let mut command = own("command", &["bench", model, "--backend", &self.backend, "-ngl", "all"]);
        command.args(flags.split_whitespace());
        self.prepared(command)
    }

    fn prepared(&self, mut command: Command) -> Command {
        command.envs(self.variables.iter().cloned());
        command
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.backend, self.label)
    }
}
