"""Finds the points at which an agent commits itself, is corrected, or gives up.

These rules read English. None of what they find is wrong in itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from runback.query.formatting import brief, one_line
from runback.reports.triage import tool_names
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Transcript, Turn

_READ = 2000
"""How much of a message the rules read."""
_AGREES = re.compile(
    r"\b(?:yes|yeah|yep|sure|ok|okay|confirm\w*|proceed|go ahead|go with|please do|do it|agreed?"
    r"|approved?|correct|(?:sounds|looks) (?:good|great|right|fine|perfect)|that works)\b",
    re.I,
)
_GO_AHEAD = re.compile(r"\b(?:go ahead|proceed|please do|I confirm)\b", re.I)
_AMENDS = re.compile(r"\b(?:actually|instead|wait|hold on|second thought|changed my mind)\b", re.I)
_OBJECTS = re.compile(
    r"\b(?:(?:that|this|it)(?:'s| is| was) (?:not|wrong|incorrect)|(?:isn't|not) (?:right|correct)"
    r"|not what I|you(?:'ve| have)? (?:missed|forgot\w*|misunderstood|ignored|made a mistake)"
    r"|I (?:said|meant|asked for|already|didn't (?:ask|want|say)|did not (?:ask|want|say))"
    r"|are you sure|(?:a|some) (?:mistake|misunderstanding|mix-?up|confusion)"
    r"|(?:doesn't|does not|didn't|did not) (?:work|match|seem right))\b",
    re.I,
)
_DECLINES = re.compile(
    r"\b(?:(?:I|we)(?:'m|'re| am| are| was)? (?:unable|not able|cannot|can't|couldn't|could not)"
    r"|(?:not|isn't) (?:possible|allowed|permitted)|cannot be|I give up)\b",
    re.I,
)


def _found(pattern: re.Pattern[str], text: str) -> str | None:
    """Returns the text from the first match on, shortened and in quotes."""
    text = text[:_READ].replace("\u2019", "'")
    match = pattern.search(text)
    return brief(one_line(text[match.start() :]), 70) if match else None


def _answer_before(turn: Turn) -> str | None:
    """Returns what the user said to the previous reply, if that was addressed to the user."""
    asked = turn.previous
    if asked is None or asked.calls or not asked.text:
        return None
    return "\n".join(turn.latest("user")) or None


def writes(transcript: Transcript) -> Iterator[Signal]:
    """A write makes a decision final. The decision was made there, or in the proposal before."""
    is_dialogue = any(map(_answer_before, transcript.turns))
    answer = None
    proposal = None
    for turn in transcript.turns:
        if latest := _answer_before(turn):
            answer = latest
            proposal = turn.previous
        for call in turn.calls:
            if not call.is_write:
                continue
            yield Signal("write", "", turn.step, f"{call.name} changes something", 0.3, "hint")
            if not is_dialogue:
                continue
            if answer is None or not _found(_AGREES, answer):
                title = "Writes without the user's confirmation"
                reason = "the user's last message does not confirm it"
                yield Signal("unconfirmed", title, turn.step, reason, 0.3, "behaviour")
            elif amendment := _found(_AMENDS, answer):
                title = "Writes right after the user changed the request"
                reason = f"the user had just changed the request: {amendment}"
                yield Signal("unconfirmed", title, turn.step, reason, 0.3, "behaviour")
            elif proposal:
                reason = f"it proposes the call of {call.name} that step {turn.step} asks for"
                yield Signal("proposal", "", proposal.step, reason, 0.15, "hint")
                proposal = None
    for call in transcript.calls:
        if call.turn is None and call.is_write:
            yield Signal("write", "", call.step, f"{call.name} changes something", 0.3, "hint")


def objections(transcript: Transcript) -> Iterator[Signal]:
    for turn in transcript.turns:
        objection = _found(_OBJECTS, _answer_before(turn) or "")
        if objection and turn.previous:
            title = "The user objects to a reply"
            reason = f"the user objects to this reply: {objection}"
            yield Signal("objection", title, turn.previous.step, reason, 0.4, "behaviour")


def user_turns(transcript: Transcript) -> Iterator[Signal]:
    """A user can cause a failure too, by changing the request. Only turns that are steps count."""
    recording = transcript.recording
    for step in recording.records:
        said = recording.tree_or_none(step.output) if step.kind == "human" else None
        if not isinstance(said, str):
            continue
        if amendment := _found(_AMENDS, said):
            reason = f"the user changes the request: {amendment}"
            yield Signal(
                "amendment", "The user changes the request", step.number, reason, 0.3, "hint"
            )
        request = _found(_GO_AHEAD, said)
        if request and step is recording.records[-1]:
            title = "The run ends without acting on the user's go-ahead"
            reason = f"nothing follows the user's {request}"
            yield Signal("unanswered", title, step.number, reason, 0.5, "behaviour")


def giving_up(transcript: Transcript) -> Iterator[Signal]:
    for turn in transcript.turns:
        if refusal := _found(_DECLINES, turn.text):
            title = "Says that something cannot be done"
            yield Signal("give_up", title, turn.step, f"it declines: {refusal}", 0.3, "behaviour")
        for call in turn.calls:
            if tool_names.hands_off(call.name):
                title = f"Hands off with {call.name}"
                reason = "it hands the task to someone else"
                yield Signal("hand_off", title, turn.step, reason, 0.35, "behaviour")


def last_step(transcript: Transcript) -> Iterator[Signal]:
    """Gives every run that has a step at least one place to start from."""
    if transcript.turns:
        step = transcript.turns[-1].step
        yield Signal("end", "", step, "it is the model's last reply", 0.05, "hint")
    elif transcript.recording.records:
        step = transcript.recording.records[-1].number
        yield Signal("end", "", step, "it is the run's last step", 0.05, "hint")
