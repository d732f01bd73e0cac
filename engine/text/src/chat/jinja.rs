//! Jinja, set up as transformers sets it up, with limits on what one rendering may cost.

use std::error::Error as _;
use std::{io, thread};

use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::python;
use crate::{Error, limits};

const NAME: &str = "chat";
const STACK_PER_BYTE: usize = 4096;

/// The message of `raise_exception`, carried out of the template as an error's source.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_fuel(Some(limits::RENDER_STEPS));
    environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
        Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
    });
    python::install(&mut environment);

    // Jinja reads every kind of line ending as "\n", inside string literals too.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let source = without_generation_tags(&source);

    // The compiler recurses once for each link of a chain such as `a + b + c`, without a limit. So it gets
    // a stack in proportion to the source, of which an ordinary template touches only the first pages.
    let compiler = thread::Builder::new().stack_size((1 << 20) + source.len() * STACK_PER_BYTE);
    let job = move || environment.add_template_owned(NAME, source).map(|()| environment).map_err(explain);
    let running =
        compiler.spawn(job).map_err(|error| Error::Template(format!("cannot compile it: {error}")))?;
    running.join().unwrap_or_else(|_| Err(Error::Template("it cannot be compiled".into())))
}

pub fn render(environment: &Environment<'_>, variables: Value) -> Result<String, Error> {
    let mut output = Bounded(Vec::new());
    let template = environment.get_template(NAME).map_err(explain)?;
    template.render_captured_to(variables, &mut output).map_err(explain)?;
    String::from_utf8(output.0).map_err(|error| Error::Template(error.to_string()))
}

/// Turns `{% generation %}` blocks into `with` blocks. They mark text for training, and when rendered they
/// only open a scope.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut out = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        out += "{%";
        match tag {
            Some("generation" | "endgeneration") => out += &part.replacen("generation", "with", 1),
            _ => out += part,
        }
    }
    out
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
        return Error::Refused(one_line(message));
    }
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => format!("it ran for more than {} steps", limits::RENDER_STEPS),
        ErrorKind::WriteFailure => format!("it wrote more than {} bytes", limits::RENDER_BYTES),
        kind => {
            let line = error.line().map(|line| format!(" on line {line}")).unwrap_or_default();
            let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
            one_line(&format!("{kind}{line}{detail}"))
        }
    })
}

/// Makes text that a template chose short, and safe on a terminal.
fn one_line(text: &str) -> String {
    const SHOWN: usize = 400;
    let shown = &text[..text.floor_char_boundary(SHOWN)];
    shown.replace(char::is_control, " ") + if shown.len() < text.len() { "…" } else { "" }
}

/// A buffer that refuses to grow past the limit.
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > limits::RENDER_BYTES - self.0.len() {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
