# From the repository's root: docker build --file deploy/Dockerfile --tag infercore .

# The full image has the C compiler that the native engine needs.
FROM python:3.12-bookworm AS build
ARG EXTRAS=native,onnx,gguf
WORKDIR /source
COPY . .
RUN python -m venv /opt/infercore && /opt/infercore/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.12-slim-bookworm
RUN useradd --uid 10001 --create-home --home-dir /data infercore
COPY --from=build /opt/infercore /opt/infercore
ENV PATH=/opt/infercore/bin:$PATH
ENV INFERCORE_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The first start downloads a model.
HEALTHCHECK --start-period=30m CMD ["infercore", "status"]
ENTRYPOINT ["infercore"]
CMD ["serve"]
