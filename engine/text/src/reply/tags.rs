//! The families that write `<invoke name="f"><parameter name="a">1</parameter></invoke>`, each with a prefix in every tag.

/// One family's tags. Those that have a name stop where it begins.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    /// What comes before all the calls, and the same with its line break.
    pub open: [&'static str; 1],
    pub opening: &'static str,
    pub invoke: &'static str,
    pub parameter: &'static str,
    /// What ends a parameter, a call, and all the calls.
    pub ends: [&'static str; 3],
    /// The last two, with a line break before each.
    pub after: &'static str,
    pub closing: &'static str,
}

macro_rules! tags {
    ($outer:literal, $prefix:literal) => {
        Tags {
            open: [concat!("<", $outer, ">")],
            opening: concat!("<", $outer, ">\n"),
            invoke: concat!("<", $prefix, "invoke name=\""),
            parameter: concat!("<", $prefix, "parameter name=\""),
            ends: [
                concat!("</", $prefix, "parameter>"),
                concat!("</", $prefix, "invoke>"),
                concat!("</", $outer, ">"),
            ],
            after: concat!("\n</", $prefix, "invoke>"),
            closing: concat!("\n</", $outer, ">"),
        }
    };
}

pub const MINIMAX: &Tags = &tags!("minimax:tool_call", "");
pub const DEEPSEEK_32: &Tags = &tags!("｜DSML｜function_calls", "｜DSML｜");
pub const DEEPSEEK_4: &Tags = &tags!("｜DSML｜tool_calls", "｜DSML｜");
pub const DEEPSEEK_41: &Tags = &tags!("｜DSML｜ calls", "｜DSML｜ ");
pub const MUSE: &Tags = &tags!("atem:function_calls", "atem:");
