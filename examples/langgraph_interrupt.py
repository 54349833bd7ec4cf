"""A LangGraph agent whose tool asks a person. Set OPENAI_API_KEY, and OPENAI_BASE_URL if needed.

With no answer on its command line, it ends at the question:

runback record -- python examples/langgraph_interrupt.py
runback inbox
runback record -- python examples/langgraph_interrupt.py yes
runback fork last --at answer --result '"no"'
"""

import sys

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt


@tool
def refund(order_id: str) -> str:
    """Refunds an order, if a person agrees."""
    if interrupt(f"Refund {order_id}?") != "yes":
        return "declined"
    with open("refunds.log", "a") as log:
        print(order_id, file=log)
    return "refunded"


agent = create_agent(ChatOpenAI(model="gpt-4o-mini"), [refund], checkpointer=InMemorySaver())

if __name__ == "__main__":
    thread = {"configurable": {"thread_id": "ticket-1"}}
    state = agent.invoke({"messages": ["Refund order A-17."]}, thread)
    for question in state.get("__interrupt__", ()):
        print(question.value)
        if sys.argv[1:]:
            state = agent.invoke(Command(resume={question.id: sys.argv[1]}), thread)
            print(state["messages"][-1].text)
