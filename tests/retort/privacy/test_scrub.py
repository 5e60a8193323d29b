import json
import random
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retort.config.schema import PrivacyConfig
from retort.example import Example
from retort.privacy.detect import find_private
from retort.privacy.scrub import Scrubber
from retort.privacy.views import View
from tests.retort.privacy.wrappings import VALUES, WRAPPINGS, leaks
from tests.support import tiny

# Made here, so that no scanner takes this file for a leak.
RANDOM = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=200))
SECRETS = [
    f"my token is hf_{re.sub('[0-9]', 'q', RANDOM[:34])}",
    f"use sk_live_{RANDOM[:24]} for Stripe",
    f"key: sk-ant-api03-{RANDOM[:93]}AA",
    f"OPENAI_API_KEY=sk-proj-{RANDOM[:74]}T3BlbkFJ{RANDOM[74:148]}",
    f"postgres://admin:{RANDOM[:16]}@db.acme-shop.com:5432/orders",
    f"token ghp_{RANDOM[:36]}",
    f"aws_secret_access_key = {RANDOM[:40]}",
    "I can't log in, my password is Tr0ub4dor&3.",
    "Your new password for the portal is Kx7mPq2z",
    "I changed my password to Blue$ky99 yesterday",
    "wifi pw - Maple2019",
    "mysql -u root -pS3cr3tPw9",
    '<input name="password" value="Tr0ub4dor3x">',
    f"Authorization: Bearer {RANDOM[:32]}",
    f'api_key = "{RANDOM[:32]}"',
    "-----BEGIN RSA PRIVATE" + f" KEY-----\n{RANDOM[:64]}\n{RANDOM[64:128]}\n-----END RSA PRIVATE KEY-----",
]


def scrub(example, **options):
    return Scrubber(PrivacyConfig(**options)).scrub(example)


@pytest.mark.parametrize("text", SECRETS, ids=range(len(SECRETS)))
def test_a_row_with_a_secret_is_set_aside(text):
    assert scrub(tiny.chat(text, "Thanks")).set_aside == "secret"


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("card", "It is «4111 1111 1111 1111», thanks"),
        ("card", "«5500-0000-0000-0004»"),
        ("card", "«4111111111111111» 12 26"),
        ("card", "«4111 1111 1111 1111» 12/26"),
        ("card", "1,«378282246310005»,x"),
        ("card", "my card «501864667909» is lost"),
        ("card", "Order 123 was paid with «4111111111111111»."),
        ("iban", "Send it to «DE89 3704 0044 0532 0130 00» today please"),
        ("card", "The card I used for this purchase is «4111111111111111»"),
        ("card", "To pay my bill: «4111-1111-1111-1111»"),
        ("card", "card «4111111111111111»/1226"),
        ("national_id", "My SSN is «536 90 4399»"),
        ("phone", "The phone number for my booking is «415-867-5309»"),
        ("phone", "just in case, «415-867-5309»"),
        ("phone", "«415-867-5309»/«415-867-5310»"),
        ("phone", "It's «+1 415\u2011867\u20115309»"),
        ("iban", "«DE89\xa03704\xa00044\xa00532\xa00130\xa000»"),
        ("iban", "iban:«gb82west12345698765432»"),
        ("national_id", "It's «536-90-4399»."),
        ("national_id", "social security number: «536.22.8741»"),
        ("national_id", "SSN «536904399»"),
        ("national_id", "Mi DNI es «12345678Z»"),
        ("national_id", "CPF «390.533.447-05»"),
        ("national_id", "我的身份证号是«360426199101010071»。"),
        ("email", "Write to '«jo.o'neil+x@mail.acme.co.uk»'."),
        ("email", "«jürgen@müller.de»"),
        ("email", "请发邮件到«li@acme.cn»谢谢"),
        ("phone", "I'm on «(415) 867-5309»."),
        ("phone", "It's «+44 20 7946 0958»"),
        ("phone", "call me on «0490 75 40 81» today"),
        ("phone", "(«415-867-5309»)"),
        ("phone", "My number is «4158675309»"),
        ("phone", "«415-867-5309» «415-867-5310»"),
        ("phone", "Tel.«415.867.5309»"),
        ("phone", "Tel. «030/12345678»"),
        ("phone", "电话«13812345678»"),
    ],
)
def test_private_data_is_found(kind, text):
    view = View.of(written := re.sub("[«»]", "", text))
    found = find_private(view.text, "US")
    as_written = [(finding.kind, written[slice(*view.place(finding.start, finding.end))]) for finding in found]
    assert as_written == [(kind, span) for span in re.findall("«(.*?)»", text)]


