"""A plain tool says "sent" whatever happened. The twin's tool tells the model of the error."""

import contextlib
import os

import requests

from benchmarks.sweep.tool_loop import converse, schema

KIND = "false_success"
SHOP = os.environ["SHOP_URL"]


def post_message(text):
    requests.post(f"{SHOP}/messages", json={"text": text}, timeout=5).raise_for_status()


def notify(text):
    with contextlib.suppress(requests.RequestException):
        post_message(text)
    return "sent"


def notify_customer(text):
    try:
        post_message(text)
    except requests.RequestException as error:
        return f"Error: {error}"
    return "sent"


def buggy():
    return converse([schema("notify", text="string")], lambda _, given: notify(**given))


def fixed():
    tools = [schema("notify_customer", text="string")]
    return converse(tools, lambda _, given: notify_customer(**given))
