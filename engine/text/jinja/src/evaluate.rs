//! Computes expressions.

use std::rc::Rc;

use crate::arguments::Arguments;
use crate::execute::Machine;
use crate::scope::Scope;
use crate::syntax::{Argument, Expression, Link};
use crate::value::{Shape, Value};
use crate::{Origin, Result, budget, filters, functions, invalid, methods, operators, predicates};

impl Machine {
    pub fn evaluate(&mut self, expression: &Expression, scope: &Rc<Scope>) -> Result<Value> {
        self.nested(|this| this.compute(expression, scope))
    }

    fn compute(&mut self, expression: &Expression, scope: &Rc<Scope>) -> Result<Value> {
        let mut evaluate = |expression| self.evaluate(expression, scope);
        match expression {
            Expression::None => Ok(Value::None),
            Expression::Bool(flag) => Ok(Value::Bool(*flag)),
            Expression::Int(number) => Ok(Value::Int(*number)),
            Expression::Float(number) => Ok(Value::Float(*number)),
            Expression::Str(text) => Value::string(text, Origin::Template),
            Expression::Variable(name) => Ok(scope.get(name)?.unwrap_or_else(|| functions::named(name))),
            Expression::List(items) => Value::list(items.iter().map(evaluate)),
            Expression::Tuple(items) => Value::sequence(Shape::Tuple, items.iter().map(evaluate)),
            Expression::Dict(pairs) => {
                let pairs = pairs.iter().map(|(key, value)| Ok((evaluate(key)?, evaluate(value)?)));
                Value::dict(pairs.collect::<Result<Vec<_>>>()?)
            }
            Expression::Conditional(parts) => {
                let (condition, value, otherwise) = &**parts;
                let chosen = if evaluate(condition)?.is_true() { Some(value) } else { otherwise.as_ref() };
                chosen.map_or(Ok(Value::Undefined), evaluate)
            }
            Expression::Chain(first, links) => {
                let first = evaluate(first)?;
                links.iter().try_fold(first, |value, link| self.follow(value, link, scope))
            }
            Expression::Block(body) => self.capture(body, &Scope::new(Some(scope))?).map(Value::from),
            Expression::Caller(code) => Ok(Value::Macro(code.clone(), self.keep(scope))),
        }
    }

    fn follow(&mut self, mut value: Value, link: &Link, scope: &Rc<Scope>) -> Result<Value> {
        budget::spend(1)?;
        match link {
            Link::Attribute(name) => operators::attribute(&value, name),
            Link::Item(key) => operators::item(&value, &self.evaluate(key, scope)?),
            Link::Slice(bounds) => {
                let [start, stop, step] = bounds.each_ref().map(|bound| self.evaluate(bound, scope));
                operators::slice(&value, [&start?, &stop?, &step?])
            }
            Link::Call(arguments) => {
                let arguments = self.arguments(arguments, scope)?;
                match value {
                    Value::Macro(code, home) => self.call_macro(&code, &home, arguments),
                    Value::Function(name) => functions::call(self, name, &arguments),
                    Value::Method(receiver, name) => methods::call(&receiver.items[0], name, &arguments),
                    _ => invalid(format!("{} cannot be called", value.kind())),
                }
            }
            Link::Filter(name, arguments) => filters::apply(name, &value, &self.arguments(arguments, scope)?),
            Link::Test(name, arguments) => {
                predicates::holds(name, &value, &self.arguments(arguments, scope)?).map(Value::Bool)
            }
            Link::Binary(operator, right) => {
                operators::binary(operator, &value, &self.evaluate(right, scope)?)
            }
            Link::Compare(others) => {
                for (operator, right) in others {
                    let right = self.evaluate(right, scope)?;
                    if !operators::compare(operator, &value, &right)? {
                        return Ok(Value::Bool(false));
                    }
                    value = right;
                }
                Ok(Value::Bool(true))
            }
            Link::And(right) if value.is_true() => self.evaluate(right, scope),
            Link::Or(right) if !value.is_true() => self.evaluate(right, scope),
            Link::And(_) | Link::Or(_) => Ok(value),
            Link::Not => Ok(Value::Bool(!value.is_true())),
            Link::Sign(sign) => operators::arithmetic("*", &value, &Value::Int(*sign)),
        }
    }

    fn arguments(&mut self, arguments: &[Argument], scope: &Rc<Scope>) -> Result<Arguments> {
        /// Arguments are not counted as memory, so there must be few.
        const MOST: usize = 256;
        let mut all = Arguments::default();
        for argument in arguments {
            match argument {
                Argument::Positional(value) => all.positional.push(self.evaluate(value, scope)?),
                Argument::Named(name, value) => all.named.push((name.clone(), self.evaluate(value, scope)?)),
                Argument::Items(list) => {
                    let list = self.evaluate(list, scope)?.iterate()?;
                    all.positional.extend(list.items.iter().take(MOST + 1).cloned());
                }
                Argument::Pairs(dict) => {
                    let Value::Dict(dict) = self.evaluate(dict, scope)? else {
                        return invalid("only a dictionary can follow **");
                    };
                    for (key, value) in dict.items.iter().take(MOST + 1) {
                        all.named.push((functions::name_of(key)?, value.clone()));
                    }
                }
            }
            if all.positional.len() + all.named.len() > MOST {
                return invalid(format!("a call has more than {MOST} arguments"));
            }
        }
        budget::spend(all.positional.len() + all.named.len()).map(|()| all)
    }
}
