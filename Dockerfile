# The builder needs Rust, C and C++ compilers, make, perl and CA certificates, and glibc 2.34 or later.
ARG BUILDER_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILDER_IMAGE} AS builder
WORKDIR /build
# The binary is static, so that it runs on any Linux. It has glibc, whose allocator is quicker than musl's. The target is
# named so that build scripts and macros stay dynamic.
ENV RUSTFLAGS="-C target-feature=+crt-static" CARGO_BUILD_TARGET=host-tuple

# The dependencies come first and alone, so that a change to the source does not build them again.
COPY Cargo.toml Cargo.lock ./
RUN sed -i '/^\[\[bench\]\]/,/^$/d' Cargo.toml \
 && mkdir src && touch src/lib.rs && echo 'fn main() {}' > src/main.rs \
 && cargo build --release --locked
COPY src src
RUN touch src/lib.rs src/main.rs && cargo build --release --locked \
 && install -D target/*/release/afterwrite /image/usr/local/bin/afterwrite \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt \
 && mkdir /data

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="afterwrite" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=builder /image/ /
COPY --from=builder --chown=65532:65532 /data /var/lib/afterwrite
ENV PATH=/usr/local/bin:/usr/bin:/bin AFTERWRITE_CONFIG=/etc/afterwrite/afterwrite.toml
# Or glibc keeps the peak of each thread apart, and memory creeps up over many reloads.
ENV MALLOC_ARENA_MAX=2
USER 65532:65532
VOLUME /var/lib/afterwrite
EXPOSE 9667
HEALTHCHECK --interval=10s --start-period=60s CMD ["afterwrite", "health"]
ENTRYPOINT ["afterwrite"]
CMD ["run"]
