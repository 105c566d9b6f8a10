# kvd, kvctl and kvbench on Debian 12. See docs/operations.md.

FROM debian:12-slim AS build
WORKDIR /src
COPY tools/deps tools/
RUN tools/deps build
COPY Makefile ./
COPY mk mk
COPY proto proto
COPY client client
COPY daemon daemon
RUN make -j"$(nproc)" build/bin/kvd build/bin/kvctl build/bin/kvbench && strip build/bin/*

FROM debian:12-slim
RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates ibverbs-providers libconfig9 libcurl4 libibverbs1 libjansson4 \
        libmemcached11 libmicrohttpd12 libnuma1 librdmacm1 libsodium23 libssl3 libsystemd0 && \
    rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 7611 kvd && \
    useradd --uid 7611 --gid kvd --home-dir /nonexistent --shell /usr/sbin/nologin kvd && \
    install -d /etc/kvd/secrets && \
    install -d -o kvd -g kvd -m 700 /var/lib/kvd
COPY --from=build /src/build/bin /usr/local/bin
COPY conf/container.conf /etc/kvd/kvd.conf

# These lead kvctl and kvbench inside the container to the kvd there.
ENV KVD_SERVER=tcp://127.0.0.1 KVD_SECRET_FILE=/etc/kvd/secrets/secret
USER 7611:7611
VOLUME /var/lib/kvd
EXPOSE 7611 7612
ENTRYPOINT ["kvd", "-c", "/etc/kvd/kvd.conf"]
