import gc
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from distill.losses import kl_term, teacher_loader
from eval.__main__ import main as evaluate
from retort.config.compose import compose
from retort.engine import head
from retort.engine.step import Step, loss_with
from retort.example import usual_system_prompt
from retort.inference import llama_cpp
from retort.inference.local import LocalGenerator
from retort.inference.teacher import find_teacher
from retort.io.files import read_json
from retort.model.device import Device
from tests.distill.conftest import colour, rows_of
from tests.support import engines, tiny
from tests.support.chat_server import asked, completion, error, serving
from tests.support.runs import IMPROVED
from train import pipeline
from train.__main__ import main as train

TRAINING = ["train.max_steps=120", "train.learning_rate=3e-3", "out=run"]
KEPT_UP = "eval.gates.kept_up={metric:exact_match,vs:teacher,margin:0.45}"
UNSEEN = tiny.colour_rows(320)[200:]


def test_prompts_alone_give_a_gated_student_whose_score_is_called_agreement(job, teacher, capsys):
    assert train([*job, *TRAINING, KEPT_UP, "data.test=0.2"]) == 0
    assert len(teacher.requests) == 60
    held_out = {
        row["messages"][0]["content"] for part in ("test", "validation") for row in rows_of(f"run/data/{part}.jsonl")
    }
    assert not held_out & {row["messages"][0]["content"] for row in rows_of("run/teacher/train.jsonl")}
    gate = read_json(Path("run/eval/gates.json"))["gates"]["kept_up"]
    assert (gate["other"], gate["against_teacher"]) == (1, True)
    for page in (capsys.readouterr().out, Path("run/report.html").read_text(), Path("run/model/README.md").read_text()):
        assert "agreement with the teacher" in page
        assert f"{gate['model']:.1%}" in page

    assert evaluate(["eval.model=run", "out=again"]) == 0
    assert read_json(Path("again/eval/gates.json"))["gates"]["kept_up"] == gate
    assert len(teacher.requests) == 60


def test_an_earlier_run_teaches_a_student_with_another_tokenizer(finished_run, monkeypatch, capsys):
    student = tiny.save(Path("student"), words=tiny.tokenizer(("<s>", "</s>"), sentencepiece=True), num_hidden_layers=1)
    tune, alive = pipeline.tune, []

    def tune_and_look(*arguments):
        models = (each for each in gc.get_objects() if type(each) is transformers.LlamaForCausalLM)
        alive.append(sum(id(model) not in before for model in models))
        tune(*arguments)

    monkeypatch.setattr(pipeline, "tune", tune_and_look)
    gc.collect()
    before = {id(each) for each in gc.get_objects() if type(each) is transformers.LlamaForCausalLM}
    job = [
        f"model.name={student}",
        f"data.path={tiny.write_rows('rows.jsonl', UNSEEN)}",
        f"teacher.model={finished_run}",
    ]
    assert train([*job, *TRAINING, KEPT_UP]) == 0
    assert alive == [0]
    shown = capsys.readouterr().out
    assert "both models are scored on those" in shown
    assert "agreement" not in shown
    sizes = [tiny.model(num_hidden_layers=layers).num_parameters() for layers in (2, 1)]
    assert f"{sizes[0] / sizes[1]:.1f}× the parameters" in shown


def test_stand_ins_cost_the_teacher_no_agreement_with_itself(job, teacher):
    teacher.reply = lambda body: f"Write to {asked(body)[:5]}@gmail.com"
    assert train([*job, "train.max_steps=1", "out=run", KEPT_UP]) == 3
    assert read_json(Path("run/eval/gates.json"))["gates"]["kept_up"]["other"] == 1


def test_a_run_teaches_with_the_system_prompt_it_was_tuned_with(finished_run):
    (shutil.copytree(finished_run, Path("tuned")) / "system.txt").write_text("Name the colour.")
    teacher = find_teacher(compose(["teacher.model=tuned"], training_job=False), Device("cpu", "fp32"))
    assert teacher.as_asked(tiny.chat("Sky?", "")).prompt[0] == {"role": "system", "content": "Name the colour."}


def test_a_teacher_that_trained_on_the_test_rows_is_refused(finished_run, model_folder, capsys):
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows(200))
    assert train([f"model.name={model_folder}", f"data.path={rows}", f"teacher.model={finished_run}", "seed=1"]) == 2
    assert "teacher trained on" in capsys.readouterr().err


def test_a_local_teachers_answers_are_its_greedy_ones_also_in_four_bits(finished_run, model_folder):
    from distill.__main__ import main

    rows = tiny.write_rows("rows.jsonl", [{"prompt": row["prompt"]} for row in UNSEEN])
    for four_bit in ("false", "true"):
        job = [
            f"model.name={model_folder}",
            f"data.path={rows}",
            f"teacher.model={finished_run}",
            "teacher.max_new_tokens=9",
        ]
        assert main([*job, f"teacher.four_bit={four_bit}", f"out={four_bit}_run"]) == 0
        taught = [row["messages"] for row in rows_of(f"{four_bit}_run/teacher/train.jsonl")]
        assert sum(tiny.COLOURS[user["content"].split()[-1]] == answer["content"] for user, answer in taught) > 70
    assert len(list(Path(".cache/retort/answers-v1").iterdir())) == 2


