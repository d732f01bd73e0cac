//! Whatever the logits, a constrained answer has the form that was asked for.

use plimsoll_fixtures::text::Model;
use plimsoll_fixtures::text::templates::*;
use plimsoll_grammar::{Constraint, Error, Grammars, Matcher, limits};
use plimsoll_text::{Chat, Options, Reply, Tokenizer};
use serde_json::{Value, json};

/// Takes the best of seeded random logits, which lean towards closing things so that answers end.
fn generate(tokenizer: &Tokenizer, mut matcher: Matcher, reply: &Reply, seed: u64) -> Answer {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut parser = reply.parser();
    let mut events = Vec::new();
    let lean = |token| match tokenizer.piece(token) {
        [b'"' | b'}' | b']' | b',' | b'>'] => 0.03,
        // JSON allows exponents that no parser can hold.
        [b'e' | b'E'] => -1.0,
        _ if tokenizer.marker(token).is_some() => 0.03,
        _ => 0.0,
    };
    // Real models have more logits than tokens.
    let leanings = Vec::from_iter((0..tokenizer.len() as u32 + 3).map(lean));
    for _ in 0..20_000 {
        let mut logits = Vec::from_iter(leanings.iter().map(|lean| lean + rng.f32()));
        matcher.mask(&mut logits).unwrap();
        let (token, _) = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        matcher.accept(token).unwrap();
        if tokenizer.is_end(token) {
            assert!(matcher.is_complete());
            return events.into_iter().chain(parser.finish()).collect();
        }
        events.extend(parser.push_token(tokenizer, token));
    }
    panic!("the answer did not end: {:?}", Answer::from_iter(events));
}

type Check = fn(&Value) -> bool;

fn order() -> Value {
    json!({
        "type": "object",
        "properties": {
            "id": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
            "note": {"type": "string", "minLength": 2, "maxLength": 5},
            "size": {"enum": ["small", "größer", 3, null]},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 3},
        },
        "required": ["id", "note", "lines"],
        "$defs": {"line": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "minimum": -5, "maximum": 120, "multipleOf": 5},
                "price": {"anyOf": [{"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}, {"type": "boolean"}]},
            },
            "required": ["count", "price"],
        }},
    })
}

fn is_order(value: &Value) -> bool {
    let is_line = |line: &Value| {
        line.as_object().is_some_and(|line| line.len() == 2)
            && line["count"]
                .as_f64()
                .is_some_and(|count| (-5.0..=120.0).contains(&count) && count % 5.0 == 0.0)
            && (line["price"].is_boolean()
                || line["price"].as_f64().is_some_and(|price| price > 0.0 && price <= 9.5))
    };
    let sizes = &order()["properties"]["size"]["enum"];
    value
        .as_object()
        .is_some_and(|order| order.keys().all(|key| ["id", "note", "size", "lines"].contains(&&**key)))
        && value["id"]
            .as_str()
            .is_some_and(|id| matches!(id.as_bytes(), [b'A'..=b'C', b'A'..=b'C', b'-', b'0'..=b'9']))
        && value["note"].as_str().is_some_and(|note| (2..=5).contains(&note.chars().count()))
        && sizes.as_array().unwrap().contains(&value["size"])
        && value["lines"]
            .as_array()
            .is_some_and(|lines| (1..=3).contains(&lines.len()) && lines.iter().all(is_line))
}

fn with_tools() -> Chat {
    let mut chat = question();
    chat.tools[0]["function"]["parameters"] = order();
    chat
}

#[test]
fn content_always_fits_its_schema() {
    let pieces = Model::sentencepiece(&[("▁", 0.0), ("▁{\"", 0.0), ("\":▁", 0.0), ("é", 0.0)])
        .set("chat_template", "a");
    let fixtures = ["strict", "hermes", "xml", "gemma", "harmony", "llama", "muse", "inkling"]
        .map(|name| Fixture::new(&source(name)));
    for fixture in fixtures.into_iter().chain([Fixture::of(pieces)]) {
        let grammars = Grammars::new();
        let reply = fixture.prompt(&with_tools()).reply;
        let checks: [(_, Check); 3] = [
            (Constraint::JsonSchema(order()), is_order),
            (Constraint::JsonObject, Value::is_object),
            (Constraint::JsonSchema(json!({"type": "integer", "minimum": 0, "maximum": 500})), |n| {
                n.as_u64().is_some_and(|n| n <= 500)
            }),
        ];
        let mut thought = false;
        for (seed, (constraint, fits)) in (0..18).zip(checks.iter().cycle()) {
            let matcher = grammars.matcher(&fixture.tokenizer, constraint, &reply).unwrap();
            let answer = generate(&fixture.tokenizer, matcher, &reply, seed);
            assert!(
                answer.content.parse().is_ok_and(|value| fits(&value)) && answer.calls.is_empty(),
                "{answer:?}"
            );
            thought |= !answer.reasoning.is_empty();
        }
        assert_eq!(thought, reply.thinking().is_some());
    }
}

