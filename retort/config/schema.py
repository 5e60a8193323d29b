"""The config schema: every key, its default and its limits.

The fields' docstrings are the text of --help and docs/config.md. After changing one, run `make docs`.
"""

import json
import re
from dataclasses import field, fields, replace
from typing import Annotated, Any, ClassVar, Literal, dataclass_transform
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


def _shares(value: Any) -> Any:
    return [0.25, 0.5] * value if isinstance(value, bool) else _listed(value)


def _cell_texts(value: Any) -> list[str]:
    if any(isinstance(item, float) for item in _listed(value)):
        raise ValueError("put decimal numbers in quotes, since 2.10 and 2.1 would read alike")
    # YAML has turned yes and no into booleans by now.
    spellings = {"true": ["true", "yes", "on"], "false": ["false", "no", "off"], "null": [""]}
    texts = (
        [item] if isinstance(item, str) else spellings.get(json.dumps(item), [str(item)]) for item in _listed(value)
    )
    return [text for some in texts for text in some]


def _label_texts(value: Any) -> Any:
    if any(isinstance(item, bool | float) for item in _listed(value)):
        raise ValueError("put labels such as yes, no and 1.5 in quotes, or YAML reads them as other values")
    return _listed(value)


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


ROLES = ("base", "teacher", "commonest", "shuffled", "student", "labels_alone", "prompted")  # that `vs` can name
LIMIT_KEYS = ("max_tokens", "max_completion_tokens")
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
CellTexts = Annotated[tuple[str, ...], BeforeValidator(_cell_texts)]
CellLabels = Annotated[tuple[str, ...], BeforeValidator(_label_texts)]
ShareOrFile = Annotated[float | str, Field(union_mode="left_to_right")]
TemplateArguments = Annotated[dict[str, Any], AfterValidator(_template_variables)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Shares = Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], BeforeValidator(_shares)]


@section
class ModelConfig:
    name: str = ""
    """A hub id or a folder, not saved quantized; or a run or an adapter [to go on from](continuing.md). Default:
    required."""
    revision: str | None = None
    """A branch, tag or commit. Default: main."""
    template: str = "auto"
    """The chat template: `llama2`, `chatml`, `plain` or a Jinja file. `auto` is the tokenizer's own, or else
    `plain`."""
    template_args: TemplateArguments = field(default_factory=dict)
    """Variables for the template, as in `{enable_thinking: false}`."""
    new_tokens: Names = ()
    """Tokens to add and [train](training.md#new-and-untrained-tokens)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`bf16`, `fp16` or `fp32`. `auto` is bf16 on a GPU that has it, else fp16; fp32 on a CPU."""
    trust_remote_code: bool = False
    """Run code from the model's repository."""


@section
class MethodConfig:
    name: Literal["full", "lora", "qlora"] = "lora"
    """`full`, `lora` or `qlora`; `method=qlora` for short."""
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by alpha ÷ rank."""
    dropout: Fraction = 0
    """Dropout on the adapters' inputs. The base model's own dropout is always off."""
    targets: Names = ("all-linear",)
    """The layers that get adapters, by name."""
    embeddings: bool = False
    """Also train the embeddings and the output head in full, as a new language needs."""
    rslora: bool = False
    """Scale by alpha ÷ √rank."""
    dora: bool = False
    """Learn each weight's magnitude apart from its direction."""


@section
class PatternConfig:
    regex: re.Pattern[str]
    """What to look for."""
    action: Literal["set_aside", "replace"] = "set_aside"
    """Whether a row with a match is set aside, or the match gets a stand-in."""


@section
class PrivacyConfig:
    enabled: bool = True
    """Find and replace [private data](privacy.md)."""
    # Stored runs' identities hold the repr of this class.
    level: Literal["standard", "strict"] = field(default="standard", repr=False)
    """`strict` also replaces every name, address, date and other identifier of HIPAA's, with two models."""
    allow: Names = ()
    """Values, or `@domain`s, that may be trained on."""
    replace: Names = ()
    """Recurring contacts, or `@domain`s, to replace without asking."""
    patterns: dict[str, re.Pattern[str] | PatternConfig] = field(default_factory=dict)
    """`{name: regex}` sets matching rows aside; `{name: {regex: …, action: replace}}` gives a match a stand-in."""
    system_contacts: Literal["auto", "keep", "replace"] = "auto"
    """`keep` or `replace` the contacts and names in system prompts."""
    region: str = "US"
    """Whose phone numbers to recognise with no country code and no telling word."""


