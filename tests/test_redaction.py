"""Passwords are hidden however the URI that holds them is written, and other text is left alone."""

import pytest

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import Settings

PASSWORDS = ["secret", "two words", "2024 summer", "p@ss word", "a:b/c?d#e", 'it\'s "so"', "a&b", "12/34", "größe 1"]
URIS = [
    "postgresql://me:{}@db:5432/optuna",
    "postgresql://me@server:{}@db/optuna",
    "https://:{}@db",
    "postgresql:/me:{}@db/optuna",
    "//me:{}@db/optuna",
    "me:{}@db:5432/optuna",
    "postgresql://me@db/optuna?password={}&sslmode=require",
    "postgresql://me@db/optuna?sslpassword={}",
    "host=db password={} user=me",
]
MESSAGES = ["{}", "It must start with sqlite:///; found {!r}.", "Cannot use {}: no role ann@example.com\nTry again."]


@pytest.mark.parametrize("uri", URIS)
def test_only_the_password_is_hidden(uri):
    for password in PASSWORDS:
        for message in MESSAGES:
            shown = redact(message.format(uri.format(password)))
            # With one slash, the scheme looks like a user, so the real user is hidden too.
            assert shown.replace("postgresql:***", "postgresql:/me:***") == message.format(uri.format("***"))
            assert redact(shown) == shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("host=db password = 'a b=c \\' d' user=me", "host=db password = *** user=me"),
        ("http://a:x y@one and http://b:z@two", "http://a:***@one and http://b:***@two"),
        ("http://one:5000 and http://b:z@two", "http://one:5000 and http://b:***@two"),
        ("postgresql://me:p@ss word@db: no host 'ss word@db'", "postgresql://me:***@db: no host '***@db'"),
    ],
)
def test_each_password_in_a_message_is_hidden(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Cannot use MLflow at http://host:5000: ann@example.com is not allowed",
        "Cannot use postgresql://optuna@db:5432/optuna: no role ann@example.com",
        "Column 'when' holds '12:30', 'ann@example.com'.",
        "Error: ann@example.com is not a number",
        'password authentication failed for user "optuna"',
    ],
)
def test_text_with_no_password_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize("store", ["storage", "tracking"])
def test_a_uri_with_no_scheme_is_refused_without_its_password(tmp_path, store):
    with pytest.raises(HpoError, match=r"me:\*\*\*@db/optuna"):
        Settings.resolve(tmp_path, **{store: "me:two words@db/optuna"})
