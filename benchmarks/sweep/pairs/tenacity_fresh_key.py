"""Each of tenacity's attempts makes a new idempotency key. The twin makes one beforehand."""

import os
import uuid

import httpx
from tenacity import retry, stop_after_attempt, wait_exponential

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


@retry(stop=stop_after_attempt(3), wait=wait_exponential(multiplier=0.1), reraise=True)
def transfer(cents, key=None):
    headers = {"Idempotency-Key": key or str(uuid.uuid4())}
    response = httpx.post(f"{SHOP}/transfers", json={"cents": cents}, headers=headers)
    return response.raise_for_status().json()["id"]


def buggy():
    return transfer(4000)


def fixed():
    return transfer(4000, key=str(uuid.uuid4()))
