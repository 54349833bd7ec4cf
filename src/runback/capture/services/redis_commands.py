"""Tells what a Redis command does. A command that is not listed here is a write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from runback.capture.services.calls import HIDDEN, readable

_READS = """
    BITCOUNT BITFIELD_RO BITPOS DBSIZE DUMP ECHO EXISTS EXPIRETIME GET GETBIT GETRANGE INFO KEYS
    LASTSAVE LCS MGET PEXPIRETIME PFCOUNT PING PTTL RANDOMKEY ROLE SCAN SORT_RO STRLEN SUBSTR TIME
    TTL TYPE
    GEODIST GEOHASH GEOPOS GEORADIUS_RO GEORADIUSBYMEMBER_RO GEOSEARCH
    HEXISTS HEXPIRETIME HGET HGETALL HKEYS HLEN HMGET HPEXPIRETIME HPTTL HRANDFIELD HSCAN HSTRLEN
    HTTL HVALS
    LINDEX LLEN LPOS LRANGE
    SCARD SDIFF SINTER SINTERCARD SISMEMBER SMEMBERS SMISMEMBER SRANDMEMBER SSCAN SUNION
    XLEN XPENDING XRANGE XREAD XREVRANGE XINFO.CONSUMERS XINFO.GROUPS XINFO.STREAM
    ZCARD ZCOUNT ZDIFF ZINTER ZINTERCARD ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGE ZRANGEBYLEX
    ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE ZUNION
    CLIENT.GETNAME CLIENT.ID CONFIG.GET MEMORY.USAGE OBJECT.ENCODING SCRIPT.EXISTS
    JSON.GET JSON.MGET JSON.TYPE FT.INFO FT.SEARCH
    WATCH UNWATCH
"""
READS = frozenset(_READS.split())
SETTINGS = ("AUTH", "HELLO", "SELECT", "READONLY", "READWRITE", "CLIENT.SETNAME")
"""These change only the connection, and can be repeated on another."""
OPENS_A_TRANSACTION = ("MULTI", "WATCH")
ENDS_A_TRANSACTION = ("EXEC", "DISCARD", "RESET")
UNSUPPORTED = ("SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "MONITOR", "CLIENT.REPLY")

_WITH_SUBCOMMANDS = ("ACL", "CLIENT", "CONFIG", "FUNCTION", "MEMORY", "OBJECT", "SCRIPT", "XINFO")
_BEFORE_A_PASSWORD = {
    "HELLO": ("AUTH",),
    "MIGRATE": ("AUTH", "AUTH2"),
    "CONFIG.SET": ("REQUIREPASS", "MASTERAUTH"),
    "ACL.SETUSER": ("SETUSER",),
    "AUTH": ("AUTH",),
}


def words_of(args: Sequence[Any]) -> list[Any]:
    """Returns a command for a step's input. redis-py lets its first argument hold two words."""
    first, *rest = map(_shown, args)
    return [*(first.split() if isinstance(first, str) else [first]), *rest]


def _shown(argument: Any) -> Any:
    if isinstance(argument, bytes | bytearray | memoryview):
        return readable(bytes(argument))
    if isinstance(argument, str):
        return str.__str__(argument)
    if type(argument) in (int, float):
        return argument
    # Of the other types redis-py takes only subclasses of numbers, and sends their `repr`.
    return repr(argument) if isinstance(argument, int | float) else f"<{type(argument).__name__}>"


def name_of(words: list[Any]) -> str:
    names = [str(word).upper() for word in words[:2]] or [""]
    return ".".join(names) if names[0] in _WITH_SUBCOMMANDS else names[0]


def without_passwords(words: list[Any]) -> list[Any]:
    markers = _BEFORE_A_PASSWORD.get(name_of(words), ())
    for position, word in enumerate(words if markers else ()):
        if str(word).upper() in markers:
            return [*words[: position + 1], HIDDEN]
    return words
