# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t toolway .
#   docker build -f deploy/Dockerfile -t toolway:engines --target engines .    # adds Milvus's client and Lucene

FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY controlplane controlplane
COPY dataplane dataplane
COPY retrieval_svc retrieval_svc
COPY toolway toolway
COPY toolway_cli toolway_cli
RUN python -m venv /opt/toolway && /opt/toolway/bin/pip install --no-cache-dir ".[postgres]"

FROM build AS build-engines
# Only pyserini's jar is used, so its dependencies stay out.
RUN /opt/toolway/bin/pip install --no-cache-dir ".[milvus,lucene]" \
    && /opt/toolway/bin/pip install --no-cache-dir --no-deps "pyserini>=1.6,<3"

FROM python:3.12-slim AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/toolway toolway
ENV PATH=/opt/toolway/bin:$PATH HOME=/var/lib/toolway TOOLWAY_DATA_DIR=/var/lib/toolway PYTHONUNBUFFERED=1
WORKDIR /var/lib/toolway
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8400
ENTRYPOINT ["toolway"]
CMD ["up", "--listen=0.0.0.0:8400"]

FROM runtime AS engines
COPY --from=build-engines /opt/toolway /opt/toolway

FROM runtime AS toolway
COPY --from=build /opt/toolway /opt/toolway
