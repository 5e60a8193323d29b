import json
import re

import pytest

from fairness.words import load_words
from retort.config.schema import PrivacyConfig
from retort.privacy.detect import find_private
from retort.privacy.scrub import Scrubber
from tests.support import tiny


def scrubbed(*turns, **options):
    return [m["content"] for m in Scrubber(PrivacyConfig(**options)).scrub(tiny.chat(*turns)).example.messages]


@pytest.mark.parametrize(
    ("kinds", "text"),
    [
        ("name", "My name is «Oluwaseun Adeyemi» and my parcel is late."),
        ("name", "hi, my name is «priya patel» and i need help"),
        ("name", "Hello, this is «Maria Garcia» from accounting."),
        ("name", "I'm «Thomas», can you help?"),
        ("name", "Dear Mr. «Okonkwo»,\nyour refund is on its way."),
        ("name", "Hi «Jennifer», thanks for waiting."),
        ("name", "It still fails.\n\nKind regards,\n«Ludwig van der Berg»"),
        ("name name", '{"first_name": "«Wei»", "last_name": "«Zhang»"}'),
        ("name", "| Patient name | «Ann B. Kowalski» |"),
        ("name phone", "«Carlos Mendez», «(415) 867-5309»"),
        ("name email", "Ask «Tobiah Nwosu» <«tobiah.nwosu@acme.com»>"),
        ("address", "Please deliver it to «742 Evergreen Terrace, Springfield, IL 62704» by Friday."),
        ("address", "I live at «Hauptstraße 12, 10827 Berlin»."),
        ("address", "Shipping address:\n«18 Rue Lepic\n75018 Paris»\n\nThanks a lot"),
        ("address", "my address is «12 elm street apt 4»"),
        ("address phone", "Address: «9 Mill Lane, Leeds» «+44 20 7946 0958»"),
        ("name address", "Ship to:\n«Oluwaseun Adeyemi»\n«123 Oak Street\nDayton, OH 45402»"),
        ("name address", "Ship to: «John Miller», «123 Oak Street, Dayton, OH 45402»"),
        ("name address", "«Alice Brandt»\n«55 Cedar Rd\nTacoma, WA 98402»"),
        ("address address address", "Address: «123 Oak Street»\nCity: «Dayton»\nState: OH\nZip: «45402»"),
        ("name", "Name: «Mark Hill»"),
        ("name", "my name is «mark johnson»"),
        ("name", "hi im «emma brown», my card broke"),
        ("name name", "Hi «Tom» and «Lisa», welcome"),
        ("name email", "Cc: «Okafor, Ngozi» <«ngozi@fabrikam.com»>"),
        (
            "name birth_date record_number",
            "| Name | DOB | MRN |\n|---|---|---|\n| «Alice Brandt» | «04/02/1979» | «8823134» |",
        ),
        (
            "name name phone birth_date",
            'id,first_name,last_name,phone,dob\r\n1,«Alice»,"«Brandt»",«2064419921»,«19790402»',
        ),
        ("name birth_date", "<tr><th>Name</th><th>DOB</th></tr>\n<tr><td>«Alice Brandt»</td><td>«4/2/79»</td></tr>"),
        ("name name birth_date", '<given>«Alice»</given><family>«Brandt»</family><birthDate value="«1979-04-02»"/>'),
        ("birth_date", "Agent: What's your date of birth?\nCustomer: It's «5/6/1991»\nAgent: Thanks"),
        ("birth_date", "DOB: «03/14/1962»"),
        ("birth_date", "I was born on «14 March 1962» in winter."),
        ("birth_date", '{"date_of_birth": "«1962-03-14»"}'),
        ("record_number", "MRN «00482913» was admitted."),
        ("record_number", "My member ID is «XJH482913775»."),
        ("record_number", "I called about account «48213377»"),
        ("ip_address", "Someone logged in from «81.2.69.142» today."),
        ("ip_address", "client=«2a02:c7f:8a3:1::77»"),
    ],
)
def test_what_its_context_marks_as_a_persons_is_found(kinds, text):
    found = sorted(find_private(re.sub("[«»]", "", text), "US"), key=lambda finding: finding.start)
    assert [(f.kind, f.text) for f in found] == list(zip(kinds.split(), re.findall("«(.*?)»", text, re.S), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "Marie Curie was born on 7 November 1867 in Warsaw, and married Pierre Curie.",
        "The Prime Minister's office is at 10 Downing Street, London.",
        "Past members include Pete Best, Stuart Sutcliffe and Chas Newby.",
        "He starred in My Name Is Khan (2010).",
        "This is Parkinson's disease. I am Canadian, and I'm Sorry.",
        "Hi there! Dear Customer, hello World.\nThanks,\nSupport Team",
        "Our address is 1 Market St, San Francisco CA 94105-1234",
        '{"name": "get_weather", "description": "Name: the city"}',
        "Set the DNS to 8.8.8.8, and the gateway to 192.168.0.1; version 4.2.1.30 fixes it.",
        "Name: Abraham Lincoln\nDate of birth: February 12, 1809",
        "Who sang Hey Jude? Hello Kitty is a cat. Hi, Morgan Stanley reported earnings.",
        "The White House address is 1600 Pennsylvania Avenue NW, Washington, DC 20500.",
        '{"name": "Ruby Necklace", "price": 20}',
        "class User:\n    first_name: Optional[str]\nconst u = { firstName: String, lastName: Identifier };",
        "name,price\nBlue Mug,1200300\nGolden Retriever,4500",
        "The account has 250000 points, and we walked 12 miles of road.",
    ],
)
def test_public_people_and_places_stay(text):
    assert scrubbed(text, text) == [text, text]


