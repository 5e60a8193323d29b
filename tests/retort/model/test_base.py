import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file

from retort.config.schema import ModelConfig
from retort.errors import InputError
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.model.loading import load_weights
from tests.support import hub, tiny

CPU = Device("cpu", "fp32")


def resolve(name):
    return BaseModel.resolve(ModelConfig(name=str(name)))


def edited(model_folder, **changes):
    copy = Path(shutil.copytree(model_folder, "copy"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


@pytest.fixture
def local_hub(model_folder, monkeypatch, tmp_path):
    files = {path.name: path.read_bytes() for path in model_folder.iterdir()}
    quantized = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "awq"}}
    repos = {"org/awq": files | {"config.json": json.dumps(quantized).encode()}, "org/packed": {"model.gguf": b"GGUF"}}
    with hub.serving(repos) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated/llama", "no access to gated/llama.*hf auth login"),
        ("org/typo", "Check the name"),
        ("org/awq", r"saved quantized \(awq\)"),
        ("org/packed", r"saved quantized \(GGUF\)"),
        ("./no/such/folder", "neither a folder nor a hub id"),
    ],
)
def test_a_hub_model_is_refused_before_its_weights_are_asked_for(name, message, local_hub):
    with pytest.raises(InputError, match=message):
        resolve(name)
    assert not [path for path in local_hub.asked if path.endswith((".safetensors", ".gguf"))]


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "fp8", "compressed-tensors"])
def test_a_base_saved_quantized_is_refused(method, model_folder):
    with pytest.raises(InputError, match=rf"saved quantized \({method}\).*method=qlora"):
        resolve(edited(model_folder, quantization_config={"quant_method": method}))


@pytest.mark.parametrize(("file", "message"), [("m.gguf", "GGUF"), ("adapter_config.json", "is an adapter")])
def test_a_folder_of_something_else_is_named(file, message, tmp_path):
    Path(file).write_text("{}")
    with pytest.raises(InputError, match=message):
        resolve(tmp_path)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_model_that_is_not_causal_is_refused(kind, model_folder):
    with pytest.raises(InputError, match="not a causal language model"):
        resolve(edited(model_folder, model_type=kind)).meta_model()


def test_a_folder_without_a_tokenizer_is_refused():
    tiny.model("gpt2").save_pretrained("bare")
    with pytest.raises(InputError, match="tokenizer"):
        resolve("bare")


def test_a_models_own_code_is_not_run_unasked(model_folder):
    copy = edited(model_folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    (copy / "custom.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        resolve(copy)
    assert not Path("ran").exists()


def test_missing_weights_are_not_made_up(model_folder):
    weights = edited(model_folder) / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "layers.1.mlp" not in name}, weights)
    with pytest.raises(InputError, match="lacks 3 of the weights"):
        load_weights(resolve("copy"), CPU)


def test_weights_of_another_shape_are_refused(model_folder):
    with pytest.raises(InputError, match="lacks 6 of the weights"):
        load_weights(resolve(edited(model_folder, intermediate_size=96)), CPU)


def test_the_bases_own_dropout_is_off():
    model = load_weights(resolve(tiny.save(Path("gpt2"), "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)), CPU).train()
    ids = torch.arange(9)[None]
    assert torch.equal(model(ids).logits, model(ids).logits)


def test_qlora_quantizes_to_nf4_twice_and_leaves_the_embeddings(base):
    model = load_weights(base, Device("cpu", "bf16"), nf4=True)
    layer = model.model.layers[0].mlp.up_proj
    assert (layer.weight.quant_state.quant_type, layer.weight.quant_state.nested) == ("nf4", True)
    assert not layer.support_avx512bf16_for_cpu
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_changed_weights_change_the_fingerprint(base, model_folder):
    copy = shutil.copytree(model_folder, "copy")
    assert resolve(copy).fingerprint == base.fingerprint
    tiny.model(initializer_range=0.2).save_pretrained("other")
    shutil.copy("other/model.safetensors", copy)
    assert resolve(copy).fingerprint != base.fingerprint
