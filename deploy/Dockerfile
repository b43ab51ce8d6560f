# Build from the repository's root: docker build -f deploy/Dockerfile -t kvstore .
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
COPY . /source
RUN python -m venv /opt/kvstore \
    && /opt/kvstore/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && /opt/kvstore/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --no-create-home kvstore \
    && install -d -o kvstore -g kvstore -m 700 /data /secrets
COPY --from=build /opt/kvstore /opt/kvstore
ENV PATH=/opt/kvstore/bin:$PATH KVSTORE_DATA_DIR=/data KVSTORE_LISTEN=0.0.0.0:7001
# `import` needs temporary files as large as a backup, and the root file system may be read-only.
ENV TMPDIR=/data
USER 10001
EXPOSE 7001 11211
ENTRYPOINT ["kvstore"]
CMD ["node"]
