FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner etcd --group etcd --mode 700 /data
USER etcd
ENTRYPOINT ["etcd"]
