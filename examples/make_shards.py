"""Writes token files as nanoGPT does, from the manual and the library that come with Python. Tokens are bytes."""

import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

SHARDS = 3
MOST_BYTES = 600_000

modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
texts = {
    "prose": "\n".join(topics.values()).encode(),
    "code": b"\n".join(path.read_bytes() for path in modules),
}
for source, text in texts.items():
    folder = Path(sys.argv[1], source)
    folder.mkdir(parents=True, exist_ok=True)
    tokens = np.frombuffer(text[:MOST_BYTES], np.uint8).astype(np.uint16)
    for number, shard in enumerate(np.array_split(tokens, SHARDS)):
        shard.tofile(folder / f"{number:03}.bin")
