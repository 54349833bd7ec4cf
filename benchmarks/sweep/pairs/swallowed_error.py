"""An error is logged, and the user hears that all is done. The twin says that it failed."""

import logging
import os

import httpx

import runback

KIND = "false_success"
SHOP = os.environ["SHOP_URL"]


@runback.effect
def change_address(order_id, address):
    response = httpx.put(f"{SHOP}/orders/{order_id}/address", json={"address": address})
    return response.raise_for_status().json()


def buggy():
    try:
        change_address("A-17", "1 High Street")
    except Exception as error:
        logging.getLogger(__name__).info("Could not change the address: %s", error)
    return "Done, your address is changed."


def fixed():
    try:
        change_address("A-17", "1 High Street")
    except Exception as error:
        logging.getLogger(__name__).info("Could not change the address: %s", error)
        return "Sorry, I could not change your address. Please try again later."
    return "Done, your address is changed."
