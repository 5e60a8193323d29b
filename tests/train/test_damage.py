"""Whatever happens to one file of a run, a command gives the right result or one clear message."""

import os
import shutil
import signal
from contextlib import chdir
from pathlib import Path

import pytest

from eval.__main__ import main as evaluate
from retort.io.files import read_json
from tests.support import tiny
from tests.support.chat_server import asked, serving
from tests.support.runs import at_step, metrics, same, weights
from train.__main__ import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
HARMS = {
    "deleted": Path.unlink,
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}
GATE = "eval.gates.low={metric:loss,max:20,interval:false}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One job with every stage, finished and stopped halfway. Its teacher is gone, and its answers are cached."""
    folder = tmp_path_factory.mktemp("damage")
    (folder / "system.txt").write_text("Name the colour.")
    prompts = [{"prompt": row["prompt"]} for row in tiny.colour_rows(30)]
    general = [{"prompt": row["prompt"][::-1], "completion": "Thanks."} for row in tiny.colour_rows(10)]
    with serving(lambda body: tiny.COLOURS[asked(body).split()[-1]]) as teacher, chdir(folder):
        job = [
            f"model.name={FIXTURES / 'format-1/base'}",
            f"data.path={tiny.write_rows(folder / 'rows.jsonl', prompts)}",
            f"replay.path={tiny.write_rows(folder / 'general.jsonl', general)}",
            *(f"data.system_file={folder}/system.txt", f"cache_dir={folder}/cache", "device=cpu", GATE),
            *("teacher.model=served", f"teacher.url={teacher.url}", "eval.max_new_tokens=2", "export.formats=merged"),
            *("train.max_steps=4", "train.save_every=1", "train.validate_every=2", "method.rank=2"),
        ]
        assert main([*job, "out=finished"]) == 0
        with pytest.MonkeyPatch.context() as patch:
            at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
            assert main([*job, "out=unfinished"]) == 75
    return folder, job


def files_of(run):
    return sorted(path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file())


def figure(run):
    return {name: (gate["value"], gate["n"]) for name, gate in read_json(run / "eval/gates.json")["gates"].items()}


def assert_as_new(run, sound):
    assert same(weights(run / "model"), weights(sound / "model"))
    assert figure(run) == figure(sound)
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics(sound)]
    for name in files_of(sound):
        assert (run / name).exists() or name.startswith("checkpoints/"), name
        if name.split("/")[0] in ("data", "teacher", "replay", "model", "export") and "README" not in name:
            assert (run / name).read_bytes() == (sound / name).read_bytes(), name


def outcome(runs, state, name, harm, capsys):
    """Harms one file, and runs python -m eval and then the training command."""
    (folder, job), run = runs, Path("run")
    for path in (run, Path("again")):
        shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(folder / state, run)
    HARMS[harm](run / name)
    capsys.readouterr()
    if state == "finished":
        if (code := evaluate(["eval.model=run", "out=again"])) == 0:
            assert figure(Path("again")) == figure(folder / state), name
        else:
            (message,) = capsys.readouterr().err.splitlines()
            assert code == 2 and ("damaged" in message or "Run its training command again" in message), message
    if main([*job, "out=run"]) == 0:
        assert_as_new(run, folder / "finished")
        return "repaired"
    (message,) = capsys.readouterr().err.splitlines()
    assert Path(name).name in message and "damaged" in message
    return "refused"


@pytest.mark.parametrize(
    ("state", "name", "harm", "expected"),
    [
        ("finished", "data/test.jsonl", "deleted", "repaired"),
        ("finished", "teacher/test.jsonl", "halved", "repaired"),
        ("finished", "model/adapter_model.safetensors", "zeroed", "repaired"),
        ("finished", "model/tokenizer.json", "deleted", "repaired"),
        ("finished", "export/merged/model.safetensors", "halved", "repaired"),
        ("finished", "eval/gates.json", "halved", "repaired"),
        ("finished", "metrics.jsonl", "halved", "repaired"),
        ("finished", "config.yaml", "halved", "repaired"),
        ("finished", "manifest.json", "zeroed", "refused"),
        ("unfinished", "replay/train.jsonl", "halved", "repaired"),
    ],
)
def test_damage_is_repaired_or_named(runs, state, name, harm, expected, capsys):
    assert outcome(runs, state, name, harm, capsys) == expected


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_every_file_may_be_damaged(runs, state, harm, capsys):
    outcomes = {name: outcome(runs, state, name, harm, capsys) for name in files_of(runs[0] / state)}
    assert [name for name in outcomes if outcomes[name] == "refused"] == ["manifest.json"]


