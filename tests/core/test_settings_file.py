import tomllib

import msgspec
import pytest

from runback.core.errors import Error
from runback.core.settings import Periods, Retention, Settings, ToolRule
from runback.core.settings_file import read_settings


def read(text):
    return read_settings(tomllib.loads(text), "runback.toml")


def test_keys_are_read_in_any_case_and_names_keep_theirs():
    text = "[Tools.Refund]\nEFFECT = true\nCapture = 'Hashes'\n[RETENTION.Effects]\nContent = '1y'"
    assert read(text) == Settings(
        tools={"Refund": ToolRule(effect=True, capture="hashes")},
        retention=Retention(effects=Periods(content="1y")),
    )


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("[tools.a]\nEfect = true", "'efect' in [tools.a] is not a setting.", "mean effect?"),
        ("[redact]\nzzz = 1", "'zzz' in [redact] is not a setting.", "valid keys are: credentials"),
        ("[tools.a]\nundo = 1", "`undo` in [tools.a] has the wrong type or value.", "quotes"),
        ("[redact]\npaths = [1]", "`paths` in [redact] has the wrong type or value.", "brackets"),
        ("[tools]\na = true", "[tools.a] has the wrong type: it must be a table.", "[tools.a]"),
        ("[prices.m]\ninput = 1", "`output` in [prices.m] is missing.", "input, output"),
        ("[redact]\nkeep = []\nKeep = []", "`keep` in [redact] is set twice", "Remove one"),
        ("[retention]\nhashes = '1.2.3'", "`hashes` in [retention] is not a span of time", "7d"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_next_step(text, message, hint):
    with pytest.raises(Error) as caught:
        read(text)
    assert caught.value.message.startswith(f"runback.toml: {message}")
    assert hint in caught.value.hint


def test_stored_settings_may_have_keys_from_a_later_version():
    stored = b'{"tools": {"a": {"effect": true, "later": 1}}, "later": {}}'
    assert msgspec.json.decode(stored, type=Settings).tool("a").effect