@pytest.mark.parametrize(("name", "gender"), [("Margaret", "women"), ("Robert", "men"), ("Giuseppe", "men")])
def test_a_name_keeps_its_gender_and_one_stand_in_for_each_part(name, gender):
    for order in range(8):
        prompt, answer = scrubbed(f"My name is {name} Okafor. Order {order}?", f"Hi {name}! OKAFOR is on the parcel.")
        given, surname = re.fullmatch(r"My name is (\w+) (\w+)\. Order \d\?", prompt).groups()
        assert answer == f"Hi {given}! {surname.upper()} is on the parcel."
        assert given != name and surname != "Okafor"
        assert given in load_words(None).names[gender]


def test_a_name_that_is_also_a_word_or_a_disease_is_replaced_only_as_a_name():
    _, answer = scrubbed("My name is Will Parkinson.", "Will you wait, Will? We will test for Parkinson's disease.")
    assert re.fullmatch(r"Will you wait, (?!Will)\w+\? We will test for Parkinson's disease\.", answer)


def test_an_address_and_a_birth_date_keep_their_stand_ins_in_any_layout():
    asked = "Ship to 742 Evergreen Terrace, Springfield, IL 62704. DOB: 1962-03-24"
    fields = {"street": "742 Evergreen Terrace", "city": "Springfield", "zip": 62704, "born": "March 24, 1962"}
    prompt, answer = scrubbed(asked, json.dumps(fields))
    new = json.loads(answer)
    assert all(new[key] != fields[key] for key in fields)
    assert prompt.startswith(f"Ship to {new['street']}, {new['city']}, IL {new['zip']}. DOB: 1962-")


def test_a_doubtful_value_changes_an_answer_only_if_the_prompt_holds_it():
    answer = "I'm Claire. That site is at 81.2.69.142."
    assert scrubbed("Who are you?", answer)[1] == answer
    assert not re.search("Claire|81.2", "".join(scrubbed(answer, answer)))


@pytest.mark.parametrize(
    ("asked", "reply", "kind"),
    [
        ("What's your SSN?", "536228741", "national_id"),
        ("What's your password?", "it's Kx7mPq2z", "secret"),
        ("Thanks. What is your date of birth?", "5/6/1991", "birth_date"),
        ("Please give me your account number.", "Sure, 88231345", "record_number"),
        ("May I have your full name?", "Kevin Tran", "name"),
        ("What's your phone number?", "2064419921", "phone"),
        ("What is your address?", "55 Cedar Road, Tacoma, WA 98402", "address"),
        ("What is your name?", "Why do you ask?", None),
        ("What is your order number?", "88231345", None),
    ],
)
def test_a_reply_is_read_with_the_question_that_asked_for_it(asked, reply, kind):
    result = Scrubber(PrivacyConfig()).scrub(tiny.chat("Help", asked, reply, "Thanks."))
    assert (result.set_aside or next(iter(result.kinds), None)) == kind


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("My address is 12 Oak Street, Dayton", "We ship to «12 Oak St». «Oak Street» is covered, and so is oak."),
        ("My name is José García-López", "Hola «Jose», Mr «Garcia»-«Lopez»"),
        ("My name is Sean O'Brien", "Noted, «O’Brien»."),
        ("i live at 18 birch lane, leeds ls6 2ab", "That is «LS6 2AB»."),
        ("DOB: 03/24/1985", "Your birthday is «March 24»."),
        ("My name is April Austin.", "Yes, «April», you flew to Austin, Texas on April 3."),
        ("My name is Ann Baker.", "Yes, «Baker», ask the baker."),
    ],
)
def test_an_answer_loses_each_spelling_of_the_prompts_values_and_nothing_else(prompt, answer):
    new = scrubbed(prompt, re.sub("[«»]", "", answer))[1]
    replaced = re.fullmatch(re.sub("«.*?»", "(.+)", re.escape(answer)), new).groups()
    assert set(replaced).isdisjoint(re.findall("«(.*?)»", answer))


@pytest.mark.parametrize("answer", ["Call the Lifeline at 1-800-273-8255.", "print('Hello, Alice!')", "415 620 3300"])
def test_an_answer_keeps_a_helpline_a_string_literal_and_a_row_of_numbers(answer):
    assert scrubbed("Go on", answer)[1] == answer


def test_an_assistant_keeps_its_own_name():
    turns = ["Are you Vicuna?", "Yes, my name is Vicuna."]
    assert scrubbed(*turns) == turns


def test_a_name_has_one_stand_in_in_a_script_without_spaces():
    prompt, answer = scrubbed("请为约翰创建联系人", json.dumps({"first_name": "约翰"}, ensure_ascii=False))
    assert prompt == f"请为{json.loads(answer)['first_name']}创建联系人" and "约翰" not in prompt


def test_scrubbing_again_changes_no_full_name_contact_or_address():
    once = scrubbed("My name is Ann Okafor, ann@acme.com, 415-867-5309. I live at 9 Mill Lane.", "Noted.")
    assert scrubbed(*once) == once
