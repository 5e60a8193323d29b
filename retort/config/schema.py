"""The config schema: every key, its default and its limits. docs/config.md is the manual for it."""

import json
import re
from dataclasses import field, fields
from typing import Annotated, Any, Literal, dataclass_transform
from urllib.parse import urlsplit

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[Any]) -> Any:
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _cell_texts(value: Any) -> list[str]:
    if any(isinstance(item, float) for item in _listed(value)):
        raise ValueError("put decimal numbers in quotes, since 2.10 and 2.1 would read alike")
    # YAML has turned yes and no into booleans by now.
    spellings = {"true": ["true", "yes", "on"], "false": ["false", "no", "off"], "null": [""]}
    texts = (
        [item] if isinstance(item, str) else spellings.get(json.dumps(item), [str(item)]) for item in _listed(value)
    )
    return [text for some in texts for text in some]


def _template_variables(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in arguments:
        if not name.isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
            raise ValueError(f"{name} is not a variable that can be set; name one such as enable_thinking")
    # In a recipe YAML reads these words as booleans. On the command line "no" would be text, which counts as true.
    switches = {"yes": True, "on": True, "no": False, "off": False}
    return {name: switches.get(str(v), v) if name.endswith("thinking") else v for name, v in arguments.items()}


def _text_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError(f"{name} is not a text encoding. Give one such as cp1252, shift_jis or gb18030") from None
    return name


LIMIT_KEYS = ("max_tokens", "max_completion_tokens")
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
CellTexts = Annotated[tuple[str, ...], BeforeValidator(_cell_texts)]
ShareOrFile = Annotated[float | str, Field(union_mode="left_to_right")]
TemplateArguments = Annotated[dict[str, Any], AfterValidator(_template_variables)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


@section
class ModelConfig:
    name: str = ""  # a command that needs it says so
    revision: str | None = None
    template: str = "auto"
    template_args: TemplateArguments = field(default_factory=dict)
    new_tokens: Names = ()
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    trust_remote_code: bool = False


@section
class MethodConfig:
    name: Literal["full", "lora", "qlora"] = "lora"
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    dropout: Fraction = 0
    targets: Names = ("all-linear",)
    rslora: bool = False
    dora: bool = False


@section
class PatternConfig:
    regex: re.Pattern[str]
    action: Literal["set_aside", "replace"] = "set_aside"


@section
class PrivacyConfig:
    enabled: bool = True
    # Stored runs' identities hold the repr of this class.
    level: Literal["standard", "strict"] = field(default="standard", repr=False)
    allow: Names = ()
    replace: Names = ()
    patterns: dict[str, re.Pattern[str] | PatternConfig] = field(default_factory=dict)
    system_contacts: Literal["auto", "keep", "replace"] = "auto"
    region: str = "US"


@section
class DataConfig:
    path: Names = ()  # a command that needs it says so
    validation: ShareOrFile = 0.1
    test: ShareOrFile = 0.1
    prompt: Names = ()
    completion: Names = ()
    system: Annotated[Literal[False] | str | None, Field(union_mode="left_to_right")] = None
    system_file: str | None = None
    ignore: Names = ()
    literal: bool = False
    reasoning: Literal["keep", "remove"] = "keep"
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    max_length: PositiveInt | None = None
    group: str | None = None
    stratify: str | None = None
    keep_together: str | None = None
    only: dict[str, CellTexts] = field(default_factory=dict)
    exclude: dict[str, CellTexts] = field(default_factory=dict)
    deduplicate: bool = True
    near_duplicates: Literal["drop", "keep"] | None = None
    skip_unreadable: bool = False
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)

    def __post_init__(self) -> None:
        shares = self.shares.values()
        if any(share < 0 for share in shares) or sum(shares) >= 1:
            raise ValueError("validation and test are each a file or a fraction, and the fractions add up to under 1")
        if self.test == 0:
            raise ValueError("test can't be 0, because the gates need test rows; give a fraction or a file")

    @property
    def shares(self) -> dict[str, float]:
        """The held-out parts that are split off `path`, with their fractions."""
        held_out = {"test": self.test, "validation": self.validation}
        return {part: share for part, share in held_out.items() if not isinstance(share, str)}


@section
class TrainConfig:
    learning_rate: PositiveFloat  # its default comes with the method, from configs/method
    batch_size: PositiveInt = 16
    epochs: PositiveFloat = 2
    max_steps: PositiveInt | None = None
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Fraction = 0.05
    weight_decay: NonNegativeFloat = 0
    max_grad_norm: NonNegativeFloat = 1
    validate_every: PositiveInt | None = None
    validation_rows: PositiveInt = 1000
    patience: NonNegativeInt = 3
    save_every: PositiveInt = 200
    save_minutes: PositiveFloat = 10
    shard: bool = False
    memory_gib: PositiveFloat | None = None
    pack_tokens: PositiveInt | Literal["auto"] = "auto"
    fast_path: bool = True
    compile: bool | Literal["auto"] = "auto"


@section
class ModelSource:
    """A model to ask: on disk or on the hub, or behind an OpenAI-compatible server."""

    model: str | None = None
    revision: str | None = None
    template: str = "auto"
    template_args: TemplateArguments = field(default_factory=dict)
    four_bit: bool = False
    url: str | None = None
    key_env: str | None = None
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 120
    request: dict[str, Any] = field(default_factory=dict)
    system_file: str | None = None

    def __post_init__(self) -> None:
        # None of these messages repeats the value, which may be a key.
        if self.url and not is_url(self.url):
            raise ValueError("url must start with http:// or https://, as in http://localhost:8000/v1")
        for address in map(urlsplit, filter(is_url, [self.url or "", self.model or ""])):
            if not re.fullmatch(r"(?:.*@)?(?:[\w.-]+|\[[\w:]+\])(?::[0-5]?\d{1,4}|:6[0-5]\d{3})?", address.netloc):
                raise ValueError("a URL needs a host and, after a colon, a port number, as in http://localhost:8000/v1")
            if "@" in address.netloc or address.query:
                raise ValueError("a URL is stored and shown, so it takes no password or query; see key_env")
        if any(self.request.get(key) not in (None, "limit") for key in LIMIT_KEYS) or {"n", "stream"} & set(
            self.request
        ):
            raise ValueError(
                "request can't set a token limit, n or stream. To rename the limit, give its name the value limit"
            )
        if self.key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_env):
            raise ValueError("key_env is the name of an environment variable, such as MY_API_KEY, not the key")

    @property
    def request_fields(self) -> dict[str, Any]:
        """What a server is sent beside the messages. vLLM, SGLang and llama.cpp take a template's arguments so."""
        return ({"chat_template_kwargs": self.template_args} if self.template_args else {}) | self.request


