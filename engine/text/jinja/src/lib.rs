#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod arguments;
mod budget;
mod evaluate;
mod execute;
mod expression;
mod filters;
mod functions;
mod lexer;
mod methods;
mod operators;
mod parser;
mod predicates;
mod print;
mod scope;
mod strings;
mod syntax;
mod text;
mod value;

use std::thread;

/// Who wrote a byte, from the most trusted to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The template, or the program that runs it.
    Template,
    /// The model, in an earlier turn.
    Model,
    /// Anybody else.
    User,
}

/// The value of a variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Data {
    /// Any value, with one origin for all its strings and keys.
    Json(serde_json::Value, Origin),
    /// One string, made of parts.
    Text(Vec<(String, Origin)>),
    /// A list.
    List(Vec<Data>),
    /// A dictionary, whose keys are distinct and count as a user's.
    Map(Vec<(String, Data)>),
}

/// What one rendering may cost.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Operations. Copying or searching a long string counts as many.
    pub steps: u64,
    /// Bytes of strings and containers alive at once, with the variables and the output among them. Origins and
    /// spare capacity make the memory in use up to four times this.
    pub bytes: usize,
}

impl Limits {
    /// So many steps, and so many bytes.
    pub const fn new(steps: u64, bytes: usize) -> Self {
        Self { steps, bytes }
    }
}

/// The output of a template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendered {
    /// What it wrote.
    pub text: String,
    /// The origin of each byte of the text.
    pub origins: Vec<Origin>,
}

/// Why a template could not be parsed or rendered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum Error {
    #[error("syntax error on line {line}: {problem}")]
    Syntax { line: u32, problem: String },
    #[error("invalid operation on line {line}: {problem}")]
    Operation { line: u32, problem: String },
    /// The template called `raise_exception`.
    #[error("{0}")]
    Raised(String),
    #[error("it ran for more than {0} steps")]
    Steps(u64),
    #[error("it held more than {0} bytes")]
    Bytes(usize),
    #[error("it nests more than {0} deep")]
    Depth(usize),
    /// The thread that does the work could not run.
    #[error("it could not be run: {0}")]
    Thread(String),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// An invalid operation. The statement that it happens in fills in the line.
fn invalid<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Operation { line: 0, problem: problem.into() })
}

/// A parsed template. It can be shared between threads.
pub struct Template(Vec<syntax::Statement>);

impl std::fmt::Debug for Template {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Template").finish_non_exhaustive()
    }
}

impl Template {
    /// Parses `source`, in linear time.
    pub fn parse(source: &str) -> Result<Self> {
        on_own_thread(|| parser::parse(lexer::tokens(source)?).map(Self))
    }

    /// Runs the template. Of two variables with one name, the later counts.
    pub fn render(&self, variables: &[(String, Data)], limits: Limits) -> Result<Rendered> {
        on_own_thread(|| {
            budget::start(limits);
            execute::Machine::default().render(&self.0, variables)
        })
    }
}

/// Gives `work` a stack that is deep enough for the limits on nesting, whatever the caller's is. Only the pages
/// that are used become resident.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let running = thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, work);
        let running = running.map_err(|error| Error::Thread(error.to_string()))?;
        running.join().unwrap_or_else(|_| Err(Error::Thread("the interpreter panicked".into())))
    })
}