def test_a_users_files_and_links_in_a_run_are_no_damage_and_are_never_lost(runs):
    folder, job = runs
    run = Path(shutil.copytree(folder / "finished", "run"))
    (run / "checksums.json").unlink()
    mine = ["model/notes.txt", "data/ids.json", "eval/notes.txt", "export/merged/onnx/model.onnx"]
    for name in mine:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).touch()
    (run / "model").rename("elsewhere")
    (run / "model").symlink_to(Path("elsewhere").absolute())
    assert evaluate(["eval.model=run/model"]) == main([*job, "out=run"]) == 0
    assert not (run / "set-aside").exists()
    assert main([*job, "out=run", "eval.gates.low.max=0.1"]) == 3
    assert [(run / name).exists() or (run / "set-aside" / name).exists() for name in mine] == [True] * 4


def test_what_cant_be_made_again_is_named_and_nothing_is_lost(runs, capsys):
    folder, job = runs
    run = Path(shutil.copytree(folder / "finished", "run"))
    shutil.rmtree(run / "checkpoints")
    (run / "model/chat_template.jinja").write_text("my edit")
    assert main([*job, "out=run"]) == 0
    assert (run / "set-aside/model/chat_template.jinja").read_text() == "my edit"

    HARMS["zeroed"](run / "model/adapter_model.safetensors")
    assert main([*job, "out=run"]) == 2
    assert "adapter_model.safetensors has changed" in capsys.readouterr().err
    HARMS["halved"](run / "teacher/train.jsonl")
    assert main([*job, "out=run", "cache_dir=empty"]) == 2  # and not 1, as asking the teacher would give
    assert "teacher/train.jsonl has changed" in capsys.readouterr().err


@pytest.fixture
def first_release():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    return Path(shutil.copytree(FIXTURES / "format-1-finished/sanity-7fda6863", "runs/sanity-7fda6863"))


def test_a_stored_run_keeps_its_name_its_verdict_and_its_export(first_release, capsys):
    kept = [first_release / name for name in ("eval/gates.json", "export/merged/model.safetensors")]
    before, recipe = [path.stat().st_mtime_ns for path in kept], shutil.copy(first_release / "config.yaml", "job.yaml")
    for _ in range(2):
        assert main([f"recipe={recipe}"]) == 0
        assert "only a sanity check" in capsys.readouterr().out
    assert ([path.stat().st_mtime_ns for path in kept], list(Path("runs").iterdir())) == (before, [first_release])
    assert main([f"recipe={recipe}", "data.system=null", f"out={first_release}"]) == 2
    assert main([f"recipe={recipe}", "eval.gates.low={metric:loss,max:1,interval:false}"]) == 3
    assert not (first_release / "export").exists()


def test_a_run_with_no_checksums_is_checked_by_its_form_and_its_checkpoint(first_release, capsys):
    adapter, rows = first_release / "model/adapter_model.safetensors", first_release / "data/train.jsonl"
    sound, recipe = adapter.read_bytes(), f"recipe={first_release}/config.yaml"
    adapter.write_bytes(sound[:-400] + bytes(400))
    assert evaluate([f"eval.model={first_release}"]) == 2
    assert main([recipe]) == 0
    assert adapter.read_bytes() == sound

    (first_release / "checksums.json").unlink()
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:20]))
    assert main([recipe]) == 2
    assert "data/train.jsonl has changed" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_every_file_of_a_first_release_run_may_be_damaged(first_release, harm, capsys):
    sound, recipe = (
        Path(shutil.copytree(first_release, "sound")),
        shutil.copy(first_release / "config.yaml", "job.yaml"),
    )
    for name in files_of(sound):
        shutil.rmtree("runs")
        HARMS[harm](Path(shutil.copytree(sound, first_release)) / name)
        capsys.readouterr()
        code = main([f"recipe={recipe}", f"out={first_release}"])
        if code == 2:
            assert len(capsys.readouterr().err.splitlines()) == 1, name
        else:  # judged again, its six test rows are too few
            assert code == 0 or (name.startswith("eval/") and (first_release / "set-aside/export").is_dir()), name
            assert same(weights(first_release / "model"), weights(sound / "model")), name
