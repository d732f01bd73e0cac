//! What the prefix cache keeps, and that what comes from it is what would have been computed.

use plimsoll_engine::{Input, Message, Mode, Request, Text};
use plimsoll_tests::{Spec, relative_error, with_mtp};
use serde_json::json;

use crate::clients::{Clients, continuing, random_tokens, spec};
use crate::drafting;
use crate::library::load;
use crate::unread::seeded;

const KINDS: [&str; 3] = ["llama", "gemma3", "qwen35"];
const SERVING: &str = "-np 4 -ctxcp 2 --cache-ram 0";

/// Conversations that grow, fork and go back, with answers that are cut off, in a pool that holds only a few. Every
/// prompt's logits must be those of `cold`, which caches nothing. Returns the share of tokens that were reused.
pub fn converse(mut clients: Clients, mut cold: plimsoll_engine::Engine, seed: u64) -> f64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut talks = vec![random_tokens(&mut rng, 70); 6];
    let mut asked = 0;
    let mut cached = 0;
    for _ in 0..12 {
        let mut round = Vec::new();
        for _ in 0..rng.usize(1..5) {
            let talk = &mut talks[rng.usize(..6)];
            if talk.len() > 190 || rng.u32(..5) == 0 {
                talk.truncate(rng.usize(1..=talk.len().min(150)));
            }
            let count = rng.usize(0..50);
            talk.extend(random_tokens(&mut rng, count));
            let mut request = continuing(talk, rng.usize(0..14));
            request.n = rng.usize(1..3);
            let answer = clients.submit(request);
            let scoring = Request::new([Input::Tokens(talk.clone())]).mode(Mode::Score { from: talk.len() });
            round.push((talk.clone(), answer, clients.submit(scoring)));
            if rng.u32(..3) == 0 {
                let gone = clients.submit(continuing(talk, 60));
                (0..rng.u32(..6)).for_each(|_| clients.step());
                clients.scheduler.cancel(gone, &mut drop);
            }
        }
        for (prompt, answer, scoring) in round {
            let ending = clients.answers(answer).remove(0).ending;
            clients.wait(scoring);
            cold.truncate(0, 0).unwrap();
            let error = relative_error(&clients.logits[&scoring], cold.feed(0, &prompt).unwrap());
            assert!(error < 5e-3, "{error} at {} tokens", prompt.len());
            asked += prompt.len();
            cached += ending.cached_tokens;
            talks
                .iter_mut()
                .filter(|talk| **talk == prompt)
                .take(1)
                .for_each(|talk| talk.extend(&ending.tokens));
        }
    }
    let mut engine = clients.scheduler.into_engine();
    assert_eq!(engine.room(), engine.plan().context, "pages have leaked");
    assert!(engine.feed(0, &[1]).is_ok());
    cached as f64 / asked as f64
}

#[test]
fn cached_prefixes_give_the_logits_of_a_cold_run_wherever_they_were_kept() {
    let architectures = ["llama", "gemma3", "qwen35", "lfm2", "gpt-oss", "deepseek2", "nemotron_h"];
    for (seed, architecture) in (0..).zip(architectures) {
        let spec = Spec::gallery().into_iter().find(|(_, spec)| spec.architecture == architecture).unwrap().1;
        let share = |flags: &str| converse(Clients::new(&spec, flags), load(&spec, &[]).0, seed);
        let tight = share("-c 320 -ub 48 -np 3 -ctxcp 1 --cache-ram 0");
        let with_ram = share("-c 320 -ub 48 -np 3 -ctxcp 1 --cache-ram 32");
        assert!(with_ram > tight && with_ram > 0.45, "{architecture}: {tight} and {with_ram}");
        share("-c 320 -np 1 -ctxcp 0 --cache-ram 1 --prompt-lookup on");
        share("-c 512 -np 2 -ctxcp 0 --cache-ram 0");
    }
}

