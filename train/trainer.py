"""The one trainer. One dataloader item is one Step; the optimizer, schedule and loss scaling stay TRL's."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, PrinterCallback
from trl import SFTConfig, SFTTrainer

from retort.config.schema import TrainConfig
from retort.engine.engine import Engine
from retort.engine.packing import Pack
from retort.engine.step import Step
from train import parallel
from train.checkpoints import OPTIMIZER, SCHEDULER, STATE
from train.memory.autotune import MemoryAutotuner
from train.objectives import Objective, losses_by_row
from train.tokens import UntrainedTokens

SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class OneDeviceConfig(SFTConfig):
    @property
    def n_gpu(self) -> int:
        """Seeing several GPUs, Trainer would reach for DataParallel, which SFTTrainer refuses."""
        return min(int(super().n_gpu), 1)


class StepTrainer(SFTTrainer):
    """Every rank sees the whole Step, and computes its own share of the Packs."""

    def __init__(
        self,
        autotuner: MemoryAutotuner,
        tokenizer: PreTrainedTokenizerBase,
        steps: Sequence[Step],
        config: TrainConfig,
        folder: Path,
        objective: Objective,
        untrained: UntrainedTokens | None = None,
    ) -> None:
        engine = autotuner.engine
        self.engine, self.autotuner, self.steps, self.objective = engine, autotuner, steps, objective
        self.untrained = untrained
        self.last_step: dict[str, float] = {}
        self._taken: tuple[Step, Sequence[tuple[Pack, Tensor]]] = Step([], [], 0), ()
        trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
        with _requiring_gradients(trained, False):  # or SFTTrainer would cast QLoRA's adapters to bf16
            super().__init__(
                model=engine.model,
                args=_arguments(config, engine, len(steps), folder),
                processing_class=tokenizer,
                train_dataset=Dataset.from_dict({"step": [0]}),
                data_collator=_as_inputs,
            )
        self.remove_callback(PrinterCallback)

    def create_optimizer(self, *_: Any, **__: Any) -> torch.optim.Optimizer:
        # A full run's optimizer lists its frozen towers too, which keeps the numbering of its saved state.
        is_full = not isinstance(self.model, PeftModel)
        frozen = [parameter for parameter in self.model.parameters() if is_full and not parameter.requires_grad]
        with _requiring_gradients(frozen, True):
            optimizer: torch.optim.Optimizer = super().create_optimizer()
        if self.untrained:
            self.untrained.raise_learning_rate(self.model, optimizer, self.args.learning_rate, len(self.steps))
        return optimizer

    def get_train_dataloader(self) -> DataLoader[Any]:
        indices: Any = range(len(self.steps))
        return DataLoader(indices, batch_size=1, collate_fn=_as_inputs)

    def training_step(self, model: torch.nn.Module, inputs: dict[str, int], num_items_in_batch: Any = None) -> Tensor:
        return self.autotuner.within_memory(partial(self._take, self.steps[inputs["step"]]))

    def _take(self, step: Step) -> Tensor:
        engine, group, objective = self.engine, self.engine.group, self.objective
        examples, supervised_tokens = len(step.examples), step.supervised_tokens
        torch.manual_seed(step.seed + group.rank)
        if not engine.model.training:
            engine.model.train()
        step = objective.prepare(step, engine)
        weight = objective.normalizer(step) / group.size  # gradients and the logged loss are averaged over the ranks
        passes = engine.forward_backward(
            step.sequences, objective.loss(), lambda total: self.accelerator.backward(total / weight)
        )
        self._taken = step, passes
        self.last_step = {
            "examples": examples,
            "tokens": step.tokens,
            "computed_tokens": sum(
                group.all_gather(lambda: sum(engine.computed_tokens(p) for p, _ in passes if p.members))
            ),
            "supervised_tokens": supervised_tokens,
            **objective.figures(),
        }
        return objective.logged_loss(passes, engine) / weight

    def row_losses(self) -> list[tuple[int, float]]:
        """Returns the last Step's training rows by index, each with its loss. Every rank calls this."""
        (step, passes), own = self._taken, dict[int, float]()
        for pack, logprobs in passes:
            own |= {member: float(part.sum()) for member, part in pack.by_member(logprobs.cpu().numpy())}
        totals = ChainMap(*self.engine.group.all_gather(lambda: own))
        rows = (example.sequences for example in step.examples[: len(step.indices)])
        return list(zip(step.indices, losses_by_row(self.objective, rows, totals), strict=True))

    def snapshot(self) -> Callable[[Path], None]:
        """Every rank calls this, and rank 0 calls its result, which writes a checkpoint into a folder."""
        group, model, optimizer = self.engine.group, self.model, self.optimizer.state_dict()
        self.engine.release_gathered()
        if isinstance(model, PeftModel):
            if isinstance(targets := model.active_peft_config.target_modules, set):  # which is saved in any order
                model.active_peft_config.target_modules = sorted(targets)
            named = model.named_parameters(remove_duplicate=False)  # PEFT saves tied tables under both names
            weights = {name: parameter for name, parameter in named if parameter.requires_grad}
        else:
            weights = model.state_dict(keep_vars=True)
        weights = parallel.whole_tensors(weights, group)
        moments = {index: parallel.whole_tensors(state, group) for index, state in optimizer["state"].items()}

        def write(folder: Path) -> None:
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
            for name, state in {
                OPTIMIZER: optimizer | {"state": moments},
                SCHEDULER: self.lr_scheduler.state_dict(),
            }.items():
                with (folder / name).open("wb") as file:  # given a path, torch doesn't say why a write failed
                    torch.save(state, file)
            self._save_scaler(str(folder))
            self.state.save_to_json(str(folder / STATE))
            if self.untrained:
                self.untrained.save(folder)

        return write

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        saved = torch.load(Path(checkpoint, OPTIMIZER), map_location="cpu", mmap=True)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        saved["state"] = {
            index: {name: parallel.own_part(tensor, parameters[index]) for name, tensor in state.items()}
            for index, state in saved["state"].items()
        }
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER)))

    def _load_from_checkpoint(self, *_: Any) -> None:
        """The model was loaded from it, before being spread over the ranks."""

    def _move_model_to_device(self, *_: Any) -> None:
        """Does nothing, since the model was loaded onto its device."""

    def _wrap_model(self, *_: Any, **__: Any) -> torch.nn.Module:
        entry = self.engine.entry
        return entry if isinstance(entry, torch.nn.Module) else parallel.Entry(self.model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return parallel.plain(super()._get_grad_norm(model, grad_norm))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.state.log_history.clear()  # metrics.jsonl has it

    def _send_telemetry(self) -> None:
        """Does nothing, since Retort sends no telemetry."""


@contextmanager
def _requiring_gradients(parameters: Sequence[Tensor], required: bool) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(required)
    yield
    for parameter in parameters:
        parameter.requires_grad_(not required)


def _as_inputs(indices: list[int]) -> dict[str, int]:
    return {"step": indices[0]}


def _arguments(config: TrainConfig, engine: Engine, steps: int, folder: Path) -> SFTConfig:
    return OneDeviceConfig(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=config.peak_rate,
        lr_scheduler_type=SCHEDULES[config.schedule],
        warmup_steps=int(config.warmup * steps),
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        optim="adamw_torch_fused",
        use_cpu=engine.device.kind == "cpu",
        bf16=engine.device.precision == "bf16",
        fp16=engine.device.precision == "fp16",
        gradient_checkpointing=False,  # the memory plan has chosen the layers
        use_cache=True,  # this ends up in the saved config, and false would slow whoever generates with it
        logging_steps=1,
        logging_nan_inf_filter=False,  # it would report a NaN as a loss of 0
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