@pytest.mark.parametrize("pack_tokens", [1, 10_000])
@pytest.mark.parametrize("fast", [True, False])
def test_the_kl_term_equals_a_plain_reference(fast, pack_tokens, base, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * tiny.VOCABULARY)
    tiny.save(Path("teacher"), "qwen3", hidden_size=32, vocab_size=tiny.VOCABULARY + 8)
    Path("system.txt").write_text("Think of colours.")
    settings = [
        "teacher.model=teacher",
        "teacher.template=chatml",
        "teacher.system_file=system.txt",
        f"train.fast_path={fast}",
    ]
    config = compose([*settings, "teacher.kl_weight=0.7", "teacher.kl_temperature=2"], training_job=False)
    device, student = Device("cpu", "fp32"), tiny.model()
    rows = [
        tiny.chat("Sky?", "It is blue."),
        tiny.chat("Grass?", "Green", "And snow?", "White, mostly"),
        tiny.chat("A", "b"),
    ]
    step = Step([base.encoder.encode(rows[at]) for at in (2, 0, 1)], [2, 0, 1], 0, [rows[at] for at in (2, 0, 1)])

    engine, teacher = engines.engine(student, fast=fast, pack_tokens=pack_tokens), find_teacher(config, device)
    with kl_term(teacher_loader(teacher, rows, config), config.teacher) as term:
        term.begin(step, engine)
        total = engines.mean_loss(engine, step.sequences, loss_with([term]))
    gradients = tiny.take_gradients(student)

    plain, divergences = transformers.AutoModelForCausalLM.from_pretrained("teacher"), []
    for turn in (turn for row in rows for turn in row.turns()):
        sequence = base.encoder.encode_last_turn(turn)
        answer = sequence.ids[sequence.weights > 0].tolist()
        asked = [{"role": "system", "content": "Think of colours."}, *turn.prompt]
        prompt = base.encoder.tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        ours = student(torch.tensor([sequence.ids.tolist()])).logits[0, -len(answer) - 1 : -1]
        theirs = plain(torch.tensor([prompt + answer])).logits[0, -len(answer) - 1 : -1, : tiny.VOCABULARY].detach()
        p, q = (torch.distributions.Categorical(logits=each / 2) for each in (theirs, ours))
        divergences.append(4 * torch.distributions.kl_divergence(p, q))
    divergence = torch.cat(divergences).mean()
    expected = tiny.stock_loss(student, step.sequences) + 0.7 * divergence
    expected.backward()
    assert (total, term.figures()["kl"]) == pytest.approx((expected.item(), divergence.item()), rel=1e-5)
    torch.testing.assert_close(gradients, tiny.take_gradients(student), atol=1e-5, rtol=1e-4)


def test_the_kl_term_draws_the_student_to_the_teacher_and_is_logged_apart(finished_run, model_folder):
    job = [
        f"model.name={model_folder}",
        f"data.path={tiny.write_rows('rows.jsonl', UNSEEN)}",
        f"teacher.model={finished_run}",
    ]
    job += ["train.max_steps=30", "train.learning_rate=3e-3", "teacher.kl_temperature=3", IMPROVED]
    assert (
        train([*job, "teacher.kl_weight=5", "out=with"]) == train([*job, "teacher.kl_weight=1e-9", "out=without"]) == 0
    )
    strong, faint = rows_of("with/metrics.jsonl"), rows_of("without/metrics.jsonl")
    assert (strong[0]["loss"], strong[0]["kl"]) == (faint[0]["loss"], faint[0]["kl"])
    assert strong[-1]["kl"] < faint[-1]["kl"] < faint[0]["kl"]


def test_the_kl_term_needs_a_local_teacher_of_the_same_vocabulary(job, capsys):
    assert train([*job, "teacher.kl_weight=1"]) == 2
    assert "teacher's logits" in capsys.readouterr().err
    tiny.save(Path("other"), words=tiny.tokenizer(("<s>", "</s>")))
    assert train([*job, "teacher.kl_weight=1", "teacher.url=null", "teacher.model=other"]) == 2
    assert "student's vocabulary" in capsys.readouterr().err


@pytest.mark.llama_cpp
def test_a_real_server_teaches(model_folder, monkeypatch):
    job = [
        f"model.name={tiny.sentencepiece_llama('large')}",
        f"data.path={tiny.write_rows('rows.jsonl', tiny.colour_rows())}",
    ]
    assert train([*job, *TRAINING, IMPROVED, "out=teacher", "export.formats=gguf", "export.quantization=f32"]) == 0
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('new.jsonl', UNSEEN)}", *TRAINING, KEPT_UP]
    with llama_cpp.serving(Path("teacher/export/model.gguf"), None, 256, None) as server:
        monkeypatch.setenv("SERVER_KEY", server.endpoint.key)
        served = [f"teacher.url={server.url}/v1", "teacher.key_env=SERVER_KEY", "teacher.max_new_tokens=20"]
        assert train([*job, *served, "teacher.samples=6", "teacher.temperature=0.1", "teacher.select=majority"]) == 0
    assert read_json(Path("run/teacher/report.json"))["answers"] == 6 * 108 + 12