def is_url(text: str) -> bool:
    return bool(re.match(r"https?://[^/]", text))


def _named_model(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


@section
class Gate:
    metric: str
    min: float | None = None
    max: float | None = None
    vs: str | None = None
    margin: NonNegativeFloat | None = None
    by: Names = ()
    max_gap: NonNegativeFloat | None = None
    percentile: Annotated[float, Field(gt=0, lt=100)] | None = None
    better: Literal["higher", "lower"] | None = None
    interval: bool = True
    data: str | None = None
    system: bool = True
    scrub: bool = True
    # Each of these belongs to some metrics only.
    schema: str | dict[str, Any] | None = None
    fields: Names = ()
    rules: Annotated[tuple[dict[str, Any] | str, ...], BeforeValidator(_listed)] = ()  # rules, or files of them
    rubric: str | None = None
    context: str | None = None
    judges: Names = ()
    labels: str | None = None
    positive: CellTexts = ()
    pattern: re.Pattern[str] | None = None

    def __post_init__(self) -> None:
        bounded = self.min is not None or self.max is not None
        if bounded + (self.vs is not None) + (self.max_gap is not None) != 1:
            raise ValueError("a gate takes either min or max, or vs, or max_gap; write two gates to ask for both")
        if self.max_gap is not None and not self.by:
            raise ValueError("max_gap needs by, the column whose groups are compared")
        if self.percentile and not bounded:
            raise ValueError("percentile only goes with min or max")
        if self.margin is not None and self.vs is None:
            raise ValueError("margin only goes with vs")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")


@section
class EvalConfig(ModelSource):
    gates: dict[str, Gate | None] = field(default_factory=dict)  # null switches off a recipe's gate
    models: dict[str, Annotated[ModelSource, BeforeValidator(_named_model)]] = field(default_factory=dict)
    judges: Names = ()
    judge_controls: bool = True
    judge_tokens: PositiveInt = 1024
    max_new_tokens: PositiveInt | None = None
    trust_run: bool = False


@section
class TeacherConfig(ModelSource):
    max_new_tokens: PositiveInt = 1024
    samples: PositiveInt = 1
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    keep_answers: bool = False
    reasoning: Literal["remove", "keep"] = "remove"
    drop_refusals: bool = False
    filters: dict[str, Gate | None] = field(default_factory=dict)
    select: Literal["all", "best", "majority"] = "all"
    vote_on: re.Pattern[str] | None = None
    max_lost: Fraction = 0.2
    batch: str | None = None
    input_price: NonNegativeFloat = 0
    output_price: NonNegativeFloat = 0
    budget: PositiveFloat | None = None
    kl_weight: NonNegativeFloat = 0
    kl_temperature: PositiveFloat = 1

    def __post_init__(self) -> None:
        ModelSource.__post_init__(self)
        mistakes = {
            "model is not set, so the other keys would do nothing": not self.is_set and vars(self) != _defaults(self),
            "batch needs model, the name that the API knows": self.batch and not self.model,
            "at temperature 0 all samples would be the same": self.samples > 1 and not self.sampling_temperature,
            f"select={self.select} needs samples of 2 or more": self.select != "all" and self.samples < 2,
            "select=best ranks by the first of filters, so give one": self.select == "best"
            and not any(self.filters.values()),
            "vote_on only goes with select=majority": self.vote_on and self.select != "majority",
            "budget needs input_price and output_price": self.budget and not (self.input_price and self.output_price),
        }
        for mistake in (mistake for mistake, is_made in mistakes.items() if is_made):
            raise ValueError(mistake)

    @property
    def is_set(self) -> bool:
        return bool(self.model or self.url)

    @property
    def sampling_temperature(self) -> float:
        return (0.8 if self.samples > 1 else 0) if self.temperature is None else self.temperature


def _defaults(instance: Any) -> dict[str, Any]:
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields(instance)}


