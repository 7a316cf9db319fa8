# A whole cluster on one machine, to try things on. From the top of the checkout:
#
#   make build && docker compose -f deploy/compose/compose.yaml up --build --wait
#
# Only the gateway is published, and only on loopback. etcd has no password, and the store's is below.
name: aenv

x-store-key: &store-key
  AWS_ACCESS_KEY_ID: aenv
  AWS_SECRET_ACCESS_KEY: only-for-this-stack

x-cluster: &cluster
  AENV_ETCD: http://etcd:2379
  AENV_CLUSTER_SECRET_FILE: /etc/aenv/secret

x-aenv: &aenv
  image: localhost/aenv
  pull_policy: never
  restart: unless-stopped
  environment: *cluster
  volumes: ["secret:/etc/aenv:ro"]
  depends_on:
    init: {condition: service_completed_successfully}
    etcd: {condition: service_started}
    s3: {condition: service_started} # so that it stops after the nodes

x-check: &check
  interval: 5s
  start_period: 10m

x-node: &node
  <<: *aenv
  command: [serve]
  privileged: true
  stop_grace_period: 10m # a stop pauses every sandbox, and waits until that is durable
  ulimits:
    nofile: 1048576
  environment:
    <<: [*cluster, *store-key]
    AENV_P2P: "true"
    AENV_REPO: oss
    AENV_OSS_ENDPOINT: http://s3:8333
    AENV_OSS_REGION: us-east-1
    AENV_OSS_BUCKET: aenv
    AENV_DISK: fuse # the nodes share a kernel, where each would take the other's ublk devices for its own
    AENV_POOL_WARM: "4"
    AENV_POOL_SPARE: "4"
  healthcheck:
    <<: *check
    test: [CMD, curl, -fsS, "http://127.0.0.1:8000/ready"]

services:
  etcd:
    image: registry.k8s.io/etcd:3.6.4-0
    entrypoint: [/usr/local/bin/etcd]
    command:
      - --data-dir=/data/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=5m
    restart: unless-stopped
    volumes: ["etcd:/data"]

  s3:
    image: docker.io/chrislusf/seaweedfs:4.18
    entrypoint: [/usr/bin/weed]
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
    restart: unless-stopped
    environment: *store-key
    volumes: ["s3:/data"]

  # Makes the cluster's secret and the bucket, unless they are there.
  init:
    image: localhost/aenv
    pull_policy: build
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    entrypoint: [bash, -euc]
    command:
      - |
        [ -s /etc/aenv/secret ] || openssl rand -hex 32 >/etc/aenv/secret
        bucket() { curl -fsS -m 10 --aws-sigv4 aws:amz:us-east-1:s3 -u "$$AWS_ACCESS_KEY_ID:$$AWS_SECRET_ACCESS_KEY" "$$@" http://s3:8333/aenv; }
        until bucket --head || bucket -X PUT; do ((SECONDS < 300)) || exit 1; sleep 1; done
    environment: *store-key
    volumes: ["secret:/etc/aenv"]
    depends_on:
      s3: {condition: service_started}

  scheduler:
    <<: *aenv
    command: [scheduler]
    user: "65534"
    healthcheck:
      <<: *check
      test: [CMD, curl, -fsS, "http://127.0.0.1:9090/ready"]

  gateway:
    <<: *aenv
    command: [gateway]
    user: "65534"
    stop_grace_period: 30s # it finishes the requests under way
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *check
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/ready"]

  node-1:
    <<: *node
    hostname: node-1
    volumes: ["secret:/etc/aenv:ro", "node-1:/var/lib/aenv"]

  node-2:
    <<: *node
    hostname: node-2
    volumes: ["secret:/etc/aenv:ro", "node-2:/var/lib/aenv"]

volumes:
  secret:
  etcd:
  s3:
  node-1:
  node-2:
