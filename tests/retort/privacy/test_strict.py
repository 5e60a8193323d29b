import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from data_prep.stage import prepare_anew
from eval.__main__ import main as evaluate
from retort.config.schema import DataConfig, PrivacyConfig
from retort.errors import InputError
from retort.io.files import read_json
from retort.model.device import Device
from retort.privacy import tagger
from retort.privacy.scrub import Scrubber
from tests.support import tiny
from tests.support.chat_server import asked, serving

LABELS = ["O", "B-PER", "B-LOC", "S-private_address"]
WORDS = {"[PAD]": 0, "[UNK]": 0, "Zorblat": 1, "Quux": 1, "Wernicke": 1, "Kuru": 1, "Eyrarodda": 2, "Yarrowfield": 3}


@pytest.fixture(scope="module")
def tagger_folder(tmp_path_factory):
    """A tiny BERT that has learned the label of each word."""
    folder = tmp_path_factory.mktemp("tagger")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(WORDS), id2label=dict(enumerate(LABELS)), **sizes)
    model = transformers.BertForTokenClassification(config)
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.02), torch.tensor(list(WORDS.values()))
    for _ in range(60):
        ids = torch.randint(len(WORDS), (2, 128))
        model(ids, labels=labels[ids]).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def tiny_taggers(tagger_folder, monkeypatch):
    first = tagger.Tagger(tagger_folder, "main", (("name", "PER"), ("address", "private_address")))
    second = tagger.Tagger(tagger_folder, "main", (("name", "PER"), ("place", "LOC")), needs_capitals=True)
    monkeypatch.setattr(tagger, "TAGGERS", (first, second))


def scrubbed(*turns):
    result = Scrubber(PrivacyConfig(level="strict"), "cpu").scrub(tiny.chat(*turns))
    return [message["content"] for message in result.example.messages]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batches_give_each_word_the_probability_of_transformers_own_pipeline(device, tagger_folder):
    texts = ["Zorblat", "", "we met Quux in Eyrarodda today , and Zorblat too", "no one Here"]
    pipeline = transformers.pipeline("token-classification", tagger_folder, device="cpu")
    for text, scores in zip(texts, tagger.tag(texts, Device.choose(device)), strict=True):
        expected = np.zeros(len(text))
        for word in pipeline(text) if text else ():
            expected[word["start"] : word["end"]] = word["score"] * (word["entity"] == "B-PER")
        assert np.allclose(scores["name"][0], expected, atol=0.03)


def test_a_name_is_found_at_every_place_of_a_text_longer_than_the_models_window():
    (prompt, _) = scrubbed("We saw Zorblat there. " * 400, "Ok")
    assert len(set(prompt.split())) == 4 and "Zorblat" not in prompt


@pytest.mark.parametrize(
    "text",
    [
        "Follow up with «Zorblat» «Quux» next week.",
        "follow up with «zorblat» next week",
        "Mr. «Wernicke» has dementia.",
        "The clinic is near «Eyrarodda» «66».",
        "Found at «Yarrowfield» «310», Suite «4410».",
        "She was taken to «27» «Oak» Road, «Leeds».",
        "She lives in «Leeds».",
        "See «https://portal.acme.com/p/7731», device serial «SN4471-220», from «192.168.4.71».",
    ],
)
def test_identifiers_are_replaced_with_no_cue(text):
    prompt, answer = scrubbed(*[re.sub("[«»]", "", text)] * 2)
    assert prompt == answer
    assert [value for value in re.findall("«(.*?)»", text) if re.search(rf"\b{re.escape(value)}\b", prompt)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Admitted 03/14/2021, left on March 20th, 2021.", "Admitted 2021, left on 2021."),
        ("DOB: 1962-03-14", "DOB: 1962"),
        ("A 97-year-old, aged 104, and a man of age 89.", "A 90-year-old, aged 90, and a man of age 89."),
        ("92F admitted 3/14 at 2024-03-14T09:30:00Z, T 99F.", "90F admitted that day at 2024, T 99F."),
        ("Seen on the 21st of April, and 14Mar2024.", "Seen on that day, and 2024."),
        ("She was born in 1911.", f"She was born in {date.today().year - 90}."),
        ("Take 95 mg for 92 days; it may 5 times recur.", None),
        ("Wernicke's encephalopathy affects Wernicke's area, as Parkinson's does not.", None),
        ("What is Kuru? No one has had kuru since 2009.", None),
        ("See https://www.ninds.nih.gov/kuru for more.", None),
    ],
)
def test_dates_and_ages_are_made_coarse_and_medical_terms_stay(text, expected):
    assert scrubbed(text, "Ok")[0] == (expected or text)


def test_preparing_rows_tags_them_together_and_says_what_was_looked_for(base, monkeypatch):
    batches, tag = [], tagger.tag
    monkeypatch.setattr(tagger, "tag", lambda texts, device: batches.append(len(texts)) or tag(texts, device))
    rows = [*tiny.colour_rows(40), {"prompt": "Where is Zorblat?", "completion": "Zorblat left."}]
    data = DataConfig(path=tiny.write_rows("rows.jsonl", rows), privacy={"level": "strict"})
    prepared = prepare_anew(data, base, 0, device="cpu")
    assert "Zorblat" not in json.dumps([e.messages for part in prepared.parts.values() for e in part.examples])
    assert prepared.listings["scrubbed"] == [{"id": "rows.jsonl:41", "kinds": ["name"]}]
    assert "ages over 89" in prepared.report["privacy"]["looked_for"]
    assert len(batches) == 1


def test_a_served_model_gets_no_tagged_name_and_the_pii_metric_tags_its_answers_together(monkeypatch):
    batches, tag = [], tagger.tag
    monkeypatch.setattr(tagger, "tag", lambda texts, device: batches.append(len(texts)) or tag(texts, device))
    rows = [{"prompt": f"Zorblat said {row['prompt']}"} for row in tiny.colour_rows(40)]
    job = [f"data.test={tiny.write_rows('rows.jsonl', rows)}", "data.privacy.level=strict", "device=cpu", "out=out"]
    with serving(lambda body: f"Quux heard that {asked(body)}") as server:
        assert evaluate([*job, f"eval.model={server.url}", "eval.gates.clean={metric:pii,max:0.1}"]) == 3
    assert len(server.requests) == 40 and "Zorblat" not in json.dumps(server.requests)
    assert read_json(Path("out/eval/gates.json"))["gates"]["clean"]["reasons"] == {"name": 40}
    assert not re.search("Zorblat|Quux", Path("out/report.html").read_text())
    assert batches.count(1) < 5


def test_a_model_that_cannot_be_loaded_stops_the_run(monkeypatch):
    monkeypatch.setattr(tagger, "TAGGERS", (tagger.Tagger("nobody/nothing", "main", ()),))
    with pytest.raises(InputError, match=r"level=strict needs nobody/nothing.*retort download"):
        scrubbed("Hello", "Hi")
