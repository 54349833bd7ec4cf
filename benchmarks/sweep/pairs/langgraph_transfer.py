"""A graph debits one account and may fail to credit the other. The twin reverses the transfer."""

import os
from typing import TypedDict

import httpx
from langgraph.graph import START, StateGraph

KIND = "partial_effects"
SHOP = os.environ["SHOP_URL"]


class Transfer(TypedDict):
    reference: str


def debit(transfer: Transfer):
    httpx.post(f"{SHOP}/debits", json=transfer).raise_for_status()


def credit(transfer: Transfer):
    httpx.post(f"{SHOP}/credits", json=transfer).raise_for_status()


graph = StateGraph(Transfer).add_sequence([debit, credit]).add_edge(START, "debit").compile()


def buggy():
    return graph.invoke({"reference": "T-3"})


def fixed():
    try:
        return graph.invoke({"reference": "T-3"})
    except httpx.HTTPError:
        httpx.post(f"{SHOP}/reversals", json={"reference": "T-3"}).raise_for_status()
        raise