@section
class DataConfig:
    SECTION: ClassVar[str] = "data"  # of the keys path, prompt, completion and max_length, as messages name them

    path: Names = ()
    """A file, glob, dataset folder or hub dataset, or a list of them. Default: required."""
    train_only: Names = ()
    """Further files, with the usual column names, whose rows are never held out."""
    validation: ShareOrFile = 0.1
    """The rows that choose the checkpoint: a fraction, or a source as for `data.path`. With 0, the last step is
    kept."""
    test: ShareOrFile = 0.1
    """The rows that the gates judge: a fraction above 0, or a source as for `data.path`."""
    prompt: Names = ()
    """The prompt's column, or a list to join. Default: the usual names."""
    completion: Names = ()
    """The answer's column, or a list to join. It is the chosen answer of a pair, and the text of a document. Default:
    the usual names."""
    rejected: str | None = None
    """The column of a [pair](preferences.md)'s rejected answer. Default: the usual names."""
    weight: str | None = None
    """A column of [row weights](training.md#rows-that-count-for-more)."""
    system: Annotated[Literal[False] | str | None, Field(union_mode="left_to_right")] = None
    """The system prompt's column, or false for none. Default: the usual names."""
    system_file: str | None = None
    """A system prompt for the rows that have none."""
    ignore: Names = ()
    """Columns that [don't mean](data.md#keys-that-change-a-rows-meaning) what their names suggest."""
    literal: bool = False
    """Take prompts and answers as written, even if they hold [messages](data.md#logs)."""
    reasoning: Literal["keep", "remove"] = "keep"
    """`remove` trains on the answers without their reasoning."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """A legacy code page, such as `cp1252`. Default: UTF-8."""
    max_length: PositiveInt | None = None
    """Tokens in a row. Default: 2,048, or the model's limit if less."""
    group: str | None = None
    """The column that names a row's group. A row with a blank there is in no group."""
    stratify: str | None = None
    """A column whose values each part gets in proportion."""
    keep_together: str | None = None
    """A column whose rows go to one part, such as a customer id."""
    only: dict[str, CellTexts] = field(default_factory=dict)
    """`{column: [values]}`: keep only these rows."""
    exclude: dict[str, CellTexts] = field(default_factory=dict)
    """`{column: [values]}`: set these rows aside."""
    drop: Names = ()
    """An earlier run's [`data/suspects.jsonl`](improving.md#rows-that-may-be-wrong), or a list of them. Their rows are
    left out of training."""
    deduplicate: bool = True
    """Remove identical rows, keeping the proportions among a prompt's answers."""
    near_duplicates: Literal["drop", "keep"] | None = None
    """`drop` or `keep` the rows that repeat a given test or validation file's. Default: `drop`, up to 5%."""
    skip_unreadable: bool = False
    """Set unreadable rows aside instead of stopping."""
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    """The scrub."""

    def __post_init__(self) -> None:
        shares = self.shares.values()
        if any(share < 0 for share in shares) or sum(shares) >= 1:
            raise ValueError("validation and test are each a file or a fraction, and the fractions add up to under 1")
        if self.test == 0:
            raise ValueError("test can't be 0, because the gates need test rows; give a fraction or a file")

    def with_usual_columns(self) -> "DataConfig":
        return replace(self, prompt=(), completion=(), rejected=None, system=None)

    @property
    def shares(self) -> dict[str, float]:
        """The held-out parts that are split off `path`, with their fractions."""
        held_out = {"test": self.test, "validation": self.validation}
        return {part: share for part, share in held_out.items() if not isinstance(share, str)}


