//! What backend authors rely on: the conformance suite, the extensions, and the check of whole models.

mod agreement;
mod conformance;
mod extensions;
mod panics;

use std::process::Command;
use std::{env, thread};

use plimsoll_backend_api::host::Plugin;

fn load(backend: &str) -> Plugin {
    Plugin::load(&env::current_exe().unwrap().with_file_name(format!("libplimsoll_backend_{backend}.so")))
        .unwrap()
}

/// The plugin that makes the mistake which its profile names.
fn faulty() -> Plugin {
    load("faulty")
}

/// The plugin, once a variable that it reads is set. Until then, this runs the calling test again with it set.
fn with(backend: &str, (variable, value): (&str, &str)) -> Option<Plugin> {
    if env::var(variable).as_deref() == Ok(value) {
        return Some(load(backend));
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]).env(variable, value);
    let report = String::from_utf8(test.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    None
}
