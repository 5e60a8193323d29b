import os
import signal

import pytest
from torch._dynamo.utils import counters

from retort.engine.check import checked
from retort.engine.compiling import seconds_saved_in_training, should_compile
from retort.engine.sampling import Request
from retort.engine.varlen_attention import VarlenAttention
from retort.model.device import Device
from tests.retort.engine.test_generation import PROMPTS, one_at_a_time
from tests.support import tiny
from tests.support.engines import COMPILED, EXAMPLES, adapted, assert_matches_stock, engine, flash_attention_as_a_loop
from tests.support.runs import at_step, busy_job, same, weights
from train.__main__ import main

pytestmark = pytest.mark.compiler
SOME = ("qwen2", "mixtral")
KINDS = [kind if kind in SOME else pytest.param(kind, marks=pytest.mark.slow) for kind in tiny.ARCHITECTURES]


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_layers_have_the_stock_gradients_and_no_pack_or_backend_compiles_again(kind):
    compiled, before = engine(adapted(kind), speedups=COMPILED), graphs()
    assert_matches_stock(compiled, sizes=[10_000])
    assert 0 < (made := graphs() - before) <= 2  # a mixture's experts cut a layer in two, and GPT-2's scales differ
    compiled.recomputed_layers = 1
    assert_matches_stock(compiled, sizes=[1, 64])
    compiled.kernel = VarlenAttention
    with flash_attention_as_a_loop():
        assert_matches_stock(compiled, sizes=[100])
    assert graphs() - before == made


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_compiled_full_tuning_has_the_stock_loss_and_gradients(kind):
    assert_matches_stock(engine(tiny.model(kind), speedups=COMPILED))


def test_one_graph_serves_every_pass_of_generation():
    model, before = tiny.model("mistral").eval().requires_grad_(False), graphs()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = list(range(40)), 0
    requests = engine(model, speedups=COMPILED).sample([Request(at, ids, 12) for at, ids in enumerate(PROMPTS)])
    assert {request.index: request.ids for request in requests} == one_at_a_time(model, PROMPTS, 12)
    assert graphs() - before == 1


def test_a_compiled_run_with_dropout_resumes_to_the_same_weights(model_folder, tmp_path, monkeypatch, capsys):
    job = [
        *busy_job(model_folder, "."),
        "train.compile=true",
        "train.max_steps=4",
        "method=qlora",
        "method.dropout=0.1",
    ]
    job += ["method.targets=[v_proj]", "fairness=none", "data.validation=0"]
    before = graphs()
    assert main([*job, "out=unbroken"]) == 0
    assert graphs() - before == 5  # without gradients, with them, with dropout too, and one for each gated model
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert main([*job, "out=run"]) == 75
    assert main([*job, "out=run"]) == 0
    assert same(weights(tmp_path / "run/model"), weights(tmp_path / "unbroken/model"))
    said = capsys.readouterr().out
    assert (said.count("Fast path, compiled"), said.count("Going on without")) == (3, 0)


@pytest.mark.parametrize(
    ("setting", "kind", "updates", "expected"),
    [
        ("auto", "cuda", 100, False),
        ("auto", "cuda", 5000, True),
        ("auto", "cpu", 5000, False),
        (True, "cpu", 1, True),
        (False, "cuda", 5000, False),
    ],
)
def test_auto_compiles_only_a_long_run_on_a_gpu(setting, kind, updates, expected):
    saved = seconds_saved_in_training(updates, 3000, 7_000_000_000, 32)
    assert should_compile(setting, Device(kind, "bf16"), saved) is expected


@pytest.mark.cuda
def test_compiled_layers_pass_the_start_up_check_on_a_gpu(capsys):
    on_gpu = engine(adapted("qwen3", dropout=0.1).cuda(), Device("cuda", "bf16"), COMPILED)
    assert checked(on_gpu, EXAMPLES).speedups == set(COMPILED), capsys.readouterr().out
