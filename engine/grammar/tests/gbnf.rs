//! A GBNF grammar allows exactly the texts that it describes.

use std::collections::BTreeSet;

use plimsoll_fixtures::text::Model;
use plimsoll_fixtures::text::templates::{Fixture, question, source};
use plimsoll_grammar::{Constraint, Error, Grammars, Matcher, limits};
use plimsoll_text::{Options, Reply, Tokenizer};

const JSON: &str = r#"
root ::= value
value ::= (object | list | string | "-"? [0-9]+ | "null") space
object ::= "{" space (member ("," space member)*)? "}"
member ::= string ":" space value
list ::= "[" space (value ("," space value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\n] | "u" [0-9a-f]{4}))* "\""
space ::= ([ \n] space)?
"#;

struct Rig {
    fixture: Fixture,
    grammars: Grammars,
    reply: Reply,
}

impl Rig {
    fn new() -> Self {
        Self { fixture: Fixture::new("x"), grammars: Grammars::new(), reply: Reply::default() }
    }

    fn matcher(&self, grammar: &str) -> Result<Matcher, Error> {
        self.grammars.matcher(&self.fixture.tokenizer, &Constraint::Grammar(grammar.into()), &self.reply)
    }

    /// Whether the masks let a model write `text`, and then end.
    fn allows(&self, grammar: &str, text: &str) -> bool {
        let tokenizer = &self.fixture.tokenizer;
        let mut matcher = self.matcher(grammar).unwrap();
        let tokens = tokenizer.encode(text, Options::PLAIN.parse_special(true));
        tokens.into_iter().chain(tokenizer.eos()).all(|token| {
            let is_allowed = allowed(tokenizer, &mut matcher).contains(&token);
            assert_eq!(matcher.accept(token).is_ok(), is_allowed, "{grammar}: {text}");
            is_allowed
        })
    }
}

fn allowed(tokenizer: &Tokenizer, matcher: &mut Matcher) -> BTreeSet<u32> {
    let mut logits = vec![0.0; tokenizer.len()];
    matcher.mask(&mut logits).unwrap();
    (0..).zip(logits).filter_map(|(token, logit)| (logit == 0.0).then_some(token)).collect()
}

