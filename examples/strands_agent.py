"""A Strands support agent on Amazon Bedrock. It uses your AWS credentials and region.

runback record -- python examples/strands_agent.py
runback fork last --at find_order --result '{"state": "lost"}'
runback fork last --at 1 --model us.amazon.nova-pro-v1:0
"""

import sys

from strands import Agent, tool


@tool
def find_order(order_id: str) -> dict:
    """Looks up an order.

    Args:
        order_id: The id on the customer's receipt.
    """
    with open("lookups.log", "a") as log:
        print(order_id, file=log)
    return {"id": order_id, "state": "shipped"}


agent = Agent(tools=[find_order], system_prompt="You answer questions about orders.")

if __name__ == "__main__":
    agent(" ".join(sys.argv[1:]) or "Where is order A-17?")
    print()
