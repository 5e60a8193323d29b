"""Training the embeddings of tokens that the base never learned, such as a base model's end-of-turn token.

Such tokens have nearly the same row, so no change to the layers can make the model choose one over the others.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from retort.io.files import read_json, write_json
from retort.model.base import BaseModel
from retort.model.loading import own_stop_tokens
from retort.tokenization.encoder import Encoded

FILE = "untrained_tokens.json"
IDENTICAL, ALIKE, MANY = 0.999, 0.99, 5  # cosines between rows, and a count of rows
BLANK = 0.01  # of the median row's length
ROWS_AT_ONCE = 2**14
# Adam moves a weight by about the learning rate a step. These rows need this much in all, however short the run.
DISTANCE, HIGHEST_RATE = 0.1, 5e-3


def added_tokens_in(rows: Iterable[Encoded], base: BaseModel) -> tuple[int, ...]:
    """Returns the ids of the special and added tokens that these rows hold."""
    used = np.zeros(base.vocabulary, bool)
    for sequence in (sequence for row in rows for sequence in row.sequences):
        used[sequence.ids] = True
    added = base.encoder.tokenizer.added_tokens_decoder
    return tuple(sorted(token for token in added if token < len(used) and used[token]))


def token_tables(model: PreTrainedModel) -> list[Any]:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embeddings] if head.weight is embeddings.weight else [embeddings, head]


def tokens_of(config: LoraConfig) -> list[int]:
    """Returns the tokens whose embeddings an adapter holds."""
    held = config.trainable_token_indices or []
    return list(dict.fromkeys(chain(*held.values()) if isinstance(held, dict) else held))


def _learned_by_parent(base: BaseModel) -> list[int]:
    """Raw text has none of a template's tokens, so a run on it has taught none of them."""
    if not base.adapter or not base.parent or base.parent.lineage[-1].get("objective") == "text":
        return []
    config = LoraConfig.from_pretrained(base.adapter)
    return list(base.new_token_ids) if config.modules_to_save else tokens_of(config)


class UntrainedTokens:
    """Finds them once, in the base's weights. A checkpoint keeps the list, since its rows have moved."""

    def __init__(self, base: BaseModel, candidates: Sequence[int] = ()) -> None:
        learned = _learned_by_parent(base)
        self.base, self.ids = base, [token for token in base.new_token_ids if token not in learned]
        self.candidates = [token for token in candidates if token not in (*base.new_token_ids, *learned)]

    def find(self, model: PreTrainedModel, checkpoint: Path | None) -> None:
        if checkpoint:
            self.ids = read_json(checkpoint / FILE) if (checkpoint / FILE).is_file() else self.ids
        elif self.candidates:
            # Chat tuning moves a row only a little, and that is enough. Its sign is a model that stops on the token.
            is_chat_model = self.base.encoder.end_of_turn_id in own_stop_tokens(self.base)
            embeddings, known = model.get_input_embeddings(), min(self.base.new_token_ids, default=None)
            found = _is_blank(embeddings.weight, self.candidates)
            for table in token_tables(model):
                identical, alike = _neighbours(table.weight[:known], self.candidates)
                found |= (identical > 0) | ((alike >= MANY) & (not is_chat_model))
            self.ids = sorted([*self.ids, *np.array(self.candidates)[found.cpu().numpy()].tolist()])

    def save(self, checkpoint: Path) -> None:
        if self.ids:
            write_json(checkpoint / FILE, self.ids)

    def raise_learning_rate(self, model: nn.Module, optimizer: torch.optim.Optimizer, rate: float, steps: int) -> None:
        """Stretches these rows' updates, which under Adam is a higher rate. A parameter group can't hold rows."""
        if not self.ids or (factor := min(DISTANCE / steps, HIGHEST_RATE) / rate) <= 1:
            return
        adapted = [p for name, p in model.named_parameters() if "trainable_tokens_delta" in name]
        places = [_local_rows(rows, range(len(rows) - len(self.ids), len(rows))) for rows in adapted]
        places = places or [_local_rows(table.weight, self.ids) for table in token_tables(model)]
        before: list[Tensor] = []

        def remember(*_: Any) -> None:
            before[:] = [weight[rows] for weight, rows in places]

        def stretch(*_: Any) -> None:
            for (weight, rows), start in zip(places, before, strict=True):
                weight[rows] = start.lerp(weight[rows], factor)

        optimizer.register_step_pre_hook(remember)
        optimizer.register_step_post_hook(stretch)


@torch.no_grad()
def _is_blank(table: Tensor, tokens: list[int]) -> Tensor:
    """Weight decay takes an input row that is never read to zero."""
    lengths = table.norm(dim=1).float()
    return lengths[tokens] <= BLANK * lengths.median()


@torch.no_grad()
def _neighbours(table: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Counts, for each token, the other rows that are identical to its own, and those that are alike."""
    own = functional.normalize(table[tokens].float(), dim=1)
    cosines = torch.cat([functional.normalize(part.float(), dim=1) @ own.T for part in table.split(ROWS_AT_ONCE)])
    return (cosines >= IDENTICAL).sum(0) - 1, (cosines >= ALIKE).sum(0) - 1


def _local_rows(parameter: Any, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns this rank's shard of a table, and where in it those of the rows are that it holds."""
    shard, first = parameter.detach(), 0
    if hasattr(shard, "to_local"):
        mesh = shard.device_mesh
        shard, first = shard.to_local(), mesh.get_local_rank() * -(-len(parameter) // mesh.size())
    own = [row - first for row in rows if first <= row < first + len(shard)]
    return shard, torch.tensor(own, dtype=torch.long, device=shard.device)
