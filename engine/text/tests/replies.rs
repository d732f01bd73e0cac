//! Reading a model's answer as reasoning, content and calls.

use plimsoll_fixtures::text::templates::*;
use plimsoll_text::{Chat, Event, Reply, Thought, limits};
use serde_json::{Value, json};

fn reply(name: &str) -> Reply {
    Fixture::new(&source(name)).prompt(&question()).reply
}

fn read<'a>(reply: &Reply, chunks: impl IntoIterator<Item = &'a str>) -> Answer {
    let mut parser = reply.parser();
    let events = Vec::from_iter(chunks.into_iter().flat_map(|chunk| parser.push(chunk)));
    events.into_iter().chain(parser.finish()).collect()
}

/// The template, an answer, and what it is read as: `reasoning¦content¦calls`.
#[rustfmt::skip]
const CASES: &[(&str, &str, &str)] = &[
    ("strict", "  a <b> [c] \n", "¦  a <b> [c] \n¦"),
    ("hermes", "\n<think>\na < b\n</think>\n\nYes <think>.\n", "a < b¦Yes <think>.\n¦"),
    ("hermes", "<think>cut </thi", "cut </thi¦¦"),
    ("hermes", " <thing> <tool_", "¦ <thing> <tool_¦"),
    ("hermes", "So:\n<tool_call>\n{\"name\": \"ping\"}\n</tool_call>\n<tool_call>{\"arguments\": \"{\\\"n\\\": 1}\", \"name\": \"find\"}</tool_call> Done.", r#"¦So:
Done.¦ping{}find{"n":1}"#),
    ("hermes", r#"<tool_call>{"name": "find", "arguments": {"text": "</tool_call>\ud83e\udd99", "x": 0.30000000000000004}}"#, r#"¦¦find{"text":"</tool_call>🦙","x":0.30000000000000004}"#),
    ("hermes", "<tool_call> is a tag. <tool_call>{\"name\": \"ping\"}</tool_call>", "¦<tool_call> is a tag.¦ping{}"),
    ("xml", "Hm.\n</think>\n\n<tool_call>\n<function=find>\n<parameter=code>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=text>\n\n a\n\n</parameter>\n<parameter=on>\nFalse\n</parameter>\n<parameter=x>\nmany\n</parameter>\n</function>\n</tool_call>", r#"Hm.¦¦find{"code":"12","n":12,"text":"\n a\n","on":false,"x":"many"}"#),
    ("xml", "<think>twice</think>b", "twice¦b¦"),
    ("glm", "\n<think></think>\n<tool_call>find<arg_key>tags</arg_key><arg_value>[1]</arg_value></tool_call><tool_call>ping</tool_call>", r#"¦¦find{"tags":[1]}ping{}"#),
    ("gemma", "<|channel>thought\nHm.<channel|><|tool_call>call:find{box:{a b:[1,<|\"|>},\"<|\"|>]}}<tool_call|>", r#"Hm.¦¦find{"box":{"a b":[1,"},\""]}}"#),
    ("mistral", "[THINK]Hm.[/THINK][1] ok[TOOL_CALLS]find[ARGS]{\"n\": 1}[TOOL_CALLS]ping[ARGS]{}", r#"Hm.¦[1] ok¦find{"n":1}ping{}"#),
    ("mistral-list", "[TOOL_CALLS] [{\"name\": \"ping\", \"arguments\": {}}]", "¦¦ping{}"),
    ("llama", "{\"name\": \"find\", \"parameters\": {\"n\": 1}}", r#"¦¦find{"n":1}"#),
    ("llama", "<|python_tag|>{\"type\": \"function\", \"name\": \"ping\", \"parameters\": {}}", "¦¦ping{}"),
    ("granite", "<tool_call>[{\"name\": \"ping\", \"arguments\": {}}]", "¦¦ping{}"),
    ("phi", "functools[{\"name\": \"ping\", \"arguments\": {}}]", "¦¦ping{}"),
    ("phi", "<|tool_call|>[{\"name\": \"ping\", \"arguments\": {}}]<|/tool_call|>", "¦¦ping{}"),
    ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>a <| b", "Hm.¦a <| b¦"),
    ("harmony", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json<|message|>{\"n\":1}", r#"¦Wait.¦find{"n":1}"#),
    ("harmony", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>b<|end|><|start|>assistant<|channel|>fi", "a\nb¦¦"),
    ("harmony", "No header.", "¦No header.¦"),
    ("deepseek", "a<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>", "¦a¦ping{}"),
    ("python", "<|tool_call_start|>[find(text='it's \\x41', tags=[None, \"a\"]), ping()]<|tool_call_end|>Wait.", r#"¦Wait.¦find{"text":"it's A","tags":[null,"a"]}ping{}"#),
    ("nemotron", "So:\n<TOOLCALL>[{\"name\": \"ping\", \"arguments\": {}}, {\"name\": \"find\", \"arguments\": {}}]</TOOLCALL>", "¦So:¦ping{}find{}"),
    ("kimi", "<think>Hm.</think>[1]<|tool_calls_section_begin|> <|tool_call_begin|> functions.ping:10 <|tool_call_argument_begin|> {} <|tool_call_end|><|tool_call_begin|>a:b<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>", "Hm.¦[1]¦ping{}a:b{}"),
    ("minimax", "So:\n<minimax:tool_call>\n<invoke name=\"find\">\n<parameter name=\"code\">12</parameter>\n<parameter name=\"n\">12</parameter>\n<parameter name=\"text\">\n a </parameter>\n</invoke>\n<invoke name=\"ping\">\n</invoke>\n</minimax:tool_call>", r#"¦So:¦find{"code":"12","n":12,"text":"\n a "}ping{}"#),
    ("dsml", "So:\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"find\">\n<｜DSML｜ parameter name=\"a\" string=\"true\">[1]</｜DSML｜ parameter>\n<｜DSML｜ parameter name=\"b\" string=\"false\">[1]</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>", r#"¦So:¦find{"a":"[1]","b":[1]}"#),
    ("muse", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Use <atem:function_calls>.", "Hm.¦Use <atem:function_calls>.¦"),
    ("muse", " to=commentary<|message|>Wait.<|eom|><|start|>assistant to=ping<|message|><atem:function_calls>\n<atem:invoke name=\"ping\">\n</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=user<|message|><atem:function_calls><atem:invoke name=\"user\"></atem:invoke></atem:function_calls>", "¦Wait.¦ping{}user{}"),
    ("inkling", "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Wait.<|end_message|><|message_model|>find<|content_invoke_tool_json|>{\"name\":\"find\",\"args\":{\"n\":1}}<|end_message|><|message_model|>", r#"Hm.¦Wait.¦find{"n":1}"#),
    ("inkling", "No header.", "¦No header.¦"),
    // Calls that end the thinking, and thinking that only mentions one.
    ("xml", "Hm.\n<tool_call>\n<function=ping>\n</function>\n</tool_call>\n<tool_call><function=find></function></tool_call>\n", "Hm.¦¦ping{}find{}"),
    ("xml", "Hm.\n<function=ping></function></tool_call>\n</think>\n", "Hm.¦¦ping{}"),
    ("hermes", "<think>Hm. <tool_call>{\"name\": \"ping\"}</tool_call>", "Hm.¦¦ping{}"),
    ("glm", "<think>Hm.\n<tool_call>ping</tool_call>", "Hm.¦¦ping{}"),
    ("gemma", "<|channel>thought\nHm.<|tool_call>call:ping{}<tool_call|>", "Hm.¦¦ping{}"),
    ("mistral", "[THINK]Hm.[TOOL_CALLS]ping[ARGS]{}", "Hm.¦¦ping{}"),
    ("xml", "So <tool_call><function=ping></function></tool_call>, or not.", "So <tool_call><function=ping></function></tool_call>, or not.¦¦"),
    ("xml", "<tool_call><function=ping></function></tool_call></think>No.", "<tool_call><function=ping></function></tool_call>¦No.¦"),
    ("xml", "<function=find><parameter=a> is it.</think>a</parameter></function>", "<function=find><parameter=a> is it.¦a</parameter></function>¦"),
    ("xml", "<tool_call><function=other></function></tool_call>", "<tool_call><function=other></function></tool_call>¦¦"),
    // Calls without their opening marker, and text that resembles one.
    ("xml", "</think>So:<function=find>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>", r#"¦So:¦find{"n":1}"#),
    ("hermes", "So:\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>", "¦So:¦ping{}"),
    ("glm", "ping</tool_call>So:\nfind\n<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>", r#"¦So:¦ping{}find{"n":1}"#),
    ("gemma", "call:ping{}<tool_call|>", "¦¦ping{}"),
    ("mistral", "ping[ARGS]{}", "¦¦ping{}"),
    ("mistral-list", "[{\"name\": \"ping\", \"arguments\": {}}]", "¦¦ping{}"),
    ("granite", "[{\"name\": \"ping\", \"arguments\": {}}]", "¦¦ping{}"),
    ("deepseek", "<｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>", "¦¦ping{}"),
    ("python", "[ping()]<|tool_call_end|>", "¦¦ping{}"),
    ("kimi", "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>{}<|tool_call_end|>", "¦¦ping{}"),
    ("minimax", "<invoke name=\"ping\"></invoke></minimax:tool_call>", "¦¦ping{}"),
    ("minimax", "Ant has <invoke name=\"build\"></invoke>", "¦Ant has <invoke name=\"build\"></invoke>¦"),
    ("xml", "</think>Use `<function=ping></function>` or <function=other></function>", "¦Use `<function=ping></function>` or <function=other></function>¦"),
    ("hermes", "{\"name\": \"ping\"}", "¦{\"name\": \"ping\"}¦"),
    ("glm", "ping me\n\nfind\n", "¦ping me\n\nfind\n¦"),
    ("mistral", "ping {}", "¦ping {}¦"),
    ("python", "[1] [ping()]", "¦[1] [ping()]¦"),
];

#[test]
fn answers_are_divided() {
    for (name, text, expected) in CASES {
        let Answer { reasoning, content, calls } = read(&reply(name), [*text]);
        let calls = String::from_iter(calls.iter().map(|(name, arguments)| format!("{name}{arguments}")));
        assert_eq!(format!("{reasoning}¦{content}¦{calls}"), *expected, "{name}");
    }
}

#[test]
fn malformed_calls_are_content() {
    let deep = format!("<tool_call>{{\"name\": \"f\", \"arguments\": {{\"a\": {}", "[".repeat(50_000));
    let long = format!(
        "<tool_call>{{\"name\": \"f\", \"arguments\": {{\"a\": \"{}\"}}}}",
        "é".repeat(limits::CALL_BYTES / 2)
    );
    let cases = [
        ("hermes", "a\n<tool_call>\n{\"name\": \"find\", \"arguments\": {\"n\": }}\n</tool_call>\n"),
        ("hermes", "<tool_call>{\"name\": \"find\", \"arguments\": {\"text\": \"cut"),
        ("hermes", "<tool_call>{\"name\": \"find\", \"arguments\": [1]}</tool_call>"),
        ("hermes", "<tool_call>{\"name\": \"find\", \"n\": 1}</tool_call>"),
        ("hermes", "<tool_call>{\"name\": \"ping\"} and more</tool_call>"),
        ("hermes", "<tool_call>{'name': 'ping'}</tool_call>"),
        ("hermes", &deep),
        ("hermes", &long),
        ("glm", "<tool_call>find\n<arg_key>n</arg_key><arg_value>1</arg_value>"),
        ("gemma", "<|tool_call>call:find{text:bare words}<tool_call|>"),
        ("mistral", "[TOOL_CALLS][]"),
        ("llama", "{\"name\": \"Al\", \"parameters\": {}}"),
        ("llama", " {\"age\": 3}"),
        ("phi", "functools is a module"),
        ("harmony", "<|channel|>commentary to=functions.find<|message|>{oops}"),
        ("python", "<|tool_call_start|>[find(3)]<|tool_call_end|>"),
    ];
    for (name, text) in cases {
        let is_content = read(&reply(name), [text]) == Answer { content: text.into(), ..Answer::default() };
        assert!(is_content, "{name}: {text:.99}");
    }
}

#[test]
fn chunking_changes_nothing() {
    let mut rng = fastrand::Rng::with_seed(8);
    let spaces = " \u{3000}".repeat(70);
    for (name, text, _) in CASES {
        let reply = reply(name);
        let kin =
            Vec::from_iter(CASES.iter().filter(|case| case.0 == *name).map(|case| case.1).chain([&*spaces]));
        for round in 0..150 {
            // After the first round, parts of other answers are spliced in.
            let mut text = text.to_string();
            for _ in 0..round % 4 {
                let place =
                    |rng: &mut fastrand::Rng, text: &str| text.floor_char_boundary(rng.usize(..=text.len()));
                let other = rng.choice(&kin).unwrap();
                let at = place(&mut rng, &text);
                let start = if rng.bool() { 0 } else { place(&mut rng, other) };
                text.replace_range(at..text.ceil_char_boundary(at + rng.usize(..3)), &other[start..]);
            }
            let mut rest = text.as_str();
            let most = 1 + round % 9;
            let chunks = std::iter::from_fn(|| {
                let chunk;
                (chunk, rest) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..=most)));
                (!chunk.is_empty()).then_some(chunk)
            });
            assert_eq!(read(&reply, chunks), read(&reply, [&*text]), "{name}: {text:?}");
        }
    }
}

#[test]
fn text_streams_and_markers_wait() {
    let mut parser = reply("hermes").parser();
    let steps = [
        ("<thi", None),
        ("nk>\nHm", Some(Event::Reasoning("Hm".into()))),
        ("\n</", None),
        ("think>\n\nYes <", Some(Event::Content("Yes".into()))),
        ("3 <tool", Some(Event::Content(" <3".into()))),
        ("_call>{\"name\": \"ping\", \"id\": \"7\"}", None),
    ];
    for (text, event) in steps {
        assert_eq!(parser.push(text), Vec::from_iter(event), "{text}");
    }
    let [Event::ToolCall(call)] = &parser.push("</tool_call>")[..] else { panic!("one call is due") };
    assert_eq!((call.id.as_deref(), &*call.name, &*call.arguments), (Some("7"), "ping", "{}"));
    assert_eq!(parser.finish(), []);
    assert_eq!(
        Reply::default().parser().push(" <think> <tool_call>"),
        [Event::Content(" <think> <tool_call>".into())]
    );
}

/// A parser that went over a call again at each push, or after each failure, would take some 10¹¹ steps here.
#[test]
fn long_answers_are_read_in_linear_time() {
    let many = 200_000;
    let chunks = ["<tool_call>{\"name\": \"find\", \"arguments\": {\"text\": \""].into_iter();
    let answer = read(&reply("hermes"), chunks.chain(std::iter::repeat_n("abc", many)).chain(["\"}}"]));
    assert!(answer.calls == [("find".into(), json!({"text": "abc".repeat(many)}))]);
    for unit in ["<tool_call><function=f><parameter=a>", "<tool_call>", " "] {
        let text = format!("a{}", unit.repeat(many / 4));
        assert!(read(&reply("xml"), ["</think>", &text]).content == text);
        assert!(read(&reply("xml"), [&*text, "."]).reasoning == text + ".");
    }
}

#[test]
fn a_call_in_thinking_that_is_cut_off_stays_thinking() {
    let text = "<tool_call><function=ping></function></tool_call>";
    let mut parser = reply("xml").parser();
    assert_eq!([parser.push(text), parser.cut_off()].concat(), [Event::Reasoning(text.into())]);
}

#[test]
fn the_prompt_says_whether_thinking_has_begun() {
    let state = |source: &str, chat: &Chat| {
        Fixture::new(source).prompt(chat).reply.thinking().map(|block| block.state)
    };
    let mut off = question();
    off.kwargs.insert("enable_thinking".into(), false.into());
    assert_eq!(state(&source("xml"), &question()), Some(Thought::Open));
    assert_eq!(state(&source("xml"), &off), Some(Thought::Closed));
    assert_eq!(state(&source("hermes"), &question()), Some(Thought::Possible));
    assert_eq!(state(&source("llama"), &question()), None);
    // What ends its thinking also ends the question.
    assert_eq!(state(&source("inkling"), &question()), Some(Thought::Possible));
    let typed = chat(json!([{"role": "user", "content": "<think>"}]), Value::Null);
    assert_eq!(state("{# </think> #}{{ messages[0].content }}", &typed), Some(Thought::Possible));

    let tagged = Fixture::new("Use <think></think> and <response></response>.").prompt(&typed).reply;
    let answer = read(&tagged, ["<think>a</think><response>b</response>"]);
    assert_eq!((&*answer.reasoning, &*answer.content), ("a", "b"));
}

#[test]
fn tokens_are_decoded_with_only_the_markers_that_matter() {
    let fixture = Fixture::new(&source("mistral"));
    let answer = |chat: &Chat| {
        let mut parser = fixture.prompt(chat).reply.parser();
        let tokens = fixture.tokenizer.encode("🦙<|go|>[TOOL_CALLS]ping[ARGS]{}", Default::default());
        Answer::from_iter(tokens.into_iter().flat_map(|token| parser.push_token(&fixture.tokenizer, token)))
    };
    assert_eq!(
        answer(&question()),
        Answer { content: "🦙".into(), calls: vec![("ping".into(), json!({}))], ..Answer::default() }
    );
    assert_eq!(answer(&Chat::new(question().messages)).content, "🦙ping{}");
}

#[test]
fn arguments_take_their_types_from_the_schema() {
    let cases = [
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"type": ["string", "null"]}), "5", json!("5")),
        (json!({"anyOf": [{"type": "string"}, {"type": "integer"}]}), "5", json!(5)),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/text"}), "[]", json!("[]")),
        (json!({"$ref": "#/properties/a"}), "[]", json!([])),
        (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
        (json!({}), "5 or 6", json!("5 or 6")),
    ];
    for (schema, text, expected) in cases {
        let mut chat = question();
        chat.tools[0]["function"]["parameters"] =
            json!({"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}});
        let reply = Fixture::new(&source("glm")).prompt(&chat).reply;
        let answer = read(
            &reply,
            ["<tool_call>find<arg_key>a</arg_key><arg_value>", text, "</arg_value></tool_call>"],
        );
        assert_eq!(answer.calls[0].1["a"], expected, "{schema}");
    }
}

#[test]
fn each_deepseek_has_its_own_tags() {
    for (outer, prefix) in [("function_calls", ""), ("tool_calls", ""), (" calls", " ")] {
        let template =
            format!("{{% set token = '｜DSML｜' %}}<{{{{ token }}}}{outer}>{{{{ messages[0].tool_calls }}}}");
        let text = format!(
            "<｜DSML｜{outer}><｜DSML｜{prefix}invoke name=\"ping\"></｜DSML｜{prefix}invoke></｜DSML｜{outer}>"
        );
        let answer = read(&Fixture::new(&template).prompt(&question()).reply, [&*text]);
        assert_eq!(answer, Answer { calls: vec![("ping".into(), json!({}))], ..Answer::default() });
    }
}
