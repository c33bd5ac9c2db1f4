"""The retrieval service: finds the tools that a query asks for.

text, document, query   what is read of a tool and of a query
corpus, vectors         one version of the catalog, as columns
engines                 propose candidates
features, scoring       score them
ranker                  those steps in order
index, indexer          keep it all in step with the config
service, server         the gRPC API
"""

import os

# A search multiplies small matrices, on which a pool of BLAS threads spins for longer than it computes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
