//! Its converter labels a pre-tokenizer that it does not know `default`, and its engine went by the architecture.

use crate::Array;
use crate::amend::Editor;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";

/// Keys that no other converter writes.
pub(super) const MARKS: [&str; 2] = ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"];

/// Gemma 2's and 3's turns. Ollama keeps its template outside the file. A system message opens the user's turn.
const GEMMA_TEMPLATE: &str = "{{ bos_token }}{% for turn in messages %}\
    {% if loop.first or messages[loop.index0 - 1].role != 'system' %}\
    {{ '<start_of_turn>' + ('model' if turn.role == 'assistant' else 'user') + '\\n' }}{% endif %}\
    {% if turn.role == 'system' %}{{ turn.content + '\\n\\n' }}\
    {% else %}{{ turn.content | trim }}{{ '<end_of_turn>\\n' }}{% endif %}{% endfor %}\
    {{ '<start_of_turn>model\\n' if add_generation_prompt }}";

fn has_token(file: &Editor<'_>, text: &str) -> bool {
    file.get::<Array<'_>>(TOKENS)
        .is_some_and(|all| all.iter().any(|token| token.to() == Some(text.as_bytes())))
}

pub(super) fn respell(file: &mut Editor<'_>) {
    let has_merges = file.get::<Array<'_>>("tokenizer.ggml.merges").is_some_and(|merges| !merges.is_empty());
    if file.architecture == "gemma4" && file.get(MODEL) == Some("llama") && has_merges {
        file.set(MODEL, "gemma4");
    }
    if file.get(MODEL) != Some("gpt2") || !matches!(file.get(PRE), None | Some("" | "default")) {
        return;
    }
    let usual = match file.architecture.as_str() {
        "gptoss" | "gpt-oss" => "gpt-4o",
        "glm4moelite" => "glm4",
        "lfm2" | "lfm2moe" => "lfm2",
        "mistral3" | "nemotron_h" | "nemotron_h_moe" => "tekken",
        "qwen2" | "qwen3" | "qwen3moe" | "qwen3next" | "qwen3vl" | "qwen3vlmoe" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        "llama" if has_token(file, "<|start_header_id|>") => "llama-bpe",
        "llama" if has_token(file, "[TOOL_CALLS]") => "tekken",
        _ => return,
    };
    file.set(PRE, usual);
}

pub(super) fn gemma3(file: &mut Editor<'_>) {
    // The vocabulary goes on past the embedding, with the token that stands for an image.
    if let Some(rows) = file.dimension("token_embd.weight", 1) {
        file.truncate(TOKENS, rows as usize);
    }
    gemma(file);
}

pub(super) fn gemma(file: &mut Editor<'_>) {
    let has_turns = has_token(file, "<start_of_turn>");
    if has_turns || MARKS.iter().any(|key| file.has(key)) {
        file.fill("tokenizer.ggml.add_space_prefix", false);
    }
    if has_turns {
        file.fill("tokenizer.chat_template", GEMMA_TEMPLATE);
    }
}
