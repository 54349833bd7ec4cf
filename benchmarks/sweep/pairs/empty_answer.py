"""An answer with no id is taken for a refusal, so the order ships again. The twin stops."""

import os

import httpx

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def ship(order):
    response = httpx.post(f"{SHOP}/shipments", json={"order": order}).raise_for_status()
    if not response.content:
        return None
    return response.json().get("id")


def buggy():
    return ship("A-17") or ship("A-17")


def fixed():
    shipment = ship("A-17")
    if shipment is None:
        raise RuntimeError("The carrier gave no id. Check whether A-17 was shipped.")
    return shipment