@section
class TrainConfig:
    learning_rate: PositiveFloat | None = None
    """AdamW's peak rate. Default: [by the model's width](training.md#defaults)."""
    batch_size: PositiveInt = 16
    """Examples per update. There is no accumulation to set."""
    epochs: PositiveFloat | None = None
    """Passes over the training rows. Default: [2, or more for labels](training.md#defaults)."""
    max_steps: PositiveInt | None = None
    """Take exactly this many updates, in place of `train.epochs`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up: `cosine`, `linear` or `constant`."""
    warmup: Fraction = 0.05
    """The share of the updates over which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1
    """Gradients are clipped to this norm; 0 turns clipping off."""
    signal_words: CellLabels = ()
    """Words or phrases, or a `.txt` file with one on each line. A row whose prompt has one [counts three
    times](training.md#rows-that-count-for-more)."""
    validate_every: PositiveInt | None = None
    """Updates between validations. Default: up to 10 times a run, and each epoch."""
    validation_rows: PositiveInt = 1000
    """The most rows that a validation reads."""
    best_by: Literal["auto", "loss"] = "auto"
    """What chooses the checkpoint. `auto` is the validation loss or, for labels, the [chance of a wrong
    one](training.md#defaults)."""
    patience: NonNegativeInt = 3
    """Stop after this many validations with no new best; 0 never stops."""
    save_every: PositiveInt = 200
    """Updates between checkpoints. A new best is saved too."""
    save_minutes: PositiveFloat = 10
    """The longest time between checkpoints."""
    shard: bool = False
    """[Split the model](clusters.md#several-devices) over the devices, with FSDP2."""
    memory_gib: PositiveFloat | None = None
    """Use no more of each GPU than this. A dry run [plans](memory.md) for GPUs of this size. Default: what is free."""
    pack_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens per forward pass. It changes memory and speed, not the result."""
    fast_path: bool = True
    """false takes the reference path: transformers' own forward pass, one example at a time."""
    compile: bool | Literal["auto"] = "auto"
    """[Compile each decoder layer](speed.md#compiling): `true`, `false`, or on a GPU when the run is long enough to
    repay it."""

    @property
    def peak_rate(self) -> float:
        assert self.learning_rate, "data_prep.job fills in the default"
        return self.learning_rate

    @property
    def signal_words_file(self) -> str | None:
        is_file = len(self.signal_words) == 1 and self.signal_words[0].lower().endswith(".txt")
        return self.signal_words[0] if is_file else None


@section
class DpoConfig:
    beta: PositiveFloat = 0.1
    """The scale of the rewards. A higher one keeps the model nearer to where it started."""
    length_normalized: bool = False
    """Divide each answer's reward by its number of tokens. It needs a `dpo.beta` of about 2 or more."""
    sft_weight: NonNegativeFloat = 0
    """The weight of a cross-entropy term on the chosen answers."""

    @property
    def changed(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value != _defaults(self)[key]}


@section
class ModelSource:
    """A model to ask: on disk or on the hub, or behind an OpenAI-compatible server."""

    model: str | None = None
    """A run's folder, an adapter, a model folder, a hub id, a `.gguf` file, a server's URL, the name that `url`
    knows, or [`FILE.py:FUNCTION`](distillation.md#a-function-as-the-teacher)."""
    revision: str | None = None
    """A branch, tag or commit. For a function, any text: change it when the function's data changes. Default: main."""
    template: str = "auto"
    """The chat template, as for `model.template`."""
    template_args: TemplateArguments = field(default_factory=dict)
    """Variables for the template. A server is sent them as `chat_template_kwargs`."""
    four_bit: bool = False
    """Load it in NF4. A QLoRA run of Retort's is loaded so anyway."""
    url: str | None = None
    """The base URL of an OpenAI-compatible server, usually ending in `/v1`."""
    key_env: str | None = None
    """The environment variable that holds the server's key. `OPENAI_API_KEY` is used unasked only for
    `https://api.openai.com`."""
    concurrency: PositiveInt = 8
    """Requests in flight."""
    timeout: PositiveFloat = 120
    """Seconds to wait for a reply. A request is tried six times, honouring Retry-After. A rate limit is waited out
    until no request has been answered for three minutes."""
    request: dict[str, Any] = field(default_factory=dict)
    """Fields to add to each request; null removes one, as in `{temperature: null}`. `{max_completion_tokens: limit}`
    sends the token limit under that name."""
    system_file: str | None = None
    """Its own system prompt, in place of the one that the rows share; an empty file gives it none. A teacher's goes
    before the row's own, so that the student learns to do without it. Default: none; for a run, the one that it was
    tuned with."""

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
    """A [built-in metric or your own function](metrics.md)."""
    min: float | None = None
    """The least that the mean score may be."""
    max: float | None = None
    """The most that the mean score may be."""
    vs: str | None = None
    """Another model, which it must beat on the same rows. `base` is the untuned model at the same precision and
    quantization, `prompted` the base [with a fair prompt](improving.md#is-tuning-needed), `teacher` the teacher,
    `student` a cascade's student, `commonest` the commonest answer of the gate's rows, and `shuffled` the model's own
    answer to another row."""
    margin: NonNegativeFloat | None = None
    """With `vs`: it may be worse by this much."""
    by: Names = ()
    """A column, or a list for their intersections. Every slice must meet the gate. `answer` slices by the row's
    answer."""
    max_gap: NonNegativeFloat | None = None
    """With `by`: the most that the best slice's mean may exceed the worst's."""
    swap_names: bool = False
    """Ask each row that names a person [under a name of every gender and origin](fairness.md#gates). `by` can then
    name `gender` and `origin`."""
    percentile: Annotated[float, Field(gt=0, lt=100)] | None = None
    """With `min` or `max`: limit this percentile instead of the mean."""
    better: Literal["higher", "lower"] | None = None
    """`higher` or `lower`, against the metric's usual direction, as for `refusal` on harmful prompts."""
    interval: bool = True
    """false judges the value itself, for rows that are the requirement and not a sample."""
    data: str | None = None
    """The gate's [own rows](gates.md#a-gates-own-data), in place of the test rows."""
    system: bool = True
    """false keeps `data.system_file` from the gate's own rows."""
    scrub: bool = True
    """false sends this gate's rows to served models and judges with their [private
    data](privacy.md#what-leaves-the-machine) as written."""
    schema: str | dict[str, Any] | None = None
    """For `json_schema`: a JSON file, or the schema itself."""
    fields: Names = ()
    """For `field_accuracy`: the fields that count."""
    rules: Annotated[tuple[dict[str, Any] | str, ...], BeforeValidator(_listed)] = ()
    """For `rules`: [golden rules](metrics.md#golden-rules), or files of them."""
    rubric: str | None = None
    """For a [judged metric](metrics.md#judges): what a good answer does, or a `.txt` or `.md` file that says so."""
    context: str | None = None
    """For a judged metric: the column that an answer is checked against."""
    judges: Names = ()
    """For a judged metric: its judges, in place of `eval.judges`."""
    labels: str | None = None
    """For a judged metric: a file of answers that you have judged, to check the judges by."""
    positive: CellTexts = ()
    """For a [parity metric](fairness.md#gates): the answer that favours a person."""
    pattern: re.Pattern[str] | None = None
    """For `final_answer`: a regular expression whose last match, or its first group, is the answer."""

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
    gates: dict[str, Gate | None] = field(default_factory=dict)
    """What the model must do: [gates](gates.md) by name, each with the [keys of a gate](#a-gate). null drops a recipe's
    gate. Default: [chosen from the data](gates.md#the-default-gates)."""
    models: dict[str, Annotated[ModelSource, BeforeValidator(_named_model)]] = field(default_factory=dict)
    """Models for `vs` and `judges` by name, each with the [keys of a model](#a-model)."""
    judges: Names = ()
    """The [judge models](metrics.md#judges)."""
    judge_controls: bool = True
    """Test each judge on two plain cases."""
    judge_tokens: PositiveInt = 1024
    """The limit on a judge's reply."""
    max_new_tokens: PositiveInt | None = None
    """The limit on an answer. Default: [from the references](gates.md#verdicts)."""
    labels_only: bool = False
    """[Hold the answers to the training rows' labels](improving.md#answers-that-are-no-label), and write them as a
    grammar."""
    examples: Annotated[int, Field(ge=0, le=100)] = 8
    """The most training rows that `retort baseline` and `vs: prompted` show as examples."""
    learning_curve: Shares = ()
    """Also train on these shares of the rows, to see [whether more would help](improving.md#would-more-data-help).
    `true` is `[0.25, 0.5]`."""
    trust_run: bool = False
    """Let the run that `python -m eval` opens [name code and keys](gates.md#python--m-eval)."""


@section
class TeacherConfig(ModelSource):
    max_new_tokens: PositiveInt = 1024
    """The limit on an answer, with its reasoning."""
    samples: PositiveInt = 1
    """Answers to each prompt. Each is a request of its own; `n` is never sent."""
    temperature: NonNegativeFloat | None = None
    """For the training prompts; test prompts are answered greedily. A model that refuses one samples at its own
    default. Default: 0, or 0.8 with several samples."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of probability that samples are drawn from. It is sent only when under 1."""
    keep_answers: bool = False
    """Train on a row's own answer where it has one, and ask only for the others."""
    reasoning: Literal["remove", "keep"] = "remove"
    """`keep` teaches it, [in the student's own form](training.md#reasoning)."""
    drop_refusals: bool = False
    """Leave out the answers that refuse."""
    filters: dict[str, Gate | None] = field(default_factory=dict)
    """Named [metrics](metrics.md) with `min` or `max`, which each answer must meet."""
    select: Literal["all", "best", "majority"] = "all"
    """Of a prompt's samples that pass: every distinct one, the `best` by the first filter, or the `majority`."""
    vote_on: re.Pattern[str] | None = None
    """A pattern whose last match, or its first group, is the vote. Without one, the vote is the [final
    answer](metrics.md#against-a-reference), if the answer has a boxed value or ends on a number, and otherwise the
    whole answer. Numbers count by value. A majority takes two votes and no tie."""
    max_lost: Fraction = 0.2
    """Losing more of the prompts to faults stops the run, and `teacher-rejected.jsonl` gives the reasons. Those lost to
    filters, votes or `drop_refusals` don't count. With 30 test prompts or more, it is checked on those before the rest
    are asked."""
    batch: str | None = None
    """A folder for [Batch files](distillation.md#batch-files)."""
    input_price: NonNegativeFloat = 0
    """The price of a million tokens read, for the estimate and the budget."""
    output_price: NonNegativeFloat = 0
    """The price of a million tokens written."""
    budget: PositiveFloat | None = None
    """The most that this job's answers may cost, counting those already cached."""
    kl_weight: NonNegativeFloat = 0
    """The weight of the term that teaches [the teacher's logits](distillation.md#learning-the-teachers-logits)."""
    kl_temperature: PositiveFloat = 1
    """The temperature of that term."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of each update's examples that [the student answers itself](distillation.md#on-policy-distillation)."""
    on_policy_beta: Annotated[float, Field(ge=0, le=1)] = 1
    """The divergence on those: 1 is reverse KL, 0 forward KL, and a value between mixes the two."""
    cross_entropy: bool = True
    """false trains the other examples by `teacher.kl_weight` alone."""
    labels: Annotated[Literal[False] | CellLabels | None, Field(union_mode="left_to_right")] = None
    """[The only answers](distillation.md#labels) that may be taught: a list, a file, or false for any answer. Default:
    the training rows' answers, if they are labels."""
    show_labels: bool = False
    """List the labels in the teacher's system prompt."""
    choose_label: bool = False
    """A local teacher answers with the label that it finds likeliest."""
    examples: Annotated[int, Field(ge=0, le=100)] = 0
    """Show the teacher this many labelled training rows, those most like each prompt."""
    trial_rows: NonNegativeInt = 100
    """[Try the teacher](distillation.md#the-trial) first on this many rows with true answers; 0 skips that."""
    compare_labels_alone: bool = False
    """Also tune the student as long on the true answers alone, which shows what the teacher added. Gates can then name
    `vs: labels_alone`."""
    synthesize: Annotated[int, Field(ge=0, le=10**6)] = 0
    """[Write this many new prompts](distillation.md#new-prompts) to train on."""
    task: str | None = None
    """What the task is, in a sentence or two, for the writer of those prompts."""
    topics: Names = ()
    """Topics to spread them over. Default: the labels."""
    principles: str | None = None
    """A file of [rules](distillation.md#principles) that every answer must keep."""
    revisions: Annotated[int, Field(ge=0, le=10)] = 2
    """The most times that an answer is rewritten."""
    writer: str | None = None
    """The model that writes prompts, critiques and rewrites, named as for a gate's `vs`. Default: the teacher."""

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
            "synthesize needs task, a sentence on what the prompts are for": self.synthesize and not self.task,
            "task and topics only go with synthesize": (self.task or self.topics) and not self.synthesize,
            "writer only goes with synthesize or principles": self.writer and not (self.synthesize or self.principles),
            "revisions only goes with principles": self.revisions != 2 and not self.principles,
            "choose_label gives one answer, so it takes no samples": self.choose_label and self.sampling_temperature,
            "on_policy_beta only goes with on_policy": self.on_policy_beta != 1 and not self.on_policy,
            "with cross_entropy=false, set kl_weight or on_policy=1, or some examples would teach nothing": not (
                self.cross_entropy or self.kl_weight or self.on_policy == 1
            ),
            "at on_policy=1 none of the teacher's answers is learned, so filters, principles, samples, keep_answers "
            "and kl_weight would do nothing": self.on_policy == 1
            and any([*self.filters.values(), self.principles, self.samples > 1, self.keep_answers, self.kl_weight]),
        }
        for mistake in (mistake for mistake, is_made in mistakes.items() if is_made):
            raise ValueError(mistake)

    @property
    def is_set(self) -> bool:
        return bool(self.model or self.url)

    @property
    def labels_file(self) -> str | None:
        return self.labels[0] if self.labels and len(self.labels) == 1 else None

    @property
    def has_own_objective(self) -> bool:
        return bool(self.on_policy or not self.cross_entropy)

    @property
    def sampling_temperature(self) -> float:
        return (0.8 if self.samples > 1 else 0) if self.temperature is None else self.temperature


