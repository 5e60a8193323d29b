import sys
from collections.abc import Sequence

from retort.cli.command import run_command
from retort.config.schema import Config
from retort.errors import Exit, InputError

KEYS = """\
Common keys (docs/gates.md has the rest):
  eval.model=NAME             a run folder, an adapter, a model folder, a hub id or a .gguf file
  eval.url=URL                an OpenAI-compatible server; eval.key_env names the variable that holds its key
  data.test=FILE              the rows to judge; a run folder brings its own, and its gates
  recipe=NAME or FILE         take the gates and the test rows of this training job
  eval.gates.NAME.metric=...  exact_match, loss, rouge_l, rules and more, with .min, .max or .vs=MODEL
  out=FOLDER                  runs/<name>-eval-<hash> by default
  dry_run=true                check the gates and stop"""


def _job(config: Config) -> Exit:
    if not (config.eval.model or config.eval.url):
        raise InputError("eval.model is not set. Set it to a run folder, an adapter or a model, or set eval.url.")
    from eval.standalone import run  # takes seconds, which --help and config errors shouldn't wait for

    return run(config)


def main(arguments: Sequence[str] | None = None) -> int:
    purpose = "Judge any model, adapter, run folder or endpoint by the gates."
    return run_command("eval", purpose, _job, arguments, keys=KEYS, training_job=False)


if __name__ == "__main__":
    sys.exit(main())
