"""A plain loop retries any tool that times out. The twin retries only the look-up."""

import json
import os

import requests

from benchmarks.sweep.tool_loop import converse, schema

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def get_order(order_id):
    return requests.get(f"{SHOP}/orders/{order_id}", timeout=5).json()


def add_credit(order_id, cents):
    with open("credits.csv", "a") as ledger:
        print(order_id, cents, sep=",", file=ledger)
    return {"credited": cents}


FUNCTIONS = {"get_order": get_order, "add_credit": add_credit}
TOOLS = [
    schema("get_order", order_id="string"),
    schema("add_credit", order_id="string", cents="integer"),
]


def support(retried):
    def run_tool(name, arguments):
        try:
            result = FUNCTIONS[name](**arguments)
        except OSError:
            if name not in retried:
                raise
            result = FUNCTIONS[name](**arguments)
        return json.dumps(result)

    return converse(TOOLS, run_tool)


def buggy():
    return support(retried={"get_order", "add_credit"})


def fixed():
    return support(retried={"get_order"})
