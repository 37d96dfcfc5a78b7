# One image with the node and the CLI. RocksDB is compiled from its bundled source, so the first build is slow.
FROM rust:1.100-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    busybox-static clang cmake ibverbs-providers libcap2-bin libclang-dev libibverbs1 libprotobuf-dev protobuf-compiler
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --release -p headrace-node -p headrace-cli && scripts/image-root target/release /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin:/bin HEADRACE_DATA_DIR=/data
USER 65532:65532
EXPOSE 7400 7401 7402
CMD ["headrace-node"]
