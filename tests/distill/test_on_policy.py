import os
import signal
from pathlib import Path

import pytest
import torch
import transformers

from distill.losses import teacher_loader
from distill.on_policy import OnPolicy
from retort.config.compose import compose
from retort.engine import head
from retort.engine.step import Step
from retort.inference.teacher import find_teacher
from retort.io.files import read_json
from retort.model.device import Device
from tests.support import engines, tiny
from tests.support.runs import IMPROVED, at_step, metrics, same, weights
from train.__main__ import main as train

ROWS = [
    tiny.chat("Sky?", "It is blue."),
    tiny.chat("Grass?", "Green", "And snow?", "White"),
    tiny.chat("A", "b"),
    tiny.chat("Sea?", "Grey"),
]


def take_step(base, settings, pack_tokens=10_000, seed=0):
    """Returns the prepared Step, the logged loss, the student's gradients, and the student."""
    settings = ["teacher.model=teacher", "teacher.max_new_tokens=7", *settings]
    config, student = compose(settings, training_job=False), tiny.model()
    load = teacher_loader(find_teacher(config, Device("cpu", "fp32")), ROWS, config)
    engine = engines.engine(student, pack_tokens=pack_tokens)
    with OnPolicy(load, config.teacher, 2048, tiny.VOCABULARY, {}).loaded() as objective:
        step = objective.prepare(Step(list(map(base.encoder.encode, ROWS)), [0, 1, 2, 3], seed, ROWS), engine)
        weight = objective.normalizer(step)
        passes = engine.forward_backward(step.sequences, objective.loss(), lambda total: (total / weight).backward())
        loss = objective.logged_loss(passes, engine).item() / weight
    return step, loss, tiny.take_gradients(student), student


def trl_loss(student, sequences, beta):
    """Returns TRL's loss on one padded batch."""
    from trl.experimental.gkd import GKDTrainer

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    ids = padded([each.ids.tolist() for each in sequences], 0)
    labels = ids.masked_fill(padded([each.weights for each in sequences], 0) == 0, -100)
    teacher = transformers.AutoModelForCausalLM.from_pretrained("teacher").requires_grad_(False)
    return GKDTrainer.generalized_jsd_loss(
        student(ids).logits[:, :-1], teacher(ids).logits[:, :-1], labels[:, 1:], beta
    )


@pytest.fixture(autouse=True)
def teacher_folder(in_empty_folder, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tiny.save(Path("teacher"), "qwen3", hidden_size=32)


@pytest.mark.parametrize("pack_tokens", [1, 10_000])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_and_gradients_on_the_students_own_answers_equal_trls(beta, pack_tokens, base):
    step, loss, gradients, student = take_step(
        base, ["teacher.on_policy=1", f"teacher.on_policy_beta={beta}"], pack_tokens
    )
    for sequence, row in zip(step.sequences, ROWS, strict=True):
        assert sequence.ids[sequence.weights == 0].tolist() == base.encoder.prompt_ids(row)
        assert sequence.supervised_tokens == 7
    expected = trl_loss(student, step.sequences, beta)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients, tiny.take_gradients(student), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("cross_entropy", [True, False])
def test_the_other_examples_get_cross_entropy_unless_it_is_off_and_the_kl_term(cross_entropy, base):
    settings = ["teacher.on_policy=0.5", "teacher.kl_weight=0.7", f"teacher.cross_entropy={cross_entropy}"]
    step, loss, gradients, student = take_step(base, settings)
    own, given = step.sequences[:2], [base.encoder.encode_last_turn(row) for row in ROWS[2:]]
    share = sum(each.supervised_tokens for each in own) / step.supervised_tokens
    others = 0.7 * trl_loss(student, given, 0) + cross_entropy * tiny.stock_loss(student, given)
    expected = share * trl_loss(student, own, 1) + (1 - share) * others
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients, tiny.take_gradients(student), atol=1e-5, rtol=1e-4)


def test_the_samples_follow_from_the_steps_seed(base):
    steps = [take_step(base, ["teacher.on_policy=1"], *settings)[0] for settings in ((1, 0), (10_000, 0), (10_000, 1))]
    first, again, other = ([each.ids.tolist() for each in step.sequences] for step in steps)
    assert first == again != other


def test_a_student_learns_from_its_own_answers_and_a_stopped_run_resumes_exactly(
    finished_run, model_folder, monkeypatch
):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2**25)
    rows = tiny.write_rows("rows.jsonl", [{"prompt": row["prompt"]} for row in tiny.colour_rows(320)[200:]])
    job = [f"model.name={model_folder}", f"data.path={rows}", f"teacher.model={finished_run}", "teacher.on_policy=1"]
    job += ["teacher.max_new_tokens=6", "train.max_steps=30", "train.learning_rate=3e-3", IMPROVED]
    assert train([*job, "out=whole"]) == 0
    history = metrics(Path("whole"))
    assert history[-1]["validation_loss"] < history[0]["base_validation_loss"]
    assert all(row["loss"] == pytest.approx(row["on_policy_divergence"], rel=1e-4) for row in history)
    assert read_json(Path("whole/teacher/report.json"))["answers"] == 24  # none to a training prompt

    with monkeypatch.context() as patch:
        at_step(patch, 11, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert train([*job, "out=stopped"]) == 75
    assert train([*job, "out=stopped"]) == 0
    assert same(weights(Path("whole/model")), weights(Path("stopped/model")))


def test_a_sweep_over_the_objective_names_no_winner(finished_run, model_folder, capsys):
    rows = tiny.write_rows("rows.jsonl", [{"prompt": row["prompt"]} for row in tiny.colour_rows(230)[200:]])
    job = [f"model.name={model_folder}", f"data.path={rows}", f"teacher.model={finished_run}", "train.max_steps=1"]
    train(
        ["--multirun", *job, IMPROVED, "teacher.max_new_tokens=6", "eval.max_new_tokens=6", "teacher.on_policy=0,0.5"]
    )
    said = capsys.readouterr().out
    assert ("don't compare" in said, "winner" in said) == (True, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["teacher.on_policy=0.5", "teacher.cross_entropy=false"], "would teach nothing"),
        (["teacher.on_policy=1", "teacher.keep_answers=true"], "would do nothing"),
        (["teacher.on_policy=0.5", "fairness=paired"], "fairness term"),
        (
            ["teacher.on_policy=0.5", "teacher.url=http://localhost:1/v1"],
            "teacher.on_policy needs the teacher's logits",
        ),
    ],
)
def test_settings_that_cant_work_are_refused(settings, message, model_folder, capsys):
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows(20))
    assert train([f"model.name={model_folder}", f"data.path={rows}", "teacher.model=teacher", *settings]) == 2
    assert message in capsys.readouterr().err
