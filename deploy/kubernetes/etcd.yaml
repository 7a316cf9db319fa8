# One member, with no password. To use an etcd of your own, set AENV_ETCD and delete these in an overlay.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  serviceName: etcd
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: registry.k8s.io/etcd:3.6.4-0
          command: [/usr/local/bin/etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://etcd:2379
            - --auto-compaction-retention=5m
            - --quota-backend-bytes=4294967296
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector:
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: etcd
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: aenv
      ports:
        - port: 2379
