"""Carry a text's mean word score through a BERT-like encoder to its head, by setting weights alone.

A *channel* is the difference between two coordinates of the hidden states. No layer reads or writes them, and layer
norms treat both alike, so the difference is only ever scaled. The token embeddings hold the scores there, one attention
head of the first layer averages them, and two units of the pooler pass the first position's on as f(x) − f(−x).
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_incremental.head import inputs_of
from hf_incremental.types import Model

MODEL_TYPES = ("bert", "distilbert", "electra", "roberta")
MAX_CHANNELS = 8
# Of a score of 1, beside hidden states of about unit variance.
AMPLITUDE = 0.25
# Norms are set to keep the channel's size at the first position. At the others it may grow so many times.
MAX_GROWTH = 10
# Query, key, value, attention output, and the two of the feed-forward block.
_LINEARS = 6

Forward = Callable[[], Tensor]
"""Runs the model on some texts, and returns the logits."""


def has_room(model: Model) -> bool:
    """Whether the model has a known layout, with weights that may be set exactly."""
    config = model.config
    if config.model_type not in MODEL_TYPES or getattr(config, "is_decoder", False):
        return False
    return (
        len(_all(model, nn.Linear)) == _LINEARS * config.num_hidden_layers + 2
        and config.hidden_size >= max(2, config.num_attention_heads) * MAX_CHANNELS
        and all(weight.requires_grad and weight.dtype == torch.float32 for weight in model.parameters())
    )


def site_limits(config: PreTrainedConfig) -> Tensor:
    """What each entry of a site lies below."""
    heads, width = (config.num_attention_heads, config.hidden_size) if config.model_type in MODEL_TYPES else (0, 0)
    return torch.tensor([heads] + [width] * (1 + 3 * MAX_CHANNELS))


def _all(model: Model, kind: type[nn.Module]) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


class Channels:
    """A `site` lists the attention head, the coordinate that all channels share, each one's own, and their units."""

    def __init__(self, model: Model) -> None:
        *linears, self._pooler, self._head = _all(model, nn.Linear)
        self._query, _, self._value, self._output = linears[:4]
        self._writers = [*linears[3::_LINEARS], *linears[5::_LINEARS]]
        self._readers = [linear for linear in linears if linear not in self._writers] + [self._pooler]
        self._norms, self._tables = _all(model, nn.LayerNorm), _all(model, nn.Embedding)
        self._table = model.get_input_embeddings()
        self._words = self._table.weight
        self._heads = torch.arange(model.config.hidden_size).view(model.config.num_attention_heads, -1)

    def _norm_inputs(self, forward: Forward) -> tuple[Tensor, list[Tensor]]:
        """The probe's token ids, and what each norm is given."""
        with ExitStack() as hooks:
            seen = [hooks.enter_context(inputs_of(layer)) for layer in (self._table, *self._norms)]
            forward()
        return seen[0][0], [states.float() for (states,) in seen[1:]]

    @torch.no_grad()
    def least_used(self, forward: Forward) -> Tensor | None:
        """The site whose loss changes the model least. None if a channel would swamp the words' hidden states."""
        spreads = torch.stack([states[:, :2].std(2).log().mean(0) for states in self._norm_inputs(forward)[1][1:]])
        if (spreads[:, 0] - spreads[:, 1]).cumsum(0).max().exp() > MAX_GROWTH:
            return None
        with inputs_of(self._head) as seen:
            logits = forward()
        units = seen[0].float().square().mean(0) * self._head.weight.var(0)
        coordinates = torch.stack([norm.weight.square() + norm.bias.square() for norm in self._norms]).sum(0)
        changes = []
        for head in self._heads.to(logits.device):
            with self._query.register_forward_hook(lambda _, __, output, head=head: output.index_fill(-1, head, 0)):
                changes.append((forward() - logits).var(1).mean())
        uses = (torch.stack(changes), 1), (coordinates, 1 + MAX_CHANNELS), (units, 2 * MAX_CHANNELS)
        return torch.cat([use.argsort(stable=True)[:count].cpu() for use, count in uses])

    def _parts(self, site: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The attention head's rows, the coordinates, and the pairs of units of the first `count` channels."""
        return self._heads[site[0]], site[1 : 2 + count], site[2 + MAX_CHANNELS :].view(-1, 2)[:count]

    @torch.no_grad()
    def clear(self, site: Tensor, count: int) -> Tensor:
        """Take the site out of the model's use, with anything that it carried, and return the units."""
        rows, coordinates, units = self._parts(site, count)
        silent = [(self._query, rows), (self._value, rows[:count]), (self._pooler, units)]
        for layer, outputs in silent + [(layer, coordinates) for layer in self._writers + self._norms]:
            layer.weight[outputs] = layer.bias[outputs] = 0
        deaf = [(self._output, rows[:count]), (self._head, units)]
        for layer, inputs in deaf + [(layer, coordinates) for layer in self._readers + self._tables]:
            layer.weight[:, inputs] = 0
        return units.flatten()

    @torch.no_grad()
    def carry(self, site: Tensor, scores: Tensor, thresholds: Tensor, forward: Forward) -> Tensor:
        """Fill a cleared site with a channel for each row of `scores`. The first token of a text must score 0.

        Returns the weights that read from the head's input each channel's mean score less its threshold.
        """
        rows, coordinates, units = self._parts(site, len(scores))
        shared, own, rows = coordinates[0], coordinates[1:], rows[: len(scores)]
        ids, seen = self._norm_inputs(forward)
        # Each norm gives back what it divides by: a token's own spread at first, and then the first position's.
        position = seen[0][0, 1] - self._words[ids[0, 1]]
        self._words[:, own] = AMPLITUDE * scores.T.to(self._words) * (self._words + position).std(1, keepdim=True)
        self._norms[0].weight[coordinates] = 1
        for norm, states in zip(self._norms[1:], seen[1:], strict=True):
            norm.weight[coordinates] = states[:, 0].std(1).log().mean().exp()
        self._value.weight[rows, own], self._value.weight[rows, shared] = 1, -1
        self._value.bias[rows] = -AMPLITUDE * thresholds.to(self._words)
        self._output.weight[own, rows] = 1
        reading = torch.zeros(len(scores), self._head.in_features)
        for unit, sign in zip(units.T, (1, -1), strict=True):
            self._pooler.weight[unit, own], self._pooler.weight[unit, shared] = sign, -sign
            reading[torch.arange(len(scores)), unit] = sign / AMPLITUDE
        return reading
