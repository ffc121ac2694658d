"""Regular expressions are read as RabbitMQ reads them: in PCRE's dialect, and byte by byte."""

import pytest

from mgmt import names


@pytest.mark.parametrize(
    "pattern, matching, others",
    [
        (r"^[\w-.]+$", ["a-b.c"], ["a,b"]),
        (r"^[\w-_]+$", ["a-b_"], ["a.b"]),
        (r"^[a-z0-9-_.]+$", ["a-b"], ["A"]),
        (r"^[[:alpha:]-.]+$", ["a-b"], ["1"]),
        (r"^[\w.-]{1,255}$", ["a" * 255], ["a b"]),
        (r"^(?!tmp)\w{1,255}$", ["a" * 255], ["tmp", "é"]),
        (r"^\Qa.b\E$", ["a.b"], ["axb"]),
        (r"^\Qa.\d", [r"a.\d"], ["a.1"]),
        (r"^\\Q.$", [r"\Qa"], ["Qa"]),
        (r"^[\Qa-c]\E]$", ["-", "]"], ["b"]),
        (r"^[]a[&&~~]$", ["]", "[", "&", "~"], ["b"]),
        (r"^[+--]$", [","], ["a"]),
        (r"^[^\W\d]+$", ["a_"], ["a1", "-"]),
        (r"^\d$", ["3"], ["٣"]),
        (r"\s", ["a b"], ["a\u2003b"]),
        (r"^a\h", ["a b"], ["ab"]),
        (r"\bb\b", ["b", "a.b", "bא"], ["ab", "b_"]),
        (r"a\B", ["ab"], ["a", "a.b"]),
        (r"^..$", ["é"], ["éé"]),
        (r"^é\xc3\xa9$", ["éé"], ["é"]),
        (r"^\p{L}+$", ["a"], ["1"]),
        (r"^\<a{,3}\>(?#[)$", ["<a{,3}>"], ["a"]),
    ],
)
def test_what_a_pattern_matches(admin, vhost, make_user, pattern, matching, others):
    user = vhost.grant(make_user("management"), configure=pattern)
    allowed = [name for name in matching + others if user.api.status("PUT", vhost.path("queues", name)) == 201]
    assert allowed == matching

    for name in others:
        vhost.queue(name)
    vhost.policy("p", pattern, {"max-length": 1})
    assert names(queue for queue in admin.get(vhost.path("queues")) if queue["policy"]) == sorted(matching)


@pytest.mark.parametrize(
    "pattern, cause",
    [
        ("[z-a]", "invalid character class range"),
        (r"[+-\d]", "a range must end in one character"),
        ("[a", "not closed"),
        ("[a-", "not closed"),
        ("(", "parenthesis"),
        ("a\\", "Backslash"),
        (r"\p{Odd}", "property not found"),
        ("(a{2000}){2000}", "repeats too much"),
    ],
)
def test_a_refusal_names_the_cause(admin, vhost, pattern, cause):
    response = admin.call("PUT", vhost.path("policies", "p"), {"pattern": pattern, "definition": {"max-length": 1}})
    assert response.status_code == 400 and cause in response.json()["reason"]
