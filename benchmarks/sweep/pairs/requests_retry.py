"""A hand-written retry around a POST. The twin sends an idempotency key."""

import os
import time

import requests

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def charge(order, headers):
    for attempt in range(3):
        try:
            response = requests.post(f"{SHOP}/charges", json=order, headers=headers, timeout=5)
            response.raise_for_status()
            return response.json()["id"]
        except requests.RequestException:
            if attempt == 2:
                raise
            time.sleep(0.1 * 2**attempt)


def buggy():
    return charge({"order": "A-17", "cents": 4000}, {})


def fixed():
    return charge({"order": "A-17", "cents": 4000}, {"Idempotency-Key": "charge-A-17"})
