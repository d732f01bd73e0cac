//! Pre-tokenizers: the rules that split a text into words, across which BPE never merges.

mod chars;
mod patterns;

pub(crate) use chars::is_punctuation;
use patterns::*;

/// What a value of `tokenizer.ggml.pre` means.
pub(crate) struct Rules {
    /// The values, separated by spaces.
    names: &'static str,
    /// Each pattern divides every word that the one before it left, into matches and the gaps between them.
    passes: &'static [Pattern],
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub add_bos: bool,
    /// The default for `tokenizer.ggml.bos_token_id`.
    pub default_bos: Option<u32>,
    /// A text also gets its closing token by default, and the two may be named as CLS and SEP.
    pub is_encoder: bool,
    /// The default for `tokenizer.ggml.normalizer.nfc`.
    pub nfc: bool,
}

const fn rules(names: &'static str, passes: &'static [Pattern]) -> Rules {
    Rules {
        names,
        passes,
        whole_words: false,
        add_bos: false,
        default_bos: Some(11),
        is_encoder: false,
        nfc: false,
    }
}

const fn encoder(names: &'static str) -> Rules {
    Rules { add_bos: true, default_bos: None, is_encoder: true, ..rules(names, &[gpt2]) }
}

static TABLE: [Rules; 21] = [
    rules("default", &[punctuation::<false>, gpt2, numbers::<{ usize::MAX }>, three_digits]),
    rules("gpt-2 mpt olmo phi-2 jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum", &[gpt2]),
    encoder("roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"),
    Rules { nfc: true, ..encoder("modern-bert") },
    rules("smollm starcoder refact command-r codeshell exaone minerva-7b", &[numbers::<1>, gpt2]),
    rules("falcon", &[punctuation::<true>, gpt2, three_digits]),
    Rules {
        whole_words: true,
        add_bos: true,
        ..rules("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano", &[llama3::<3>])
    },
    rules("dbrx smaug-bpe", &[llama3::<3>]),
    Rules { whole_words: true, default_bos: None, ..rules("glm4 glm5 chatglm-bpe", &[llama3::<3>]) },
    rules(
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open grok-2 bailingmoe \
         bailingmoe2 llada-moe",
        &[llama3::<1>],
    ),
    rules("qwen35", &[qwen35]),
    Rules { whole_words: true, add_bos: true, ..rules("tekken pixtral", &[tekken]) },
    rules("gpt-4o llama4 kanana2 minimax-m2", &[gpt4o]),
    Rules { whole_words: true, default_bos: None, ..rules("inkling2", &[gpt4o]) },
    rules("kimi-k2", &[kimi]),
    rules(
        "deepseek-llm",
        &[
            line_break,
            cased_letters,
            wide_punctuation,
            final_spaces,
            asian_scripts,
            numbers::<{ usize::MAX }>,
        ],
    ),
    rules("deepseek-coder", &[line_break, spaced_letters, spaced_punctuation, asian_scripts, numbers::<1>]),
    rules("deepseek-v3 hunyuan-dense joyai-llm", &[numbers::<3>, han_and_kana, deepseek3]),
    rules("bloom poro-chat gpt3-finnish", &[bloom]),
    rules("viking", &[bloom, numbers::<1>]),
    rules("seed-coder", &[seed_coder]),
];

impl Rules {
    /// The rules with this name. An empty name is "default".
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = if name.is_empty() { "default" } else { name };
        TABLE.iter().find(|rules| rules.names.split(' ').any(|known| known == name))
    }

    /// Visits the words of `text`, in linear time. None is empty, and together they are the text.
    pub fn split<'a>(&self, text: &'a str, visit: &mut impl FnMut(&'a str)) {
        split(self.passes, text, visit);
    }
}

