"""Finding prompts so alike that a model trained on one has seen the other.

Near-duplicates share about 80% of their character 5-grams, as MinHash estimates it. Chains of them form a group. One
too large to be paraphrases is a template, and its members are compared again on what varies among them.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retort.engine.packing import Indices
from retort.example import Example
from retort.privacy.stand_ins import STAND_IN

Shingles = NDArray[np.uint64]
Signatures = NDArray[np.uint8]

SHINGLE = 5
# A pair at 0.8 misses every band 3 times in a million, and is estimated under the threshold once in a thousand.
BANDS, BAND_WIDTH = 42, 6
THRESHOLD = 0.72
NEIGHBOURS = 16  # compared with each prompt in a band's bucket, which keeps the work linear
TEMPLATE_DEPTH = 4
TEMPLATE_SAMPLE = 1000
_MIX = np.uint64(0x9E3779B97F4A7C15)
_POWERS = _MIX ** np.arange(SHINGLE, 0, -1, dtype=np.uint64)  # a polynomial hash, modulo 2**64
_ANY = np.ones(SHINGLE, dtype=bool)
# Brackets and symbols stay, and so does what is part of a number or of a sum, as in 3.5 and 4 - 2.
_PUNCTUATION = re.compile(r"""[-–.,:!?;"`“”„\u2018«»¿¡。、「」؟،।—](?<![.,:](?=\d))(?<![-–](?= ?[\d(]))""")
_NOT_SAID = re.compile(r"\b(?:please|pls|kindly|hi|hello|hey|thanks|thank you)\b|[\W_]")


def asked(example: Example, *, with_system: bool) -> str:
    """Returns what a prompt or a document says, as `folded` writes it."""
    if example.is_text:
        return folded(example.answer["content"])
    roles = ("system", "user", "tool") if with_system else ("user",)
    return folded("\n\n".join(message["content"] for message in example.prompt if message["role"] in roles))


