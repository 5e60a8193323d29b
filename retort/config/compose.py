"""From a command line to a typed Config. This is the only module that knows Hydra."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import hydra
import pydantic
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from retort.config.schema import Config, Gate, MethodConfig, ModelSource, is_url
from retort.errors import InputError, first_line, suggest
from retort.io import bundled
from retort.io.users_code import names_a_function
from retort.runs.stored import CONFIG, StoredRun, escaped

Settings = Mapping[str, Any] | None
MOST_RUNS = 1000
GROUPS = ("method", "model", "fairness", "teacher")
NAMED_GROUPS = ("method", "fairness")  # whose key `name` is the choice too
FREELY_NAMED = {"eval.gates": Gate, "teacher.filters": Gate, "eval.models": ModelSource}


def compose(arguments: Sequence[str], settings: Settings = None, *, training_job: bool = True) -> Config:
    """`arguments` are a command's. `settings` are values from Python, which are never parsed or interpolated.

    A training job must name a model and data. Other commands may take their settings from a finished run.
    """
    pairs, settings = [_split(argument) for argument in arguments], _plain(settings or {})
    given = dict(pairs)
    recipe, run = _load_recipe(given["recipe"]) if "recipe" in given else None, None
    model = str(settings.get("eval.model", given.get("eval.model", "").strip("'\"")))
    if recipe is None and not training_job and (run := StoredRun.around(model)):
        recipe = _lift_groups(escaped(run.recipe_for_gates()))
    config = _composed(recipe, [(key, value) for key, value in pairs if key != "recipe"], settings)
    if training_job:
        _refuse_incomplete_job(config)
    _refuse_unfit_cascade(config)
    pairs += [(key, str(value)) for key, value in settings.items()]
    asks_teacher = bool(config.cascade.margin or (run and run.is_cascade(model)))
    return _untrusting(config, run, pairs, asks_teacher) if run and not config.eval.trust_run else config


def compose_for_run(name: str, arguments: Sequence[str], settings: Settings = None) -> Config:
    """Returns the config for asking a run's model.

    The run lends only how its rows are read, how it decodes, and to a cascade its teacher.
    """
    run, pairs, settings = StoredRun.named(name), [_split(each) for each in arguments], _plain(settings or {})
    lent, is_cascade = run.recipe_for_gates(), run.is_cascade(name)
    decoding = {key: value for key, value in lent["eval"].items() if key in ("max_new_tokens", "labels_only")}
    recipe = {"data": lent["data"], "eval": decoding}
    if is_cascade:
        recipe |= {"teacher": lent["teacher"] | {"budget": None}, "cache_dir": lent["cache_dir"]}
        # Such a gate is not run here, but it tells the teacher's briefing that answers are not labels.
        if any(gate and gate["metric"] == "final_answer" for gate in lent["eval"]["gates"].values()):
            recipe["eval"]["gates"] = {"worked": {"metric": "final_answer", "min": 0}}
    config = _composed(escaped(recipe), pairs, settings)
    pairs += [(key, str(value)) for key, value in settings.items()]
    return config if config.eval.trust_run else _untrusting(config, run, pairs, is_cascade)


def _composed(recipe: dict[Any, Any] | None, pairs: Sequence[tuple[str, str]], settings: dict[str, Any]) -> Config:
    groups = {key: str(value) for key, value in settings.items() if _group_of(key)}
    overrides = [_override(key, value) for key, value in [*pairs, *groups.items()]]
    try:
        with _own_hydra(), hydra.initialize_config_dir(str(bundled.folder("configs")), version_base="1.3"):
            if recipe is not None:
                ConfigStore.instance().store("chosen", recipe, group="recipe", package="_global_")
                overrides.insert(0, "recipe=chosen")
            tree = hydra.compose("config", overrides)
        for key, value in escaped(settings).items():
            if key not in groups:
                OmegaConf.update(tree, key, value, force_add=True)
        config = _typed(OmegaConf.to_container(tree, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"The config can't be put together: {first_line(error)}") from error
    _refuse_adapter_keys(config.method, [*(key for key, _ in pairs), *settings])
    return config


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra program itself, and Hydra keeps one instance for the process."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns paths, runs, tuples and NumPy's numbers into what YAML holds."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike | re.Pattern):
            return value.pattern if isinstance(value, re.Pattern) else os.fspath(value)
        return value.tolist()

    found = {}
    for key, value in settings.items():
        try:
            found[key] = json.loads(json.dumps(value, default=plain))
        except (AttributeError, TypeError):
            raise InputError(
                f"{key} can't be a {type(value).__name__}. Give a text, a number, a list or a dict."
            ) from None
    return found


def _group_of(key: str) -> str | None:
    """Returns the config group that a key chooses from, if it does."""
    key = key.removesuffix(".name") if key.removesuffix(".name") in NAMED_GROUPS else key
    return key if key in GROUPS else None


def multirun(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The arguments of each run of a sweep, by those that tell it from the others."""
    choices = [_choices(*_split(argument)) for argument in arguments]
    if math.prod(map(len, choices)) > MOST_RUNS:
        raise InputError(f"This sweep has more than {MOST_RUNS:,} runs, which is the most.")
    return {
        " ".join(choice for choice, among in zip(run, choices, strict=True) if len(among) > 1): list(run)
        for run in product(*choices)
    }


