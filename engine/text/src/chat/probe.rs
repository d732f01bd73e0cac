//! Finds a template's capabilities by rendering small conversations.
//!
//! A workaround is adopted only if a conversation goes wrong without it and right with it.

use plimsoll_jinja::{Limits, Rendered};
use serde_json::{Map, Value, json};

use super::Compiled;
use super::capabilities::{Capabilities, Reasoning, System, ToolPlacement};
use super::request::{Request, Turn};

const LIMITS: Limits = Limits::new(200_000, 4 << 20);

/// The turns that `pattern` spells with a letter each. Each has words of its own, which [`word`] gives.
///
/// `s`ystem, `d`eveloper, `u`ser, `a`nswer, `e`mpty answer, `c`all, `r`esult; `p` is a call with a preamble, and `2`
/// two calls. In capitals, an assistant's turn has reasoning too.
fn turns(pattern: &str) -> Vec<Turn> {
    let mut calls = 0..;
    let mut results = 0..;
    let turn = |(at, letter): (usize, char)| {
        let kind = letter.to_ascii_lowercase();
        let role = match kind {
            's' => "system",
            'd' => "developer",
            'u' => "user",
            'r' => "tool",
            _ => "assistant",
        };
        let mut turn = Turn::new(role, if "ec2".contains(kind) { String::new() } else { word(at) }.into());
        for number in calls.by_ref().take(usize::from("cp2".contains(kind)) + usize::from(kind == '2')) {
            let arguments = json!({"probe_key": format!("probe_value{number}")});
            let mut call = tool(json!({"name": "probe_tool", "arguments": arguments}));
            call["id"] = format!("probe_call_id{number}").into();
            turn.calls.push(call);
        }
        for number in results.by_ref().take(usize::from(kind == 'r')) {
            turn.others.insert("tool_call_id".into(), format!("probe_call_id{number}").into());
        }
        if letter != kind {
            turn.others.extend(["reasoning_content", "thinking"].map(|key| (key.into(), THOUGHT.into())));
        }
        turn
    };
    pattern.chars().enumerate().map(turn).collect()
}

const THOUGHT: &str = "probe_thought";

fn word(at: usize) -> String {
    format!("probe_word{at}")
}

fn tool(function: Value) -> Value {
    json!({"type": "function", "function": function})
}

/// What follows the words of the turn `at` this place.
fn after(text: &str, at: usize) -> Option<&str> {
    text.rsplit_once(&word(at)).map(|(_, rest)| rest)
}

/// What the template writes after an answer that ends the conversation.
pub(super) fn closing(compiled: &Compiled) -> String {
    let request = Request { add_generation_prompt: false, ..Request::of(turns("ua")) };
    let text = compiled.run(&request, &Capabilities::TAKES_ALL, LIMITS).map(|rendered| rendered.text);
    after(&text.unwrap_or_default(), 1).unwrap_or_default().into()
}

/// What `add_generation_prompt` adds after a question.
pub(super) fn generation_prompt(compiled: &Compiled, kwargs: &Map<String, Value>) -> Rendered {
    let renderings = [false, true].map(|add_generation_prompt| {
        let request = Request { add_generation_prompt, kwargs: kwargs.clone(), ..Request::of(turns("u")) };
        compiled.run(&request, &Capabilities::TAKES_ALL, LIMITS)
    });
    match renderings {
        [Ok(without), Ok(mut with)] if with.text.starts_with(&without.text) => {
            let start = without.text.len();
            Rendered { text: with.text.split_off(start), origins: with.origins.split_off(start) }
        }
        _ => Rendered { text: String::new(), origins: Vec::new() },
    }
}

pub(super) fn observe(compiled: &Compiled, with_tools: bool) -> Capabilities {
    let caps = Capabilities { takes_developer: compiled.knows_developer, ..Capabilities::TAKES_ALL };
    let mut probe = Probe { compiled, tools: Vec::new(), caps };
    probe.work_around(|caps| caps.needs_parts = true, |probe| probe.takes("u"));
    if with_tools {
        probe.observe_tool_placement();
        probe.observe_calls();
    }
    probe.observe_turns();
    probe.observe_instructions();
    if with_tools {
        probe.observe_exchanges();
        probe.observe_preambles();
    }
    probe.observe_content(with_tools);
    probe.caps
}

#[derive(Clone)]
struct Probe<'a> {
    compiled: &'a Compiled,
    tools: Vec<Value>,
    /// Those found so far.
    caps: Capabilities,
}

