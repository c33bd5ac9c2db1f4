"""The relay, by which central workers offer the backends of a site that admits no inbound connection.

Each edge worker opens one `Link` to each central worker (`uplinks`), which accepts it (`sites`) once both
have shown that they hold the keys of the edge's token (`greeting`). No control plane is on the way.

The link cuts a call at one place. The central worker runs the whole pipeline, so policies, limits, approvals
and guards count once. In place of the backend it has stand-ins (`upstream`, `remote`), which send the work
down the link. The edge worker hands that work to its own backend side (`serving`, `twins`), so credentials,
replicas, timeouts and every MCP transport work as they do for its own callers.

Nothing is ever sent twice. When a link breaks, its calls fail and say that they may have run. The central
worker keeps each backend session's `Binding`, so the session carries on over any other link to the site.
"""
