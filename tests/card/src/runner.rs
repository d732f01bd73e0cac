//! Runs each step as a process with a time limit, so that a crash or a hang costs only that step.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use crate::Fallible;

pub struct Runner {
    summary: File,
    log: File,
    start: Instant,
    end: Instant,
    failures: AtomicU32,
}

/// This program again, as the `plimsoll` command or as one of its own jobs.
pub fn own(role: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env::current_exe().expect("this program is a file"));
    command.env(crate::ROLE, role).args(arguments);
    command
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

/// Does `work` on every item, on all of the cores.
pub fn in_parallel<T: Send>(items: impl IntoIterator<Item = T, IntoIter: Send>, work: impl Fn(T) + Sync) {
    let items = Mutex::new(items.into_iter());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| iter::from_fn(|| items.lock().ok()?.next()).for_each(&work));
        }
    });
}

fn text_of(mut file: File) -> Fallible<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn last_line(text: &str) -> &str {
    text.lines().last().unwrap_or_default()
}

impl Runner {
    pub fn new(out: &Path, seconds: u64) -> Fallible<Self> {
        fs::create_dir_all(out)?;
        let summary = File::create(out.join("summary.txt"))?;
        let log = File::create(out.join("log.txt"))?;
        let start = Instant::now();
        Ok(Self {
            summary,
            log,
            start,
            end: start + Duration::from_secs(seconds),
            failures: AtomicU32::new(0),
        })
    }

    pub fn failures(&self) -> u32 {
        self.failures.load(Ordering::Relaxed)
    }

    /// Prints a result, and keeps it in the summary.
    pub fn say(&self, verdict: &str, step: &str, text: &str) {
        self.failures.fetch_add((verdict == "FAILED").into(), Ordering::Relaxed);
        let line = format!("{:3} s  {verdict:8}{step}: {text:.400}\n", self.start.elapsed().as_secs());
        print!("{line}");
        // The same is on the screen.
        let _ = (&self.summary).write_all(line.as_bytes());
    }

    /// Says how a step ended, and returns whether it passed.
    pub fn conclude(&self, step: &str, outcome: Fallible<String>) -> bool {
        match &outcome {
            Ok(text) => self.say("ok", step, last_line(text)),
            Err(error) => self.say("FAILED", step, &error.to_string()),
        }
        outcome.is_ok()
    }

    pub fn has_time(&self) -> bool {
        Instant::now() < self.end
    }

    /// Returns what the command printed, or else why it failed. All of its output goes to the log.
    pub fn output(&self, step: &str, mut command: Command, seconds: u64) -> Fallible<String> {
        if !self.has_time() {
            return Err("there was no time left for it".into());
        }
        let [out, err] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let start = Instant::now();
        let mut child =
            command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(err.try_clone()?).spawn()?;
        let end = self.end.min(start + Duration::from_secs(seconds));
        while child.try_wait()?.is_none() && Instant::now() < end {
            thread::sleep(Duration::from_millis(20));
        }
        let status = child.try_wait()?;
        if status.is_none() {
            child.kill()?;
        }
        let [out, err] = [text_of(out)?, text_of(err)?];
        let took = start.elapsed().as_secs_f64();
        (&self.log).write_all(format!("==== {step} ({took:.1} s): {command:?}\n{out}{err}\n").as_bytes())?;
        for note in err.lines().filter(|line| line.contains("runs without")).take(1) {
            self.say("note", step, note);
        }
        match status {
            Some(status) if status.success() => Ok(out),
            Some(status) if status.code().is_some() && !err.is_empty() => Err(last_line(&err).into()),
            Some(status) => Err(format!("{status}, after: {}", last_line(&out)).into()),
            None => Err(format!("it was stopped at {took:.0} s, after: {}", last_line(&out)).into()),
        }
    }

    /// Runs a command whose last line is its result, and says whether it passed.
    pub fn check(&self, step: &str, command: Command, seconds: u64) -> bool {
        self.conclude(step, self.output(step, command, seconds))
    }
}
