"""Converts Python values to JSON and back, with their types and without pickle.

JSON data is stored as it is. Any other value is stored as a node, which looks like
`{"$runback": tag, "value": ...}`, and so is a dict that could be mistaken for a node. JSON suits
this job better than a binary format, because it has no length prefixes: a conversation that has
grown still starts with the same bytes.

There is no lossy fallback. A part that cannot be stored becomes an `unstorable` node, and is listed
as an `UnserializableField`.
"""

from runback.core.codec.arguments import ArgumentEncoder, Arguments
from runback.core.codec.decode import Undecodable, decode, decode_leniently
from runback.core.codec.edits import overwrite
from runback.core.codec.encode import encode, encode_checked
from runback.core.codec.standard_types import register
from runback.core.values.nodes import (
    TAG,
    Encoded,
    Tree,
    UnserializableField,
    join_path,
    parse,
    serialise,
)

__all__ = [
    "TAG",
    "ArgumentEncoder",
    "Arguments",
    "Encoded",
    "Tree",
    "Undecodable",
    "UnserializableField",
    "decode",
    "decode_leniently",
    "encode",
    "encode_checked",
    "join_path",
    "overwrite",
    "parse",
    "register",
    "serialise",
]
