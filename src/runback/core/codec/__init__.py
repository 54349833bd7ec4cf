"""Python values to JSON and back, with their types, and without pickle.

A JSON value stands for itself. Anything else is a node `{"$runback": form, "value": ...}`, and a
dict that could be mistaken for a node is written as one. JSON was chosen over a binary format
because it has no length prefixes: a conversation that grew still starts with the same bytes.

There is no lossy fallback. What cannot be stored leaves an `unstorable` node, and is listed as an
`UnserializableField`.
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
