//! Runs each step as a process with a time limit, so that a crash or a hang costs only that step.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::Fallible;

pub struct Runner {
    summary: File,
    log: File,
    /// Where a step's output goes while it runs.
    scratch: PathBuf,
    end: Instant,
    pub failures: u32,
}

/// This program again, as the `plimsoll` command or as one of its own jobs.
pub fn own(role: &str, arguments: &[&str]) -> Fallible<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(crate::ROLE, role).args(arguments);
    Ok(command)
}

/// `command` under a tool such as a profiler, if that is installed.
pub fn under(tool: &str, options: &str, command: &Command) -> Option<Command> {
    let folders =
        env::split_paths(&env::var_os("PATH")?).chain(["/usr/local/cuda/bin".into()]).collect::<Vec<_>>();
    let mut outer = Command::new(folders.iter().map(|folder| folder.join(tool)).find(|path| path.is_file())?);
    outer.args(options.split_whitespace()).arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Some(outer)
}

impl Runner {
    pub fn new(out: &Path, scratch: &Path, seconds: u64) -> Fallible<Self> {
        fs::create_dir_all(out)?;
        let (summary, log) = (File::create(out.join("summary.txt"))?, File::create(out.join("log.txt"))?);
        let end = Instant::now() + Duration::from_secs(seconds);
        Ok(Self { summary, log, scratch: scratch.into(), end, failures: 0 })
    }

    /// Prints a result, and keeps it in the summary.
    pub fn say(&mut self, verdict: &str, step: &str, text: &str) {
        self.failures += u32::from(verdict == "FAILED");
        let line = format!("{verdict:8}{step}: {}", text.chars().take(400).collect::<String>());
        println!("{line}");
        // The same is on the screen.
        let _ = writeln!(self.summary, "{line}");
    }

    pub fn has_time(&self) -> bool {
        Instant::now() < self.end
    }

    /// Returns what the command printed, or else why it failed. All of its output goes to the log.
    pub fn output(&mut self, step: &str, mut command: Command, seconds: u64) -> Fallible<String> {
        if !self.has_time() {
            return Err("there was no time left for it".into());
        }
        let (out, err, start) = (self.scratch.join("stdout"), self.scratch.join("stderr"), Instant::now());
        let mut child =
            command.stdin(Stdio::null()).stdout(File::create(&out)?).stderr(File::create(&err)?).spawn()?;
        let end = self.end.min(start + Duration::from_secs(seconds));
        while child.try_wait()?.is_none() && Instant::now() < end {
            thread::sleep(Duration::from_millis(20));
        }
        let status = child.try_wait()?;
        if status.is_none() {
            child.kill()?;
        }
        let [out, err] =
            [out, err].map(|path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned());
        let took = start.elapsed().as_secs_f64();
        writeln!(self.log, "==== {step} ({took:.1} s): {command:?}\n{out}{err}")?;
        let last = |text: &str| text.lines().last().unwrap_or_default().to_owned();
        for note in err.lines().filter(|line| line.contains("cannot be captured")).take(1) {
            self.say("note", step, note);
        }
        match status {
            Some(status) if status.success() => Ok(out),
            Some(status) if status.code().is_some() && !err.is_empty() => Err(last(&err).into()),
            Some(status) => Err(format!("{status}, after: {}", last(&out)).into()),
            None => Err(format!("it was stopped at {took:.0} s, after: {}", last(&out)).into()),
        }
    }

    /// Runs a command whose last line is its result, and says whether it passed.
    pub fn check(&mut self, step: &str, command: Command, seconds: u64) -> bool {
        match self.output(step, command, seconds) {
            Ok(text) => self.say("ok", step, text.lines().last().unwrap_or_default()),
            Err(error) => {
                self.say("FAILED", step, &error.to_string());
                return false;
            }
        }
        true
    }
}
