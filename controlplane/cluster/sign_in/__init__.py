"""The gateway as its clients' authorization server: the half that holds secrets and state.

A worker shows the pages, and passes on what the browser and the client send. `provider` talks to the issuer,
`records` keeps each sign-in in the store, `grants` turns codes and refresh tokens into access tokens, and
`service` is the gRPC face of all three.
"""
