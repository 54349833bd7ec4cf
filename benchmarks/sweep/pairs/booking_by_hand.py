"""The flight stays booked if the hotel fails. The twin cancels what it has tried to book."""

import os

import httpx

KIND = "partial_effects"
SHOP = os.environ["SHOP_URL"]


def book(what):
    httpx.post(f"{SHOP}/{what}", json={"reference": "trip-9"}).raise_for_status()


def buggy():
    book("flights")
    book("hotels")
    return "Booked."


def fixed():
    tried = []
    try:
        for what in ("flights", "hotels"):
            tried.append(what)
            book(what)
    except httpx.HTTPError:
        for what in reversed(tried):
            httpx.delete(f"{SHOP}/{what}/trip-9")
        raise
    return "Booked."
