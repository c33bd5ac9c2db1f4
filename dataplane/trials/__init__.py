"""The work that a control plane hands a worker: trial calls, and requests about one user."""
