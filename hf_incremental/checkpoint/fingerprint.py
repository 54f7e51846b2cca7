"""Tell whether a state belongs to a model's weights."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from hf_incremental.backend.quantisation import keep_differentiable, quantisation_of
from hf_incremental.backend.sharding import reshard, whole
from hf_incremental.checkpoint.responses import Comparison, Response, holds_change, linear_layers, plain_name
from hf_incremental.state import State
from hf_incremental.types import Model

# A cast to bfloat16 moves a norm by at most 0.4%, and one to float16 drops values below 6e-8.
_NORM_TOLERANCE, _LEAST_NORM = 0.01, 1e-3
# The keys of `State.layers`.
ADAPTER, _ADAPTED, _LINEAR, _BASE = "adapter", "adapted", "linear", "base"
# The signs of bitsandbytes' tables for nf4 and fp4.
_CODE_BOOKS = ([-1.0] * 7 + [1.0] * 9, [1.0] * 9 + [-1.0] * 7)


class Relation(Enum):
    """Of a model's weights to those that a state was learned with."""

    SAME = "same"
    """Apart from their precision or quantisation, and any adapters, labels and tokens that they have gained."""
    MERGED = "merged"
    """The state's adapter has been merged into them."""
    OTHER = "other"


def _entry(values: Tensor) -> str:
    # No cast changes a sign, while any training flips those of some weights near zero.
    signs = np.packbits(values.signbit().cpu().numpy())
    return f"{len(values)}:{hashlib.sha256(str(tuple(values.shape)).encode() + signs.tobytes()).hexdigest()[:12]}"


def _length(entry: str) -> int:
    return int(entry.partition(":")[0])


def _norm(values: Tensor) -> float:
    # Row by row, since one long sum in float32 stops growing.
    rows = torch.linalg.vector_norm(values.reshape(len(values), -1), dim=1, dtype=torch.float32)
    return float(f"{float(rows.cpu().double().norm().nan_to_num(-1, -1)):.5g}")


def _marks(values: Tensor, length: int | None = None) -> tuple[str, float]:
    values = whole(values)[:length]
    return _entry(values), _norm(values)


class _Weights:
    """A model's tensors, other than quantised ones, and the part that each plays."""

    def __init__(self, model: Model) -> None:
        keep_differentiable(model)
        reshard(model)
        self.dtype, self.linear = model.dtype, linear_layers(model)
        self.quantised = {name for name, layer in self.linear.items() if quantisation_of(layer.base)}
        everything = model.state_dict()
        self.tensors = {
            name: values
            for name, values in everything.items()
            if values.is_floating_point() and values.ndim and not self._is_quantised(name)
        }
        self.marks = {name: _marks(values) for name, values in self.tensors.items()}
        self.adapted = {name for name in self.tensors if ".base_layer." in name}
        layers = tuple({f"{name.partition('.base_layer.')[0]}." for name in everything if ".base_layer." in name})
        self.adapter = {name for name in self.tensors if name.startswith(layers)} - self.adapted
        # PEFT keeps the head that an adapter's own replaces. It is never saved, and may be drawn anew at each load.
        self.in_use = [name for name in self.tensors if ".original_module." not in name]
        self.linear_weights = {
            layer: name for name in self.tensors if (layer := plain_name(name).removesuffix(".weight")) in self.linear
        }

    def _is_quantised(self, name: str) -> bool:
        """A quantised weight, or its scales and tables."""
        return plain_name(name).removesuffix(".SCB").partition(".weight")[0] in self.quantised

    def entries(self, names: Iterable[str]) -> list[str]:
        return sorted({self.marks[name][0] for name in names})

    def against(self, state: State) -> tuple[set[str], set[str]]:
        """The state's entries that no tensor holds, and the tensors that hold no entry."""
        known, found = set(state.fingerprint), list(self.marks.items())
        lengths = sorted(set(map(_length, known.difference(self.entries(self.tensors)))))
        for name, (entry, _) in self.marks.items():
            # It may have gained labels or tokens.
            if entry not in known and name not in self.adapter:
                found += [(name, _marks(self.tensors[name], length)) for length in lengths if length < _length(entry)]
        held, holders = defaultdict[str, set[float]](set), set()
        for name, (entry, norm) in found:
            stored = state.norms.get(entry, ())
            close = {one for one in stored if math.isclose(one, norm, rel_tol=_NORM_TOLERANCE, abs_tol=_LEAST_NORM)}
            if entry in known and (close or not stored):
                held[entry] |= close
                holders.add(name)
        missing = {entry for entry in known if entry not in held or held[entry] != set(state.norms.get(entry, ()))}
        return missing, set(self.in_use) - holders


