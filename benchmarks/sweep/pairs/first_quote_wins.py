"""Whichever thread answers first picks the carrier. The twin picks the cheapest."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed

import requests

KIND = "order_dependent"
SHOP = os.environ["SHOP_URL"]


def quote(carrier):
    response = requests.get(f"{SHOP}/quotes/{carrier}", timeout=5)
    response.raise_for_status()
    return response.json()


def quotes():
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(quote, carrier) for carrier in ("post", "courier")]
        return [future.result() for future in as_completed(futures)]


def ship(chosen):
    requests.post(f"{SHOP}/shipments", json=chosen, timeout=5).raise_for_status()
    return chosen["carrier"]


def buggy():
    return ship(quotes()[0])


def fixed():
    return ship(min(quotes(), key=lambda each: each["cents"]))
