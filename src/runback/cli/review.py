from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import click

from runback.cli import markdown, options, review_sections
from runback.cli.terminal import Terminal, text, word
from runback.core.errors import Error
from runback.query import formatting


@click.command("review")
@options.run_argument("run")
@click.option("--markdown", "as_markdown", is_flag=True, help="Print the review as Markdown.")
@click.option(
    "-o", "--output", metavar="FILE", help="Write the review to this file, as Markdown or JSON."
)
@options.json_option
@options.store_option
def command(run: str, as_markdown: bool, output: str | None, as_json: bool) -> None:
    """List one run's actions, who allowed each, and how to undo it.

    \b
    Examples:  runback review last
               runback review last -o review.md
    """
    if as_markdown and as_json:
        raise Error("A review is either Markdown or JSON.", "Leave out --markdown or --json.")
    review = options.journal().review(run)
    sections = review_sections.sections(review)
    if output is not None:
        page = json.dumps(review.to_json(), indent=2) if as_json else _as_markdown(sections)
        Path(output).expanduser().write_text(page + "\n", "utf-8")
        Terminal(stderr=True).line(f"The review of run {review.run} is in {output}.")
    elif as_json:
        options.print_json(review.to_json())
    elif as_markdown:
        click.echo(_as_markdown(sections).encode())
    else:
        show(Terminal(), sections)


def show(terminal: Terminal, sections: Iterable[review_sections.Section]) -> None:
    for index, (title, status, rows) in enumerate(sections):
        heading = text(formatting.one_line(title), "bold")
        if index:
            terminal.line()
        if status:
            heading += text("  ") + word(status)
        terminal.line(heading)
        # A recorded line break must not pass for the start of another line of the review.
        terminal.fields(
            (label, "\n".join(line.replace("\n", "\\n") for line in lines) or None)
            for label, lines in rows
        )


def _as_markdown(sections: Iterable[review_sections.Section]) -> str:
    blocks = []
    for index, (title, status, rows) in enumerate(sections):
        heading = markdown.inline(title + (f" ({status})" if status else ""))
        blocks += [f"{'##' if index else '#'} {heading}", "\n".join(markdown.fields(rows))]
    return "\n\n".join(blocks)
