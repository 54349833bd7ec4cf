"""The arguments of each tool, from which both its schema and its validation come.

A model writes these values, perhaps after reading a recording that someone else wrote. So no field
holds a command, a check, a function, a file, an address or consent, and unknown fields are refused.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct

_Run: TypeAlias = Annotated[str, Meta(description="A run's id, a prefix of it, or `last`.")]
_Step: TypeAlias = Annotated[int | str, Meta(description="A number, or a name such as `refund#2`.")]
_Page: TypeAlias = Annotated[int, Meta(ge=1, description="The page of a long answer.")]
_Time: TypeAlias = Annotated[str, Meta(description="A date, or a time ago such as `7d`.")]
# Other settings can name an address, such as a gateway's `api_base` or a remote tool's server.
_Setting: TypeAlias = Literal[
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "reasoning_effort",
]


class Arguments(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Filter(Arguments, frozen=True, kw_only=True):
    search: Annotated[str, Meta(description='Words, or a "phrase" in double quotes.')] | None = None
    failed: Annotated[bool, Meta(description="Only runs that crashed or scored a fail.")] = False
    score: Annotated[str, Meta(description="A condition, such as `reward<1`.")] | None = None
    tags: dict[str, str] = {}
    status: str | None = None
    name: Annotated[str, Meta(description="The agent's name.")] | None = None
    calling: Annotated[str, Meta(description="A tool that the run called.")] | None = None
    model: Annotated[str, Meta(description="A model that the run called.")] | None = None
    thread: str | None = None
    since: _Time | None = None
    until: _Time | None = None


class Search(Filter, frozen=True, kw_only=True):
    """Lists recorded runs of AI agents, newest first. It searches their messages, arguments,
    results and errors, and gives each run's request, outcome, scores and matching step."""

    limit: Annotated[int, Meta(ge=1, le=500, description="How many runs to list.")] = 10
    page: _Page = 1


class Triage(Filter, frozen=True, kw_only=True):
    """Groups the selected runs by what goes wrong in them, with example steps. Given a run, it
    ranks that run's suspect steps instead. A suspect is not a proven cause: test it with fork."""

    run: _Run | None = None
    page: _Page = 1


class Show(Arguments, frozen=True, kw_only=True):
    """Shows a run's outcome and scores, with one line for each step. Given a step, it shows that
    step in full."""

    run: _Run
    step: _Step | None = None
    page: _Page = 1


class Diff(Arguments, frozen=True, kw_only=True):
    """Compares two runs, such as a run and its fork: where they first differ, and why."""

    left: _Run
    right: _Run
    page: _Page = 1


class Replay(Arguments, frozen=True, kw_only=True):
    """Runs the agent's current code offline against a recording. The verdict is match, drift with
    the first difference, or unverifiable. It calls no model and changes nothing."""

    run: _Run


class Fork(Arguments, frozen=True, kw_only=True):
    """Replays a run up to a step, changes one thing, and lets the agent continue as a new run. From
    there, model calls and reads are real and may cost money. Effects are never performed."""

    run: _Run
    at: _Step
    result: Annotated[Any, Meta(description="What the step returns instead, as any JSON.")] = UNSET
    instructions: Annotated[str, Meta(description="A new system prompt.")] | None = None
    model: Annotated[str, Meta(description="A model's name, without an address.")] | None = None
    set: Annotated[dict[_Setting, int | float | str], Meta(description="Model settings.")] = {}
    resample: Annotated[bool, Meta(description="Ask the same model again.")] = False
    refresh: Annotated[list[str], Meta(description="Reads to run for real, by name.")] = []
    code: Annotated[bool, Meta(description="Run the reads whose code has changed.")] = False
