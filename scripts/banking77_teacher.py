"""Function teachers for distill_banking77.py, which copies this file to the folder that holds their rows."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from transformers import AutoModel, AutoTokenizer

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
FOLDER = Path(__file__).parent
# Chosen by accuracy on the bare training messages, whose labels no teacher or student sees.
INVERSE_PENALTY, NEIGHBOURS, FROM_NEIGHBOURS = 100, 10, 0.8


def classify(prompts: list[str]) -> list[str]:
    """Logistic regression on the embeddings of the labelled messages."""
    return list(_classifier().predict(_embedded(prompts)))


def propagate(prompts: list[str]) -> list[str]:
    """The same, after the labels have spread over the bare messages' nearest neighbours. It sees no further label."""
    return list(_transductive_classifier().predict(_embedded(prompts)))


@cache
def _transductive_classifier() -> Any:
    labelled, bare = _rows("labelled"), _rows("bare")
    vectors, classes = _embedded([row["text"] for row in labelled + bare]), _classifier().classes_
    known = np.array([row["category"] for row in labelled])[:, None] == classes
    start = spread = np.concatenate([known, _classifier().predict_proba(vectors[len(known) :])])
    graph = kneighbors_graph(vectors - vectors.mean(0), NEIGHBOURS, mode="distance", metric="cosine")
    graph.data = (1 - graph.data).clip(0) ** 3
    graph = normalize(graph + graph.T, "l1")
    for _ in range(20):
        spread = FROM_NEIGHBOURS * (graph @ spread) + (1 - FROM_NEIGHBOURS) * start
        spread[: len(known)] = known
    return LogisticRegression(C=INVERSE_PENALTY, max_iter=1000).fit(vectors, classes[spread.argmax(1)])


@cache
def _classifier() -> Any:
    rows = _rows("labelled")
    model = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000)
    return model.fit(_embedded([row["text"] for row in rows]), [row["category"] for row in rows])


def _rows(name: str) -> list[dict[str, str]]:
    return list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()))


def _embedded(texts: list[str]) -> np.ndarray:
    known = _known()
    new = sorted({text.strip() for text in texts} - known.keys(), key=len)
    for batch in (new[start : start + 64] for start in range(0, len(new), 64)):
        tokenizer, model = _embedder()
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        with torch.inference_mode():
            summed = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        known |= zip(batch, torch.nn.functional.normalize(summed, dim=1).numpy(), strict=True)
    return np.stack([known[text.strip()] for text in texts])


@cache
def _known() -> dict[str, np.ndarray]:
    """Starts from embeddings.npz, if the embeddings have been saved there."""
    if not (path := FOLDER / "embeddings.npz").exists():
        return {}
    with np.load(path) as saved:
        return dict(zip(saved["texts"].tolist(), saved["vectors"], strict=True))


@cache
def _embedder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER).eval()
