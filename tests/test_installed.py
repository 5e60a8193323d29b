import os
import shutil
import subprocess
import sys
from pathlib import Path

from retort.io import bundled
from tests.support import tiny
from tests.support.runs import IMPROVED

CHECKOUT = bundled.folder("recipes").parent


def test_a_wheel_runs_bundled_and_own_recipes_outside_the_checkout(model_folder, tmp_path):
    shutil.copytree(CHECKOUT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree("source")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("-c", "from retort import bundled; print(bundled.folder('configs'))").startswith(str(tmp_path))
    assert "[INST]" in run("-m", "train", "recipe=qlora_llama7b", f"model.name={model_folder}", "dry_run=true")
    tiny.write_rows("rows.jsonl", tiny.colour_rows())
    Path("mine.yaml").write_text(f"model: {{name: {model_folder}}}\ndata: {{path: rows.jsonl}}\n")
    assert "runs/mine-" in run("site/bin/retort", "recipe=mine.yaml", "train.max_steps=6", IMPROVED)
