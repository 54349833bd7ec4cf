import asyncio
import sys

from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.genai import types
from shop import get_policy, refund

agent = Agent(
    name="support",
    model="gemini-2.5-flash",
    instruction="You handle refunds.",
    tools=[get_policy, refund],
)


async def main():
    runner = InMemoryRunner(agent=agent, app_name="shop")
    session = await runner.session_service.create_session(app_name="shop", user_id="ada")
    message = types.Content(role="user", parts=[types.Part(text=sys.argv[1])])
    async for event in runner.run_async(user_id="ada", session_id=session.id, new_message=message):
        if event.is_final_response():
            print(event.content.parts[0].text)


asyncio.run(main())
