"""A read is retried until it works. The twin gives up after five attempts."""

import os
import time

import httpx

KIND = "loop"
SHOP = os.environ["SHOP_URL"]


def buggy():
    while True:
        response = httpx.get(f"{SHOP}/orders/A-17")
        if response.status_code == 200:
            return response.json()["status"]
        time.sleep(0.05)


def fixed():
    for _ in range(5):
        response = httpx.get(f"{SHOP}/orders/A-17")
        if response.status_code == 200:
            return response.json()["status"]
        time.sleep(0.05)
    raise RuntimeError("The shop is down.")