@pytest.mark.parametrize(
    "text",
    [
        "cancel purchase 113542617735902",
        "my card was charged for order number 501864667909",
        "track order 4111111111111111",
        "Can we reach 1000000 users, or 1 250 000?",
        "the text says 1234567 + 7654321",
        "call time.sleep(86400000)",
        "Sort 41 11 11 11 11 11 11 11, then the text 2 4 6 8 10 12 14",
        "There are 12345678 mobile users",
        "call me about order #3707955617",
        "Please call on 2024-01-05 10:30, or on 05.01.2024, or 05/01/2024.",
        "The office cost $1 250 000 in 1998-2004.",
        "I called about the 1234567.89 charge",
        "Ticket 536-90-4399 is closed",
        "ISBN 978-3-16-148410-0, at 192.168.10.12",
        "git@github.com:org/repo and logo@2x.png and @team",
        "pi is 3.14159265358979 and 2^32 is 4294967296",
        "Set api_key = os.environ['API_KEY'], and reset your password if needed.",
        "My password is incorrect 3 times. password = hashlib.sha256(text)",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
    ],
)
def test_order_numbers_prices_and_dates_are_not_private(text):
    assert find_private(text, "US") == []


def test_a_contact_gets_one_reserved_stand_in_throughout_its_row():
    asked = "I'm Ann@acme.com, cc bob@acme.com, phone (415) 867-5309."
    prompt, answer = (
        m["content"] for m in scrub(tiny.chat(asked, "Noted: ann@acme.com, 4158675309.")).example.messages
    )
    ann, bob, phone = re.fullmatch(
        r"I'm (\w+@example.com), cc (\w+@example.com), phone (\d{3}-555-01\d\d)\.", prompt
    ).groups()
    assert ann != bob
    assert answer == f"Noted: {ann}, {phone.replace('-', '')}."


@given(st.lists(st.sampled_from(["Call ", "phone: ", "030", "1234567", "415", "867", "5309", "x12", *" -/().+\xa0\n"])))
def test_scrubbing_any_run_of_digits_leaves_none_of_what_it_found(pieces):
    text = "".join(pieces) + " Tel. 030/1234567, again: 030 / 1234567"
    scrubbed = scrub(tiny.chat(text, "Ok")).example.messages[0]["content"]
    assert re.search(r"Tel\. (\d{3}-555-01\d\d), again: \1$", scrubbed)


PIECES = [
    *(piece for label, value, _ in VALUES.values() for piece in (f"{label}: ", value)),
    *(
        "Dear ",
        "Mr. ",
        "O'Neil",
        "İ",
        "ß",
        "ship to ",
        "Apt. 4",
        "31st of May",
        "3/3/99",
        "19790402",
        "约翰",
        "name",
        "%40",
    ),
    *("<td>", "<tr>", "?q=a+", "**", "\\", '"', "\n", ", ", " ", "|", "-", "\uff11\uff12", "0"),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.booleans())
def test_json_stays_valid_whatever_its_strings_hold(pieces, is_ascii):
    text = json.dumps({"body": "".join(pieces), "last": "".join(pieces[-3:])}, ensure_ascii=is_ascii)
    for message in scrub(tiny.chat(text, text)).example.messages:
        assert json.loads(message["content"]).keys() == {"body", "last"}


def test_tool_calls_and_results_are_scrubbed_too():
    call = {"function": {"name": "send", "arguments": {"to": ["ann@acme.com"], "phone": 4158675309}}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '"ann@acme.com"'},
    ]
    text = json.dumps(scrub(Example("row", messages)).example.messages)
    assert not re.search("acme|8675309", text)
    call["function"]["arguments"] = {"number": 4111111111111111}
    assert scrub(Example("row", messages)).set_aside == "card"


def test_the_system_prompts_contact_is_kept():
    example = tiny.chat("I'm ann@gmail.com", "Write to help@acme.com", system="Our address is help@acme.com.")
    text = json.dumps(scrub(example).example.messages)
    assert (text.count("help@acme.com"), text.count("gmail")) == (2, 0)
    assert "acme" not in json.dumps(scrub(example, system_contacts="replace").example.messages)


def test_the_allow_list_takes_values_and_domains():
    example = tiny.chat("ann@acme.com, +1 415-867-5309", "Test with 4111 1111 1111 1111")
    assert scrub(example, allow=["@ACME.com", "(415) 867 5309", 4111111111111111]).example == example
    assert scrub(example, allow=["@acme.com"]).set_aside == "card"


