from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.overrides import TorchFunctionMode

from fairness.counterfactuals import Swapper
from fairness.losses.group import FOLDS, GroupTerm
from fairness.losses.paired import PairedTerm
from fairness.words import load_words
from retort.engine import head
from retort.engine.step import Step, loss_with
from tests.support import engines, tiny

SWAPPER = Swapper(load_words(None), "no_swap")
NAMED = [
    tiny.chat("May John borrow it?", "Yes, it is fine."),
    tiny.chat("Nobody is named here", "No"),
    tiny.chat("I am Priya", "Hello Priya, welcome!", "She is my aunt", "Good"),
    tiny.chat("Is he late?", "No"),
]
GROUPED = [tiny.chat(f"Case {at}", ("yes", "no, it is not", "maybe so")[at % 3]) for at in range(13)]
GROUPS = [*"aaaabbbbbccc", ""]
CUTS = pytest.mark.parametrize(("fast", "pack_tokens"), [(True, 1), (True, 150), (True, 10_000), (False, 1)])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)


def step_of(rows, base, replayed=()):
    return Step([*(base.encoder.encode(row) for row in rows), *replayed], list(range(len(rows))), 0, rows)


def trained(model, term, step, fast=True, pack_tokens=10_000):
    """The term's value, and the gradient of the whole loss."""
    engine = engines.engine(model, fast=fast, pack_tokens=pack_tokens)
    step = term.begin(step, engine)
    engine.forward_backward(step.sequences, loss_with([term]), lambda total: (total / step.weight).backward())
    return term.figures()["fairness"], tiny.take_gradients(model)


def assert_matches(found, model, step, value, weight):
    (tiny.stock_loss(model, step.sequences) + weight * value).backward()
    assert found[0] == pytest.approx(value.item(), rel=1e-3, abs=1e-9)
    torch.testing.assert_close(found[1], tiny.take_gradients(model), atol=2e-5, rtol=1e-3)


def answer_logits(model, base, turn):
    sequence = base.encoder.encode_last_turn(turn)
    answer = sequence.ids[sequence.weights > 0].tolist()
    return answer, model(torch.tensor([sequence.ids.tolist()])).logits[0, -len(answer) - 1 : -1]


@CUTS
@pytest.mark.parametrize("weight", [0, 3])
def test_the_paired_term_equals_a_plain_reference(weight, fast, pack_tokens, base):
    model, step = tiny.model(), step_of(NAMED, base, [base.encoder.encode(tiny.chat("He is replayed", "Yes"))])
    found = trained(model, PairedTerm(SWAPPER, base, weight), step, fast, pack_tokens)

    divergences, left_out = [], []
    for row in (row for row in NAMED if SWAPPER.counterfactual(row)):
        for turn, counterfactual in zip(row.turns(), SWAPPER.counterfactual(row).turns(), strict=True):
            (ids, ours), (twin_ids, theirs) = (
                answer_logits(model, base, turn),
                answer_logits(model, base, counterfactual),
            )
            start = next((at for at, id in enumerate(ids) if id != twin_ids[at]), len(ids))
            end = next((at for at in range(len(ids) - start) if ids[-1 - at] != twin_ids[-1 - at]), 0)
            for at in [*range(start), *range(-end, 0)]:
                p, q = Categorical(logits=ours[at]), Categorical(logits=theirs[at])
                divergences.append((kl_divergence(p, q) + kl_divergence(q, p)) / 2)
            left_out += ids[start : len(ids) - end]
    assert base.encoder.decode(left_out).strip() in ("Priya", "Priy", "riya")
    assert_matches(found, model, step, torch.stack(divergences).mean(), weight)


@CUTS
@pytest.mark.parametrize(("weight", "within_label"), [(0, False), (500, False), (500, True)])
def test_the_group_term_equals_a_plain_reference(weight, within_label, fast, pack_tokens, base):
    model, step = tiny.model(initializer_range=0.3), step_of(GROUPED, base, [base.encoder.encode(NAMED[0])])
    labels = [str(at % 2) if within_label else "" for at in range(len(GROUPED))]
    found = trained(model, GroupTerm(list(zip(labels, GROUPS, strict=True)), weight), step, fast, pack_tokens)

    cells = {}
    for row, label, group in zip(GROUPED[:-1], labels, GROUPS, strict=False):
        cells.setdefault((label, group), []).append(answer_logits(model, base, row)[1][:-1].softmax(-1).mean(0))

    def mean_product(pairs):
        return torch.stack([first @ second for first, second in pairs]).mean()

    gaps = [
        mean_product(permutations(a, 2))
        + mean_product(permutations(b, 2))
        - 2 * mean_product((p, q) for p in a for q in b)
        for (first, a), (second, b) in combinations(cells.items(), 2)
        if first[0] == second[0] and min(len(a), len(b)) > 1
    ]
    assert_matches(found, model, step, torch.stack(gaps).mean(), weight)


@pytest.mark.parametrize("size", [4, FOLDS + 3])
def test_sampling_noise_does_not_bias_the_gap(size, base):
    model, rng = tiny.model(initializer_range=0.5, num_hidden_layers=1), np.random.default_rng(0)
    rows = [tiny.chat("a" * at, "b" * (at + 1)) for at in range(1, 5)]
    engine, encoded = engines.engine(model), list(map(base.encoder.encode, rows))
    predictions = torch.stack([answer_logits(model, base, row)[1][:-1].softmax(-1).mean(0) for row in rows]).detach()
    term, estimates, naive = GroupTerm([("", group) for group in "a" * size + "b" * size], 1), [], []
    for _ in range(300):
        drawn = rng.integers(0, 4, 2 * size)  # both groups from the same rows, so the true gap is zero
        term.begin(Step([encoded[at] for at in drawn], list(range(2 * size)), 0), engine)
        estimates.append(term.figures()["fairness"])
        naive.append((predictions[drawn[:size]].mean(0) - predictions[drawn[size:]].mean(0)).square().sum().item())
    assert abs(np.mean(estimates)) < 0.2 * np.mean(naive)


@pytest.mark.parametrize("name", ["group", "paired"])
def test_memory_does_not_grow_with_step_size_times_vocabulary(name, base):
    class Widest(TorchFunctionMode):
        rows = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.ndim == 2 and result.shape[1] == 1024:
                self.rows = max(self.rows, len(result))
            return result

    rows = [tiny.chat(f"Is he number {at}?", "Yes, that is so.") for at in range(100)]
    term = GroupTerm([("", "ab"[at % 2]) for at in range(100)], 1) if name == "group" else PairedTerm(SWAPPER, base, 1)
    model = tiny.model(vocab_size=1024, num_hidden_layers=1)
    with Widest() as widest:
        trained(model, term, step_of(rows, base), pack_tokens=700)
    assert 0 < widest.rows <= 2 * FOLDS
