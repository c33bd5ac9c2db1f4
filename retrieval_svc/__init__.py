"""The retrieval service: finds the tools that a query asks for.

text              what is read of a tool and of a query
embedding         the models that turn text into vectors
engines           propose candidates
index             one version of the catalog, as columns and vectors
ranking           scores the candidates
chains, rewrite   find a tool's prerequisites, and add words to a query
search            runs those steps in order
indexing          keeps it all in step with the config
turns             shares the threads that search among callers
service, server   the gRPC API
"""

import os

# A search multiplies small matrices, on which a pool of BLAS threads spins for longer than it computes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