def _choices(key: str, value: str) -> list[str]:
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return [f"{key}={value}"]
    if not parsed.is_sweep_override():
        return [f"{key}={value}"]
    values = []
    if parsed.is_range_sweep() or parsed.value_type in (ValueType.CHOICE_SWEEP, ValueType.SIMPLE_CHOICE_SWEEP):
        with suppress(ValueError, HydraException):  # as for a range with a step of 0
            values = list(islice(parsed.sweep_string_iterator(), MOST_RUNS + 1))
    if not values:
        raise InputError(f"{key}={value} can't be swept. List the values, as in {key}=a,b, or give a range(1,4).")
    return [f"{key}={each}" for each in values]


def _split(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not equals or key.startswith(("-", "~")):
        raise InputError(f"{argument!r} is not a setting. Write key=value, as in train.epochs=3, or see --help.")
    return key.lstrip("+"), value


def _override(key: str, value: str) -> str:
    if group := _group_of(key):
        return f"{group}={_choice(group, value)}"
    # With ++, Hydra lets new keys through: gates have free names, and the schema explains typos better.
    override = f"++{key}={value}"
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException as error:
        if value.startswith(("[", "{", "'", '"')) or "'" in value:
            raise InputError(f"{key}={value} can't be parsed. Check its brackets and quotes.") from error
        return f"++{key}='{value}'"  # "tickets (1).csv" is text, though Hydra's grammar disagrees
    if parsed.is_sweep_override():
        raise InputError(
            f"{key}={value} gives several values. For a list, write {key}=[{value}]; for a sweep, add --multirun."
        )
    return override


def _choice(group: str, value: Any) -> str:
    choices = sorted(path.stem for path in (bundled.folder("configs") / group).glob("*.yaml"))
    if value not in choices:
        key = {"model": "model.name", "teacher": "teacher.model"}.get(group)
        hint = f" For any other model, write {key}={value}." if key else ""
        raise InputError(f"{group}={value} is unknown. {suggest(str(value), choices)}{hint}")
    return str(value)


def _load_recipe(name: str) -> dict[Any, Any]:
    recipes = bundled.recipes()
    path = recipes.get(name) or Path(name).expanduser()
    if not path.is_file():
        hint = "" if path.suffix else f" {suggest(name, recipes)}"
        raise InputError(f"recipe={name} is neither a bundled recipe nor a file.{hint}")
    if path.name == CONFIG and StoredRun.is_at(path.parent):
        return _lift_groups(escaped(StoredRun(path.parent).settings()))
    try:
        loaded = OmegaConf.load(path)
    except (yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 YAML: {' '.join(str(error).split())}") from error
    recipe = OmegaConf.to_container(loaded)
    if not isinstance(loaded, DictConfig) or not isinstance(recipe, dict):
        raise InputError(f"{path} must hold keys and values, as in 'data: {{path: rows.jsonl}}'.")
    return {"name": path.stem, **_lift_groups(recipe)}


def _lift_groups(recipe: dict[Any, Any]) -> dict[Any, Any]:
    """Let `method: qlora` in a recipe choose the group, as `method=qlora` does on the command line."""
    chosen = {group: recipe.pop(group) for group in GROUPS if isinstance(recipe.get(group), str)}
    for group in NAMED_GROUPS:
        if isinstance(recipe.get(group), dict) and "name" in recipe[group]:
            chosen[group] = recipe[group].pop("name")
    lifted = [{f"override /{group}": _choice(group, value)} for group, value in chosen.items()]
    return {**recipe, "defaults": [*recipe.get("defaults", []), *lifted]}


def _typed(tree: Any) -> Config:
    try:
        return pydantic.TypeAdapter(Config).validate_python({"model": {}, "data": {}, "train": {}, **tree})
    except pydantic.ValidationError as error:
        raise InputError("\n".join(_explain(error))) from error


def _explain(error: pydantic.ValidationError) -> Iterator[str]:
    problems: dict[str, list[Any]] = {}
    for problem in error.errors():
        keys, siblings = _known_part(problem["loc"])
        if problem["type"] == "unexpected_keyword_argument":
            unknown = str(problem["loc"][-1])
            yield f"{'.'.join([*keys, unknown])} is not a key. {suggest(unknown, siblings)}"
        else:
            problems.setdefault(".".join(keys), []).append(problem)
    for key, found in problems.items():
        if found[0]["type"] == "missing":
            yield f"{key} is not set."
        elif found[0]["type"] == "value_error":
            yield f"{key}: {found[0]['ctx']['error']}."
        else:
            wanted = ", or ".join(problem["msg"].removeprefix("Input should ") for problem in found)
            yield f"{key} is {found[0]['input']!r}, but should {wanted}."


def _known_part(location: Sequence[str | int]) -> tuple[list[str], list[str]]:
    """The keys at the start of an error's location that the schema knows, and the keys that may follow them."""
    keys: list[str] = []
    schema: Any = Config
    for key in map(str, location):
        if ".".join(keys) in FREELY_NAMED:
            schema = FREELY_NAMED[".".join(keys)]
        elif get_origin(schema) is dict:
            schema = None
        elif dataclasses.is_dataclass(schema) and key in get_type_hints(schema):
            schema = get_type_hints(schema)[key]
        else:
            break
        keys.append(key)
    return keys, [field.name for field in dataclasses.fields(schema)] if dataclasses.is_dataclass(schema) else []


def refuse_unset_job(config: Config) -> None:
    needed = {"model.name": (config.model.name, "a hub id or a folder"), "data.path": (config.data.path, "a data file")}
    if unset := [(key, what) for key, (value, what) in needed.items() if not value]:
        raise InputError(
            "\n".join(f"{key} is not set. Set it to {what}, or start from recipe=quickstart." for key, what in unset)
        )


def _refuse_incomplete_job(config: Config) -> None:
    refuse_unset_job(config)
    if (config.fairness.name == "group" or config.fairness.balance) and not config.data.group:
        raise InputError(
            "data.group is not set. fairness=group and fairness.balance need the column that names groups."
        )
    if config.teacher.has_own_objective and config.fairness.name != "none":
        raise InputError("A fairness term goes with neither teacher.on_policy nor teacher.cross_entropy=false.")
    if config.cascade.share + sum(config.data.shares.values()) >= 1:
        raise InputError("cascade.data, data.validation and data.test leave no rows to train on.")
    if config.eval.model or config.eval.url or config.eval.system_file:
        raise InputError(
            "eval.model, eval.url and eval.system_file are for python -m eval. "
            "A training run gates the model it trains."
        )


def _refuse_unfit_cascade(config: Config) -> None:
    if not config.cascade.margin or config.cascade.fallback:
        return
    if not config.teacher.is_set:
        raise InputError(
            "cascade.margin needs someone to ask. Set teacher.model, or a fixed answer in cascade.fallback."
        )
    if config.teacher.principles:
        raise InputError(
            "A cascade would pass on the teacher's drafts, which may break teacher.principles. Leave out one of the "
            "two, or give the cascade a fixed answer in cascade.fallback."
        )
    if config.teacher.batch:
        raise InputError("cascade.margin needs a teacher that answers at once, so not teacher.batch.")


def _untrusting(config: Config, run: StoredRun, pairs: Sequence[tuple[str, str]], asks_teacher: bool) -> Config:
    """A run may come from anyone. Only the command may name code to run, or a key or file to send to its server."""

    def is_from_run(key: str, value: str | None) -> bool:
        return bool(value) and not any(
            f"{key}.".startswith(f"{given}.") and str(value) in text for given, text in pairs
        )

    gates = {f"eval.gates.{name}": gate for name, gate in config.eval.gates.items() if gate}
    risky = {f"{key}.metric": (gate.metric, "runs the code") for key, gate in gates.items() if ":" in gate.metric}
    asked = {"base", *(name for gate in gates.values() for name in (gate.vs, *(gate.judges or config.eval.judges)))}
    sources = {f"eval.models.{name}": source for name, source in config.eval.models.items() if name in asked}
    sources |= {"teacher": config.teacher} if "teacher" in asked or asks_teacher else {}
    named = {f"{key}.model": source.model for key, source in sources.items()}
    named |= {f"{key}.vs": gate.vs for key, gate in gates.items()}
    for key, judges in {"eval": config.eval.judges, **{key: gate.judges for key, gate in gates.items()}}.items():
        named[f"{key}.judges"] = next(filter(names_a_function, judges), None)
    risky |= {key: (str(name), "runs the code") for key, name in named.items() if names_a_function(name)}
    risky |= {f"{key}.key_env": (each.key_env or "", "sends a server the variable") for key, each in sources.items()}
    names = [*asked, *(each.url or each.model for each in sources.values())]
    if any(is_url(name or "") and not any(str(name) in text for _, text in pairs) for name in names):
        files = {f"{key}.system_file": source.system_file for key, source in sources.items()}
        files["teacher.labels"] = config.teacher.labels_file if "teacher" in sources else None
        for key, gate in gates.items():
            rubric = gate.rubric if (gate.rubric or "").strip().lower().endswith((".txt", ".md")) else None
            files |= {f"{key}.data": gate.data, f"{key}.labels": gate.labels, f"{key}.rubric": rubric}
        risky |= {
            key: (file, "may send its server the file") for key, file in files.items() if file and file != "replay"
        }
    for key, (value, action) in risky.items():
        if is_from_run(key, value):
            raise InputError(
                f"{run.path / CONFIG} sets {key}, which {action} {value}. "
                "If you trust this run, add eval.trust_run=true."
            )
    if is_from_run("export.llama_cpp", config.export.llama_cpp):
        return dataclasses.replace(config, export=dataclasses.replace(config.export, llama_cpp=None))
    return config


def _refuse_adapter_keys(method: MethodConfig, keys: Sequence[str]) -> None:
    ignored = [key for key in keys if key.startswith("method.") and key != "method.name"]
    if method.name == "full" and ignored:
        raise InputError(f"{ignored[0]} has no effect with method=full. Remove it, or choose method=lora.")