#[test]
fn so_they_do_with_long_rope_and_with_a_drafter() {
    let phi = seeded("phi3-extras");
    let original = ("--override-kv", "phi3.rope.scaling.original_context_length=int:120");
    let clients = Clients::new(&phi, &format!("-c 512 -np 2 --cache-ram 8 {} {}", original.0, original.1));
    assert!(converse(clients, load(&phi, &[original]).0, 1) > 0.2);

    let text = || -> Text { load(&Spec::llama(), &[]).1 };
    let small = [("-c", "320"), ("-np", "2"), ("-ctxcp", "1"), ("--cache-ram", "8")];
    let mut long_rope = phi.contents();
    long_rope.metadata.set("phi3.rope.scaling.original_context_length", 120u32);
    // A window that no layer has.
    let mut unwindowed = spec("gemma3").contents();
    unwindowed.metadata.set("gemma3.attention.sliding_window_pattern", 1u32);
    for (model, drafter, flag) in [
        (spec("llama").contents(), Some(long_rope), ("--draft-max", "3")),
        (unwindowed, None, ("-t", "1")),
        (with_mtp(("qwen35", 0), false), None, ("--mtp", "on")),
        (spec("llama").contents(), Some(spec("qwen35").contents()), ("--draft-max", "3")),
        (spec("gemma3").contents(), Some(spec("llama").contents()), ("--draft-max", "3")),
    ] {
        let engine = drafting::load(&model, drafter.as_ref(), &[&small[..], &[flag]].concat()).unwrap();
        converse(Clients::of(engine, text()), drafting::load(&model, None, &[]).unwrap(), 2);
    }
}

#[test]
fn the_mtp_block_still_drafts_for_a_conversation_that_comes_back_from_host_memory() {
    let flags = [("-c", "256"), ("-np", "2"), ("-ctxcp", "1"), ("--cache-ram", "8"), ("--mtp", "on")];
    let engine = drafting::load(&with_mtp(("qwen35", 0), false), None, &flags).unwrap();
    let mut clients = Clients::of(engine, load(&Spec::llama(), &[]).1);
    let mut rng = fastrand::Rng::with_seed(1);
    let [one, other] = [(); 2].map(|()| random_tokens(&mut rng, 230));
    let first = clients.ask(continuing(&one, 12)).ending;
    clients.cached(&other);
    let again = clients.ask(continuing(&one, 12)).ending;
    assert!(again.cached_tokens > 200 && again.draft.proposed > 0, "{again:?}");
    assert_eq!(again.tokens, first.tokens);
}

#[test]
fn conversations_are_limited_by_bytes_and_not_by_sequences() {
    for architecture in KINDS {
        let mut clients = Clients::new(&spec(architecture), &format!("-c 8192 {SERVING}"));
        let mut rng = fastrand::Rng::with_seed(1);
        let mut talks = Vec::from_iter((0..8).map(|_| random_tokens(&mut rng, 200)));
        for turn in 0..3 {
            for talk in &mut talks {
                let cached = clients.cached(talk);
                assert!(turn == 0 || cached + 60 >= talk.len(), "{architecture}: {cached} of {}", talk.len());
                talk.extend(random_tokens(&mut rng, 50));
            }
        }
    }
}

#[test]
fn short_prompts_do_not_push_out_a_long_one_until_it_has_aged() {
    for architecture in KINDS {
        let mut clients = Clients::new(&spec(architecture), &format!("-c 1536 {SERVING}"));
        let mut rng = fastrand::Rng::with_seed(1);
        let long = random_tokens(&mut rng, 1000);
        clients.cached(&long);
        for len in [1, 50].repeat(20) {
            clients.cached(&random_tokens(&mut rng, len));
        }
        assert!(clients.cached(&long) >= 992, "{architecture}");
        for _ in 0..30 {
            clients.cached(&random_tokens(&mut rng, 300));
        }
        assert!(clients.cached(&long) < 900, "{architecture}");
    }
}

#[test]
fn checkpoints_are_where_the_template_forks() {
    // Reasoning is kept only after the last question, so a new question changes the earlier turns.
    let template = "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}\
        {% set ns.last = loop.index0 %}{% endif %}{% endfor %}{% for m in messages %}<|{{ m.role }}|>\
        {% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}\
        {{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>\
        {% endfor %}<|assistant|><think>";
    for architecture in KINDS {
        let (engine, _) = load(&spec(architecture), &[("-np", "4"), ("-ctxcp", "2"), ("-c", "4096")]);
        let mut contents = spec(architecture).contents();
        contents.metadata.set("tokenizer.chat_template", template);
        let file = crate::sandbox::Sandbox::empty();
        contents.write(&file.path("t.gguf")).unwrap();
        let text = Text::new(plimsoll_engine::Gguf::open(file.path("t.gguf")).unwrap().header()).unwrap();
        let mut clients = Clients::of(engine, text);
        let mut ask = |messages: &[Message]| clients.ask(Request::chat(messages).max_tokens(2)).ending;

        let system = Message::system("Keep the harbour log tidy. ".repeat(8));
        let mut said =
            vec![system.clone(), Message::user("When is high water in the outer harbour? ".repeat(3))];
        let first = ask(&said).prompt_tokens;
        let mut before = first;
        for round in 0..10 {
            let call = plimsoll_engine::ToolCall::new(format!("c{round}"), "tide", &json!({}));
            let mut thinking = Message::assistant("");
            thinking.reasoning = format!("Try port {round}.");
            thinking.tool_calls.push(call.clone());
            said.extend([thinking, Message::tool_result(&call, "No data.")]);
            let ending = ask(&said);
            assert!(ending.cached_tokens + 32 > before, "{architecture}, round {round}: {ending:?}");
            before = ending.prompt_tokens;
        }
        said.extend([Message::assistant("At noon."), Message::user("And low water? ".repeat(4))]);
        let next = ask(&said);
        assert!(next.cached_tokens + 32 > first, "{architecture}: {next:?}");
        said.pop();
        said.push(Message::user("And the wind?"));
        assert!(ask(&said).cached_tokens + 120 > next.prompt_tokens, "{architecture}");
        assert!(
            ask(&[system.clone(), Message::user("Hello")]).cached_tokens > system.content.len(),
            "{architecture}"
        );
    }
}

