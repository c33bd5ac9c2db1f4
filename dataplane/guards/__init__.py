"""Applies the config's guards to what passes between callers and backends.

A `Rule` is one of them, compiled, and `selection` picks those for a caller and a tool. An `Inspection` runs
those on each payload of a call, and collects what they found. `checker` asks an outside service.
`definitions` are inspected once and remembered. The search itself is in `toolway.guards`.
"""
