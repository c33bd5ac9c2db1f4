"""CPU to find one new tool by its words, and to index tools whose embeddings are not stored.

python -m benchmarks.search.indexing DATA_FOLDER
"""

import sys
import time
from pathlib import Path

import msgspec

from benchmarks.search.datasets import embeddings, index_of, load
from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.indexing.builder import Index


def main(root: Path) -> None:
    for name in ("aws-3616", "aws-all"):
        tools = load(root / name).tools
        index = index_of(tools)
        new = msgspec.structs.replace(tools[0], name="feed_penguins", listed="acm__feed_penguins")
        start = time.process_time()
        index.update([*tools, new], {})
        assert index.ranker.rank("penguins").names[0] == new.listed
        print(f"{len(tools):,} tools: a new one is found after {time.process_time() - start:.2f} s")
    for name in ("company", "aws-3616"):
        tools = load(root / name).tools
        unstored = Embeddings(embeddings().model, None)
        start = time.process_time()
        Index.of(tools, embeddings=unstored)
        seconds = (time.process_time() - start) / len(tools) * 1000
        print(f"{name}: indexing takes {seconds:.1f} s for 1,000 tools")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
