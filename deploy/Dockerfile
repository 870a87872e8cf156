# From the repository's root: docker build -f deploy/Dockerfile -t sglang-ep .
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
FROM ${SGLANG_IMAGE}

# Numba would compile for the building host's CPU, and then again on any other.
ENV NUMBA_CPU_NAME=generic

COPY pyproject.toml README.md LICENSE constraints.txt /opt/sglang-ep/
COPY python /opt/sglang-ep/python

# None of SGLang's packages changes. `sglang-ep check` needs the parser, and only `report` and `trial -o` need more.
RUN python3 -m pip install --no-deps --no-cache-dir --break-system-packages -c /opt/sglang-ep/constraints.txt /opt/sglang-ep tree-sitter tree-sitter-bash
RUN sglang-ep compile
