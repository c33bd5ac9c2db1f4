# A whole cluster on one host. docs/operations/deploy.md says how to start it.
# The links inside its private network are not encrypted, and its ports are published on loopback only.
name: toolway

x-toolway: &toolway
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: toolway}
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-public-url: &public-url ${TOOLWAY_PUBLIC_URL:-http://127.0.0.1:8400}
x-cluster-token: &cluster-token ${TOOLWAY_CLUSTER_TOKEN:?set it in deploy/compose/.env}
x-retrieval-token: &retrieval-token ${TOOLWAY_RETRIEVAL_TOKEN:?set it in deploy/compose/.env}

x-worker: &worker
  <<: *toolway
  command:
    - worker
    - --listen=0.0.0.0:8400
    - --peer-listen=0.0.0.0:8404
    - --metrics-listen=0.0.0.0:9464
    - --control=control:8401
    - --plaintext
    - --drain-seconds=30
    - --audit-log=-
  depends_on: [control]
  stop_grace_period: 45s
  healthcheck:
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8400); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
    interval: 5s
    start_period: 60s

x-worker-environment: &worker-environment
  TOOLWAY_CLUSTER_TOKEN: *cluster-token
  TOOLWAY_PUBLIC_URL: *public-url

services:
  etcd:
    build: {context: ., dockerfile: etcd.Dockerfile}
    command:
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --listen-peer-urls=http://127.0.0.1:2380
      - --auto-compaction-retention=1h
    volumes: ["etcd:/data"]
    networks: [store]
    restart: unless-stopped
    healthcheck:
      test: [CMD, etcdctl, --endpoints=127.0.0.1:2379, endpoint, health]
      interval: 5s

  milvus:
    image: milvusdb/milvus:v2.6.7
    command: [milvus, run, standalone]
    # It keeps its own metadata and files, so it needs neither the etcd above nor an object store.
    environment:
      DEPLOY_MODE: STANDALONE
      ETCD_USE_EMBED: "true"
      ETCD_DATA_DIR: /var/lib/milvus/etcd
      ETCD_CONFIG_PATH: /milvus/configs/embedded-etcd.yaml
      COMMON_STORAGETYPE: local
    security_opt: ["seccomp:unconfined"]
    volumes: ["milvus:/var/lib/milvus", "./milvus-etcd.yaml:/milvus/configs/embedded-etcd.yaml:ro"]
    networks: [vectors]
    restart: unless-stopped

  control:
    <<: *toolway
    command:
      - control
      - --listen=0.0.0.0:8401
      - --console-listen=0.0.0.0:8403
      - --metrics-listen=0.0.0.0:9464
      - --etcd=http://etcd:2379
      - --plaintext
      - --audit-log=-
    environment:
      TOOLWAY_ADMIN_TOKEN: ${TOOLWAY_ADMIN_TOKEN:?set it in deploy/compose/.env}
      TOOLWAY_READ_ONLY_TOKEN: ${TOOLWAY_READ_ONLY_TOKEN:-}
      TOOLWAY_SECRET_KEY: ${TOOLWAY_SECRET_KEY:?set it in deploy/compose/.env}
      TOOLWAY_CLUSTER_TOKEN: *cluster-token
      TOOLWAY_RETRIEVAL_TOKEN: *retrieval-token
      TOOLWAY_HISTORY: ${TOOLWAY_HISTORY:-}
    # The call history is on this volume, unless TOOLWAY_HISTORY names a PostgreSQL.
    volumes: ["control:/var/lib/toolway"]
    ports: ["127.0.0.1:8401:8401", "127.0.0.1:8403:8403"]
    networks: [default, store]
    depends_on:
      etcd: {condition: service_healthy}

  retrieval:
    <<: *toolway
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: engines}
    command:
      - retrieval
      - --listen=0.0.0.0:8402
      - --metrics-listen=0.0.0.0:9464
      - --advertise=retrieval
      - --control=control:8401
      - --milvus=http://milvus:19530
      - --lucene=pyserini
      - --plaintext
    environment:
      TOOLWAY_RETRIEVAL_TOKEN: *retrieval-token
      TOOLWAY_PUBLIC_URL: *public-url
      TOOLWAY_MODEL: ${TOOLWAY_MODEL:-}
    volumes: ["retrieval:/var/lib/toolway"]
    networks: [default, vectors]
    depends_on: [control, milvus]

  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, TOOLWAY_ADVERTISE: worker-1}

  worker-2:
    <<: *worker
    environment: {<<: *worker-environment, TOOLWAY_ADVERTISE: worker-2}

  balancer:
    image: nginx:1.28-alpine
    user: nginx
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    ports: ["127.0.0.1:8400:8400"]
    restart: unless-stopped
    # nginx looks the workers' names up once, so it starts again when one is replaced.
    depends_on:
      worker-1: {condition: service_healthy, restart: true}
      worker-2: {condition: service_healthy, restart: true}

# etcd and Milvus ask for no password, so only the one service that needs each can reach it.
networks:
  store: {internal: true}
  vectors: {internal: true}

volumes:
  control:
  etcd:
  milvus:
  retrieval:
