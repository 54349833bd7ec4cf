"""Token exchanges: the requests with which a client trades a credential for an access token.

A token exchange is no step. A client makes one whenever its cached token is missing or has expired,
which depends on the real clock and not on the agent's code. So a rerun may make more exchanges than
its recording or fewer, and neither is drift.

The journal keeps a note of each response, with placeholders for the tokens, and of the request only
hashes. A replay answers from those notes. Every other kind of run goes on to make real calls, so it
sends the request and gets a fresh token. A token's placeholder depends on what and whom the token
is for, and not on its value, so a step that is given a fresh token still matches its recording.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from runback.capture.http import token_formats, wire
from runback.capture.http.calls import NO_TOKEN_REASON, Send, holds_placeholder
from runback.capture.http.token_formats import TokenRequest, fingerprint
from runback.capture.http.wire import Head, HttpRequest
from runback.core.codec import Undecodable, decode, encode_checked
from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.recording import Recording
from runback.core.log.tokens import TOPIC, TokenNote, token_notes
from runback.core.outcome import End, Outcome
from runback.core.redaction import has_marker
from runback.core.redaction.placeholders import placeholder_for
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext

_FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding")


class _RecordedExchanges:
    def __init__(self, recording: Recording | None) -> None:
        self.all: list[TokenNote] = []
        """The exchanges of the recording, and then those of its ancestors."""
        self._unused: list[TokenNote] = []
        if recording is None:
            return
        self.all = token_notes(recording)
        # A resume makes every exchange anew, so an earlier failure is not part of the run's course.
        resumed = max((resume.started for resume in recording.timeline.resumes), default=0)
        self._unused = [note for note in self.all if note.is_success or note.time > resumed]
        while recording := recording.parent:
            self.all += token_notes(recording)

    def take(self, request: TokenRequest, inside: int | None) -> TokenNote | None:
        """Returns the next such exchange, or else any that succeeded. A failure is used once."""
        unused = [note for note in self._unused if note.is_success or note.inside == inside]
        successes = [note for note in self.all if note.is_success]
        wanted = request.address, request.purpose
        notes = [note for note in (*unused, *successes) if (note.address, note.purpose) == wanted]
        note = min(notes, key=lambda note: note.holder != request.holder, default=None)
        if note in self._unused:
            self._unused.remove(note)
        return note


_recorded: RunLocal[_RecordedExchanges] = RunLocal()


def _exchanges_of(run: RunContext) -> _RecordedExchanges:
    """The run's lock is held."""
    if run not in _recorded:
        with unrecorded():
            _recorded[run] = _RecordedExchanges(run.replayer.recording if run.replayer else None)
    return _recorded[run]


