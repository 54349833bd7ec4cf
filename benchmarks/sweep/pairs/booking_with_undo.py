"""Stock stays reserved if the charge fails. The twin undoes the block with `attempt`."""

import os

import httpx

import runback

KIND = "partial_effects"
SHOP = os.environ["SHOP_URL"]


def post(path, **fields):
    headers = {"Idempotency-Key": runback.current().key}
    return httpx.post(SHOP + path, json=fields, headers=headers).raise_for_status().json()


def cancel(call):
    post("/cancellations", of=call.key)


@runback.effect(undo=cancel, idempotent=True)
def reserve(item):
    return post("/reservations", item=item)


@runback.effect(undo=cancel, idempotent=True)
def charge(cents):
    return post("/charges", cents=cents)


def buggy():
    reserve("lamp")
    charge(4000)
    return "Ordered."


def fixed():
    with runback.attempt():
        reserve("lamp")
        charge(4000)
    return "Ordered."
