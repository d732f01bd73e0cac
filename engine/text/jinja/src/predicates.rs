//! Jinja's tests, as in `value is defined`.

use crate::arguments::Arguments;
use crate::value::{Shape, Value};
use crate::{Result, invalid, methods, operators, print};

pub fn holds(name: &str, value: &Value, arguments: &Arguments) -> Result<bool> {
    use Value::*;
    let compare = |operator| operators::compare(operator, value, arguments.one()?);
    let leaves = |divisor: &Value, rest| operators::arithmetic("%", value, divisor)?.equals(&Int(rest));
    let has_case = |method| Ok(methods::of_string(&*print::string(value)?, method, arguments)?.is_true());
    Ok(match name {
        "defined" => !matches!(value, Undefined),
        "undefined" => matches!(value, Undefined),
        "none" => matches!(value, None),
        "boolean" => matches!(value, Bool(_)),
        "true" => matches!(value, Bool(true)),
        "false" => matches!(value, Bool(false)),
        "integer" => matches!(value, Int(_)),
        "float" => matches!(value, Float(_)),
        "number" => value.as_float().is_some(),
        "string" => matches!(value, Str(_)),
        "escaped" => matches!(value, Str(text) if text.markup),
        "mapping" => matches!(value, Dict(_)),
        "iterable" => matches!(value, Undefined | Str(_) | List(..) | Dict(_) | Loop(..)),
        "sequence" => matches!(value, Undefined | Str(_) | List(_, Shape::List | Shape::Tuple) | Dict(_)),
        "callable" => matches!(value, Undefined | Macro(..) | Function(_) | Method(..) | Loop(..)),
        "odd" => leaves(&Int(2), 1)?,
        "even" => leaves(&Int(2), 0)?,
        "divisibleby" => leaves(arguments.one()?, 0)?,
        "lower" => return has_case("islower"),
        "upper" => return has_case("isupper"),
        "sameas" => {
            std::mem::discriminant(value) == std::mem::discriminant(arguments.one()?) && compare("==")?
        }
        "==" | "eq" | "equalto" => compare("==")?,
        "!=" | "ne" => compare("!=")?,
        "<" | "lt" | "lessthan" => compare("<")?,
        "<=" | "le" => compare("<=")?,
        ">" | "gt" | "greaterthan" => compare(">")?,
        ">=" | "ge" => compare(">=")?,
        "in" => compare("in")?,
        _ => return invalid(format!("unknown test {name}")),
    })
}