#[test]
fn a_required_call_is_made_in_every_format() {
    for path in paths(&folder()) {
        let fixture = Fixture::new(&std::fs::read_to_string(&path).unwrap());
        let grammars = Grammars::new();
        let reply = fixture.prompt(&with_tools()).reply;
        let constraints =
            [Constraint::AnyTool, Constraint::Tool("find".into()), Constraint::Tool("ping".into())];
        for (seed, constraint) in (0..6).zip(constraints.iter().cycle()) {
            let matcher = grammars.matcher(&fixture.tokenizer, constraint, &reply).unwrap();
            let answer = generate(&fixture.tokenizer, matcher, &reply, seed);
            let [(name, arguments)] = &answer.calls[..] else { panic!("{}: {answer:?}", path.display()) };
            let fits =
                if name == "find" { is_order(arguments) } else { name == "ping" && *arguments == json!({}) };
            let chosen = [Constraint::AnyTool, Constraint::Tool(name.clone())].contains(constraint);
            assert!(fits && chosen && answer.content.is_empty(), "{}: {answer:?}", path.display());
        }
    }
}

/// Whether `text` is a whole answer, when its markers are tokens of `model` and when they are spelled out.
fn takes(chat: &Chat, template: &str, constraint: &Constraint, text: &str) -> [bool; 2] {
    [Fixture::new(&source(template)), Fixture::of(Model::bpe(&[]).set("chat_template", &*source(template)))]
        .map(|fixture| {
            let mut matcher =
                Grammars::new().matcher(&fixture.tokenizer, constraint, &fixture.prompt(chat).reply).unwrap();
            let tokens = fixture.tokenizer.encode(text, Options::default());
            tokens.into_iter().all(|token| matcher.accept(token).is_ok()) && matcher.is_complete()
        })
}

#[test]
fn what_a_model_would_write_is_allowed() {
    let mut off = question();
    let object = Constraint::JsonObject;
    let ping = Constraint::Tool("ping".into());
    off.kwargs.insert("enable_thinking".into(), false.into());
    let call = "<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>";
    let channels = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}";
    let cases = [
        (&question(), "hermes", &ping, call, true),
        (&question(), "hermes", &object, "{\n  \"a\": [1, \"é\\n\"],\n\t\"b\":{}\n}", true),
        (&question(), "xml", &object, "Is {} right?\n</think>\n\n{}", true),
        (&question(), "harmony", &object, channels, true),
        (&question(), "xml", &object, "{}", false),
        (&off, "xml", &object, "{}", true),
        (&off, "hermes", &ping, call, false),
        (&off, "hermes", &object, "[]", false),
        (&off, "hermes", &object, "{\n\n}", false),
    ];
    for (chat, template, constraint, text, expected) in cases {
        assert_eq!(takes(chat, template, constraint, text), [expected; 2], "{template}: {text}");
    }
}

#[test]
fn a_rejected_token_changes_nothing() {
    let Fixture { model, tokenizer, .. } = Fixture::new("a");
    let mut matcher =
        Grammars::new().matcher(&tokenizer, &Constraint::JsonObject, &Reply::default()).unwrap();
    for right in ["{", "}"] {
        for token in [model.id("a"), model.id("</s>"), model.id("<think>"), tokenizer.len() as u32, u32::MAX]
        {
            assert_eq!(matcher.accept(token), Err(Error::Rejected(token)));
        }
        assert!(!matcher.is_complete());
        matcher.accept(model.id(right)).unwrap();
    }
    let mut logits = vec![0.0; tokenizer.len()];
    matcher.mask(&mut logits).unwrap();
    assert!(
        matcher.is_complete()
            && (0..).zip(logits).all(|(token, logit)| (logit == 0.0) == tokenizer.is_end(token))
    );
}

