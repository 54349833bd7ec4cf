import sys

from agno.agent import Agent
from agno.models.openai import OpenAIResponses
from shop import get_policy, refund

agent = Agent(
    model=OpenAIResponses(id="gpt-4o-mini"),
    tools=[get_policy, refund],
    instructions="You handle refunds.",
)
agent.print_response(sys.argv[1], stream=True)
