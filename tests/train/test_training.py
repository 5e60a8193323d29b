import inspect
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from data_prep.prepared import Prepared
from retort.config.schema import MethodConfig, ModelConfig, TrainConfig
from retort.engine.engine import Engine
from retort.errors import InputError
from retort.io.files import read_json
from retort.model.base import BaseModel
from retort.runs.history import History
from tests.support import tiny
from tests.support.runs import at_step, metrics, same, weights
from train.methods import count_parameters
from train.sampler import Steps
from train.trainer import StepTrainer


@pytest.mark.parametrize("setting", ["train.pack_tokens=1", "train.pack_tokens=auto", "train.fast_path=false"])
def test_a_run_takes_the_steps_of_a_plain_training_loop(setting, train, base, model_folder):
    run = train("method=full", "train.schedule=constant", "train.batch_size=20", "data.validation=0", setting)
    rows = Prepared.load(run / "data", base.encoder).train.encoded
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    steps = Steps(rows, TrainConfig(learning_rate=1, batch_size=20, max_steps=6), seed=0)
    for step, logged in zip(steps, metrics(run), strict=True):
        loss = tiny.stock_loss(model, step.sequences)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert logged["tokens"] == sum(map(len, step.sequences)) > logged["computed_tokens"]
    assert [row["examples"] for row in metrics(run)] == [20] * 5 + [8]


@pytest.mark.parametrize("own", [None, "max_split_size_mb:64"])
def test_a_command_asks_for_expandable_segments_and_a_lasting_compiler_cache(own, train, monkeypatch, tmp_path):
    unset = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TORCHINDUCTOR_CACHE_DIR"}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    monkeypatch.setattr(os, "environ", environment | ({"PYTORCH_ALLOC_CONF": own} if own else {}))
    train("dry_run=true")
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == (None if own else "expandable_segments:True")
    assert Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).is_relative_to(tmp_path / ".cache")


def test_each_epoch_holds_every_example_once_in_an_order_of_its_own():
    steps = Steps(list(range(10)), TrainConfig(learning_rate=1, batch_size=4, epochs=2), seed=0)
    backwards = [steps[index].examples for index in reversed(range(len(steps)))]
    seen = [example for step in steps for example in step.examples]
    assert [step.examples for step in steps] == backwards[::-1]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_trained_weights_stay_in_fp32_under_bf16(method, train):
    trained = weights(train(f"method={method}", "model.precision=bf16") / "model").values()
    assert {tensor.dtype for tensor in trained} == {torch.float32}
    assert all(not torch.equal(tensor, tensor.bfloat16().float()) for tensor in trained)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_every_method_learns_on_cuda_by_the_fast_path(method, precision, train, capsys):
    run = train(f"method={method}", "device=cuda", f"model.precision={precision}", "train.max_steps=30")
    assert {tensor.dtype for tensor in weights(run / "model").values()} == {torch.float32}
    assert not re.search("Taking the reference|Going on without", capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "qwen3_moe", "bloom"])
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_other_architectures_train_and_pass(kind, method, train):
    run = train(f"model.name={tiny.save(Path(kind), kind)}", f"method={method}")
    assert metrics(run)[-1]["validation_loss"] < metrics(run)[0]["base_validation_loss"]


@pytest.mark.parametrize("changes", [["method.dropout=0.3"], ["method=full"], ["method=qlora", "method.dora=true"]])
def test_a_stopped_run_resumes_to_the_same_weights(changes, train, monkeypatch):
    unbroken = train(*changes, out="unbroken")
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run = train(*changes, exits=75)
    assert (read_json(run / "status.json")["exit_code"], len(metrics(run))) == (75, 3)
    train(*changes)
    assert same(weights(run / "model"), weights(unbroken / "model"))
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics(unbroken)]


def test_running_out_of_memory_keeps_the_checkpoint_and_logs_no_step_twice(train, monkeypatch, capsys):
    def exhaust(_):
        raise torch.OutOfMemoryError  # where no smaller Pack would help

    with monkeypatch.context() as patch:
        at_step(patch, 6, exhaust)
        train(exits=1)
    assert "train.pack_tokens" in capsys.readouterr().err
    run = train("train.pack_tokens=64")
    assert "Resuming after step 3" in capsys.readouterr().out
    assert [row["step"] for row in metrics(run)] == [1, 2, 3, 4, 5, 6]


