# From the repository's root: docker build -f deploy/Dockerfile -t kvmesh .
FROM python:3.15-slim-trixie AS build
RUN pip install --no-cache-dir "uv>=0.14,<0.15"
ENV UV_PROJECT_ENVIRONMENT=/opt/kvmesh UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /build
# Dependencies get a layer of their own, which a change to the source leaves alone.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY LICENSE README.md ./
COPY services services
COPY src src
RUN uv sync --locked --no-dev --no-editable

# A worker fetches llama-server and the model at its first start, so this one image serves CPUs and GPUs.
# They need only what the base has: glibc, libstdc++, zlib and CA certificates.
FROM python:3.15-slim-trixie
# 999 is the user of Redis's image too, which must read a password file that only its owner can.
# A new volume takes the owner of the folder that it is mounted on.
RUN groupadd --gid 999 kvmesh \
    && useradd --system --uid 999 --gid 999 --create-home kvmesh \
    && install -d -o 999 -g 999 -m 700 /cache /data /secrets/fleet /secrets/redis
COPY --from=build /opt/kvmesh /opt/kvmesh
ENV PATH=/opt/kvmesh/bin:$PATH XDG_CACHE_HOME=/cache XDG_DATA_HOME=/data PYTHONUNBUFFERED=1
USER 999:999
ENTRYPOINT ["kvmesh"]
CMD ["--help"]
