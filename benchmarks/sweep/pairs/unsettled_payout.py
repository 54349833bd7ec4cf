"""After a crash, nothing can tell whether a payout was made. The twin sends a key."""

import os

import requests

import runback

KIND = "resume_fails"
SHOP = os.environ["SHOP_URL"]


def post_payout(name, headers):
    response = requests.post(f"{SHOP}/payouts", json={"to": name}, headers=headers, timeout=5)
    response.raise_for_status()
    return response.json()["id"]


@runback.effect
def pay(name):
    return post_payout(name, {})


@runback.effect(idempotent=True)
def pay_once(name):
    return post_payout(name, {"Idempotency-Key": runback.current().key})


def buggy():
    return [pay(name) for name in ("ann", "bob")]


def fixed():
    return [pay_once(name) for name in ("ann", "bob")]
