"""The steps that every tool call passes, on whichever route it came.

`steps.in_order` lists the steps. For each tool and config, every step is asked once whether the tool needs
it, and the answers make the tool's `Route`. A call is an `Invocation`, which `runner` passes to each step of
the route in turn. A step reads and changes the invocation, and ends the call by raising. One step calls the
tool's `Backend`, and those after it work on the result. Payloads stay encoded unless a step decodes them.

The result leaves the pipeline in the revision in which it came. `methods/dispatch.py` fits it to the client.
"""
