"""The config as it is stored: its versions, blobs, secrets and the checks on each resource."""
