"""A pydantic-ai tool polls until the shop answers. The twin's tool gives up."""

import asyncio
import os

import httpx
from pydantic_ai import Agent

KIND = "loop"
SHOP = os.environ["SHOP_URL"]


async def fetch(order_id):
    async with httpx.AsyncClient() as client:
        return await client.get(f"{SHOP}/orders/{order_id}")


async def wait_for_order(order_id: str) -> str:
    """Gives an order's status."""
    while True:
        response = await fetch(order_id)
        if response.is_success:
            return response.json()["status"]
        await asyncio.sleep(0.05)


async def find_order(order_id: str) -> str:
    """Gives an order's status."""
    for _ in range(4):
        response = await fetch(order_id)
        if response.is_success:
            return response.json()["status"]
        await asyncio.sleep(0.05)
    raise RuntimeError("The shop is down.")


async def support(tool):
    return (await Agent("openai-chat:gpt-4o-mini", tools=[tool]).run("Where is A-17?")).output


async def buggy():
    return await support(wait_for_order)


async def fixed():
    return await support(find_order)
