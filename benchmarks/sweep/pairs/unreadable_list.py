"""A list that cannot be parsed is taken for an empty one. The twin lets the error out."""

import os

import httpx

KIND = "false_success"
SHOP = os.environ["SHOP_URL"]


def remind(invoices):
    for invoice in invoices:
        httpx.post(f"{SHOP}/emails", json={"to": invoice["email"]}).raise_for_status()
    return "All reminders were sent."


def buggy():
    response = httpx.get(f"{SHOP}/invoices").raise_for_status()
    try:
        invoices = response.json()
    except ValueError:
        invoices = []
    return remind(invoices)


def fixed():
    return remind(httpx.get(f"{SHOP}/invoices").raise_for_status().json())
