"""retort push RUN REPO: a passed run's model and card on the Hugging Face Hub. No row goes with them."""

import re
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from eval.results import verdict_of
from retort.errors import Exit, InputError, RunError, first_line
from retort.io.console import say
from retort.io.files import is_complete
from retort.runs.checksums import WEIGHT_FILES
from retort.runs.stored import StoredRun

CARD = "README.md"
# What loading the model takes, and what later gates need to know of it. Nothing else in the folder is sent.
SENT = (
    *WEIGHT_FILES,
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt", "chat_template.jinja"),
    *("generation_config.json", "*processor_config.json", "retort.json", "trained_on.npy", "cascade.json"),
)


def push(name: str, repo: str, *, private: bool) -> Exit:
    run = StoredRun.named(name)
    if (verdict := verdict_of(run.path)) != "pass":
        raise InputError(f"Only a run that passed is pushed, and {run.path} has {verdict or 'no verdict'}.")
    is_merged = Path(name).expanduser().resolve() == run.merged.resolve()
    if not is_merged and Path(name).expanduser().resolve() not in (run.path, run.model.resolve()):
        raise InputError(f"{name} can't be pushed. Name the run, or its export/merged.")
    folder = run.checked(run.merged if is_merged else run.model)
    if not is_complete(folder) or not (folder / CARD).is_file():
        raise InputError(f"{folder} has no model card. Run its training command again.")
    try:
        say(
            "push",
            f"The model is at {_upload(folder, run, repo, private)}, and is {'private' if private else 'public'}.",
        )
    except (HFValidationError, ValueError) as error:
        raise InputError(f"REPO: {repo} can't be pushed to: {first_line(error)}") from error
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise InputError(f"You may not write to {repo}. Run `hf auth login`, or set HF_TOKEN.") from error
        raise RunError(f"The hub refused the push: {first_line(error)}") from error
    except (OSError, OfflineModeIsEnabled, httpx2.HTTPError) as error:
        raise RunError(f"The hub can't be reached ({first_line(error)}). Run the same command once it can.") from error
    return Exit.DONE


def _upload(folder: Path, run: StoredRun, repo: str, private: bool) -> str:
    """Makes one commit, which also removes other weights: a loader would prefer an old adapter to a new model."""
    api = HfApi()
    url = api.create_repo(repo, private=private, exist_ok=True)
    found = api.model_info(url.repo_id)
    if bool(found.private) != private:
        remedy = "add private=false to push all the same" if private else "drop private=false"
        raise InputError(
            f"{url.repo_id} is already {'public' if private else 'private'}. Change that on the hub, or {remedy}."
        )
    files = {file.name: file for file in sorted(folder.iterdir()) if file.is_file() and any(map(file.match, SENT))}
    files |= {run.cascade.name: run.checked(run.cascade)} if run.cascade.exists() else {}
    card = re.sub(r"(?m)^path = .*$", f"path = {url.repo_id!r}", (folder / CARD).read_text(encoding="utf-8"), count=1)
    there = (each.rfilename for each in found.siblings or () if "/" not in each.rfilename)
    stale = [name for name in there if name not in files and any(map(Path(name).match, SENT))]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, file) for name, file in files.items()),
        CommitOperationAdd(CARD, card.encode()),
        *map(CommitOperationDelete, stale),
    ]
    api.create_commit(url.repo_id, operations, commit_message="Add a model tuned by Retort")
    return str(url)
