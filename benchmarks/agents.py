"""One support agent, written with the OpenAI SDK and with LangGraph, for the timing of forks.

It asks a stand-in model three times, and calls a tool after each of the first two answers.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import runback
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.demo import stand_in
from runback.store import open_store
from runback.store.reader import load

_OPENAI = """
import json
import openai, runback

@runback.step
def look_up(name, arguments):
    return {"orders": ["O-1"]}

client = openai.OpenAI()

def answer(question):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
    for turn in range(3):
        reply = client.chat.completions.create(model="stand-in", messages=messages)
        messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        for call in reply.choices[0].message.tool_calls if turn < 2 else ():
            result = json.dumps(look_up(call.function.name, call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
"""

_LANGGRAPH = '''
import runback
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

@tool
def find_customer(customer_id: str) -> dict:
    """Looks up a customer."""
    return {"id": customer_id}

@tool
def list_orders(customer_id: str) -> dict:
    """Lists a customer's orders."""
    return {"orders": ["O-1"]}

tools = [find_customer, list_orders]
model = ChatOpenAI(model="stand-in").bind_tools(tools)
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode(tools))
graph.add_edge(START, "model").add_edge("tools", "model")
graph.add_conditional_edges("model", lambda state: "tools" if len(state["messages"]) < 7 else END)
app = graph.compile(checkpointer=InMemorySaver())

def answer(question):
    messages = [("system", "Help."), ("user", question)]
    app.invoke({"messages": messages}, {"configurable": {"thread_id": question}})
'''

_MAIN = """
import sys

@runback.agent
def support(question):
    answer(question)

if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        support(f"I am C-{number}.")
"""

SOURCES = {"OpenAI SDK": _OPENAI + _MAIN, "LangGraph": _LANGGRAPH + _MAIN}


@contextmanager
def recorded(framework: str, count: int) -> Iterator[tuple[str, list[Recording]]]:
    """Records different runs in a temporary project, and yields its store and those runs."""
    os.environ.update(OPENAI_BASE_URL=stand_in.start(), OPENAI_API_KEY="none", NO_PROXY="*")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("agent.py").write_text(SOURCES[framework])
        store = os.path.join(folder, "store")
        command = [sys.executable, "agent.py", str(count)]
        subprocess.run(command, env=os.environ | {"RUNBACK_STORE": store}, check=True)
        runs = runback.Journal(store).runs(limit=count)
        yield store, [load(open_store(store), run.id) for run in runs]


def other_orders(recording: Recording) -> Change:
    """Gives the second tool call another result, so that the last model call is made live."""
    tools = [step for step in recording.records if step.kind == "tool"]
    return Change(at=tools[1].number, result=b'{"orders":["O-2"]}')
