"""The demo's check: exits with 0 if the customer was paid what today's policy allows.

It starts once for each fork, so it is a script that imports next to nothing.
"""

import json
import sys

FULL_REFUND_DAYS, LATER_PERCENT = 30, 50

if __name__ == "__main__":
    steps = json.load(sys.stdin)["steps"]
    said = {step["name"]: step["output"] for step in steps}
    in_time = said["get_shipment"]["days_since_delivery"] <= FULL_REFUND_DAYS
    due = said["get_payment"]["paid_cents"] * (100 if in_time else LATER_PERCENT) // 100
    refunds = [step["input"]["cents"] for step in steps if step["name"] == "refund"]
    sys.exit(refunds != [due])
