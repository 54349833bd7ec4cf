"""The whole agent runs again if the model fails, tools and all. The twin's tool sends a key."""

import os

import httpx
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def send_voucher(order_id: str) -> str:
    """Sends the customer a voucher."""
    httpx.post(f"{SHOP}/vouchers", json={"order": order_id}).raise_for_status()
    return "sent"


def send_one_voucher(order_id: str) -> str:
    """Sends the customer a voucher."""
    headers = {"Idempotency-Key": f"voucher-{order_id}"}
    httpx.post(f"{SHOP}/vouchers", json={"order": order_id}, headers=headers).raise_for_status()
    return "sent"


async def support(tool):
    provider = OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0))
    agent = Agent(OpenAIChatModel("gpt-4o-mini", provider=provider), tools=[tool])
    try:
        return (await agent.run("Order A-17 came late.")).output
    except ModelAPIError:
        return (await agent.run("Order A-17 came late.")).output


async def buggy():
    return await support(send_voucher)


async def fixed():
    return await support(send_one_voucher)
