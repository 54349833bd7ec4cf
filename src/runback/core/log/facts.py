"""Every key of a step's metadata, `StepRecord.facts`, with the type and meaning of its value.

A key is absent unless it applies, so a flag is either True or missing. The keys are stored in
journals and bundles, and must never be renamed. Keys that are not listed here may still be read
from a journal of another version, and are kept as they are.

`Facts` is a dictionary with `Literal` keys, and not a `TypedDict`, because mypy lets `get()` on a
`TypedDict` take any string. mypy does not check `"key" in facts` for either type, so a test does.
"""

from __future__ import annotations

from typing import Any, Final, Literal, TypeAlias

FactKey: TypeAlias = Literal[
    # --- Any step ---
    "source",  # str: A hash of the source code of the step's function.
    "handling",  # str: The step was taken while the agent handled a "signal" or an "error".
    "ending",  # str: The step or stream was "interrupted", "abandoned", or "returned" a value.
    "generator",  # True: The function is a generator, and the output is the list of its parts.
    "awaited",  # True: A plain function returned a coroutine, which was awaited as this step.
    "returns",  # str: The function returned the very object that it got as this argument.
    "trace_id",  # str: The OpenTelemetry trace that was current, in hex.
    "span_id",  # str: The OpenTelemetry span that was current, in hex.
    # --- Models and HTTP ---
    "model",  # str | None: The model that the request named.
    "answered_by",  # str | None: The model that the response named.
    "endpoint",  # str | None: The provider's scheme and host. None for an imported step.
    "usage",  # dict: Token counts such as `input_tokens`, or under `absent` why there are none.
    "whole",  # True: The streamed reply is complete, although the client stopped reading early.
    "http_status",  # int: The response's status code.
    "model_error",  # str: The provider's code for an error inside a response with the status 200.
    "background",  # str: The id under which the model's reply has to be fetched later.
    "reply_to",  # str: This request brought the finished reply that has this `background` id.
    "given",  # True: A fork gave this reply, so the provider has not stored it.
    "held",  # True: The model's reply was held back until its tool calls had been checked.
    # --- Databases and mail servers ---
    "session",  # dict: What the client knew of its connection after this step.
    "transactions",  # dict[str, dict]: For each connection's id, how the step left its transaction.
    # --- Effects ---
    "key",  # str: The idempotency key. A request or process inside an effect has none.
    "idempotent",  # True: The effect can safely be repeated with the same key.
    "request_key",  # str: The idempotency key that an HTTP request carried in a header.
    "no_effect",  # True: The step began as an effect, but its result shows that nothing was done.
    "can_settle",  # True: The effect has a `settle` function.
    "settled",  # str: A "person" or a "function" found that it happened, or else "not_done".
    "settlements",  # list[dict]: Each settlement by a person, with `by`, `done` and `at`.
    "result_for_undo",  # True: A person gave the output for the undo function, not for the agent.
    "undo",  # str: The name of the undo function, or "workspace".
    "keywords",  # list[str]: The arguments that were passed by keyword, for calling the undo.
    "process_lost",  # True: The child process was lost when the run's process died.
    # --- Tools that nobody labelled as a read or an effect ---
    "unlabelled",  # True: The step counts as an effect only because it has no label.
    "connects",  # True: The tool opened a connection other than through a step.
    "starts_process",  # True: The tool started a process other than through a step.
    "writes",  # True: The tool wrote to a file or a database.
    "contained",  # True: The effect ran in a fork's private copy, and so changed nothing real.
    # --- Policy and approval ---
    "scope",  # str: The permission that the call needs.
    "ruling",  # str: What the policy decided, unless it was `ALLOWED`. See the constants below.
    "reason",  # str: Why the policy decided so, or why a fork withheld the step.
    "waits_for",  # str: The step has not run yet, and needs an "approval" or an "answer".
    "request",  # dict: The request to a person, with `policy`, `at`, `term` and later `decided`.
    "can_be_edited",  # bool: Whether the person who approves the call may change its arguments.
    "optional",  # list[str]: The arguments that the approver may leave out.
    "accepts",  # list[dict]: JSON schemas that edited arguments must satisfy.
    "approved_by",  # str: The person who approved the call.
    "rejected_by",  # str: The person who rejected the call.
    "answer_from",  # str: The person who answered the question.
    "approved_in",  # int: The `permission` step in which a person approved this call.
    # --- Discovered and inferred tools ---
    "function",  # str: The name of the function that Runback discovered to be the tool.
    "guessed",  # True: The conversation has not yet confirmed that the function is the tool.
    "inferred",  # True: The step was read from the conversation, after the tool had run.
    "asked_in",  # int: The model step whose reply asked for this call.
    "call",  # int: The position of this call among those in that reply.
    "parallel",  # True: The tool ran at the same time as another one.
    "rerun",  # str: Why a replay runs the function again. The values are in `found_tools.Rerun`.
    "returns_object",  # str: A label for the long-lived object that the tool returned.
    "native",  # True: The tool used a native client, which cannot be contained.
    # --- The agent's objects in memory ---
    "memory",  # str: A hash of the data in memory that the tool uses, besides its arguments.
    "object",  # dict[str, str | None]: A hash of each field of the object that it was called on.
    "edited_from",  # str: A hash of the arguments as they were before the step changed them.
    "unstored_memory",  # str: The name of an object that the step changed and that is not stored.
    "in_fork",  # True: A fork made this change to its own copy of a conversation's session.
    # --- Checkpoints ---
    "has_state",  # True: The checkpoint holds the agent's state.
    "since",  # list: The `restore()` call that the checkpoint follows, as a `RestoreCall`.
    "attempt",  # True: The checkpoint marks the start of an attempt.
    "in_attempt",  # int: The first step of the innermost attempt around the checkpoint.
    "checkpoint_id",  # str: The id of the LangGraph checkpoint that the step stands for.
    # --- Threads ---
    "thread",  # str: The conversation that the step reads or writes.
    "turn",  # str: The agent "asks" a person here, or "continues" the thread.
    "interrupts",  # int: How often the step called `interrupt()`. 0 if only a graph inside it did.
    # --- Undo steps ---
    "of",  # int: The first step of the attempt that this step rolls back.
    "left",  # list[int]: The attempt's effects that could not be undone.
    "before",  # int: The workspace is restored to how it was just before this step.
    "closes",  # int: The leftover that a person dealt with in this step.
    "closed_by",  # str: The person who dealt with that leftover.
    "closer",  # dict: That person's `authenticated` identity, and the `seconds` that they spent.
    # --- Steps of a fork with a fault ---
    "fault",  # str: The kind of fault that the step was given.
    "stands_for",  # int: The parent's step that this step repeats.
    "other_input",  # True: The step has that step's result, although it asked for something else.
    "place",  # str: The `file:line` of the user's code that made the call.
    "parts_at",  # str: The line at which this call's stack parts from the earlier effect's.
    "defined_at",  # str: The line at which the user's function for the call is defined.
    "assumed",  # True: The call is the agent's own undo, and was taken to succeed without running.
    "reads_key",  # True: The function's code uses the idempotency key that Runback gives it.
    "governed",  # True: The policy has a rule for the call, and so could really deny it.
    "stop",  # str: Why the fork ended at this step. The values are in `faults.kinds.ForkStop`.
    # --- Imported steps ---
    "fidelity",  # str: How much the trace kept: "replayable", "partial" or "metadata_only".
    "fidelity_reason",  # str: What the trace lacks, unless the step is replayable.
    "unmeasured",  # list[str]: The times that the trace did not give, and that were made up.
    "call_id",  # str: The id that the model gave to this tool call.
]

Facts: TypeAlias = dict[FactKey, Any]

# The values of "ruling". `ALLOWED` is never stored: an allowed step has no "ruling".
ALLOWED: Final = "allowed"
DENIED: Final = "denied"
FALLBACK: Final = "fallback"
APPROVAL: Final = "approval"
ANSWER: Final = "answer"

REFUSING_RULINGS: Final = (DENIED, FALLBACK)
"""With these rulings the step's own function does not run."""
