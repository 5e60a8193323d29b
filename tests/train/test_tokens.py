"""A base model whose template ends a turn with a token that it was never trained on."""

from pathlib import Path

import pytest
import torch
import transformers

from retort.config.schema import ModelConfig
from retort.io.files import read_json, read_jsonl
from retort.model.base import BaseModel
from tests.support import runs, tiny
from train.tokens import UntrainedTokens

START, END = 2, 1  # <|im_start|> and <|im_end|>


def save_base(difference=0.0, stops_on=0, blank=False, tied=True):
    """The two tokens' rows are those of 20 others, give or take `difference`."""
    folder = tiny.save(Path("base"), eos_token_id=stops_on, tie_word_embeddings=tied)
    model, unused = transformers.AutoModelForCausalLM.from_pretrained(folder), [START, END, *range(130, 150)]
    with torch.no_grad():
        if blank:
            model.get_input_embeddings().weight[[START, END]] = 0
        else:
            table = model.get_output_embeddings().weight
            table[unused] = table[END] + difference * table.std() * torch.randn(len(unused), table.shape[1])
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({}, [END, START]),
        ({"tied": False}, [END, START]),
        ({"blank": True, "tied": False}, [END, START]),
        ({"difference": 0.06}, [END, START]),
        ({"stops_on": END}, [END, START]),
        ({"difference": 0.06, "stops_on": END}, []),  # as after chat tuning
        ({"difference": 1}, []),
    ],
)
def test_untrained_tokens_are_found_by_their_rows(planted, expected):
    model = save_base(**planted)
    untrained = UntrainedTokens(BaseModel.resolve(ModelConfig(name="base")), [0, END, START])
    untrained.find(model, None)
    assert untrained.ids == expected


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_model_learns_to_stop_and_a_resumed_run_is_the_same(method, train, monkeypatch, capsys):
    save_base()
    rate = {"lora": 1e-3, "full": 5e-4}[method]
    job = ["model.name=base", f"method={method}", "train.max_steps=60", f"train.learning_rate={rate}"]
    job += ["train.save_every=20", "eval.max_new_tokens=8", "eval.gates.any={metric:loss,max:50,interval:false}"]
    run = train(*job)
    shown = capsys.readouterr().out
    assert "embeddings of <|im_end|>, <|im_start|>, which" in shown
    exec(shown.partition("as it was gated:")[2], loaded := {})
    for row in read_jsonl(run / "data/test.jsonl"):
        ids = loaded["tokenizer"].apply_chat_template(row["messages"], return_tensors="pt")["input_ids"][:, :-2]
        chances = loaded["model"](input_ids=ids).logits[0, -1].softmax(-1)
        assert chances[END] > 5 * chances[130]  # with its row untrained, the two would be equal
    if method == "lora":
        assert list(read_json(run / "model/adapter_config.json")["trainable_token_indices"].values()) == [[END, START]]

    with monkeypatch.context() as patch:
        runs.at_step(patch, 45, lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        train(*job, out="resumed", exits=75)
    assert runs.same(runs.weights(train(*job, out="resumed") / "model"), runs.weights(run / "model"))
