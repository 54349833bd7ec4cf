"""A library draws a reference, which is not recorded. The twin makes it in a step."""

import os
from email.utils import make_msgid

import httpx

import runback

KIND = "resume_fails"
SHOP = os.environ["SHOP_URL"]


def new_reference():
    return make_msgid(domain="shop.example")


@runback.effect(idempotent=True)
def submit(path, reference):
    headers = {"Idempotency-Key": runback.current().key}
    response = httpx.post(SHOP + path, json={"reference": reference}, headers=headers)
    return response.raise_for_status().json()["id"]


def order(reference):
    submit("/charges", reference)
    submit("/shipments", reference)
    return "Ordered."


def buggy():
    return order(new_reference())


def fixed():
    return order(runback.step(new_reference)())
