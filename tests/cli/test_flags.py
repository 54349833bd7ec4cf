"""The library names Python keywords, and the command line shows them as flags."""

import pytest

import runback
from docs import reference
from runback.query.flags import FLAGS, FLAGS_OF_COMMAND, as_flags
from tests.support.reviewing import printed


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


def test_python_is_told_the_keyword_and_the_command_line_the_flag(journal, capsys):
    runback.agent(lambda: runback.step(name="price")(lambda: 1)())()
    with pytest.raises(runback.Error, match="`fork_timeout=` applies only with `samples=`"):
        journal.fork("last", at=1, result=2, fork_timeout=1)
    fork = "fork", "last", "--at", "1", "--result", "2", "--fork-timeout", "1"
    assert printed(capsys, *fork, code=2) == (
        "Error: --fork-timeout applies only with --samples.\nAdd --samples N, or leave it out.\n"
    )


def test_recorded_text_that_looks_like_a_keyword_is_shown_as_it_is(capsys):
    runback.agent(lambda: runback.step(name="advise")(lambda: "Pass `at=3`.")())()
    assert printed(capsys, "show", "last").count("Pass `at=3`.") == 2
    assert "Pass `at=3`." in printed(capsys, "show", "last", "1")
