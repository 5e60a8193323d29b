"""retort download: fetch all that a job takes from the hub, for nodes that have no network."""

from pathlib import PurePath

import huggingface_hub

from eval.rows import REPLAY
from retort.config.schema import Config, is_url
from retort.errors import Exit, RunError, first_line
from retort.inference.models import LocalModel
from retort.inference.resolve import resolve_model
from retort.io.console import say
from retort.io.sources import resolve_sources
from retort.model.device import Device
from retort.privacy.tagger import TAGGERS
from retort.runs.parent import starting_point

SMALL_FILES = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".npy"}


def download(config: Config) -> Exit:
    """Resolving a name fetches its data set, adapter, config or tokenizer, which leaves the bases' weights."""
    device, gates, sources = Device("cpu", "fp32"), config.gates_and_filters, config.other_models
    resolve_sources("data.train_only", config.data.train_only, "train")
    resolve_sources("replay.path", config.replay.path, "train")
    files = [name for gate in gates for name in (gate.data, gate.labels) if name and name != REPLAY]
    resolve_sources("eval.gates", files, "test")
    resolve_sources("cascade.data", list(filter(None, [config.cascade.file])), "test")

    on_disk = {key: source for key, source in sources.items() if not source.url and not is_url(source.model or "")}
    models = [resolve_model(key, source, config, device) for key, source in on_disk.items()]
    bases = [starting_point(config.model), *(model.base for model in models if isinstance(model, LocalModel))]
    taggers = [(tagger.name, tagger.revision) for tagger in TAGGERS if config.data.privacy.level == "strict"]
    for name, commit in dict.fromkeys([*((base.name, base.commit) for base in bases if base.commit), *taggers]):
        say("download", f"{name} is in {_fetch(name, commit)}")
    say("ready", "Where the nodes share this cache, run the job there with HF_HUB_OFFLINE=1.")
    return Exit.DONE


def _fetch(name: str, commit: str | None) -> str:
    """Repositories often hold the weights again in other formats, which would go unused."""
    try:
        files = [file for file in huggingface_hub.list_repo_files(name, revision=commit) if "/" not in file]
        weights = [file for file in files if PurePath(file).match("model*.safetensors")]
        weights = weights or [file for file in files if PurePath(file).match("pytorch_model*.bin")]
        small = [file for file in files if PurePath(file).suffix in SMALL_FILES]
        return str(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=[*weights, *small]))
    except OSError as error:
        raise RunError(f"{name} can't be downloaded: {first_line(error)}") from error
