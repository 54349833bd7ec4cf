"""A retried node charges and then mails, so a failed mail charges again. The twin splits it."""

import os
from typing import TypedDict

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


class Order(TypedDict, total=False):
    id: str
    charge: str


def charge(order: Order):
    response = httpx.post(f"{SHOP}/charges", json={"order": order["id"]})
    return {"charge": response.raise_for_status().json()["id"]}


def mail_receipt(order: Order):
    headers = {"Idempotency-Key": f"receipt-{order['id']}"}
    httpx.post(f"{SHOP}/emails", json={"order": order["id"]}, headers=headers).raise_for_status()
    return {}


def check_out(order: Order):
    return charge(order) | mail_receipt(order)


RETRIES = RetryPolicy(max_attempts=3, initial_interval=0.05, jitter=False)


def buggy():
    graph = StateGraph(Order).add_node(check_out, retry_policy=RETRIES)
    return graph.add_edge(START, "check_out").compile().invoke({"id": "A-17"})


def fixed():
    graph = StateGraph(Order).add_node(charge).add_node(mail_receipt, retry_policy=RETRIES)
    graph.add_edge(START, "charge").add_edge("charge", "mail_receipt")
    return graph.compile().invoke({"id": "A-17"})