@section
class FairnessConfig:
    name: Literal["none", "paired", "group"] = "none"
    weight: NonNegativeFloat = 0  # its default comes with the term, from configs/fairness
    within_label: bool = False
    balance: bool = False
    augment: bool = False
    drop_stereotypes: bool = False
    words: str | None = None
    opt_out: str = "no_swap"

    def __post_init__(self) -> None:
        if self.name == "none" and self.weight:
            raise ValueError("weight needs a term to weigh: set fairness=paired or fairness=group")
        if self.within_label and self.name != "group":
            raise ValueError("within_label only goes with fairness=group")

    @property
    def swaps(self) -> bool:
        return self.name == "paired" or self.augment


@section
class ReplayConfig:
    path: Names = ()
    ratio: Annotated[float, Field(gt=0, le=0.9)] = 0.1
    own_answers: bool = False
    prompt: Names = ()
    completion: Names = ()
    max_length: PositiveInt | None = None
    max_new_tokens: PositiveInt = 384

    def __post_init__(self) -> None:
        if not self.is_on and vars(self) != _defaults(self):
            raise ValueError("there is nothing to replay: set path, or own_answers=true for the base's own")

    @property
    def is_on(self) -> bool:
        return bool(self.path or self.own_answers)

    @property
    def sources(self) -> tuple[str, ...]:
        return self.path or ("bundled:general_prompts.jsonl",)


@section
class ExportConfig:
    formats: Annotated[tuple[Literal["merged", "gguf"], ...], BeforeValidator(_listed)] = ()
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    quantization: Annotated[str, Field(pattern=r"^\w+$")] = "q8_0"
    llama_cpp: str | None = None


@section
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    samples: NonNegativeInt = 0


@section
class Config:
    model: ModelConfig
    method: MethodConfig
    data: DataConfig
    train: TrainConfig
    fairness: FairnessConfig = field(default_factory=FairnessConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = "run"
    out: str | None = None
    cache_dir: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Literal["auto", "cuda", "cpu"] = "auto"
    devices: PositiveInt | Literal["auto"] = "auto"
    dry_run: bool = False


def as_plain(value: Any) -> Any:
    """A section, or any other dataclass, as the dicts and lists that JSON and YAML hold."""
    return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")
