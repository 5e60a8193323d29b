import pytest

from retort.engine import head
from retort.engine.sampling import Request
from retort.model.device import Device
from tests.support import tiny
from tests.support.engines import SEQUENCES, adapted, assert_matches_stock, engine, mean_loss

BOTH_PATHS = pytest.mark.parametrize("fast", [True, False])


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_full_tuning_has_the_stock_loss_and_gradients(kind):
    assert_matches_stock(engine(tiny.model(kind)))


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "mixtral", "qwen3_moe"])
def test_lora_has_the_stock_loss_and_gradients(kind):
    assert_matches_stock(engine(adapted(kind)))


@pytest.mark.parametrize("option", ["dora", "rslora"])
def test_lora_variants_have_the_stock_loss_and_gradients(option):
    assert_matches_stock(engine(adapted("llama", **{option: True})), sizes=[64])


def test_the_reference_path_has_the_stock_loss_and_gradients():
    assert_matches_stock(engine(tiny.model("mistral"), fast=False), sizes=[64])


def test_a_head_in_many_chunks_changes_nothing(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * tiny.VOCABULARY)
    assert_matches_stock(engine(tiny.model("gemma2")), sizes=[10_000])


@BOTH_PATHS
@pytest.mark.parametrize("layers", [1, 2])
def test_recomputed_layers_change_nothing(layers, fast):
    recomputing, runs = engine(adapted("mistral"), fast=fast), []
    recomputing.recomputed_layers = layers
    assert_matches_stock(recomputing, sizes=[64])
    for number, layer in enumerate(recomputing.layers):
        layer.self_attn.register_forward_hook(lambda *_, number=number: runs.append(number))
    mean_loss(recomputing, SEQUENCES[:1])
    assert runs == [0, 1, *reversed(range(layers))]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_bf16_autocast_stays_close_to_fp32(kind, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 50 * tiny.VOCABULARY)
    assert_matches_stock(engine(tiny.model(kind), Device("cpu", "bf16")), sizes=[10_000], tolerance=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2", "mixtral"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2), ("fp16", 0.1)])
def test_cuda_has_the_stock_loss_and_gradients(kind, precision, tolerance):
    assert_matches_stock(engine(tiny.model(kind).cuda(), Device("cuda", precision)), tolerance=tolerance)


def test_the_head_sees_only_supervised_positions_and_a_prefix_is_computed_once():
    model = tiny.model()
    seen = {}
    model.lm_head.register_forward_hook(lambda _, given, __: seen.update(head=len(given[0])))
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: seen.update(body=given[0].numel()))
    mean_loss(engine(model))
    prefixes = {tuple(sequence.ids[:end]) for sequence in SEQUENCES for end in range(1, len(sequence))}
    assert seen == {"head": sum(sequence.weights.sum() for sequence in SEQUENCES), "body": len(prefixes)}


def mean_logprobs(engine):
    return {at: part.mean() for at, part in engine.logprobs(SEQUENCES)}


def stock_logprobs(model):
    return {at: -tiny.stock_loss(model, [sequence]).item() for at, sequence in enumerate(SEQUENCES)}


@BOTH_PATHS
def test_each_sequence_gets_its_own_log_probabilities(fast):
    model = tiny.model()
    assert mean_logprobs(engine(model, fast=fast, pack_tokens=64)) == pytest.approx(stock_logprobs(model), rel=1e-5)


@BOTH_PATHS
def test_a_disabled_adapter_gives_the_base(fast):
    tuned, base = engine(adapted("llama"), fast=fast), engine(tiny.model(), fast=fast)

    def sampled(engine):
        return next(engine.sample([Request(0, SEQUENCES[0].ids, 5)])).logprobs

    assert sampled(tuned) != pytest.approx(sampled(base), abs=1e-3)
    with tuned.model.disable_adapter():
        assert mean_logprobs(tuned) == pytest.approx(stock_logprobs(base.model), rel=1e-5)
        assert sampled(tuned) == pytest.approx(sampled(base), abs=1e-5)


@BOTH_PATHS
@pytest.mark.parametrize("training", [True, False])
def test_each_method_sets_its_own_mode_and_leaves_the_model_as_it_was(training, fast):
    model, modes = adapted("llama", dropout=0.1).train(training), []
    running, before = engine(model, fast=fast), [dict(vars(module)) for module in model.modules()]
    with running.layers[0].register_forward_hook(lambda layer, *_: modes.append(layer.training)):
        list(running.logprobs(SEQUENCES[:1]))
        list(running.sample([Request(0, SEQUENCES[0].ids, 1)]))
        mean_loss(running, SEQUENCES[:1])
    assert modes == [False, False, True]
    assert {module.training for module in model.modules()} == {training}
    assert [("forward" in vars(module)) for module in model.modules()] == ["forward" in was for was in before]
    assert model.config._attn_implementation == "eager"
