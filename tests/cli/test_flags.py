"""The library names Python keywords, and the command line shows them as flags."""

import pytest

from docs import reference
from runback.query.flags import FLAGS, FLAGS_OF_COMMAND, as_flags


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Give `result=` or `state=`.", "Give --result or --state."),
        ("`allow_effects=True`", "--allow-effects"),
        ("`at=3`", "--at 3"),
        ('`engine="ray"`', "--engine ray"),
        ("`by=NAME`", "--by NAME"),
        ('`result=["one", "two"]`', """--result '["one", "two"]'"""),
        ("`result=True`", "--result true"),
        ('`tool={"pay": "module:function"}`', "--tool pay=module:function"),
        ('`tags={"version": ...}`', "--tag version=..."),
        ('`set={"stop": "end"}`', """--set 'stop="end"'"""),
        ('`refresh=["a", "b"]`', "--refresh a --refresh b"),
        ("`command=`", "-- COMMAND"),
        ("`result=NOT_DONE`", "--not-done"),
        ("`agent=`, `simulate=` and at=3", "`agent=`, `simulate=` and at=3"),
    ],
)
def test_a_keyword_is_shown_as_its_flag(written, shown):
    assert as_flags(written) == shown


def test_a_keyword_can_be_another_flag_in_another_command():
    assert as_flags("`result=`", "settle") == "--done"
    assert as_flags("`version=`", "signoff") == "--version"
    assert as_flags("`version=`", "fork") == "`version=`"


def test_every_flag_that_is_suggested_exists():
    flags = {
        context.info_name: {flag for each in context.command.params for flag in each.opts}
        for context in reference.contexts()
    }
    assert set(FLAGS.values()) - set().union(*flags.values()) == {"-- COMMAND"}
    for command, own in FLAGS_OF_COMMAND.items():
        assert set(own.values()) <= flags[command]
