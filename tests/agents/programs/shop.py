"""The tools of examples/plain_loop.py. `llm --functions` offers every function in this file."""

import sqlite3


def get_policy(order_id: str) -> dict:
    """Gets the refund policy for an order."""
    return {"refund_cents": 1200}


def refund(order_id: str, cents: int) -> dict:
    """Pays a refund."""
    ledger = sqlite3.connect("ledger.db")
    with ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT, cents INTEGER)")
        ledger.execute("INSERT INTO refunds VALUES (?, ?)", (order_id, cents))
    ledger.close()
    with open("receipts.txt", "a") as receipts:
        print(order_id, cents, file=receipts)
    return {"paid_cents": cents}
