"""Small tokenizers of each family's kind, trained on seeded text."""

import functools
import io
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

SIZE = 768
SAMPLE = (
    "It's 2048 tokens,  or 1,234,567 bytes:\n\n\tthe PLAN'S camelCase/path\r\n"
    "café naïve 世界 こんにちは \U0001f999 <|turn|>user\n  done.  "
)
MARKS = " दुनिया"
# The tokens of the ids 0 to 3.
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>"]
TEMPLATE = "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{% endfor %}"

# DeepSeek V2 lists every letter that has a case. Only the first and last ranges are here.
DEEPSEEK_V2 = [
    "[\r\n]",
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\U0001e900-\U0001e943]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
]
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def corpus() -> list[str]:
    """The sample is in it often, so that merges would cross any boundary that a wrong pattern misses."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlucmbky", k=rng.randint(2, 7))) for _ in range(400)]
    lines = [" ".join(rng.choices(words, k=12)) for _ in range(200)]
    return lines + [SAMPLE.replace("<|turn|>", "") + MARKS] * 30


def byte_level(patterns: list[str]) -> Tokenizer:
    """It is trained on unsplit lines, and only then given its patterns."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # GGUF's form of DeepSeek V2 relies on there being no token of two digits, as there is none in its own.
    digits = [pre_tokenizers.Digits(individual_digits=True)] if patterns == DEEPSEEK_V2 else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, to_bytes])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 8, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, *digits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def parts(tokenizer: Tokenizer) -> dict[str, object]:
    """What the tokenizer classes of transformers are built from."""
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def gemma() -> PreTrainedTokenizerFast:
    """As in Gemma's own, a token is all line breaks or has none, and some characters fall back to bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n+|▁*[^▁\n]+"), "isolated")
    reserved = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 8, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator([text.replace("\U0001f999", "") for text in corpus()], trainer)
    return GemmaTokenizer(**parts(tokenizer), mask_token="<pad>", add_bos_token=True)


@functools.cache
def sentencepiece_model() -> bytes:
    """As in Gemma 3's tokenizer.model, line breaks and runs of spaces are user-defined pieces."""
    model = io.BytesIO()
    roles: dict[str, Any] = {}
    for index, token in enumerate(SPECIAL):
        roles |= {f"{token.strip('<>')}_id": index, f"{token.strip('<>')}_piece": token}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in corpus() for line in text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE - 8,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["\n", "\n\n", "▁▁"],
        minloglevel=2,
        **roles,
    )
    return model.getvalue()


@functools.cache
def build(kind: str) -> PreTrainedTokenizerFast:
    """`kind` is "gemma", "sentencepiece", or GGUF's name for a pre-tokenizer."""
    if kind == "gemma":
        tokenizer = gemma()
    elif kind == "sentencepiece":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.model").write_bytes(sentencepiece_model())
            tokenizer = GemmaTokenizer.from_pretrained(folder, mask_token="<pad>", add_bos_token=True)
    elif kind in ("qwen2", "qwen35"):
        own = Qwen2Tokenizer if kind == "qwen2" else Qwen3_5Tokenizer
        tokenizer = own(**parts(byte_level([])), unk_token=None, eos_token="<eos>", pad_token="<pad>")
    else:
        several = {"deepseek-llm": DEEPSEEK_V2, "deepseek-v3": DEEPSEEK_V3}
        inner = byte_level(several.get(kind) or [GGUF_PRE_TOKENIZER_SPLITS[kind]])
        inner.model.ignore_merges = kind in ("llama-bpe", "tekken")
        inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>")
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True, normalized=False)])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save(kind: str, folder: Path) -> None:
    build(kind).save_pretrained(folder)
    if kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