#[test]
fn each_construct_matches_what_it_should() {
    let rig = Rig::new();
    let multi_line =
        "# first\r\nroot ::= # here\n  (\n \"a\" # inside\n | b-2\n ) |\n \"c\"\r\n\nb-2 ::= \"#\" # last";
    let cases: &[(&str, &[&str], &[&str])] = &[
        (r#"root ::= "a" | "bc" | "#, &["a", "bc", ""], &["b", "abc"]),
        (r"root ::= [a-cx-]+ [\]\[^]", &["ab-x]", "c^"], &["d]", "]"]),
        (r"root ::= [^a-c\n]*", &["", "dé日😀"], &["da", "\n", "<|go|>"]),
        (r"root ::= . .", &["é😀", "\n\0"], &["é", "abc"]),
        (r#"root ::= "\x41\u00e9\U0001F600\t\"\\" [\xe0-\xff]"#, &["Aé😀\t\"\\é"], &["Aé😀\t\"\\e"]),
        (r"root ::= [ぁ-ゟ] [\uD000-\uD900]", &["あ퀀"], &["ア퀀"]),
        (
            r#"root ::= "ab"{2} "c"{ 1 , 2 } "d"{2,} "e"{0}"#,
            &["ababcdd", "ababccddd"],
            &["abcdd", "ababcccdd", "ababcd", "ababcdde"],
        ),
        (r#"root ::= ("a"{2,3} "b"?){2}"#, &["aaaa", "aaabaab"], &["aaa", "aaaaaaa"]),
        (multi_line, &["a", "#", "c"], &["", "b"]),
        ("root ::= \"a\"\nroot ::= \"b\"", &["b"], &["a"]),
        // A lexer that took the longest match would refuse these.
        ("root ::= x \"ab\"\nx ::= \"a\"+ | \"(\" x", &["aab", "(aaab"], &["ab"]),
        (
            r#"root ::= <think> !</think>* </think> "."*"#,
            &["<think>a<|go|></think>.", "<think></think>"],
            &["<think>a", "<think></think></think>"],
        ),
        (r"root ::= <[97,99-100]> !<[0-119]>", &["ax", "d<|go|>"], &["bx", "aa"]),
        (r#"root ::= "<b>" | "<|go|>""#, &["<b>"], &["<|go|>"]),
        (
            JSON,
            &[r#"{"a": [1, -2, {"é\n\u00e9": null}] , "": {} } "#],
            &[r#"{"a": [1,]}"#, r#"["\u00"]"#, "[[]"],
        ),
    ];
    for (grammar, inside, outside) in cases {
        inside.iter().for_each(|text| assert!(rig.allows(grammar, text), "{grammar}: {text}"));
        outside.iter().for_each(|text| assert!(!rig.allows(grammar, text), "{grammar}: {text}"));
    }
}

#[test]
fn an_error_has_its_line_and_its_cause() {
    let rig = Rig::new();
    let deep = format!("root ::= {}", "(".repeat(limits::GRAMMAR_DEPTH + 1));
    let cases = [
        ("", "it has no rule named root"),
        ("root = \"a\"", "line 1: expected ::=, not '='"),
        ("\n\nroot ::= \"a\n\n", "line 3: a string is never closed"),
        ("root ::= (\"a\"\nb ::= \"b\"", "line 2: expected a ) for the ( of line 1, not ':'"),
        ("root ::= \"a\"\n  | \"b\"", "line 2: expected a rule's name, not '|'"),
        ("root ::= a |\na ::= \"a\"", "line 2: a rule starts here, and the one before it has not ended"),
        ("root ::= a\na ::= (\n b)", "line 3: the rule \"b\" is not defined"),
        ("root ::= * \"a\"", "line 1: expected an item or the end of the line, not '*'"),
        (r"root ::= [\d]", r"line 1: there is no escape \d"),
        (r#"root ::= "\u12""#, r"line 1: \u needs 4 hexadecimal digits"),
        ("root ::= [z-a]", "line 1: the range from U+007A to U+0061 runs backwards"),
        ("root ::= []", "line 1: a character class matches nothing"),
        ("root ::= .{3,2}", "line 1: {3,2} counts backwards"),
        ("root ::= <nothing>", "line 1: \"<nothing>\" is not one token of this model"),
        ("root ::= <[4000000000]>", "line 1: there is no token 4000000000: the model has 313"),
        (
            "root ::= \"a\" </s>",
            "line 1: that token ends the turn, which happens by itself where the grammar ends",
        ),
        (
            "root ::= \"(\" a\na ::= b (a \"+\"){2,3}\nb ::= \"b\"?",
            "line 2: the rule \"a\" is left-recursive; use * or + to repeat",
        ),
        ("root ::= .{4000000000}", "with its repetitions written out, it has over 300000 elements"),
        (&deep, "line 1: parentheses nest over 2000 deep"),
    ];
    for (grammar, expected) in cases {
        assert_eq!(rig.matcher(grammar).unwrap_err().to_string(), expected);
    }
}

/// A random expression over "a", "b" and three rules, with the texts of up to [`LONGEST`] letters that it matches.
enum Tree {
    Letter(char),
    Rule(usize),
    Both(Box<[Self; 2]>),
    Either(Box<[Self; 2]>),
    Repeat(Box<Self>, usize, Option<usize>),
}

const LONGEST: usize = 5;
const NAMES: [&str; 3] = ["root", "x", "y"];

fn joined(starts: &BTreeSet<String>, ends: &BTreeSet<String>) -> BTreeSet<String> {
    let all = starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
    all.filter(|text| text.len() <= LONGEST).collect()
}

impl Tree {
    fn random(rng: &mut fastrand::Rng, depth: usize) -> Self {
        let mut child = || Self::random(&mut rng.fork(), depth.saturating_sub(1));
        let children = (depth > 0).then(|| Box::new([child(), child()]));
        match (children, rng.usize(..6)) {
            (None, 0 | 1) => Self::Rule(rng.usize(..3)),
            (None, _) => Self::Letter(if rng.bool() { 'a' } else { 'b' }),
            (Some(children), 0..=2) => Self::Both(children),
            (Some(children), 3 | 4) => Self::Either(children),
            (Some(children), _) => {
                let least = rng.usize(..3);
                Self::Repeat(Self::Either(children).into(), least, rng.bool().then(|| least + rng.usize(..3)))
            }
        }
    }

    fn gbnf(&self) -> String {
        match self {
            Self::Letter(letter) => format!("\"{letter}\""),
            Self::Rule(rule) => NAMES[*rule].into(),
            Self::Both(pair) => format!("({} {})", pair[0].gbnf(), pair[1].gbnf()),
            Self::Either(pair) => format!("({} | {})", pair[0].gbnf(), pair[1].gbnf()),
            Self::Repeat(item, least, most) => {
                format!(
                    "{}{{{least},{}}}",
                    item.gbnf(),
                    most.map(|most| most.to_string()).unwrap_or_default()
                )
            }
        }
    }

    fn texts(&self, rules: &[BTreeSet<String>; 3]) -> BTreeSet<String> {
        match self {
            Self::Letter(letter) => [letter.to_string()].into(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Both(pair) => joined(&pair[0].texts(rules), &pair[1].texts(rules)),
            Self::Either(pair) => &pair[0].texts(rules) | &pair[1].texts(rules),
            Self::Repeat(item, least, most) => {
                let once = item.texts(rules);
                let powers =
                    std::iter::successors(Some([String::new()].into()), |power| Some(joined(power, &once)));
                powers.take(most.unwrap_or(LONGEST) + 1).skip(*least).flatten().collect()
            }
        }
    }
}

#[test]
fn random_grammars_allow_exactly_their_languages() {
    let model = Model::bpe(&["a b", "b a", "ab a", "b b"]).set("ggml.eos_token_id", 0u32);
    let tokenizer = model.tokenizer();
    let grammars = Grammars::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut compared = 0;
    for _ in 0..150 {
        let trees = [(); 3].map(|()| Tree::random(&mut rng, 3));
        let grammar = String::from_iter(
            NAMES.iter().zip(&trees).map(|(name, tree)| format!("{name} ::= {}\n", tree.gbnf())),
        );
        let start = || grammars.matcher(&tokenizer, &Constraint::Grammar(grammar.clone()), &Reply::default());
        if let Err(error) = start() {
            assert!(error.to_string().contains("left-recursive"), "{grammar}{error}");
            continue;
        }
        let mut languages = <[BTreeSet<String>; 3]>::default();
        loop {
            let larger = trees.each_ref().map(|tree| tree.texts(&languages));
            if std::mem::replace(&mut languages, larger) == languages {
                break;
            }
        }
        for bits in 1..2usize << LONGEST {
            let text =
                String::from_iter((0..bits.ilog2()).map(|bit| if bits >> bit & 1 == 0 { 'a' } else { 'b' }));
            let mut matcher = start().unwrap();
            let mut tokens = tokenizer.encode(&text, Options::PLAIN).into_iter().chain([0]);
            let is_allowed = tokens.all(|token| {
                allowed(&tokenizer, &mut matcher).contains(&token) && matcher.accept(token).is_ok()
            });
            assert_eq!(is_allowed, languages[0].contains(&text), "{grammar}{text}");
            compared += usize::from(is_allowed);
        }
    }
    assert!(compared > 100, "{compared}");
}

#[test]
fn long_and_ambiguous_texts_stay_within_the_limits() {
    let rig = Rig::new();
    // It has two to the power of its depth stacks.
    let nested = r#"root ::= "(" root ")" | "(" root "]" | """#;
    assert!(rig.allows(nested, &("(".repeat(500) + &")]".repeat(250))));
    // Its states fill the cache many times over.
    let counted = r#"root ::= "[" ("(" .{3000} ")" | root) "]""#;
    let text = |count| format!("[[[({})]]]", "é".repeat(count));
    assert!(rig.allows(counted, &text(3000)) && !rig.allows(counted, &text(2999)));
    assert!(rig.allows(r#"root ::= (("a"{1000}){1000}){1000} | "b""#, "b"));

    // Each of its rules may return to any of 3,000 places.
    let chain = String::from_iter((0..1000).map(|rule| format!("r{rule} ::= \"a\" | r{}\n", rule + 1)));
    let costly = rig.matcher(&format!("root ::= (r0 | \"\"){{3000}}\n{chain}r1000 ::= \"b\""));
    assert_eq!(costly.unwrap_err(), Error::Failed("the grammar is too ambiguous to follow".into()));
}

#[test]
fn the_model_may_think_first_unless_the_grammar_has_the_thinking() {
    let yes = r#"root ::= "yes""#;
    let with = |name: &str| {
        let fixture = Fixture::new(&source(name));
        Rig { reply: fixture.prompt(&question()).reply, fixture, grammars: Grammars::new() }
    };
    let open = with("xml");
    assert!(open.allows(yes, "Is <</b> it?</think>\n\nyes"));
    assert!(!open.allows(yes, "yes") && !open.allows(yes, "Hm</think>no</think>yes"));
    let whole = r#"root ::= "Hm</think>yes""#;
    assert!(open.allows(whole, "Hm</think>yes") && !open.allows(whole, "Oh</think>Hm</think>yes"));

    let harmony = with("harmony");
    let answer = "<|channel|>final<|message|>yes";
    assert!(harmony.allows(yes, answer) && !harmony.allows(yes, "yes"));
    assert!(
        harmony.allows(yes, &format!("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{answer}"))
    );
}