impl Probe<'_> {
    fn render(&self, turns: Vec<Turn>) -> Option<String> {
        let request = Request { tools: self.tools.clone(), ..Request::of(turns) };
        self.compiled.run(&request, &self.caps, LIMITS).ok().map(|rendered| rendered.text)
    }

    /// What the template writes, or nothing if it fails.
    fn text(&self, pattern: &str) -> String {
        self.render(turns(pattern)).unwrap_or_default()
    }

    /// Whether the words of every turn are written, in order.
    fn takes(&self, pattern: &str) -> bool {
        let turns = turns(pattern);
        let Some(text) = self.render(turns.clone()) else { return false };
        let mut words = turns.iter().filter_map(|turn| turn.content.as_str());
        words.try_fold(&*text, |rest, word| rest.split_once(word).map(|(_, rest)| rest)).is_some()
    }

    /// Makes the `change` if the `test` passes only with it.
    fn work_around(&mut self, change: impl Fn(&mut Capabilities), test: impl Fn(&Self) -> bool) {
        let mut changed = self.clone();
        change(&mut changed.caps);
        if !test(self) && test(&changed) {
            self.caps = changed.caps;
        }
    }

    /// Makes the `change` if the template takes all of `patterns` only with it.
    fn work_around_order(&mut self, patterns: &[&str], change: impl Fn(&mut Capabilities)) {
        self.work_around(change, |probe| patterns.iter().all(|pattern| probe.takes(pattern)));
    }

    fn observe_tool_placement(&mut self) {
        let properties = json!({"probe_key": {"type": "string", "description": "A key."}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["probe_key"]});
        self.tools =
            vec![tool(json!({"name": "probe_tool", "description": "A tool.", "parameters": parameters}))];
        for tool_placement in
            [ToolPlacement::SystemKey, ToolPlacement::Described("system"), ToolPlacement::Described("user")]
        {
            if !self.text("u").contains("probe_tool") {
                self.caps.tool_placement = tool_placement;
            }
        }
        let bare = Self { tools: vec![tool(json!({"name": "probe_tool"}))], ..self.clone() };
        self.caps.needs_whole_tools = bare.render(turns("u")).is_none();
        let open =
            vec![tool(json!({"name": "probe_tool", "parameters": {"properties": {"probe_key": true}}}))];
        let lists_any =
            |probe: &Self| Self { tools: open.clone(), ..probe.clone() }.text("u").contains("probe_key");
        self.work_around(|caps| caps.needs_simple_schemas = true, lists_any);
    }

    fn observe_calls(&mut self) {
        let usual = self.caps;
        let mut variants = [(false, false), (true, false), (false, true), (true, true)].into_iter();
        let writes = variants.any(|(ids, strings)| {
            self.caps = Capabilities { needs_short_ids: ids, needs_string_arguments: strings, ..usual };
            // Nemotron Nano 2 leaves a last message of the assistant's out.
            let text = self.text("uc") + &self.text("ucr");
            text.contains("probe_value") && !text.contains("{'probe_key'")
        });
        if !writes {
            self.caps = Capabilities { writes_calls: false, ..usual };
        }
        let writes_results = |probe: &Self| probe.text("ucr").contains(&word(2));
        self.work_around(|caps| caps.needs_result_names = true, writes_results);
        self.caps.writes_results = writes_results(self);
    }

    fn observe_turns(&mut self) {
        self.work_around_order(&["uu"], |caps| caps.takes_two_questions = false);
        self.work_around_order(&["uaau"], |caps| caps.takes_two_answers = false);
        self.work_around_order(&["ueu"], |caps| caps.takes_empty_answer = false);
        self.work_around_order(&["au"], |caps| caps.takes_answer_first = false);
        // Such a template asks for an answer by how it ends a question.
        if generation_prompt(self.compiled, &Map::new()).text.is_empty() {
            let ending = after(&self.text("u"), 0).map(String::from);
            let asks =
                |probe: &Self| ending.as_ref().is_some_and(|ending| probe.text("ua").ends_with(ending));
            self.work_around(|caps| caps.takes_answer_last = false, asks);
        }
    }

    fn observe_instructions(&mut self) {
        let opens = |pattern| move |probe: &Self| probe.text(pattern).contains(&word(0));
        self.work_around(|caps| caps.system = System::Never, opens("su"));
        self.work_around(|caps| caps.takes_developer = false, opens("du"));
        if self.caps.system == System::Always {
            self.work_around(|caps| caps.system = System::BeforeLastQuestion, opens("sucr"));
        }
        let asks = |probe: &Self| {
            let text = probe.text("s");
            after(&text, 0).is_some_and(|rest| !rest.is_empty())
                && (probe.tools.is_empty() || text.contains("probe_tool"))
        };
        self.work_around(|caps| caps.takes_instructions_alone = false, asks);
        self.work_around_order(&["ssu", "sdu", "dsu"], |caps| caps.takes_several_instructions = false);
        // An opening message may move, which says nothing about a later one.
        let stays = |probe: &Self, role: &str| {
            let is_after = |pattern: &str, at| {
                after(&probe.text(&pattern.replace('_', role)), at)
                    .is_some_and(|rest| rest.contains(&word(at + 1)))
            };
            probe.takes(&format!("ua{role}u")) && is_after("sua_u", 2) && is_after("u_", 0)
        };
        self.work_around(|caps| caps.takes_later_system = false, |probe| stays(probe, "s"));
        if self.caps.takes_developer {
            self.work_around(|caps| caps.takes_later_developer = false, |probe| stays(probe, "d"));
        }
    }

    fn observe_exchanges(&mut self) {
        self.work_around_order(&["ucru"], |caps| caps.takes_question_after_result = false);
        self.work_around_order(&["uar"], |caps| caps.takes_lone_result = false);
        let writes_both = |probe: &Self| {
            let text = probe.text("u2rr");
            ["probe_value0", "probe_value1", &word(2), &word(3)].iter().all(|part| text.contains(part))
        };
        self.work_around(|caps| caps.takes_several_calls = false, writes_both);
    }

    fn observe_preambles(&mut self) {
        if !self.caps.writes_calls {
            return;
        }
        let keeps = |probe: &Self, pattern: &str| {
            let text = probe.text(pattern);
            text.contains(&word(pattern.find(['p', 'P']).unwrap_or(0))) && text.contains("probe_value0")
        };
        let closing = closing(self.compiled);
        // Gemma 4 writes the preamble after the results and ends the turn, and then goes on without beginning another.
        let ends_turn = |pattern| {
            let text = self.text(pattern);
            let rest = after(&text, 2).and_then(|rest| after(rest, 1));
            !closing.is_empty() && rest.is_some_and(|rest| rest.starts_with(&closing))
        };
        let [before_call, before_answer] =
            ["uprcr", "uprau"].map(|pattern| keeps(self, pattern) && !ends_turn(pattern));
        let mut aside = self.clone();
        aside.caps.keeps_preamble = [false; 3];
        self.caps = Capabilities {
            keeps_preamble: [keeps(self, "upr"), before_call, before_answer],
            keeps_preamble_with_reasoning: keeps(self, "uPr"),
            has_place_for_preamble: keeps(&aside, "upr"),
            ..self.caps
        };
        // DeepSeek V3 writes only a conversation's first calls whole.
        self.work_around(|caps| caps.writes_calls = false, |probe| keeps(probe, "ucrpr"));
    }

    fn observe_content(&mut self, with_tools: bool) {
        let thinks = |probe: &Self| {
            let text = probe.text(if with_tools { "uCr" } else { "uAu" });
            // A list of parts that is printed whole has the key in quotes before the words.
            text.split_once(THOUGHT).is_some_and(|(before, _)| {
                !before.trim_end_matches(['\'', '"', ':', ' ']).ends_with("thinking")
            })
        };
        for reasoning in [Reasoning::Key("reasoning"), Reasoning::Part] {
            self.work_around(|caps| caps.reasoning = reasoning, thinks);
        }

        // The definitions would be in the way where they are added to the content.
        let plain = Self {
            caps: Capabilities { tool_placement: ToolPlacement::Variable, ..self.caps },
            ..self.clone()
        };
        // Whether the turn `at` this place can have `content`: all is `written`, and no more is `misprinted`.
        let takes = |pattern: &str, at: usize, content: &Value, written: &[&str], misprinted: &[&str]| {
            let mut changed = turns(pattern);
            changed[at].content = content.clone();
            let before = plain.text(pattern);
            let after = plain.render(changed).unwrap_or_default();
            written.iter().all(|text| after.contains(text))
                && misprinted.iter().all(|text| after.matches(text).count() <= before.matches(text).count())
        };
        let parts = json!([{"type": "text", "text": "probe_one"}, {"type": "text", "text": "probe_two"}]);
        self.caps.takes_no_content =
            with_tools && takes("ucr", 1, &Value::Null, &["probe_value"], &["None", "null"]);
        self.caps.takes_parts = [("su", 0), ("u", 0), ("uau", 1), ("ucr", 2)]
            .map(|(pattern, at)| takes(pattern, at, &parts, &["probe_one", "probe_two"], &["text"]));
    }
}
