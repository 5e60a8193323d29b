import numpy as np
import pytest
import torch

from retort.config.schema import MethodConfig, ModelConfig
from retort.engine import attention, fast, fused, kv_cache, tile_attention
from retort.engine.check import checked
from retort.engine.engine import ReferenceEngine
from retort.engine.fast import Speedup
from retort.engine.probes import SUPERVISED_TOKENS
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.tokenization.encoder import Encoded, TokenSequence
from tests.support import tiny
from tests.support.engines import COMPILED, EXAMPLES, SEQUENCES, USUAL, engine, mean_loss
from train.methods import load_for_training, with_adapters

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def as_training_starts(kind, precision, place="cpu", speedups=USUAL, **options):
    """With adapters whose B is still zero."""
    device = Device(place, precision)
    model = with_adapters(tiny.model(kind).to(place, device.dtype), MethodConfig(rank=4, **options))
    return engine(model, device, speedups)


@PRECISIONS
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_usual_architectures_keep_every_speed_up(kind, place, precision, capsys):
    assert checked(as_training_starts(kind, precision, place), EXAMPLES).speedups == set(USUAL)
    assert capsys.readouterr().out == ""


def test_a_model_with_soft_capping_is_loaded_with_it(tmp_path):
    base, device = BaseModel.resolve(ModelConfig(name=str(tiny.save(tmp_path, "gemma2")))), Device("cpu", "fp32")
    loaded = engine(load_for_training(base, MethodConfig(name="full"), device, seed=0))
    assert checked(loaded, EXAMPLES) is loaded


@PRECISIONS
def test_dropout_is_no_fault_and_the_check_leaves_no_trace(precision):
    model = with_adapters(tiny.model(attention_dropout=0.2), MethodConfig(rank=4, dropout=0.2)).train()
    starting, random_state = engine(model, Device("cpu", precision)), torch.get_rng_state()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert checked(starting, EXAMPLES).speedups == set(USUAL)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def leak_between_examples(monkeypatch):
    """Each sequence's last token is also seen by the first token of the next one."""
    original = tile_attention.TileAttention.__init__

    def leaking(self, tree, device):
        original(self, tree, device)
        self.subtree_ends[[path[-1] for path in tree.adding_paths()[:-1]]] += 1
        self.tiles = tile_attention._tiles(self.subtree_ends)

    monkeypatch.setattr(tile_attention.TileAttention, "__init__", leaking)


def wrong_adapter_gradient(monkeypatch):
    """A's gradient lacks the scale of 2. With B at zero, that gradient is zero either way."""
    original = fused._Adapted.backward

    def backward(ctx, *outer):
        gradients = list(original(ctx, *outer))
        gradients[3] = gradients[3] / 2
        return tuple(gradients)

    monkeypatch.setattr(fused._Adapted, "backward", staticmethod(backward))


def wrong_attention_gradient(monkeypatch):
    original = tile_attention.TileAttention.backward

    def backward(self, *arguments):
        of_queries, of_keys, of_values = original(self, *arguments)
        return [of_queries, of_keys * (torch.from_numpy(self.tree.positions) >= 10)[:, None, None], of_values]

    monkeypatch.setattr(tile_attention.TileAttention, "backward", backward)


def wrong_cache(monkeypatch):
    """Each new key and value overwrites the one before."""
    original = kv_cache.DecodeStep.__init__

    def off_by_one(self, *arguments):
        original(self, *arguments)
        self.offsets = self.offsets - 1

    monkeypatch.setattr(kv_cache.DecodeStep, "__init__", off_by_one)


def broken_compiler(monkeypatch):
    def compiled_layers(_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(fast, "compiled_layers", compiled_layers)


@PRECISIONS
@pytest.mark.parametrize(
    ("plant", "faulty", "reason"),
    [
        (leak_between_examples, Speedup.ATTENTION_KERNEL, "hidden states differ"),
        (wrong_attention_gradient, Speedup.ATTENTION_KERNEL, "gradients differ"),
        (wrong_adapter_gradient, Speedup.FUSED_LAYERS, "gradients differ"),
        (wrong_cache, Speedup.KV_CACHE, "in generation differ"),
        (broken_compiler, Speedup.COMPILED_LAYERS, "RuntimeError: No working C++ compiler"),
    ],
)
def test_a_planted_fault_drops_that_speed_up_alone(plant, faulty, reason, precision, monkeypatch, capsys):
    plant(monkeypatch)
    wanted = COMPILED if faulty is Speedup.COMPILED_LAYERS else USUAL
    assert checked(as_training_starts("llama", precision, speedups=wanted), EXAMPLES).speedups == set(wanted) - {faulty}
    (line,) = capsys.readouterr().out.splitlines()
    assert f"without {faulty}" in line
    assert reason in line


@PRECISIONS
def test_a_fault_in_every_backend_takes_the_reference_path(precision, monkeypatch, capsys):
    monkeypatch.setattr(attention.MaskRule, "allows", lambda _, queries, keys: keys <= queries)  # forgets the window
    assert isinstance(checked(as_training_starts("mistral", precision), EXAMPLES), ReferenceEngine)
    assert "Taking the reference path" in capsys.readouterr().out


@PRECISIONS
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_head_that_scales_its_logits_otherwise_is_caught(is_trained, precision, capsys):
    wrong = as_training_starts("granite", precision)
    wrong.head.scale = 1
    if not is_trained:
        wrong.model.requires_grad_(False)
    assert isinstance(checked(wrong, EXAMPLES), ReferenceEngine)
    assert "log-probabilities differ" in capsys.readouterr().out


def test_logits_and_backward_passes_stay_small_however_long_the_rows_are():
    starting, logits, with_gradients = as_training_starts("llama", "bf16"), [], []
    starting.head.linear.register_forward_hook(lambda _, __, output: logits.append(output.numel() // tiny.VOCABULARY))
    starting.layers[0].register_forward_hook(
        lambda _, __, output: with_gradients.append(output.shape[1] * output.requires_grad)
    )
    rows = np.random.default_rng(0).integers(3, 500, (3, 700), np.int32)
    checked(starting, [Encoded("", (TokenSequence(row, np.sign(np.arange(700, dtype=np.float32))),)) for row in rows])
    assert max(logits) == 4 * SUPERVISED_TOKENS
    assert 0 < max(with_gradients) <= 420


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", {}, "with Packs"),
        (
            "llama",
            {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "longest",
        ),
    ],
)
def test_other_architectures_take_the_reference_path_and_say_so(kind, changes, reason, capsys):
    model = tiny.model(kind, **changes)
    found = checked(engine(model), EXAMPLES)
    (line,) = capsys.readouterr().out.splitlines()
    assert isinstance(found, ReferenceEngine)
    assert reason in line
    longest_first = sorted(SEQUENCES, key=len, reverse=True)  # as the engine goes, since a dynamic rope has a memory
    assert mean_loss(found) == pytest.approx(tiny.stock_loss(model, longest_first).item(), rel=1e-5)
