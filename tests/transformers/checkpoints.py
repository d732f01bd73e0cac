"""Seeded checkpoints on disk, and what transformers makes of them."""

import copy
import json
import math
import struct
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import published
import vocabularies
from cases import Case, Config


def build(architecture: str, config: Config) -> transformers.PreTrainedModel:
    return getattr(transformers, architecture)(transformers.AutoConfig.for_model(**copy.deepcopy(config)))


def seeded(case: Case) -> transformers.PreTrainedModel:
    """A model in which every tensor matters: no gain is 1, no bias is 0, and attention is far from even."""
    torch.manual_seed(1)
    model = build(case.architecture, case.config)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or tensor.dim() == 0:
            continue
        if tensor.dim() == 1 or "bias" in name:
            # Gains start at 0 or 1, as their class stores them.
            tensor.add_(torch.randn_like(tensor) * 0.2)
        else:
            transposed = case.config["model_type"] == "gpt_oss" and tensor.dim() == 3
            tensor.normal_(std=tensor.shape[-2 if transposed else -1] ** -0.5)
        if name.endswith(("A_log", "dt_bias")):
            tensor.normal_(mean=-1)
        # Gemma 4 does not scale its scores, and leaves that to these gains.
        if name.endswith("q_norm.weight") and "gemma4" in case.config["model_type"]:
            tensor.mul_(0.25)
    return model


def save(case: Case, model: transformers.PreTrainedModel, folder: Path, as_published: bool) -> None:
    """Saves with the older names and the case's own configuration, or else in transformers' newest form, in shards."""
    model.save_pretrained(folder, save_original_format=as_published, max_shard_size="1GB" if as_published else "4MB")
    vocabularies.save(case.tokenizer, folder)
    if not as_published:
        return
    config = {"architectures": [case.architecture], **case.config}
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for extra in case.extras:
        getattr(published, extra)(tensors, config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def logits(architecture: str, folder: Path, tokens: list[int]) -> np.ndarray:
    """From the files, so that the two sides share nothing else."""
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"transformers did not find {report['missing_keys']}")
    with torch.no_grad():
        rows: np.ndarray = model.float()(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    return rows


def save_hollow(architecture: str, config: Config, folder: Path) -> Config:
    """Saves a model of any size with holes for weights, and gives its configuration with every default spelled out."""
    with torch.device("meta"):
        model = build(architecture, config)
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    if model.config.tie_word_embeddings:
        end = header.pop("lm_head.weight")["data_offsets"][0]
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    spelled: Config = json.loads(model.config.to_json_string(use_diff=False))
    return spelled
