version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    # Users type `toolway.v1.Admin/CreateBackend`, and standard methods return the resource itself.
    - SERVICE_SUFFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
