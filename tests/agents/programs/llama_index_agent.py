import asyncio
import sys

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from shop import get_policy, refund

agent = FunctionAgent(
    tools=[get_policy, refund],
    llm=OpenAI(model="gpt-4o-mini"),
    system_prompt="You handle refunds.",
)


async def main():
    print(await agent.run(sys.argv[1]))


asyncio.run(main())
