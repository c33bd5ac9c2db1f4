# For the etcd inside Milvus. By default it keeps every revision until it is full, and Milvus then cannot start.
auto-compaction-mode: revision
auto-compaction-retention: "1000"
quota-backend-bytes: 4294967296