fn split<'a>(passes: &[Pattern], text: &'a str, visit: &mut impl FnMut(&'a str)) {
    if text.is_empty() {
        return;
    }
    let [pattern, later @ ..] = passes else { return visit(text) };
    let mut gap = 0;
    let mut at = 0;
    while at < text.len() {
        match pattern(&text[at..]) {
            Step::Match(rest) => {
                let end = text.len() - rest.len();
                split(later, &text[gap..at], visit);
                split(later, &text[at..end], visit);
                gap = end;
                at = end;
            }
            Step::Skip(rest) => at = text.len() - rest.len(),
        }
    }
    split(later, &text[gap..], visit);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words<'a>(name: &str, text: &'a str) -> Vec<&'a str> {
        let mut words = Vec::new();
        Rules::named(name).unwrap().split(text, &mut |word| words.push(word));
        words
    }

    #[test]
    fn each_family_splits_in_its_own_places() {
        // Each text is given with a `¦` at every place where it is split.
        let cases = [
            ("", "it¦'¦s¦ ¦$¦123¦45¦ `"),
            ("gpt-2", "it¦'s¦ IT¦'¦S¦  ¦ 12345¦ ?!¦\n¦\n¦x¦  "),
            ("smollm", "in¦  ¦2¦0¦²¦ it¦'ll"),
            ("falcon", "a¦ ¦`+¦b¦ ¦123¦456¦7"),
            ("llama-bpe", "IT¦'S¦ ¦123¦45¦(a¦ ?!\n\n¦ \n¦ ¦ e¦\u{301}x"),
            ("qwen2", "a¦ ¦1¦2¦\tb"),
            ("qwen35", "e\u{301}x¦ !¦1¦\u{301}a"),
            ("seed-coder", "a¦ ?¦\n¦1¦2"),
            ("tekken", "camel¦Case¦ XMLHttp¦ É¦AB¦ it¦'s¦1¦2¦.\n/¦a"),
            ("pixtral", "camel¦Case¦ ¦1¦2"),
            ("gpt-4o", "camel¦Case¦ IT'S¦ ¦123¦4¦ हिन्दी¦1¦\u{301}¦AB"),
            ("kimi-k2", "camelCase¦ IT'S¦ ¦漢字¦の¦ ¦123¦4¦ ?\n¦/¦1"),
            ("deepseek-llm", "a¦ b¦\n¦\n¦ !?¦漢字¦123¦ é¦  "),
            ("deepseek-coder", "a¦\tb¦ ...¦漢字¦1¦2"),
            ("deepseek-v3", "a¦.bc¦ ¦123¦4¦漢の¦ +=\n¦~+"),
            ("bloom", "a1¦ b-c¦, (¦d¦。"),
            ("viking", "a¦1¦2¦ b"),
        ];
        for (name, marked) in cases {
            assert_eq!(words(name, &marked.replace('¦', "")).join("¦"), marked, "{name}");
        }
    }

    #[test]
    fn no_name_is_in_two_rows() {
        for rules in &TABLE {
            assert!(rules.names.split(' ').all(|name| std::ptr::eq(Rules::named(name).unwrap(), rules)));
        }
    }

    #[test]
    fn words_add_up_to_the_text() {
        let alphabet: Vec<char> = "asAZéÉ漢の1٣'/~!。€ \t\r\n\u{A0}\u{3000}\u{301}\0🦙".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for rules in TABLE.iter().cycle().take(TABLE.len() * 200) {
            let text: String = (0..rng.usize(..20)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let mut joined = String::new();
            rules.split(&text, &mut |word| {
                assert!(!word.is_empty());
                joined += word;
            });
            assert_eq!(joined, text);
        }
    }

    /// A pattern that rescanned each run from every position would take half a billion steps here.
    #[test]
    fn long_runs_are_split_in_linear_time() {
        for unit in ["A", " "] {
            let text = unit.repeat(30_000) + "\0";
            for rules in &TABLE {
                let mut bytes = 0;
                rules.split(&text, &mut |word| bytes += word.len());
                assert_eq!(bytes, text.len());
            }
        }
    }
}
