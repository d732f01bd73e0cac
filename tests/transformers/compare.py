"""Checks conversions against transformers and llama.cpp. README.md says what is compared."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import checkpoints
import vocabularies
from cases import BEYOND_DEFAULTS, CASES, Case

# Longer than every window, and than the original contexts of LongRoPE.
TOKENS = [int(token) for token in np.random.default_rng(1).integers(4, 390, 80)]
# The largest relative error at any position. Rounding in F32 gives a tenth of it.
TOLERANCE = 2e-4
# llama.cpp looks Gemma's GELU up in a table of 16-bit floats.
GELU_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Programs:
    converter: Path
    plimsoll: Path
    logits: Path
    llama: Path


@dataclass(frozen=True)
class Result:
    text: str
    passed: bool


def run(*command: object, given: str = "") -> str:
    done = subprocess.run([str(part) for part in command], input=given.encode(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stderr.decode()[-600:].strip()}")
    return done.stdout.decode()


def compare_logits(programs: Programs, case: Case, folder: Path, model: Path) -> Iterator[Result]:
    expected = checkpoints.logits(case.architecture, folder, TOKENS)
    tokens, out = ",".join(map(str, TOKENS)), folder / "logits.f32"
    exact = ["-c", 1024, "-ctk", "f32", "-ctv", "f32", "-t", 1, "--backend", "cpu"]
    commands: dict[str, list[object]] = {
        "plimsoll": [programs.plimsoll, "score", model, "--tokens", tokens, "--logits", out, *exact],
        "llama.cpp": [programs.logits, model, out, tokens],
    }
    for reader, command in commands.items():
        run(*command)
        found: np.ndarray = np.fromfile(out, np.float32).reshape(expected.shape)
        error = float((np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
        cause = case.differs.get(reader)
        # A known difference is still held to a bound, and one that has gone must be struck off.
        tolerance = GELU_TOLERANCE if reader == "llama.cpp" and case.name.startswith("gemma") else TOLERANCE
        passed = tolerance < error < 0.2 if cause else error < tolerance
        yield Result(f"{reader} {error:.0e}" + (f" ({cause})" if cause else ""), passed)


def compare_tokens(programs: Programs, case: Case, folder: Path, model: Path) -> Result:
    # With these two patterns, llama.cpp b9222 ends a word at a combining mark.
    text = vocabularies.SAMPLE + ("" if case.tokenizer in ("tekken", "gpt-4o") else vocabularies.MARKS)
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    ours = json.loads(run(programs.plimsoll, "tokenize", model, "--json", given=text))["tokens"]
    command = [programs.llama / "llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(run(*command, given=text))
    template = gguf.GGUFReader(model).fields["tokenizer.chat_template"].contents()
    if ours == theirs == expected and template == vocabularies.TEMPLATE:
        return Result("tokens", True)
    return Result(f"tokens {expected}, plimsoll's {ours}, llama.cpp's {theirs}, template {template!r}", False)


def compare_mix(programs: Programs, case: Case, folder: Path, model: Path) -> Result:
    """Both quantize to Q4_K_M, the type with the most exceptions, and both readers load ours."""
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    run(programs.converter, folder, ours, "q4_k_m")
    run(programs.llama / "llama-quantize", model, theirs, "q4_k_m", 1)
    run(programs.plimsoll, "score", ours, "--tokens", "4,5", "-c", 256, "-t", 1)
    run(programs.logits, ours, folder / "logits.f32", "4,5")
    found, expected = ({t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    if "mxfp4" in case.extras:
        expected |= {name: "MXFP4" for name in expected if name.endswith("_exps.weight")}
        exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model).tensors}
        for tensor in gguf.GGUFReader(ours).tensors:
            if found[tensor.name] == "MXFP4":
                np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), exact[tensor.name])
    wrong = [f"{name} {found.get(name)} for {kind}" for name, kind in expected.items() if found.get(name) != kind]
    return Result(", ".join(["mix", *wrong]), not wrong)


def compare_defaults(programs: Programs, case: Case, folder: Path) -> Result:
    """A configuration with next to nothing in it gives the header that the same one gives spelled out."""
    model_type = case.config["model_type"]
    bare = {"model_type": model_type, **BEYOND_DEFAULTS.get(model_type, {})}
    spelled = checkpoints.save_hollow(case.architecture, bare, folder)
    vocabularies.save(case.tokenizer, folder)
    headers = []
    for config in (bare, spelled):
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [case.architecture]}))
        headers.append({line for line in run(programs.converter, folder).splitlines() if "tokenizer." not in line})
    return Result(", ".join(["defaults", *sorted(headers[0] ^ headers[1])]), headers[0] == headers[1])


def check(programs: Programs, case: Case, scratch: Path) -> Iterator[Result]:
    model = checkpoints.seeded(case)
    for as_published in (True, False):
        folder = scratch / ("published" if as_published else "newest")
        converted = folder / "f32.gguf"
        checkpoints.save(case, model, folder, as_published)
        run(programs.converter, folder, converted, "f32")
        yield from compare_logits(programs, case, folder, converted)
        if as_published:
            yield compare_tokens(programs, case, folder, converted)
            yield compare_mix(programs, case, folder, converted)
    if "text_config" not in case.config and case is next(c for c in CASES if c.architecture == case.architecture):
        yield compare_defaults(programs, case, scratch)


def run_cases(checks: Mapping[str, Callable[[Path], Iterable[Result]]], names: list[str], label: str) -> int:
    """Runs the named checks, or else all, each in a scratch folder and with a line of output. Gives the exit status."""
    failed = []
    for name in (name for name in checks if name in names or not names):
        results: list[Result] = []
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["PLIMSOLL_HOME"] = f"{scratch}/home"
            try:
                results.extend(checks[name](Path(scratch)))
            except Exception as error:  # The other cases are still worth running.
                results.append(Result(f"{type(error).__name__}: {error}", False))
        print(f"{name:22}", "; ".join(r.text if r.passed else f"FAILED {r.text}" for r in results), flush=True)
        if not all(result.passed for result in results):
            failed.append(name)
    print(f"{label}:", f"failed: {' '.join(failed)}" if failed else "all passed")
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--converter", type=Path, required=True, help="plimsoll-convert's example `convert`")
    parser.add_argument("--plimsoll", type=Path, required=True)
    parser.add_argument("--logits", type=Path, required=True, help="logits.c, built")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("names", nargs="*", choices=[case.name for case in CASES], metavar="CASE", help="default: all")
    options = parser.parse_args()
    programs = Programs(options.converter, options.plimsoll, options.logits, options.llama)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    checks = {case.name: partial(check, programs, case) for case in CASES}
    return run_cases(checks, options.names, f"transformers {transformers.__version__}")


if __name__ == "__main__":
    sys.exit(main())
