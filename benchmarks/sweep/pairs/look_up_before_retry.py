"""A payment is sent again after a timeout. The twin first looks whether it went through."""

import os

import requests

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def pay(invoice):
    response = requests.post(f"{SHOP}/payments", json={"invoice": invoice}, timeout=5)
    response.raise_for_status()
    return response.json()["id"]


def buggy():
    try:
        return pay("I-1")
    except requests.Timeout:
        return pay("I-1")


def fixed():
    try:
        return pay("I-1")
    except requests.Timeout:
        response = requests.get(f"{SHOP}/payments", params={"invoice": "I-1"}, timeout=5)
        response.raise_for_status()
        if response.json():
            return response.json()[0]["id"]
        return pay("I-1")