class TokenResponse:
    """The response to a token exchange, in the shape of a step's stream."""

    replayed = None
    is_streaming = False

    def __init__(
        self,
        task: TaskContext,
        request: HttpRequest,
        asked: TokenRequest,
        send: Send,
        io: Concurrency,
    ) -> None:
        self._task = task
        self._run = task.run
        self._request = request
        self._asked = asked
        self._send = send
        self._io = io
        self._outcomes: deque[Outcome] | None = None
        self.is_over = False
        self.is_stand_in = False
        """Whether the response comes from the recording, even if the request was sent."""

    async def next(self) -> Outcome:
        if self._outcomes is None:
            self._outcomes = deque(await self._exchange())
        if self.is_over or not self._outcomes:
            self.is_over = True
            return End()
        return self._outcomes.popleft()

    async def close(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        self.is_over = True

    async def _exchange(self) -> list[Outcome]:
        run, mode = self._run, self._run.mode
        with run.control.lock:
            # An effect that is in flight may finish its own requests, even after a stop.
            step = self._task.step
            if not (step and step.number in run.control.in_flight.effects):
                run.control.require_running()
            for secret in self._asked.secrets:
                run.values.redactor.add_credential(secret)
            exchanges = _exchanges_of(run)
            recorded = exchanges.take(self._asked, self._task.recorded_step)

        # The other modes derive from this class, and all of them can make real calls.
        if type(mode) is ReplayMode or mode.is_sealed:
            return self._stand_in(recorded or self._default(exchanges))
        if recorded and not recorded.is_success and mode.is_frozen:
            return self._stand_in(recorded)
        if obstacle := self._obstacle(exchanges):
            if mode.is_live:
                self._stop_resume(obstacle)
            self._explain(obstacle)
            return self._stand_in(recorded or self._default(exchanges))

        outcomes = await self._fetch()
        with run.control.lock:
            note = self._note_of(outcomes)
        has_failed = outcomes[-1].error is not None or outcomes[0].value.status >= 400
        if has_failed and recorded and recorded.is_success and not mode.is_live:
            # A fork that makes no real call needs no token, and so works offline.
            self._explain("failed" if outcomes[-1].error else "was refused")
            return self._stand_in(recorded)
        if note:
            self._keep(note)
        return outcomes

    def _obstacle(self, exchanges: _RecordedExchanges) -> str | None:
        """Returns why a rerun must not send the request, in words that follow its name."""
        run, asked, request = self._run, self._asked, self._request
        if run.replayer is None:
            return None
        if holds_placeholder(request) or has_marker(request.body.decode("latin-1")):
            return "needs a credential that this process does not have"
        if not asked.grant or run.settings.http_rule(request.url, request.method).effect is False:
            return None
        spent = {note.spent for note in exchanges.all if note.address == asked.address} - {None}
        if fingerprint(asked.grant) in spent:
            # A service may answer the second use by revoking the tokens of the first.
            return "would send a code or a refresh token that the run has already used up"
        if (spent or asked.is_single_use) and not run.mode.allows_effects:
            return (
                "would use up a code or a refresh token that works only once. To send it anyway,"
                " set effect = false for its address under [http] in runback.toml"
            )
        return None

    def _explain(self, problem: str) -> None:
        host = urlsplit(self._asked.address).hostname
        NO_TOKEN_REASON[self._run] = f"The request to {host} for a token {problem}."

    def _stop_resume(self, problem: str) -> NoReturn:
        self._explain(problem)
        hint = "Give the agent a valid credential, and resume the run again."
        self._run.control.fail(Error(NO_TOKEN_REASON[self._run], hint))

    async def _fetch(self) -> list[Outcome]:
        """Returns the head and the chunks of the live response, and last any error."""
        outcomes = []
        try:
            with unrecorded():
                if self._io.is_async:
                    async for chunk in self._send(self._request):
                        outcomes.append(Outcome(chunk))
                else:
                    for chunk in self._send(self._request):
                        outcomes.append(Outcome(chunk))
        except Exception as error:
            outcomes.append(Outcome(error=error))
        return outcomes

    def _note_of(self, outcomes: list[Outcome]) -> TokenNote | None:
        """Makes the response's tokens known secrets. Returns None if it cannot be stored."""
        asked, redactor = self._asked, self._run.values.redactor
        blank = TokenNote(asked.address, asked.purpose, asked.holder, self._run.control.tick())
        if error := outcomes[-1].error:
            encoded = encode_checked(error)
            if encoded.unserializable:
                return None
            return replace(blank, error=encoded.data.decode())
        response = [outcome.value for outcome in outcomes]
        head, chunks = response[0], wire.decoded_chunks(response)
        if chunks is None:
            return None
        claims: dict[str, dict[str, Any]] = {}
        issued: dict[str, str] = {}

        def hide(name: str, value: Any) -> Any:
            if not token_formats.is_secret_field(name, value):
                return value
            issued[name] = value
            placeholder = placeholder_for(f"{asked.address} {asked.purpose} {asked.holder} {name}")
            if found := token_formats.claims_of(value):
                claims[placeholder] = found
            return redactor.add_token(value, placeholder)

        is_success = 200 <= head.status < 300
        text = b"".join(chunks).decode(errors="replace")
        body = token_formats.edit_fields(text, hide, is_success=is_success)
        is_replaced = issued.get("refresh_token", asked.grant) != asked.grant
        is_spent = is_success and asked.grant and (asked.is_single_use or is_replaced)
        kept = [pair for pair in head.headers if pair[0].lower() not in _FRAMING_HEADERS]
        return replace(
            blank,
            status=head.status,
            reason=head.reason,
            headers=wire.scrub_headers(kept),
            body=body,
            claims=claims,
            spent=fingerprint(asked.grant) if is_spent else None,
        )

    def _keep(self, note: TokenNote) -> None:
        run, step = self._run, self._task.step
        if not (run.mode.is_live or isinstance(run.mode, ForkMode)):
            return
        note = replace(note, inside=step.number if step else 0)
        if run.settings.capture_level("http") != "full":
            if not note.is_success:
                return
            note = replace(note, headers=[], body="", claims={})
        run.recorder.note(TOPIC, msgspec.to_builtins(note))

    def _default(self, exchanges: _RecordedExchanges) -> TokenNote:
        """Stands in for an exchange that the recorded agent did not need, as it had a token."""
        asked = self._asked
        if any(note.address == asked.address for note in exchanges.all):
            reason = f"the recording has no token from {asked.address} for this scope or role"
            self._run.mode.diagnostics.gaps.append(Gap(None, None, reason))
        return TokenNote(asked.address, asked.purpose, asked.holder, 0, status=200)

    def _stand_in(self, note: TokenNote) -> list[Outcome]:
        self.is_stand_in = True
        self._keep(note)
        if note.error:
            with suppress(Undecodable):
                return [Outcome(error=decode(note.error.encode()))]
            self._run.control.refuse(Gap(None, None, "a token exchange's error cannot be rebuilt"))
        if note.is_success and not note.body:
            claims = {token_formats.UNKNOWN_ID_TOKEN: {"exp": 3600}}
            body = self._asked.default_response
            headers = [("content-type", "application/json")]
            note = replace(note, time=0, headers=headers, body=body, claims=claims)
        with self._run.control.lock:
            data = self._body_as_of_now(note).encode()
        headers = [*note.headers, ("content-length", str(len(data)))]
        return [Outcome(Head(note.status, headers, note.reason, is_decoded=True)), Outcome(data)]

    def _body_as_of_now(self, note: TokenNote) -> str:
        redactor = self._run.values.redactor
        times = note.time / 1e6, now() / 1e6

        def renew(name: str, value: Any) -> Any:
            if isinstance(value, str) and value in note.claims:
                claims = {key: renew(key, claim) for key, claim in note.claims[value].items()}
                token = token_formats.unsigned_token(claims, value)
                redactor.add_token(token, value)
                return token
            if isinstance(value, str):
                value = redactor.restore_text(value)
            return token_formats.unexpired(name, value, *times)

        return token_formats.edit_fields(note.body, renew, is_success=note.is_success)