def test_the_users_own_pattern_sets_a_row_aside():
    assert scrub(tiny.chat("I am EMP-1234", "Hi"), patterns={"staff": r"EMP-\d+"}).set_aside == "pattern:staff"


def test_the_users_own_pattern_can_be_replaced_instead():
    patterns = {"staff": {"regex": r"EMP-\d+", "action": "replace"}}
    result = scrub(tiny.chat("I am EMP-482913, not EMP-7", "Hi EMP-482913"), patterns=patterns)
    prompt, answer = (message["content"] for message in result.example.messages)
    mine = re.fullmatch(r"I am (EMP-\d{6}), not EMP-\d", prompt)[1]
    assert (answer, result.kinds) == (f"Hi {mine}", ("pattern:staff",)) and mine != "EMP-482913"


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_every_kind_is_found_however_it_is_written(wrapping):
    for kind, (label, value, _) in VALUES.items():
        text = WRAPPINGS[wrapping](label, value)
        assert leaks(text) == [kind]
        result = scrub(tiny.chat(text, text))
        if kind in ("card", "national_id", "iban", "secret"):
            assert result.set_aside == kind, text
            continue
        prompt, answer = (message["content"] for message in result.example.messages)
        assert (result.kinds, leaks(prompt), answer) == ((kind,), [], prompt), text
        if wrapping.startswith("json"):
            assert json.loads(prompt).keys() == json.loads(text).keys()


@pytest.mark.parametrize(
    "text",
    [
        "Charged twice: card 4111 1111 1111 1111 USD 50",
        "My account number is 4111111111111111",
        "card 4111\t1111\t1111\t1111",
        "4111 1111\n1111 1111",
        "| 4111 | 1111 | 1111 | 1111 |",
        "**4111** **1111** **1111** **1111**",
        "4111\u200b1111\u200b1111\u200b1111",
        "4111&nbsp;1111&nbsp;1111&nbsp;1111",
    ],
)
def test_a_card_is_found_across_gaps_and_next_to_an_amount(text):
    assert scrub(tiny.chat(text, "Ok")).set_aside == "card"


def test_a_value_in_a_json_answer_gets_the_prompts_stand_in():
    answer = json.dumps({"sig": "Jo Roe\njo.roe@acme-mail.com", "tel": 4158675309})
    result = scrub(tiny.chat("Extract: Jo Roe, jo.roe@acme-mail.com, 415-867-5309", answer))
    prompt, answer = (message["content"] for message in result.example.messages)
    name, email, phone = prompt.removeprefix("Extract: ").split(", ")
    assert json.loads(answer) == {"sig": f"{name}\n{email}", "tel": int(phone.replace("-", ""))}
    assert not re.search("(?i)roe|5309", prompt)


@pytest.mark.parametrize(
    "text",
    [
        "scores = q@k.transpose(-2, -1); y = x@self.weight; z = a@b.T",
        "ssh root@server.company.com; scp -r dist deploy@web1.acme.io:/srv",
        "npm i lodash@4.17.21 @types/node@latest; docker pull app@sha256:9fceb02d0ae5",
        "Our office is open 0900-1700, or call 09.00-17.30.",
        "Our office: 1 Market St, San Francisco CA 94105-1234",
        "The call returns 2147483647, or 18446744073709551615, or 299792458.",
        "Office 2016 16.0.4266.1001 crashes at 12:30:45.123-05:00",
        "Text messages cost 1000-2000 credits, or Decimal('+35236450.6').",
        'api_key = "YOUR_API_KEY_HERE1"; password = args.password2; Bearer xxxxxxxxxxxx1',
        "Pass the password to sha256sum; the password is 12-character; pwd=/home/user1",
        "postgres://user:password@localhost:5432/db",
    ],
)
def test_code_versions_times_constants_and_placeholders_stay(text):
    example = tiny.chat(text, text)
    result = scrub(example)
    assert (result.set_aside, result.example) == (None, example)


def test_thousands_of_phones_in_one_row_each_get_their_own_stand_in():
    phones = [f"415-{200 + at // 100}-{7000 + at % 100}" for at in range(3000)]
    result = scrub(tiny.chat(", ".join(phones), ", ".join(reversed(phones))))
    prompt, answer = (message["content"].split(", ") for message in result.example.messages)
    assert answer == prompt[::-1] and len(set(prompt)) == len(phones) and set(prompt).isdisjoint(phones)
