"""The published models that find names and addresses for the strict level."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from retort.errors import InputError, first_line
from retort.model.device import Device, release_memory
from retort.privacy.wordlists import lexicon

WINDOW, OVERLAP = 512, 64  # tokens
BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class Tagger:
    name: str
    revision: str
    labels: tuple[tuple[str, str], ...]  # each kind that it finds, with the ending of the model's labels for it
    needs_capitals: bool = False


# The first knows addresses and any language's private names. The second also knows the names that it takes for public.
TAGGERS = (
    Tagger(
        "openai/privacy-filter",
        "7ffa9a043d54d1be65afb281eddf0ffbe629385b",
        (("name", "private_person"), ("address", "private_address")),
    ),
    Tagger(
        "dslim/bert-base-NER",
        "d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc",
        (("name", "PER"), ("place", "LOC")),
        needs_capitals=True,
    ),
)
# For each kind, and each model that finds it, the probability at every character of a text.
Scores = dict[str, list[NDArray[np.float16]]]


def tag(texts: Sequence[str], device: Device) -> list[Scores]:
    """Runs the models over the texts in batches of like lengths. They leave the GPU afterwards."""
    found: list[Scores] = [{} for _ in texts]
    for tagger in TAGGERS if texts else ():
        tokenizer, model = _load(tagger, device.dtype)
        labels = model.config.id2label.items()
        columns = {kind: [at for at, label in labels if label.endswith(ending)] for kind, ending in tagger.labels}
        for scores, text in zip(found, texts, strict=True):
            for kind in columns:
                scores.setdefault(kind, []).append(np.zeros(len(text), np.float16))
        given = list(map(_with_capitals, texts)) if tagger.needs_capitals else texts
        try:
            for at, offsets, chances in _windows(tokenizer, model.to(device.place), given, BATCH_TOKENS[device.kind]):
                for kind, own in columns.items():
                    by_character, by_token = found[at][kind][-1], chances[:, own].sum(1)
                    for (start, end), rng in zip(offsets, by_token, strict=False):
                        by_character[start:end] = np.maximum(by_character[start:end], rng)
        finally:
            if device.kind == "cuda":
                model.to("cpu")
                release_memory()
    return found


def _with_capitals(text: str) -> str:
    """Capitalises the unusual words of a text that has no capitals. Characters keep their places."""

    def capitalised(word: re.Match[str]) -> str:
        return word[0] if word[0] in lexicon().ordinary else word[0][0].upper()[0] + word[0][1:]

    return re.sub(r"(?<![\w'’])\w+", capitalised, text) if text.islower() else text


@torch.no_grad()
def _windows(tokenizer: Any, model: Any, texts: Sequence[str], batch_tokens: int) -> Iterator[tuple[int, Any, Any]]:
    """Yields each window's text by its index, with its tokens' places and their labels' probabilities."""
    cutting = {"truncation": True, "max_length": WINDOW, "stride": OVERLAP, "return_overflowing_tokens": True}
    encoded = tokenizer(list(texts), return_offsets_mapping=True, split_special_tokens=True, **cutting)
    ids = encoded["input_ids"]
    waiting = sorted((at for at in range(len(ids)) if ids[at]), key=lambda at: len(ids[at]))
    while waiting:
        batch = [waiting.pop() for _ in range(min(len(waiting), max(1, batch_tokens // len(ids[waiting[-1]]))))]
        padded = tokenizer.pad({"input_ids": [ids[at] for at in batch]}, padding_side="right", return_tensors="pt")
        chances = model(**padded.to(model.device)).logits.float().softmax(-1).cpu().numpy()
        for at, own in zip(batch, chances, strict=True):
            yield encoded["overflow_to_sample_mapping"][at], encoded["offset_mapping"][at], own


@cache
def _load(tagger: Tagger, dtype: torch.dtype) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    source = {"pretrained_model_name_or_path": tagger.name, "revision": tagger.revision}
    try:
        model = transformers.AutoModelForTokenClassification.from_pretrained(**source, dtype=dtype)
        return transformers.AutoTokenizer.from_pretrained(**source), model.eval()
    except OSError as error:
        raise InputError(
            f"data.privacy.level=strict needs {tagger.name}, which can't be loaded: {first_line(error)} "
            "Where the job has no network, run retort download with the same settings first."
        ) from error
