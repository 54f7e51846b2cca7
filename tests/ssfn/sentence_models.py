"""Tiny encoders in Sentence Transformers' format."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModel

from tests import tiny

WIDTH = 48
MEAN = ("Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})


def pooling(**settings):
    return "Pooling", {"word_embedding_dimension": WIDTH, **settings}


def dense(inputs, outputs, activation="activation.Tanh", bias=True):
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", sizes | {"bias": bias, "activation_function": f"torch.nn.modules.{activation}"}


def write_encoder(folder, *modules, prompt=None, general=None, tokenizer=None, kind="bert", **settings):
    torch.manual_seed(0)
    tokenizer = tokenizer or tiny.tokenizer()
    AutoModel.from_config(tiny.config(kind, vocab_size=len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    listed = [("Transformer", "")]
    for name, config in modules or [MEAN]:
        listed.append((name, path := f"{len(listed)}_{name}"))
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
        if name == "Dense":
            linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
            save_file(linear.state_dict(prefix="linear."), folder / path / "model.safetensors")
        elif name == "LayerNorm":
            weights = {f"norm.{key}": torch.randn(config["dimension"]) for key in ("weight", "bias")}
            save_file(weights, folder / path / "model.safetensors")
    prompts = {"prompts": {"used": prompt or "", "unused": "ferna "}, "default_prompt_name": prompt and "used"}
    for name, content in {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
            for at, (name, path) in enumerate(listed)
        ],
        "sentence_bert_config.json": settings,
        "config_sentence_transformers.json": prompts | (general or {}),
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder
