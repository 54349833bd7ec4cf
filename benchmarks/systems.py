"""The same agent under each system. Every measurement gets a process of its own.

An agent stops when a tool answers `STOP`, so that a fork's time is that of getting to its position.
"""

from __future__ import annotations

import gc
import json
import operator
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypedDict

from benchmarks import load as loads
from benchmarks.load import Load, Message
from benchmarks.timing import timed

STOP: Message = {"role": "tool", "tool_call_id": "", "content": "stop"}

Figures = dict[str, float]


def converse(load: Load, shape: str, model: Callable[..., Any], tool: Callable[..., Any]) -> int:
    messages, send = list(load.opening), loads.SHAPES[shape]
    for turn in range(len(load.model)):
        messages.append(model(send(messages, turn), turn))
        messages.append(tool(messages[-1]["tool_calls"][0]["function"], turn))
        if messages[-1] == STOP:
            break
    return len(messages)


def disk_bytes(file: Path) -> int:
    """Once its log is folded in, as it is when the last process leaves."""
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return file.stat().st_size


def bare(load: Load, shape: str, folder: Path) -> Figures:
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t(x)"
        )
        rows = [(bytes(500),)] * load.steps
        return {"step": timed(database.executemany, "INSERT INTO t VALUES (?)", rows) / load.steps}


def agent_for(load: Load, shape: str, *, effects: bool = False) -> Any:
    import runback

    model = runback.step(kind="model", name="model")(lambda messages, turn: load.model[turn])
    tool = (runback.effect if effects else runback.step)(name="tool")(
        lambda _, turn: load.tool[turn]
    )
    return runback.agent(lambda: converse(load, shape, model, tool))


def ours(load: Load, shape: str, folder: Path, *, effects: bool = False) -> Figures:
    from runback import Journal

    agent, journal = agent_for(load, shape, effects=effects), Journal(folder)
    # As with the peers, setting the store up is not timed.
    empty = agent_for(load.first(0), shape)
    empty.with_options(id="empty", store=folder)()
    figures = {"empty": float(disk_bytes(folder / "journal.db"))}
    figures |= {"step": timed(agent.with_options(id="r", store=folder)) / load.steps}
    figures["disk"] = disk_bytes(folder / "journal.db")
    # Nor is installing the guards, which the first replay in a process does.
    journal.replay("empty", agent=empty).require_match()
    gc.collect()
    figures["back"] = timed(lambda: journal.replay("r", agent=agent).require_match())
    # A run is indexed when it is first searched.
    journal.listing(search="refund")
    figures["index"] = disk_bytes(folder / "journal.db") - figures["disk"]
    return figures


def _extended(messages: list[Message], writes: Sequence[list[Message]]) -> list[Message]:
    return [*messages, *(message for write in writes for message in write)]


def langgraph(load: Load, shape: str, folder: Path, *, delta: bool = False) -> Figures:
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    channel = DeltaChannel(_extended) if delta else operator.add
    graph = StateGraph(TypedDict("State", {"messages": Annotated[list, channel]}))

    def turn(state: Any) -> int:
        return (len(state["messages"]) - len(load.opening)) // 2

    def following(state: Any) -> str:
        # A DeltaChannel turns a dict into a message object.
        is_stopped = dict(state["messages"][-1])["content"] == STOP["content"]
        return END if is_stopped or turn(state) == len(load.model) else "model"

    graph.add_node("model", lambda state: {"messages": [load.model[turn(state)]]})
    graph.add_node("tool", lambda state: {"messages": [load.tool[turn(state)]]})
    graph.add_edge(START, "model").add_edge("model", "tool").add_conditional_edges(
        "tool", following
    )
    with SqliteSaver.from_conn_string(str(folder / "graph.db")) as saver:
        saver.setup()
        app = graph.compile(checkpointer=saver)
        config: Any = {"configurable": {"thread_id": "r"}, "recursion_limit": load.steps + 10}
        run = partial(app.invoke, durability="sync")
        figures = {"step": timed(run, {"messages": load.opening}, config) / load.steps}
        figures["disk"] = disk_bytes(folder / "graph.db")
        figures["back"] = timed(app.get_state, config)
        middle = next(app.get_state_history(config, filter={"step": load.steps // 4 * 2 - 1}))
        edit = partial(app.update_state, middle.config, {"messages": [STOP]}, as_node="tool")
        figures["fork"] = timed(lambda: run(None, edit()))
    return figures


def dbos(load: Load, shape: str, folder: Path) -> Figures:
    from dbos import DBOS, SetWorkflowID

    with closing(sqlite3.connect(file := folder / "dbos.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
    config: Any = {
        "name": "bench",
        "system_database_url": f"sqlite:///{file}",
        "log_level": "ERROR",
    }
    DBOS(config=config | {"enable_otlp": False})
    times: list[float] = []
    model = DBOS.step(name="model")(lambda messages, turn: load.model[turn])
    tool = DBOS.step(name="tool")(lambda call, turn: STOP if times else load.tool[turn])

    @DBOS.workflow()
    def agent() -> None:
        times.append(timed(converse, load, shape, model, tool))

    def again(step: int) -> tuple[float, float]:
        """Copying the steps, and the workflow's own time. The wait in its queue is left out."""
        start = time.perf_counter()
        handle = DBOS.fork_workflow("r", step)
        copying = (time.perf_counter() - start) * 1000
        handle.get_result()
        return copying, times[-1]

    DBOS.launch()
    with SetWorkflowID("r"):
        figures = {"step": timed(agent) / load.steps}
    figures["disk"] = disk_bytes(file)
    gc.collect()
    figures["back"] = again(load.steps + 1)[1]
    figures["fork"] = sum(again(load.steps // 4 * 2))
    DBOS.destroy()
    return figures


def vcrpy(load: Load, shape: str, folder: Path) -> Figures:
    """It sees only the model's calls, so a step is one of those, less the same call unrecorded."""
    import httpx
    import vcr

    from benchmarks.loopback import model_server

    with model_server(load) as url:

        def run() -> None:
            with httpx.Client(trust_env=False) as client:

                def model(messages: list[Message], turn: int) -> Any:
                    answer = client.post(f"{url}/chat/completions", json=messages)
                    return answer.json()["choices"][0]["message"]

                converse(load, shape, model, lambda call, turn: load.tool[turn])

        taped = vcr.use_cassette(str(file := folder / "cassette.yaml"))(run)
        unrecorded = min(timed(run), timed(run))
        step = (timed(taped) - unrecorded) / len(load.model)
    return {"step": step, "disk": file.stat().st_size, "back": timed(taped)}


SYSTEMS: dict[str, Callable[[Load, str, Path], Figures]] = {
    "Runback": ours,
    "Runback, tools as effects": partial(ours, effects=True),
    "LangGraph": langgraph,
    "LangGraph, DeltaChannel": partial(langgraph, delta=True),
    "DBOS, WAL": dbos,
    "vcrpy": vcrpy,
    "bare SQLite commit": bare,
}

if __name__ == "__main__":
    system, shape, turns, file = sys.argv[1:]
    with tempfile.TemporaryDirectory() as place:
        print(json.dumps(SYSTEMS[system](loads.given(file, int(turns)), shape, Path(place))))
