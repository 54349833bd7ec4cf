import inspect

import click

import runback
from docs import reference
from runback import cli
from tests.support.reviewing import printed


def test_the_help_lists_each_command_under_its_job_with_the_everyday_ones_first(capsys):
    page = printed(capsys, "--help")
    sections = page.split("\n\n")[-len(cli.SECTIONS) :]
    assert sections[0].startswith("Record and look:")
    for section, names in zip(sections, cli.SECTIONS.values(), strict=True):
        rows = [line for line in section.splitlines()[1:] if line[2] != " "]
        assert tuple(row.split()[0] for row in rows) == names


def test_the_help_of_every_option_is_a_sentence():
    for context in reference.contexts():
        for option in context.command.params:
            if isinstance(option, click.Option):
                assert option.help[0].isupper(), (context.info_name, option.name)
                assert option.help.endswith("."), (context.info_name, option.name)


def test_every_method_of_a_journal_documents_its_arguments_and_its_result():
    for name, method in inspect.getmembers(runback.Journal, inspect.isfunction):
        if name.startswith("_"):
            continue
        docstring = inspect.getdoc(method)
        for parameter in inspect.signature(method).parameters.values():
            if parameter.name != "self" and parameter.kind != parameter.VAR_KEYWORD:
                assert parameter.name in docstring.partition("Args:")[2], (name, parameter.name)
        assert ("Returns:" in docstring) == (method.__annotations__["return"] != "None"), name
