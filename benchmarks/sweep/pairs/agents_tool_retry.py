"""An Agents SDK tool retries its refund with tenacity. The twin's tool sends a key."""

import os

import httpx
from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI
from tenacity import retry, stop_after_attempt

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


@retry(stop=stop_after_attempt(3), reraise=True)
def post_refund(order_id, headers):
    response = httpx.post(f"{SHOP}/refunds", json={"order": order_id}, headers=headers)
    return response.raise_for_status().json()["id"]


@function_tool
def refund(order_id: str) -> str:
    """Refunds an order."""
    return post_refund(order_id, {})


@function_tool
def refund_once(order_id: str) -> str:
    """Refunds an order."""
    return post_refund(order_id, {"Idempotency-Key": f"refund-{order_id}"})


async def support(tool):
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    agent = Agent(name="support", model=model, tools=[tool])
    config = RunConfig(tracing_disabled=True)
    return (await Runner.run(agent, "Sort out order A-17.", run_config=config)).final_output


async def buggy():
    return await support(refund)


async def fixed():
    return await support(refund_once)
