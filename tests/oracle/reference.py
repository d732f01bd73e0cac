#!/usr/bin/env python3
"""Prints transformers' logits for a seeded GGUF, as rows of little-endian floats.

qwen3vl: an item is a token or an image file, and each token gets a row.
diffusion-gemma: the last --canvas tokens get a row, and then another from a step that knows the first.
"""

import argparse
import sys
from typing import Any

import gguf
import torch
import transformers
from PIL import Image

Weights = dict[str, torch.Tensor]

ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
TOWER = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
FIRST_TEMPERATURE = 0.8


class File:
    """A GGUF file whose tensors are floats."""

    def __init__(self, path: str) -> None:
        reader = gguf.GGUFReader(path)
        self.keys: dict[str, Any] = {name: field.contents() for name, field in reader.fields.items()}
        self.tensors: Weights = {tensor.name: torch.tensor(tensor.data).float() for tensor in reader.tensors}
        self.architecture: str = self.keys["general.architecture"]

    def key(self, name: str) -> Any:  # noqa: ANN401
        return self.keys[f"{self.architecture}.{name}"]

    def renamed(self, names: dict[str, str], old: str = "", new: str = "") -> Weights:
        """The tensors that `names` has, whole or by their stems, after these prefixes."""
        pairs = (
            (old + ours + kind, new + theirs + kind)
            for ours, theirs in names.items()
            for kind in ("", ".weight", ".bias")
        )
        return {theirs: self.tensors[ours] for ours, theirs in pairs if ours in self.tensors}

    def blocks(self, names: dict[str, str], old: str, new: str, count: int) -> Weights:
        each = (self.renamed(names, f"{old}.{block}.", f"{new}.{block}.") for block in range(count))
        return {name: tensor for block in each for name, tensor in block.items()}

    def text_config(self) -> dict[str, Any]:
        return {
            "vocab_size": len(self.tensors["token_embd.weight"]),
            "hidden_size": self.key("embedding_length"),
            "intermediate_size": self.key("feed_forward_length"),
            "num_hidden_layers": self.key("block_count"),
            "num_attention_heads": self.key("attention.head_count"),
            "head_dim": self.key("embedding_length") // self.key("attention.head_count"),
            "rms_norm_eps": self.key("attention.layer_norm_rms_epsilon"),
        }


def tower_weights(tower: File, taps: list[int]) -> Weights:
    ends = {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    weights = tower.renamed(ends | {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"})
    frames = [tower.tensors[f"v.patch_embd.weight{suffix}"] for suffix in ("", ".1")]
    weights["patch_embed.proj.weight"] = torch.stack(frames, dim=2)
    for index, block in enumerate(taps):
        names = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        weights |= tower.renamed(names, f"v.deepstack.{block}.", f"deepstack_merger_list.{index}.")
    return weights | tower.blocks(TOWER, "v.blk", "blocks", tower.key("vision.block_count"))


def qwen3vl(file: File, tower: File, items: list[str]) -> torch.Tensor:
    taps = [block for block, tapped in enumerate(tower.key("vision.is_deepstack_layers")) if tapped]
    rope = {"rope_theta": file.key("rope.freq_base"), "mrope_section": file.key("rope.dimension_sections")[:3]}
    text = file.text_config() | {"num_key_value_heads": file.key("attention.head_count_kv")}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope | {"rope_type": "default"}},
        vision_config={
            "depth": tower.key("vision.block_count"),
            "hidden_size": tower.key("vision.embedding_length"),
            "intermediate_size": tower.key("vision.feed_forward_length"),
            "num_heads": tower.key("vision.attention.head_count"),
            "out_hidden_size": tower.key("vision.projection_dim"),
            "num_position_embeddings": len(tower.tensors["v.position_embd.weight"]),
            "deepstack_visual_indexes": taps,
        },
        image_token_id=0,
    )
    model = transformers.Qwen3VLForConditionalGeneration(config).eval()
    model.model.visual.load_state_dict(tower_weights(tower, taps))
    names = ATTENTION | {"ffn_norm": "post_attention_layernorm"}
    weights = file.blocks(names, "blk", "layers", file.key("block_count"))
    model.model.language_model.load_state_dict(
        weights | file.renamed({"token_embd": "embed_tokens", "output_norm": "norm"})
    )
    model.lm_head.load_state_dict({"weight": file.tensors["output.weight"]})

    processor = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 8 * 32 * 32, "longest_edge": 1024 * 32 * 32},
        patch_size=16,
        image_mean=tower.key("vision.image_mean"),
        image_std=tower.key("vision.image_std"),
    )
    images = processor(images=[Image.open(item) for item in items if not item.isdigit()], return_tensors="pt")
    sizes = iter((images["image_grid_thw"].prod(dim=1) // 4).tolist())
    ids = torch.tensor([[token for item in items for token in ([int(item)] if item.isdigit() else [0] * next(sizes))]])
    return model(input_ids=ids, mm_token_type_ids=(ids == 0).int(), **images).logits[ids != 0]


def diffusion_gemma(file: File, items: list[str], canvas: int) -> torch.Tensor:
    windowed, kv_heads = file.key("attention.sliding_window_pattern"), file.key("attention.head_count_kv")
    bases = {"sliding_attention": "rope.freq_base_swa", "full_attention": "rope.freq_base"}
    text = file.text_config() | {
        "num_key_value_heads": kv_heads[windowed.index(True)],
        "num_global_key_value_heads": kv_heads[windowed.index(False)],
        "global_head_dim": file.key("attention.key_length"),
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in windowed],
        "sliding_window": file.key("attention.sliding_window"),
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": file.key(key)} for kind, key in bases.items()},
        "num_experts": file.key("expert_count"),
        "top_k_experts": file.key("expert_used_count"),
        "moe_intermediate_size": file.key("expert_feed_forward_length"),
    }
    unused = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=unused, canvas_length=canvas)
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
    model.final_logit_softcapping = file.key("final_logit_softcapping")

    ends = file.renamed({"token_embd": "embed_tokens", "output_norm": "norm"})
    parts = {"pre_norm": "pre_norm", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    conditioning = file.renamed(parts, "self_cond_", "self_conditioning.")
    for half, scale, own in [(model.model.encoder.language_model, "enc_", {}), (model.model.decoder, "", conditioning)]:
        names = ATTENTION | GEMMA | {f"{scale}layer_output_scale.weight": "layer_scalar"}
        half.load_state_dict(ends | own | file.blocks(names, "blk", "layers", file.key("block_count")))
        half.rotary_emb.full_attention_inv_freq /= file.tensors["rope_freqs.weight"]

    ids = torch.tensor([[int(item) for item in items]])
    step = {"input_ids": ids[:, :-canvas], "decoder_input_ids": ids[:, -canvas:]}
    first = model(**step).logits
    return torch.cat([first, model(**step, self_conditioning_logits=first / FIRST_TEMPERATURE).logits])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mmproj")
    parser.add_argument("--canvas", type=int)
    parser.add_argument("items", nargs="+")
    arguments = parser.parse_intermixed_args()
    file = File(arguments.model)
    with torch.no_grad():
        if file.architecture == "qwen3vl":
            logits = qwen3vl(file, File(arguments.mmproj), arguments.items)
        else:
            logits = diffusion_gemma(file, arguments.items, arguments.canvas)
    sys.stdout.buffer.write(logits.numpy().astype("<f4").tobytes())


if __name__ == "__main__":
    main()
