"""Sessions: who holds a caller's backend state, and how a request gets to that worker.

A legacy client's session id is a sealed `Ticket` that names the worker that made it. A modern
client has no id, so its session is named by its caller and capabilities. One worker owns each
session, and the others pass its requests there (`peers`). The store has a record of what would
be needed to carry on elsewhere (`records`). It is read only when the owner is not known or does
not answer, and the worker that reads it then claims the session (`directory`).
"""
