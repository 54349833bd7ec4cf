"""A DSPy ReAct agent. It does not import Runback.

runback record -- python examples/dspy_agent.py
"""

import os

import dspy


def find_order(order_id: str) -> dict:
    """Looks an order up."""
    with open("lookups.log", "a") as log:
        print(order_id, file=log)
    return {"status": "shipped"}


dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", api_base=os.environ.get("OPENAI_BASE_URL")))
agent = dspy.ReAct("question -> answer", tools=[find_order])
print(agent(question="Where is order A-17?").answer)
