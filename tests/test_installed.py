import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pandas

from retort.io import bundled
from tests.support import tiny
from tests.support.runs import IMPROVED

CHECKOUT = bundled.folder("recipes").parent


def not_source(folder, names):
    return shutil.ignore_patterns(".*", "build", "*.egg-info", *["runs"] * (Path(folder) == CHECKOUT))(folder, names)


def test_a_wheel_runs_recipes_and_the_manuals_notebook_outside_the_checkout(model_folder, tmp_path):
    shutil.copytree(CHECKOUT, "source", ignore=not_source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree("source")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("-c", "from retort.io import bundled; print(bundled.folder('configs'))").startswith(str(tmp_path))
    assert "[INST]" in run("-m", "train", "recipe=qlora_llama7b", f"model.name={model_folder}", "dry_run=true")
    tiny.write_rows("rows.jsonl", tiny.colour_rows())
    Path("mine.yaml").write_text(f"model: {{name: {model_folder}}}\ndata: {{path: rows.jsonl}}\n")
    assert "runs/mine-" in run("site/bin/retort", "recipe=mine.yaml", "train.max_steps=6", IMPROVED)

    pandas.DataFrame(tiny.colour_rows(60)).to_csv("tickets.csv", index=False)
    pandas.DataFrame(tiny.colour_rows(70)[60:]).to_csv("next-week.csv", index=False)
    manual = (CHECKOUT / "docs/python.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder))
    cells = [*re.findall(r"```python\n(.*?)```", manual, re.DOTALL), "retort.__file__"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3").execute(
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )
    trained, _, compared, evaluated, place = (cell.outputs[-1].get("data") for cell in notebook.cells)
    assert all("accurate" in shown["text/html"] for shown in (trained, compared, evaluated))
    assert str(tmp_path / "site") in place["text/plain"]
    assert not [output for cell in notebook.cells for output in cell.outputs if output.get("name") == "stderr"]
