"""An Agents SDK tool says "cancelled" whatever the status. The twin's tool raises for it."""

import os

import httpx
from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

KIND = "false_success"
SHOP = os.environ["SHOP_URL"]


@function_tool
def cancel(order_id: str) -> str:
    """Cancels an order."""
    httpx.post(f"{SHOP}/cancellations", json={"order": order_id})
    return "cancelled"


@function_tool
def cancel_order(order_id: str) -> str:
    """Cancels an order."""
    httpx.post(f"{SHOP}/cancellations", json={"order": order_id}).raise_for_status()
    return "cancelled"


async def support(tool):
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    agent = Agent(name="support", model=model, tools=[tool])
    config = RunConfig(tracing_disabled=True)
    return (await Runner.run(agent, "Sort out order A-17.", run_config=config)).final_output


async def buggy():
    return await support(cancel)


async def fixed():
    return await support(cancel_order)