def _defaults(instance: Any) -> dict[str, Any]:
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields(instance)}


@section
class CascadeConfig:
    margin: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Turns the [cascade](cascade.md) on. It is the largest share of prompts that the student may keep and get
    wrong."""
    data: Annotated[Annotated[float, Field(gt=0, lt=1)] | str, Field(union_mode="left_to_right")] = 0.1
    """The rows that set the threshold: a fraction of `data.path`, or a file. They need no answers."""
    recalibrate: str | None = None
    """A file of newer prompts to set the threshold on, in place of `cascade.data`. The run stays the same."""
    min_score: float | None = None
    """The least score at which an answer counts as right. Default: 1, for a metric that is 0 or 1."""
    fallback: str | None = None
    """A fixed answer for the prompts that the student is unsure of, in place of the teacher's."""

    def __post_init__(self) -> None:
        if not self.margin and vars(self) != _defaults(self):
            raise ValueError("margin is not set, so the other keys would do nothing")
        if isinstance(self.data, str) and re.fullmatch(r"[-\d.]+%?", self.data):
            raise ValueError("data is a file, or a fraction between 0 and 1")

    @property
    def file(self) -> str | None:
        return self.recalibrate or (self.data if isinstance(self.data, str) else None)

    @property
    def share(self) -> float:
        """The fraction of the rows that is split off for calibration."""
        return self.data if self.margin and not isinstance(self.data, str) else 0


