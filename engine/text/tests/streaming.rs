//! Calls that are sent while they are written, cut off, or made to a custom tool.

use plimsoll_fixtures::text::templates::*;
use plimsoll_text::{Chat, Event, InputFormat, Options, Reply, ReplyParser, Tool, ToolCall};
use serde_json::{Value, json};

/// For each format, what its model writes around the text of `find`'s or `edit`'s one argument, with `N` for the name
/// and `K` for the key, and whether that text has JSON's escapes.
#[rustfmt::skip]
const FORMS: [(&str, &str, &str, bool); 19] = [
    ("hermes", "<tool_call>\n{\"name\": \"N\", \"arguments\": {\"K\": \"", "\"}}\n</tool_call>", true),
    ("xml", "<tool_call>\n<function=N>\n<parameter=K>\n", "\n</parameter>\n</function>\n</tool_call>", false),
    ("glm", "<tool_call>N\n<arg_key>K</arg_key>\n<arg_value>", "</arg_value>\n</tool_call>", false),
    ("gemma", "<|tool_call>call:N{K:<|\"|>", "<|\"|>}<tool_call|>", false),
    ("mistral", "[TOOL_CALLS]N[ARGS]{\"K\": \"", "\"}", true),
    ("mistral-list", "[TOOL_CALLS][{\"name\": \"N\", \"arguments\": {\"K\": \"", "\"}, \"id\": \"7\"}]", true),
    ("llama", "{\"name\": \"N\", \"parameters\": {\"K\": \"", "\"}}", true),
    ("granite", "<|tool_call|>[{\"name\": \"N\", \"arguments\": {\"K\": \"", "\"}}]", true),
    ("phi", "<|tool_call|>[{\"name\": \"N\", \"arguments\": {\"K\": \"", "\"}}]<|/tool_call|>", true),
    ("harmony", "<|channel|>commentary to=functions.N <|constrain|>json<|message|>{\"K\": \"", "\"}", true),
    ("deepseek", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>N<｜tool▁sep｜>{\"K\": \"", "\"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>", true),
    ("deepseek-fenced", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>N\n```json\n{\"K\": \"", "\"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>", true),
    ("python", "<|tool_call_start|>[N(K=\"", "\")]<|tool_call_end|>", true),
    ("nemotron", "<TOOLCALL>[{\"name\": \"N\", \"arguments\": {\"K\": \"", "\"}}]</TOOLCALL>", true),
    ("kimi", "<|tool_calls_section_begin|><|tool_call_begin|>functions.N:3<|tool_call_argument_begin|>{\"K\": \"", "\"}<|tool_call_end|><|tool_calls_section_end|>", true),
    ("minimax", "<minimax:tool_call>\n<invoke name=\"N\">\n<parameter name=\"K\">", "</parameter>\n</invoke>\n</minimax:tool_call>", false),
    ("dsml", "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"N\">\n<｜DSML｜ parameter name=\"K\" string=\"true\">", "</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>", false),
    ("muse", " to=N<|message|><atem:function_calls>\n<atem:invoke name=\"N\">\n<atem:parameter name=\"K\">", "</atem:parameter>\n</atem:invoke>\n</atem:function_calls>", false),
    ("inkling", "<|message_model|>N<|content_invoke_tool_json|>{\"name\":\"N\",\"args\":{\"K\":\"", "\"}}<|end_message|>", true),
];

/// A question with `find`, `ping` and the custom tool `edit`, and no thinking.
fn asking() -> Chat {
    let mut chat = question();
    chat.tools.push((&Tool::custom("edit", "Edits.", InputFormat::Text)).into());
    chat.kwargs.insert("enable_thinking".into(), false.into());
    chat
}

/// Each format's fixture and reply, and the parts of its call before, in and after `text`.
fn calls(name: &str, key: &str, text: &str) -> impl Iterator<Item = (Fixture, Reply, [String; 3])> {
    FORMS.into_iter().map(move |(template, before, after, escapes)| {
        let fixture = Fixture::new(&source(template));
        let reply = fixture.prompt(&asking()).reply;
        let quoted = json!(text).to_string();
        let spelled = if escapes { &quoted[1..quoted.len() - 1] } else { text };
        (fixture, reply, [before.replace('N', name).replace('K', key), spelled.into(), after.into()])
    })
}

fn pieces(events: &[Event]) -> String {
    events
        .iter()
        .filter_map(|event| if let Event::CallArguments(text) = event { Some(&**text) } else { None })
        .collect()
}

/// The whole calls, each of which must have been opened and have its pieces before it, with nothing else anywhere.
fn whole(events: &[Event]) -> Vec<ToolCall> {
    let check = |events: &[Event]| {
        let [Event::CallOpened(opening), between @ .., Event::ToolCall(call)] = events else {
            panic!("{events:?}")
        };
        assert!(between.iter().all(|event| matches!(event, Event::CallArguments(_))), "{events:?}");
        assert_eq!((&opening.name, &pieces(between)), (&call.name, &call.arguments));
        call.clone()
    };
    events.split_inclusive(|event| matches!(event, Event::ToolCall(_))).map(check).collect()
}

fn push_in_pieces(parser: &mut ReplyParser, mut text: &str, rng: &mut fastrand::Rng) -> Vec<Event> {
    let most = rng.usize(1..12);
    let mut events = Vec::new();
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(rng.usize(1..=most)));
        events.extend(parser.push(piece));
    }
    events
}

#[test]
fn a_string_is_sent_as_it_is_written_in_every_format() {
    let mut rng = fastrand::Rng::with_seed(1);
    let words =
        ["a", " ", "\n", "\"", "'", "\\", "é", "🦙", "<", "</", "}", ",", "\t", "12", "</param", "<|"];
    for _ in 0..12 {
        let text = String::from_iter((0..40).map(|_| rng.choice(words).unwrap())) + ".";
        for (name, key) in [("find", "text"), ("edit", "input")] {
            let expected = if name == "edit" { text.clone() } else { json!({ key: text }).to_string() };
            for (_, reply, [before, spelled, after]) in calls(name, key, &text) {
                let mut parser = reply.parser().streaming();
                let mut events = push_in_pieces(&mut parser, &(before + &spelled), &mut rng);
                assert_eq!(pieces(&events), expected.strip_suffix("\"}").unwrap_or(&expected), "{after}");
                events.extend([push_in_pieces(&mut parser, &after, &mut rng), parser.finish()].concat());
                let [call] = &whole(&events)[..] else { panic!("{events:?}") };
                assert_eq!((&*call.name, &call.arguments, call.is_custom), (name, &expected, name == "edit"));
            }
        }
    }
}

fn random_value(rng: &mut fastrand::Rng, depth: usize) -> Value {
    match rng.usize(..if depth > 2 { 4 } else { 6 }) {
        0 => json!(rng.i32(..)),
        1 => json!(rng.bool()),
        2 => json!(f64::from(rng.i16(..)) / 8.0),
        3 => String::from_iter(
            (0..rng.usize(..9)).map(|_| rng.choice(['a', '\n', '"', 'é', ']', ' ']).unwrap()),
        )
        .into(),
        4 => (0..rng.usize(..3)).map(|_| random_value(rng, depth + 1)).collect(),
        _ => (0..rng.usize(..3)).map(|at| (format!("k{at}"), random_value(rng, depth + 1))).collect(),
    }
}

#[test]
fn the_pieces_of_what_a_template_writes_add_up_to_its_calls() {
    let mut rng = fastrand::Rng::with_seed(2);
    for (template, ..) in FORMS {
        let fixture = Fixture::new(&source(template));
        let reply = fixture.prompt(&asking()).reply;
        for _ in 0..30 {
            let all = [(); 2].map(|()| {
                let list = [random_value(&mut rng, 0), random_value(&mut rng, 0)];
                json!({"box": {"k": random_value(&mut rng, 0)}, "code": rng.u8(..).to_string(), "n": rng.i8(..), "tags": list})
            });
            let calls = all
                .each_ref()
                .map(|own| json!({"id": "123456789", "function": {"name": "find", "arguments": own}}));
            let mut chat = asking();
            chat.add_generation_prompt = false;
            chat.messages.push(json!({"role": "assistant", "content": "", "tool_calls": calls}));
            let text = fixture.template.render_chat(&chat).unwrap();
            let turn = text.split_once("Well?").unwrap().1;
            let turn = turn.split_once("assistant").or(turn.split_once("<|end_message|>")).unwrap().1;
            let mut parser = reply.parser().streaming();
            let mut events =
                push_in_pieces(&mut parser, turn.trim_start().trim_end_matches("<|stop|>"), &mut rng);
            events.extend(parser.finish());
            assert_eq!(
                Vec::from_iter(whole(&events).iter().map(|call| call.parse::<Value>().unwrap())),
                all,
                "{turn}"
            );
        }
    }
}

#[test]
fn a_call_that_is_cut_off_anywhere_is_no_content() {
    for (_, reply, parts) in calls("find", "text", "a \"b\"\né") {
        let text = parts.concat();
        // One character is too little to tell.
        for end in (4..text.len()).filter(|&end| text.is_char_boundary(end)) {
            for mut parser in [reply.parser(), reply.parser().streaming(), reply.parser().strict()] {
                for event in [parser.push(&text[..end]), parser.cut_off()].concat() {
                    match event {
                        Event::ToolCall(call) => assert_eq!(call.arguments, r#"{"text":"a \"b\"\né"}"#),
                        Event::CallOpened(_) | Event::CallArguments(_) => {}
                        other => panic!("{:?} gives {other:?}", &text[..end]),
                    }
                }
            }
        }
    }
}

#[test]
fn text_that_is_cut_off_is_kept() {
    let cases = [
        ("hermes", "a <"),
        ("hermes", "{\"name\": \"Al"),
        ("llama", "{\"type\": \"essay\", \"body\": \"Once"),
        ("glm", "a\nfind"),
        ("gemma", "It is logical"),
        ("python", "a [fin"),
    ];
    for (template, text) in cases {
        let mut parser = Fixture::new(&source(template)).prompt(&asking()).reply.parser();
        assert_eq!(Answer::from_iter([parser.push(text), parser.cut_off()].concat()).content, text);
    }
}

#[test]
fn nothing_is_opened_that_could_be_text_or_must_be_checked() {
    let mut chat = asking();
    chat.tools[1]["function"]["strict"] = true.into();
    let cases = [
        ("hermes", "<tool_call>{\"name\": \"other\", \"arguments\": {\"a\": 1"),
        ("hermes", "<tool_call>{\"name\": \"ping\", \"arguments\": {\"a\": 1"),
        ("hermes", "<tool_call>{\"name\": \"find\", \"arguments\": {'a'"),
        ("hermes", "{\"name\": \"find\", \"arguments\": {\"a\": 1"),
        ("hermes", "<think><tool_call>{\"name\": \"find\", \"arguments\": {\"a\": 1"),
        ("glm", "<tool_call>find is a tool"),
        ("xml", "<function=find><parameter=text>a b"),
    ];
    for (template, text) in cases {
        let mut parser = Fixture::new(&source(template)).prompt(&chat).reply.parser().streaming().strict();
        assert!(!parser.push(text).iter().any(|event| matches!(event, Event::CallOpened(_))), "{text}");
    }
}

#[test]
fn any_tokens_that_are_allowed_bring_an_opened_call_to_its_end() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (name, key) in [("find", "n"), ("edit", "input")] {
        for (Fixture { tokenizer, .. }, reply, [before, _, after]) in calls(name, key, "") {
            let encode = |text: &str| tokenizer.encode(text, Options::PLAIN.parse_special(true));
            let ending = encode(&after);
            let start = encode(&before);
            for _ in 0..4 {
                let mut parser = reply.parser().streaming();
                let mut events = Vec::new();
                for &token in &start {
                    if !parser.is_in_call() {
                        events.extend(parser.push_token(&tokenizer, token));
                    }
                }
                // The model writes at random, and more and more often what ends strings and calls.
                let mut due = Vec::new();
                for step in 0..3000 {
                    if !parser.is_in_call() {
                        break;
                    }
                    if due.is_empty() && rng.usize(..40) < step {
                        let closers =
                            ["\"", "'", "}", "]", ")", ":", "=", ">", "1", "</arg_key><arg_value>", "<|\"|>"];
                        due = if rng.bool() {
                            ending[rng.usize(..ending.len()) * rng.usize(..4).min(1)..].into()
                        } else {
                            encode(rng.choice(closers).unwrap())
                        };
                        due.reverse();
                    }
                    let count = tokenizer.len() as u32;
                    let wanted = due.pop().unwrap_or_else(|| rng.u32(..count));
                    let other = rng.u32(..count);
                    let mut tokens = [wanted].into_iter().chain(other..count).chain(0..other);
                    let token = tokens.find(|&token| parser.allows(&tokenizer, token, |_| true));
                    let token = token.unwrap_or_else(|| panic!("nothing can follow {events:?}"));
                    events.extend(parser.push_token(&tokenizer, token));
                }
                let [call] = &whole(&events)[..] else { panic!("{events:?}") };
                assert!(call.is_custom || call.parse::<Value>().unwrap().is_object(), "{call:?}");
            }
        }
    }
}

#[test]
fn a_word_that_can_become_no_value_is_not_allowed_anywhere_in_an_opened_call() {
    let fixture = Fixture::new(&source("hermes"));
    for start in ["{\"n\": ", "{\"tags\": [1, ", "{}, \"id\": ", "{}, \"other\": {\"a\": "] {
        let mut parser = fixture.prompt(&asking()).reply.parser().streaming();
        parser.push(&format!("<tool_call>{{\"name\": \"find\", \"arguments\": {start}"));
        let allows = |text| parser.allows(&fixture.tokenizer, fixture.model.id(text), |_| true);
        assert_eq!(["t", "-", "7", "x", "."].map(allows), [true, true, true, false, false], "{start}");
    }
}

#[test]
fn a_brace_too_many_after_an_opened_call_is_dropped() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (_, reply, [before, text, after]) in calls("find", "text", "a") {
        let Some((inner, outer)) = after.rsplit_once('}') else { continue };
        let mut parser = reply.parser().streaming();
        let events = push_in_pieces(&mut parser, &format!("{before}{text}{inner}}}"), &mut rng);
        // Where a call's own ending is still to come, the brace is not allowed at all.
        if !parser.is_in_call() {
            let rest = push_in_pieces(&mut parser, &format!("}}{outer}"), &mut rng);
            assert_eq!(whole(&[events, rest, parser.finish()].concat()).len(), 1, "{after}");
        }
    }
}

#[test]
fn a_long_call_streams_in_linear_time() {
    let many = 100_000;
    for (key, first, unit, last) in [("text", "a", "bc ", "d"), ("tags", "[", "12,", "3]")] {
        let mut parser = Fixture::new(&source("xml")).prompt(&asking()).reply.parser().streaming();
        let mut events = parser.push(&format!("<tool_call><function=find><parameter={key}>{first}"));
        events.extend((0..many).flat_map(|_| parser.push(unit)));
        events.extend(parser.push(&format!("{last}</parameter></function>")));
        assert!(whole(&events)[0].arguments.contains(&format!("{first}{}{last}", unit.repeat(many))));
    }
}

#[test]
fn a_custom_tool_is_shown_as_a_function_and_its_faults_name_their_fields() {
    let fixture = Fixture::new(&source("hermes"));
    let mut chat = question();
    chat.tools = vec![(&Tool::custom("edit", "Edits.", InputFormat::Regex("a+".into()))).into()];
    let shown = r#"{"name": "edit", "description": "Edits.", "parameters": {"type": "object", "properties": {"input": {"type": "string""#;
    let text = fixture.template.render_chat(&chat).unwrap();
    assert!(text.contains(shown) && text.contains("pattern: a+"), "{text}");
    let grammar = |grammar| json!({"name": "a", "format": {"type": "grammar", "grammar": grammar}});
    for (custom, field) in [
        (json!({}), "name"),
        (json!({"name": "a b"}), "name"),
        (json!({"name": "a", "description": 1}), "description"),
        (json!({"name": "a", "format": {"type": "json"}}), "format.type"),
        (grammar(json!({"syntax": "ebnf", "definition": ""})), "format.grammar.syntax"),
        (grammar(json!({"syntax": "lark"})), "format.grammar.definition"),
    ] {
        chat.tools = vec![json!({"type": "custom", "custom": custom})];
        let error = fixture.template.render_chat(&chat).unwrap_err().to_string();
        assert!(error.starts_with(&format!("tools[0].custom.{field} must")), "{error}");
    }
}
