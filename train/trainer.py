"""The one trainer. One dataloader item is one Step; the optimizer, schedule and loss scaling stay TRL's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, PrinterCallback
from trl import SFTConfig, SFTTrainer

from retort.config import TrainConfig
from retort.forward import Runner
from retort.step import Term
from train.checkpoints import Checkpoints
from train.steps import Steps

SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class _OneDevice(SFTConfig):
    @property
    def n_gpu(self) -> int:
        """Seeing several GPUs, Trainer would reach for DataParallel, which SFTTrainer refuses."""
        return min(int(super().n_gpu), 1)


class StepTrainer(SFTTrainer):
    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerBase,
        steps: Steps,
        config: TrainConfig,
        pack_tokens: int,
        checkpoints: Checkpoints,
        terms: Sequence[Term] = (),
    ) -> None:
        self.terms = terms
        self.runner, self.steps, self.pack_tokens, self.checkpoints = runner, steps, pack_tokens, checkpoints
        self.last_step: dict[str, float] = {}
        trained = {parameter: parameter.data for parameter in runner.model.parameters() if parameter.requires_grad}
        super().__init__(
            model=runner.model,
            args=_arguments(config, runner, steps, checkpoints.folder),
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"step": [0]}),
            data_collator=_as_inputs,
        )
        for parameter, fp32 in trained.items():  # SFTTrainer has cast QLoRA's adapters to bf16
            parameter.data = fp32
        self.remove_callback(PrinterCallback)
        # Packs go through the model's own forward, because that is the call that wrappers such as DDP watch.
        # A plain function, since accelerate would rebind a method to the model.
        self.model.forward = lambda pack, terms: runner.cross_entropy(pack, terms)

    def get_train_dataloader(self) -> DataLoader[Any]:
        indices: Any = range(len(self.steps))
        return DataLoader(indices, batch_size=1, collate_fn=_as_inputs)

    def training_step(self, model: torch.nn.Module, inputs: dict[str, int], num_items_in_batch: Any = None) -> Tensor:
        step = self.steps[inputs["step"]]
        examples, supervised_tokens = len(step.examples), step.supervised_tokens
        torch.manual_seed(step.seed)
        if not model.training:
            model.train()
        for term in self.terms:
            step = term.begin(step, self.runner, self.pack_tokens)
        packs = self.runner.cut(step.threads, self.pack_tokens)
        loss, weight = torch.zeros((), device=self.args.device), step.weight
        with self.runner.attention():
            for pack in packs:
                total, losses = model(pack, [term.for_pack(pack) for term in self.terms])
                self.accelerator.backward(total / weight)
                loss += losses @ self.runner.tensor(pack.weights) / weight  # the terms are logged apart
        self.last_step = {
            "examples": examples,
            "tokens": step.tokens,
            "computed_tokens": sum(len(pack.tree) for pack in packs),
            "supervised_tokens": supervised_tokens,
            **{name: value for term in self.terms for name, value in term.figures().items()},
        }
        return loss

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        with self.checkpoints.writing(self.state.global_step) as folder:
            self.model.save_pretrained(folder, save_embedding_layers=False)
            self._save_optimizer_and_scheduler(str(folder))
            self._save_scaler(str(folder))
            self.state.save_to_json(str(folder / "trainer_state.json"))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.state.log_history.clear()  # metrics.jsonl has it, and each checkpoint would hold a copy

    def _send_telemetry(self) -> None:
        """Retort sends none."""


def _as_inputs(indices: list[int]) -> dict[str, int]:
    return {"step": indices[0]}


def _arguments(config: TrainConfig, runner: Runner, steps: Steps, folder: Path) -> SFTConfig:
    return _OneDevice(
        output_dir=str(folder),
        max_steps=len(steps),
        learning_rate=config.learning_rate,
        lr_scheduler_type=SCHEDULES[config.schedule],
        warmup_steps=int(config.warmup * len(steps)),
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        optim="adamw_torch_fused",
        seed=steps.seed,
        use_cpu=runner.device.kind == "cpu",
        bf16=runner.device.precision == "bf16",
        fp16=runner.device.precision == "fp16",
        gradient_checkpointing=False,  # the memory plan has chosen the layers
        use_cache=True,  # this ends up in the saved config, and false would slow whoever generates with it
        logging_steps=1,
        logging_nan_inf_filter=False,  # it would report a NaN as a loss of 0
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