def test_early_stopping_keeps_the_best_checkpoint(train, monkeypatch):
    original, offsets = Engine.logprobs, iter([0, -0.3, -0.6, -0.2, -0.1])

    def rising(self, *arguments):
        offset = next(offsets, None)
        return (
            (index, loss if offset is None else 0 * loss - 6 - offset) for index, loss in original(self, *arguments)
        )

    monkeypatch.setattr(Engine, "logprobs", rising)
    run = train("train.max_steps=50", "train.validate_every=3", "train.patience=2")
    assert len(metrics(run)) == 12
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-12", "step-6"]
    assert same(weights(run / "model"), weights(run / "checkpoints/step-6"))


def test_a_nan_ends_the_run_with_no_model(train, monkeypatch, capsys):
    at_step(monkeypatch, 3, lambda model: next(p for p in model.parameters() if p.requires_grad).data.fill_(torch.nan))
    run = train(exits=1)
    assert "diverged at step 3" in capsys.readouterr().err
    assert not (run / "model").exists()
    assert metrics(run)[-1]["loss"] is None
    assert read_json(run / "status.json")["state"] == "broke"


@pytest.mark.parametrize("changes", [["train.max_steps=30"], ["data.validation=0"], ["train.max_steps=1"]])
def test_a_finite_divergence_ends_the_run_with_no_model(changes, train):
    run = train("method=full", "train.learning_rate=3", *changes, exits=1)
    assert all(row["loss"] is not None for row in metrics(run))
    assert not (run / "model").exists()


def test_overfitting_and_a_skipped_fp16_step_are_not_divergence():
    rows = [
        {"loss": 2, "grad_norm": 1, "base_validation_loss": 2},
        {"loss": 0.1, "grad_norm": None, "validation_loss": 5},
    ]
    assert History(Path(), rows).divergence(loss_scaling=True, final=True) is None
    assert "gradient" in History(Path(), rows).divergence(loss_scaling=False, final=True)


def test_llama_7b_has_the_published_count_of_adapter_weights():
    tiny.tokenizer().save_pretrained("7b")
    Path("7b/config.json").write_text('{"model_type": "llama"}')  # its defaults are the 7B model's
    base = BaseModel.resolve(ModelConfig(name="7b"))
    assert count_parameters(base, MethodConfig(rank=8, targets=["q_proj", "v_proj"])) == (4_194_304, 6_738_415_616)
    assert count_parameters(base, MethodConfig(rank=8))[0] == 8 * 32 * (4 * 2 * 4096 + 3 * (4096 + 11008))


@pytest.mark.parametrize("targets", [["q_proj", "v_prj"], ["nothing"], ["q_proj", "lm_head"], ["embed_tokens"]])
def test_a_target_that_would_not_be_trained_is_refused(targets, base):
    with pytest.raises(InputError, match=targets[-1]):
        count_parameters(base, MethodConfig(targets=targets))


def test_every_private_method_that_the_trainer_overrides_is_still_there_upstream():
    """A rename in transformers or TRL would leave an override unused, with no error."""
    overridden = {name for name in vars(StepTrainer) if re.match("_[a-z]", name)} - {"_take"}
    upstream = "".join(inspect.getsource(each) for each in StepTrainer.__mro__[1:-1])
    assert len(overridden) >= 6
    assert [name for name in [*overridden, "_save_scaler"] if f"self.{name}(" not in upstream] == []


def test_a_finished_run_drops_its_optimizer_states_and_its_model_can_still_be_made_again(train):
    run = train("train.save_every=2")
    trained = weights(run / "model")
    assert not list(run.rglob("optimizer.pt"))
    for lost in (["model"], ["model", "checkpoints/step-6"]):
        for name in lost:
            shutil.rmtree(run / name)
        assert same(weights(train("train.save_every=2") / "model"), trained)
