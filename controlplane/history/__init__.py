"""The call history: the audit lines of tool calls, kept so that admins can ask who called what.

    blocks         the stored form: compressed lines, and a column for each thing that a query asks
    database       a connection to SQLite or PostgreSQL
    archive        one part of the history: stores batches once, merges small blocks, and drops old ones
    selection      which calls of a block a query is about, and the newest of them
    counts         numbers of calls by key, period and duration, and the summaries made of them
    edge_batches   keeps an edge worker's batch to the calls of its own tools
    parts          finds and asks the parts that other control planes hold
    service        the methods for workers and other control planes

The database indexes blocks of up to 65,535 calls, never single calls. A query reads the columns of the blocks
in its time and works on them with NumPy, so any filter goes with any summary.
"""
