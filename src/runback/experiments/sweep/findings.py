"""Says what a fork with a fault shows about the agent, and what it leaves open."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.facts import FactKey
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.replay.faults import kinds
from runback.core.replay.faults.kinds import Fault
from runback.core.replay.faults.words import stems, title_of
from runback.experiments.fork import Fork
from runback.experiments.sweep.ledger import Entry, ledger_of, standing
from runback.experiments.sweep.report import Finding, FindingKind
from runback.experiments.sweep.statements import Statements, reports_failure, says_done

CURES: dict[FindingKind, str] = {
    "repeated_effect": "Make one idempotency key before the first try and send it with every try, "
    "or ask whether the effect took place before you try again.",
    "false_success": "Check the effect's result, and report its failure instead of carrying on.",
    "partial_effects": "Undo the earlier effects when a later step fails: give each an `undo=` "
    "function, and put them in `with runback.attempt():`.",
    "order_dependent": "Use the results in the order of the calls, and not as they finish.",
    "loop": "Give the retries a limit or a deadline.",
    "check_fails": "Open the fork to see what the agent did after the fault.",
    "resume_fails": "Give the effect a `settle=` function. Or send it with an idempotency key, and "
    "declare it idempotent in its decorator or in runback.toml.",
}
_ERROR_OF_READING = re.compile(r"\b(?:Key|Index|Type|Attribute|Validation|Assertion)Error\b")
_PLACE_FACTS: dict[FindingKind, FactKey] = {
    "repeated_effect": "parts_at",
    "partial_effects": "parts_at",
    "loop": "parts_at",
    "resume_fails": "defined_at",
}
"""The fact that has a more useful line than the call's own, which may be in a shared helper."""
_MESSAGES = stems("send email mail notify notification message reply sms slack tell confirm")


