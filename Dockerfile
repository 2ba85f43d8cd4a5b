# Any base with Python 3.11 or later, pip and a shell. Pin it by digest for builds that repeat.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml README.md requirements/runtime.txt ./
COPY operator operator
RUN python3 -m venv --without-pip /opt/stateshift \
 && python3 -m pip --python /opt/stateshift/bin/python install --no-cache-dir --no-compile --constraint runtime.txt . \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/stateshift/lib

FROM ${BASE}
COPY --from=build /opt/stateshift /opt/stateshift
# Slim bases ship the standard library without bytecode, and a read-only root could never keep any.
RUN /opt/stateshift/bin/python -c "import stateshift.cli.main, stateshift.controller.manager"
ENV PATH=/opt/stateshift/bin:$PATH
LABEL org.opencontainers.image.title=stateshift
USER 65532:65532
ENTRYPOINT ["stateshift"]
CMD ["operator"]
