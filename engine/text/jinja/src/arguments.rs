//! The arguments of a call, and how they meet parameters.

use crate::syntax::Name;
use crate::value::Value;
use crate::{Result, invalid};

/// What a function, filter or method is called with.
#[derive(Clone, Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<(Name, Value)>,
}

impl Arguments {
    /// The argument for each of these parameters, by position or by name.
    pub fn bind<const N: usize>(&self, names: [&str; N]) -> Result<[Option<&Value>; N]> {
        if self.positional.len() > N {
            return invalid(format!("expected at most {N} arguments, found {}", self.positional.len()));
        }
        let mut bound = std::array::from_fn(|at| self.positional.get(at));
        for (name, value) in &self.named {
            match names.iter().position(|known| **known == **name) {
                Some(at) if bound[at].is_none() => bound[at] = Some(value),
                _ => return invalid(format!("unexpected argument {name}")),
            }
        }
        Ok(bound)
    }

    /// The only argument.
    pub fn one(&self) -> Result<&Value> {
        required(self.bind([""])?[0])
    }
}

pub fn required(argument: Option<&Value>) -> Result<&Value> {
    argument.map_or_else(|| invalid("an argument is missing"), Ok)
}

/// An argument that was given, and not as `None`.
pub fn given(argument: Option<&Value>) -> Option<&Value> {
    argument.filter(|value| !matches!(value, Value::None))
}

pub fn flag(argument: Option<&Value>) -> bool {
    argument.is_some_and(Value::is_true)
}
