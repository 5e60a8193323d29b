import pytest
import torch

from retort.base_model import BaseModel
from retort.config import MethodConfig, ModelConfig
from retort.device import Device
from retort.engine.engine import Runner
from retort.engine.fused import fused_forwards
from tests import tiny
from train.methods import load_for_training, with_adapters


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp32", {}),
        ("fp32", {"dropout": 0.3}),
        ("fp32", {"name": "qlora", "rslora": True}),
        ("fp32", {"targets": ["down_proj"]}),
        ("bf16", {"name": "qlora"}),
    ],
)
def test_lean_layers_give_pefts_own_outputs_and_gradients(precision, options, device, tmp_path):
    device = Device(device, precision)
    base = BaseModel.resolve(ModelConfig(name=str(tiny.save(tmp_path, attention_bias=True, mlp_bias=True))))
    model = load_for_training(base, MethodConfig(rank=4, **options), device, seed=0).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "bias" in name or "norm" in name:
            torch.nn.init.normal_(parameter, mean="norm" in name, std=0.05)
    ids, found = torch.arange(3, 40, device=device.place)[None], []
    for forwards in ({}, Runner(model, device, fast=True, autocast=True).lean):
        for module, forward in forwards.items():
            module.forward = forward
        torch.manual_seed(0)
        with device.autocast():
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        found.append((loss, torch.cat([gradient.flatten() for gradient in tiny.take_gradients(model).values()])))
    assert len(forwards) >= 9
    for theirs, ours in zip(*found, strict=True):
        assert (ours - theirs).norm() <= (1e-5 if precision == "fp32" else 0.05) * theirs.norm()


@pytest.mark.parametrize(
    ("kind", "options", "kept"), [("gemma", {}, "RMSNorm"), ("llama", {"dora": True}, "Linear"), ("bitnet", {}, "MLP")]
)
def test_a_layer_that_computes_something_else_is_left_alone(kind, options, kept):
    model = with_adapters(tiny.model(kind), MethodConfig(**options))
    replaced = [type(module).__name__ for module in fused_forwards(model, torch.float32)]
    assert replaced
    assert not any(name.endswith(kept) for name in replaced)
