# A base. An overlay names the image, the store and the domain: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
labels:
  - pairs:
      app.kubernetes.io/name: aenv
    includeSelectors: true
resources:
  - namespace.yaml
  - etcd.yaml
  - scheduler.yaml
  - gateway.yaml
  - node.yaml
configMapGenerator:
  - name: cluster # for every process
    literals:
      - AENV_ETCD=http://etcd:2379
      - AENV_CLUSTER_SECRET_FILE=/etc/aenv/secret
  - name: gateway
  - name: node
    literals:
      - AENV_REPO=oss
      - AENV_DRAIN_ON_STOP=10m
