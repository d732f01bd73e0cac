//! A parsed template.

use std::sync::Arc;

pub type Name = Arc<str>;

pub struct Statement {
    pub line: u32,
    pub action: Action,
}

pub enum Action {
    Text(String),
    Print(Expression),
    /// Conditions with their branches, and the branch for when none holds.
    If(Vec<(Expression, Vec<Statement>)>, Vec<Statement>),
    For(Box<For>),
    Set(Target, Expression),
    Macro(Arc<Macro>),
    /// A scope, with the variables that it starts with.
    With(Vec<(Target, Expression)>, Vec<Statement>),
    Break,
    Continue,
}

pub struct For {
    pub target: Target,
    pub items: Expression,
    pub condition: Option<Expression>,
    pub body: Vec<Statement>,
    pub otherwise: Vec<Statement>,
}

pub struct Macro {
    pub name: Name,
    /// Each with its default.
    pub parameters: Vec<(Name, Option<Expression>)>,
    pub body: Vec<Statement>,
}

pub enum Target {
    Variable(Name),
    /// A namespace, and one of its attributes.
    Attribute(Name, Name),
    Tuple(Vec<Target>),
}

pub enum Expression {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(String),
    Variable(Name),
    List(Vec<Expression>),
    Tuple(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    /// The condition, the value if it holds, and the value if not.
    Conditional(Box<(Expression, Expression, Option<Expression>)>),
    /// A value, and what is done to it from left to right. A long chain so needs no recursion.
    Chain(Box<Expression>, Vec<Link>),
    /// What a block writes.
    Block(Vec<Statement>),
    /// The body of a `call` block.
    Caller(Arc<Macro>),
}

pub enum Link {
    Attribute(Name),
    Item(Expression),
    /// Start, stop and step.
    Slice(Box<[Expression; 3]>),
    Call(Vec<Argument>),
    Filter(Name, Vec<Argument>),
    Test(Name, Vec<Argument>),
    /// An arithmetic operator or `~`, as it is spelled.
    Binary(&'static str, Expression),
    /// Comparisons, each with the operand before it, as in `a < b < c`.
    Compare(Vec<(&'static str, Expression)>),
    And(Expression),
    Or(Expression),
    Not,
    /// Multiplies by 1 or -1.
    Sign(i128),
}

pub enum Argument {
    Positional(Expression),
    Named(Name, Expression),
    /// `*list`
    Items(Expression),
    /// `**dictionary`
    Pairs(Expression),
}

impl Expression {
    pub fn then(self, link: Link) -> Self {
        match self {
            Self::Chain(first, mut links) => {
                links.push(link);
                Self::Chain(first, links)
            }
            first => Self::Chain(Box::new(first), vec![link]),
        }
    }
}