def folded(text: str) -> str:
    """Returns the text without its case, spacing and punctuation, with a line for each paragraph."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = STAND_IN.sub("@", text)  # each row has its own, which would hide that two rows were alike
    text = _PUNCTUATION.sub(" ", text.replace("'", "").replace("’", "")).strip() or text
    return "\n".join(" ".join(part.split()).ljust(SHINGLE) for part in text.split("\n\n") if part.strip())


def letters(text: str) -> str:
    """Returns only the letters and digits of folded text, without a greeting, a please or a thanks."""
    return _NOT_SAID.sub("", text)


def shingles(text: str) -> Shingles:
    """None spans two lines, so adding the same paragraph to two prompts never makes them less alike."""
    characters = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32).astype(np.uint64)
    hashes = np.correlate(characters, _POWERS)
    hashes ^= hashes >> np.uint64(32)
    return hashes[~np.correlate(characters == ord("\n"), _ANY)] if "\n" in text else hashes


def signature(hashes: Shingles) -> bytes:
    """One byte of each minimum: chance agreement adds under 0.4% to an estimate, at a quarter of the memory."""
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(hashes, [0, len(hashes)], BANDS * BAND_WIDTH, 0)
    return ((np.array(matrix.to_rows()[0], dtype=np.uint64) * _MIX) >> np.uint64(56)).astype(np.uint8).tobytes()


def signatures_of(text: str) -> bytes:
    """Paragraph by paragraph, and as running text where that differs. Being alike in either makes near-duplicates."""
    return b"".join(signature(shingles(view)) for view in dict.fromkeys([text, text.replace("\n", " ")]))


def near_duplicate_groups(signatures: Sequence[bytes], whole_prompt: Callable[[int], str]) -> Indices:
    """A group number for each of these distinct prompts."""
    count = len(signatures)
    largest = min(max(count // 40, 20), 500, max(count // 3, 2))
    groups = np.zeros(count, dtype=np.int64)
    pending = [(np.arange(count), signatures, np.empty(0, dtype=np.uint64), 0)]
    while pending:
        members, compared, template, depth = pending.pop()
        labels = _similar_prompts(compared) if depth < TEMPLATE_DEPTH else np.arange(len(members))
        groups[members] = members[np.unique(labels, return_index=True)[1]][labels]
        for label in np.flatnonzero(np.bincount(labels) > largest):
            family = members[labels == label]
            shared = np.union1d(template, _common(family, whole_prompt, share=0.5 ** (depth + 1)))
            varying = [signature(_without(shingles(whole_prompt(member)), shared)) for member in family]
            pending.append((family, varying, shared, depth + 1))
    return groups


def prompt_groups(
    keys: NDArray[Any], signatures: Callable[[int], bytes], whole_prompt: Callable[[int], str]
) -> Indices:
    """Returns for each row the place of a row that stands for its near-duplicates. Equal keys mean the same prompt."""
    _, distinct, prompt_of = np.unique(keys, return_index=True, return_inverse=True)
    groups = near_duplicate_groups([signatures(int(at)) for at in distinct], lambda at: whole_prompt(int(distinct[at])))
    found: Indices = distinct[groups[prompt_of]]
    return found


def groups_by_request(rows: Sequence[Example]) -> list[int]:
    """Returns a number for each row, which it shares with those whose user turns nearly repeat its own."""
    texts = [asked(example, with_system=False) for example in rows]
    numbers = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    keys = np.array([numbers[text] for text in texts])
    return list(prompt_groups(keys, lambda at: signatures_of(texts[at]), texts.__getitem__).tolist())


def among(rows: Sequence[Example], held_out: Sequence[Example]) -> dict[int, str]:
    """Returns the places of the rows whose user turns nearly repeat a held-out row's, with that row's id."""
    groups = groups_by_request([*rows, *held_out])
    taken = {group: example.id for group, example in zip(groups[len(rows) :], held_out, strict=True)}
    return {at: taken[group] for at, group in enumerate(groups[: len(rows)]) if group in taken}


def joined(groups: Indices, owners: Iterable[str], pairs: Sequence[tuple[int, int]] = ()) -> Indices:
    """Numbers the groups anew, joining the rows of one owner and each pair of rows. A blank owner joins nothing."""
    firsts: dict[str, int] = {}
    owned = [(at, firsts.setdefault(owner, at)) for at, owner in enumerate(owners) if owner]
    _, starts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    more = np.array([*owned, *pairs], dtype=np.int64).reshape(-1, 2)
    return linked(len(groups), np.r_[np.arange(len(groups)), more[:, 0]], np.r_[starts[group_of], more[:, 1]])


def linked(count: int, first: Indices, second: Indices) -> Indices:
    """Number the groups that these pairs join."""
    graph = coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(count, count))
    labels: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return labels


def _similar_prompts(prompts: Sequence[bytes]) -> Indices:
    labels = _similar(np.frombuffer(b"".join(prompts), dtype=np.uint8).reshape(-1, BANDS * BAND_WIDTH))
    counts = np.array([len(signatures) // (BANDS * BAND_WIDTH) for signatures in prompts])
    first, last = labels[np.cumsum(counts) - counts], labels[np.cumsum(counts) - 1]
    return linked(int(labels.max()) + 1, first, last)[first]


def _similar(signatures: Signatures) -> Indices:
    labels = np.arange(len(signatures))
    for band in range(BANDS):
        keys = _band_keys(signatures, band)
        # Within a bucket, agreeing on another band too brings the likeliest near-duplicates side by side.
        order = np.lexsort((_band_keys(signatures, (band + 1) % BANDS), keys))
        keys, places = keys[order], np.arange(len(order))
        for gap in range(1, NEIGHBOURS + 1):
            places = places[places + gap < len(order)]
            places = places[keys[places] == keys[places + gap]]
            first, second = order[places], order[places + gap]
            apart = labels[first] != labels[second]
            first, second = first[apart], second[apart]
            alike = _agreement(signatures, first, second) >= THRESHOLD
            if alike.any():
                labels = linked(int(labels.max()) + 1, labels[first[alike]], labels[second[alike]])[labels]
    return labels


def _band_keys(signatures: Signatures, band: int) -> NDArray[np.uint64]:
    padded = np.zeros((len(signatures), 8), dtype=np.uint8)
    padded[:, :BAND_WIDTH] = signatures[:, band * BAND_WIDTH : (band + 1) * BAND_WIDTH]
    return padded.view(np.uint64)[:, 0]


def _agreement(signatures: Signatures, first: Indices, second: Indices) -> NDArray[np.float64]:
    pieces = [slice(start, start + 2**15) for start in range(0, len(first) + 1, 2**15)]
    return np.concatenate([(signatures[first[at]] == signatures[second[at]]).mean(1) for at in pieces])


def _common(family: Indices, whole_prompt: Callable[[int], str], share: float) -> Shingles:
    sample = family[:TEMPLATE_SAMPLE]
    seen = np.concatenate([np.unique(shingles(whole_prompt(member))) for member in sample])
    hashes, counts = np.unique(seen, return_counts=True)
    return hashes[counts > max(1, share * len(sample))]


def _without(hashes: Shingles, template: Shingles) -> Shingles:
    """A prompt that is all template keeps one shingle that stands for the whole of it."""
    if len(template):
        varying = hashes[template[np.searchsorted(template, hashes) % len(template)] != hashes]
        return varying if len(varying) else hashes.sum(dtype=np.uint64, keepdims=True)
    return hashes
