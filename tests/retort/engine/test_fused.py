import pytest
import torch

from retort.config.schema import MethodConfig, ModelConfig
from retort.engine.fast import Speedup
from retort.engine.fused import fused_layers
from retort.model.base import BaseModel
from retort.model.device import Device
from tests.support import engines, tiny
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
def test_fused_layers_give_pefts_own_outputs_and_gradients(precision, options, device, tmp_path):
    device = Device(device, precision)
    base = BaseModel.resolve(ModelConfig(name=str(tiny.save(tmp_path, attention_bias=True, mlp_bias=True))))
    model = load_for_training(base, MethodConfig(rank=4, **options), device, seed=0).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "bias" in name or "norm" in name:
            torch.nn.init.normal_(parameter, mean="norm" in name, std=0.05)
    ids, found = torch.arange(3, 40, device=device.place)[None], []
    for forwards in ({}, fused_layers(model, device.dtype)):
        for (module, _), forward in forwards.items():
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
    replaced = [type(module).__name__ for module, _ in fused_layers(model, torch.float32)]
    assert replaced
    assert not any(name.endswith(kept) for name in replaced)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("others", [[], [Speedup.FUSED_LAYERS]])
def test_keeping_weights_unpacked_changes_no_bit_and_unpacks_each_once(precision, others, base, monkeypatch):
    device, calls, found = Device("cpu", precision), [], []
    model = engines.with_trained_adapters(load_for_training(base, MethodConfig(name="qlora"), device, seed=0))
    for speedups in (others, [*others, Speedup.UNPACKED_WEIGHTS]):
        engine = engines.engine(model, device, speedups, pack_tokens=64)
        found.append((engines.mean_loss(engine), tiny.take_gradients(model)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    monkeypatch.setattr("bitsandbytes.functional.dequantize_4bit", calls.append)
    engines.mean_loss(engine)
    assert not calls
    assert not any("base_layer" in vars(module) for module in model.modules())
