# A node, a gateway or a scheduler. From the top of the checkout:
#
#   make build && docker build -f deploy/docker/Dockerfile -t aenv .
ARG BASE=docker.io/library/debian:13-slim

FROM $BASE AS host
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    ca-certificates curl e2fsprogs kmod qemu-system-x86 tini \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

# The guest's files are made once, so every node of a cluster has the same. They stay in
# a tar, because a layer would store the holes of a sparse disk as 16 GiB of zeros.
FROM host AS guest
COPY bin/aenv bin/aenv-envd /usr/local/bin/
RUN aenv setup --vmm qemu --guest-dir /guest \
 && mkdir /out \
 && tar --sparse -cf /out/guest.tar -C /guest . \
 && cp /guest/manifest.json /out/ \
 && rm -rf /guest

FROM host
COPY --from=guest /out/ /usr/local/share/aenv/
COPY LICENSE /usr/local/share/aenv/
COPY deploy/docker/entrypoint.sh /usr/local/bin/aenv-entrypoint
COPY bin/aenv bin/aenv-envd /usr/local/bin/
EXPOSE 8000
ENTRYPOINT ["tini", "--", "aenv-entrypoint"]
CMD ["serve"]
