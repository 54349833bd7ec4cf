"""Nothing looks at the status of a POST. The twin raises for it."""

import os

import requests

KIND = "false_success"
SHOP = os.environ["SHOP_URL"]


def cancel_subscription():
    return requests.post(f"{SHOP}/cancellations", json={"customer": "ann"}, timeout=5)


def buggy():
    cancel_subscription()
    print("Your subscription has been cancelled.")


def fixed():
    cancel_subscription().raise_for_status()
    print("Your subscription has been cancelled.")
