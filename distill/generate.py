"""Putting prompts to the teacher, and saying beforehand what that will take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from retort.config.schema import TeacherConfig
from retort.engine.sampling import GREEDY, Sampling
from retort.example import Example
from retort.inference.cache import request_key
from retort.inference.cached_model import CachedModel
from retort.inference.function import FunctionModel
from retort.inference.local import Generator
from retort.io.console import progress, say
from retort.tokenization.encoder import Encoder
from retort.tokenization.replies import Prediction

ESTIMATED_FROM = 500  # prompts


@dataclass(frozen=True)
class Question:
    """Each sample is a request of its own, since many servers ignore `n`."""

    example: Example
    samplings: tuple[Sampling, ...] = (GREEDY,)

    @staticmethod
    def sampled(example: Example, config: TeacherConfig) -> "Question":
        if not config.sampling_temperature:
            return Question(example)
        # Seeded by the prompt, so that neither a new split nor more samples changes those already paid for.
        first = int(request_key(example)[:7], 16)
        return Question(
            example,
            tuple(Sampling(config.sampling_temperature, config.top_p, first + at) for at in range(config.samples)),
        )


def ask(generator: Generator, teacher: CachedModel, questions: Sequence[Question]) -> list[list[Prediction]]:
    """Each question's answers, in the order of its samples."""
    places = [(at, sample) for at, question in enumerate(questions) for sample in range(len(question.samplings))]
    requests = [replace(questions[at].example, id=str(number)) for number, (at, _) in enumerate(places)]
    samplings = {str(number): questions[at].samplings[sample] for number, (at, sample) in enumerate(places)}
    found = {}
    with progress(teacher.name, len(requests)) as advance:
        for answer in generator.generate(requests, teacher.limit or 0, samplings):
            found[places[int(answer.id)]] = answer
            advance(1, "answers")
    return [[found[at, sample] for sample in range(len(q.samplings))] for at, q in enumerate(questions)]


def uncached(teacher: CachedModel, questions: Sequence[Question]) -> int:
    """Returns how many answers would have to be asked for."""
    requests = _requests(teacher, questions)
    return len(requests) - len(teacher.cache.find(requests, teacher.limit or 0))


def _requests(teacher: CachedModel, questions: Sequence[Question]) -> dict[str, Example]:
    return {request_key(asked := teacher.as_asked(q.example), s): asked for q in questions for s in q.samplings}


def show_estimate(teacher: CachedModel, questions: Sequence[Question], student: Encoder) -> None:
    """Counted with the student's tokenizer where the teacher's is not at hand."""
    limit, encoder, budget = teacher.limit or 0, teacher.model.encoder or student, teacher.budget
    requests = _requests(teacher, questions)
    cached = teacher.cache.find(requests, limit)
    missing = [example for key, example in requests.items() if key not in cached]
    say(teacher.name, f"{teacher.model.name}: {len(requests):,} answers, of which {len(cached):,} are cached")
    if not missing or isinstance(teacher.model, FunctionModel):
        return
    sample = missing[:: max(1, len(missing) // ESTIMATED_FROM)]
    read = len(missing) * fmean(len(encoder.prompt_ids(example)) for example in sample)
    lengths = [answer.tokens for answer in cached.values() if answer.tokens]
    lengths = lengths or [len(encoder.tokenizer.encode(row.answer["content"])) + 1 for row in sample if row.has_answer]
    most = len(missing) * limit
    likely = min(most, len(missing) * fmean(lengths)) if lengths else None
    written = f"at most {most:,}" if likely is None else f"about {likely:,.0f} (at most {most:,})"
    say("", f"to come: about {read:,.0f} tokens read and {written} written")
    if budget.input_price or budget.output_price:
        cost = f"at most about {budget.price(read, most):,.2f}"
        cost = cost if likely is None else f"about {budget.price(read, likely):,.2f}, and {cost}"
        say("", f"cost: {cost}" + (f"; the budget is {budget.limit:g}" if budget.limit else ""))
    elif not teacher.model.encoder:
        say("", "Set teacher.input_price and teacher.output_price, per million tokens, to see the cost.")