@section
class FairnessConfig:
    name: Literal["none", "paired", "group"] = "none"
    """`paired` or `group`; `fairness=paired` for short."""
    weight: NonNegativeFloat = 0
    """The loss is cross-entropy + weight × the term. `metrics.jsonl` logs the term as `fairness`. Default: 1."""
    within_label: bool = False
    """With `group`: compare groups only among rows with the same answer, as equalized odds does."""
    balance: bool = False
    """Draw every group equally often."""
    augment: bool = False
    """Add each training row's counterfactual, with the same answer."""
    drop_stereotypes: bool = False
    """Leave out training rows whose answer generalises about a group. It goes by English phrases, and finds only blunt
    ones."""
    swap: Literal["gender", "origin", "both"] = "gender"
    """What a [counterfactual](fairness.md#counterfactuals) changes: `gender`, the `origin` of the names alone, or with
    `both` one of the two at random."""
    words: str | None = None
    """Your own [words to swap](fairness.md#counterfactuals). Default: a small shipped list."""
    opt_out: str = "no_swap"
    """A column. A row with `true`, `yes` or `1` there has no counterfactual, for where gender rightly matters."""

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
    """General rows in any [format](data.md)."""
    ratio: Annotated[float, Field(gt=0, le=0.9)] = 0.1
    """Replayed rows' share of the examples in `train.batch_size`, and of the loss however long they are."""
    own_answers: bool = False
    """The base model answers the prompts of `replay.path`, or else 150 bundled, model-written ones."""
    prompt: Names = ()
    """The prompt's column in `replay.path`. Default: the usual names."""
    completion: Names = ()
    """The answer's column in `replay.path`. Default: the usual names."""
    max_length: PositiveInt | None = None
    """Longer rows are set aside. Default: as for the task."""
    max_new_tokens: PositiveInt = 384
    """The limit on the base's answers. Those cut off are set aside."""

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
    """`merged`, `gguf` or both."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the merged weights: `fp32`, `bf16` or `fp16`. Default: the run's."""
    quantization: Annotated[str, Field(pattern=r"^\w+$")] = "q8_0"
    """The GGUF file's type: `f32`, `f16`, `bf16`, or any type of `llama-quantize`, such as `q4_k_m`."""
    llama_cpp: str | None = None
    """A checkout with `convert_hf_to_gguf.py`. Its programs are looked for there, in `build/bin` and `bin`, then on the
    PATH. Default: `$LLAMA_CPP`."""


