import pytest
import torch

from retort.config import MethodConfig
from retort.device import Device
from retort.encoding import Encoded
from retort.engine import head
from retort.engine.check import checked
from retort.engine.engine import Runner
from retort.memory import recompute_layers
from tests import tiny
from train.methods import with_adapters

CPU = Device("cpu", "fp32")
SEQUENCES = tiny.sequences()
EXAMPLES = [Encoded(str(index), (sequence,)) for index, sequence in enumerate(SEQUENCES)]


def adapted(kind, **options):
    model = with_adapters(tiny.model(kind), MethodConfig(rank=4, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, half of the gradients would be too
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def checked_runner(model):
    return checked(Runner(model, CPU, fast=True, autocast=False), EXAMPLES)


def packed_loss(runner, pack_tokens):
    total, loss = sum(sequence.weights.sum() for sequence in SEQUENCES), 0.0
    with runner.on_path():
        for pack in runner.share(SEQUENCES, pack_tokens):
            share = runner.cross_entropy(pack)[0] / total
            share.backward()
            loss += share.item()
    return loss


def assert_matches_stock(model, device=CPU, sizes=(1, 64, 10_000), fast=True, tolerance=1e-4, before=None):
    model.train()
    expected = tiny.stock_loss(model, SEQUENCES)
    expected.backward()
    wanted = tiny.take_gradients(model)
    largest = max(gradient.norm() for gradient in wanted.values())
    runner = Runner(model, device, fast=fast, autocast=True)
    if before:
        before(runner)
    for pack_tokens in sizes:
        assert packed_loss(runner, pack_tokens) == pytest.approx(expected.item(), rel=tolerance / 10)
        for name, gradient in tiny.take_gradients(model).items():
            # A key bias has no gradient but rounding.
            assert (gradient - wanted[name]).norm() <= tolerance * max(wanted[name].norm(), largest / 1000), name


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_full_tuning_has_the_stock_loss_and_gradients(kind):
    assert_matches_stock(tiny.model(kind))


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "mixtral", "qwen3_moe"])
def test_lora_has_the_stock_loss_and_gradients(kind):
    assert_matches_stock(adapted(kind))


@pytest.mark.parametrize("option", ["dora", "rslora"])
def test_lora_variants_have_the_stock_loss_and_gradients(option):
    assert_matches_stock(adapted("llama", **{option: True}), sizes=[64])


def test_the_stock_path_has_the_stock_loss_and_gradients():
    assert_matches_stock(tiny.model("mistral"), sizes=[64], fast=False)


def test_a_head_in_many_chunks_changes_nothing(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * tiny.VOCABULARY)
    assert_matches_stock(tiny.model("gemma2"), sizes=[10_000])


@pytest.mark.parametrize("layers", [1, 2])
def test_checkpointed_layers_change_nothing(layers):
    model = adapted("mistral")
    assert_matches_stock(model, sizes=[64], before=lambda runner: recompute_layers(runner.causal_lm, layers))
    assert [layer.gradient_checkpointing for layer in model.get_base_model().model.layers] == [True, layers == 2]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_bf16_autocast_stays_close_to_fp32(kind, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 50 * tiny.VOCABULARY)
    assert_matches_stock(tiny.model(kind), Device("cpu", "bf16"), sizes=[10_000], tolerance=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2", "mixtral"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2), ("fp16", 0.1)])
def test_cuda_has_the_stock_loss_and_gradients(kind, precision, tolerance):
    assert_matches_stock(tiny.model(kind).cuda(), Device("cuda", precision), tolerance=tolerance)


def test_the_head_sees_only_supervised_positions_and_a_prefix_is_computed_once():
    model = tiny.model()
    seen = {}
    model.lm_head.register_forward_hook(lambda _, given, __: seen.update(head=len(given[0])))
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: seen.update(body=given[0].numel()))
    packed_loss(Runner(model, CPU, fast=True, autocast=False), 10_000)
    prefixes = {tuple(sequence.ids[:end]) for sequence in SEQUENCES for end in range(1, len(sequence))}
    assert seen == {"head": sum(sequence.weights.sum() for sequence in SEQUENCES), "body": len(prefixes)}


@pytest.mark.parametrize("fast", [True, False])
def test_each_sequence_gets_its_own_losses(fast):
    model = tiny.model()
    losses = {at: part.mean() for at, part in Runner(model, CPU, fast=fast, autocast=False).token_losses(SEQUENCES, 64)}
    expected = {at: tiny.stock_loss(model, [sequence]).item() for at, sequence in enumerate(SEQUENCES)}
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_usual_architectures_pass_the_start_up_comparison(kind, capsys):
    assert checked_runner(tiny.model(kind)).fast
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent or convolutional"),
        ("mamba", {}, "recurrent or convolutional"),
        ("bloom", {}, "the fast path"),
        (
            "llama",
            {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "longest",
        ),
    ],
)
def test_other_architectures_take_the_stock_path_and_say_so(kind, changes, reason, capsys):
    model = tiny.model(kind, **changes)
    runner = checked_runner(model)
    (line,) = capsys.readouterr().out.splitlines()
    assert not runner.fast
    assert reason in line
    assert packed_loss(runner, 64) == pytest.approx(tiny.stock_loss(model, SEQUENCES).item(), rel=1e-5)


def test_a_difference_that_raises_nothing_is_caught(capsys):
    model = tiny.model("granite")
    model.config.get_text_config = lambda **_: tiny.model("llama").config  # hides the scaling of its logits
    assert not checked_runner(model).fast
    assert "differ" in capsys.readouterr().out