def fingerprinted(state: State, model: Model) -> State:
    """With each tensor's length, digest and norm. Names are left out, since wrappers and releases change them."""
    weights, norms, layers = _Weights(model), defaultdict(set), {}
    for entry, norm in map(weights.marks.__getitem__, weights.in_use):
        norms[entry].add(norm)
    if weights.adapter or weights.quantised:
        entries = {layer: weights.marks[name][0] for layer, name in weights.linear_weights.items()}
        layers[_LINEAR] = [
            f"{name} {entries.get(name, '-')} {Response.of(layer, weights.dtype).encoded()}"
            for name, layer in weights.linear.items()
        ]
    if weights.adapter:
        layers |= {ADAPTER: weights.entries(weights.adapter), _ADAPTED: weights.entries(weights.adapted)}
        layers[_BASE] = [_base_digest(model)]
    sorted_norms = {entry: sorted(norms[entry]) for entry in sorted(norms)}
    return replace(state, fingerprint=sorted(norms), norms=sorted_norms, layers=layers)


def matches(model: Model, state: State) -> bool:
    return relation(model, state) is not Relation.OTHER


def relation(model: Model, state: State) -> Relation:
    weights = _Weights(model)
    missing, strangers = weights.against(state)
    if _LINEAR in state.layers:
        return _by_responses(weights, state, missing)
    return _by_other_tensors(weights, state, missing, strangers) if missing else Relation.SAME


def names_same_base(model: Model, state: State) -> bool:
    """Whether the model was loaded from where the base of the state's adapter was."""
    return state.layers.get(_BASE) == [_base_digest(model)]


def _base_digest(model: Model) -> str:
    # The name may be a local path, which is not to be published.
    return hashlib.sha256(str(model.config.name_or_path).encode()).hexdigest()[:8]


def _by_responses(weights: _Weights, state: State, missing: set[str]) -> Relation:
    adapter, adapted = (set(state.layers.get(key, ())) for key in (ADAPTER, _ADAPTED))
    merged, changed = bool(missing & adapter), []
    excused = adapter | adapted if merged else set()
    for name, entry, encoded in (line.split(" ", 2) for line in state.layers[_LINEAR]):
        response = Response.decoded(encoded)
        is_changed = merged and bool(response.change.any())
        if name not in weights.linear or not (is_changed or entry == "-" or name in weights.quantised):
            continue
        layer = Comparison.of(weights.linear[name], weights.dtype, response)
        if not layer.is_close(merged):
            return Relation.OTHER
        excused.add(entry)
        changed += [layer] * is_changed
    if missing - excused:
        return Relation.OTHER
    if not merged:
        return Relation.SAME
    # An adapter of embeddings or convolutions alone leaves only their changed signs to go by.
    is_there = holds_change(changed) if changed else bool(missing & adapted)
    return Relation.MERGED if is_there else Relation.OTHER


def _by_other_tensors(weights: _Weights, state: State, missing: set[str], strangers: set[str]) -> Relation:
    """A state without responses is known by its embeddings, norms, biases and adapter."""
    linear = strangers.intersection(weights.linear_weights.values())
    if strangers - linear - weights.adapter:
        return Relation.OTHER
    was_quantised = not state.norms and _has_scales(state, missing)
    if ADAPTER not in state.layers or (weights.adapter and strangers.isdisjoint(weights.adapter)):
        return Relation.SAME if was_quantised or (weights.quantised and not linear) else Relation.OTHER
    # Across a quantisation, nothing would tell a merged adapter from a dropped one. Without one, each merged layer has
    # lost three entries: its weight, and LoRA's two.
    is_merged = 0 < 3 * len(linear) <= len(missing) and not (was_quantised or weights.quantised)
    return Relation.MERGED if is_merged else Relation.OTHER


def _has_scales(state: State, missing: set[str]) -> bool:
    """The first release listed a quantised layer's tables and scales in place of its weight."""
    has_table = any(_entry(torch.tensor(signs)) in state.fingerprint for signs in _CODE_BOOKS)
    return has_table or all(_length(one) < 2**24 and one == _entry(torch.ones(_length(one))) for one in missing)
