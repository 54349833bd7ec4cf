"""A shop's MCP server, for mcp_agent.py. It uses stdio, or HTTP if it is given a port.

It logs what it does to shop.log, so you can see that a replay never calls it.
"""

import sys
from contextlib import suppress

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

shop = MCPServer("shop", log_level="ERROR")


def log(line):
    # A server that a fork starts can change no real file.
    with suppress(PermissionError), open("shop.log", "a") as file:
        print(line, file=file)


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
def find_order(order_id: str) -> str:
    """Looks up an order."""
    log(f"find_order {order_id}")
    if not order_id.startswith("A-"):
        raise ToolError(f"there is no order {order_id}")
    return f"{order_id} has shipped"


@shop.tool()
def refund(order_id: str) -> str:
    """Pays an order back."""
    log(f"refund {order_id}")
    return f"{order_id} is refunded"


@shop.resource("shop://policy")
def policy() -> str:
    return "Lost orders are refunded."


if __name__ == "__main__":
    log("started")
    if sys.argv[1:]:
        shop.run("streamable-http", port=int(sys.argv[1]))
    else:
        shop.run()
