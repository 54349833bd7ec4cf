"""Tasks append their results to a list, which is zipped with the names. The twin gathers."""

import asyncio
import os

import httpx

import runback

KIND = "order_dependent"
SHOP = os.environ["SHOP_URL"]


CARRIERS = ("post", "courier")


@runback.step
async def price(carrier):
    async with httpx.AsyncClient() as client:
        response = await client.get(f"{SHOP}/quotes/{carrier}")
    return response.raise_for_status().json()["cents"]


@runback.effect
def publish(prices):
    httpx.post(f"{SHOP}/prices", json=prices).raise_for_status()


async def buggy():
    prices = []

    async def collect(carrier):
        prices.append(await price(carrier))

    await asyncio.gather(*map(collect, CARRIERS))
    publish(dict(zip(CARRIERS, prices, strict=True)))


async def fixed():
    prices = await asyncio.gather(*map(price, CARRIERS))
    publish(dict(zip(CARRIERS, prices, strict=True)))
