# From the repository's root: docker build -f deploy/Dockerfile -t sglang-ep .
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
FROM ${SGLANG_IMAGE}

# Numba would compile for the building host's CPU, and then again on any other.
ENV NUMBA_CPU_NAME=generic

COPY pyproject.toml README.md LICENSE /opt/sglang-ep/
COPY python /opt/sglang-ep/python

# SGLang has all that a server needs of us, so none of its packages changes. Only `sglang-ep report`,
# and `check` on pasted text, need more.
RUN python3 -m pip install --no-deps --no-cache-dir --break-system-packages /opt/sglang-ep && sglang-ep compile
