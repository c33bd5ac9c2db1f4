"""Finds and masks private data in JSON. The worker's `dataplane/guards` decides where that is done.

`detectors` and `secret_rules` say what to find. A `Scanner` first runs its `Sieve` over the encoded bytes,
which is one native pass, and for most payloads that is all. Only after a hit does it go through the strings
and numbers, and it decodes only those that the sieve hits again.
"""