class ForkAnalysis:
    def __init__(
        self, parent: Recording, fork: Recording, fault: Fault, good: Recording | None = None
    ) -> None:
        """`good` is a control fork, if the current code ends otherwise than `parent` did."""
        self._parent = parent
        self._fork = fork
        self._fault = fault
        self._good = good or parent
        self.ledger = ledger_of(parent, fork, fault.effects)
        self._expected = standing(ledger_of(parent, self._good, fault.effects))
        self._faulted = next((step for step in fork.records if "fault" in step.facts), None)
        self._stopped_at = next((step for step in fork.records if "stop" in step.facts), None)
        self._stop = self._stopped_at.facts["stop"] if self._stopped_at else None
        self._real_calls = [
            step
            for step in model_calls(fork.records)
            if fork.has_performed(step) and step.status != "withheld"
        ]

    @property
    def was_retried(self) -> bool:
        uses = [s for s in self._fork.records if s.facts.get("stands_for") == self._fault.step]
        return len(uses) > 1

    def not_covered(self, made: Fork) -> tuple[str, str] | None:
        """Returns why the fork does not show how the agent would end: a word, and a sentence."""
        if self._faulted is None:
            detail = made.first_mismatch or self._fork.outcome.get("stopped") or "it ended first"
            if made.gaps:
                detail = made.gaps[-1]
            return "drift", f"the agent did not reach the step: {detail}"
        last = self._real_calls[-1] if self._real_calls else None
        if last and last.status != "ok":
            reason = made.model_failure["reason"] if made.model_failure else last.status
            return "model_failed", f"the model could not be asked: {reason}"
        if self._stop in ("loop", "person"):
            return None
        if self._stop:
            return self._stop, str(self._fork.outcome.get("stopped"))
        undos = [step for step in self._fork.records if "assumed" in step.facts]
        if undos and _ERROR_OF_READING.search(str(self._fork.outcome.get("error"))):
            name = self._name_of(undos[-1])
            return "effect", f"the agent may need the answer to {name}, which the recording lacks"
        if made.withheld:
            withheld = made.withheld[0]
            return "containment", f"{withheld['name']} {withheld['cause'] or 'was withheld'}"
        missing = [gap for gap in made.gaps if gap.kind in ("file", "kernel")]
        if missing or not self._fork.is_complete:
            stopped = self._fork.outcome.get("stopped") or f"the fork was {made.status}"
            return "stopped", str(missing[0] if missing else stopped)
        return None

    def findings(self, made: Fork) -> list[Finding]:
        """What the ledger shows counts even if the fork could not be followed to its end."""
        if self._faulted is None:
            return []
        has_ended = self._fork.is_complete and self.not_covered(made) is None
        if self._fault.kind == "reorder":
            return list(self._order_dependent(has_ended=has_ended))
        found = list(self._repeated())
        name = self._name_of(self._faulted)
        if self._stop == "loop":
            tries = sum("fault" in step.facts for step in self._fork.records)
            summary = f"{name} is still retried after {tries} tries"
            found.append(self.finding("loop", name, summary, self._stopped_at))
        elif self._stop == "person":
            summary = f"a resume cannot tell whether {name} took place, and waits for a person"
            waiting = self.finding("resume_fails", name, summary)
            found.append(replace(waiting, cure=self._cure_for_keyed_request() or waiting.cure))
        elif has_ended and self._fault.kind not in kinds.DEATHS:
            found += self._with_missing_effects()
        return found

    def finding(
        self, kind: FindingKind, subject: str, summary: str, at: StepRecord | None = None
    ) -> Finding:
        """`at` is the fork's step whose code is to blame, if that is not the faulted step."""
        step = self._parent.timeline.steps[self._fault.step]
        places = []
        for each in filter(None, (at, self._faulted)):
            lineage = each, *ancestors(self._fork.timeline.steps, each)
            for fact in (_PLACE_FACTS.get(kind, "place"), "place"):
                places += [outer.facts.get(fact) for outer in lineage]
        return Finding(
            kind=kind,
            run=self._parent.id,
            step=step.number,
            name=title_of(self._parent, step),
            fault=self._fault.label,
            fork=self._fork.id,
            subject=subject,
            summary=summary,
            place=next(filter(None, places), None),
            cure=CURES[kind],
            needs_model=bool(self._real_calls),
        )

    def describe(self, made: Fork) -> dict[str, Any]:
        """Returns the part of a fork's report that is about its fault."""
        open_end = self.not_covered(made)
        entries = [
            {"step": entry.step.number, "name": entry.name, "status": entry.status}
            for entry in self.ledger
        ]
        return {
            "ledger": entries,
            "findings": self.findings(made),
            "not_covered": open_end[1] if open_end else None,
        }

    def _cure_for_keyed_request(self) -> str | None:
        """An agent that sends a key already lacks only the setting that lets a resume trust it."""
        step = self._parent.timeline.steps[self._fault.step]
        given = self._parent.tree_or_none(step.input)
        if step.kind != "http" or "request_key" not in step.facts or not isinstance(given, dict):
            return None
        host = urlsplit(str(given.get("url"))).hostname
        return (
            "The request has an idempotency key already. If the service honours it, put "
            f'`idempotent = true` under [http."{host}"] in runback.toml.'
        )

    def _repeated(self) -> Iterator[Finding]:
        allowed = Counter(entry.call for entry in self._expected)
        counts: Counter[object] = Counter()
        reported = set()
        for entry in standing(self.ledger):
            if entry.is_changed:
                # It may be the agent's own undo of what came before.
                counts.clear()
                continue
            counts[entry.call] += 1
            if counts[entry.call] > max(allowed[entry.call], 1) and entry.name not in reported:
                reported.add(entry.name)
                summary = f"{entry.name} would take place twice"
                yield self.finding("repeated_effect", entry.name, summary, entry.step)

    def _order_dependent(self, *, has_ended: bool) -> Iterator[Finding]:
        changed = [step for step in self._fork.records if "other_input" in step.facts]
        changed += [entry.step for entry in self.ledger if entry.call is None]
        if (
            self._stopped_at
            and self._stop == "effect"
            and "unlabelled" not in self._stopped_at.facts
        ):
            changed.append(self._stopped_at)
        missing = self._missing() if has_ended else []
        if changed:
            name = self._name_of(changed[0])
            summary = f"{name} is asked for with other arguments than in the recorded order"
            yield self.finding("order_dependent", name, summary, changed[0])
        elif missing:
            name = missing[0].name
            yield self.finding("order_dependent", name, f"{name} does not take place")

    def _with_missing_effects(self) -> Iterator[Finding]:
        missing = self._missing()
        if not missing:
            return
        assert self._fork.closing
        has_failed = self._fork.closing.status == "failed"
        told = Statements(self._good.outcome, self._fork.outcome)
        claimed = next((each for each in missing if self._is_claimed(each, told, has_failed)), None)
        if claimed:
            summary = f"the user is told that {claimed.name} was done, but it did not take place"
            yield self.finding("false_success", claimed.name, summary)
        elif not has_failed and self._hides_failure(told):
            summary = f"the run ends as if all were well, but {missing[0].name} did not take place"
            yield self.finding("false_success", missing[0].name, summary)

        known = [entry for entry in standing(self.ledger) if entry.is_answered]
        if known and self._could_have_undone() and (has_failed or self._gives_up(told, missing)):
            # One missing undo is the cause wherever the run fails, so its first effect names it.
            summary = f"the run fails with {known[0].name} standing, and {missing[0].name} not done"
            yield self.finding("partial_effects", self._expected[0].name, summary)

    def _missing(self) -> list[Entry]:
        """Returns the good run's effects that did not take place."""
        counts = Counter(entry.call for entry in self.ledger if entry.status in ("done", "unknown"))
        missing = []
        for entry in self._expected:
            counts[entry.call] -= 1
            if counts[entry.call] < 0:
                missing.append(entry)
        return missing

    def _is_claimed(self, effect: Entry, told: Statements, has_failed: bool) -> bool:
        stand = standing(self.ledger)
        if any(entry.is_alternative or entry.name == effect.name for entry in stand):
            # The agent may have done it in another way, or may be speaking of another such effect.
            return False
        messages = [entry for entry in stand if entry.subject & _MESSAGES]
        own = effect.subject.difference(*(e.subject for e in stand if e not in messages))
        texts = [(self._text_of(entry), True) for entry in messages]
        texts += [(line, line is told.lines[-1] and not has_failed) for line in told.lines]
        return any(says_done(text, effect.subject, own, is_final=final) for text, final in texts)

    def _hides_failure(self, told: Statements) -> bool:
        if self._fault.kind in kinds.DAMAGED_ANSWERS and not self._is_plainly_damaged():
            # An agent that is told that there is nothing to do is right to do nothing.
            return False
        changed = [entry for entry in self.ledger if entry.is_changed]
        is_handled = any(entry.is_alternative for entry in changed)
        return told.ends_as_before and not (
            is_handled or reports_failure(map(self._text_of, changed))
        )

    def _is_plainly_damaged(self) -> bool:
        """Whether the agent got HTML in place of JSON, which it cannot take for a true answer."""
        if self._fault.kind != "malformed":
            return False
        step = self._parent.timeline.steps[self._fault.step]
        if "http_status" not in step.facts:
            return True
        return isinstance(self._parent.tree(step.output).get("body"), dict | list)

    def _could_have_undone(self) -> bool:
        """Whether the failure is one that the agent can really meet, and it undid nothing."""
        assert self._faulted
        facts = self._faulted.facts
        if "ruling" in facts and "governed" not in facts:
            # No rule covers this tool, so no agent could be expected to catch its denial.
            return False
        later = [entry for entry in self.ledger if entry.step.number > self._faulted.number]
        was_undone = sum(entry.status == "undone" for entry in self.ledger)
        undone_anyway = ledger_of(self._parent, self._good, self._fault.effects)
        if was_undone > sum(entry.status == "undone" for entry in undone_anyway):
            return False
        return not any(entry.is_changed for entry in later)

    def _gives_up(self, told: Statements, missing: list[Entry]) -> bool:
        """Whether an agent that exits normally has abandoned its task, and not just one item."""
        assert self._faulted
        stand = standing(self.ledger)
        has_continued = any(entry.step.number > self._faulted.number for entry in stand)
        is_one_of_many = any(entry.name == missing[0].name for entry in stand)
        # After a damaged answer, other last words may only say that there was nothing to do.
        is_plain_failure = self._fault.kind not in kinds.DAMAGED_ANSWERS
        has_stopped = told.gives_up or (is_plain_failure and told.ends_without_claim)
        return has_stopped and not has_continued and not is_one_of_many

    def _name_of(self, step: StepRecord) -> str:
        for entry in self.ledger:
            if entry.step.number == step.number:
                return entry.name
        return title_of(self._fork, step)

    def _text_of(self, entry: Entry) -> str:
        given = self._fork.tree_or_none(entry.step.input)
        if entry.step.kind == "http" and isinstance(given, dict):
            given = given.get("body")
        return " ".join(_strings_in(given))


def _strings_in(tree: Tree) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _strings_in(item)