/// An object with so many optional keys.
fn optional(count: usize) -> Value {
    let keys = (0..count).map(|at| (at.to_string(), json!({"type": "null"})));
    json!({"type": "object", "properties": Value::from_iter(keys)})
}

#[test]
fn schemas_at_the_limits_can_be_followed() {
    let tokenizer = Fixture::new("a").tokenizer;
    let multiple = json!({"type": "integer", "multipleOf": 9973});
    let cases = [
        (optional(limits::OPTIONAL_KEYS), r#"{"0":null,"399":null}"#, true),
        (multiple.clone(), "89757", true),
        (multiple, "89756", false),
    ];
    for (schema, text, fits) in cases {
        let constraint = Constraint::JsonSchema(schema);
        let mut matcher = Grammars::new().matcher(&tokenizer, &constraint, &Reply::default()).unwrap();
        let mut tokens = text.bytes().map(u32::from).chain(tokenizer.eos());
        assert_eq!(tokens.all(|token| matcher.accept(token).is_ok()), fits, "{text}");
    }
}

#[test]
fn bad_schemas_name_their_cause() {
    let fixture = Fixture::new(&source("hermes"));
    let grammars = Grammars::new();
    let mut chat = question();
    let failure = |constraint, chat: &Chat| {
        grammars
            .matcher(&fixture.tokenizer, &constraint, &fixture.prompt(chat).reply)
            .unwrap_err()
            .to_string()
    };
    let deep = (0..limits::SCHEMA_DEPTH).fold(json!({}), |items, _| json!({"items": items}));
    let cases = [
        (json!("object"), "the JSON schema cannot be enforced: it must be an object"),
        (json!(false), "it allows no value"),
        (json!({"type": "text"}), "text"),
        (json!({"type": "array", "contains": {"const": 1}}), "contains"),
        (json!({"not": {"type": "null"}, "x-guidance": {"lenient": true}}), "not"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look-around"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"$ref": "#"}), "its $ref leads only to itself"),
        (
            json!({"const": "a".repeat(limits::SCHEMA_BYTES)}),
            "the schema has 262156 bytes, and the limit is 262144",
        ),
        (json!({"type": "integer", "multipleOf": 999_999_937}), "multipleOf has more than 4 digits"),
        (optional(limits::OPTIONAL_KEYS + 1), "an object has more than 400 optional properties"),
        (deep, "the schema has 65 levels, and the limit is 64"),
    ];
    for (schema, cause) in cases {
        let message = failure(Constraint::JsonSchema(schema), &chat);
        println!("{message}");
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    }

    assert_eq!(failure(Constraint::Tool("nap".into()), &chat), "there is no tool named \"nap\"");
    chat.tools[1]["function"]["parameters"] = json!({"properties": {"a": {"if": {}, "then": {}}}});
    assert!(
        failure(Constraint::AnyTool, &chat).starts_with("the schema of the tool ping cannot be enforced: ")
    );
    chat.tools[1]["function"]["parameters"] = json!({"type": "string"});
    assert!(failure(Constraint::AnyTool, &chat).ends_with("its type must be \"object\""));
    chat.tools.clear();
    assert_eq!(failure(Constraint::AnyTool, &chat), "a tool call is required, but there are no tools");
}

#[test]
fn a_long_chain_of_references_does_not_overflow_the_stack() {
    let link = |at: usize| (format!("{at:x}"), json!({"$ref": format!("#/d/{:x}", at + 1)}));
    let mut links = Value::from_iter((0..2900).map(link));
    links[format!("{:x}", 2900)] = json!({"const": 1});
    let tokenizer = Fixture::new("a").tokenizer;
    let constraint = Constraint::JsonSchema(json!({"$ref": "#/d/0", "d": links}));
    match Grammars::new().matcher(&tokenizer, &constraint, &Reply::default()) {
        Ok(matcher) => assert_eq!(generate(&tokenizer, matcher, &Reply::default(), 0).content, "1"),
        Err(error) => assert!(matches!(error, Error::Schema { .. }), "{error}"),
    }
}
