"""What the default rules take out of a folder of real traffic that holds no secrets.

Each JSON document, line of JSONL and YAML cassette goes through a redactor of its own, with an
empty environment. Everything that it takes out is listed, to be judged by eye.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import yaml

from runback.core.codec import encode
from runback.core.redaction import Redactor
from runback.core.redaction.placeholders import placeholders
from runback.core.settings import Redaction


def documents(path):
    text = path.read_text()
    if path.suffix == ".json":
        return [json.loads(text)]
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    if path.suffix == ".yaml":
        return [yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))]
    return [text]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = [path for path in sorted(parser.parse_args().folder.rglob("*")) if path.is_file()]
    found = Counter()
    for path in paths:
        for document in documents(path):
            redactor = Redactor(Redaction(), dict)
            for placeholder in placeholders(redactor.redact_data(encode(document).data)):
                found[path.parent.name, redactor.restore_text(placeholder)[:80]] += 1
    size = sum(path.stat().st_size for path in paths)
    print(f"{len(found)} values were taken out of {len(paths)} files, {size / 1e6:.1f} MB.")
    for (folder, text), count in found.most_common():
        print(f"  {count} in {folder}: {text!r}")


if __name__ == "__main__":
    main()
