"""The control plane: admin API, stores, OpenAPI compiler, config publisher and console."""
