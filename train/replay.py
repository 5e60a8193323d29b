"""The replay stage. With replay.own_answers the base answers the prompts, so no second data set is needed."""

from collections import Counter
from dataclasses import replace

from data_prep.prepared import Part, Prepared
from data_prep.replay import prepare_replay
from distill.generate import Question, ask
from distill.vetting import AnswerFilter, Kept
from retort.config.schema import Config, TeacherConfig
from retort.errors import RunError
from retort.inference.cached_model import CachedModel
from retort.inference.models import LocalModel
from retort.io.console import counted, say
from retort.runs.folder import RunFolder

# Samples at temperature 1 keep the base's distribution. Training on its greedy answers would sharpen it.
AS_THE_BASE_WOULD = TeacherConfig(model="base", temperature=1, reasoning="keep")


def planned_replay(config: Config, base: LocalModel, task: Prepared, folder: RunFolder) -> Prepared | None:
    if not config.replay.is_on:
        return None
    replay = (
        Prepared.load(folder.replay, base.encoder)
        if folder.is_sound(folder.replay)
        else prepare_replay(config, base.base, task)
    )
    rows, aside = replay.report["rows"], counted(replay.report["rejected"])
    say(
        "replay",
        f"{rows['train']:,} general rows as {config.replay.ratio:.0%} of training, and {rows['test']:,} held out",
    )
    if aside:
        say("", f"set aside: {aside}")
    return replay


def stored_replay(config: Config, base: LocalModel, replay: Prepared, folder: RunFolder) -> Prepared:
    if config.replay.own_answers and not folder.is_sound(folder.replay):
        replay = _answered(config, base, replay)
    folder.store(folder.replay, replay.write)
    return replay


def _answered(config: Config, base: LocalModel, prompts: Prepared) -> Prepared:
    model = CachedModel("replay", base, config.cache_dir, limit=config.replay.max_new_tokens)
    answer_filter = AnswerFilter(
        replace(config, teacher=AS_THE_BASE_WOULD), base.base, prompts.report["max_length"], ""
    )
    examples, count = [*prompts.train.examples, *prompts.test.examples], len(prompts.train)
    with model.load(examples, 0, config) as generator:
        answers = ask(generator, model, [Question.sampled(example, AS_THE_BASE_WOULD) for example in examples])
    vetted = answer_filter.vet(examples, answers)
    kept = Kept.of(examples[:count], vetted[:count]), Kept.of(examples[count:], vetted[count:])
    train, test = (Part.of_encoded(some.rows) for some in kept)
    rejected = [*prompts.rejected, *kept[0].rejected, *kept[1].rejected]
    reasons = dict(Counter(rejection.reason for rejection in rejected).most_common())
    if len(train) < len(prompts.train) / 4 or not test:
        raise RunError(
            f"replay.own_answers: the base gave too few usable answers ({counted(reasons)}). A model that was never "
            "tuned to chat seldom stops; give it replay.path with answers, or raise replay.max_new_tokens."
        )
    say("replay", f"The base answered {len(train) + len(test):,} of {len(examples):,} prompts usably")
    report = prompts.report | {"rows": {"train": len(train), "test": len(test)}, "rejected": reasons}
    return replace(prompts, train=train, test=test, rejected=rejected, report=report)
