"""The config file: `Resources` in protobuf's JSON form, as people write it."""
