"""The shop's tools. One of them has a fault."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import runback


def _number(id: str) -> int:
    return int(id.rpartition("-")[2])


@runback.step
def find_customer(customer_id: str) -> dict[str, Any]:
    """Look a customer up."""
    return {"customer_id": customer_id, "tier": "standard"}


@runback.step
def list_orders(customer_id: str) -> dict[str, Any]:
    """List a customer's orders, newest first."""
    return {"orders": [f"A-{_number(customer_id) + 965}", "A-0877"]}


@runback.step
def get_order(order_id: str) -> dict[str, Any]:
    """Get an order's item and its condition."""
    return {"item": "headphones", "opened": True}


@runback.step
def get_shipment(order_id: str) -> dict[str, Any]:
    """Get the time since an order was delivered."""
    return {"days_since_delivery": 1 + (_number(order_id) * 23 + 74) % 80}


@runback.step
def get_payment(order_id: str) -> dict[str, Any]:
    """Get what was paid for an order."""
    return {"paid_cents": 24900}


@runback.step
def list_refunds(order_id: str) -> dict[str, Any]:
    """Get what has been refunded already."""
    return {"refunded_cents": 0}


@runback.step
def get_refund_policy(item: str) -> dict[str, Any]:
    """Get the refund policy for a kind of item."""
    if os.environ.get("DEMO_CACHE") == "fresh":
        return current_refund_policy(item)
    # The fault: this is served from a cache that nobody refreshed.
    return {"full_refund_days": 90, "later_percent": 0, "status": "expired"}


def current_refund_policy(item: str) -> dict[str, Any]:
    """The repair."""
    return {"full_refund_days": 30, "later_percent": 50, "status": "current"}


def _pretend_to_refund(order_id: str, cents: int) -> dict[str, Any]:
    return {"refunded_cents": cents}


def _look_up_refund(call: Any) -> Any:
    """Tells a resume whether a refund that a crash interrupted was paid."""
    ledger = Path(os.environ.get("DEMO_LEDGER", os.devnull))
    is_paid = ledger.exists() and f"order {call.input['order_id']}\n" in ledger.read_text()
    return {"refunded_cents": call.input["cents"]} if is_paid else runback.NOT_DONE


@runback.effect(simulate=_pretend_to_refund, settle=_look_up_refund)
def refund(order_id: str, cents: int) -> dict[str, Any]:
    """Pay money back to the customer."""
    with open(os.environ.get("DEMO_LEDGER", os.devnull), "a") as ledger:
        ledger.write(f"${int(cents) / 100:.2f} for order {order_id}\n")
    return {"refunded_cents": cents}


TOOLS = (
    *(find_customer, list_orders, get_order, get_shipment, get_payment, list_refunds),
    *(get_refund_policy, refund),
)