def test_a_teacher_whose_prompt_ends_in_another_think_state_gives_no_logits(model_folder, capsys):
    template, rows = tiny.template_path("qwen3"), tiny.write_rows("rows.jsonl", tiny.colour_rows(40))
    job = [f"model.name={model_folder}", f"teacher.model={model_folder}", f"data.path={rows}", "teacher.kl_weight=1"]
    job += [f"model.template={template}", f"teacher.template={template}", "dry_run=true"]
    assert train([*job, "model.template_args.enable_thinking=no"]) == 2
    assert "set teacher.template_args" in capsys.readouterr().err
    assert train([*job, "model.template_args.enable_thinking=no", "teacher.template_args.enable_thinking=false"]) == 0


def test_test_prompts_that_the_teacher_cut_off_count_as_unscored(job, teacher):
    test = [{"prompt": row["prompt"]} for row in UNSEEN[:25]]
    cut = {row["prompt"] for row in test[:2]}
    teacher.reply = lambda body: completion("bl", "length") if asked(body) in cut else colour(body)
    job += [f"data.test={tiny.write_rows('test.jsonl', test)}", "eval.gates.any={metric:exact_match,min:0}"]
    assert train([*job, "train.max_steps=1", "out=run"]) == evaluate(["eval.model=run", "out=again"]) == 3
    for run in ("run", "again"):
        gate = read_json(Path(run, "eval/gates.json"))["gates"]["any"]
        assert (gate["n"], gate["unscored"], gate["verdict"]) == (23, 2, "fail")
        assert "2 of 25 rows went unscored (the teacher gave no reference: cut_off)" in gate["notes"][0]


def test_after_training_only_the_test_prompts_that_a_server_lost_are_asked_again(job, teacher):
    test = [{"prompt": row["prompt"]} for row in UNSEEN[:10]]
    lost = {test[0]["prompt"], tiny.colour_rows(1)[0]["prompt"]}
    teacher.reply = lambda body: error(500) if asked(body) in lost else colour(body)
    job += [f"data.test={tiny.write_rows('test.jsonl', test)}", "eval.gates.any={metric:exact_match,min:0}"]
    assert train([*job, "train.max_steps=1", "out=run"]) == 3
    teacher.reply, teacher.requests[:], taught = colour, [], Path("run/teacher/train.jsonl").read_text()
    assert train([*job, "train.max_steps=1", "out=run"]) == 0
    assert ([asked(body) for body in teacher.requests], Path("run/teacher/train.jsonl").read_text()) == (
        [test[0]["prompt"]],
        taught,
    )


def test_quality_kept_and_the_worst_rows_follow_a_users_metric(job, teacher, capsys):
    Path("mine.py").write_text("def right(outcome): return outcome.answer == outcome.reference")
    assert train([*job, "train.max_steps=1", "out=run", "eval.gates.mine={metric:mine.py:right,vs:base}"]) == 3
    assert "quality kept: 0.0%" in capsys.readouterr().out
    assert Path("run/report.html").read_text().count("<article>") == 6


def test_a_rival_gets_its_own_system_prompt(finished_run, model_folder, monkeypatch):
    for name in ("ours", "theirs", "given"):
        Path(f"{name}.txt").write_text(name)
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', tiny.colour_rows(20))}", IMPROVED]
    assert train([*job, "train.max_steps=1", "data.system_file=theirs.txt", "out=prompted"]) in (0, 3)
    prompts, generate = [], LocalGenerator.generate

    def noting(self, examples, *rest):
        prompts.append({usual_system_prompt([example]) for example in examples})
        return generate(self, examples, *rest)

    monkeypatch.setattr(LocalGenerator, "generate", noting)
    with serving(lambda _: "red") as server:
        rivals = ["./prompted", finished_run, "described", server.url]
        settings = [f"eval.gates.g{at}={{metric:chrf,vs:'{rival}'}}" for at, rival in enumerate(rivals)]
        settings += [f"eval.models.described={{model:'{server.url}',system_file:given.txt}}", "eval.max_new_tokens=2"]
        rows = tiny.write_rows("test.jsonl", UNSEEN[:4])
        assert (
            evaluate([f"eval.model={model_folder}", f"data.test={rows}", "data.system_file=ours.txt", *settings]) == 3
        )
    assert prompts == [{"ours"}, {"theirs"}, {""}]
    assert [body["messages"][0]["content"] for body in server.requests] == ["given"] * 4 + ["ours"] * 4