#[test]
fn salts_share_nothing_in_the_pool_in_host_memory_or_while_they_run() {
    for flags in ["-c 1024 -np 4 -ctxcp 2", "-c 256 -np 4 -ctxcp 2 --cache-ram 8"] {
        for architecture in KINDS {
            let mut clients = Clients::new(&spec(architecture), flags);
            let secret = random_tokens(&mut fastrand::Rng::with_seed(1), 200);
            let salted = |salt: Option<&str>| {
                let mut request = continuing(&secret, 1);
                request.cache_salt = salt.map(Into::into);
                request
            };
            let together = [Some("a"), Some(""), None].map(|salt| clients.submit(salted(salt)));
            assert_eq!(together.map(|request| clients.answers(request)[0].ending.cached_tokens), [0; 3]);
            let cached =
                [Some("b"), Some("a"), None].map(|salt| clients.ask(salted(salt)).ending.cached_tokens);
            assert_eq!(
                cached.map(|count| count >= 192),
                [false, true, true],
                "{architecture} {flags}: {cached:?}"
            );
        }
    }
}

#[test]
fn choices_on_one_stem_are_scored_once() {
    for architecture in KINDS {
        let mut rng = fastrand::Rng::with_seed(1);
        let stem = random_tokens(&mut rng, 300);
        let choices = [(); 4].map(|()| [&stem[..], &random_tokens(&mut rng, 12)].concat());
        let scoring = |choices: &[Vec<u32>], alternatives| {
            let mut request = continuing(&[], 1).logprobs(alternatives);
            request.inputs = Vec::from_iter(choices.iter().cloned().map(Input::Tokens));
            request.echo = true;
            request
        };
        let mut clients = Clients::new(&spec(architecture), SERVING);
        let request = clients.submit(scoring(&choices, 2));
        let together = clients.answers(request);
        let cached = Vec::from_iter(together.iter().map(|answer| answer.ending.cached_tokens));
        assert_eq!(cached, [0, 299, 299, 299], "{architecture}");
        // Fewer alternatives are in the cache too, and more are not.
        assert!(clients.ask(scoring(&choices[3..], 1)).ending.cached_tokens >= 299, "{architecture}");
        assert_eq!(clients.ask(scoring(&choices[3..], 3)).ending.cached_tokens, 0, "{architecture}");

        for (found, choice) in together.iter().zip(&choices) {
            let mut cold = scoring(std::slice::from_ref(choice), 2);
            cold.cache_prompt = false;
            let expected = clients.ask(cold);
            assert_eq!((expected.ending.cached_tokens, found.logprobs.len()), (0, choice.len() + 1));
            for (found, expected) in found.logprobs.iter().zip(&expected.logprobs) {
                assert_eq!((&found.bytes, found.top.len()), (&expected.bytes, expected.top.len()));
                assert!((found.logprob.unwrap_or(9.0) - expected.logprob.unwrap_or(9.0)).abs() < 0.02);
            }
        }
    }
}

#[test]
fn cached_prefixes_have_their_indexers_keys_compressed_entries_and_last_tokens() {
    for (seed, name) in (0..).zip(crate::sparse::NAMES) {
        let spec = seeded(name);
        let clients = Clients::new(&spec, "-c 320 -ub 48 -np 3 -ctxcp 1 --cache-ram 32");
        let share = converse(clients, load(&spec, &[]).0, seed);
        assert!(share > 0.45, "{name}: {share}");
    }
}