@section
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` logs online when logged in, and else offline. Or `offline` or `disabled`."""
    project: str | None = None
    """The project that runs are logged to. Default: `WANDB_PROJECT`, else `retort`."""
    entity: str | None = None
    """The user or team that owns the project. Default: your default."""
    samples: NonNegativeInt = 0
    """Send this many test rows, with their text."""


@section
class Config:
    model: ModelConfig
    """The base model."""
    method: MethodConfig
    """How it is tuned."""
    data: DataConfig
    """The rows, and how they are read and split."""
    train: TrainConfig
    """The optimizer, validation, checkpoints and speed."""
    objective: Literal["auto", "sft", "dpo", "text"] = "auto"
    """`sft` learns answers, `dpo` [preference pairs](preferences.md) and `text` [raw text](text.md). `auto` goes by the
    data's columns."""
    dpo: DpoConfig = field(default_factory=DpoConfig)
    """The loss on preference pairs."""
    fairness: FairnessConfig = field(default_factory=FairnessConfig)
    """An optional fairness term."""
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    """General rows against forgetting."""
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    """A model whose answers are learned."""
    cascade: CascadeConfig = field(default_factory=CascadeConfig)
    """Asking the teacher where the student is unsure."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """The gates."""
    export: ExportConfig = field(default_factory=ExportConfig)
    """What is made of a model that passes."""
    wandb: WandbConfig = field(default_factory=WandbConfig)
    """Tracking in Weights & Biases."""
    name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = "run"
    """Names the folder and the W&B group. Default: the recipe's, or `run`."""
    out: str | None = None
    """The [run folder](runs.md). Default: `runs/<name>-<hash>`."""
    cache_dir: str | None = None
    """Where [teachers' and judges' answers](runs.md#the-answer-cache) are kept. Default: `~/.cache/retort`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the split, the order of examples, the adapters' start and dropout."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`cuda` or `cpu`. `auto` refuses a model of over a billion parameters without a GPU."""
    devices: PositiveInt | Literal["auto"] = "auto"
    """How many [ranks](clusters.md#several-devices) on each machine; every visible GPU by default."""
    dry_run: bool = False
    """Show rows, lengths, trainable parameters, the [memory plan](memory.md) and examples; load no weights, write
    nothing."""

    @property
    def gates_and_filters(self) -> list[Gate]:
        return [gate for gate in (*self.eval.gates.values(), *self.teacher.filters.values()) if gate]

    @property
    def other_models(self) -> dict[str, ModelSource]:
        """Every model that the job may load or ask besides its base, by the name or the key that it has here."""
        names = {*self.eval.judges, self.teacher.writer}
        names.update(name for gate in self.gates_and_filters for name in (gate.vs, *gate.judges))
        found = {name: ModelSource(model=name) for name in sorted(filter(None, names)) if name not in ROLES}
        asks_teacher = self.teacher.is_set and not self.teacher.batch
        return found | self.eval.models | ({"teacher.model": self.teacher} if asks_teacher else {})


def as_plain(value: Any) -> Any:
    """A section, or any other dataclass, as the dicts and lists that JSON and YAML hold."""
    return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")
