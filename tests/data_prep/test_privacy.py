import json
import re
from pathlib import Path

import pytest

from retort.errors import InputError
from retort.io.files import read_jsonl
from tests.retort.privacy.test_scrub import SECRETS


def test_a_contact_in_many_answers_is_the_users_call(prepared, filler):
    rows = [row | {"completion": "Ask help@acme.com"} for row in filler[:6]] + filler[6:]
    with pytest.raises(InputError, match=r"(?s)help@acme.com in 6 answers.*data.privacy.allow"):
        prepared(rows)
    for choice, remaining in (("allow", 6), ("replace", 0)):
        data = prepared(rows, privacy={choice: "help@acme.com"})
        assert sum("acme" in json.dumps(e.messages) for part in data.parts.values() for e in part.examples) == remaining


def test_customers_contacts_in_system_prompts_are_the_users_call(prepared, filler):
    with pytest.raises(InputError, match="40 different contacts"):
        prepared([row | {"system": f"The customer is c{index}@acme.com"} for index, row in enumerate(filler)])


def test_nothing_private_is_stored(prepared, filler, tmp_path):
    private = [
        {"prompt": text, "completion": "Done"} for text in (SECRETS[0], "card 4111111111111111", "I'm ann@acme.com")
    ]
    data = prepared(filler + private)
    data.write(tmp_path / "data")
    stored = "".join(path.read_text() for path in (tmp_path / "data").iterdir())
    assert not re.search("hf_|4111|acme", stored)
    assert data.report["rejected"] == {"secret": 1, "card": 1}
    assert list(read_jsonl(tmp_path / "data/scrubbed.jsonl")) == [{"id": "rows.jsonl:43", "kinds": ["email"]}]


def test_the_summary_says_what_was_looked_for_and_what_was_not(prepared, filler, capsys):
    prepared([*filler, {"prompt": "My name is Ann Okafor, on 415-867-5309", "completion": "Hi"}])
    said = " ".join(capsys.readouterr().out.split())
    assert re.search(r"looked for secrets.*not for other names.*level=strict.*1 of the rows have stand-ins", said)


def test_a_number_is_trained_as_it_was_written(prepared, filler):
    rows = "".join(json.dumps(row) + "\n" for row in filler)
    rows += '{"prompt": "Tea?", "completion": 19.90}\n{"prompt": "All?", "completion": {"a": [1e3, 2.50]}}\n'
    Path("prices.jsonl").write_text(rows)
    answers = {e.answer["content"] for part in prepared("prices.jsonl").parts.values() for e in part.examples}
    assert {"19.90", '{"a": [1e3, 2.50]}'} <= answers
