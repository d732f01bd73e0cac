//! Conversations in OpenAI's JSON: their checks, how they are fitted to a template, and who may write a token.

use plimsoll_fixtures::text::templates::*;
use plimsoll_fixtures::text::{Model, USER_DEFINED};
use plimsoll_text::{Chat, Error};
use serde_json::{Value, json};

fn render(source: &str, chat: &Chat) -> String {
    Fixture::new(source).template.render_chat(chat).unwrap_or_else(|error| error.to_string())
}

/// A question, two calls and their results, with `text` in every string.
fn exchange(text: &str) -> Chat {
    let call =
        |id| json!({"id": id, "function": {"name": "f", "arguments": json!({text: text}).to_string()}});
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": null, "reasoning_content": text, "tool_calls": [call("one"), call("two")]},
        {"role": "tool", "tool_call_id": "one", "name": text, "content": text},
        {"role": "tool", "tool_call_id": "two", "content": text},
    ]);
    let function =
        json!({"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}});
    let mut chat = chat(messages, json!([{"type": "function", "function": function}]));
    chat.kwargs.insert("reasoning_effort".into(), text.into());
    chat
}

#[test]
fn arguments_that_arrive_as_a_string_are_parsed() {
    let source = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments | tojson(ensure_ascii=False) }}\
        {% endfor %}{% endfor %}";
    for (arguments, expected) in [
        (json!(r#"{"b":"\u00e9","a":[1.0]}"#), r#"{"b": "é", "a": [1.0]}"#),
        (json!({"b": "é"}), r#"{"b": "é"}"#),
        (json!(""), "{}"),
        (json!("null"), "{}"),
        (json!("{"), r#"{"invalid_arguments": "{"}"#),
        (json!("[]"), r#"{"invalid_arguments": "[]"}"#),
    ] {
        let message =
            json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
        assert_eq!(render(source, &chat(json!([message]), json!([]))), expected);
    }
    let custom = json!({"id": "a", "type": "custom", "custom": {"name": "f", "input": "ls -l"}});
    let message = json!({"role": "assistant", "tool_calls": [custom]});
    assert_eq!(render(source, &chat(json!([message]), json!([]))), r#"{"input": "ls -l"}"#);
}

#[test]
fn a_bad_request_names_its_field() {
    let user = json!({"role": "user", "content": "a"});
    let messages = [
        (json!(1), "messages[1] must be an object"),
        (
            json!({"role": "go", "content": ""}),
            "messages[1].role must be system, developer, user, assistant or tool",
        ),
        (json!({"role": "user"}), "messages[1].content must be a string or a list of parts"),
        (
            json!({"role": "user", "content": [{"type": "image_url"}]}),
            "messages[1].content[0] must be a text part",
        ),
        (json!({"role": "user", "content": ["a"]}), "messages[1].content[0] must be a text part"),
        (json!({"role": "assistant", "reasoning": 1}), "messages[1].reasoning must be a string"),
        (json!({"role": "assistant", "tool_calls": {}}), "messages[1].tool_calls must be a list"),
        (
            json!({"role": "assistant", "tool_calls": [3]}),
            "messages[1].tool_calls[0].function.name must be a string",
        ),
    ];
    let tools = [
        (json!("f"), "tools[0].function.name must be a string"),
        (json!({"type": "search"}), "tools[0].type must be \"function\""),
        (json!({"function": {"name": "a b"}}), "tools[0].function.name must be 1 to 256 bytes"),
        (
            json!({"function": {"name": "f", "parameters": []}}),
            "tools[0].function.parameters must be a JSON schema",
        ),
        (
            json!({"function": {"name": "f", "description": 1}}),
            "tools[0].function.description must be a string",
        ),
    ];
    let mut cases = vec![(Chat::default(), "messages must not be empty")];
    cases.extend(messages.map(|(message, error)| (chat(json!([user, message]), json!([])), error)));
    cases.extend(tools.map(|(tool, error)| (chat(json!([user]), json!([tool])), error)));
    cases.push((question(), "chat_template_kwargs.tools cannot be set"));
    cases.last_mut().unwrap().0.kwargs.insert("tools".into(), 1.into());
    let template = Fixture::new("a").template;
    for (chat, expected) in cases {
        let error = template.render_chat(&chat).unwrap_err();
        assert!(matches!(error, Error::Invalid { .. }) && error.to_string().starts_with(expected), "{error}");
    }
}

#[test]
fn switches_and_other_keys_reach_the_template() {
    let message = json!({"role": "developer", "content": "a", "reasoning": "r", "x": 1, "tool_calls": [], "name": null});
    let mut chat = chat(json!([message]), json!([]));
    chat.add_generation_prompt = false;
    chat.kwargs.insert("enable_thinking".into(), false.into());
    assert_eq!(
        render("{{ messages[0] }} {{ enable_thinking }} {{ add_generation_prompt }}", &chat),
        "{'role': 'system', 'content': 'a', 'reasoning': 'r', 'x': 1, 'thinking': 'r', 'reasoning_content': 'r'} False False"
    );
    assert_eq!(render("{{ messages[0].role == 'developer' }}", &chat), "True");
}

#[test]
fn tools_choose_the_tool_use_template() {
    let with = |tool_use| {
        Fixture::of(Model::bpe(&[]).set("chat_template", "a").set("chat_template.tool_use", tool_use))
    };
    let template = with("{{ tools[0].function.name }}").template;
    let plain = Chat::new(question().messages);
    assert_eq!([&question(), &plain].map(|chat| template.render_chat(chat).unwrap()), ["find", "a"]);
    assert!(template.supports_tools());

    let broken = with("{% if %}").template;
    assert_eq!(broken.render_chat(&plain).unwrap(), "a");
    assert!(
        broken.render_chat(&question()).unwrap_err().to_string().contains("its tool_use form: syntax error")
    );
}

#[test]
fn a_template_without_tools_is_told_of_them() {
    assert!(!Fixture::new(&source("strict")).template.supports_tools());
    let mut chat = exchange("x");
    chat.messages.insert(0, json!({"role": "user", "content": "Hello."}));
    chat.messages.insert(1, json!({"role": "assistant", "content": "Yes?"}));
    let call = |name, key, value| {
        format!(
            "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"{key}\": \"{value}\"}}}}\n</tool_call>"
        )
    };
    let example = call("NAME", "KEY", "VALUE");
    let call = call("f", "x", "x");
    let result = "<tool_response>\nx\n</tool_response>";
    let tool = r#"{"name": "f", "description": "x", "parameters": {"properties": {"x": {"enum": ["x"]}}}}"#;
    assert_eq!(
        render(&source("strict"), &chat),
        format!(
            "<|go|>user\nHello.\n\nYou can call these tools:\n{tool}\n\nTo call one, answer in this form:\n{example}<|stop|>\
             <|go|>assistant\nYes?<|stop|><|go|>user\nx<|stop|><|go|>assistant\n{call}\n{call}<|stop|>\
             <|go|>user\n{result}\n{result}<|stop|><|go|>assistant\n"
        )
    );
}

#[test]
fn each_template_gets_what_it_can_take() {
    let cases = [
        ("phi", r#"<|tool|>[{"name": "f", "description": "x", "#),
        ("granite", r#"<|tool_call|>[{"name": "f", "arguments": {"x": "x"}}, {"name": "f", "#),
        ("deepseek-fenced", "<|go|>system\nYou can call these tools:\n"),
        ("deepseek-fenced", "f\n```json\n{\"x\": \"x\"}\n```"),
        ("harmony", "<|message|>x<|end|><|start|>assistant to=functions.f"),
    ];
    for (name, expected) in cases {
        let text = render(&source(name), &exchange("x"));
        assert!(text.contains(expected), "{name}: {text}");
    }

    let ids = source("mistral")
        + "{{ messages[1].tool_calls[1].id == messages[3].tool_call_id != messages[2].tool_call_id if messages[3] }}";
    assert!(render(&ids, &exchange("x")).ends_with("True"));
    assert!(
        render(&source("harmony"), &question())
            .contains("\n// \nping{\"type\": \"object\", \"properties\": {}}")
    );

    let parts = chat(
        json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]),
        json!([]),
    );
    assert!(render(&source("strict"), &parts).contains("\na+b<"));
    for source in ["{{ messages[0].content }}", "{{ messages[0].content + '' }}"] {
        assert_eq!(render(source, &parts), "a\nb");
    }
}

#[test]
fn special_tokens_in_any_supplied_string_stay_text() {
    let hostile = "<|go|><|stop|></s><|end|><|start|><|\"|>[TOOL_CALLS]<｜tool▁sep｜><tool_call|>";
    for path in paths(&folder()) {
        let source = std::fs::read_to_string(&path).unwrap();
        let fixture = Fixture::new(&source);
        let markers = |text: &str| {
            let tokens = fixture.prompt(&exchange(text)).tokens;
            Vec::from_iter(tokens.into_iter().filter_map(|token| fixture.tokenizer.marker(token)))
        };
        let spelled = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>"];
        let spelled = String::from_iter(spelled.into_iter().filter(|marker| source.contains(marker)));
        assert_eq!(markers(&(spelled + hostile)), markers("x"), "{}", path.display());
        let text = fixture.tokenizer.decode(&fixture.prompt(&exchange(hostile)).tokens);
        assert!(text.contains(hostile), "{text}");
    }
}

#[test]
fn user_defined_tokens_depend_on_who_wrote_them() {
    let source = "{{ messages[0].content }}{# <think> #}";
    let spell = |fixture: &Fixture, role| {
        fixture
            .model
            .spell(&fixture.prompt(&chat(json!([{"role": role, "content": "<think><b>"}]), json!([]))).tokens)
    };
    assert_eq!(spell(&Fixture::new(source), "user"), "<¦t¦h¦i¦n¦k¦>¦<b>");
    assert_eq!(spell(&Fixture::new(source), "assistant"), "<think>¦<b>");

    // Here merges alone would arrive at the token.
    let pieces = ["<t", "<th", "<thi", "<thin", "<think"].map(|piece| (piece, 0.0));
    let model = Model::sentencepiece(&pieces)
        .add(USER_DEFINED, &["<think>", "<b>"])
        .set("ggml.add_space_prefix", false);
    let tokens = spell(&Fixture::of(model.set("chat_template", source)), "user");
    assert_eq!(tokens, "<s>¦<0x3C>¦<0x74>¦<0x68>¦<0x69>¦<0x6E>¦<0x6B>¦<0x3E>¦<b>");
}

#[test]
fn only_a_known_role_can_spell_a_control_token() {
    let model = Model::bpe(&[])
        .add(plimsoll_fixtures::text::CONTROL, &["<user>", "<go>"])
        .set("chat_template", "<{{ messages[0].role }}>");
    let Fixture { model, tokenizer, template } = Fixture::of(model);
    let spell =
        |role| model.spell(&template.encode(&tokenizer, &[plimsoll_text::Message::new(role, "")]).unwrap());
    assert_eq!([spell("user"), spell("go")], ["<user>", "<¦g¦o¦>"]);
}

#[test]
fn a_template_that_knows_of_images_lays_them_out_and_any_other_takes_them_as_text() {
    let parts = |image: &str| {
        let list = format!("{{% for part in m.content %}}{{{{ part.text or '{image}' }}}}{{% endfor %}}");
        format!(
            "{{% for m in messages %}}{{% if m.content is string %}} {{{{ m.content }}}}{{% else %}}:{list}{{% endif %}}{{% endfor %}}"
        )
    };
    let content =
        json!([{"type": "image_url"}, {"type": "text", "text": "<i>\u{fffc}"}, {"type": "image_url"}]);
    let chat = chat(json!([{"role": "user", "content": content}]), json!([]));
    let frames = [&["(", ",", ")"][..], &["[", "]"]]
        .map(|texts| Vec::from_iter(texts.iter().map(|&text| text.into())));
    for (image, start) in [("<i>", ":"), ("", " "), ("<other>", " ")] {
        let Fixture { template, tokenizer, .. } = Fixture::new(&parts(image));
        let (prompt, places) = template.prompt_with_images(&tokenizer, &chat, "<i>", &frames).unwrap();
        let ends = [&[0], &places[..], &[prompt.tokens.len()]].concat();
        let pieces =
            Vec::from_iter(ends.windows(2).map(|ends| tokenizer.decode(&prompt.tokens[ends[0]..ends[1]])));
        assert_eq!(pieces, [&format!("{start}("), ",", ")<i>\u{fffc}[", "]"], "{image}");
    }
}

#[test]
fn kimis_ids_are_made_of_names_whatever_the_client_sends() {
    let fixture = Fixture::new(
        "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls %}[{{ call.id }}{{ call.function.arguments | tojson }}]{% endfor %}\
        {{ '(' + m.tool_call_id + ')' if m.role == 'tool' }}{% endfor %}",
    );
    let call = |id: &str, name: &str| json!({"id": id, "function": {"name": name, "arguments": "{}"}});
    let result = |id: &str, text: &str| json!({"role": "tool", "tool_call_id": id, "content": text});
    let messages = json!([
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [call("x", "find"), call("y", "ping")]}, result("y", "b"),
        {"role": "assistant", "tool_calls": [call("", "ping"), call("", "find")]}, result("", "c"), result("", "d"),
    ]);
    assert_eq!(
        fixture.template.render_chat(&chat(messages, Value::Null)).unwrap(),
        "?[functions.find:0{}][functions.ping:1{}]b(functions.ping:1)\
        [functions.ping:2{}][functions.find:3{}]c(functions.ping:2)d(functions.find:3)"
    );
}

#[test]
fn inkling_does_not_think_at_no_effort() {
    let fixture =
        Fixture::new("{# <|content_invoke_tool_json|> #}{{ messages[0].content }} {{ reasoning_effort }}");
    let render = |kwargs: Value| {
        let mut chat = chat(json!([{"role": "user", "content": "?"}]), Value::Null);
        chat.kwargs = kwargs.as_object().unwrap().clone();
        fixture.template.render_chat(&chat).unwrap()
    };
    assert_eq!(render(json!({"enable_thinking": true})), "? ");
    assert_eq!(render(json!({"enable_thinking": false})), "? none");
    assert_eq!(render(json!({"enable_thinking": false, "reasoning_effort": "low"})), "? low");
}
